"""Simulates a pipeline schedule: the order of its work, how long that takes, and what is in flight meanwhile."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from stageplan.plan.schedule import SINGLE, Schedule
from stageplan.torch_internals import schedule_actions

Action = tuple[int, str, int]
"""A stage, a kind and a microbatch. The kinds are F for forward, B for backward, and I and W for its two halves."""


class Span(NamedTuple):
    stage: int
    kind: str
    microbatch: int
    start: float
    end: float


class Timeline:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        counts = (schedule.microbatches, schedule.submeshes, schedule.chunks)
        self.actions: list[list[Action]] = [
            list(_single(schedule, at)) if schedule.name in SINGLE else schedule_actions(schedule.name, *counts, at)
            for at in range(schedule.submeshes)
        ]
        """For each submesh, in order."""

    @cached_property
    def moments(self) -> list[np.ndarray]:
        """For each submesh, a row for each distinct moment at which a backward begins, when memory is fullest.

        A row has three numbers for each chunk: its microbatches in flight, those that await a weights' half, and
        whether it has run a backward before. Last comes the running chunk.
        """
        chunks, found = self.schedule.chunks, []
        for actions in self.actions:
            state, seen = [0] * (3 * chunks), set()
            for stage, kind, _ in actions:
                chunk = stage // self.schedule.submeshes
                if kind == "F":
                    state[chunk] += 1
                elif kind == "W":
                    state[chunks + chunk] -= 1
                else:
                    seen.add((*state, chunk))
                    state[chunk] -= 1
                    state[chunks + chunk] += kind == "I"
                    state[2 * chunks + chunk] = 1
            found.append(np.array(sorted(seen)))
        return found

    @cached_property
    def in_flight(self) -> np.ndarray:
        """For each stage, its microbatches in flight when its submesh has most."""
        schedule, counts = self.schedule, np.zeros(self.schedule.stages)
        for submesh, moments in enumerate(self.moments):
            flying = moments[:, : schedule.chunks]
            counts[list(schedule.stages_of(submesh))] = flying[flying.sum(1).argmax()]
        return counts

    @cached_property
    def has_begun(self) -> np.ndarray:
        """For each stage, whether it has run a backward by the last moment at which it has `in_flight`."""
        schedule, flags = self.schedule, np.zeros(self.schedule.stages)
        for submesh, moments in enumerate(self.moments):
            stages = list(schedule.stages_of(submesh))
            fullest = (moments[:, : schedule.chunks] == self.in_flight[stages]).all(1)
            flags[stages] = moments[fullest, 2 * schedule.chunks : -1].max(0)
        return flags

    def simulate(self, stages: Sequence[Any], overlap: float, spans: list[Span] | None = None) -> float:
        """The seconds of a step. `stages` have the times that a plan's have. Each action is added to `spans`."""
        schedule, count = self.schedule, len(stages)
        homes = [schedule.submesh_of(stage) for stage in range(count)]
        seconds = {
            "F": [stage.forward_seconds for stage in stages],
            "B": [stage.backward_seconds for stage in stages],
            "I": [stage.backward_seconds - stage.weight_seconds for stage in stages],
            "W": [stage.weight_seconds for stage in stages],
        }
        sends = [stage.send_seconds for stage in stages]
        blocking = blocking_share(schedule, overlap)
        clocks, closings = [0.0] * schedule.submeshes, [0.0] * schedule.submeshes
        for home, stage in zip(homes, stages):
            clocks[home] += stage.opening_seconds
            closings[home] += stage.update_seconds - stage.opening_seconds
        pending = [actions[::-1] for actions in self.actions]
        arrivals = {(0, True, microbatch): 0.0 for microbatch in range(schedule.microbatches)}
        awake = {0}
        while awake:
            home = awake.pop()
            actions, clock = pending[home], clocks[home]
            while actions:
                stage, kind, microbatch = actions[-1]
                ready = 0.0 if kind == "W" else arrivals.pop((stage, kind == "F", microbatch), None)
                if ready is None:
                    break
                actions.pop()
                start = max(clock, ready)
                clock = start + seconds[kind][stage]
                if spans is not None:
                    spans.append(Span(stage, kind, microbatch, start, clock))
                receiver = stage + 1 if kind == "F" else stage - 1
                if receiver == count:
                    arrivals[stage, False, microbatch] = clock
                elif receiver >= 0 and kind != "W":
                    send = sends[max(stage, receiver)]
                    arrivals[receiver, kind == "F", microbatch] = clock + send
                    clock += blocking * send
                    awake.add(homes[receiver])
            clocks[home] = clock
        assert not any(pending), "the engine's schedules have no deadlock"
        return max(clock + closing for clock, closing in zip(clocks, closings))


def _single(schedule: Schedule, stage: int) -> Iterator[Action]:
    """The engine runs these two from a loop, not from a table."""
    count = schedule.microbatches
    ahead = count if schedule.name == "gpipe" else min(schedule.stages - stage, count)
    yield from ((stage, "F", microbatch) for microbatch in range(ahead))
    for microbatch in range(count):
        yield stage, "B", microbatch
        if microbatch + ahead < count:
            yield stage, "F", microbatch + ahead


def blocking_share(schedule: Schedule, overlap: float) -> float:
    """Of a send's time. 1F1B waits for each send together with the next receive, and the others leave it running."""
    return 1.0 if schedule.name == "1f1b" else 1 - overlap


def exposed_seconds(traffic: Any, busy: Any, overlap: float) -> Any:
    """The part of some traffic that the computation beside it does not hide."""
    return np.maximum(traffic * (1 - overlap), traffic - busy)
