"""Makes a table for the stages' own times and memory, by list scheduling (arXiv 2401.10241, 2405.15362).

It simulates a step. Whenever a submesh is free, it takes the most urgent pass that has its input and has room. The
weights' halves fill the gaps.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from stageplan.plan.stage import StageSeconds
from stageplan.plan.table import Action


class Load(NamedTuple):
    """What one microbatch holds in a stage."""

    kept_bytes: float
    """From its forward to its backward."""
    deferred_bytes: float
    """From then until the weights' half."""


class Pipeline(NamedTuple):
    """The first three have an entry for each stage."""

    seconds: Sequence[StageSeconds]
    loads: Sequence[Load]
    homes: Sequence[int]
    room_bytes: Sequence[float]
    """For each submesh."""
    microbatches: int
    blocking_share: float
    """Of a send's time, which the sender loses."""
    seed: Sequence[Action]
    """An order that is known to work."""


class Policy(NamedTuple):
    fills_short_gaps: bool
    """Whether a weights' half begins even where it will hold up a pass on the busiest submesh."""
    follows_seed: bool = False
    """Then only the weights' halves move."""
    lead: float = 1
    """The microbatches that a stage may have in flight, over those that it would need if none ever waited."""
    patience: float = 1
    """At 0 the oldest microbatch is most urgent. The more, the sooner one that is early on its way goes first."""


def list_schedule(pipeline: Pipeline, policy: Policy) -> tuple[float, list[Action]]:
    """The seconds of a step, and its passes in the order in which they end."""
    return _Simulation(pipeline, policy).run()


class _Simulation:
    """A pass has a *place* on a microbatch's way, which leads through all forwards and then through all backwards."""

    def __init__(self, pipeline: Pipeline, policy: Policy) -> None:
        self._pipeline, self._policy, stages = pipeline, policy, pipeline.seconds
        self._count, submeshes = len(stages), range(len(pipeline.room_bytes))
        self._stages = [*range(self._count), *reversed(range(self._count))]
        self._seconds = [each.forward_seconds for each in stages]
        self._seconds += [max(each.backward_seconds - each.weight_seconds, 0) for each in reversed(stages)]
        cuts = [each.send_seconds for each in stages[1:]]
        self._sends = [*cuts, 0.0, *reversed(cuts), 0.0]
        self._places = [
            [at for at, stage in enumerate(self._stages) if pipeline.homes[stage] == home] for home in submeshes
        ]

        self._chunks = [places[: len(places) // 2] for places in self._places]
        own = [[stages[at] for at in chunks] for chunks in self._chunks]
        busy = [sum(each.forward_seconds + each.backward_seconds for each in chunks) for chunks in own]
        self._clocks = [sum(each.opening_seconds for each in chunks) for chunks in own]
        self._endings = [sum(each.update_seconds - each.opening_seconds for each in chunks) for chunks in own]
        self._ends = [
            sum(parts) for parts in zip(self._clocks, self._endings, (pipeline.microbatches * each for each in busy))
        ]
        """When each submesh would be done, if it never waited again."""
        starts = [0.0, *itertools.accumulate(sum(pair) / max(busy) for pair in zip(self._seconds, self._sends))]
        self._urgency = [policy.patience * start - 1e-9 * at for at, start in enumerate(starts)]
        lives = [starts[-1 - stage] - starts[stage] for stage in range(self._count)]
        self._most_in_flight = [math.ceil(policy.lead * life) for life in lives]
        self._reserved = self._reserves(lives)

        self._turns = [deque[int]() for _ in submeshes]
        for stage, kind, _ in pipeline.seed if policy.follows_seed else ():
            if kind != "W":
                self._turns[pipeline.homes[stage]].append(stage if kind == "F" else 2 * self._count - 1 - stage)
        self._arrivals = [deque[float]() for _ in self._stages]
        self._arrivals[0] += [0.0] * pipeline.microbatches
        self._done, self._links = [0] * len(self._stages), [0.0] * len(self._stages)
        self._deferred, self._free_bytes = [deque[Action]() for _ in submeshes], list(pipeline.room_bytes)
        self._events, self._spans = sorted(zip(self._clocks, submeshes)), list[tuple[float, Action]]()

    def _reserves(self, lives: Sequence[float]) -> list[int]:
        """The microbatches for which a stage's room is kept free of earlier chunks', by how long it holds one.

        It is one at least, so the oldest microbatch can always go on.
        """
        loads, reserved = self._pipeline.loads, [1] * self._count
        for stages, room_bytes in zip(self._chunks, self._pipeline.room_bytes):
            scale = min(room_bytes / (1 + sum(lives[at] * loads[at].kept_bytes for at in stages)), self._policy.lead)
            for stage in stages:
                reserved[stage] = max(int(scale * lives[stage]), 1)
        return reserved

    def _may_begin(self, home: int, stage: int) -> bool:
        """Whether a forward has room, once all that is deferred has run."""
        done, needed_bytes = self._done, 0.0
        if not (in_flight := done[stage] - done[-1 - stage]):
            return True
        for at in self._chunks[home]:
            count = done[at] - done[-1 - at] + (at == stage)
            needed_bytes += self._pipeline.loads[at].kept_bytes * (
                max(count, self._reserved[at]) if at > stage else count
            )
        return in_flight < self._most_in_flight[stage] and needed_bytes <= self._pipeline.room_bytes[home]

    def run(self) -> tuple[float, list[Action]]:
        while self._events:
            now, home = heapq.heappop(self._events)
            if now >= self._clocks[home]:
                self._ends[home] += now - self._clocks[home]
                self._clocks[home] = now
                self._choose(home, now)
        assert min(self._done) == self._pipeline.microbatches, "the oldest microbatch can always go on"
        self._spans.sort(key=lambda span: span[0])
        return max(self._last_ends()), [action for _, action in self._spans]

    def _last_ends(self) -> list[float]:
        ends = {self._pipeline.homes[action[0]]: end for end, action in self._spans}
        return [end + self._endings[home] for home, end in ends.items()]

    def _choose(self, home: int, now: float) -> None:
        best, most_urgent, next_arrival, done = -1, math.inf, math.inf, self._done
        turns = self._turns[home]
        for place in (turns[0],) if turns else self._places[home]:
            if not (arrivals := self._arrivals[place]):
                continue
            if place < self._count and not turns and not self._may_begin(home, place):
                continue
            if arrivals[0] > now:
                next_arrival = min(next_arrival, arrivals[0])
            elif (urgency := done[place] + self._urgency[place]) < most_urgent:
                best, most_urgent = place, urgency
        needed_bytes = self._pipeline.loads[best].kept_bytes if 0 <= best < self._count else 0
        if self._deferred[home] and (
            needed_bytes > self._free_bytes[home] or (best < 0 and self._fills(home, next_arrival - now))
        ):
            self._run_weights_half(home)
        elif best >= 0:
            if turns:
                turns.popleft()
            self._run_pass(home, best)

    def _fills(self, home: int, gap: float) -> bool:
        if self._policy.fills_short_gaps or gap >= self._pipeline.seconds[self._deferred[home][0][0]].weight_seconds:
            return True
        return self._ends[home] + gap > max(self._ends)

    def _run_weights_half(self, home: int) -> None:
        action = self._deferred[home].popleft()
        self._free_bytes[home] += self._pipeline.loads[action[0]].deferred_bytes
        self._clocks[home] += self._pipeline.seconds[action[0]].weight_seconds
        self._spans.append((self._clocks[home], action))
        heapq.heappush(self._events, (self._clocks[home], home))

    def _run_pass(self, home: int, place: int) -> None:
        pipeline, stage, microbatch = self._pipeline, self._stages[place], self._done[place]
        load, end = pipeline.loads[stage], self._clocks[home] + self._seconds[place]
        kind = "F" if place < self._count else "I" if pipeline.seconds[stage].weight_seconds else "B"
        self._arrivals[place].popleft()
        self._done[place] += 1
        self._spans.append((end, (stage, kind, microbatch)))
        self._free_bytes[home] += -load.kept_bytes if kind == "F" else load.kept_bytes
        if kind == "I":
            self._free_bytes[home] -= load.deferred_bytes
            self._deferred[home].append((stage, "W", microbatch))
        if place + 1 < len(self._stages):
            arrival = self._links[place] = max(end, self._links[place]) + self._sends[place]
            self._arrivals[place + 1].append(arrival)
            heapq.heappush(self._events, (arrival, pipeline.homes[self._stages[place + 1]]))
        self._clocks[home] = end + pipeline.blocking_share * self._sends[place]
        heapq.heappush(self._events, (self._clocks[home], home))
