"""From a context to plans: runs the best-first search, picks its winner and any rivals, and refines them."""

import functools
import math
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from stageplan.errors import LayoutError
from stageplan.garbage import collecting_seldom
from stageplan.plan.plan import Plan, Subject
from stageplan.plan.schedule import CUSTOM
from stageplan.report.progress import status
from stageplan.search.context import SearchContext
from stageplan.search.outer.alternatives import explain
from stageplan.search.outer.best_first import ROUNDING, BestFirst, race
from stageplan.search.outer.candidates import candidates
from stageplan.search.outer.contexts.offloads import offloads
from stageplan.search.outer.contexts.token_axes import contexts, worth_trying
from stageplan.search.outer.custom.choice import customised
from stageplan.search.outer.estimate import Estimate
from stageplan.search.outer.no_fit import no_plan_fits
from stageplan.search.outer.refine import Refiner
from stageplan.search.outer.to_plan import to_plan
from stageplan.search.outer.uncertainty import (
    AS_FAST,
    cautious_seconds,
    expected_seconds,
    likeliest_rivals,
    traffic_seconds,
)

# Limits on the estimates that are made once the best is known, so that those stay a small part of the search.
_MOST_AS_FAST = 4  # other meshes that may be as fast, and safer
_MOST_FINALISTS = 16  # that are priced on a slower network
_MOST_MOVED_CUTS = 48
_MOST_RIVALS = 24  # other meshes for a shortlist
_SLOWEST_ROBUST = 1.15  # over the best, where the network is as assumed
_SLOWEST_RIVAL = 1.6  # a plan that is predicted slower than this, over the best, is unlikely to win a trial


def search(
    context: SearchContext,
    subject: Subject,
    time_limit: float | None = None,
    prune: bool = True,
    counts_nodes: bool = True,
) -> Plan:
    return shortlist(context, subject, 1, time_limit, prune, counts_nodes)[0]


def shortlist(
    context: SearchContext,
    subject: Subject,
    count: int,
    time_limit: float | None = None,
    prune: bool = True,
    counts_nodes: bool = True,
) -> list[Plan]:
    """The best plan, and then those that are likeliest to beat it where the cost model errs.

    If none fits and it `counts_nodes`, it searches on for the fewest nodes that would do, unless it has a time limit.
    """
    with ThreadPoolExecutor(os.cpu_count()) as pool, status("Searching") as report, collecting_seldom():
        deadline = math.inf if time_limit is None else time.monotonic() + time_limit
        begin = functools.partial(BestFirst, deadline, prune, report)
        outers = _search_each_context(context, subject.batch_rows, begin)
        is_proven = not any(outer.interrupted for outer in outers)
        outer, drafted = _winner(outers)
        report("Sharding the winner's stages")
        best = Refiner(outer.estimator, pool).refine(drafted) if is_proven else drafted
        named, (outer, best) = best, customised(outers, outer, best)
        if best.needed_bytes > context.cluster.usable_memory_bytes:
            needs = functools.partial(_needed_bytes, subject.batch_rows, report)
            raise no_plan_fits(context, drafted, needs if counts_nodes and time_limit is None else None)
        losers = [loser for each in outers for loser in each.losers]
        plans = [to_plan(outer.estimator, best, subject, is_proven, explain(context, best, losers))]
        for outer, rival in _rivals(outers, named, count - 1) if count > 1 else ():
            report(f"Sharding the stages of plan {len(plans) + 1} of {count}")
            rival = rival if outer.is_out_of_time() else Refiner(outer.estimator, pool).refine(rival)
            if context.layout.schedule == CUSTOM:
                _, rival = customised((), outer, rival)
            plans.append(to_plan(outer.estimator, rival, subject, is_proven))
    return plans


def _needed_bytes(batch_rows: int, report: Callable[[str], None], context: SearchContext) -> float:
    """By the first plan that fits, or else by the leanest."""
    report(f"Nothing fits. Trying {context.cluster.nodes} nodes")

    def begin(each: SearchContext, others: list[BestFirst]) -> BestFirst:
        return BestFirst(math.inf, True, lambda _: None, each, others, takes_any=True)

    try:
        outers = _search_each_context(context, batch_rows, begin)
        return (next((outer.best for outer in outers if outer.best), None) or _winner(outers)[1]).needed_bytes
    except LayoutError:  # the pins fix the number of devices
        return math.inf


def _search_each_context(
    context: SearchContext, batch_rows: int, begin: Callable[[SearchContext, list[BestFirst]], BestFirst]
) -> list[BestFirst]:
    """One search for each kind of offloading, `cp` and `ep` that is tried."""
    outers: list[BestFirst] = []

    def best() -> Estimate | None:
        return min(filter(None, (outer.best for outer in outers)), key=lambda each: each.step_seconds, default=None)

    for offloading in offloads(context, best):
        start = len(outers)
        for together in contexts(offloading, best):
            for each in together:
                outers.append(begin(each, outers))
                outers[-1].queue(worth_trying(candidates(each, batch_rows, across_nodes=False), each, together))
            race(outers[-len(together) :])
            if any(outer.interrupted for outer in outers):
                return outers
        if not best():  # only then does the model axis leave a node
            first = min(outers[start:], key=lambda outer: (outer.context.cp, outer.context.ep))
            tried = set(candidates(first.context, batch_rows, across_nodes=False))
            first.queue(
                [each for each in candidates(first.context, batch_rows, across_nodes=True) if each not in tried]
            )
            race([first])
    return outers


def _winner(outers: Sequence[BestFirst]) -> tuple[BestFirst, Estimate]:
    """If nothing fits, it is what needs least."""
    if not (fitting := [outer for outer in outers if outer.best]):
        with_candidates = [outer for outer in outers if outer.has_candidates] or outers[:1]
        leanest = [(outer, outer.leanest()) for outer in with_candidates]
        return min(leanest, key=lambda each: each[1].needed_bytes)
    outer = min(fitting, key=lambda each: min(_cautious(each, estimate) for estimate, _ in each.fitting))
    outer.estimate_alternatives()
    estimate = _safest(outer)
    if outer.context.cluster.assumes_network:
        outer, estimate = _most_robust(fitting, outer, estimate)
    return outer, _with_moved_cuts(outer, estimate)


def _most_robust(outers: Sequence[BestFirst], outer: BestFirst, fastest: Estimate) -> tuple[BestFirst, Estimate]:
    """The finalist that is expected to be fastest, if the network may be slower than assumed."""
    found, to_beat = (outer, fastest), expected_seconds(outer.estimator, fastest) / AS_FAST
    most_seconds = min(to_beat, outer.best_seconds * _SLOWEST_ROBUST)
    if most_seconds <= outer.best_seconds:
        return found
    outer.estimate_zero_variants(fastest.candidate, most_seconds)
    outer.estimate_meshes(most_seconds / outer.best_seconds, _MOST_FINALISTS // 2)
    near = ((each, estimate) for each in outers for estimate, _ in each.fitting if estimate.step_seconds < most_seconds)
    finalists: dict[object, tuple[BestFirst, Estimate]] = {}
    for each, estimate in sorted(near, key=lambda each: each[1].step_seconds):
        finalists.setdefault((estimate.candidate.configs, estimate.candidate.schedule.chunks), (each, estimate))
    for each, estimate in sorted(finalists.values(), key=lambda each: traffic_seconds(each[1]))[:_MOST_FINALISTS]:
        if estimate.step_seconds < to_beat and (seconds := expected_seconds(each.estimator, estimate)) < to_beat:
            found, to_beat = (each, estimate), seconds
    return found


def _cautious(outer: BestFirst, estimate: Estimate) -> float:
    """Rounding noise must not break a tie."""
    limit_bytes = outer.context.cluster.usable_memory_bytes
    if estimate.needed_bytes > limit_bytes:
        return math.inf
    return float(np.float32(cautious_seconds(estimate, limit_bytes)))


def _safest(outer: BestFirst) -> Estimate:
    """Of the estimates that are about as fast as the best."""
    outer.estimate_meshes(AS_FAST, _MOST_AS_FAST)
    assert outer.best
    near = (each for each in outer.fitting if each[0].step_seconds <= outer.best.step_seconds * AS_FAST)
    return min(near, key=lambda each: (_cautious(outer, each[0]), each[1]))[0]


def _with_moved_cuts(outer: BestFirst, estimate: Estimate) -> Estimate:
    """Cuts were chosen by the bounds. For the winner there is time to ask the estimates."""
    tries_left = _MOST_MOVED_CUTS
    while not outer.is_out_of_time():
        ways = outer.cuts.neighbours(estimate.candidate)
        tries_left -= len(ways)
        if tries_left < 0:
            break
        moved = filter(None, (outer.estimator.estimate(estimate.candidate.cut_at(way)) for way in ways))
        faster = [each for each in moved if each.step_seconds * ROUNDING < estimate.step_seconds]
        best = min([estimate, *faster], key=functools.partial(_cautious, outer))
        if best is estimate:
            break
        estimate = best
    return estimate


def _rivals(outers: Sequence[BestFirst], winner: Estimate, count: int) -> list[tuple[BestFirst, Estimate]]:
    for outer in outers:
        outer.estimate_meshes(_SLOWEST_RIVAL, _MOST_RIVALS // len(outers))
    fitting = (estimate for outer in outers for estimate, _ in outer.fitting)
    distinct: dict[object, Estimate] = {}
    for each in (winner, *sorted(fitting, key=lambda each: each.step_seconds)):
        # Other cuts or another draft would make a near copy.
        distinct.setdefault((each.candidate.configs, each.candidate.schedule), each)
    by_ranks = {(outer.context.cp, outer.context.ep): outer for outer in outers}
    rivals = likeliest_rivals(winner, list(distinct.values())[1:], count)
    return [(by_ranks[rival.candidate.configs[0].cp, rival.candidate.configs[0].ep], rival) for rival in rivals]
