"""The types that a value of a graph can take, as both the search and the lowering need them."""

from stageplan.ir.graph import Graph, Sizes, Value
from stageplan.sharding.types import INVARIANT, REPLICATED, Move, ShardType, can_split, conversion, split


def effective(graph: Graph, value: Value, shard_type: ShardType) -> ShardType:
    """The two replicated types differ only in their gradient, so a value without one has just the first."""
    return INVARIANT if shard_type == REPLICATED and value not in graph.differentiable else shard_type


def moves(graph: Graph, value: Value, source: ShardType, target: ShardType) -> tuple[Move, Move] | None:
    """The forward and backward moves that convert a value, or None if none do."""
    pair = conversion(effective(graph, value, source), effective(graph, value, target))
    return pair if pair is None or value in graph.differentiable else (pair[0], Move.NOTHING)


def resting_types(graph: Graph, value: Value, ranks: int, sizes: Sizes) -> list[ShardType]:
    """The types in which a value may enter or leave a block. Buffers, the batch and most results are whole."""
    if (dim := graph.split_outputs.get(value)) is not None and can_split(value.shape[dim], ranks, sizes):
        return [split(dim)]
    is_result = value in graph.outputs.values() or value in graph.updates.values()
    if (
        ranks == 1
        or is_result
        or value not in graph.staged
        or not (value in graph.producers or value in graph.parameter_names)
    ):
        return [INVARIANT]
    splits = [split(dim) for dim, size in enumerate(value.shape) if can_split(size, ranks, sizes)]
    return [INVARIANT, *([REPLICATED] if value in graph.differentiable else []), *splits]
