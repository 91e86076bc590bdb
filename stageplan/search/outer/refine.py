"""Solves the winner's stages for themselves, and keeps each answer that beats the draft."""

import dataclasses
from collections.abc import Mapping
from concurrent.futures import Executor

from stageplan.search.inner.drafts import Draft
from stageplan.search.inner.ilp import fastest
from stageplan.search.inner.problem import Answer, Problem
from stageplan.search.outer.communicators import tensor_limit_bytes
from stageplan.search.outer.estimate import Estimate, Estimator, StageEstimate

_MOST_LIMITED_PROBLEMS = 2  # each takes ten times as long as one without a limit
_WORTH_A_LIMIT = 1.005  # so a stage that fits gets one only if it is this much slower than with memory to spare


class Refiner:
    def __init__(self, estimator: Estimator, pool: Executor) -> None:
        self._context, self._estimator, self._pool = estimator.context, estimator, pool

    def refine(self, estimate: Estimate) -> Estimate:
        """First with memory to spare, which is quick and often fits. Then, for the slowest stages, under the limit."""
        stages = self._distinct_stages(estimate)
        problems = [self._problem(estimate, stage, with_recomputation=False) for stage in stages]
        free = list(self._pool.map(fastest, problems))
        estimate = self._with_answers(estimate, dict(zip(stages, free)))

        limited: dict[int, tuple[Problem, float]] = {}
        for stage, problem, answer in zip(stages, problems, free):
            full = self._problem(estimate, stage, with_recomputation=True)
            own, stated = estimate.stages[stage], self._estimator.problem(estimate.candidate.spec(stage))
            now = full.score(stated.answer(own.draft.picks, own.levels))  # as the ILP sees it
            best = problem.score(answer) if answer else None
            assert now
            spare_bytes = tensor_limit_bytes(self._context.cluster, own.nccl_bytes) - own.memory.total
            may_gain = spare_bytes < 0 or (best and now.seconds > best.seconds * _WORTH_A_LIMIT)
            if may_gain and len(limited) < _MOST_LIMITED_PROBLEMS:
                limited[stage] = full, now.memory_bytes + spare_bytes / estimate.candidate.schedule.chunks
        answers = self._pool.map(lambda arguments: fastest(*arguments), limited.values())
        return self._with_answers(estimate, dict(zip(limited, answers)))

    def _key(self, estimate: Estimate, stage: int) -> object:
        return self._estimator.key(estimate.candidate.spec(stage))

    def _distinct_stages(self, estimate: Estimate) -> list[int]:
        """Of those that have any choice, one for each problem, the slowest first."""
        distinct: dict[object, int] = {}
        for stage in sorted(range(len(estimate.stages)), key=lambda at: -estimate.stages[at].time.total):
            if any(len(each) > 1 for each in self._estimator.problem(estimate.candidate.spec(stage)).problem.allowed):
                distinct.setdefault(self._key(estimate, stage), stage)
        return list(distinct.values())

    def _problem(self, estimate: Estimate, stage: int, with_recomputation: bool) -> Problem:
        schedule, own = estimate.candidate.schedule, self._estimator.problem(estimate.candidate.spec(stage))
        groups, timeline = own.problem.groups, self._context.request.timeline(schedule)
        return dataclasses.replace(
            own.problem,
            allowed=own.allowed_with_ties_as_in(own.answer(estimate.stages[stage].draft.picks)),
            groups=groups if with_recomputation else [dataclasses.replace(g, levels=g.levels[:1]) for g in groups],
            microbatches=schedule.microbatches,
            in_flight=max(float(timeline.in_flight[schedule.submesh_of(stage), stage // schedule.submeshes]), 1),
        )

    def _with_answers(self, estimate: Estimate, answers: Mapping[int, Answer | None]) -> Estimate:
        """Takes each answer that brings its submesh nearer to fitting, or else makes it faster, if the whole gains."""
        candidate, schedule, estimator = estimate.candidate, estimate.candidate.schedule, self._estimator
        offers = {
            self._key(estimate, stage): Draft(estimator.problem(candidate.spec(stage)).picks(answer))
            for stage, answer in answers.items()
            if answer
        }

        def rank(own: list[StageEstimate]) -> tuple[float, float]:
            seconds = sum(stage.time.total for stage in own)
            return max(own[0].needed_bytes, self._context.cluster.usable_memory_bytes), seconds

        stages = dict(enumerate(estimate.stages))
        for number in range(schedule.stages):
            if offer := offers.get(self._key(estimate, number)):
                submesh = schedule.submesh_of(number)
                numbers = schedule.stages_of(submesh)
                drafts = [offer if at == number else stages[at].draft for at in numbers]
                new = estimator.submesh(candidate, submesh, drafts)
                if new and rank(new) < rank([stages[at] for at in numbers]):
                    stages.update(zip(numbers, new))
        better = estimator.estimate(candidate, [stage.draft for stage in stages.values()])
        return min(better or estimate, estimate, key=estimator.rank)
