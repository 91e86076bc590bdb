"""The region's two passes, as operators of torch's: compilation leaves them whole, and recomputation can keep them.

Their results have fixed shapes, whatever the routing. Backward gets the products' results, and computes the light
operators between them again. Every rank issues the same collectives, also one that has no slots.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn import functional

from stageplan.regions import program
from stageplan.regions.experts import steps
from stageplan.regions.experts.dispatch import Dispatch, Round, add_to_tally, capacity, count_slots
from stageplan.regions.experts.products import Groups, has_one_kernel
from stageplan.sharding.collectives import Axis
from stageplan.torch_internals import group_named, storage_id, with_autograd

_INPUTS = "Tensor tokens, Tensor ids, Tensor weights, Tensor[] operands"
_SETTINGS = (
    "str group, int ranks, int waves, int experts, int width, ScalarType dtype, str preparation, str body, "
    "int[] stacks, bool[] are_kept, bool is_trained, bool is_compiled"
)
Tensors = list[torch.Tensor]


class Settings(NamedTuple):
    group: str
    ranks: int
    waves: int
    experts: int
    """Of all ranks. The operands are for the rank's own."""
    width: int
    """Of the result, as is `dtype`."""
    dtype: torch.dtype
    preparation: str
    body: str
    stacks: Sequence[int]
    """For each product, the place of its stack among the prepared weights."""
    are_kept: Sequence[bool]
    """For each product, whether backward needs its result."""
    is_trained: bool = False
    is_compiled: bool = False

    @property
    def axis(self) -> Axis:
        group = self.group and group_named(self.group)
        return Axis(self.ranks, dist.get_rank(group), group) if group else Axis()

    def routed(self, ids: torch.Tensor) -> torch.Tensor:
        """Evenly on a fake group, where a dry run's router sees values that mean nothing."""
        if not self.group or dist.get_backend(self.axis.group) != "fake":
            return ids
        return torch.arange(ids.numel(), device=ids.device).view(ids.shape) % self.experts

    def needs_the_host(self, prepared: Tensors) -> bool:
        return self.ranks > 1 or not all(has_one_kernel(prepared[at]) for at in self.stacks)

    def new_kept(self, tokens: torch.Tensor, slots: Any, prepared: Tensors) -> Tensors:
        """For the products' results, and then for the tokens that come. A rank on its own gathers those again."""
        like = [prepared[at] for at, is_kept in zip(self.stacks, self.are_kept) if is_kept]
        like += [tokens] * (self.ranks > 1)
        return [each.new_empty(capacity(slots, self.ranks), each.shape[-1]) for each in like if self.is_trained]

    def run_body(
        self, rows: torch.Tensor, groups: Groups, prepared: Tensors, product: Callable[..., Any]
    ) -> torch.Tensor:
        first = self.axis.rank * self.experts // self.ranks
        return steps.run(self.body, first, self.is_compiled, rows, groups, prepared, product)


def _sum_of_choices(by_slot: torch.Tensor, dispatch: Dispatch, weights: torch.Tensor | None = None) -> torch.Tensor:
    """One kernel, which adds in float32 and in a fixed order."""
    weights = None if weights is None else weights.to(by_slot.dtype)
    return functional.embedding_bag(dispatch.places, by_slot, mode="sum", per_sample_weights=weights)


def _forward(
    tokens: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, operands: Tensors, tally: Any, *rest: Any
) -> Tensors:
    """Gives each token's sum, and for backward: each slot's result, the counts, and what is kept."""
    settings = Settings(*rest)
    prepared = program.run(settings.preparation, [*operands])
    table = count_slots(ids := settings.routed(ids), settings.experts, settings.axis)
    table = table.cpu() if settings.needs_the_host(prepared) else table
    if tally is not None:
        add_to_tally(tally, table[:, : settings.experts])
    dispatch, is_alone = Dispatch(ids, table, settings.axis, settings.waves), settings.ranks == 1
    kept = [] if is_alone else settings.new_kept(tokens, ids.numel(), prepared)
    no_rows = tokens.new_empty(0, settings.width, dtype=settings.dtype)

    def compute(each: Round, received: Tensors) -> torch.Tensor:
        rooms = [room[each.kept] for room in kept] if each.kept else []
        rows = each.by_expert(received.pop(), rooms.pop() if rooms else None)
        are_kept = iter(settings.are_kept)

        def product(rows: torch.Tensor, stack: torch.Tensor) -> torch.Tensor:
            is_kept = next(are_kept) and settings.is_trained
            result = each.groups.times(rows, stack, rooms.pop(0) if is_kept and rooms else None)
            kept.extend([result] * (is_kept and is_alone))
            return result

        return settings.run_body(rows, each.groups, prepared, product) if len(rows) else no_rows

    results = dispatch.through_experts(lambda each: [dispatch.rows(tokens, each.slots)], compute, no_rows).contiguous()
    results = results.clone() if is_alone and storage_id(results) in map(storage_id, kept) else results
    return [_sum_of_choices(results, dispatch, weights), results if settings.is_trained else no_rows, table, *kept]


def _new_results(tokens: torch.Tensor, ids: torch.Tensor, _: Any, operands: Tensors, __: Any, *rest: Any) -> Tensors:
    settings = Settings(*rest)
    prepared = program.run(settings.preparation, [*operands])
    counts = tokens.shape[0], ids.numel() if settings.is_trained else 0
    shape, device = (settings.ranks, settings.experts + (settings.ranks > 1)), ids.device
    table = torch.empty(shape, dtype=torch.long, device="cpu" if settings.needs_the_host(prepared) else device)
    results = (tokens.new_empty(count, settings.width, dtype=settings.dtype) for count in counts)
    return [*results, table, *settings.new_kept(tokens, ids.numel(), prepared)]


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

    def __init__(self, settings: Settings, kept: Tensors, prepared: Tensors, trains_tokens: bool) -> None:
        self._settings, self._kept, self._trains_tokens = settings, kept, trains_tokens
        self._prepared = [each.detach().requires_grad_(each.requires_grad) for each in prepared]
        self.totals: list[torch.Tensor | None] = [None] * len(prepared)

    def __call__(self, each: Round, received: Tensors) -> torch.Tensor:
        """Takes the gradient of the results, and the tokens unless they were kept. Gives the tokens' gradient."""
        settings, rooms = self._settings, [room[each.kept] for room in self._kept] if each.kept else []
        rows = each.by_expert(received.pop()) if len(received) > 1 else rooms.pop()
        given, products = each.by_expert(received.pop()), zip(settings.stacks, settings.are_kept)
        if not len(rows):
            return rows

        def product(rows: torch.Tensor, stack: torch.Tensor) -> torch.Tensor:
            at, is_kept = next(products)
            unneeded = rows.new_zeros(()).expand(len(rows), stack.shape[2])
            known = unneeded if not is_kept else rooms.pop(0) if rooms else None
            return _Product.apply(rows, stack, each.groups, known, functools.partial(self._add, at))

        with with_autograd():
            rows = rows.detach().requires_grad_(self._trains_tokens)
            result = settings.run_body(rows, each.groups, self._prepared, product)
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


def _backward(given: torch.Tensor, saved: Tensors, are_trained: list[bool], *rest: Any) -> Tensors:
    """The gradients of the tokens, the router's weights and the operands. One that is not wanted is empty."""
    (results, table, *kept), (tokens, ids, weights, operands), settings = saved, rest[:4], Settings(*rest[4:])
    dispatch, gradients = (
        Dispatch(settings.routed(ids), table, settings.axis, settings.waves),
        _new_gradients(given, saved, [False] * len(are_trained), *rest),
    )
    scales, along = weights.flatten()[dispatch.order], results.new_empty(len(results))

    def weighted(slots: slice) -> torch.Tensor:
        rows = dispatch.rows(given, slots)
        if are_trained[1]:
            along[slots] = torch.bmm(rows[:, None], results[slots, :, None]).flatten()
        return rows.mul_(scales[slots, None])

    def rows_of(each: Round) -> Tensors:
        has_tokens = each.kept and settings.ranks > 1
        return [weighted(each.slots), *([] if has_tokens else [dispatch.rows(tokens, each.slots)])]

    with with_autograd():
        leaves = [each.detach().requires_grad_(is_trained) for each, is_trained in zip(operands, are_trained[2:])]
        prepared = program.run(settings.preparation, [*leaves])
    body = _BodyBackward(settings, kept, prepared, are_trained[0])
    if are_trained[0]:
        gradients[0] = _sum_of_choices(dispatch.through_experts(rows_of, body, tokens), dispatch)
    elif any(are_trained[2:]):
        dispatch.through_experts(rows_of, body, None)
    else:
        weighted(slice(None))
    if are_trained[1]:
        gradients[1] = along[dispatch.places].to(weights.dtype)
    for at, gradient in _through_preparation(leaves, prepared, body.totals).items():
        is_shared = storage_id(gradient) in map(storage_id, gradients)  # as the two terms of a sum's are
        gradients[2 + at] = (
            gradient.clone(memory_format=torch.contiguous_format) if is_shared else gradient.contiguous()
        )
    return gradients


def _through_preparation(leaves: Tensors, prepared: Tensors, totals: Sequence[Any]) -> dict[int, torch.Tensor]:
    trained = {at: leaf for at, leaf in enumerate(leaves) if leaf.requires_grad}
    pairs = [(each, total) for each, total in zip(prepared, totals) if each.requires_grad]
    if not pairs:
        return {at: torch.zeros_like(leaf) for at, leaf in trained.items()}
    roots, seeds = zip(*((each, torch.zeros_like(each) if total is None else total) for each, total in pairs))
    with with_autograd():
        return dict(zip(trained, torch.autograd.grad(roots, [*trained.values()], seeds, materialize_grads=True)))


def _new_gradients(given: torch.Tensor, saved: Tensors, are_trained: list[bool], *rest: Any) -> Tensors:
    tokens, _, weights, operands = rest[:4]
    return [
        each.new_empty(each.shape if wanted else 0) for each, wanted in zip([tokens, weights, *operands], are_trained)
    ]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
    tokens, ids, weights, operands, _, *ctx.settings = inputs
    ctx.are_trained, ctx.operands = [each.requires_grad for each in (tokens, weights, *operands)], len(operands)
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(tokens, ids, weights, *operands, *output[1:])


def _differentiate(ctx: Any, given: Tensors) -> tuple[Any, ...]:
    tokens, ids, weights, *rest = ctx.saved_tensors
    operands, saved = rest[: ctx.operands], rest[ctx.operands :]
    found = _mix_backward(given[0], saved, ctx.are_trained, tokens, ids, weights, operands, *ctx.settings)
    of_tokens, of_weights, *of_operands = (each if wanted else None for each, wanted in zip(found, ctx.are_trained))
    return of_tokens, None, of_weights, of_operands, None, *[None] * len(ctx.settings)


mix = torch.library.custom_op(
    "stageplan::experts", _forward, mutates_args=(), schema=f"({_INPUTS}, Tensor? tally, {_SETTINGS}) -> Tensor[]"
)
_mix_backward = torch.library.custom_op(
    "stageplan::experts_backward",
    _backward,
    mutates_args=(),
    schema=f"(Tensor given, Tensor[] saved, bool[] are_trained, {_INPUTS}, {_SETTINGS}) -> Tensor[]",
)
mix.register_fake(_new_results)
mix.register_autograd(_differentiate, setup_context=_keep)
_mix_backward.register_fake(_new_gradients)
