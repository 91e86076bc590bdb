"""Splits a backward pass in two, for the zero-bubble schedules (arXiv 2401.10241).

torch can split one by walking autograd's graph, but then loses or refuses the gradients of tied, frozen and
FSDP-held weights. So every backward runs whole, and the products defer their own weights' gradients.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional

from stageplan.regions.library import Defer, Gradients

_Defer = Callable[[torch.Tensor, torch.Tensor], None]
"""Takes a product's input and its output's gradient."""


class DeferredGradients:
    """Has a method in place of each operator that `deferrable_weight` accepts."""

    def __init__(self) -> None:
        self._products: list[tuple[list[GradientEdge], Callable[[], Gradients]]] = []

    def of(self, weights: Sequence[torch.Tensor]) -> Defer:
        """For a kernel that is given these weights detached."""
        edges = list(map(get_gradient_edge, weights))

        def defer(gradients: Callable[[], Gradients], waits: bool = True) -> None:
            if waits:
                self._products.append((edges, gradients))
            else:
                _add(edges, gradients)

        return defer

    def linear(self, data: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if not torch.is_grad_enabled():
            return functional.linear(data, weight, bias)
        defer = self.of([weight])
        return _InputHalf.apply(data, weight.detach(), bias, lambda x, dy: defer(lambda: [_over_rows(dy, x)]))

    def addmm(self, bias: torch.Tensor, data: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        if not torch.is_grad_enabled():
            return functional.linear(data, weight.T, bias)
        defer = self.of([weight])
        return _InputHalf.apply(data, weight.detach().T, bias, lambda x, dy: defer(lambda: [_over_rows(x, dy)]))

    def take(self) -> Callable[[], None]:
        """The weights' half of the backward pass that has just ended."""
        products, self._products = self._products, []

        def weight_half() -> None:
            while products:
                _add(*products.pop())

        return weight_half


@torch.no_grad()
def _add(weights: list[GradientEdge], gradients: Callable[[], Gradients]) -> None:
    torch.autograd.backward(weights, gradients())


def _over_rows(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return left.flatten(0, -2).T @ right.flatten(0, -2)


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
