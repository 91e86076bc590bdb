"""The types that a value of a graph can take, as both the search and the lowering need them."""

from stageplan.ir import Graph, Sizes, Value
from stageplan.sharding.types import (
    DIVIDED,
    INVARIANT,
    REGATHERED,
    REPLICATED,
    WHOLE_FOR_A_STEP,
    Move,
    ShardType,
    can_split,
    conversion,
    split,
)


def effective(graph: Graph, value: Value, shard_type: ShardType) -> ShardType:
    """The replicated types differ only in their backward, so a value without a gradient has just the first."""
    shard_type = REPLICATED if shard_type == WHOLE_FOR_A_STEP else shard_type
    return INVARIANT if shard_type in (REPLICATED, REGATHERED) and value not in graph.differentiable else shard_type


def moves(graph: Graph, value: Value, source: ShardType, target: ShardType) -> tuple[Move, Move] | None:
    """The forward and backward moves that convert a value, or None if none do."""
    pair = conversion(effective(graph, value, source), effective(graph, value, target))
    return pair if pair is None or value in graph.differentiable else (pair[0], Move.NOTHING)


def resting_types(graph: Graph, value: Value, ranks: int, sizes: Sizes) -> list[ShardType]:
    """The types in which a value may enter or leave a block. Buffers, the batch and most results are whole."""
    if value in graph.divided and sizes.expert_ranks > 1:
        return [DIVIDED]
    if (dim := graph.split_outputs.get(value)) is not None and can_split(value.shape[dim], ranks, sizes):
        return [split(dim)]
    is_activation_or_parameter = value in graph.staged and (value in graph.producers or value in graph.parameter_names)
    if ranks == 1 or value in graph.results or not is_activation_or_parameter:
        return [INVARIANT]
    splits = [split(dim) for dim, size in enumerate(value.shape) if can_split(size, ranks, sizes)]
    if value not in graph.differentiable:
        return [INVARIANT, *splits]
    # In an open graph the user runs the backward, so there is no step.
    is_weight = value in graph.parameter_names and value.ndim > 1 and not graph.is_open
    return [INVARIANT, REPLICATED, *splits, *([WHOLE_FOR_A_STEP] if is_weight and split(0) in splits else [])]
