"""Which widths of the context axis the search tries. Each is a search of its own, which must beat the ones before."""

from collections.abc import Callable, Iterator

import sympy

from stageplan.errors import LayoutError
from stageplan.ir.graph import BATCH_ROWS
from stageplan.passes.context_parallel import attended_lengths
from stageplan.search.context import SearchContext
from stageplan.search.outer.estimate import Estimate

_LONG_ROW = 8192
_MOST_IN_VAIN = 2


def contexts(context: SearchContext, best: Callable[[], Estimate | None]) -> Iterator[SearchContext]:
    """`best` gives the best estimate so far."""
    layout, cluster = context.layout, context.cluster
    if layout.cp and layout.cp > 1:
        if objection := context.capture.split_positions.objection:
            raise LayoutError(f"cp={layout.cp} cannot be met: {objection}. Leave cp out, or pin it to 1.")
        yield context.with_cp(layout.cp)
        return
    yield context
    length, in_vain = max(map(context.capture.sizes, attended_lengths(context.graph)), default=0), 0
    for cp in () if layout.cp or layout.dp or layout.tp else sympy.divisors(cluster.devices)[1:]:
        before = best()
        if 2 * cp > length or (before and (in_vain == _MOST_IN_VAIN or not _may_gain(context, before, length, cp))):
            return
        if context.capture.split_positions.objection:
            return
        yield context.with_cp(cp)
        in_vain = in_vain + 1 if before and best() is before else 0


def _may_gain(context: SearchContext, best: Estimate, length: int, cp: int) -> bool:
    """Splitting rows pays where they are long, or too few for the devices. On one node it is quick to try."""
    cluster, rows = context.cluster, context.capture.sizes(BATCH_ROWS)
    if length >= cp * _LONG_ROW:
        return True
    if cluster.nodes > 1:
        return rows < cluster.nodes
    return rows < cluster.devices or best.seconds_by_use()["recomputation"] > 0
