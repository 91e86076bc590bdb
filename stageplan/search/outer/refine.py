"""Solves a candidate's stages for themselves, and keeps each answer that beats the draft."""

import dataclasses
from concurrent.futures import Executor

from stageplan.search.context import Catalog
from stageplan.search.inner.drafts import Draft
from stageplan.search.inner.ilp import fastest
from stageplan.search.inner.problem import Problem
from stageplan.search.outer.estimate import Priced, PricedStage, Pricing

_MOST_LIMITED_PROBLEMS = 2  # each takes ten times as long as one without a limit
_WORTH_A_LIMIT = 1.005


class Polisher:
    def __init__(self, catalog: Catalog, pricing: Pricing, pool: Executor) -> None:
        self._catalog, self._pricing, self._pool = catalog, pricing, pool

    def polish(self, priced: Priced) -> Priced:
        """First with memory to spare, which is quick and often fits. Then, for the slowest stages, under the limit."""
        candidate = priced.candidate
        keys = [self._pricing.key(candidate.spec(stage)) for stage in range(len(priced.stages))]
        by_time = sorted(range(len(keys)), key=lambda stage: -sum(priced.stages[stage].time))
        examples = {keys[at]: at for at in reversed(by_time) if candidate.setting_of(at).tp > 1}
        stages = sorted(examples.values(), key=by_time.index)

        problems = [self._problem(priced, stage, with_recomputation=False) for stage in stages]
        free = list(self._pool.map(fastest, problems))
        answers = {keys[at]: self._pricing.problem(candidate.spec(at)).picks(a) for at, a in zip(stages, free) if a}
        priced = self._with(priced, [Draft(answers[key]) if key in answers else None for key in keys])

        limited: list[tuple[int, Problem, float]] = []
        for stage, problem, answer in zip(stages, problems, free):
            best = answer and problem.price(answer)
            full = self._problem(priced, stage, with_recomputation=True)
            seconds, memory_bytes = self._as_the_ilp_sees(priced, stage, full)
            spare_bytes = self._catalog.cluster.usable_memory_bytes - priced.stages[stage].memory.total
            may_gain = spare_bytes < 0 or (best and seconds > best[0] * _WORTH_A_LIMIT)
            if may_gain and len(limited) < _MOST_LIMITED_PROBLEMS:
                limited.append((stage, full, memory_bytes + spare_bytes / candidate.schedule.chunks))
        found = self._pool.map(lambda item: fastest(*item[1:]), limited)
        answers = {
            keys[at]: self._pricing.problem(candidate.spec(at)).picks(a) for (at, *_), a in zip(limited, found) if a
        }
        return self._with(priced, [Draft(answers[key]) if key in answers else None for key in keys])

    def _problem(self, priced: Priced, stage: int, with_recomputation: bool) -> Problem:
        schedule, own = priced.candidate.schedule, self._pricing.problem(priced.candidate.spec(stage))
        parts = own.problem.parts
        return dataclasses.replace(
            own.problem,
            allowed=own.allowed_with_ties_as_in(own.answer(priced.stages[stage].draft.picks)),
            parts=parts if with_recomputation else [dataclasses.replace(p, levels=p.levels[:1]) for p in parts],
            microbatches=schedule.microbatches,
            in_flight=max(float(self._catalog.timetable(schedule).in_flight[stage]), 1),
        )

    def _as_the_ilp_sees(self, priced: Priced, stage: int, problem: Problem) -> tuple[float, float]:
        own, chosen = self._pricing.problem(priced.candidate.spec(stage)), priced.stages[stage]
        price = problem.price(own.answer(chosen.draft.picks, chosen.levels))
        assert price
        return price

    def _with(self, priced: Priced, offers: list[Draft | None]) -> Priced:
        """Takes each offer that brings its submesh nearer to fitting, or else makes it faster, if the whole gains."""
        schedule, limit = priced.candidate.schedule, self._catalog.cluster.usable_memory_bytes
        stages = dict(enumerate(priced.stages))

        def rank(own: list[PricedStage]) -> tuple[float, float]:
            return max(own[0].memory.total, limit), sum(sum(stage.time) for stage in own)

        for number, offer in enumerate(offers):
            submesh = schedule.submesh_of(number)
            numbers = schedule.stages_of(submesh)
            drafts = [offer if offer and at == number else stages[at].draft for at in numbers]
            new = offer and self._pricing.submesh(priced.candidate, submesh, drafts)
            if new and rank(new) < rank([stages[at] for at in numbers]):
                stages.update(zip(numbers, new))
        better = self._pricing.price(priced.candidate, [stage.draft for stage in stages.values()])
        return min(better or priced, priced, key=lambda each: (max(each.peak_memory_bytes, limit), each.step_seconds))
