"""The outer search. Candidates queue under a bound on their time, and the first in line is worked out further:

1. an outline, with a mesh and a schedule, gets its drafts;
2. it becomes one candidate for each way to hold weights and each draft;
3. such a candidate gets its cuts;
4. a candidate with cuts is priced, and where memory is short it is cut once more, knowing what the bounds left out.

The search ends when the first in line cannot beat the best price. Then the winner is polished.
"""

import dataclasses
import heapq
import math
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from stageplan.cluster.cluster import GIB
from stageplan.errors import LayoutError, NoPlanFits
from stageplan.plan.plan import Plan, Subject
from stageplan.report.progress import status
from stageplan.report.units import format_bytes, format_seconds
from stageplan.search.context import SearchContext
from stageplan.search.inner.drafts import MEMORY_PRICES, Draft, Drafts
from stageplan.search.outer.alternatives import Loser, explain, traits
from stageplan.search.outer.bounds import Bounds
from stageplan.search.outer.candidates import Candidate, candidates, zero_variants
from stageplan.search.outer.cuts import Boundaries, CutSearch
from stageplan.search.outer.estimate import Estimate, Estimator
from stageplan.search.outer.refine import Refiner

_TRIES_FOR_A_RIVAL = 3
_ROUNDING = 1 + 1e-9
_OUTLINE, _DRAFTED, _UNCUT, _CUT, _RECUT = range(5)


class _Entry(NamedTuple):
    seconds: float
    preference: tuple[int, ...]
    """Among equals. No two entries have the same."""
    state: int
    candidate: Candidate


def search(context: SearchContext, subject: Subject, time_limit: float | None = None, prune: bool = True) -> Plan:
    with ThreadPoolExecutor(os.cpu_count()) as pool, status("Searching") as report:
        deadline = math.inf if time_limit is None else time.monotonic() + time_limit
        outer = _Search(context, pool, deadline, prune, report)
        within_nodes = candidates(context, subject.batch_rows, across_nodes=False)
        outer.run(within_nodes)
        if not outer.best:
            tried = set(within_nodes)
            outer.run([c for c in candidates(context, subject.batch_rows, across_nodes=True) if c not in tried])
        if outer.best:
            outer.estimate_alternatives()
        report("Sharding the winner's stages")
        drafted = outer.best[1] if outer.best else outer.leanest()
        best = drafted if outer.interrupted else Refiner(context, outer.estimator, pool).refine(drafted)
    if best.peak_memory_bytes > context.cluster.usable_memory_bytes:
        raise _no_plan_fits(context, drafted)
    return outer.estimator.plan(best, subject, not outer.interrupted, explain(context, best, outer.losers))


class _Search:
    def __init__(
        self, context: SearchContext, pool: Executor, deadline: float, prune: bool, report: Callable[[str], None]
    ) -> None:
        self._context, self._deadline, self._prune, self._report = context, deadline, prune, report
        self._limit = context.cluster.usable_memory_bytes
        self._drafts, self.estimator = Drafts(context, pool), Estimator(context)
        self._bounds = Bounds(context, self._drafts)
        self._cuts = CutSearch(context, self._bounds)
        self._queue: list[_Entry] = []
        self._uncut: list[tuple[float, Candidate]] = []
        self._cuts_tried: dict[Candidate, set[Boundaries]] = {}
        self.losers: list[Loser] = []
        self.best: tuple[tuple[float, tuple[int, ...]], Estimate] | None = None
        self.interrupted = self._is_late = False

    def run(self, outlines: Sequence[Candidate]) -> None:
        self._queue = [_Entry(self._bounds.rough_seconds(c), (at,), _OUTLINE, c) for at, c in enumerate(outlines)]
        heapq.heapify(self._queue)
        while self._queue:
            best_seconds = self.best[1].step_seconds if self.best else math.inf
            if self._prune and self._queue[0].seconds > best_seconds * _ROUNDING:
                return
            self._is_late = time.monotonic() > self._deadline
            if self._is_late and self.best:
                self.interrupted = True
                return
            entry = heapq.heappop(self._queue)
            so_far = f"the best so far takes {format_seconds(best_seconds)}, and " if self.best else ""
            self._report(f"Searching: {so_far}none can beat {format_seconds(min(entry.seconds, best_seconds))}")
            self._advance(entry)

    def estimate_alternatives(self) -> None:
        """For each schedule, mesh and ZeRO level without a price, follows its most promising entries to one."""
        estimate = {trait for loser in self.losers if loser.estimate for trait in traits(loser.candidate)}
        for trait in sorted({trait for entry in self._queue for trait in traits(entry.candidate)} - estimate, key=str):
            for state in (_OUTLINE, _DRAFTED, _UNCUT, _CUT):
                entries = (e for e in self._queue if e.state == state and trait in traits(e.candidate))
                for entry in heapq.nsmallest(_TRIES_FOR_A_RIVAL * (time.monotonic() < self._deadline), entries):
                    self._queue.remove(entry)
                    self._advance(entry)

    def _advance(self, entry: _Entry) -> None:
        (self._draft, self._expand, self._cut, self._price, self._price)[entry.state](entry)

    def _push(self, parent: _Entry, number: int, seconds: float, candidate: Candidate) -> None:
        seconds = 0.0 if self._is_late else seconds  # out of time and without a plan, the first that may fit will do
        heapq.heappush(self._queue, _Entry(seconds, (*parent.preference, number), parent.state + 1, candidate))

    def _draft(self, entry: _Entry) -> None:
        if self._cuts.first(entry.candidate):
            self._push(entry, 0, self._bounds.drafted_seconds(entry.candidate), entry.candidate)

    def _expand(self, entry: _Entry) -> None:
        boundaries = self._cuts.first(entry.candidate)
        assert boundaries
        drafts = list(zip(*map(self._drafts.of, entry.candidate.distinct)))
        distinct = [at for at in range(len(MEMORY_PRICES)) if drafts.index(drafts[at]) == at]
        held = ((each, draft) for each in zero_variants(self._context, entry.candidate) for draft in distinct)
        for number, (each, draft) in enumerate(held):
            candidate = Candidate(each.configs, each.schedule, draft, boundaries)
            bound = self._bounds.at(candidate, np.array([boundaries]))
            # Other cuts can even out the submeshes, but hardly lower their mean.
            seconds, memory_bytes = float(bound.seconds.mean()), float(bound.memory_bytes.mean())
            self._uncut.append((memory_bytes, candidate))
            if memory_bytes > self._limit and self._prune:
                self.losers.append(Loser(candidate, seconds, memory_bytes))
            else:
                self._push(entry, number, seconds, candidate)

    def _cut(self, entry: _Entry) -> None:
        is_usual = entry.candidate.schedule.name.endswith("1f1b")  # so that no plan loses to one written by hand
        found = [
            self._cuts.improved(entry.candidate),
            entry.candidate.boundaries,
            is_usual and self._cuts.even(entry.candidate),
        ]
        self._push_cuts(entry, [boundaries for boundaries in found if boundaries])

    def _push_cuts(self, entry: _Entry, found: Sequence[Boundaries]) -> None:
        known = self._cuts_tried.setdefault(dataclasses.replace(entry.candidate, boundaries=()), set())
        if not (ways := [boundaries for boundaries in dict.fromkeys(found) if boundaries not in known]):
            return
        known.update(ways)
        bound = self._bounds.at(entry.candidate, np.array(ways))
        for number, (boundaries, seconds, memory_bytes) in enumerate(
            zip(ways, bound.seconds.max(1), bound.memory_bytes.max(1))
        ):
            candidate = dataclasses.replace(entry.candidate, boundaries=boundaries)
            if memory_bytes > self._limit and self._prune:
                self.losers.append(Loser(candidate, seconds, memory_bytes))
            else:
                self._push(entry, number, float(seconds), candidate)

    def _price(self, entry: _Entry) -> None:
        if not (estimate := self._estimate_of(entry.candidate)):
            return
        self.losers.append(Loser(entry.candidate, estimate.step_seconds, estimate.peak_memory_bytes, estimate))
        rank = (float(np.float32(estimate.step_seconds)), entry.preference)  # rounding noise must not break a tie
        if estimate.peak_memory_bytes <= self._limit and (not self.best or rank < self.best[0]):
            self.best = rank, estimate
        is_recomputed = any(level != self._context.levels[0] for stage in estimate.stages for level in stage.levels)
        if entry.state == _CUT and (is_recomputed or estimate.peak_memory_bytes > self._limit):
            self._cut_again(entry, estimate)

    def _cut_again(self, entry: _Entry, estimate: Estimate) -> None:
        """The bounds leave out the workspace, so cuts overload the stages with most of it, such as the head's."""
        memories = [stage.memory for stage in estimate.stages[: entry.candidate.schedule.submeshes]]
        more_bytes = np.array([memory.workspace for memory in memories])
        best_seconds = self.best[1].step_seconds if self.best and self._prune else math.inf

        def estimate(boundaries: Boundaries) -> np.ndarray:
            return self._bounds.at(entry.candidate, np.array([boundaries]), more_bytes).seconds

        if estimate(entry.candidate.boundaries).mean() <= best_seconds:
            boundaries = self._cuts.improved(entry.candidate, more_bytes=more_bytes)
            self._push_cuts(entry, [boundaries] if estimate(boundaries).max() <= best_seconds else [])

    def _estimate_of(self, candidate: Candidate) -> Estimate | None:
        stages = range(candidate.schedule.stages)
        drafts: list[Draft] = [self._drafts.of(candidate.config_of(stage))[candidate.draft] for stage in stages]
        return self.estimator.price(candidate, drafts)

    def leanest(self) -> Estimate:
        """The candidate that needs least, with cuts for memory alone."""
        leanest: Estimate | None = None
        for least_bytes, candidate in sorted(self._uncut, key=lambda item: item[0]):
            if leanest and (least_bytes >= leanest.peak_memory_bytes or time.monotonic() > self._deadline):
                break
            self._report("Nothing fits so far. Looking for the least memory that would do")
            for boundaries in dict.fromkeys([candidate.boundaries, self._cuts.improved(candidate, for_memory=True)]):
                estimate = self._estimate_of(dataclasses.replace(candidate, boundaries=boundaries))
                if estimate and (not leanest or estimate.peak_memory_bytes < leanest.peak_memory_bytes):
                    leanest = estimate
        if not leanest:
            raise LayoutError(
                f"{self._context.layout} gives neighbouring stages different shapes, but no cut allows that. Stages "
                "that share a tied weight, or pass a value that does not begin with the batch dimension, need the "
                "same dp and tp."
            )
        return leanest


def _no_plan_fits(context: SearchContext, leanest: Estimate) -> NoPlanFits:
    cluster = context.cluster
    memory = max((stage.memory for stage in leanest.stages), key=lambda memory: memory.total)
    kinds = sorted(memory.model_dump().items(), key=lambda item: -item[1])
    contents = ", ".join(f"{kind} {format_bytes(size)}" for kind, size in kinds if size).replace("_", " ")
    least_bytes = math.ceil((memory.total + 16) * (1 + 1e-6) / cluster.device.usable_share)
    return NoPlanFits(
        f"No plan fits in {format_bytes(cluster.device.memory_gib * GIB)} per device. The least that would do is "
        f"{format_bytes(least_bytes, round_up=True)}, with {leanest.candidate.layout(context)}. "
        f"Its fullest device holds: {contents}. "
        "Use more devices, a shorter sequence, a 16-bit mp_policy or fewer pins.",
        least_bytes,
    )
