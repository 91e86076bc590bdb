"""Traces each distinct layer once. Export's time goes into running operators on symbolic sizes, not into Python.

The first layer of a kind is traced, and its calls to torch are logged. A later one runs its own Python too, but each
call is only compared with the log, and answered from it. If all are equal, in their constants, their symbolic sizes and
their wiring, one marker stands for the layer, and conversion copies the first one's operators to its place.
A tensor that leaves it another way, as through a hook, gets a marker of its own when it is first used.

A shortcut that turns out wrong never stops or repeats the user's Python, which may keep lists or counters. The forward
pass runs to its end on another layer's tensors, and that trace only tells the next one which shortcuts to take.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from stageplan.capture.tracing.call_log import Answer, CallLog, logged, state_of
from stageplan.capture.tracing.watcher import Watcher
from stageplan.modules import copy_attributes, layers_of
from stageplan.torch_internals import (
    CALL_WITH_HOOKS,
    drop_empty_autocasts,
    pytree,
    storage_id,
    unobserved,
    version_of,
)

_MOST_LOGS_TRIED = 4
"""Kinds of layers alternate in short patterns, as with and without a window, and each log costs a comparison."""


@torch.library.custom_op("stageplan::repeat_marker", mutates_args=())
def _marker(
    theirs: list[torch.Tensor], ours: list[torch.Tensor], results: list[torch.Tensor], call: int
) -> list[torch.Tensor]:
    raise NotImplementedError("The marker is only ever traced.")


@_marker.register_fake
def _(theirs: Any, ours: Any, results: list[torch.Tensor], call: int) -> list[torch.Tensor]:
    return [result.new_empty_strided(result.shape, result.stride()) for result in results]


@torch.library.custom_op("stageplan::escape_marker", mutates_args=())
def _escape_marker(theirs: torch.Tensor, sources: list[torch.Tensor], call: int) -> torch.Tensor:
    raise NotImplementedError("The marker is only ever traced.")


@_escape_marker.register_fake
def _(theirs: torch.Tensor, sources: Any, call: int) -> torch.Tensor:
    return theirs.new_empty_strided(theirs.shape, theirs.stride())


REPEAT = torch.ops.stageplan.repeat_marker.default
ESCAPE = torch.ops.stageplan.escape_marker.default
"""A repeat's own version of a tensor that the traced layer made, and did not return."""


class TraceEveryLayer(Exception):
    """A layer may not be what the log says."""


@dataclass(frozen=True)
class _Repeat:
    call: int
    earlier: CallLog
    log: CallLog
    results: Mapping[int, torch.Tensor]
    """The marker's, by the ids of the answers that the layer returned."""

    def original(self, key: int) -> torch.Tensor:
        """The traced layer's tensor for the answer with this id."""
        return self.earlier.numbering.tensors[self.log.numbering.numbers[key]]

    def can_give(self, theirs: torch.Tensor) -> bool:
        """A marker's result has memory of its own, so it cannot stand for a view of what others may write to."""
        shared = logged([*self.earlier.numbering.given, *map(self.original, self.results)])
        with unobserved():
            return self.earlier.is_unchanged([theirs]) and storage_id(logged(theirs)) not in map(storage_id, shared)


class _Escapes(TorchFunctionMode):
    """Puts traced tensors in place of the answers that are used after their layer has ended."""

    def __init__(self, with_gradients: bool) -> None:
        super().__init__()
        self._with_gradients = with_gradients
        self._repeats: dict[int, _Repeat] = {}
        """By the ids of their answers."""
        self._traced: dict[int, torch.Tensor] = {}
        self._states: list[tuple[torch.Tensor, tuple[int, bool]]] = []

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if Answer in types:
            args, kwargs = self.replaced((args, kwargs))
        return func(*args, **(kwargs or {}))

    def add(self, repeat: _Repeat) -> None:
        self._repeats |= dict.fromkeys(repeat.log.numbering.numbers, repeat)
        self._traced |= repeat.results

    def replaced(self, tree: Any) -> Any:
        # Without gradients this may be a custom Function's forward, which autograd has tied to the answer itself.
        if torch.is_grad_enabled() != self._with_gradients or torch.is_inference_mode_enabled():
            return tree
        return pytree.tree_map_only(Answer, self._replacement, tree)

    def _replacement(self, answer: Answer) -> torch.Tensor:
        key, repeat = id(answer), self._repeats.get(id(answer))
        if key not in self._traced and repeat and repeat.can_give(theirs := repeat.original(key)):
            _, has_gradient = state_of(theirs)
            sources = repeat.log.numbering.given if has_gradient else []  # which lead to the Functions before it
            made = self._traced[key] = ESCAPE(logged(theirs), sources, repeat.call)
            copy_attributes(answer, made)
            self._states.append((made, (version_of(made), has_gradient)))
        return self._traced.get(key, answer)

    @property
    def are_unchanged(self) -> bool:
        return all(state_of(tensor) == state for tensor, state in self._states)


@dataclass
class RepeatedLayers:
    """The shortcuts of one trace."""

    with_gradients: bool
    """The grad mode in which the trace begins."""
    choices: Mapping[str, str | None] | None = None
    """From an earlier trace: the layer that each one repeats. Without them, the last few logs are tried."""
    found: dict[str, str | None] = field(default_factory=dict)
    calls: list[tuple[str, str]] = field(default_factory=list)
    """For each marker, the layer that was traced and the one that repeats it."""
    has_strayed: bool = False
    """Whether a layer began as a repeat and ended otherwise."""
    is_in_doubt: bool = False
    _logs: dict[object, list[CallLog]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._escapes = _Escapes(self.with_gradients)

    @property
    def is_sound(self) -> bool:
        return not (self.has_strayed or self.is_in_doubt)

    def for_next_trace(self) -> "RepeatedLayers | None":
        """None where every layer must be traced."""
        is_hopeless = self.is_in_doubt or (self.has_strayed and self.choices)
        return None if is_hopeless else RepeatedLayers(self.with_gradients, self.found)

    @contextlib.contextmanager
    def taken(self, model: nn.Module, watcher: Watcher) -> Iterator[Callable[[Any], Any]]:
        """Inside `watcher`, which then sees no answers. Yields a function that replaces those among the outputs."""
        layers = {name: layer for name, layer in layers_of(model).items() if not watcher.regions.runs(layer)}
        for name, layer in layers.items():  # a layer's hooks run in its scope, so they are logged with it
            call = functools.partial(self._call, name, layer, getattr(layer, CALL_WITH_HOOKS), watcher)
            vars(layer)[CALL_WITH_HOOKS] = call
        try:
            with self._escapes:
                yield self._escapes.replaced
        finally:
            for layer in layers.values():
                del vars(layer)[CALL_WITH_HOOKS]
        drop_empty_autocasts()  # repeats leave them, and export's time grows with the square of the regions
        self.is_in_doubt |= not self._escapes.are_unchanged

    def _call(
        self, name: str, layer: nn.Module, forward: Callable[..., Any], watcher: Watcher, /, *args: Any, **kwargs: Any
    ) -> Any:
        logs = self._logs.setdefault(_kind(layer), [])
        if name in self.found:  # a second call, whose scopes are numbered on from the first one's
            self.is_in_doubt |= bool(self.found[name]) or name in self.found.values()
            logs[:] = [log for log in logs if log.name != name]
            return forward(*args, **kwargs)
        self.found[name] = None
        if not watcher.is_plain:
            return forward(*args, **kwargs)
        tried = logs[-_MOST_LOGS_TRIED:] if not self.choices else [n for n in logs if n.name == self.choices.get(name)]
        with CallLog(name, layer, tried, self) as log:
            output = forward(*args, **kwargs)
        leaves, spec = pytree.tree_flatten(output)
        numbers = {id(leaf): log.numbering.numbers.get(id(leaf)) for leaf in leaves if isinstance(leaf, Answer)}
        own = {key: number for key, number in numbers.items() if number is not None}
        for earlier in log.equal:
            if len(earlier.calls) == len(log.calls) and earlier.can_give([*own.values()]):
                made = dict(zip(own, self._mark(earlier, log, own.values())))
                for key, number in own.items():
                    copy_attributes(log.numbering.tensors[number], made[key])
                self._escapes.add(_Repeat(len(self.calls) - 1, earlier, log, made))
                return pytree.tree_unflatten([made.get(id(leaf), leaf) for leaf in leaves], spec)
        self.has_strayed |= log.has_answered
        given = log.numbering.given
        is_plain = watcher.is_plain and log.wants_gradients == self.with_gradients
        if log.is_repeatable and is_plain and log.is_unchanged(given) and not any(map(_may_be_a_number, given)):
            log.note_states(log.numbering.tensors)
            logs.append(log)
        return logged(output) if log.has_answered else output

    def _mark(self, earlier: CallLog, log: CallLog, numbers: Iterable[int]) -> list[torch.Tensor]:
        self.found[log.name] = earlier.name
        self.calls.append((earlier.name, log.name))
        results = logged([earlier.numbering.tensors[number] for number in numbers])
        return REPEAT(earlier.numbering.given, log.numbering.given, results, len(self.calls) - 1)


def _may_be_a_number(tensor: torch.Tensor) -> bool:
    """Export writes such a tensor's value into the graph where it stands for a number, as in `x[:, :n]`."""
    with unobserved():
        return not isinstance(tensor, nn.Parameter) and all(type(size) is int and size == 1 for size in tensor.shape)


def _kind(layer: nn.Module) -> object:
    parts = tuple((name, type(part)) for name, part in layer.named_modules())
    with unobserved():
        return parts, tuple((name, p.shape, p.dtype, p.requires_grad) for name, p in layer.named_parameters())
