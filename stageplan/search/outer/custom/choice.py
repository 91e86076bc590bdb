"""Chooses the estimates from which custom schedules are made, and whether the best of those wins."""

from collections.abc import Sequence

from stageplan.plan.schedule import CUSTOM
from stageplan.search.outer.alternatives import Loser
from stageplan.search.outer.best_first import BestFirst
from stageplan.search.outer.custom.tables import TableSearch
from stageplan.search.outer.estimate import Estimate
from stageplan.search.outer.uncertainty import expected_seconds

_WORTH_A_TABLE = 1.01  # a named schedule that is within this of a custom one is kept
_WORTH_OTHER_CUTS = 1.02  # over the winner
_SEEDS, _MOST_PASSES = 2, 60_000  # of those that are simulated. This is a small part of a search.
_SEEDS_IF_PINNED, _MOST_PASSES_IF_PINNED = 4, 1_500_000

Found = tuple[BestFirst, Estimate]


def customised(outers: Sequence[BestFirst], outer: BestFirst, winner: Estimate) -> Found:
    """The winner, or else the custom schedule that replaces it. The other of the two joins the losers."""
    is_pinned = outer.context.layout.schedule == CUSTOM
    count, passes = (_SEEDS_IF_PINNED, _MOST_PASSES_IF_PINNED) if is_pinned else (_SEEDS, _MOST_PASSES)
    seeds = _seeds(outers, (outer, winner), is_pinned)[:count]
    searches = [TableSearch(*seed) for seed in seeds]
    for search in searches:
        if search.best.candidate.schedule.submeshes > 1:
            search.try_policies(passes // len(searches) // 2)
            if is_pinned or search.best.step_seconds < winner.step_seconds * _WORTH_OTHER_CUTS:
                search.try_cuts(passes // len(searches) // 2)
    if not searches:
        return outer, winner
    best = min(((search.outer, search.best) for search in searches), key=_rank)
    if is_pinned:
        return best
    size, seconds = _rank(best)
    wins = (size, seconds * _WORTH_A_TABLE) < _rank((outer, winner))
    loser = winner if wins else best[1]
    outer.losers.append(Loser(loser.candidate, loser.step_seconds, loser.needed_bytes, loser))
    return best if wins else (outer, winner)


def _rank(found: Found) -> tuple[float, float]:
    outer, estimate = found
    size, seconds = outer.estimator.rank(estimate)
    return size, expected_seconds(outer.estimator, estimate) if outer.context.cluster.assumes_network else seconds


def _seeds(outers: Sequence[BestFirst], winner: Found, is_pinned: bool) -> list[Found]:
    """The winner, and the fastest estimate of each other mesh and placement. Only those that may gain."""
    outer, fastest = winner
    may_be_custom = outer.context.graph.differentiable and not outer.context.layout.schedule
    if not is_pinned and not (may_be_custom and fastest.needed_bytes <= outer.context.cluster.usable_memory_bytes):
        return []
    fitting = sorted(
        ((each, estimate) for each in outers for estimate, _ in each.fitting), key=lambda seed: seed[1].step_seconds
    )
    distinct: dict[object, Found] = {}
    for seed in [winner, *fitting]:
        schedule = seed[1].candidate.schedule
        may_gain = schedule.submeshes > 1 and _busiest_seconds(seed[1]) * _WORTH_A_TABLE < fastest.step_seconds
        is_too_long = 3 * schedule.stages * schedule.microbatches > _MOST_PASSES // _SEEDS // 2 and not is_pinned
        if (may_gain and not is_too_long) or (is_pinned and seed is winner):
            distinct.setdefault((seed[1].candidate.configs, schedule.chunks, schedule.is_v_shaped), seed)
    return list(distinct.values())


def _busiest_seconds(estimate: Estimate) -> float:
    """What a step would take if no submesh ever waited or recomputed."""
    schedule, times = estimate.candidate.schedule, [stage.time for stage in estimate.stages]
    stages = map(schedule.stages_of, range(schedule.submeshes))
    return max(sum(times[at].total - times[at].recomputation for at in own) for own in stages)
