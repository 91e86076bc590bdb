"""The log of a layer's calls to torch, from which a later layer's equal calls are answered."""

import contextlib
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode

from stageplan.capture.flex import as_plain_attention
from stageplan.capture.guards import SYMBOLIC
from stageplan.torch_internals import (
    FLEX_ATTENTION,
    SET_GRAD_ENABLED,
    pytree,
    storageless_tensor,
    unobserved,
    version_of,
)

_READS_OF_FORM = frozenset(
    {"__get__", "__len__", "size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "is_complex"}
    | {"sym_min", "sym_max", "promote_types"}
)
_PLAIN = (type(None), type(...), bool, int, float, complex, str, torch.dtype, torch.device, torch.memory_format)


class Doubting(Protocol):
    is_in_doubt: bool
    """Whether no shortcut of the trace can be trusted."""
    with_gradients: bool


class Answer(torch.Tensor):
    """What a replayed call returns in place of a tensor. A use that no mode replaces puts every shortcut in doubt."""

    __slots__ = ("logged", "repeats")  # its other attributes are the user's
    logged: torch.Tensor
    repeats: Doubting

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        """A fake tensor answers this in Python, so it is in no log."""
        return self.logged.device

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        for leaf in pytree.tree_leaves((args, kwargs)):
            if isinstance(leaf, Answer):
                leaf.repeats.is_in_doubt = True
        return func(*logged(args), **logged(kwargs or {}))

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]


def logged(tree: Any) -> Any:
    """With traced tensors in place of answers: they have the right form, and the wrong values."""
    has_answers = any(isinstance(leaf, Answer) for leaf in pytree.tree_leaves(tree))
    return pytree.tree_map_only(Answer, lambda answer: answer.logged, tree) if has_answers else tree


def state_of(tensor: torch.Tensor) -> tuple[int, bool]:
    """A parametrization raises a parameter's version, and writes nothing. Conversion sees to true writes to one."""
    with unobserved():
        return 0 if isinstance(tensor, nn.Parameter) else version_of(tensor), tensor.requires_grad


def _sets_state(func: Any, args: Sequence[Any]) -> bool:
    name = getattr(func, "__name__", "")
    if name == "requires_grad_" and len(args) == 2:
        return args[1] is not state_of(args[0])[1]
    return name in ("__set__", "requires_grad_")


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
            if isinstance(item, Answer):  # another layer's
                item.repeats.is_in_doubt = True
                return object()
            self.given.append(item)
            layout = self._describe((item.shape, item.stride()))
            kind = type(item), layout, item.dtype, item.device, item.requires_grad
            return self.add(item), self._names.get(id(item)), kind
        if isinstance(item, list | tuple):
            return type(item), *map(self._describe, item)
        if isinstance(item, dict):
            return dict, *map(self._describe, item.items())
        if isinstance(item, slice):
            return slice, self._describe((item.start, item.stop, item.step))
        if isinstance(item, SYMBOLIC):
            return type(item), item.node.expr
        return repr(item) if issubclass(type(item), _PLAIN) else object()  # which equals nothing


class CallLog(TorchFunctionMode):
    """The calls of one layer. They are answered for as long as they equal an earlier layer's, and then traced."""

    def __init__(self, name: str, layer: nn.Module, earlier: Sequence["CallLog"], repeats: Doubting) -> None:
        super().__init__()
        self.name, self.numbering, self.equal, self._repeats = name, _Numbering(layer), earlier, repeats
        self.calls: list[tuple[Any, Any]] = []
        self.states: dict[int, tuple[int, bool]] = {}
        self.is_repeatable, self.has_answered = True, False
        self.wants_gradients = repeats.with_gradients
        """As the layer's own `no_grad` and `enable_grad` have it."""
        self._is_in_set = False

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        # `set_` goes past this mode to the tracer, whose own calls then arrive here. Conversion sees to it.
        self._is_in_set = (self._is_in_set or func is torch.ops.aten.set_.source_Tensor) and get_proxy_mode() is None
        if self._is_in_set:
            return func(*args, **(kwargs or {}))
        if func is FLEX_ATTENTION:  # its functions are new in each layer, and what they compute is not
            with self:
                return as_plain_attention(*args, **(kwargs or {}))
        numbering, at = self.numbering, len(self.calls)
        call = numbering.describe_call(func, args, kwargs), self.wants_gradients
        self.note_states(numbering.given[len(self.states) :])
        self.equal = [log for log in self.equal if at < len(log.calls) and log.calls[at][0] == call]
        # A custom Function's forward runs without gradients unasked, and its backward would not be seen.
        self.is_repeatable &= torch.is_grad_enabled() == self.wants_gradients
        if func is SET_GRAD_ENABLED:  # in a repeat it takes effect, but leaves no region in the trace
            self.has_answered |= bool(self.equal)
            with unobserved() if self.equal else contextlib.nullcontext():
                func(*args)
            result, self.wants_gradients = None, torch.is_grad_enabled()
        else:
            result = self._replay(self.equal[0], at) if self.equal else self._trace(func, args, kwargs or {})
        self.calls.append((call, result))
        return result

    def _trace(self, func: Any, args: Sequence[Any], kwargs: Any) -> Any:
        self.is_repeatable &= not _sets_state(func, args)
        result = func(*logged(args), **logged(kwargs)) if self.has_answered else func(*args, **kwargs)
        # A number that is read from a tensor's contents would be answered with this layer's.
        gives_numbers = any(not isinstance(leaf, torch.Tensor | None) for leaf in pytree.tree_leaves(result))
        self.is_repeatable &= not gives_numbers or getattr(func, "__name__", "") in _READS_OF_FORM
        pytree.tree_map_only(torch.Tensor, self.numbering.add, result)
        return result

    def _replay(self, log: "CallLog", at: int) -> Any:
        def answer(theirs: torch.Tensor) -> torch.Tensor:
            number = log.numbering.numbers[id(theirs)]
            if number == len(self.numbering.tensors):
                with unobserved():
                    empty: Any = storageless_tensor(Answer, theirs.requires_grad)
                empty.logged, empty.repeats = logged(theirs), self._repeats
                self.numbering.add(empty)
            return self.numbering.tensors[number]

        self.has_answered, result = True, log.calls[at][1]
        # Mapping over a Size would turn it into a tuple, which the log's later calls do not have.
        return result if isinstance(result, torch.Size) else pytree.tree_map_only(torch.Tensor, answer, result)

    def note_states(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            self.states.setdefault(id(tensor), state_of(tensor))

    def is_unchanged(self, tensors: Sequence[torch.Tensor]) -> bool:
        return all(self.states[id(tensor)] == state_of(tensor) for tensor in tensors)

    def can_give(self, numbers: Sequence[int]) -> bool:
        """Whether a marker can stand for a repeat of this layer, which returns the tensors with these numbers."""
        given, results = self.numbering.given, [self.numbering.tensors[number] for number in numbers]
        has_gradient = self._repeats.with_gradients and any(tensor.requires_grad for tensor in given)
        return (
            bool(results)
            and self.is_unchanged([*given, *results])
            and all(each.requires_grad == (has_gradient and each.is_floating_point()) for each in logged(results))
        )
