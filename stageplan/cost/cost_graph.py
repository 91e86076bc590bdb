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


class Endpoint(NamedTuple):
    """Where a value is made or used: the type that it has there, under each option of a choice."""

    choice: int
    types: tuple[ShardType, ...]


@dataclass
class Edge:
    """A value's way to its users. A conversion is paid once, however many of them share it."""

    source: Endpoint
    targets: list[Endpoint] = field(default_factory=list)
    conversions: Mapping[tuple[ShardType, ShardType], Option] = field(default_factory=dict)
    """A pair of types that is missing here is not allowed."""
    live_bytes: Mapping[ShardType, float] = field(default_factory=dict)
    """What the value or its gradient takes in each type, from where it is made to its last use."""

    def pairs(self) -> set[tuple[ShardType, ShardType]]:
        return {(made, used) for made in self.source.types for target in self.targets for used in target.types}


@dataclass
class SavedTensor:
    """Memory that backward needs. It is held once whole if any user saves it whole, and once split likewise."""

    whole_bytes: float
    split_bytes: float = 0
    savers: list[Endpoint] = field(default_factory=list)


@dataclass
class CostGraph:
    choices: list[list[Option]]
    edges: list[Edge]
    saved_tensors: list[SavedTensor]
    inputs: int = 0
    outputs: int = 0

    def picked(self, picks: Sequence[int]) -> list[Option] | None:
        """The options and the conversions that follow from one pick per choice, or None if they do not fit together."""
        options = [choice[pick] for choice, pick in zip(self.choices, picks)]
        for edge in self.edges:
            made = edge.source.types[picks[edge.source.choice]]
            for used in dict.fromkeys(target.types[picks[target.choice]] for target in edge.targets):
                if (made, used) not in edge.conversions:
                    return None
                options.append(edge.conversions[made, used])
        for saved in self.saved_tensors:
            for is_split in {split_dim(end.types[picks[end.choice]]) is not None for end in saved.savers}:
                options.append(Option("kept", Cost(saved=saved.split_bytes if is_split else saved.whole_bytes)))
        return options

    def peak_bytes(self, picks: Sequence[int], keeps_gradients: bool) -> tuple[float, float]:
        """The most that one microbatch needs in this block, and the weights' gradients that are left at its end.

        At each operator that is what has been saved so far, the values or gradients in use, and its own needs. With
        `keeps_gradients`, those of the weights stay until the block's backward ends; else each is added up at once.
        """
        first, count = self.inputs + self.outputs, len(self.choices)
        options = [choice[pick] for choice, pick in zip(self.choices, picks)]

        def place(end: Endpoint) -> int:
            return first if end.choice < self.inputs else count - 1 if end.choice < first else end.choice

        def type_at(end: Endpoint) -> ShardType:
            return end.types[picks[end.choice]]

        changes = np.array([option.cost.saved for option in options] + [0.0])
        needs = np.array([option.workspace_bytes for option in options], float)
        for saved in self.saved_tensors:
            for is_split, size in ((False, saved.whole_bytes), (True, saved.split_bytes)):
                savers = [place(end) for end in saved.savers if (split_dim(type_at(end)) is not None) == is_split]
                changes[min(savers, default=count)] += size
        for edge in self.edges:
            made = type_at(edge.source)
            for used in {made, *map(type_at, edge.targets)}:
                users = [place(end) for end in edge.targets if used in (made, type_at(end))]
                start = place(edge.source) if used == made else min(users)
                changes[start] += edge.conversions[made, used].cost.saved if used != made else 0
                needs[start : max(users) + 1] += edge.live_bytes.get(used, 0)
        gradients = np.array([option.weight_gradient_bytes for option in options], float)
        held = np.cumsum(gradients[::-1])[::-1] if keeps_gradients else gradients
        return float((changes.cumsum()[:-1] + needs + held)[first:].max()), float(gradients.sum() * keeps_gradients)

    @cached_property
    def least(self) -> Cost:
        """A lower bound in each currency, whatever is picked."""
        kept = sum(saved.split_bytes or saved.whole_bytes for saved in self.saved_tensors)
        return total([Cost(saved=kept), *(least(option.cost for option in choice) for choice in self.choices)])

    @cached_property
    def most(self) -> Cost:
        """An upper bound in each currency."""

        def greatest(options: Sequence[Option]) -> Cost:
            return Cost(*map(max, zip(*(option.cost for option in options))))

        kept = sum(saved.split_bytes + saved.whole_bytes for saved in self.saved_tensors)
        edges = [greatest(list(edge.conversions.values())).times(len(edge.targets)) for edge in self.edges]
        return total([Cost(saved=kept), *map(greatest, self.choices), *edges])
