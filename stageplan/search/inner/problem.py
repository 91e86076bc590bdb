"""A stage's sharding problem as plain data, and the price that the ILP puts on any answer to it.

That price is linear enough to optimise. What a plan reports is finer (`stageplan.search.outer.estimate`).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stageplan.cost.cost import Cost, total
from stageplan.cost.cost_graph import Menu, Option
from stageplan.plan.timeline import exposed_seconds


@dataclass(frozen=True)
class Part:
    """Equal blocks of a stage, which are sharded alike. What belongs to no block is a part of its own."""

    menu: Menu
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
    parts: Sequence[Part]
    microbatches: int = 1
    overlap: float = 0.0
    in_flight: float = 1

    def picked(self, part: Part, answer: Answer) -> list[Option] | None:
        return part.menu.picked([answer.picks[choice] for choice in part.choices])

    def price(self, answer: Answer) -> tuple[float, float] | None:
        """The stage's own seconds in one step, and its bytes. None if a conversion that it needs does not exist."""
        picked = [options for part in self.parts if (options := self.picked(part, answer)) is not None]
        if len(picked) < len(self.parts):
            return None
        each = [total(option.cost for option in options) for options in picked]
        every = total(cost.times(part.count) for cost, part in zip(each, self.parts))
        blocks = [(cost, level, n) for cost, levels in zip(each, answer.levels) for level, n in levels.items() if n]
        busy = every.forward + every.backward + sum(n * cost.replay_seconds(level) for cost, level, n in blocks)
        seconds = self.microbatches * (busy + exposed_seconds(every.traffic, busy, self.overlap)) + self.once(every)
        memory_bytes = (
            every.resident
            + max(map(borrowed_bytes, each))
            + self.in_flight * sum(n * cost.kept_bytes(level) for cost, level, n in blocks)
            + max((cost.saved for cost, level, _ in blocks if level != "none"), default=0)
        )
        return float(seconds), memory_bytes

    @staticmethod
    def once(cost: Cost) -> float:
        return cost.opening + cost.closing + cost.sums + cost.update


def borrowed_bytes(cost: Cost) -> float:
    """The running block's weights, the next one's, and its gradients before and after their flat copy."""
    return 3 * cost.borrowed + cost.flat
