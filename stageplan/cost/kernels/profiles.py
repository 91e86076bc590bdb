"""What an operator computes, moves and keeps, as torch itself reports it on meta tensors."""

import functools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from stageplan.caching import cached_method
from stageplan.cluster.cluster import Device
from stageplan.ir import ROWS, Block, Graph, Operator, Region, Sizes, Trait
from stageplan.ir.blocks import describe_call
from stageplan.ir.traits import SDPA, traits_of
from stageplan.ir.values import BATCH_ROWS
from stageplan.ir.work import Site
from stageplan.sharding.rules.attention import AttentionKernel, attention_kernel
from stageplan.torch_internals import TorchDispatchMode, pytree, storage_id

_META = torch.device("meta")
_FEW_ROWS = 2  # one row would broadcast


class Profile(NamedTuple):
    """Of the whole operator, for one microbatch."""

    saved: frozenset[int]
    """Which of its inputs and then outputs it keeps for backward, by position."""
    attention: AttentionKernel | None = None
    """The kernel, if the operator is attention."""
    forward_flops: float = 0
    backward_flops: float = 0
    forward_bytes: float = 0
    """What the kernels of a pass read and write."""
    backward_bytes: float = 0
    own_saved_bytes: float = 0
    """What else it keeps, such as a dropout mask."""
    temporary_bytes: float = 0
    """The most that either pass needs besides its results and what is kept."""


class Profiles:
    """Of a graph's operators. Each distinct one is run once."""

    def __init__(self, graph: Graph, sizes: Sizes, device: Device) -> None:
        self._graph, self._sizes, self._device = graph, sizes, device
        self._equals: dict[str, Operator] = {}
        self._shapes: dict[object, int] = {}
        """Numbered, since sympy is slow to write them out."""

    @cached_method
    def first_equal(self, operator: Operator) -> Operator:
        """One operator stands for all with the same call, shapes and need of gradients."""
        needs, shapes, values = self._graph.differentiable, self._shapes, (*operator.inputs, *operator.outputs)
        tensors = {v: (shapes.setdefault(v.shape, len(shapes)), v.dtype, v in needs) for v in values}
        key = repr((describe_call(operator, tensors), [tensors[value] for value in operator.outputs]))
        return self._equals.setdefault(key, operator)

    @cached_method
    def _profiler(self, operator: Operator) -> Callable[[int], Profile]:
        return profiler(operator, _needing_gradients(self._graph, operator), self._sizes, self._device)

    def of(self, operator: Operator, rows: int) -> Profile:
        return self._profiler(self.first_equal(operator))(rows)

    def model_flops(self, blocks: Iterable[Block]) -> float:
        """Of a step on the whole batch, as the MFU counts them (arXiv 2204.02311): nothing is computed twice."""
        rows, flops = self._sizes(BATCH_ROWS), 0.0
        firsts: dict[str, Block] = {}
        for block, count in Counter(firsts.setdefault(block.kind, block) for block in blocks).items():
            for operator in block.operators:
                if operator.name == SDPA:
                    needs = _needing_gradients(self._graph, operator)
                    forward = _fused_attention(None, operator, needs, self._sizes.with_rows(rows)).forward_flops
                    flops += count * forward * (3 if any(needs) else 1)
                elif not operator.is_view:
                    profile = self.of(operator, rows)
                    flops += count * (profile.forward_flops + profile.backward_flops)
        return flops


def _needing_gradients(graph: Graph, operator: Operator) -> list[bool]:
    needs = graph.differentiable
    return [value in needs and not needs.isdisjoint(operator.outputs) for value in operator.inputs]


def trained_operands(graph: Graph, operator: Operator) -> set[str]:
    return {name for (name, _), needs in zip(operator.operands, _needing_gradients(graph, operator)) if needs}


def profiler(
    operator: Operator, differentiable: Sequence[bool], sizes: Sizes, device: Device
) -> Callable[[int], Profile]:
    """The profile for any number of rows. `differentiable` says which inputs need gradients.

    It is drawn as a line through two runs, since some amounts do not grow with the rows, such as a copy of a weight.
    """
    counts = _FEW_ROWS, max(sizes(ROWS), 2 * _FEW_ROWS)
    trained = {name for (name, _), needs_gradient in zip(operator.operands, differentiable) if needs_gradient}
    kernel = None
    if isinstance(operator.target, Region):
        return lambda rows: _region_profile(operator, trained, sizes.with_rows(rows).with_ranks(sizes.context_ranks, 1))
    if operator.name == SDPA:
        kernel = attention_kernel(operator, sizes, device.kind == "cpu", "attn_mask" in trained)
    measure = _run if kernel in (None, AttentionKernel.QUADRATIC) else functools.partial(_fused_attention, kernel)
    try:
        few, many = (measure(operator, differentiable, sizes.with_rows(count)) for count in counts)
    except (RuntimeError, ValueError):
        # It does not run on meta tensors, or not on two rows. It is priced as a pass over memory that keeps its inputs.
        few = many = Profile(frozenset(range(len(differentiable)) if any(differentiable) else ()))

    def at(rows: int) -> Profile:
        part = (rows - counts[0]) / (counts[1] - counts[0])
        amounts = (max(low + (high - low) * part, 0) for low, high in zip(few[2:], many[2:]))
        return Profile(few.saved, kernel, *amounts)

    return at


def _region_profile(operator: Operator, trained: set[str], sizes: Sizes) -> Profile:
    """The rest depends on the strategy, and is the region's `Work`."""
    region, shapes = operator.target, {name: sizes.shape(value) for name, value in operator.operands}
    saved = frozenset(region.saved(operator) if trained else ())
    forward, backward = region.flops(Site(operator, sizes, shapes, trained))
    return Profile(saved, None, forward, backward, own_saved_bytes=bool(saved))  # it saves some, whatever the strategy


class _Traffic(TorchDispatchMode):
    """Counts the bytes that kernels move, and the most that they have allocated at once."""

    def __init__(self) -> None:
        super().__init__()
        self._made: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.moved_bytes = self._peak_bytes = self.temporary_bytes = 0

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self.temporary_bytes = self._peak_bytes - self._live_bytes()

    def _live_bytes(self) -> int:
        return sum(storage.nbytes() for storage in self._made)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = [leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        results = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        known = set(map(storage_id, given))
        made = [tensor.untyped_storage() for tensor in results if storage_id(tensor) not in known]
        if made or (not func.is_view and Trait.ELEMENTWISE in traits_of(func)):
            self.moved_bytes += sum(tensor.nbytes for tensor in (*given, *results))
        self._made.update(made)
        self._peak_bytes = max(self._peak_bytes, self._live_bytes())
        return result


def _run(operator: Operator, differentiable: Sequence[bool], sizes: Sizes) -> Profile:
    inputs = [
        torch.empty(sizes.shape(value), dtype=value.dtype, device=_META, requires_grad=needs_gradient)
        for value, needs_gradient in zip(operator.inputs, differentiable)
    ]
    kept: list[torch.Tensor] = []
    with torch.enable_grad(), FlopCounterMode(display=False) as counter:
        keeping = torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t)  # type: ignore[func-returns-value]
        with keeping, _Traffic() as forward:
            outputs = operator.run(_autocast(operator, inputs), sizes, _META)
        forward_flops = counter.get_total_flops()
        roots = [output for output in outputs if output.requires_grad]
        seeds, leaves = list(map(torch.empty_like, roots)), [tensor for tensor in inputs if tensor.requires_grad]
        with _Traffic() as backward:
            _gradients = roots and torch.autograd.grad(roots, leaves, seeds, allow_unused=True)  # no temporaries
        backward_flops = counter.get_total_flops() - forward_flops
    if operator.is_a(Trait.GROUPED_PRODUCT):
        forward_flops = _grouped_flops(inputs[0].shape, inputs[1].shape)
        backward_flops = forward_flops * sum(differentiable[:2])
    storages = {storage_id(tensor): tensor.untyped_storage().nbytes() for tensor in kept}
    known = [storage_id(tensor) for tensor in (*inputs, *outputs)]
    return Profile(
        frozenset(at for at, storage in enumerate(known) if storage in storages),
        forward_flops=forward_flops,
        backward_flops=backward_flops,
        forward_bytes=forward.moved_bytes,
        backward_bytes=backward.moved_bytes,
        own_saved_bytes=sum(size for storage, size in storages.items() if storage not in known),
        temporary_bytes=max(forward.temporary_bytes, backward.temporary_bytes),
    )


def _autocast(operator: Operator, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """The casts of a product's factors in an autocast region, which torch does not make of meta tensors."""
    if not operator.autocast or not operator.is_a(Trait.PRODUCT):
        return inputs
    return [tensor.to(operator.autocast) if tensor.is_floating_point() else tensor for tensor in inputs]


def _grouped_flops(left: Sequence[int], right: Sequence[int]) -> int:
    """Which torch does not count. A factor with two dimensions is divided among the groups, not used by each."""
    return 2 * math.prod(left if len(right) == 3 else left[-2:]) * right[-1]


def _fused_attention(
    kernel: AttentionKernel | None, operator: Operator, differentiable: Sequence[bool], sizes: Sizes
) -> Profile:
    """On meta tensors attention keeps its square of scores, which a fused kernel does not.

    The copies that the kernel is given depend on the strategy, so they are left to `cost/kernels/local_call.py`.
    """
    query, key, value = (sizes.shape(operator.args[name]) for name in ("query", "key", "value"))
    queries = math.prod(query[:-1])
    flops = 2 * queries * key[-2] * (query[-1] + value[-1]) * (0.5 if operator.args["is_causal"] else 1)
    if not any(differentiable):
        return Profile(frozenset(), kernel, flops)
    own_bytes = 4 * queries  # one log-sum-exp for each
    copied = ("key", "value") if kernel == AttentionKernel.FUSED_ON_REPEATED_HEADS else ()
    kept = [name not in copied and operand.dtype != torch.bool for name, operand in operator.operands]
    saved = frozenset(at for at, is_kept in enumerate([*kept, True]) if is_kept)
    # The backward computes the scores again, and then four products for the forward's two.
    return Profile(saved, kernel, flops, 2.5 * flops, own_saved_bytes=own_bytes, temporary_bytes=own_bytes)
