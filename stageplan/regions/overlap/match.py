"""Which conversions can run beside the linear layers next to them."""

from collections.abc import Sequence
from typing import NamedTuple

from stageplan.ir import Block, Graph, Operator, Value
from stageplan.ir.deferral import linear_operands
from stageplan.sharding.types import Move, ShardType, split_dim
from stageplan.sharding.values import moves

LAYERS = ("linear", "addmm")


class Overlap(NamedTuple):
    products: Sequence[Operator]
    gathers: bool
    """Whether they use the value once it is gathered. Otherwise one product makes it, to be reduce-scattered."""


def overlap_of(graph: Graph, block: Block, value: Value, source: ShardType, target: ShardType) -> Overlap | None:
    pair, dim = moves(graph, value, source, target), split_dim(source if source[0] == "S" else target)
    if not pair or dim in (None, value.ndim - 1) or value in graph.parameter_names:
        return None
    users = [user for user in graph.consumers.get(value, ()) if user in block.operators]
    if pair in ((Move.ALL_GATHER, Move.REDUCE_SCATTER), (Move.ALL_GATHER, Move.NOTHING)):
        operands = [each for user in users for each in user.inputs if each is not value]
        takes_it = len(set(operands)) == len(operands) and all(_is_plain(graph, user) for user in users)
        return Overlap(users, True) if users and takes_it and value not in block.outputs else None
    producer, uses = graph.producers.get(value), len(users) + (value in block.outputs)
    is_scattered = pair[0] == Move.REDUCE_SCATTER and producer in block.operators and uses == 1
    return Overlap([producer], False) if producer and is_scattered and _is_plain(graph, producer) else None


def _is_plain(graph: Graph, operator: Operator) -> bool:
    """A linear layer of parameters, which are at hand wherever in the block it runs."""
    found = linear_operands(operator)
    if not found or operator.name not in LAYERS:
        return False
    parameters = [found.weight, *filter(None, [found.bias])]
    return all(each in graph.parameter_names and each not in graph.lent for each in parameters)


def numbered_values(block: Block) -> list[Value]:
    """A plan names a value by its place here."""
    return [*block.inputs, *(value for operator in block.operators for value in operator.outputs)]
