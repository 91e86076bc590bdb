"""A block's menu: the choices that sharding it involves, and the price of every option.

A *choice* is the strategy of one operator, or the type of one *port*: a value that enters or leaves the block.
Choices are numbered inputs first, then outputs, then operators.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stageplan.cost.cost import Cost, least, total
from stageplan.sharding.types import ShardType, split_dim

Issued = tuple[str, str, int]
"""A collective's phase, its kind and the bytes of its whole tensor."""


class Option(NamedTuple):
    name: str
    cost: Cost = Cost()
    workspace_bytes: float = 0
    """What the operator needs only while it runs, besides its inputs and outputs."""
    collectives: tuple[Issued, ...] = ()
    weight_gradient_bytes: float = 0


class End(NamedTuple):
    """Where a value is made or used: the type that it has there, under each option of a choice."""

    choice: int
    types: tuple[ShardType, ...]


@dataclass
class Link:
    """A value's way to its users. A conversion is paid once, however many of them share it."""

    source: End
    targets: list[End] = field(default_factory=list)
    conversions: Mapping[tuple[ShardType, ShardType], Option] = field(default_factory=dict)
    """A pair of types that is missing here is not allowed."""
    live_bytes: Mapping[ShardType, float] = field(default_factory=dict)
    """What the value or its gradient takes in each type, from where it is made to its last use."""

    def pairs(self) -> set[tuple[ShardType, ShardType]]:
        return {(made, used) for made in self.source.types for target in self.targets for used in target.types}


@dataclass
class Keep:
    """Memory that backward needs. It is held once whole if any user saves it whole, and once split likewise."""

    whole_bytes: float
    split_bytes: float = 0
    savers: list[End] = field(default_factory=list)


@dataclass
class Menu:
    choices: list[list[Option]]
    links: list[Link]
    keeps: list[Keep]
    inputs: int = 0
    outputs: int = 0

    def picked(self, picks: Sequence[int]) -> list[Option] | None:
        """The options and the conversions that follow from one pick per choice, or None if they do not fit together."""
        options = [choice[pick] for choice, pick in zip(self.choices, picks)]
        for link in self.links:
            made = link.source.types[picks[link.source.choice]]
            for used in dict.fromkeys(target.types[picks[target.choice]] for target in link.targets):
                if (made, used) not in link.conversions:
                    return None
                options.append(link.conversions[made, used])
        for keep in self.keeps:
            for is_split in {split_dim(end.types[picks[end.choice]]) is not None for end in keep.savers}:
                options.append(Option("kept", Cost(saved=keep.split_bytes if is_split else keep.whole_bytes)))
        return options

    def peak_bytes(self, picks: Sequence[int], keeps_gradients: bool) -> tuple[float, float]:
        """The most that one microbatch needs in this block, and the weights' gradients that are left at its end.

        At each operator that is what has been saved so far, the values or gradients in use, and its own needs. With
        `keeps_gradients`, those of the weights stay until the block's backward ends; else each is added up at once.
        """
        first, count = self.inputs + self.outputs, len(self.choices)
        options = [choice[pick] for choice, pick in zip(self.choices, picks)]

        def place(end: End) -> int:
            return first if end.choice < self.inputs else count - 1 if end.choice < first else end.choice

        def type_at(end: End) -> ShardType:
            return end.types[picks[end.choice]]

        changes = np.array([option.cost.saved for option in options] + [0.0])
        needs = np.array([option.workspace_bytes for option in options], float)
        for keep in self.keeps:
            for is_split, size in ((False, keep.whole_bytes), (True, keep.split_bytes)):
                savers = [place(end) for end in keep.savers if (split_dim(type_at(end)) is not None) == is_split]
                changes[min(savers, default=count)] += size
        for link in self.links:
            made = type_at(link.source)
            for used in {made, *map(type_at, link.targets)}:
                users = [place(end) for end in link.targets if used in (made, type_at(end))]
                start = place(link.source) if used == made else min(users)
                changes[start] += link.conversions[made, used].cost.saved if used != made else 0
                needs[start : max(users) + 1] += link.live_bytes.get(used, 0)
        gradients = np.array([option.weight_gradient_bytes for option in options], float)
        held = np.cumsum(gradients[::-1])[::-1] if keeps_gradients else gradients
        return float((changes.cumsum()[:-1] + needs + held)[first:].max()), float(gradients.sum() * keeps_gradients)

    @cached_property
    def least(self) -> Cost:
        """A lower bound in each currency, whatever is picked."""
        kept = sum(keep.split_bytes or keep.whole_bytes for keep in self.keeps)
        return total([Cost(saved=kept), *(least(option.cost for option in choice) for choice in self.choices)])

    @cached_property
    def most(self) -> Cost:
        """An upper bound in each currency."""

        def greatest(options: Sequence[Option]) -> Cost:
            return Cost(*map(max, zip(*(option.cost for option in options))))

        kept = sum(keep.split_bytes + keep.whole_bytes for keep in self.keeps)
        links = [greatest(list(link.conversions.values())).times(len(link.targets)) for link in self.links]
        return total([Cost(saved=kept), *map(greatest, self.choices), *links])
