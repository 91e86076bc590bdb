"""Which values of `cp` and `ep` the search tries. Each pair is a search of its own, which must beat the others."""

from collections.abc import Callable, Iterator, Sequence

import sympy

from stageplan.errors import LayoutError
from stageplan.ir.values import BATCH_ROWS
from stageplan.passes.context_parallel import attended_lengths
from stageplan.regions.experts.division import expert_count, objection_to_dividing
from stageplan.search.context import SearchContext
from stageplan.search.outer.candidates import Candidate, pinned_submeshes
from stageplan.search.outer.estimate import Estimate

_LONG_ROW = 8192  # a rank's tokens, from which on attention and activations are large enough for cp to pay
# Each cp is a whole search. So wider ones are given up after this many in a row have gained less than this.
_MOST_IN_VAIN, _LEAST_GAIN = 2, 1.01
Best = Callable[[], Estimate | None]
"""Gives the best estimate so far."""


def contexts(context: SearchContext, best: Best) -> Iterator[list[SearchContext]]:
    """For each `cp` in turn, those that are searched side by side.

    Once a plan fits, a wider `cp` is tried only with that plan's `ep`, and with the largest that stays within a node.
    """
    eps = _expert_ranks(context)
    for cp in _context_ranks(context, best):
        if winner := best():
            within_a_node = max((ep for ep in eps if ep <= context.cluster.joined_devices), default=eps[0])
            eps = sorted({winner.candidate.configs[0].ep, within_a_node})
        found = [context.with_ranks(cp, eps[0])]
        for ep in eps[1:]:
            found.append(found[-1].with_ranks(cp, ep))
        yield found


def worth_trying(meshes: list[Candidate], context: SearchContext, together: Sequence[SearchContext]) -> list[Candidate]:
    """Where `ep` is searched on several nodes, the submeshes are alike, and experts span a node at least."""
    cluster, layout = context.cluster, context.layout
    if len(together) == 1 or cluster.nodes == 1 or layout.dp or layout.tp:
        return meshes
    wider = [each.ep for each in together if 1 < context.ep < each.ep <= cluster.joined_devices]
    return [
        mesh
        for mesh in meshes
        if len(mesh.distinct) == 1 and all(cluster.devices // len(mesh.configs) % ep for ep in wider)
    ]


def _expert_ranks(context: SearchContext) -> list[int]:
    layout, graph, count = context.layout, context.graph, expert_count(context.graph)
    objection, ep = objection_to_dividing(graph), layout.ep or 0
    for name, dim in context.request.named_dims(1).items():
        if not objection and dim is not None and graph.parameters[name] in graph.divided:
            objection = f"shard splits {name} on the model axis"
    if ep > 1:
        if objection or count % ep:
            reason = objection or f"it must divide the {count} experts of a layer"
            raise LayoutError(f"ep={ep} cannot be met: {reason}. Leave ep out, or pin it to 1.")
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
    if layout.cp or layout.dp or layout.tp:
        return
    length = max(map(context.capture.sizes, attended_lengths(context.graph)), default=0)
    in_vain = 0
    for cp in sympy.divisors(cluster.devices)[1:]:
        before = best()
        if 2 * cp > length or (before and (in_vain == _MOST_IN_VAIN or not _may_gain(context, before, length, cp))):
            return
        if context.capture.split_positions.objection:
            return
        yield cp
        in_vain = in_vain + 1 if before and (best() or before).step_seconds * _LEAST_GAIN > before.step_seconds else 0


def _may_gain(context: SearchContext, best: Estimate, length: int, cp: int) -> bool:
    """Splitting rows pays where they are long, or too few for the devices. On one node it is quick to try."""
    cluster, rows = context.cluster, context.capture.sizes(BATCH_ROWS)
    if length >= cp * _LONG_ROW:
        return True
    if cluster.nodes > 1:
        return rows < cluster.nodes
    return rows < cluster.devices or best.seconds_by_use["recomputation"] > 0
