"""The outer search: best first, over candidates ordered by a lower bound on their step time.

A candidate starts with a rough bound. When it reaches the front it gets cuts and a tighter bound, and when it reaches
the front again its stages are solved. The search ends when no bound is below the best plan. Candidates are solved in
waves of a fixed size, so the result depends on neither the number of threads nor their timing.
"""

import dataclasses
import heapq
import math
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from stageplan.cluster.cluster import GIB
from stageplan.errors import LayoutError, NoPlanFits
from stageplan.plan.plan import Alternative, Plan, Subject
from stageplan.report.units import format_bytes
from stageplan.search.candidates import Candidate, candidates
from stageplan.search.catalog import Catalog
from stageplan.search.cuts import Bounded, Cutter
from stageplan.search.solver import Solved, Solver

_WAVE = 4
_ALTERNATIVES_OF_EACH_KIND = 5
_ROUNDING = 1 + 1e-9


@dataclass(frozen=True, order=True)
class _Entry:
    seconds: float
    preference: tuple[int, int]
    candidate: Candidate = dataclasses.field(compare=False)


def search(catalog: Catalog, subject: Subject, time_limit: float | None = None, prune: bool = True) -> Plan:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        deadline = math.inf if time_limit is None else time.monotonic() + time_limit
        outer = _Search(catalog, Solver(catalog, pool), deadline, prune)
        within_nodes = candidates(catalog, subject.batch_rows, across_nodes=False)
        outer.run(within_nodes)
        if not outer.solved:
            tried = set(within_nodes)
            outer.run([c for c in candidates(catalog, subject.batch_rows, across_nodes=True) if c not in tried])
        if not outer.solved:
            raise outer.refusal()
    best, *others = (solved for _, solved in sorted(outer.solved, key=lambda item: item[0]))
    return make_plan(catalog, subject, best, outer.alternatives(best, others), proven_best=not outer.interrupted)


def make_plan(
    catalog: Catalog, subject: Subject, solved: Solved, alternatives: Sequence[Alternative], proven_best: bool
) -> Plan:
    stages = solved.plan_stages()
    recomputed = {block.recompute for stage in stages for block in stage.blocks}
    layout = dataclasses.replace(
        solved.candidate.layout(catalog),
        recompute=None if len(recomputed) > 1 else "full" if True in recomputed else "none",
        shard=catalog.layout.shard,
        split_weights=catalog.layout.split_weights,
    )
    return Plan(
        layout=layout if catalog.layout.cuts is None else dataclasses.replace(layout, cuts=catalog.layout.cuts),
        step_seconds=solved.step_seconds,
        proven_best=proven_best,
        cluster=catalog.cluster,
        subject=subject,
        stages=stages,
        alternatives=list(alternatives),
    )


class _Search:
    def __init__(self, catalog: Catalog, solver: Solver, deadline: float, prune: bool) -> None:
        self._catalog, self._solver, self._deadline, self._prune = catalog, solver, deadline, prune
        self._cutter = Cutter(catalog)
        self._queue: list[_Entry] = []
        self._cut: dict[Candidate, Bounded] = {}
        self._too_large: list[Candidate] = []
        self.solved: list[tuple[tuple[float, tuple[int, int]], Solved]] = []
        self.interrupted = False
        pinned, layout = self._cutter.pinned, catalog.layout
        if pinned and (0 in pinned or pinned != sorted(set(pinned))):
            raise LayoutError(
                f"cuts={layout.cuts} must name modules in the order in which they run, each with work before it, "
                "and none between the reading and the writing of a buffer."
            )

    def run(self, fresh: Sequence[Candidate]) -> None:
        self._queue = [_Entry(self._cutter.rough_seconds(c), (at, 0), c) for at, c in enumerate(fresh)]
        heapq.heapify(self._queue)
        while wave := self._next_wave():
            for entry, solved in zip(wave, self._solver.solve([entry.candidate for entry in wave], "fastest")):
                if solved:
                    self.solved.append(((solved.step_seconds, entry.preference), solved))
                else:
                    self._too_large.append(entry.candidate)

    def _next_wave(self) -> list[_Entry]:
        best_seconds = min((solved.step_seconds for _, solved in self.solved), default=math.inf)
        wave: list[_Entry] = []
        while (
            self._queue
            and len(wave) < _WAVE
            and not (self._prune and self._queue[0].seconds > best_seconds * _ROUNDING)
        ):
            is_late = time.monotonic() > self._deadline
            if is_late and (self.solved or wave):
                self.interrupted = True
                break
            entry = heapq.heappop(self._queue)
            if entry.candidate.edges:
                wave.append(entry)
                continue
            for variant, bounded in enumerate(self._cutter.cut(entry.candidate)):
                self._cut[bounded.candidate] = bounded
                if math.isinf(bounded.seconds) and self._prune:
                    self._too_large.append(bounded.candidate)
                else:  # out of time and without a plan, the first that may fit will do
                    seconds = 0.0 if is_late else bounded.seconds
                    heapq.heappush(self._queue, _Entry(seconds, (entry.preference[0], variant), bounded.candidate))
        return wave

    def alternatives(self, best: Solved, others: Sequence[Solved]) -> list[Alternative]:
        catalog, found = self._catalog, []
        seen = {dataclasses.replace(best.candidate, edges=())}

        def is_new(candidate: Candidate) -> bool:
            """Whether it differs by more than its cuts from those before."""
            uncut = dataclasses.replace(candidate, edges=())
            return uncut not in seen and not seen.add(uncut)  # type: ignore[func-returns-value]

        for other in [other for other in others if is_new(other.candidate)][:_ALTERNATIVES_OF_EACH_KIND]:
            slower = other.step_seconds / best.step_seconds - 1
            found.append(
                Alternative(
                    layout=other.candidate.layout(catalog),
                    step_seconds=other.step_seconds,
                    peak_memory_bytes=other.peak_memory_bytes,
                    reason=f"{slower:.1%} slower" if slower >= 0.0005 else "no faster",
                )
            )
        for candidate in list(filter(is_new, self._too_large))[:_ALTERNATIVES_OF_EACH_KIND]:
            least_bytes = max(self._cut[candidate].memory_bytes, catalog.cluster.usable_memory_bytes)
            reason = f"does not fit: needs over {format_bytes(least_bytes)}"
            found.append(Alternative(layout=candidate.layout(catalog), reason=reason))
        return found

    def refusal(self) -> Exception:
        """Why there is no plan. If memory is the reason, this searches again for the plan that needs least."""
        cluster = self._catalog.cluster
        if not self._cut:
            return LayoutError(
                f"{self._catalog.layout} gives neighbouring stages different shapes, but no cut allows that. Stages "
                "that share a tied weight, or pass a value that does not begin with the batch dimension, need the "
                "same dp and tp."
            )
        leanest: Solved | None = None
        for bounded in sorted(self._cut.values(), key=lambda bounded: bounded.memory_bytes):
            if leanest and (bounded.memory_bytes >= leanest.peak_memory_bytes or time.monotonic() > self._deadline):
                break
            solved = self._solver.solve([bounded.candidate], "smallest")[0]
            if solved and (not leanest or solved.peak_memory_bytes < leanest.peak_memory_bytes):
                leanest = solved
        assert leanest
        memory = max((stage.price.memory for stage in leanest.stages), key=lambda memory: memory.total)
        kinds = sorted(memory.model_dump().items(), key=lambda item: -item[1])
        contents = ", ".join(f"{kind} {format_bytes(size)}" for kind, size in kinds if size).replace("_", " ")
        least_bytes = math.ceil((memory.total + 16) * (1 + 1e-6) / cluster.device.usable_share)
        return NoPlanFits(
            f"No plan fits in {format_bytes(cluster.device.memory_gib * GIB)} per device. The least that would do is "
            f"{format_bytes(least_bytes, round_up=True)}, with {leanest.candidate.layout(self._catalog)}. "
            f"Its fullest device holds: {contents}. "
            "Use more devices, a shorter sequence, a 16-bit mp_policy or fewer pins.",
            least_bytes,
        )
