"""Solves a candidate's stages for themselves, and keeps each answer that beats the draft."""

import dataclasses
from concurrent.futures import Executor

from stageplan.search.context import SearchContext
from stageplan.search.inner.drafts import Draft
from stageplan.search.inner.ilp import fastest
from stageplan.search.inner.problem import Problem
from stageplan.search.outer.estimate import Estimate, Estimator, StageEstimate

_MOST_LIMITED_PROBLEMS = 2  # each takes ten times as long as one without a limit
_WORTH_A_LIMIT = 1.005


class Refiner:
    def __init__(self, context: SearchContext, estimator: Estimator, pool: Executor) -> None:
        self._context, self._estimator, self._pool = context, estimator, pool

    def refine(self, estimate: Estimate) -> Estimate:
        """First with memory to spare, which is quick and often fits. Then, for the slowest stages, under the limit."""
        candidate = estimate.candidate
        keys = [self._estimator.key(candidate.spec(stage)) for stage in range(len(estimate.stages))]
        by_time = sorted(range(len(keys)), key=lambda stage: -sum(estimate.stages[stage].time))
        examples = {keys[at]: at for at in reversed(by_time) if candidate.config_of(at).tp > 1}
        stages = sorted(examples.values(), key=by_time.index)

        problems = [self._problem(estimate, stage, with_recomputation=False) for stage in stages]
        free = list(self._pool.map(fastest, problems))
        answers = {keys[at]: self._estimator.problem(candidate.spec(at)).picks(a) for at, a in zip(stages, free) if a}
        estimate = self._with(estimate, [Draft(answers[key]) if key in answers else None for key in keys])

        limited: list[tuple[int, Problem, float]] = []
        for stage, problem, answer in zip(stages, problems, free):
            best = answer and problem.price(answer)
            full = self._problem(estimate, stage, with_recomputation=True)
            seconds, memory_bytes = self._as_the_ilp_sees(estimate, stage, full)
            spare_bytes = self._context.cluster.usable_memory_bytes - estimate.stages[stage].memory.total
            may_gain = spare_bytes < 0 or (best and seconds > best[0] * _WORTH_A_LIMIT)
            if may_gain and len(limited) < _MOST_LIMITED_PROBLEMS:
                limited.append((stage, full, memory_bytes + spare_bytes / candidate.schedule.chunks))
        found = self._pool.map(lambda item: fastest(*item[1:]), limited)
        answers = {
            keys[at]: self._estimator.problem(candidate.spec(at)).picks(a) for (at, *_), a in zip(limited, found) if a
        }
        return self._with(estimate, [Draft(answers[key]) if key in answers else None for key in keys])

    def _problem(self, estimate: Estimate, stage: int, with_recomputation: bool) -> Problem:
        schedule, own = estimate.candidate.schedule, self._estimator.problem(estimate.candidate.spec(stage))
        groups = own.problem.groups
        return dataclasses.replace(
            own.problem,
            allowed=own.allowed_with_ties_as_in(own.answer(estimate.stages[stage].draft.picks)),
            groups=groups if with_recomputation else [dataclasses.replace(p, levels=p.levels[:1]) for p in groups],
            microbatches=schedule.microbatches,
            in_flight=max(float(self._context.timeline(schedule).in_flight[stage]), 1),
        )

    def _as_the_ilp_sees(self, estimate: Estimate, stage: int, problem: Problem) -> tuple[float, float]:
        own, chosen = self._estimator.problem(estimate.candidate.spec(stage)), estimate.stages[stage]
        price = problem.price(own.answer(chosen.draft.picks, chosen.levels))
        assert price
        return price

    def _with(self, estimate: Estimate, offers: list[Draft | None]) -> Estimate:
        """Takes each offer that brings its submesh nearer to fitting, or else makes it faster, if the whole gains."""
        schedule, limit = estimate.candidate.schedule, self._context.cluster.usable_memory_bytes
        stages = dict(enumerate(estimate.stages))

        def rank(own: list[StageEstimate]) -> tuple[float, float]:
            return max(own[0].memory.total, limit), sum(sum(stage.time) for stage in own)

        for number, offer in enumerate(offers):
            submesh = schedule.submesh_of(number)
            numbers = schedule.stages_of(submesh)
            drafts = [offer if offer and at == number else stages[at].draft for at in numbers]
            new = offer and self._estimator.submesh(estimate.candidate, submesh, drafts)
            if new and rank(new) < rank([stages[at] for at in numbers]):
                stages.update(zip(numbers, new))
        better = self._estimator.price(estimate.candidate, [stage.draft for stage in stages.values()])
        return min(
            better or estimate, estimate, key=lambda each: (max(each.peak_memory_bytes, limit), each.step_seconds)
        )
