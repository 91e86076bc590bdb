"""A stage's sharding problem as plain data, and the price of any answer to it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stageplan.cost.cost import Cost, total
from stageplan.plan.plan import Memory
from stageplan.search.menu import Menu, Option


@dataclass(frozen=True)
class Part:
    """Equal blocks of a stage, which are sharded alike. What belongs to no block is a part of its own."""

    menu: Menu
    choices: Sequence[int]
    """The problem's number for each choice of the menu. Ports that carry the same value share one."""
    count: int = 1
    recomputed: range = range(1)
    """How many of the blocks may be recomputed."""


@dataclass(frozen=True)
class Answer:
    picks: Sequence[int]
    recomputed: Sequence[int]


@dataclass(frozen=True)
class Price:
    forward_seconds: float
    backward_seconds: float
    update_seconds: float
    memory: Memory


@dataclass(frozen=True)
class Problem:
    allowed: Sequence[Sequence[int]]
    """The options open to each choice."""
    parts: Sequence[Part]
    microbatches: int = 1
    overlap: float = 0.0
    in_flight: int = 1
    receive_buffer_bytes: int = 0

    def picked(self, part: Part, answer: Answer) -> list[Option] | None:
        return part.menu.picked([answer.picks[choice] for choice in part.choices])

    def price(self, answer: Answer) -> Price | None:
        """None if the answer needs a conversion that does not exist."""
        picked = [options for part in self.parts if (options := self.picked(part, answer)) is not None]
        if len(picked) < len(self.parts):
            return None
        each = [total(option.cost for option in options) for options in picked]
        every = total(cost.times(part.count) for cost, part in zip(each, self.parts))
        again = total(cost.times(count) for cost, count in zip(each, answer.recomputed))
        replayed_bytes = max((cost.saved for cost, count in zip(each, answer.recomputed) if count), default=0)
        memory = Memory(
            parameters=math.ceil(every.parameters),
            gradients=math.ceil(every.gradients),
            optimizer=math.ceil(every.optimizer),
            gathered_weights=math.ceil(every.gathered + max(cost.borrowed for cost in each)),
            activations=math.ceil(self.in_flight * (every.saved - again.saved + again.checkpoint) + replayed_bytes),
            receive_buffers=self.receive_buffer_bytes,
            workspace=math.ceil(max((o.workspace_bytes for options in picked for o in options), default=0)),
        )
        exposed = exposed_seconds(every, again.forward, self.overlap)
        # Of ZeRO-3's three collectives, the forward waits for one.
        return Price(
            every.forward + exposed / 3, every.backward + again.forward + exposed * 2 / 3, every.update, memory
        )

    def seconds(self, price: Price) -> float:
        """What the ILP minimises: the stage's own work in one step."""
        return self.microbatches * (price.forward_seconds + price.backward_seconds) + price.update_seconds


def exposed_seconds(cost: Cost, recomputed_seconds: float, overlap: float) -> float:
    """The part of FSDP's traffic that computation does not hide."""
    return max(cost.traffic * (1 - overlap), cost.traffic - cost.forward - cost.backward - recomputed_seconds)
