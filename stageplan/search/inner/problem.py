"""A stage's sharding problem as plain data, and the price that the ILP puts on any answer to it.

That price is linear enough to optimise. What a plan reports is finer (`stageplan.search.outer.estimate`).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stageplan.cost.cost import Cost, total
from stageplan.cost.cost_graph import CostGraph, Option
from stageplan.plan.timeline import exposed_seconds


@dataclass(frozen=True)
class BlockGroup:
    """Equal blocks of a stage, which are sharded alike. What belongs to no block is a part of its own."""

    cost_graph: CostGraph
    choices: Sequence[int]
    """The problem's number for each choice of the menu. Ports that carry the same value share one."""
    count: int = 1
    levels: Sequence[str] = ("none",)
    """The levels of recomputation that are open to each block."""


@dataclass(frozen=True)
class Answer:
    picks: Sequence[int]
    levels: Sequence[Mapping[str, int]] = ()
    """For each part, how many of its blocks take each level."""


@dataclass(frozen=True)
class Problem:
    allowed: Sequence[Sequence[int]]
    """The options open to each choice."""
    groups: Sequence[BlockGroup]
    microbatches: int = 1
    overlap: float = 0.0
    in_flight: float = 1

    def picked(self, group: BlockGroup, answer: Answer) -> list[Option] | None:
        return group.cost_graph.picked([answer.picks[choice] for choice in group.choices])

    def price(self, answer: Answer) -> tuple[float, float] | None:
        """The stage's own seconds in one step, and its bytes. None if a conversion that it needs does not exist."""
        picked = [options for group in self.groups if (options := self.picked(group, answer)) is not None]
        if len(picked) < len(self.groups):
            return None
        each = [total(option.cost for option in options) for options in picked]
        every = total(cost.times(group.count) for cost, group in zip(each, self.groups))
        blocks = [(cost, level, n) for cost, levels in zip(each, answer.levels) for level, n in levels.items() if n]
        busy = every.forward + every.backward + sum(n * cost.recompute_seconds(level) for cost, level, n in blocks)
        seconds = self.microbatches * (busy + exposed_seconds(every.traffic, busy, self.overlap)) + self.once(every)
        memory_bytes = (
            every.resident
            + max(map(zero3_bytes, each))
            + self.in_flight * sum(n * cost.kept_bytes(level) for cost, level, n in blocks)
            + max((cost.saved for cost, level, _ in blocks if level != "none"), default=0)
        )
        return float(seconds), memory_bytes

    @staticmethod
    def once(cost: Cost) -> float:
        return cost.first_gather + cost.early_sums + cost.late_sums + cost.update


def zero3_bytes(cost: Cost) -> float:
    """The running block's weights, the next one's, and its gradients before and after their flat copy."""
    return 3 * cost.zero3_weights + cost.flat_gradients
