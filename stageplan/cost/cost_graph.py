"""A block's cost graph, as in Alpa (arXiv 2201.12023): nodes choose how to shard, and edges pay for resharding.

A *choice* is the strategy of one operator, or the type of one *port*: a value that enters or leaves the block.
Choices are numbered inputs first, then outputs, then operators. `picks` name one option for each choice.
"""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from stageplan.cost.cost import Cost, stacked
from stageplan.ir import Value
from stageplan.plan.stage import Collective, Overlapped
from stageplan.sharding.types import PARTIAL, ShardType, is_kept_split


class Option(NamedTuple):
    name: str
    cost: Cost
    workspace_bytes: float = 0
    """What the operator needs only while it runs, besides its inputs and outputs."""
    collectives: tuple[Collective, ...] = ()
    weight_gradient_bytes: float = 0
    working_bytes: float = 0
    """`workspace_bytes` with its activations or their gradients. The ILP takes the greatest for the workspace."""
    reduced_gradient_bytes: float = 0
    """The part of `weight_gradient_bytes` that an eager region never holds under ZeRO-3, as it goes layer by layer."""
    overlapped: Overlapped | None = None
    """Of a conversion."""


Conversions = Mapping[tuple[ShardType, ShardType], Option]


class Endpoint(NamedTuple):
    """Where a value is made or used: the type that it has there, under each option of a choice."""

    choice: int
    types: tuple[ShardType, ...]

    def type_under(self, picks: Sequence[int]) -> ShardType:
        return self.types[picks[self.choice]]

    def is_split_under(self, picks: Sequence[int]) -> bool:
        return is_kept_split(self.type_under(picks))


@dataclass
class Edge:
    """A value's way to its users. A conversion is paid once, however many of them share it."""

    value: Value
    source: Endpoint
    targets: list[Endpoint] = field(default_factory=list)
    conversions: Conversions = field(default_factory=dict)
    """A pair of types that is missing here is not allowed."""
    live_bytes: Mapping[ShardType, float] = field(default_factory=dict)
    """What the value or its gradient takes in each type, from where it is made to its last use."""

    def unconverted(self) -> "Edge":
        same = {(made, used): option for (made, used), option in self.conversions.items() if made == used}
        return dataclasses.replace(self, conversions=same)


@dataclass
class SavedTensor:
    """Memory that backward needs. It is held once whole if any user saves it whole, and once split likewise."""

    whole_bytes: float
    split_bytes: float = 0
    savers: list[Endpoint] = field(default_factory=list)

    def bytes_if(self, is_split: bool) -> float:
        return self.split_bytes if is_split else self.whole_bytes


@dataclass
class CostGraph:
    choices: list[list[Option]]
    edges: list[Edge]
    saved_tensors: list[SavedTensor]
    inputs: int = 0
    outputs: int = 0
    known: dict[object, Any] = field(default_factory=dict)
    """What follows from some picks, whatever the parameters cost. Copies that differ only in that share it."""

    def without_conversions_of(self, values: Collection[Value]) -> "CostGraph":
        if not values:
            return self
        edges = [edge.unconverted() if edge.value in values else edge for edge in self.edges]
        return dataclasses.replace(self, edges=edges, known={})

    def picked(self, picks: Sequence[int]) -> list[Option] | None:
        """The options and the conversions that follow from the picks, or None if they do not fit together."""
        if (key := tuple(picks)) not in self.known:
            self.known[key] = self._implied(picks)
        implied = self.known[key]
        return None if implied is None else [*map(list.__getitem__, self.choices, picks), *implied]

    def _implied(self, picks: Sequence[int]) -> list[Option] | None:
        options = []
        for edge in self.edges:
            made = edge.source.type_under(picks)
            for used in dict.fromkeys(target.type_under(picks) for target in edge.targets):
                if (made, used) not in edge.conversions:
                    return None
                options.append(edge.conversions[made, used])
        for saved in self.saved_tensors:
            for is_split in {saver.is_split_under(picks) for saver in saved.savers}:
                options.append(Option("saved", Cost(saved=saved.bytes_if(is_split))))
        return options

    def peak_bytes(self, picks: Sequence[int], keeps_gradients: bool, lends: bool) -> tuple[float, float]:
        """The most that one microbatch needs in this block, and the weights' gradients that are left at its end.

        At each operator that is what has been saved so far, the values or gradients in use, and its own needs. With
        `keeps_gradients`, those of the weights stay until the block's backward ends; else each is added up at once.
        """
        if (key := (tuple(picks), keeps_gradients, lends)) not in self.known:
            self.known[key] = self._peak_bytes(*key)
        return self.known[key]

    def _peak_bytes(self, picks: Sequence[int], keeps_gradients: bool, lends: bool) -> tuple[float, float]:
        first, count = self.inputs + self.outputs, len(self.choices)
        options = [choice[pick] for choice, pick in zip(self.choices, picks)]

        def place(end: Endpoint) -> int:
            """Inputs count as at the first operator, and outputs as at the last."""
            return first if end.choice < self.inputs else count - 1 if end.choice < first else end.choice

        newly_saved = np.array([option.cost.saved for option in options], float)
        in_use = np.array([option.workspace_bytes for option in options], float)
        for saved in self.saved_tensors:
            for is_split in (False, True):
                if savers := [place(end) for end in saved.savers if end.is_split_under(picks) == is_split]:
                    newly_saved[min(savers)] += saved.bytes_if(is_split)
        for edge in self.edges:
            made = edge.source.type_under(picks)
            targets = [(end.type_under(picks), place(end)) for end in edge.targets]
            in_use[place(edge.source) : max(at for _, at in targets) + 1] += edge.live_bytes.get(made, 0)
            for used in {kind for kind, _ in targets} - {made}:
                users = [at for kind, at in targets if kind == used]
                newly_saved[min(users)] += edge.conversions[made, used].cost.saved
                in_use[min(users) : max(users) + 1] += edge.live_bytes.get(used, 0)
                if (conversion := edge.conversions[made, used]).overlapped:
                    in_use[place(edge.source) if made == PARTIAL else max(users)] += conversion.workspace_bytes
        gradients = np.array(
            [each.weight_gradient_bytes - lends * each.reduced_gradient_bytes for each in options], float
        )
        held = np.cumsum(gradients[::-1])[::-1] if keeps_gradients else gradients
        peak_bytes = float((newly_saved.cumsum() + in_use + held)[first:].max())
        return peak_bytes, float(gradients.sum()) if keeps_gradients else 0.0

    @cached_property
    def least(self) -> Cost:
        """A lower bound in each term, whatever is picked."""
        kept = sum(saved.split_bytes or saved.whole_bytes for saved in self.saved_tensors)
        return Cost(Cost(saved=kept).terms + sum(_terms(choice).min(1) for choice in self.choices))

    @cached_property
    def most(self) -> Cost:
        """An upper bound in each term."""
        kept = sum(saved.split_bytes + saved.whole_bytes for saved in self.saved_tensors)
        choices = sum(_terms(choice).max(1) for choice in self.choices)
        edges = sum(_terms(edge.conversions.values()).max(1, initial=0) * len(edge.targets) for edge in self.edges)
        return Cost(Cost(saved=kept).terms + choices + edges)


def _terms(options: Iterable[Option]) -> np.ndarray:
    """(term, option)"""
    return stacked(option.cost for option in options).terms
