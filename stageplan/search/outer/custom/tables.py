"""Makes a custom schedule from an estimate under a named one, its *seed*. It is never slower than that.

It climbs from the seed's own table: it tries each policy of the list scheduling, and then other cuts.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from stageplan.plan.schedule import CUSTOM
from stageplan.plan.table import Action, Table
from stageplan.plan.timeline import blocking_share
from stageplan.search.outer.best_first import ROUNDING, BestFirst
from stageplan.search.outer.candidates import Boundaries
from stageplan.search.outer.custom.list_scheduling import Pipeline, Policy, list_schedule
from stageplan.search.outer.estimate import Estimate

_POLICIES = [
    Policy(False, lead=3, patience=3),
    *(Policy(fills, follows_seed=True) for fills in (True, False)),
    *(Policy(fills, False, lead, patience) for patience in (3, 2, 5, 1) for lead in (3, 2) for fills in (False, True)),
]
"""Those that are most often the best come first."""
_POLICIES_FOR_A_CUT = 3


class TableSearch:
    """Each of its methods simulates about `most_passes`."""

    def __init__(self, outer: BestFirst, seed: Estimate) -> None:
        self.outer, self._estimator, self._context, self._seed = outer, outer.estimator, outer.context, seed
        order = self._context.request.timeline(seed.candidate.schedule).order
        self.best = self._estimate(seed.candidate.boundaries, self._table(order)) or seed
        halves = [(stage, half, number) for stage, kind, number in order for half in kind.replace("B", "IW")]
        self._splitting = self._table(halves)
        """Under this table, an estimate tells what each stage could defer."""
        self._policies, self._tried, self._passes_left = [*dict.fromkeys(_POLICIES)], {seed.candidate.boundaries}, 0

    def try_policies(self, most_passes: int) -> None:
        self._passes_left = most_passes
        self._try(self.best.candidate.boundaries, self._policies)

    def try_cuts(self, most_passes: int) -> None:
        self._passes_left = most_passes
        while self._may_go_on:
            ways = self.outer.cuts.handovers(self.best.candidate, self.best.step_seconds)
            if not any(self._try(way, self._policies[:_POLICIES_FOR_A_CUT]) for way in ways if way not in self._tried):
                return
            self._try(self.best.candidate.boundaries, self._policies)

    @property
    def _may_go_on(self) -> bool:
        return self._passes_left > 0 and not self.outer.is_out_of_time()

    def _try(self, boundaries: Boundaries, policies: Sequence[Policy]) -> bool:
        """Whether the best has improved. The policy that made it is tried first from then on."""
        before, rank = self.best, self._estimator.rank
        self._tried.add(boundaries)
        for policy, pipeline in itertools.product(policies, self._pipelines(boundaries) if self._may_go_on else ()):
            if not self._may_go_on:
                break
            seconds, order = list_schedule(pipeline, policy)
            self._passes_left -= len(order)
            if (self._context.cluster.usable_memory_bytes, seconds * ROUNDING) < rank(self.best):
                found = self._estimate(boundaries, self._table(order))
                if found and rank(found) < rank(self.best):
                    self.best, self._policies = found, [*dict.fromkeys([policy, *self._policies])]
        return self.best is not before

    def _pipelines(self, boundaries: Boundaries) -> list[Pipeline]:
        """With the recomputation that the seed's table would need, and with none."""
        bases = [self._estimate(boundaries, self._splitting)]
        if bases[0] and any(stage.time.recomputation for stage in bases[0].stages):
            bases.append(self._estimate(boundaries, self._splitting, fits=False))
        return list(map(self._pipeline, filter(None, bases)))

    def _table(self, order: Sequence[Action]) -> Table:
        return Table.of(order, self._seed.candidate.schedule.is_v_shaped)

    def _estimate(self, boundaries: Boundaries, table: Table, fits: bool = True) -> Estimate | None:
        candidate = self._seed.candidate.under(replace(self._seed.candidate.schedule, name=CUSTOM, table=table))
        drafts = [stage.draft for stage in self._seed.stages] if boundaries == candidate.boundaries else ()
        return self._estimator.estimate(candidate.cut_at(boundaries), drafts, fits)

    def _pipeline(self, base: Estimate) -> Pipeline:
        schedule = base.candidate.schedule
        return Pipeline(
            [stage.seconds for stage in base.stages],
            [stage.load for stage in base.stages],
            self._context.request.timeline(schedule).homes,
            [stage.room_bytes for stage in base.stages[: schedule.submeshes]],
            schedule.microbatches,
            blocking_share(schedule, self._context.cluster.device.overlap),
            self._splitting.order,
        )
