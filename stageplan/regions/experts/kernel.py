"""The region's two passes. Their results have fixed shapes, whatever the routing.

Backward gets the products' results, and computes the light operators between them again.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from stageplan.regions import routine
from stageplan.regions.experts import body_routine
from stageplan.regions.experts.backward import BodyBackward
from stageplan.regions.experts.dispatch import by_node
from stageplan.regions.experts.dispatch.by_slot import SlotDispatch
from stageplan.regions.experts.dispatch.counts import add_to_tally, count, counts_by_round, gather_counts
from stageplan.regions.experts.dispatch.interface import Arrival, Dispatch, Results, capacity, finished
from stageplan.regions.experts.dispatch.kinds import VARIANTS
from stageplan.regions.experts.products import Groups, has_one_kernel
from stageplan.regions.library import Gradients, KernelCall, Tensors, as_operator
from stageplan.sharding.collectives import Axis
from stageplan.torch_internals import storage_id, with_autograd


@dataclass
class RunExperts(KernelCall):
    """Gives each token's sum. And for backward: the counts of slots, what the experts keep, and what a proxy does."""

    tokens: torch.Tensor
    weights: torch.Tensor
    operands: Tensors
    """For the rank's own experts."""
    ids: torch.Tensor
    tally: torch.Tensor | None
    group: str
    across: str
    within: str
    """These three are the groups of an `ExpertAxis`."""
    ranks: int
    nodes: int
    variant: str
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
    are_trained: Sequence[bool]
    """For each operand. One whose gradient is deferred comes detached."""
    is_trained: bool
    is_compiled: bool

    saves_outputs = False

    def __post_init__(self) -> None:
        self._waves, self._is_by_node = VARIANTS[self.variant if self.ranks > 1 else ""]
        self._keeps_tokens = self.ranks > 1 and not self._is_by_node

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

    def _counts(self, ids: torch.Tensor, prepared: Tensors) -> torch.Tensor:
        if self._is_by_node:
            return by_node.count_by_wave(ids, self.experts, self.nodes, self._waves, self._axis)
        own = count(ids, self.experts)
        if self.ranks > 1:
            return gather_counts(own, capacity(ids.numel()), self._axis)
        return own[None].cpu() if self._needs_the_host(prepared) else own[None]

    def _dispatch(self, ids: torch.Tensor, table: torch.Tensor, at_the_proxy: Tensors) -> Dispatch:
        if self._is_by_node:
            axes = Axis.named(self.across), Axis.named(self.within)
            return by_node.NodeDispatch(ids, table, self.experts, self._waves, *axes, at_the_proxy)
        if self.ranks == 1:
            return SlotDispatch.alone(ids, table[0])
        counts = counts_by_round(table.numpy()[:, :-1], table.numpy()[:, -1], self._waves)
        return SlotDispatch.among(self._axis, ids, counts, self._waves, ahead=self._waves > 1, keeps_tokens=True)

    def _new_kept(self, prepared: Tensors) -> Tensors:
        """For the products' results, for the body's, and for the tokens that come, unless those come again."""
        slots = self.ids.numel() if self.ranks == 1 else capacity(self.ids.numel())
        slots = self._waves * by_node.wave_capacity(self.ids.numel(), self._waves) if self._is_by_node else slots
        like = [prepared[at] for at, is_kept in zip(self.stacks, self.are_kept) if is_kept]
        like += [self._new_rows(0), *[self.tokens] * self._keeps_tokens]
        return [each.new_empty(slots, each.shape[-1]) for each in like] if self.is_trained else []

    def _new_for_proxy(self) -> Tensors:
        return by_node.new_kept(self.tokens, self.weights, self.nodes) if self._is_by_node and self.is_trained else []

    def _new_rows(self, count: int) -> torch.Tensor:
        return self.tokens.new_empty(count, self.width, dtype=self.dtype)

    def _run_body(self, rows: torch.Tensor, groups: Groups, prepared: Tensors, product: Any) -> torch.Tensor:
        first = self._axis.rank * self.experts // self.ranks
        return body_routine.run(self.body, first, self.is_compiled, rows, groups, prepared, product)

    def new_results(self) -> Tensors:
        prepared = routine.run(self.preparation, [*self.operands])
        device = "cpu" if self._needs_the_host(prepared) else self.ids.device
        columns = self._waves * (self.experts + self.nodes) if self._is_by_node else self.experts
        counts = torch.empty(self.ranks, columns + (self.ranks > 1), dtype=torch.long, device=device)
        return [self._new_rows(self.tokens.shape[0]), counts, *self._new_kept(prepared), *self._new_for_proxy()]

    def forward(self) -> Tensors:
        return self.begin()()

    def begin(self) -> Callable[[], Tensors]:
        prepared, ids, is_alone = routine.run(self.preparation, [*self.operands]), self._routing(), self.ranks == 1
        table = self._counts(ids, prepared)
        if self.tally is not None:
            slots = by_node.slot_counts(table, self.experts, self._waves) if self._is_by_node else table
            add_to_tally(self.tally, slots[:, : self.experts])
        kept, at_the_proxy = [] if is_alone and ids.numel() else self._new_kept(prepared), self._new_for_proxy()

        def compute(each: Arrival, received: Tensors) -> Results:
            """A rank on its own knows the sizes, and keeps the results themselves."""
            if not len(received[0]):
                return [self._new_rows(0)]
            buffers = [buffer[each.kept] for buffer in kept] if each.kept else []
            rows = each.by_expert(received.pop(), buffers.pop() if buffers and self._keeps_tokens else None)
            are_kept = iter(self.are_kept)

            def product(rows: torch.Tensor, stack: torch.Tensor) -> torch.Tensor:
                is_kept = next(are_kept) and self.is_trained
                result = each.groups.times(rows, stack, buffers.pop(0) if is_kept and buffers else None)
                if is_kept and is_alone:
                    kept.append(result)
                return result

            result = self._run_body(rows, each.groups, prepared, product)
            result = each.by_sender(result, buffers.pop() if buffers else None).contiguous()
            if is_alone and self.is_trained:  # an operator's results may not share memory
                kept.append(result.clone() if storage_id(result) in map(storage_id, kept) else result)
            return [result]

        under_way = self._dispatch(ids, table, at_the_proxy).forward(self.tokens, self.weights, compute)
        next(under_way)
        return lambda: [finished(under_way), table, *kept, *at_the_proxy]

    def new_gradients(self, wanted: Sequence[bool]) -> Gradients:
        return [each.new_empty(each.shape) for each in (self.tokens, self.weights, *self.operands)]

    def backward(self, given: Tensors, results: Tensors, wanted: Sequence[bool]) -> Gradients:
        found, rest = self.begin_backward(given, results, wanted)
        return [*rest(), *found[2:]]

    def begin_backward(
        self, given: Tensors, results: Tensors, wanted: Sequence[bool]
    ) -> tuple[Gradients, Callable[[], Gradients]]:
        table, *kept = results
        count = sum(self.are_kept) + 1 + self._keeps_tokens
        dispatch = self._dispatch(self._routing(), table, kept[count:])
        with with_autograd():
            leaves = [
                each.detach().requires_grad_(is_trained) for each, is_trained in zip(self.operands, self.are_trained)
            ]
            prepared = routine.run(self.preparation, [*leaves])
        # What overflows would have to wait too, in memory that the plan has not counted.
        waits = bool(self.defer) and not dispatch.overflows
        body = BodyBackward(
            self._run_body, list(zip(self.stacks, self.are_kept)), leaves, prepared, wanted[0], wanted[1], waits
        )
        under_way = dispatch.backward(
            given[0], self.weights, self.tokens, functools.partial(body.of_round, kept[:count])
        )
        next(under_way)
        next(under_way)
        rest = functools.partial(finished, under_way)
        if not self.defer:
            return [None, None, *body.of_operands()], rest
        self.defer(lambda: [each for each in body.of_operands() if each is not None], waits)
        return [], rest


run_experts = as_operator("experts", RunExperts)
