"""Prices a conversion that runs beside linear layers, and takes it in the place of the plain one where that pays."""

import math

from stageplan.cost.cost import Cost
from stageplan.cost.cost_graph import Conversions, Edge, Option
from stageplan.cost.operator import OperatorCosts, collectives_of
from stageplan.cost.pricing import price
from stageplan.ir import Block, Value
from stageplan.plan.plan import Overlapped
from stageplan.regions.overlap.match import Overlap, numbered_values, overlap_of
from stageplan.regions.overlap.work import CHUNKS, products_alone, with_conversion
from stageplan.sharding.types import REGATHERED

_LEAST_GAIN = 0.9  # of the plain conversion's time


def with_overlaps(costs: OperatorCosts, block: Block, edge: Edge, is_recomputed: bool, typical: Cost) -> Conversions:
    """`typical` is the block's cost, which tells how much the host's time matters to it."""
    conversions, value = dict(edge.conversions), edge.value
    if not (costs.device.overlap or costs.axes["model"].idle_share):
        return edge.conversions
    host = typical.host_forward + typical.host_backward
    pace = host / math.hypot(typical.forward + typical.backward, host) if host else 0

    def seconds(option: Option) -> float:
        cost = option.cost
        return cost.forward + cost.backward + pace * (cost.host_forward + cost.host_backward)

    for (source, target), plain in edge.conversions.items():
        if plain.collectives and (overlap := overlap_of(costs.graph, block, value, source, target)):
            options = _options(costs, overlap, value, is_recomputed, target == REGATHERED)
            chunks = min(options, key=lambda count: seconds(options[count]))
            if seconds(options[chunks]) < _LEAST_GAIN * seconds(plain):
                named = Overlapped(
                    value=numbered_values(block).index(value), source=source, target=target, chunks=chunks
                )
                conversions[source, target] = options[chunks]._replace(overlapped=named)
    return conversions


def _options(
    costs: OperatorCosts, overlap: Overlap, value: Value, is_recomputed: bool, regathers: bool
) -> dict[int, Option]:
    """By their chunks. Each costs what it adds to the plain products."""
    key = tuple(map(costs.first_alike, overlap.products)), overlap.gathers, is_recomputed, regathers
    if key not in costs.priced:
        site, first = (costs.graph, costs.sizes, overlap, value, costs.tp), overlap.products[0]
        is_recomputed = is_recomputed and not regathers
        alone, options = price(products_alone(*site), costs.device, costs.axes, is_recomputed, first), {}
        for chunks in CHUNKS:
            work = with_conversion(*site, chunks, regathers)
            cost = price(work, costs.device, costs.axes, is_recomputed, first) + alone * -1
            cost = cost.replace(
                model_axis=cost.forward + cost.backward, regathered=costs.sizes.bytes(value) * regathers
            )
            options[chunks] = Option("conversion", cost, work.temporary_bytes, tuple(collectives_of(work)))
        costs.priced[key] = options
    return costs.priced[key]
