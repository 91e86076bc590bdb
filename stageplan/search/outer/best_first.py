"""The outer search is best-first. Candidates queue under a bound on their time, and the first in line moves on:

| state     | has                              | next                                                     |
|-----------|----------------------------------|----------------------------------------------------------|
| `MESH`    | submeshes and a schedule         | gets its drafts, and a tighter bound                     |
| `DRAFTED` | drafts                           | becomes one candidate for each ZeRO variant and draft    |
| `UNCUT`   | those, and balanced cuts         | gets cuts that improve its bound                         |
| `CUT`     | cuts                             | is estimated; where memory is short, it is cut once more |
| `RECUT`   | cuts that count the workspace    | is estimated                                             |

The search ends when the first in line cannot beat the best estimate.
"""

import bisect
import enum
import functools
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from stageplan.errors import LayoutError
from stageplan.report.units import format_seconds
from stageplan.search.context import SearchContext
from stageplan.search.inner.drafts import Drafts
from stageplan.search.outer.alternatives import Aspect, Loser, aspects
from stageplan.search.outer.bounds import Bounds
from stageplan.search.outer.candidates import Boundaries, Candidate, zero_variants
from stageplan.search.outer.communicators import tensor_limit_bytes
from stageplan.search.outer.cuts import CutSearch
from stageplan.search.outer.estimate import Estimate, Estimator

ROUNDING = 1 + 1e-9
_TRIES_FOR_AN_ALTERNATIVE = 3
# Where recomputation and idle time come together the bounds are far too low, and hundreds of candidates would need an
# estimate. So once this many estimates fit, a bound is raised by how loose its family's bounds have proved. A smaller
# search stays exact.
_EXACT_ESTIMATES = 32
_TRUSTED_LOOSENESS = 0.6  # of the family's least, as a margin for a candidate whose bound is tighter than any so far


class _State(enum.IntEnum):
    MESH, DRAFTED, UNCUT, CUT, RECUT = range(5)


class _Entry(NamedTuple):
    seconds: float
    preference: tuple[int, ...]
    """Among equals. No two entries have the same."""
    state: _State
    candidate: Candidate
    bound_seconds: float
    """`seconds` begins as this, and may be raised to what is likely."""

    @property
    def aspects(self) -> set[Aspect]:
        return aspects(self.candidate, with_zero=self.state >= _State.UNCUT)

    def has(self, aspect: Aspect) -> bool:
        return aspect in self.aspects


class BestFirst:
    def __init__(
        self,
        deadline: float,
        prune: bool,
        report: Callable[[str], None],
        context: SearchContext,
        others: Sequence["BestFirst"],
        takes_any: bool = False,
    ) -> None:
        """`others` are the searches with another `cp` or `ep`, which it must beat. More may join them.

        If it `takes_any`, it ends at the first estimate that fits.
        """
        self.context, self._others, self._takes_any = context, others, takes_any
        self._deadline, self._prune, self._report = deadline, prune, report
        self._limit = context.cluster.usable_memory_bytes
        solved = next((other._drafts for other in others if other.context.space is context.space), None)
        self._drafts: Drafts = Drafts(context, solved)
        self.estimator, self._bounds = Estimator(context, self._drafts.of), Bounds(context, self._drafts)
        self.cuts = CutSearch(context, self._bounds)
        self._queue: list[_Entry] = []
        """In order. A heap would have to be sorted for each look at those that wait behind the first."""
        self._uncut: dict[Candidate, float] = {}
        """Each with a bound on its average submesh's memory."""
        self._cuts_tried: dict[Candidate, set[Boundaries]] = {}
        self.losers: list[Loser] = []
        self.best: Estimate | None = None
        self.fitting: list[tuple[Estimate, tuple[int, ...]]] = []
        """Each with its entry's preference."""
        self._looseness: dict[object, float] = {}
        """For each family, the least share by which an estimate has exceeded its bound."""
        self.interrupted = self._is_late = False

    @property
    def best_seconds(self) -> float:
        return min((each.best.step_seconds for each in (self, *self._others) if each.best), default=math.inf)

    def queue(self, meshes: Sequence[Candidate]) -> None:
        bounds = map(self._bounds.rough_seconds, meshes)
        self._queue = sorted(_Entry(s, (at,), _State.MESH, mesh, s) for at, (mesh, s) in enumerate(zip(meshes, bounds)))

    @property
    def first_in_line(self) -> float:
        """Its seconds, or infinity if no candidate can win any more."""
        if not self._queue or (self._prune and self._queue[0].seconds > self.best_seconds * ROUNDING):
            return math.inf
        return self._queue[0].seconds

    def advance_first(self) -> None:
        best_seconds, self._is_late = self.best_seconds, self.is_out_of_time()
        if (self._is_late or self._takes_any) and best_seconds < math.inf:
            self.interrupted = True
            return
        entry = self._queue.pop(0)
        if (seconds := self._likely_seconds(entry)) > max(entry.seconds, 0) * ROUNDING:
            bisect.insort(self._queue, entry._replace(seconds=seconds))
            return
        so_far = f"the best so far takes {format_seconds(best_seconds)}, and " if best_seconds < math.inf else ""
        self._report(f"Searching: {so_far}none can beat {format_seconds(min(entry.seconds, best_seconds))}")
        self._advance(entry)

    def _likely_seconds(self, entry: _Entry) -> float:
        """Still less than it will take, as far as the estimates of its family tell."""
        if not self._prune or len(self.fitting) < _EXACT_ESTIMATES or entry.state < _State.UNCUT:
            return entry.bound_seconds
        return entry.bound_seconds * (1 + _TRUSTED_LOOSENESS * self._looseness.get(entry.candidate.family, 0))

    @property
    def has_candidates(self) -> bool:
        return bool(self._uncut)

    def is_out_of_time(self) -> bool:
        return time.monotonic() >= self._deadline

    def estimate_meshes(self, slowdown: float, most: int) -> None:
        """Looks for a better estimate of each mesh and microbatch size that may be within `slowdown` of the best."""
        to_beat = defaultdict[tuple[int, ...], float](lambda: self.best_seconds * slowdown)
        for estimate, _ in self.fitting:
            mesh = estimate.candidate.outline
            to_beat[mesh] = min(to_beat[mesh], estimate.step_seconds)

        def is_near(entry: _Entry, mesh: tuple[int, ...]) -> bool:
            return entry.seconds < to_beat[mesh] and entry.candidate.outline == mesh

        queued = ((entry.candidate.outline, entry.seconds) for entry in self._queue)
        for mesh in [*dict.fromkeys(mesh for mesh, seconds in queued if seconds < to_beat[mesh])][:most]:
            self._follow(functools.partial(is_near, mesh=mesh))

    def estimate_zero_variants(self, candidate: Candidate, most_seconds: float) -> None:
        """Gets an estimate for each ZeRO level and shard group of its mesh and schedule that may be so fast."""

        def variant(each: Candidate) -> object:
            return each.outline, each.family, each.configs[0].zero, each.configs[0].shards

        def is_wanted(entry: _Entry, wanted: object) -> bool:
            return entry.state >= _State.UNCUT and entry.seconds < most_seconds and variant(entry.candidate) == wanted

        own = candidate.outline, candidate.family
        queued = (entry.candidate for entry in self._queue if entry.seconds < most_seconds)
        known = {variant(estimate.candidate) for estimate, _ in self.fitting}
        for wanted in dict.fromkeys(variant(each) for each in queued if (each.outline, each.family) == own):
            if wanted not in known:
                self._follow(functools.partial(is_wanted, wanted=wanted))

    def estimate_alternatives(self) -> None:
        """Gets an estimate for each schedule, mesh and ZeRO level that has none."""
        known = {aspect for loser in self.losers if loser.estimate for aspect in aspects(loser.candidate)}
        for aspect in sorted({aspect for entry in self._queue for aspect in entry.aspects} - known, key=str):
            self._follow(functools.partial(_Entry.has, aspect=aspect))

    def _follow(self, is_wanted: Callable[[_Entry], bool]) -> None:
        """Takes the most promising of these entries through every state."""
        for state in (_State.MESH, _State.DRAFTED, _State.UNCUT, _State.CUT):
            if self.is_out_of_time():
                return
            places = (at for at, entry in enumerate(self._queue) if entry.state == state and is_wanted(entry))
            first = list(itertools.islice(places, _TRIES_FOR_AN_ALTERNATIVE))
            for entry in [self._queue.pop(at - taken) for taken, at in enumerate(first)]:
                self._advance(entry)

    def _advance(self, entry: _Entry) -> None:
        (self._draft, self._expand, self._cut, self._estimate, self._estimate)[entry.state](entry)

    def _push(self, parent: _Entry, number: int, candidate: Candidate, seconds: float, memory_bytes: float = 0) -> None:
        """Queue a candidate in the next state, unless its bounds show that it cannot fit."""
        if memory_bytes > self._limit and self._prune:
            self.losers.append(Loser(candidate, seconds, memory_bytes))
            return
        seconds = 0.0 if self._is_late else seconds  # out of time and without a plan, the first that may fit will do
        preference, state = (*parent.preference, number), _State(parent.state + 1)
        bisect.insort(self._queue, _Entry(seconds, preference, state, candidate, seconds))

    def _draft(self, entry: _Entry) -> None:
        if boundaries := self.cuts.balanced(entry.candidate):
            self._push(entry, 0, entry.candidate.cut_at(boundaries), self._bounds.drafted_seconds(entry.candidate))

    def _expand(self, entry: _Entry) -> None:
        levels = [(self._bounds.state_bytes(each), each) for each in zero_variants(self.context, entry.candidate)]
        most_bytes = max(self._limit, min((size for size, _ in levels), default=0)) if self._prune else math.inf
        self.losers += [Loser(each, entry.seconds, size) for size, each in levels if size > most_bytes]
        kept = (each for size, each in levels if size <= most_bytes)
        variants = [each for level in kept for each in self.estimator.with_each_draft(level)]
        if not variants:
            return
        bound = self._bounds.of_variants(variants)
        # Other cuts can even out the submeshes, but hardly lower their mean.
        means = zip(variants, bound.seconds.mean(1).tolist(), bound.memory_bytes.mean(1).tolist())
        for number, (candidate, seconds, memory_bytes) in enumerate(means):
            self._uncut[candidate] = memory_bytes
            self._push(entry, number, candidate, seconds, memory_bytes)

    def _cut(self, entry: _Entry) -> None:
        candidate = entry.candidate
        if (
            self._prune
            and (memory_bytes := self._uncut[candidate] + self._bounds.working_bytes(candidate)) > self._limit
        ):
            self.losers.append(Loser(candidate, entry.bound_seconds, memory_bytes))
            return
        ways = [self.cuts.improved(candidate), candidate.boundaries]
        if candidate.schedule.name.endswith("1f1b") and (even := self.cuts.even(candidate)):
            ways.append(even)  # so that no plan loses to one written by hand
        self._push_cuts(entry, ways)

    def _push_cuts(self, entry: _Entry, found: Sequence[Boundaries]) -> None:
        known = self._cuts_tried.setdefault(entry.candidate.cut_at(()), set())
        if not (ways := [boundaries for boundaries in dict.fromkeys(found) if boundaries not in known]):
            return
        known.update(ways)
        bound = self._bounds.at(entry.candidate, np.array(ways))
        seconds, memory_bytes = bound.seconds.max(1).tolist(), bound.memory_bytes.max(1).tolist()
        for number, boundaries in enumerate(ways):
            self._push(entry, number, entry.candidate.cut_at(boundaries), seconds[number], memory_bytes[number])

    def _estimate(self, entry: _Entry) -> None:
        if not (estimate := self.estimator.estimate(entry.candidate)):
            return
        fits = estimate.needed_bytes <= self._limit
        seconds = estimate.step_seconds if fits else entry.bound_seconds
        self.losers.append(Loser(entry.candidate, seconds, estimate.needed_bytes, estimate))
        if entry.bound_seconds and fits:
            family, looseness = entry.candidate.family, estimate.step_seconds / entry.bound_seconds - 1
            self._looseness[family] = min(looseness, self._looseness.get(family, math.inf))
        if fits:
            self.fitting.append((estimate, entry.preference))
            self.best = min(self.best or estimate, estimate, key=lambda each: each.step_seconds)
        is_recomputed = any(level != self.context.levels[0] for stage in estimate.stages for level in stage.levels)
        if entry.state == _State.CUT and (is_recomputed or not fits):
            self._cut_again(entry, estimate)

    def _cut_again(self, entry: _Entry, estimate: Estimate) -> None:
        """The bounds leave out the workspace and NCCL, so cuts overload the stages with most, such as the head's."""
        candidate = entry.candidate
        firsts = estimate.stages[: len(candidate.configs)]
        taken_bytes = [self._limit - tensor_limit_bytes(self.context.cluster, stage.nccl_bytes) for stage in firsts]
        workspace_bytes = np.array([stage.memory.workspace for stage in firsts]) + taken_bytes
        best_seconds = self.best_seconds if self._prune else math.inf

        def seconds_with(boundaries: Boundaries) -> np.ndarray:
            return self._bounds.at(candidate, np.array([boundaries]), workspace_bytes).seconds

        if seconds_with(candidate.boundaries).mean() <= best_seconds:
            boundaries = self.cuts.improved(candidate, workspace_bytes=workspace_bytes)
            if seconds_with(boundaries).max() <= best_seconds:
                self._push_cuts(entry, [boundaries])

    def leanest(self) -> Estimate:
        """The candidate that needs least, with cuts for memory alone."""
        leanest: Estimate | None = None
        for candidate, least_bytes in sorted(self._uncut.items(), key=lambda item: item[1]):
            if leanest and (least_bytes >= leanest.needed_bytes or self.is_out_of_time()):
                break
            self._report("Nothing fits so far. Looking for the least memory that would do")
            for boundaries in dict.fromkeys([candidate.boundaries, self.cuts.improved(candidate, for_memory=True)]):
                estimate = self.estimator.estimate(candidate.cut_at(boundaries))
                if estimate and (not leanest or estimate.needed_bytes < leanest.needed_bytes):
                    leanest = estimate
        if not leanest:
            raise LayoutError(
                f"{self.context.layout} gives neighbouring stages different shapes, but no cut allows that. Stages "
                "that share a tied weight, or pass a value that does not begin with the batch dimension, need the "
                "same dp and tp."
            )
        return leanest


def race(searches: Sequence[BestFirst]) -> None:
    """Runs them as if they had one queue."""
    while not any(search.interrupted for search in searches):
        first = min(searches, key=lambda search: search.first_in_line)
        if first.first_in_line == math.inf:
            return
        first.advance_first()
