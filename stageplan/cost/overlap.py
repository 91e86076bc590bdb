"""Prices a conversion that runs beside linear layers, and takes it in the place of the plain one where that pays."""

import math
from collections.abc import Iterator, Mapping

from stageplan.caching import cached_method
from stageplan.cost.cost import Cost
from stageplan.cost.cost_graph import Edge, Option
from stageplan.cost.operator import OperatorCosts, collectives_of
from stageplan.cost.pricing import price
from stageplan.ir import Block
from stageplan.plan.stage import Overlapped
from stageplan.regions.overlap.match import Overlap, numbered_values, overlap_of
from stageplan.regions.overlap.work import CHUNKS, products_alone, with_conversion
from stageplan.sharding.types import REGATHERED, ShardType

_WORTH_IT = 0.9  # of the time with fewer chunks, or with none

Pair = tuple[ShardType, ShardType]


class WithOverlaps(Mapping[Pair, Option]):
    """An edge's conversions. Each is priced when it is first asked for, since most never are."""

    def __init__(self, costs: OperatorCosts, block: Block, edge: Edge, is_recomputed: bool, typical: Cost) -> None:
        """`typical` is the block's cost, which tells how much the host's time matters to it."""
        self._costs, self._block, self._value, self._plain = costs, block, edge.value, edge.conversions
        host, self._is_recomputed = typical.host_forward + typical.host_backward, is_recomputed
        self._pace = host / math.hypot(typical.forward + typical.backward, host) if host else 0

    def __iter__(self) -> Iterator[Pair]:
        return iter(self._plain)

    def __len__(self) -> int:
        return len(self._plain)

    def __getitem__(self, pair: Pair) -> Option:
        return self._fastest(pair) if self._plain[pair].collectives else self._plain[pair]

    def _seconds(self, option: Option) -> float:
        cost = option.cost
        return cost.forward + cost.backward + self._pace * (cost.host_forward + cost.host_backward)

    @cached_method
    def _fastest(self, pair: Pair) -> Option:
        best, (source, target) = self._plain[pair], pair
        if overlap := overlap_of(self._costs.graph, self._block, self._value, source, target):
            for chunks in CHUNKS:
                option = self._option(overlap, chunks, target == REGATHERED)
                if self._seconds(option) > _WORTH_IT * self._seconds(best):
                    break
                number = numbered_values(self._block).index(self._value)
                best = option._replace(overlapped=Overlapped(value=number, source=source, target=target, chunks=chunks))
        return best

    def _option(self, overlap: Overlap, chunks: int, regathers: bool) -> Option:
        """It costs what it adds to the plain products."""
        costs, site = self._costs, (self._costs.graph, self._costs.sizes, overlap, self._value, self._costs.tp)
        work, where = with_conversion(*site, chunks, regathers), (costs.device, costs.axes)
        together, alone = (
            price(each, *where, self._is_recomputed and not regathers, overlap.products[0])
            for each in (work, products_alone(*site))
        )
        cost = Cost((together.terms - alone.terms).clip(min=0))
        regathered_bytes = costs.sizes.bytes(self._value) if regathers else 0
        cost = cost.replace(model_axis=cost.forward + cost.backward, regathered=regathered_bytes)
        return Option("conversion", cost, work.temporary_bytes, tuple(collectives_of(work)))
