"""The backward of the experts' body, round by round, and of the preparation of their weights."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from stageplan.regions.experts.dispatch.interface import Arrival, Results
from stageplan.regions.experts.products import Groups
from stageplan.regions.library import Gradients, Tensors
from stageplan.torch_internals import storage_id, with_autograd

_AddedTo = Callable[[torch.Tensor | None], torch.Tensor]
"""Adds one round's gradient of a stack to the total so far."""


class _Product(torch.autograd.Function):
    """Its result may be `known`. The stack's gradient is added up by `add_gradient`, and not by autograd."""

    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, stack: torch.Tensor, groups: Groups, known: Any, add_gradient: Any
    ) -> Any:
        ctx.save_for_backward(rows if stack.requires_grad else None, stack)
        ctx.groups, ctx.add_gradient = groups, add_gradient
        return groups.times(rows, stack) if known is None else known.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (rows, stack), given = ctx.saved_tensors, gradients[0]
        if rows is not None:
            ctx.add_gradient(functools.partial(ctx.groups.stack_gradient, rows, given, stack))
        return ctx.groups.times(given, stack.mT) if ctx.needs_input_grad[0] else None, None, None, None, None


class BodyBackward:
    def __init__(
        self,
        run_body: Callable[..., torch.Tensor],
        products: Sequence[tuple[int, bool]],
        leaves: Tensors,
        prepared: Tensors,
        trains_tokens: bool,
        trains_weights: bool,
        waits: bool,
    ) -> None:
        """`products` are each one's stack, and whether its result is kept. `prepared` is made from the `leaves`.

        If it `waits`, the products for the stacks' gradients run only in `of_operands`.
        """
        self._run_body, self._products, self._leaves, self._prepared = run_body, products, leaves, prepared
        self._trains_tokens, self._trains_weights, self._waits = trains_tokens, trains_weights, waits
        self._detached = [each.detach().requires_grad_(each.requires_grad) for each in prepared]
        self._totals: list[torch.Tensor | None] = [None] * len(prepared)
        self._waiting: list[tuple[int, _AddedTo]] = []

    def of_round(self, kept: Tensors, each: Arrival, received: Tensors) -> Results:
        """Takes what `Dispatch.backward` sends. `kept` are the forward's buffers."""
        buffers = [buffer[each.kept] for buffer in kept] if each.kept else []
        rows = each.by_expert(received.pop()) if len(received) > 2 else buffers.pop()
        (given, weights), products = received, iter(self._products)
        received.clear()
        if not len(rows):
            return [rows if self._trains_tokens else None, given.new_empty(0) if self._trains_weights else None]

        def product(rows: torch.Tensor, stack: torch.Tensor) -> torch.Tensor:
            at, is_kept = next(products)
            unneeded = rows.new_zeros(()).expand(len(rows), stack.shape[2])
            known = None if not each.kept else buffers.pop(0) if is_kept else unneeded
            return _Product.apply(rows, stack, each.groups, known, functools.partial(self._add, at))

        with with_autograd():
            rows = rows.detach().requires_grad_(self._trains_tokens)
            result = self._run_body(rows, each.groups, self._detached, product)
        of_weights = None
        if self._trains_weights:
            results = buffers.pop() if each.kept else each.by_sender(result.detach())
            of_weights = torch.bmm(given[:, None], results[..., None]).flatten()
            del results
        given = each.by_expert(given.mul_(weights[:, None]))
        of_rows = self._differentiate(result, rows, given) if result.requires_grad else None
        return [None if of_rows is None else each.by_sender(of_rows), of_weights]

    def _differentiate(self, result: torch.Tensor, rows: torch.Tensor, given: torch.Tensor) -> torch.Tensor | None:
        leaves = {at: leaf for at, leaf in enumerate([*self._detached, rows]) if leaf.requires_grad}
        with with_autograd():
            found = dict(zip(leaves, torch.autograd.grad(result, [*leaves.values()], given, allow_unused=True)))
        of_rows = found.pop(len(self._detached), None)
        for at, gradient in found.items():
            if gradient is not None:
                total = self._totals[at]
                self._totals[at] = gradient if total is None else total + gradient
        return of_rows

    def _add(self, at: int, added_to: _AddedTo) -> None:
        if self._waits:
            self._waiting.append((at, added_to))
        else:
            self._totals[at] = added_to(self._totals[at])

    def of_operands(self) -> Gradients:
        """Once all rounds have run."""
        while self._waiting:
            at, added_to = self._waiting.pop()
            self._totals[at] = added_to(self._totals[at])
        return _through_preparation(self._leaves, self._prepared, self._totals)


def _through_preparation(leaves: Tensors, prepared: Tensors, totals: Gradients) -> Gradients:
    """The gradients of the trained `leaves`, from those of the `prepared` weights. Each has memory of its own."""
    trained = [leaf for leaf in leaves if leaf.requires_grad]
    pairs = [(each, total) for each, total in zip(prepared, totals) if each.requires_grad]
    if pairs:
        roots, seeds = zip(*((each, torch.zeros_like(each) if total is None else total) for each, total in pairs))
        with with_autograd():
            found = torch.autograd.grad(roots, trained, seeds, materialize_grads=True)
    else:
        found = tuple(map(torch.zeros_like, trained))
    own: dict[torch.Tensor, torch.Tensor] = {}
    for leaf, gradient in zip(trained, found):
        is_shared = storage_id(gradient) in map(storage_id, own.values())  # as the two terms of a sum's are
        own[leaf] = gradient.clone(memory_format=torch.contiguous_format) if is_shared else gradient.contiguous()
    return [own.get(leaf) for leaf in leaves]
