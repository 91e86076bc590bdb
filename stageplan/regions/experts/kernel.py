"""The region's two passes. Their results have fixed shapes, whatever the routing.

Backward gets the products' results, and computes the light operators between them again. Every rank issues the same
collectives, also one that has no slots.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from stageplan.regions import routine
from stageplan.regions.experts import body_routine
from stageplan.regions.experts.dispatch import Dispatch, Round, add_to_tally, capacity, count_slots
from stageplan.regions.experts.products import Groups, has_one_kernel
from stageplan.regions.library import Gradients, KernelCall, Tensors, as_operator
from stageplan.sharding.collectives import Axis
from stageplan.torch_internals import storage_id, with_autograd


@dataclass
class _RunExperts(KernelCall):
    """Gives each token's sum. And for backward: each slot's result, the counts of slots, and what is kept."""

    tokens: torch.Tensor
    weights: torch.Tensor
    operands: Tensors
    """For the rank's own experts."""
    ids: torch.Tensor
    tally: torch.Tensor | None
    group: str
    ranks: int
    waves: int
    experts: int
    """Of all ranks."""
    width: int
    """Of the result, as is `dtype`."""
    dtype: torch.dtype
    preparation: str
    body: str
    stacks: Sequence[int]
    """For each product, the place of its stack among the prepared weights."""
    are_kept: Sequence[bool]
    """For each product, whether backward needs its result."""
    is_trained: bool
    is_compiled: bool

    saves_first_result = False

    @functools.cached_property
    def _axis(self) -> Axis:
        return Axis.named(self.group)

    def _routing(self) -> torch.Tensor:
        """Even on a fake group, where a dry run's router sees values that mean nothing."""
        if not self.group or dist.get_backend(self._axis.group) != "fake":
            return self.ids
        return torch.arange(self.ids.numel(), device=self.ids.device).view(self.ids.shape) % self.experts

    def _needs_the_host(self, prepared: Tensors) -> bool:
        return self.ranks > 1 or not all(has_one_kernel(prepared[at]) for at in self.stacks)

    def _new_kept(self, prepared: Tensors) -> Tensors:
        """For the products' results, and then for the tokens that come. A rank on its own gathers those again."""
        like = [prepared[at] for at, is_kept in zip(self.stacks, self.are_kept) if is_kept]
        like = [*like, self.tokens] if self.ranks > 1 else like
        slots = capacity(self.ids.numel(), self.ranks)
        return [each.new_empty(slots, each.shape[-1]) for each in like] if self.is_trained else []

    def _new_rows(self, count: int) -> torch.Tensor:
        return self.tokens.new_empty(count, self.width, dtype=self.dtype)

    def run_body(self, rows: torch.Tensor, groups: Groups, prepared: Tensors, product: Any) -> torch.Tensor:
        first = self._axis.rank * self.experts // self.ranks
        return body_routine.run(self.body, first, self.is_compiled, rows, groups, prepared, product)

    def new_results(self) -> Tensors:
        prepared = routine.run(self.preparation, [*self.operands])
        device = "cpu" if self._needs_the_host(prepared) else self.ids.device
        counts = torch.empty(self.ranks, self.experts + (self.ranks > 1), dtype=torch.long, device=device)
        by_slot = self._new_rows(self.ids.numel() if self.is_trained else 0)
        return [self._new_rows(self.tokens.shape[0]), by_slot, counts, *self._new_kept(prepared)]

    def forward(self) -> Tensors:
        prepared, ids = routine.run(self.preparation, [*self.operands]), self._routing()
        counts = count_slots(ids, self.experts, self._axis)
        if self._needs_the_host(prepared):
            counts = counts.cpu()  # the host waits here
        if self.tally is not None:
            add_to_tally(self.tally, counts[:, : self.experts])
        dispatch, is_alone, no_rows = Dispatch(ids, counts, self._axis, self.waves), self.ranks == 1, self._new_rows(0)
        kept = [] if is_alone else self._new_kept(prepared)

        def compute(each: Round, received: Tensors) -> torch.Tensor:
            buffers = [buffer[each.kept] for buffer in kept] if each.kept else []
            rows = each.by_expert(received.pop(), buffers.pop() if buffers else None)
            are_kept = iter(self.are_kept)

            def product(rows: torch.Tensor, stack: torch.Tensor) -> torch.Tensor:
                is_kept = next(are_kept) and self.is_trained
                result = each.groups.times(rows, stack, buffers.pop(0) if is_kept and buffers else None)
                if is_kept and is_alone:
                    kept.append(result)
                return result

            return self.run_body(rows, each.groups, prepared, product) if len(rows) else no_rows

        by_slot = dispatch.run(lambda each: [dispatch.permuted(self.tokens, each.slots)], compute, no_rows).contiguous()
        if is_alone and storage_id(by_slot) in map(storage_id, kept):  # an operator's results may not share memory
            by_slot = by_slot.clone()
        return [dispatch.combined(by_slot, self.weights), by_slot if self.is_trained else no_rows, counts, *kept]

    def new_gradients(self, wanted: Sequence[bool]) -> Gradients:
        return [each.new_empty(each.shape) for each in (self.tokens, self.weights, *self.operands)]

    def backward(self, gradient: torch.Tensor, results: Tensors, wanted: Sequence[bool]) -> Gradients:
        by_slot, counts, *kept = results
        trains_tokens, trains_weights, *trains_operands = wanted[: 2 + len(self.operands)]
        dispatch = Dispatch(self._routing(), counts, self._axis, self.waves)
        weights, of_weights = self.weights.flatten()[dispatch.order], by_slot.new_empty(len(by_slot))

        def of_results(slots: slice) -> torch.Tensor:
            """It also writes the gradients of these slots' weights."""
            rows = dispatch.permuted(gradient, slots)
            if trains_weights:
                of_weights[slots] = torch.bmm(rows[:, None], by_slot[slots, :, None]).flatten()
            return rows.mul_(weights[slots, None])

        def sent(each: Round) -> Tensors:
            if each.kept and self.ranks > 1:  # the experts' rank still has the tokens
                return [of_results(each.slots)]
            return [of_results(each.slots), dispatch.permuted(self.tokens, each.slots)]

        with with_autograd():
            leaves = [
                each.detach().requires_grad_(is_trained) for each, is_trained in zip(self.operands, trains_operands)
            ]
            prepared = routine.run(self.preparation, [*leaves])
        body, of_tokens = _BodyBackward(self, kept, prepared, trains_tokens), None
        if trains_tokens:
            of_tokens = dispatch.combined(dispatch.run(sent, body, self.tokens))
        elif any(trains_operands):
            dispatch.run(sent, body, None)
        else:
            of_results(slice(None))
        by_token = of_weights[dispatch.places].to(self.weights.dtype) if trains_weights else None
        return [of_tokens, by_token, *_through_preparation(leaves, prepared, body.totals)]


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


class _BodyBackward:
    """Goes through the rounds, and adds up the gradients of the prepared weights."""

    def __init__(self, call: _RunExperts, kept: Tensors, prepared: Tensors, trains_tokens: bool) -> None:
        self._call, self._kept, self._trains_tokens = call, kept, trains_tokens
        self._prepared = [each.detach().requires_grad_(each.requires_grad) for each in prepared]
        self.totals: list[torch.Tensor | None] = [None] * len(prepared)

    def __call__(self, each: Round, received: Tensors) -> torch.Tensor:
        """Takes the gradient of the results, and the tokens unless they were kept. Gives the tokens' gradient."""
        call, buffers = self._call, [buffer[each.kept] for buffer in self._kept] if each.kept else []
        rows = each.by_expert(received.pop()) if len(received) > 1 else buffers.pop()
        given, products = each.by_expert(received.pop()), zip(call.stacks, call.are_kept)
        if not len(rows):
            return rows

        def product(rows: torch.Tensor, stack: torch.Tensor) -> torch.Tensor:
            at, is_kept = next(products)
            unneeded = rows.new_zeros(()).expand(len(rows), stack.shape[2])
            known = unneeded if not is_kept else buffers.pop(0) if buffers else None
            return _Product.apply(rows, stack, each.groups, known, functools.partial(self._add, at))

        with with_autograd():
            rows = rows.detach().requires_grad_(self._trains_tokens)
            result = call.run_body(rows, each.groups, self._prepared, product)
            leaves = {at: leaf for at, leaf in enumerate([*self._prepared, rows]) if leaf.requires_grad}
            found = dict(zip(leaves, torch.autograd.grad(result, [*leaves.values()], given, allow_unused=True)))
        of_rows = found.pop(len(self._prepared), rows)
        for at, gradient in found.items():
            if gradient is not None:
                total = self.totals[at]
                self.totals[at] = gradient if total is None else total + gradient
        return of_rows

    def _add(self, at: int, added_to: Callable[[torch.Tensor | None], torch.Tensor]) -> None:
        self.totals[at] = added_to(self.totals[at])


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


run_experts = as_operator("experts", _RunExperts)
