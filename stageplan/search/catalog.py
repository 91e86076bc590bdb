"""Everything that one search knows about its graph and cluster, worked out once and when first asked for."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from stageplan.capture import Capture
from stageplan.cluster.cluster import Cluster
from stageplan.cost.collectives import Group
from stageplan.cost.cost import Cost, total
from stageplan.cost.operators import Profile, profile
from stageplan.cost.parameters import Holding, Storage
from stageplan.graph.blocks import Block, crossing_values, describe_call
from stageplan.graph.ir import Operator, Value
from stageplan.plan.layout import Layout
from stageplan.search.menu import Menu, Pricer
from stageplan.search.pins import Pins, pins_for
from stageplan.sharding.rows import RowDim
from stageplan.sharding.strategies import Strategy, strategies
from stageplan.sharding.types import REPLICATED, ShardType
from stageplan.sharding.values import effective


@dataclass(frozen=True)
class Setting:
    """A submesh, and how a stage runs on it."""

    dp: int
    tp: int
    rows: int
    """Of one microbatch, on one rank."""
    zero: int


class Catalog:
    def __init__(
        self,
        capture: Capture,
        blocks: Sequence[Block],
        storage: Mapping[str, Storage],
        cluster: Cluster,
        layout: Layout,
        named_dims: Callable[[int], Mapping[str, int | None]],
    ) -> None:
        """`named_dims` gives the placements that are pinned by name, on a model axis of a given width."""
        self.capture, self.graph, self.blocks = capture, capture.graph, blocks
        self.storage, self.cluster, self.layout = storage, cluster, layout
        self._named_dims = named_dims
        self.crossing = crossing_values(self.graph, blocks)
        self.users: dict[Value, list[int]] = {}
        """The blocks that use each parameter."""
        for at, block in enumerate(blocks):
            for value in block.inputs:
                if value in self.graph.parameter_names:
                    self.users.setdefault(value, []).append(at)
        self.idle = self._place_idle_parameters()

        self._equals: dict[str, Operator] = {}
        self._menus: dict[object, Menu] = {}
        for method in (
            "_first_equal",
            "_profile",
            "_strategies",
            "pins",
            "pricer",
            "holding",
            "identity",
            "parameter_cost",
        ):
            setattr(self, method, functools.cache(getattr(self, method)))

    def _place_idle_parameters(self) -> list[list[Value]]:
        """For each block, the parameters that this graph never uses and that follow the block's own in the model."""
        idle: list[list[Value]] = [[] for _ in self.blocks]
        at = 0
        for value in self.graph.parameters.values():
            if value in self.users:
                at = self.users[value][0]
            else:
                idle[at].append(value)
        return idle

    def _first_equal(self, operator: Operator) -> Operator:
        """One operator stands for all with the same call, shapes and need of gradients."""
        tensors = {v: (v.shape, v.dtype, v in self.graph.differentiable) for v in (*operator.inputs, *operator.outputs)}
        key = repr((describe_call(operator, tensors), [tensors[value] for value in operator.outputs]))
        return self._equals.setdefault(key, operator)

    def _profile(self, operator: Operator) -> Profile:
        needs = self.graph.differentiable
        trained = not needs.isdisjoint(operator.outputs)
        return profile(operator, [trained and value in needs for value in operator.inputs], self.capture.sizes)

    def _strategies(self, operator: Operator, tp: int) -> list[Strategy]:
        values, distinct = (*operator.inputs, *operator.outputs), {}
        for strategy in reversed(strategies(operator, tp, self.capture.sizes)):
            types = (*strategy.inputs, *strategy.outputs)
            distinct[tuple(effective(self.graph, *typed) for typed in zip(values, types))] = strategy
        return list(distinct.values())[::-1]

    def pins(self, tp: int) -> Pins:
        def strategies_of(operator: Operator) -> list[Strategy]:
            return self._strategies(self._first_equal(operator), tp)

        return pins_for(
            self.graph, self._named_dims(tp), self.layout.split_weights, tp, self.capture.sizes, strategies_of
        )

    def pricer(self, tp: int, rows: int) -> Pricer:
        return Pricer(
            self.graph,
            self.capture.sizes.with_rows(rows),
            self.cluster.device,
            Group.of(self.cluster, tp, 1),
            lambda operator: self._strategies(self._first_equal(operator), tp),
            lambda operator: self._profile(self._first_equal(operator)),
            self.pins(tp).unconverted,
        )

    def holding(self, setting: Setting) -> Holding:
        data_axis = Group.of(self.cluster, setting.dp, setting.tp)
        return Holding(self.cluster.device, data_axis, Group.of(self.cluster, setting.tp, 1), setting.zero)

    def identity(self, block: Block, tp: int) -> object:
        """Equal for blocks that have the same menu and the same pins."""
        pins, names = self.pins(tp), self.graph.parameter_names
        held = [
            (pins.dims.get(names[v]), self.storage[names[v]], len(self.users[v]) > 1)
            for v in block.inputs
            if v in names
        ]
        made = (value for operator in block.operators for value in operator.outputs)
        return block.kind, tuple(held), tuple(value in pins.unconverted for value in (*block.inputs, *made))

    def operator_menu(self, block: Block, tp: int, rows: int) -> Menu:
        """The block's menu, without what its parameters cost to hold."""
        key = (self.identity(block, tp), tp, rows)
        if key not in self._menus:
            self._menus[key] = self.pricer(tp, rows).menu(block)
        return self._menus[key]

    def menu(self, block: Block, setting: Setting) -> Menu:
        """The block's menu with its own parameters. One that other blocks use too is priced once, for the stage."""
        key = (self.identity(block, setting.tp), setting)
        if key not in self._menus:
            menu = self.operator_menu(block, setting.tp, setting.rows)
            choices = list(menu.choices)
            own = [at for at, value in enumerate(block.inputs) if len(self.users.get(value, ())) == 1]
            for at in own:
                startup = self.holding(setting).block_cost() if at == own[0] else Cost()
                costs = [total([self.parameter_cost(block.inputs[at], o.name, setting), startup]) for o in choices[at]]
                choices[at] = [option._replace(cost=cost) for option, cost in zip(choices[at], costs)]
            self._menus[key] = dataclasses.replace(menu, choices=choices)
        return self._menus[key]

    def parameter_cost(self, value: Value, shard_type: ShardType, setting: Setting) -> Cost:
        elements = self.pricer(setting.tp, setting.rows).local_bytes(value, shard_type) // value.dtype.itemsize
        storage, users = self.storage[self.graph.parameter_names[value]], len(self.users.get(value, ()))
        trained = value in self.graph.differentiable
        cost = self.holding(setting).cost(storage, elements, trained, shard_type == REPLICATED, users > 1)
        return cost if users else Cost(parameters=cost.parameters)

    def can_change_shape(self, at: int) -> bool:
        """Whether the submeshes before and after block `at`'s start may differ in shape."""
        row_dims = self.capture.whole_batch.row_dims
        shared = any(users[0] < at <= users[-1] for users in self.users.values())
        return not shared and all(row_dims.get(value) == RowDim(0) for value in self.crossing[at])

    def batch_bytes(self, rows: int, microbatches: int) -> int:
        """The buffers, and the rank's rows of the batch."""
        sizes = self.capture.sizes.with_rows(rows * microbatches)
        return sum(map(sizes.bytes, (*self.graph.inputs.values(), *self.graph.buffers.values())))

    def derived_bytes(self, blocks: Sequence[Block], rows: int) -> int:
        """What the blocks take that follows from one microbatch alone, such as masks and rotary tables."""
        sizes, graph = self.capture.sizes.with_rows(rows), self.graph
        derived = {
            value
            for block in blocks
            for value in block.inputs
            if value in graph.producers and value not in graph.staged
        }
        return sum(map(sizes.bytes, derived))
