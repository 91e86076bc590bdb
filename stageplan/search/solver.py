"""Solves the stages of candidates in a thread pool, each distinct problem once, and prices the whole pipeline."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Literal

from stageplan.cost.collectives import Group
from stageplan.cost.schedule import finish_seconds
from stageplan.plan.plan import Stage
from stageplan.search.candidates import Candidate
from stageplan.search.catalog import Catalog
from stageplan.search.ilp import fastest, smallest
from stageplan.search.problem import Answer, Price, Problem
from stageplan.search.stage import StageProblem

Goal = Literal["fastest", "smallest", "fastest or else smallest"]
# The answer that is free of the memory limit is quick, serves any number of microbatches in flight, and often fits.
_ATTEMPTS = {
    "fastest": ("free", "limited"),
    "smallest": ("smallest",),
    "fastest or else smallest": ("free", "limited", "smallest"),
}


@dataclass(frozen=True)
class SolvedStage:
    problem: StageProblem
    answer: Answer
    price: Price


@dataclass(frozen=True)
class Solved:
    candidate: Candidate
    stages: Sequence[SolvedStage]
    step_seconds: float

    @property
    def peak_memory_bytes(self) -> int:
        return max(stage.price.memory.total for stage in self.stages)

    def plan_stages(self) -> list[Stage]:
        return [stage.problem.stage(at, stage.answer, stage.price) for at, stage in enumerate(self.stages)]


class Solver:
    def __init__(self, catalog: Catalog, pool: Executor) -> None:
        self._catalog, self._pool = catalog, pool
        self._answers: dict[object, Answer | None] = {}

    def solve(
        self, candidates: Sequence[Candidate], goal: Goal, settled: Sequence[Mapping[str, int | None]] = ()
    ) -> list[Solved | None]:
        """None for a candidate that does not fit. `settled` gives each stage's placements, if they are fixed.

        Copies of a tied parameter must be placed alike, so the last stage that holds one goes first and settles it.
        """
        solved: dict[Candidate, dict[int, SolvedStage]] = {candidate: {} for candidate in candidates}
        while ready := list(self._ready(solved, settled)):
            results = self._solve_stages([problem for _, _, problem in ready], goal)
            for (candidate, stage, _), result in zip(ready, results):
                if result is None:
                    solved.pop(candidate, None)
                elif candidate in solved:
                    solved[candidate][stage] = result
        priced = {c: self._price(c, [done[stage] for stage in sorted(done)]) for c, done in solved.items()}
        return [priced.get(candidate) for candidate in candidates]

    def _ready(
        self, solved: Mapping[Candidate, Mapping[int, SolvedStage]], settled: Sequence[Mapping[str, int | None]]
    ) -> Iterator[tuple[Candidate, int, StageProblem]]:
        for candidate, done in solved.items():
            for stage in sorted(set(range(len(candidate.settings))) - done.keys()):
                dims = tuple(settled[stage].items()) if settled else self._tied_dims(candidate, stage, done)
                if dims is not None:
                    yield candidate, stage, StageProblem(self._catalog, candidate.spec(stage, dims))

    def _tied_dims(
        self, candidate: Candidate, stage: int, done: Mapping[int, SolvedStage]
    ) -> tuple[tuple[str, int | None], ...] | None:
        """The placements that later stages impose on this one, or None while one of them is unsolved."""
        blocks, dims = candidate.spec(stage).blocks, []
        for value, users in self._catalog.users.items():
            if users[-1] >= blocks.stop and any(at in blocks for at in users):
                last = done.get(sum(edge <= users[-1] for edge in candidate.edges) - 1)
                if last is None:
                    return None
                name = self._catalog.graph.parameter_names[value]
                dims.append((name, last.problem.placements(last.answer)[name]))
        return tuple(dims)

    def _solve_stages(self, stages: Sequence[StageProblem], goal: Goal) -> list[SolvedStage | None]:
        problems = [stage.problem() for stage in stages]
        keys = [stage.key for stage in stages]
        limit = self._catalog.cluster.usable_memory_bytes
        results: list[SolvedStage | None] = [None] * len(stages)
        for attempt in _ATTEMPTS[goal]:
            in_flight = [None if attempt == "free" else problem.in_flight for problem in problems]
            unsolved = {at: (keys[at], attempt, in_flight[at]) for at, result in enumerate(results) if not result}
            new = {key: problems[at] for at, key in unsolved.items() if key not in self._answers}
            self._answers.update(zip(new, self._pool.map(partial(_attempt, attempt, limit), new.values())))
            for at, key in unsolved.items():
                if (answer := self._answers[key]) and (price := problems[at].price(answer)):
                    fits = attempt == "smallest" or price.memory.total <= limit
                    results[at] = SolvedStage(stages[at], answer, price) if fits else None
        return results

    def _price(self, candidate: Candidate, stages: Sequence[SolvedStage]) -> Solved:
        cluster, prices = self._catalog.cluster, [stage.price for stage in stages]
        devices = cluster.devices // len(stages)
        sends = []
        for at, stage in enumerate(stages):
            nodes = {rank // cluster.devices_per_node for rank in ((at - 1) * devices, (at + 1) * devices - 1)}
            link = Group.of(cluster, 1, 1) if len(nodes) == 1 else Group.of(cluster, 2, cluster.devices_per_node)
            sends.append(link.send_seconds(stage.problem.received_bytes))
        forward, backward = [p.forward_seconds for p in prices], [p.backward_seconds for p in prices]
        finished = finish_seconds(candidate.schedule, candidate.microbatches, forward, backward, sends)
        return Solved(candidate, stages, max(end + price.update_seconds for end, price in zip(finished, prices)))


def _attempt(attempt: str, memory_bytes: int, problem: Problem) -> Answer | None:
    if attempt == "smallest":
        return smallest(problem)
    if attempt == "limited":
        return fastest(problem, memory_bytes)
    parts = [dataclasses.replace(part, recomputed=part.recomputed[:1]) for part in problem.parts]
    return fastest(dataclasses.replace(problem, parts=parts))
