"""Makes a region's two passes operators of torch's: compilation leaves them whole, and recomputation can keep them."""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Protocol

import torch
from torch.autograd.function import once_differentiable

from stageplan.ir.values import leaves, map_leaves
from stageplan.torch_internals import OpOverload, below_autograd

Tensors = list[torch.Tensor]
Gradients = Sequence[torch.Tensor | None]

_TENSOR_TYPES: dict[object, str] = {torch.Tensor: "Tensor", torch.Tensor | None: "Tensor?", Tensors: "Tensor[]"}
_OTHER_TYPES: dict[object, str] = {
    bool: "bool",
    int: "SymInt",
    int | None: "int?",
    float: "float",
    str: "str",
    torch.dtype: "ScalarType",
    Sequence[int]: "int[]",
    Sequence[bool]: "bool[]",
}


class Defer(Protocol):
    def __call__(self, gradients: Callable[[], Gradients], waits: bool = True) -> None:
        """Takes a function that gives the weights' gradients. If it `waits`, that runs when the schedule has time."""


class KernelCall(abc.ABC):
    """A dataclass whose fields are the operator's arguments, the tensors first.

    Gradients, and the flags that say which are `wanted`, follow the tensor fields with their lists flattened. They may
    stop after the last tensor that can have one.
    """

    saves_outputs: ClassVar[bool] = True
    """For backward, which always gets the other results."""
    defer: Defer | None = None
    """If it is set, the backward leaves the weights' gradients to it."""

    @property
    def outputs(self) -> int:
        """How many of the results, from the first on, have a gradient."""
        return 1

    @property
    def saves_first_input(self) -> bool:
        """Otherwise its backward gets only that tensor's shape."""
        return True

    def inputs_to_save(self, tensors: Sequence[Any]) -> list[Any]:
        first, *others = leaves(tensors)
        return [first if self.saves_first_input else first.new_empty(()).expand(first.shape), *others]

    @abc.abstractmethod
    def forward(self) -> Tensors: ...

    @abc.abstractmethod
    def backward(self, given: Tensors, results: Tensors, wanted: Sequence[bool]) -> Gradients: ...

    @abc.abstractmethod
    def new_results(self) -> Tensors:
        """With the shapes and strides of `forward`'s, for the compiler."""

    @abc.abstractmethod
    def new_gradients(self, wanted: Sequence[bool]) -> Gradients:
        """The same for `backward`."""

    def begin(self) -> Callable[[], Tensors]:
        """Starts what needs no attention for a while, and gives the rest of `forward`."""
        return self.forward

    def begin_backward(
        self, given: Tensors, results: Tensors, wanted: Sequence[bool]
    ) -> tuple[Gradients, Callable[[], Gradients]]:
        """The gradients that are at hand, and a function that waits for the others."""
        return self.backward(given, results, wanted), tuple

    def directly(self, defer: Defer | None = None) -> Callable[[], Sequence[torch.Tensor]]:
        """Begins it without the operator, so it cannot be compiled, or kept whole by a recomputation.

        Gives the function for its differentiable results. What runs until then runs in backward's pause too.
        """
        tensors, settings = _split(type(self), [getattr(self, field.name) for field in _fields(type(self))])
        saving, held = (
            _Saving(type(self), tensors, settings),
            _Hold.apply(self.inputs_to_save(tensors), *leaves(tensors)),
        )
        with torch.no_grad():
            rest = self.begin()
        return lambda: _Direct.apply(rest, self.outputs, saving, defer, held, *leaves(tensors))


_fields = functools.cache(dataclasses.fields)


@functools.cache
def _tensor_fields(call: Any) -> int:
    return sum(field.type in _TENSOR_TYPES for field in _fields(call))


def _split(call: Any, arguments: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    """Into the tensors and the others."""
    return arguments[: _tensor_fields(call)], arguments[_tensor_fields(call) :]


class _Saving:
    """What a call's backward needs besides tensors."""

    def __init__(self, call: Any, tensors: Sequence[Any], settings: Sequence[Any]) -> None:
        self.call, self.settings = call, settings
        self.wanted = map_leaves(tuple(tensors), lambda tensor: tensor is not None and tensor.requires_grad)
        self._zeros: list[Callable[[], torch.Tensor]] = []

    def results_to_save(self, ctx: Any, results: Tensors, outputs: int) -> Tensors:
        ctx.set_materialize_grads(False)  # the other results are large, and have no gradient
        ctx.mark_non_differentiable(*results[outputs:])
        self._zeros = [
            functools.partial(torch.zeros, t.shape, dtype=t.dtype, device=t.device) for t in results[:outputs]
        ]
        return results if self.call.saves_outputs else results[outputs:]

    def arguments(self, saved: Iterator[torch.Tensor]) -> tuple[Any, ...]:
        return *map_leaves(self.wanted, lambda _: next(saved)), *self.settings

    def given(self, gradients: Gradients) -> Tensors:
        """An unused output has none, and a custom backward may give none."""
        return [zeros() if gradient is None else gradient for zeros, gradient in zip(self._zeros, gradients)]


class _Hold(torch.autograd.Function):
    """Saves a call's inputs before it runs. A recomputation that needs nothing more then stops short of the call.

    Autograd goes through its nodes latest first, so this one's backward can wait for what the call's has left.
    """

    @staticmethod
    def forward(ctx: Any, saved: list[Any], *tensors: Any) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return tensors[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *_where_wanted(vars(ctx).pop("rest")(), ctx.needs_input_grad[1:])


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rest: Any, outputs: int, saving: _Saving, defer: Any, held: torch.Tensor, *_: Any) -> Any:
        results = rest()
        ctx.save_for_backward(*saving.results_to_save(ctx, results, outputs))
        ctx.saving, ctx.defer, ctx.hold = saving, defer, held.grad_fn
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saving, wanted = ctx.saving, leaves(ctx.saving.wanted)
        call = saving.call(*saving.arguments(iter(ctx.hold.saved_tensors)))
        call.defer = ctx.defer
        found, ctx.hold.rest = call.begin_backward(saving.given(gradients), list(ctx.saved_tensors), wanted)
        return None, None, None, None, None, *_where_wanted(found, wanted)


def _where_wanted(gradients: Gradients, wanted: Sequence[bool]) -> Gradients:
    return [gradient if is_wanted else None for is_wanted, gradient in itertools.zip_longest(wanted, gradients)]


class OperatorWithGradients(torch.autograd.Function):
    """`torch.library.register_autograd` would take longer over its lists of tensors than a GPU over most kernels."""

    @staticmethod
    def forward(ctx: Any, passes: tuple[OpOverload, OpOverload], call: Any, arguments: Sequence[Any], *_: Any) -> Any:
        results, made = below_autograd(passes[0], arguments), call(*arguments)
        tensors, settings = _split(call, arguments)
        ctx.saving, ctx.backward_pass = _Saving(call, tensors, settings), passes[1]
        ctx.save_for_backward(*made.inputs_to_save(tensors), *ctx.saving.results_to_save(ctx, results, made.outputs))
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saving, saved, wanted = ctx.saving, iter(ctx.saved_tensors), leaves(ctx.saving.wanted)
        arguments = saving.arguments(saved)
        found = iter(below_autograd(ctx.backward_pass, [saving.given(gradients), list(saved), wanted, *arguments]))
        return None, None, None, *(next(found) if is_wanted else None for is_wanted in wanted)


def as_operator(name: str, call: Any) -> OpOverload:
    """The differentiable operator `stageplan::name`, which takes the fields of a `KernelCall`."""
    declared = ", ".join(f"{(_TENSOR_TYPES | _OTHER_TYPES)[field.type]} {field.name}" for field in _fields(call))

    def backward_pass(given: Tensors, results: Tensors, wanted: list[bool], *args: Any) -> Tensors:
        return list(itertools.compress(call(*args).backward(given, results, wanted), wanted))

    def new_gradients(given: Tensors, results: Tensors, wanted: list[bool], *args: Any) -> Tensors:
        return list(itertools.compress(call(*args).new_gradients(wanted), wanted))

    def differentiable(*args: Any) -> Tensors:
        tensors = leaves(_split(call, args)[0])
        if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
            return list(OperatorWithGradients.apply((forward, backward), call, args, *tensors))
        return below_autograd(forward, args)

    forward = _define(name, declared, lambda *args: call(*args).forward(), lambda *args: call(*args).new_results())
    backward = _define(
        f"{name}_backward", f"Tensor[] given, Tensor[] results, bool[] wanted, {declared}", backward_pass, new_gradients
    )
    torch.library.impl(f"stageplan::{name}", "Autograd", differentiable)
    return forward


def _define(name: str, arguments: str, kernel: Callable[..., Tensors], fake: Callable[..., Tensors]) -> OpOverload:
    """The results may share no memory with the arguments, nor with each other."""
    torch.library.define(f"stageplan::{name}", f"({arguments}) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(f"stageplan::{name}", "default", torch.compiler.disable(kernel))
    torch.library.register_fake(f"stageplan::{name}", fake)
    return getattr(torch.ops.stageplan, name).default
