"""A stage's sharding problem as plain data, and the objective that the ILP gives any answer to it.

That objective is linear enough to optimise. What a plan reports is finer (`stageplan.search.outer.estimate`).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from stageplan.cost.cost import Amount, Cost, total
from stageplan.cost.cost_graph import CostGraph, Option
from stageplan.plan.timeline import exposed_seconds


@dataclass(frozen=True)
class Answer:
    picks: Sequence[int]
    levels: Sequence[Mapping[str, int]] = ()
    """For each group, how many of its blocks take each level of recomputation."""


@dataclass(frozen=True)
class BlockGroup:
    """Equal blocks of a stage, which are sharded alike. What belongs to no block is a group of its own."""

    cost_graph: CostGraph
    choices: Sequence[int]
    """The problem's number for each choice of the cost graph. Ports that carry the same value share one."""
    count: int = 1
    levels: Sequence[str] = ("none",)
    """The levels of recomputation that are open to each block."""

    def picks(self, answer: Answer) -> tuple[int, ...]:
        return tuple(answer.picks[choice] for choice in self.choices)

    @cached_property
    def _host_weight(self) -> float:
        least = self.cost_graph.least
        return min((least.host_forward + least.host_backward) / (least.forward + least.backward or 1), 1)

    def host_seconds(self, cost: Cost) -> Amount:
        """What the host's time adds, along a tangent to `Cost.with_host`."""
        return self._host_weight * (cost.host_forward + cost.host_backward)


class Score(NamedTuple):
    seconds: float
    """The stage's own, in one step."""
    memory_bytes: float


@dataclass(frozen=True)
class Problem:
    allowed: Sequence[Sequence[int]]
    """The options open to each choice."""
    groups: Sequence[BlockGroup]
    microbatches: int = 1
    overlap: float = 0.0
    in_flight: float = 1

    @property
    def least(self) -> Cost:
        """A lower bound in each term."""
        return total(group.cost_graph.least * group.count for group in self.groups)

    def picked(self, answer: Answer) -> list[list[Option]] | None:
        """For each group, what one of its blocks pays for. None if that needs a conversion that does not exist."""
        picked = [group.cost_graph.picked(group.picks(answer)) for group in self.groups]
        return None if None in picked else [options for options in picked if options is not None]

    def allows(self, answer: Answer) -> bool:
        is_open = all(pick in options for pick, options in zip(answer.picks, self.allowed))
        return is_open and self.picked(answer) is not None

    def score(self, answer: Answer) -> Score | None:
        if (picked := self.picked(answer)) is None:
            return None
        each = [total(option.cost for option in options) for options in picked]
        every = total(cost * group.count for cost, group in zip(each, self.groups))
        blocks = [(cost, level, n) for cost, levels in zip(each, answer.levels) for level, n in levels.items() if n]
        busy = sum(n * cost.microbatch_seconds(level) for cost, level, n in blocks)
        busy += sum(group.count * group.host_seconds(cost) for cost, group in zip(each, self.groups))
        each_microbatch = busy + exposed_seconds(every.traffic, busy, self.overlap)
        memory_bytes = (
            every.resident
            + max(cost.fsdp_bytes for cost in each)
            + max(option.working_bytes for options in picked for option in options)
            + self.in_flight * sum(n * cost.kept_bytes(level) for cost, level, n in blocks)
            + max((cost.saved for cost, level, _ in blocks if level != "none"), default=0)
        )
        return Score(float(self.microbatches * each_microbatch + every.once_a_step_seconds), memory_bytes)
