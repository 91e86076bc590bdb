"""Checks a rule by machine: runs each rank's share in one process, reassembles, and compares with the whole."""

from collections.abc import Sequence

import torch

from stageplan.ir import Operator, Sizes, Value
from stageplan.ir.operator import unbind
from stageplan.sharding.strategies import Strategy, strategies
from stageplan.sharding.types import INVARIANT, PARTIAL, REPLICATED, ShardRange, ShardType, SplitDim, local_shape

_CPU = torch.device("cpu")


def check_rule(operator: Operator, inputs: Sequence[torch.Tensor], ranks: int, sizes: Sizes) -> list[Strategy]:
    """Assert that every strategy gives the whole operator's values and gradients. Returns the strategies."""
    leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in inputs]
    expected = operator.run(leaves, sizes, _CPU)
    seeds = [torch.randn_like(output) if output.requires_grad else None for output in expected]
    expected_gradients = _gradients(expected, seeds, leaves)

    checked = strategies(operator, ranks, sizes)
    for strategy in checked:
        about = f"{operator.name} as {strategy.name} on {ranks} ranks"
        shards = [
            [
                shard.detach().requires_grad_(leaf.requires_grad)
                for shard in _distribute(leaf, value, kind, ranks, sizes)
            ]
            for leaf, value, kind in zip(leaves, operator.inputs, strategy.inputs)
        ]
        by_rank = [[of_input[rank] for of_input in shards] for rank in range(ranks)]
        outputs = _run_ranks(operator, strategy, by_rank, sizes)
        if operator.is_random:  # only its shapes can be compared
            shapes = [local_shape(operator.output, strategy.outputs[0], sizes, ranks, rank) for rank in range(ranks)]
            assert [of_rank[0].shape for of_rank in outputs] == shapes, f"Wrong shape of {about}."
            continue
        for at, (value, kind) in enumerate(zip(operator.outputs, strategy.outputs)):
            _compare([of_rank[at] for of_rank in outputs], expected[at], value, kind, sizes, f"value of {about}")

        local_seeds = [
            [None] * ranks if seed is None else _distribute(seed, value, _gradient_type(kind), ranks, sizes)
            for seed, value, kind in zip(seeds, operator.outputs, strategy.outputs)
        ]
        gradients = [_gradients(outputs[r], [seed[r] for seed in local_seeds], by_rank[r]) for r in range(ranks)]
        for at, (value, kind) in enumerate(zip(operator.inputs, strategy.inputs)):
            if leaves[at].requires_grad:
                found = [of_rank[at] for of_rank in gradients]
                _compare(found, expected_gradients[at], value, _gradient_type(kind), sizes, f"gradient {at} of {about}")
    return checked


def _gradient_type(shard_type: ShardType) -> ShardType:
    return {PARTIAL: INVARIANT, REPLICATED: PARTIAL}.get(shard_type, shard_type)


def _run_ranks(
    operator: Operator, strategy: Strategy, inputs: list[list[torch.Tensor]], sizes: Sizes
) -> list[Sequence[torch.Tensor]]:
    ranks, kernel = len(inputs), strategy.kernel
    args = [
        strategy.local_args(operator, operator.concrete_args(tensors, sizes, _CPU), sizes, ranks, rank)
        for rank, tensors in enumerate(inputs)
    ]
    if kernel is None:
        calls = [unbind(operator.target, of_rank) for of_rank in args]
        results = [operator.target(*positional, **keywords) for positional, keywords in calls]
    else:
        results = [kernel.local(**of_rank) for of_rank in args]
        if kernel.finish:
            results = [kernel.finish(torch.stack(results), **of_rank) for of_rank in args]
    return [result if operator.returns_sequence else [result] for result in results]


def _gradients(
    outputs: Sequence[torch.Tensor], seeds: Sequence[torch.Tensor | None], leaves: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    pairs = [(output, seed) for output, seed in zip(outputs, seeds) if seed is not None]
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    if not pairs or not wanted:
        return [torch.zeros_like(leaf) for leaf in leaves]
    roots, directions = zip(*pairs)
    found = iter(torch.autograd.grad(roots, wanted, directions, retain_graph=True, materialize_grads=True))
    return [next(found) if leaf.requires_grad else torch.zeros_like(leaf) for leaf in leaves]


def _distribute(
    whole: torch.Tensor, value: Value, shard_type: ShardType, ranks: int, sizes: Sizes
) -> list[torch.Tensor]:
    if cut := SplitDim.of(value, shard_type, sizes):
        grouped = whole.unflatten(cut.dim, (cut.outer, cut.extent))
        parts = [ShardRange.of(cut.extent, ranks, rank) for rank in range(ranks)]
        return [grouped.narrow(cut.dim + 1, p.start, p.size).flatten(cut.dim, cut.dim + 1).contiguous() for p in parts]
    if shard_type != PARTIAL:
        return [whole] * ranks
    others = [
        torch.randn_like(whole) if whole.is_floating_point() else torch.zeros_like(whole) for _ in range(ranks - 1)
    ]
    return [whole - sum(others) if whole.is_floating_point() else whole, *others]


def _compare(
    shards: list[torch.Tensor], expected: torch.Tensor, value: Value, shard_type: ShardType, sizes: Sizes, about: str
) -> None:
    if cut := SplitDim.of(value, shard_type, sizes):
        grouped = [shard.unflatten(cut.dim, (cut.outer, -1)) for shard in shards]
        shards = [torch.cat(grouped, cut.dim + 1).flatten(cut.dim, cut.dim + 1)]
    elif shard_type == PARTIAL:
        shards = [torch.stack(shards).sum(0, dtype=expected.dtype)]
    for shard in shards:
        torch.testing.assert_close(shard, expected, msg=lambda message: f"Wrong {about}.\n{message}")
