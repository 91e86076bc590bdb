"""Makes a region's two passes operators of torch's: compilation leaves them whole, and recomputation can keep them."""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from stageplan.ir.values import leaves, map_leaves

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


class KernelCall(abc.ABC):
    """A dataclass whose fields are the operator's arguments, the tensors first. Only its first result has a gradient.

    Gradients, and the flags that say which are `wanted`, follow the tensor fields with their lists flattened. They may
    stop after the last tensor that can have one.
    """

    saves_first_result: ClassVar[bool] = True
    """For backward, which always gets the others."""

    @abc.abstractmethod
    def forward(self) -> Tensors: ...

    @abc.abstractmethod
    def backward(self, gradient: torch.Tensor, results: Tensors, wanted: Sequence[bool]) -> Gradients: ...

    @abc.abstractmethod
    def new_results(self) -> Tensors:
        """With the shapes and strides of `forward`'s, for the compiler."""

    @abc.abstractmethod
    def new_gradients(self, wanted: Sequence[bool]) -> Gradients:
        """The same for `backward`."""


def as_operator(name: str, call: Any) -> Any:
    """The differentiable operator `stageplan::name`, which takes the fields of a `KernelCall`."""
    fields = dataclasses.fields(call)
    arguments = ", ".join(f"{(_TENSOR_TYPES | _OTHER_TYPES)[field.type]} {field.name}" for field in fields)
    tensor_fields = sum(field.type in _TENSOR_TYPES for field in fields)

    def backward_pass(gradient: torch.Tensor, results: Tensors, wanted: list[bool], *args: Any) -> Tensors:
        return list(itertools.compress(call(*args).backward(gradient, results, wanted), wanted))

    def new_gradients(gradient: torch.Tensor, results: Tensors, wanted: list[bool], *args: Any) -> Tensors:
        return list(itertools.compress(call(*args).new_gradients(wanted), wanted))

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        tensors, ctx.settings = inputs[:tensor_fields], inputs[tensor_fields:]
        ctx.wanted = map_leaves(tensors, lambda tensor: tensor is not None and tensor.requires_grad)
        ctx.set_materialize_grads(False)  # the other results are large, and have no gradient
        ctx.zeros = functools.partial(torch.zeros, output[0].shape, dtype=output[0].dtype, device=output[0].device)
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(*leaves(tensors), *(output if call.saves_first_result else output[1:]))

    def differentiate(ctx: Any, gradients: Tensors) -> tuple[Any, ...]:
        saved = iter(ctx.saved_tensors)
        tensors = map_leaves(ctx.wanted, lambda _: next(saved))
        gradient = ctx.zeros() if gradients[0] is None else gradients[0]  # as a custom backward may give
        found = iter(backward(gradient, list(saved), leaves(ctx.wanted), *tensors, *ctx.settings))
        of_tensors = map_leaves(ctx.wanted, lambda is_wanted: next(found) if is_wanted else None)
        return *of_tensors, *(None for _ in ctx.settings)

    forward = torch.library.custom_op(
        f"stageplan::{name}", lambda *args: call(*args).forward(), mutates_args=(), schema=f"({arguments}) -> Tensor[]"
    )
    backward = torch.library.custom_op(
        f"stageplan::{name}_backward",
        backward_pass,
        mutates_args=(),
        schema=f"(Tensor gradient, Tensor[] results, bool[] wanted, {arguments}) -> Tensor[]",
    )
    forward.register_fake(lambda *args: call(*args).new_results())
    forward.register_autograd(differentiate, setup_context=save)
    backward.register_fake(new_gradients)
    return forward
