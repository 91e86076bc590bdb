"""Simulates a pipeline schedule: the order of its work, how long that takes, and what is in flight meanwhile."""

import functools
import itertools
import operator
from collections import deque
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from stageplan.plan.named_orders import fewest_alike, passes_of
from stageplan.plan.schedule import Schedule
from stageplan.plan.stage import StageSeconds
from stageplan.plan.table import Action, most_buffers


class Span(NamedTuple):
    stage: int
    kind: str
    microbatch: int
    start: float
    end: float


class Moments:
    """The distinct moments at which a submesh begins a backward, which is when its memory is fullest."""

    def __init__(self, states: Sequence[Sequence[int]]) -> None:
        table = np.array(states)
        in_flight, deferred, has_begun = np.hsplit(table[:, :-1], 3)
        self.in_flight, self.deferred = in_flight, deferred
        """(moment, chunk): the microbatches that await their backward, and those that await its weights' half."""
        self.has_begun = has_begun.astype(bool)
        """(moment, chunk): whether it has run a backward before."""
        self.running = table[:, -1]
        """For each moment, the chunk whose backward begins."""
        self.is_first = ~self.has_begun[np.arange(len(table)), self.running]
        self.most_in_flight = in_flight[in_flight.sum(1).argmax()]
        """For each chunk, its microbatches in flight when the submesh has most."""


class Timeline:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.homes = [schedule.submesh_of(stage) for stage in range(schedule.stages)]

    @cached_property
    def actions(self) -> list[list[Action]]:
        """For each submesh, in order."""
        if not (table := self.schedule.table):
            return [passes_of(self.schedule, submesh) for submesh in range(self.schedule.submeshes)]
        actions: list[list[Action]] = [[] for _ in range(self.schedule.submeshes)]
        for action in table.order:
            actions[self.homes[action[0]]].append(action)
        return actions

    @cached_property
    def order(self) -> list[Action]:
        """Of all passes. Without a table, it is that in which they would end if all stages were alike."""
        if self.schedule.table:
            return self.schedule.table.order
        spans: list[tuple[int, str, int, float, float]] = []
        alike = StageSeconds(forward_seconds=1, backward_seconds=2, weight_seconds=1, update_seconds=0)
        self.simulate([alike] * self.schedule.stages, 1, spans)
        return [span[:3] for span in sorted(spans, key=operator.itemgetter(4))]

    @cached_property
    def _shortened(self) -> "Timeline":
        """It has the same moments, and is quicker to go through."""
        schedule = fewest_alike(self.schedule)
        return self if schedule == self.schedule else Timeline(schedule)

    @cached_property
    def buffers(self) -> np.ndarray:
        """(stage, 2), as from `most_buffers`."""
        return np.array(most_buffers(self.order, self.schedule.stages)).T

    @cached_property
    def moments(self) -> list[Moments]:
        """For each submesh. Equal ones are the same object."""
        once = functools.cache(Moments)
        return [once(self._states(actions)) for actions in self._shortened.actions]

    def _states(self, actions: Sequence[Action]) -> tuple[tuple[int, ...], ...]:
        in_flight, deferred, has_begun = ([0] * self.schedule.chunks for _ in range(3))
        states = set()
        for stage, kind, _ in actions:
            chunk = stage // self.schedule.submeshes
            if kind == "F":
                in_flight[chunk] += 1
            elif kind == "W":
                deferred[chunk] -= 1
            else:
                states.add((*in_flight, *deferred, *has_begun, chunk))
                in_flight[chunk] -= 1
                has_begun[chunk] = 1
                if kind == "I":
                    deferred[chunk] += 1
        return tuple(sorted(states))

    @cached_property
    def in_flight(self) -> np.ndarray:
        """(submesh, chunk): its microbatches in flight when the submesh has most."""
        return np.array([moments.most_in_flight for moments in self.moments], float)

    @cached_property
    def has_begun(self) -> np.ndarray:
        """(submesh, chunk): whether it has run a backward by the last moment at which it has `in_flight`."""
        return np.array([m.has_begun[(m.in_flight == m.most_in_flight).all(1)].any(0) for m in self.moments])

    def spans(self, stages: Sequence[StageSeconds], overlap: float) -> list[Span]:
        spans: list[Any] = []
        self.simulate(stages, overlap, spans)
        return list(itertools.starmap(Span, spans))

    def simulate(self, stages: Sequence[StageSeconds], overlap: float, spans: list[Any] | None = None) -> float:
        """The seconds of a step. The fields of each action's `Span` are added to `spans`."""
        schedule, count, homes = self.schedule, len(stages), self.homes
        blocking = blocking_share(schedule, overlap)
        # A microbatch's way leads through all forwards and then all backwards. These go by the place on it.
        inputs = [deque[float]() for _ in range(2 * count + 1)]  # when they arrive
        inputs[0] += [0.0] * schedule.microbatches
        cuts = [stage.send_seconds for stage in stages[1:]]
        sends, links = [*cuts, 0.0, *cuts[::-1], 0.0], [0.0] * (2 * count)  # and when each link is free again
        receivers = [*homes[1:], *homes[::-1], 0]
        clocks, endings = [0.0] * schedule.submeshes, [0.0] * schedule.submeshes
        for home, times in zip(homes, stages):
            clocks[home] += times.opening_seconds
            endings[home] += times.update_seconds - times.opening_seconds
        seconds = {
            "F": [stage.forward_seconds for stage in stages],
            "B": [stage.backward_seconds for stage in stages],
            "I": [stage.backward_seconds - stage.weight_seconds for stage in stages],
            "W": [stage.weight_seconds for stage in stages],
        }
        pending, awake, last = [actions[::-1] for actions in self.actions], {0}, 2 * count - 1
        while awake:  # the submeshes that may be able to go on
            home = awake.pop()
            actions, clock = pending[home], clocks[home]
            while actions:
                stage, kind, microbatch = actions[-1]
                place, start = stage if kind == "F" else last - stage, clock
                if kind != "W":
                    if not inputs[place]:
                        break
                    if (ready := inputs[place].popleft()) > clock:
                        start = ready
                actions.pop()
                clock = start + seconds[kind][stage]
                if spans is not None:
                    spans.append((stage, kind, microbatch, start, clock))
                if kind != "W":
                    links[place] = (clock if clock > links[place] else links[place]) + sends[place]
                    inputs[place + 1].append(links[place])
                    clock += blocking * sends[place]
                    awake.add(receivers[place])
            clocks[home] = clock
        assert not any(pending), "no schedule has a deadlock"
        return max(clock + ending for clock, ending in zip(clocks, endings))


def blocking_share(schedule: Schedule, overlap: float) -> float:
    """Of a send's time. 1F1B waits for each send together with the next receive, and the others leave it running."""
    return 1.0 if schedule.name == "1f1b" else 1 - overlap


def exposed_seconds(traffic: Any, busy: Any, overlap: float) -> Any:
    """The part of some traffic that the computation beside it does not hide. Each slows the other while both run."""
    return np.maximum(traffic * (1 - overlap), traffic - busy * overlap)


def exposed_beyond(unhidden: Any, traffic: Any, busy: Any, overlap: float) -> Any:
    """The same, where a part of the traffic has no computation beside it."""
    return unhidden + exposed_seconds(traffic - unhidden, busy, overlap)
