"""A block's menu: the choices that sharding it involves, and the price of every option.

A *choice* is the strategy of one operator, or the type of one *port*: a value that enters or leaves the block.
Choices are numbered inputs first, then outputs, then operators.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from stageplan.cluster.cluster import Device
from stageplan.cost.collectives import Group
from stageplan.cost.cost import Cost, least, total
from stageplan.cost.operators import Profile, kernel_seconds
from stageplan.graph.blocks import Block
from stageplan.graph.ir import ROWS, Graph, Operator, Sizes, Value
from stageplan.plan.plan import Collective
from stageplan.sharding.strategies import Strategy
from stageplan.sharding.types import Move, Part, ShardType, local_shape, split_dim
from stageplan.sharding.values import effective, moves, resting_types


class Option(NamedTuple):
    name: str
    cost: Cost = Cost()
    workspace_bytes: float = 0
    """What the operator needs only while it runs."""
    collectives: tuple[Collective, ...] = ()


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


@dataclass(frozen=True)
class Pricer:
    """Writes menus for one model axis and one microbatch size."""

    graph: Graph
    sizes: Sizes
    device: Device
    model_axis: Group
    strategies_of: Callable[[Operator], Sequence[Strategy]]
    profile_of: Callable[[Operator], Profile]
    unconverted: frozenset[Value]
    """Weights, and views of them, that must be used as they are held."""

    def local_bytes(self, value: Value, shard_type: ShardType) -> int:
        return math.prod(local_shape(value, shard_type, self.sizes, self.model_axis.ranks)) * value.dtype.itemsize

    def port_types(self, value: Value) -> tuple[ShardType, ...]:
        return tuple(resting_types(self.graph, value, self.model_axis.ranks, self.sizes))

    def menu(self, block: Block) -> Menu:
        choices: list[list[Option]] = []
        links: dict[Value, Link] = {}
        keeps: dict[Value, Keep] = {}
        saved_weights: set[Value] = set()
        for value in (*block.inputs, *block.outputs):
            is_activation = value in block.inputs and value in self.graph.staged and value in self.graph.producers
            types = self.port_types(value)
            choices.append([Option(t, Cost(checkpoint=is_activation * self.local_bytes(value, t))) for t in types])
        for at, value in enumerate(block.inputs):
            links[value] = Link(End(at, self.port_types(value)))

        for operator in block.operators:
            strategies = self.strategies_of(operator)
            for at, value in enumerate((*operator.inputs, *operator.outputs)):
                types = tuple(effective(self.graph, value, (*s.inputs, *s.outputs)[at]) for s in strategies)
                end = End(len(choices), types)
                if at < len(operator.inputs):
                    links[value].targets.append(end)
                else:
                    links[value] = Link(end)
                if at in self.profile_of(operator).saved:
                    *_, base = chain = list(self._bases(value, links))
                    if base in self.graph.parameter_names:
                        saved_weights.update(chain)
                    elif base in self.graph.staged:
                        self._keep(keeps.setdefault(base, Keep(self.sizes.bytes(base))), end)
            choices.append([self._option(operator, strategy) for strategy in strategies])

        for at, value in enumerate(block.outputs, len(block.inputs)):
            links[value].targets.append(End(at, self.port_types(value)))
        for value, link in links.items():
            self.price_link(link, value, value in saved_weights)
        return Menu(choices, [link for link in links.values() if link.targets], list(keeps.values()))

    def _bases(self, value: Value, in_block: Mapping[Value, Link]) -> Iterator[Value]:
        """The value, what it is a view of, and so on."""
        yield value
        producer = self.graph.producers.get(value)
        if producer and producer.is_view and producer.inputs[0] in in_block:
            yield from self._bases(producer.inputs[0], in_block)

    def _keep(self, keep: Keep, end: End) -> None:
        keep.savers.append(end)
        if any(split_dim(shard_type) is not None for shard_type in end.types):
            keep.split_bytes = keep.whole_bytes / self.model_axis.ranks

    def price_link(self, link: Link, value: Value, is_saved_weight: bool = False) -> None:
        conversions = {}
        for made, used in sorted(link.pairs()):
            pair = moves(self.graph, value, made, used)
            if pair is not None and (made == used or value not in self.unconverted):
                option = self.conversion(value, *pair)
                if is_saved_weight and pair[0] != Move.NOTHING:  # the copy lives until backward
                    option = option._replace(cost=option.cost._replace(saved=self.local_bytes(value, used)))
                conversions[made, used] = option
        link.conversions = conversions

    def conversion(self, value: Value, forward: Move, backward: Move) -> Option:
        whole_bytes = self.sizes.bytes(value)

        def seconds(move: Move) -> float:
            if move == Move.NOTHING:
                return 0.0
            copied_bytes = whole_bytes / (self.model_axis.ranks if move in (Move.SLICE, Move.ALL_TO_ALL) else 1)
            copy = kernel_seconds(self.device, 0, 2 * copied_bytes)
            return copy + (self.model_axis.seconds(move, whole_bytes) if move.communicates else 0)

        collectives = (
            [Collective(phase="forward", kind=forward.value, bytes=whole_bytes)] if forward.communicates else []
        )
        if backward.communicates:
            collectives.append(Collective(phase="backward", kind=backward.value, bytes=whole_bytes))
        return Option("conversion", Cost(seconds(forward), seconds(backward)), collectives=tuple(collectives))

    def _option(self, operator: Operator, strategy: Strategy) -> Option:
        if operator.is_view:
            return Option(strategy.name)
        profile, ranks = self.profile_of(operator), self.model_axis.ranks
        share = self.sizes(ROWS) if profile.has_rows else 1
        if strategy.extent is not None:
            share *= Part.of(self.sizes(strategy.extent), ranks, 0).size / self.sizes(strategy.extent)
        tensors = list(zip((*operator.inputs, *operator.outputs), (*strategy.inputs, *strategy.outputs)))
        moved_bytes = sum(self.local_bytes(*tensor) for tensor in tensors)
        gradient_bytes = sum(self.local_bytes(*tensor) for tensor in tensors if tensor[0] in self.graph.differentiable)
        if operator.name in ("embedding", "index", "index_select", "gather"):  # these read only what they return
            moved_bytes = 2 * self.local_bytes(*tensors[-1])

        dtype = operator.autocast or operator.output.dtype
        forward = kernel_seconds(self.device, profile.forward_flops * share, moved_bytes, dtype)
        backward = 0.0
        collectives: tuple[Collective, ...] = ()
        if not self.graph.differentiable.isdisjoint(operator.outputs):
            backward = kernel_seconds(self.device, profile.backward_flops * share, moved_bytes + gradient_bytes, dtype)
        if strategy.kernel and strategy.kernel.finish:
            elements = ranks * strategy.kernel.statistics * math.prod(self.sizes.shape(operator.output))
            gathered_bytes = elements * max(dtype.itemsize, 4)
            forward += self.model_axis.seconds(Move.ALL_GATHER, gathered_bytes)
            collectives = (Collective(phase="forward", kind=Move.ALL_GATHER.value, bytes=gathered_bytes),)
        cost = Cost(forward, backward, saved=profile.own_saved_bytes * share)
        # Its inputs and outputs, or in backward their gradients, and a temporary as large as what it keeps of its own.
        activation_bytes = sum(self.local_bytes(*t) for t in tensors if t[0] not in self.graph.parameter_names)
        return Option(strategy.name, cost, max(activation_bytes, gradient_bytes) + cost.saved, collectives)
