"""Splits a backward pass in two, for the zero-bubble schedules (arXiv 2401.10241).

torch can split one by walking autograd's graph, but then loses or refuses the gradients of tied, frozen and
FSDP-held weights. So it is told to run every backward whole, and the products defer their own weights' gradients.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional

_Product = tuple[GradientEdge, torch.Tensor, torch.Tensor]
"""A weight, and two tensors whose product over all their rows is its gradient."""
_Defer = Callable[[torch.Tensor, torch.Tensor], None]
"""Takes a product's input and its output's gradient."""


class DeferredGradients:
    """Has a method in place of each operator that `deferrable_weight` accepts."""

    def __init__(self) -> None:
        self._products: list[_Product] = []

    def linear(self, data: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if not torch.is_grad_enabled():
            return functional.linear(data, weight, bias)
        edge = get_gradient_edge(weight)
        return _InputHalf.apply(data, weight.detach(), bias, lambda x, dy: self._products.append((edge, dy, x)))

    def addmm(self, bias: torch.Tensor, data: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        if not torch.is_grad_enabled():
            return functional.linear(data, weight.T, bias)
        edge = get_gradient_edge(weight)
        return _InputHalf.apply(data, weight.detach().T, bias, lambda x, dy: self._products.append((edge, x, dy)))

    def take(self) -> Callable[[], None]:
        """The weights' half of the backward pass that has just ended."""
        products, self._products = self._products, []

        def weight_half() -> None:
            while products:
                weight, left, right = products.pop()
                torch.autograd.backward([weight], [left.flatten(0, -2).T @ right.flatten(0, -2)])

        return weight_half


class _InputHalf(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, data: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, defer: _Defer
    ) -> torch.Tensor:
        ctx.save_for_backward(data, weight)
        ctx.defer = defer
        return functional.linear(data, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (data, weight), gradient = ctx.saved_tensors, gradients[0].contiguous()
        ctx.defer(data.detach(), gradient)
        return gradient @ weight, None, gradient.flatten(0, -2).sum(0) if ctx.needs_input_grad[2] else None, None
