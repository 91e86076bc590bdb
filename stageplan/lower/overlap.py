"""Calls linear layers together with the conversion that runs beside them (`regions/overlap/`)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from stageplan.ir import Block, Graph, Operator, Value
from stageplan.lower.zero_bubble import DeferredGradients
from stageplan.plan.stage import Sharding
from stageplan.regions.overlap.kernel import GatheredProducts, ScatteredProduct, gathered_products, scattered_product
from stageplan.regions.overlap.match import numbered_values, overlap_of
from stageplan.sharding.collectives import Axis
from stageplan.sharding.strategies import Strategy
from stageplan.sharding.types import REGATHERED, ShardType, SplitDim
from stageplan.sharding.values import effective


class OverlappedCall(NamedTuple):
    value: Value
    shard_type: ShardType
    """In which it is split, before the gather or after the reduce-scatter."""
    products: Mapping[Operator, Strategy]
    gathers: bool
    regathers: bool
    chunks: int


def overlapped_calls(
    graph: Graph, block: Block, sharding: Sharding, strategies: Mapping[Operator, Strategy]
) -> dict[Operator, OverlappedCall]:
    """For each linear layer that is in one."""
    values, calls = numbered_values(block), dict[Operator, OverlappedCall]()
    for each in sharding.overlapped:
        value = values[each.value]
        overlap = overlap_of(graph, block, value, each.source, each.target)
        assert overlap, "the plan is for this graph"

        def takes(operator: Operator, value: Value = value) -> ShardType:
            return effective(graph, value, strategies[operator].inputs[operator.inputs.index(value)])

        free = (operator for operator in overlap.products if operator not in calls)
        products = {op: strategies[op] for op in free if not overlap.gathers or takes(op) == each.target}
        shard_type = each.source if overlap.gathers else each.target
        call = OverlappedCall(value, shard_type, products, overlap.gathers, each.target == REGATHERED, each.chunks)
        calls |= dict.fromkeys(products, call)
    return calls


@dataclass(frozen=True, eq=False)
class OverlappedProducts:
    axis: Axis
    chunks: int
    gathers: bool
    regathers: bool
    are_transposed: Sequence[bool]
    """For each weight, whether it is inputs × features."""
    deferred: DeferredGradients | None

    def __call__(self, cut: SplitDim, data: torch.Tensor, weights: Any, biases: Any) -> Sequence[torch.Tensor]:
        weights = [weight.T if is_transposed else weight for weight, is_transposed in zip(weights, self.are_transposed)]
        biases = [data.new_empty(0) if bias is None else bias for bias in biases]
        is_trained = torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)
        settings = [self.axis.name, self.axis.ranks, self.axis.rank, cut.dim, cut.outer, cut.extent, self.chunks]
        settings += [is_trained, is_trained and not self.regathers] if self.gathers else [is_trained]
        if torch.compiler.is_compiling():
            operator = gathered_products if self.gathers else scattered_product
            return operator(data, weights, biases, *settings)[: len(weights)]
        defer = None
        if self.deferred and torch.is_grad_enabled():
            defer, weights = self.deferred.of(weights), [weight.detach() for weight in weights]
        call: Any = GatheredProducts if self.gathers else ScatteredProduct
        return call(data, weights, biases, *settings).directly(defer)()[: len(weights)]
