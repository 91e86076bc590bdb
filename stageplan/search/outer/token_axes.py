"""Which values of `cp` and `ep` the search tries. Each pair is a search of its own, which must beat the ones before.

`cp` is chosen first, at the likeliest `ep`. Then `ep` is raised and lowered from there, for as long as that gains.
"""

from collections.abc import Callable, Iterator

import sympy

from stageplan.errors import LayoutError
from stageplan.ir.graph import BATCH_ROWS
from stageplan.passes.context_parallel import attended_lengths
from stageplan.regions.experts.division import expert_count, objection_to_dividing
from stageplan.search.context import SearchContext
from stageplan.search.outer.candidates import pinned_submeshes
from stageplan.search.outer.estimate import Estimate

_LONG_ROW = 8192
_MOST_IN_VAIN = 2
Best = Callable[[], Estimate | None]
"""Gives the best estimate so far."""


def contexts(context: SearchContext, best: Best) -> Iterator[SearchContext]:
    eps = _expert_ranks(context)
    first = max((ep for ep in eps if ep <= context.cluster.devices_per_node), default=eps[0])
    by_cp = {}
    for cp in _context_ranks(context, best):
        by_cp[cp] = context.with_ranks(cp, first)
        yield by_cp[cp]
    chosen = by_cp[winner.candidate.configs[0].cp if (winner := best()) else min(by_cp)]
    for onwards in ([ep for ep in eps if ep > first], [ep for ep in eps if 1 < ep < first][::-1]):
        for ep in onwards:
            before = best()
            yield chosen.with_ranks(chosen.cp, ep)
            if before and best() is before:
                break
    if first > 1 == eps[0]:  # it has no all-to-all, and so is another kind of plan
        yield chosen.with_ranks(chosen.cp, 1)


def _expert_ranks(context: SearchContext) -> list[int]:
    layout, count = context.layout, expert_count(context.graph)
    objection = objection_to_dividing(context.graph)
    if not objection and (name := context.pinned_experts()):
        objection = f"shard splits {name} on the model axis"
    if (ep := layout.ep or 0) > 1:
        if objection := objection or (f"it must divide the {count} experts of a layer" if count % ep else None):
            raise LayoutError(f"ep={ep} cannot be met: {objection}. Leave ep out, or pin it to 1.")
        return [ep]
    if ep or objection or layout.split_weights:
        return [1]
    width = context.cluster.devices // (pinned_submeshes(layout) or 1)
    if isinstance(layout.dp, int) and isinstance(layout.tp, int):
        width = layout.dp * layout.tp * (layout.cp or 1)
    return [each for each in sympy.divisors(count) if width % each == 0]


def _context_ranks(context: SearchContext, best: Best) -> Iterator[int]:
    layout, cluster = context.layout, context.cluster
    if layout.cp and layout.cp > 1:
        if objection := context.capture.split_positions.objection:
            raise LayoutError(f"cp={layout.cp} cannot be met: {objection}. Leave cp out, or pin it to 1.")
        yield layout.cp
        return
    yield 1
    length, in_vain = max(map(context.capture.sizes, attended_lengths(context.graph)), default=0), 0
    for cp in () if layout.cp or layout.dp or layout.tp else sympy.divisors(cluster.devices)[1:]:
        before = best()
        if 2 * cp > length or (before and (in_vain == _MOST_IN_VAIN or not _may_gain(context, before, length, cp))):
            return
        if context.capture.split_positions.objection:
            return
        yield cp
        in_vain = in_vain + 1 if before and best() is before else 0


def _may_gain(context: SearchContext, best: Estimate, length: int, cp: int) -> bool:
    """Splitting rows pays where they are long, or too few for the devices. On one node it is quick to try."""
    cluster, rows = context.cluster, context.capture.sizes(BATCH_ROWS)
    if length >= cp * _LONG_ROW:
        return True
    if cluster.nodes > 1:
        return rows < cluster.nodes
    return rows < cluster.devices or best.seconds_by_use()["recomputation"] > 0
