"""Traces each distinct layer once. Export's time goes into running operators on symbolic sizes, not into Python.

The first layer of a kind is traced, and its calls to torch are logged. A later one runs its own Python too, but each
call is only compared with the log, and answered from it. If all are equal, in their constants, their symbolic sizes and
their wiring, one marker stands for the layer, and conversion copies the first one's operators to its place.

Where anything is in doubt the layer is traced, or a `Doubt` asks for the whole model to be traced without this.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from stageplan.graph.symbols import SYMBOLIC
from stageplan.graph.watch import Watcher
from stageplan.torch_internals import forward_hook_ids, hollow_tensor, pytree, unobserved, version_of

_MOST_LOGS_TRIED = 4
_READS_OF_FORM = frozenset(
    {"__get__", "__len__", "size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "is_complex"}
)
_PLAIN = (type(None), type(...), bool, int, float, complex, str, torch.dtype, torch.device, torch.memory_format)


@torch.library.custom_op("stageplan::repeat_marker", mutates_args=())
def _marker(
    theirs: list[torch.Tensor], ours: list[torch.Tensor], results: list[torch.Tensor], call: int
) -> list[torch.Tensor]:
    raise NotImplementedError("The marker is only ever traced.")


@_marker.register_fake
def _(theirs: Any, ours: Any, results: list[torch.Tensor], call: int) -> list[torch.Tensor]:
    return [result.new_empty_strided(result.shape, result.stride()) for result in results]


REPEAT = torch.ops.stageplan.repeat_marker.default


class Doubt(Exception):
    """A layer may not be what the log says."""


class _Answer(torch.Tensor):
    """What a replayed call returns in place of a tensor. Outside the replay it cannot be used."""

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise Doubt

    __torch_dispatch__ = __torch_function__


class _Numbering:
    """Numbers a layer's tensors in the order in which they appear, so that calls can be compared between layers."""

    def __init__(self, layer: nn.Module) -> None:
        self._names = {id(parameter): name for name, parameter in layer.named_parameters()}
        self.tensors: list[torch.Tensor] = []
        self.given: list[torch.Tensor] = []
        """Those that the layer did not make: its inputs and its parameters, and whatever else it reached for."""
        self.numbers: dict[int, int] = {}

    def add(self, tensor: torch.Tensor) -> int:
        if id(tensor) not in self.numbers:
            self.numbers[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
        return self.numbers[id(tensor)]

    def describe_call(self, func: Any, args: Any, kwargs: Any) -> Any:
        autocast = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]
        with unobserved():
            return func, self._describe((args, kwargs)), autocast, torch.is_grad_enabled(), torch.get_default_dtype()

    def _describe(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            if id(item) in self.numbers:
                return self.numbers[id(item)]
            if isinstance(item, _Answer):
                raise Doubt
            self.given.append(item)
            layout = self._describe((item.shape, item.stride()))
            return (
                self.add(item),
                self._names.get(id(item)),
                type(item),
                layout,
                item.dtype,
                item.device,
                item.requires_grad,
            )
        if isinstance(item, list | tuple):
            return type(item), *map(self._describe, item)
        if isinstance(item, dict):
            return dict, *map(self._describe, item.items())
        if isinstance(item, slice):
            return slice, self._describe((item.start, item.stop, item.step))
        if isinstance(item, SYMBOLIC):
            return type(item), item.node.expr
        return repr(item) if isinstance(item, _PLAIN) else object()  # which equals nothing


class _Log(TorchFunctionMode):
    """The calls of a layer that is being traced."""

    def __init__(self, name: str, layer: nn.Module) -> None:
        super().__init__()
        self.name, self.numbering = name, _Numbering(layer)
        self.calls: list[tuple[Any, Any]] = []
        self.versions: dict[int, int] = {}
        self.is_repeatable = True

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        numbering = self.numbering
        call = numbering.describe_call(func, args, kwargs)
        self.note_versions(numbering.given[len(self.versions) :])
        # A custom Function's forward runs without gradients, and its backward would not be seen.
        sets_state = getattr(func, "__name__", "") in ("__set__", "requires_grad_")
        self.is_repeatable &= torch.is_grad_enabled() and not sets_state
        result = func(*args, **(kwargs or {}))
        # A number that is read from a tensor's contents would be answered with this layer's.
        gives_numbers = any(not isinstance(leaf, torch.Tensor | None) for leaf in pytree.tree_leaves(result))
        self.is_repeatable &= not gives_numbers or getattr(func, "__name__", "") in _READS_OF_FORM
        pytree.tree_map_only(torch.Tensor, numbering.add, result)
        self.calls.append((call, result))
        return result

    def note_versions(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            self.versions.setdefault(id(tensor), version_of(tensor))

    def is_unchanged(self, tensors: Sequence[torch.Tensor]) -> bool:
        return all(self.versions[id(tensor)] == version_of(tensor) for tensor in tensors)


class _Replay(TorchFunctionMode):
    def __init__(self, log: _Log, layer: nn.Module) -> None:
        super().__init__()
        self.log, self.numbering = log, _Numbering(layer)
        self.done = 0
        self.has_strayed = False

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        call, result = self.log.calls[self.done] if self.done < len(self.log.calls) else (None, None)
        self.has_strayed |= call != self.numbering.describe_call(func, args, kwargs)
        if self.has_strayed:
            raise Doubt
        self.done += 1
        # Mapping over a Size would turn it into a tuple, which the log's later calls do not have.
        return result if isinstance(result, torch.Size) else pytree.tree_map_only(torch.Tensor, self._answer, result)

    def call_part(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """No error may leave a module's call, or export would lose track of which module is running."""
        try:
            return forward(*args, **kwargs)
        except Exception:
            self.has_strayed = True

    def _answer(self, logged: torch.Tensor) -> torch.Tensor:
        number = self.log.numbering.numbers[id(logged)]
        if number == len(self.numbering.tensors):
            with unobserved():
                self.numbering.add(hollow_tensor(_Answer, logged.requires_grad))
        return self.numbering.tensors[number]


@dataclass
class Repeats:
    """The shortcuts of one trace."""

    choices: Mapping[str, str | None] | None = None
    """From an earlier trace: the layer that each one repeats. Without them, logs are tried until one fits."""
    found: dict[str, str | None] = field(default_factory=dict)
    calls: list[tuple[str, str]] = field(default_factory=list)
    """For each marker, the layer that was traced and the one that repeats it."""
    has_retried: bool = False
    """Whether some layer's Python has run twice. It may have left traces, so such a trace only serves as `choices`."""
    _logs: dict[object, list[_Log]] = field(default_factory=dict)

    def taken(self, model: nn.Module, watcher: Watcher) -> contextlib.AbstractContextManager[None]:
        layers = layers_of(model).items()
        return _forwards(
            {layer: functools.partial(self._call, name, layer, layer.forward, watcher) for name, layer in layers}
        )

    def _call(
        self, name: str, layer: nn.Module, forward: Callable[..., Any], watcher: Watcher, /, *args: Any, **kwargs: Any
    ) -> Any:
        kind = _kind(layer)
        if name in self.found:  # a second call, whose scopes are numbered on from the first one's
            if self.found[name] or name in self.found.values():
                raise Doubt
            self._logs[kind] = [log for log in self._logs.get(kind, []) if log.name != name]
            return forward(*args, **kwargs)
        self.found[name] = None
        logs = self._logs.setdefault(kind, [])
        if not watcher.is_plain:
            return forward(*args, **kwargs)
        parts = list(layer.modules())[1:]
        for log in (
            logs[-_MOST_LOGS_TRIED:] if self.choices is None else [n for n in logs if n.name == self.choices[name]]
        ):
            replay = _Replay(log, layer)
            try:
                with _forwards({part: functools.partial(replay.call_part, part.forward) for part in parts}), replay:
                    output = forward(*args, **kwargs)
                return self._mark(name, replay, output)
            except Exception:
                if self.choices is not None:
                    raise
                self.has_retried = True
        with _Log(name, layer) as log:
            output = forward(*args, **kwargs)
        if (
            log.is_repeatable
            and not any(map(_may_be_a_number, log.numbering.given))
            and watcher.is_plain
            and log.is_unchanged(log.numbering.given)
        ):
            log.note_versions(log.numbering.tensors)
            logs.append(log)
        return output

    def _mark(self, name: str, replay: _Replay, output: Any) -> Any:
        """The layer's output, with the results of a marker in place of the answers."""
        log, ours = replay.log, replay.numbering
        leaves, spec = pytree.tree_flatten(output)
        numbers = list(dict.fromkeys(ours.numbers[id(leaf)] for leaf in leaves if isinstance(leaf, _Answer)))
        results, theirs = [log.numbering.tensors[number] for number in numbers], log.numbering.given
        has_gradient = any(tensor.requires_grad for tensor in theirs)
        if (
            replay.has_strayed
            or replay.done < len(log.calls)
            or not (results and log.is_unchanged([*theirs, *results]))
            or any(result.requires_grad != (has_gradient and result.is_floating_point()) for result in results)
        ):
            raise Doubt
        self.found[name] = log.name
        self.calls.append((log.name, name))
        made = dict(zip(numbers, REPEAT(theirs, ours.given, results, len(self.calls) - 1)))
        return pytree.tree_unflatten([made[ours.numbers[id(x)]] if isinstance(x, _Answer) else x for x in leaves], spec)


def _may_be_a_number(tensor: torch.Tensor) -> bool:
    """Export writes such a tensor's value into the graph where it stands for a number, as in `x[:, :n]`."""
    with unobserved():
        return not isinstance(tensor, nn.Parameter) and all(type(size) is int and size == 1 for size in tensor.shape)


@contextlib.contextmanager
def _forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module in forwards:
            del vars(module)["forward"]


def layers_of(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost numbered modules that have a twin, and neither hooks nor parts that stand elsewhere too."""
    names = Counter(id(module) for _, module in model.named_modules(remove_duplicate=False))
    found: dict[str, nn.Module] = {}

    def is_own(part: nn.Module) -> bool:
        return names[id(part)] == 1 and "forward" not in vars(part)

    def visit(prefix: str, parent: nn.Module) -> None:
        children = dict(parent.named_children())
        classes = Counter(type(child) for name, child in children.items() if name[-1].isdigit())
        for name, child in children.items():
            is_container = isinstance(child, nn.ModuleList | nn.ModuleDict)
            if not name[-1].isdigit() or classes[type(child)] < 2 or is_container:
                visit(f"{prefix}{name}.", child)
            elif list(child.children()) and not forward_hook_ids(child) and all(map(is_own, child.modules())):
                found[prefix + name] = child

    visit("", model)
    return found


def _kind(layer: nn.Module) -> object:
    parts = tuple((name, type(part)) for name, part in layer.named_modules())
    with unobserved():
        return parts, tuple((name, p.shape, p.dtype, p.requires_grad) for name, p in layer.named_parameters())
