"""Everything that one search knows about its graph and cluster, worked out once and when first asked for."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from stageplan.capture.capture import Capture
from stageplan.cluster.cluster import Cluster
from stageplan.cost.block import block_cost_graph, repriced
from stageplan.cost.collectives import Group
from stageplan.cost.cost import Cost, total
from stageplan.cost.cost_graph import CostGraph
from stageplan.cost.operator import OperatorCosts
from stageplan.cost.parameters import ElementBytes, ParameterCosts
from stageplan.cost.profiles import Profiles
from stageplan.cost.sends import Sends
from stageplan.cost.views import views
from stageplan.ir.blocks import Block, BlockStarts, crossing_values
from stageplan.ir.graph import Graph
from stageplan.ir.operator import Operator
from stageplan.ir.values import BATCH_ROWS, Value
from stageplan.passes.tail import tail_bytes
from stageplan.plan.layout import RECOMPUTE, Layout, expert_shards
from stageplan.plan.schedule import Schedule
from stageplan.plan.timeline import Timeline
from stageplan.search.pins import Pins, pins_for
from stageplan.sharding.places import Place
from stageplan.sharding.strategies import Strategy, offered_strategies
from stageplan.sharding.types import DIVIDED, WHOLE_FOR_A_STEP, ShardType, split
from stageplan.sharding.values import effective


@dataclass(frozen=True)
class SubmeshConfig:
    """A submesh's shape, and how a stage runs on it."""

    dp: int
    """The whole token side, over which gradients are summed. A layout's `dp` is this over `cp`."""
    tp: int
    rows: int
    """Of one microbatch, on one rank."""
    zero: int = 0
    shards: int = 1
    """How many ranks of the token side share one copy."""
    cp: int = 1
    ep: int = 1

    @functools.cached_property
    def for_any_rows(self) -> "SubmeshConfig":
        """What parameters cost does not depend on the rows."""
        return dataclasses.replace(self, rows=1)

    @property
    def effective_zero(self) -> int:
        """One rank has nobody to share a copy with."""
        return self.zero if self.shards > 1 else 0

    @property
    def expert_shards(self) -> int:
        return expert_shards(self.shards, self.tp, self.ep)


def cache_methods(instance: object, *names: str) -> None:
    """Each instance gets caches of its own, which end with it."""
    for name in names:
        setattr(instance, name, functools.cache(getattr(instance, name)))


_THE_SAME_FOR_A_TWIN = ("_strategies", "_views", "_pins", "identity", "block_keys", "own_ports", "batch_bytes")


class SearchContext:
    def __init__(
        self,
        capture: Capture,
        blocks: Sequence[Block],
        element_bytes: Mapping[str, ElementBytes],
        cluster: Cluster,
        layout: Layout,
        named_dims: Callable[[int], Mapping[str, int | None]],
        compiled: bool,
        steps_per_update: int = 1,
    ) -> None:
        """`named_dims` gives the placements that are pinned by name, on a model axis of a given width."""
        self.capture, self.graph, self.blocks = capture, capture.graph, blocks
        self.element_bytes, self.cluster, self.layout = element_bytes, cluster, layout
        self._named_dims, self.compiled, self._steps_per_update = named_dims, compiled, steps_per_update
        self.cp, self.ep = capture.sizes.context_ranks, capture.sizes.expert_ranks
        self.divided = self.graph.divided if self.ep > 1 else frozenset()
        self.levels = [layout.recompute] if layout.recompute else RECOMPUTE if self.graph.differentiable else ["none"]
        self.timeline = functools.cache(Timeline)
        self.sends = functools.cache(functools.partial(Sends, cluster))
        self.crossing = crossing_values(self.graph, blocks)
        self.users: dict[Value, list[int]] = {}
        """The blocks that use each parameter."""
        for at, block in enumerate(blocks):
            for value in block.inputs:
                if value in self.graph.parameter_names:
                    self.users.setdefault(value, []).append(at)
        self.shared = {value: users for value, users in self.users.items() if len(users) > 1}
        self.unused = self._place_unused_parameters()

        self._block_of = {operator: block for block in blocks for operator in block.operators}
        self.profiles = Profiles(self.graph, capture.sizes, cluster.device)
        self.twin: SearchContext | None = None
        """One that divides the experts too, among other ranks. Only their operators' and weights' costs differ."""
        self._cost_graphs: dict[object, CostGraph] = {}
        self._numbers: dict[object, int] = {}
        cache_methods(self, "_strategies", "_views", "_blocks_of", "_pins", "identity", "block_keys")
        cache_methods(self, "operator_costs", "parameter_costs", "_parameter_cost", "own_ports", "batch_bytes")

    def with_ranks(self, cp: int, ep: int) -> "SearchContext":
        """The same search, with each row shared among `cp` ranks, and the experts divided among `ep`."""
        if (cp, ep) == (self.cp, self.ep):
            return self
        capture = self.capture.unsplit.with_ranks(cp, ep)
        is_same = capture.graph is self.graph
        blocks = self.blocks if is_same else self._blocks_of(capture.graph)
        settings = self.layout, self._named_dims, self.compiled, self._steps_per_update
        other = SearchContext(capture, blocks, self.element_bytes, self.cluster, *settings)
        other.timeline, other.sends = self.timeline, self.sends
        other.profiles = self.profiles if cp == self.cp else other.profiles
        if cp == self.cp and 1 not in (ep, self.ep):
            other.twin = twin = self.twin or self
            vars(other).update({name: getattr(twin, name) for name in _THE_SAME_FOR_A_TWIN})
        return other

    def _blocks_of(self, split: Graph) -> list[Block]:
        return BlockStarts(split).blocks(block.name for block in self.blocks)

    def _place_unused_parameters(self) -> list[list[Value]]:
        """For each block, the parameters that this graph never uses and that follow the block's own in the model."""
        unused: list[list[Value]] = [[] for _ in self.blocks]
        at = 0
        for value in self.graph.parameters.values():
            if value in self.users:
                at = self.users[value][0]
            else:
                unused[at].append(value)
        return unused

    def _views(self, block: Block) -> set[Operator]:
        return views(block, self.capture.sizes)

    def _is_view(self, operator: Operator) -> bool:
        """A compiled block chooses its own strides."""
        block = None if self.compiled else self._block_of.get(operator)
        return operator in self._views(block) if block else operator.is_view

    def _strategies(self, operator: Operator, tp: int) -> list[Strategy]:
        values, distinct = (*operator.inputs, *operator.outputs), {}
        for strategy in reversed(offered_strategies(operator, tp, self.capture.sizes)):
            types = (*strategy.inputs, *strategy.outputs)
            distinct[strategy.variant, tuple(effective(self.graph, *typed) for typed in zip(values, types))] = strategy
        return list(distinct.values())[::-1]

    def _strategies_on(self, tp: int) -> Callable[[Operator], Sequence[Strategy]]:
        return lambda operator: self._strategies(self.profiles.first_equal(operator), tp)

    def pins(self, tp: int) -> Pins:
        """The layout's."""
        return self._pins(tp, self.layout.split_weights)

    def megatron_pins(self, tp: int) -> Pins:
        """The layout's, as if it had `split_weights=True`."""
        return self._pins(tp, True)

    def _pins(self, tp: int, split_weights: bool) -> Pins:
        named = {n: dim for n, dim in self._named_dims(tp).items() if self.graph.parameters[n] not in self.divided}
        return pins_for(self.graph, named, split_weights, tp, self.capture.sizes, self._strategies_on(tp))

    def pinned_experts(self) -> str | None:
        """A parameter of experts that the layout splits on the model axis."""
        named = self._named_dims(1).items()
        return next((n for n, dim in named if dim is not None and self.graph.parameters[n] in self.graph.divided), None)

    def operator_costs(self, tp: int, rows: int) -> OperatorCosts:
        dp = -(-self.capture.sizes(BATCH_ROWS) // rows)  # operators use that axis only if there is one microbatch
        return OperatorCosts(
            self.graph,
            self.capture.sizes.with_rows(rows),
            self.cluster.device,
            Group.of(self.cluster, tp, 1),
            {
                "context": Group.of(self.cluster, self.cp, stride=tp),
                "expert": Group.of(self.cluster, self.ep, stride=1),
                "data": Group.of(self.cluster, min(dp, self.cluster.devices), stride=tp * self.cp),
            },
            functools.cache(functools.partial(self.profiles.of, rows=rows)),
            self._is_view,
        )

    def parameter_costs(self, config: SubmeshConfig, is_divided: bool) -> ParameterCosts:
        inner, shards = (config.ep, config.expert_shards) if is_divided else (config.tp, config.shards)
        return ParameterCosts(
            self.cluster.device,
            shards=Group.of(self.cluster, shards, stride=inner),
            replicas=Group.of(self.cluster, config.dp * config.tp // inner // shards, stride=shards * inner),
            model_axis=Group.of(self.cluster, config.tp, stride=1),
            zero=config.zero if shards > 1 else 0,
            has_backward=bool(self.graph.differentiable),
            steps_per_update=self._steps_per_update,
        )

    def _number(self, key: object) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def identity(self, block: Block, tp: int) -> int:
        """Equal for blocks that have the same cost graph and the same pins."""
        pins, names = self.pins(tp), self.graph.parameter_names
        parameters = tuple(
            (pins.dims.get(names[value]), self.element_bytes[names[value]], value in self.shared)
            for value in block.inputs
            if value in names
        )
        made = (value for operator in block.operators for value in operator.outputs)
        return self._number((block.kind, parameters, tuple(v in pins.unconverted for v in (*block.inputs, *made))))

    def block_keys(self, tp: int) -> tuple[int, ...]:
        """A number for each block. Stages whose blocks have the same numbers have the same problem."""
        graph, keys = self.graph, []
        for at, block in enumerate(self.blocks):
            ports = {value: port for port, value in enumerate((*block.inputs, *block.outputs))}
            before = {value: place for place, value in enumerate(self.crossing[at])}
            sides = tuple(
                tuple((v.shape, v.dtype, v in graph.differentiable, ports.get(v), before.get(v)) for v in values)
                for values in self.crossing[at : at + 2]
            )
            common = tuple(value for value in block.inputs if value in self.shared or self._is_derived(value))
            is_unique = self.unused[at] or any(value in self.shared for value in common)
            keys.append(self._number((self.identity(block, tp), sides, common, at if is_unique else None)))
        return tuple(keys)

    def operator_cost_graph(self, block: Block, tp: int, rows: int) -> CostGraph:
        """The block's cost graph, without what its parameters cost to hold."""
        key = (self.identity(block, tp), tp, rows)
        if key not in self._cost_graphs:
            given = self.operator_costs(tp, rows), block, self._strategies_on(tp), self.compiled
            known = self.twin and self.twin.operator_cost_graph(block, tp, rows)
            self._cost_graphs[key] = repriced(known, *given) if known else block_cost_graph(*given)
        return self._cost_graphs[key]

    def cost_graph(self, block: Block, config: SubmeshConfig) -> CostGraph:
        """The same with the block's own parameters. One that other blocks use too is priced once, for the stage."""
        key = (self.identity(block, config.tp), config)
        if key not in self._cost_graphs:
            operators = self.operator_cost_graph(block, config.tp, config.rows)
            choices = list(operators.choices)
            for at in self.own_ports(block):
                choices[at] = [o._replace(cost=self.port_cost(block, at, o.name, config)) for o in choices[at]]
            self._cost_graphs[key] = dataclasses.replace(operators, choices=choices)
        return self._cost_graphs[key]

    def own_ports(self, block: Block) -> list[int]:
        """Which of a block's inputs are parameters that no other block uses."""
        return [at for at, value in enumerate(block.inputs) if len(self.users.get(value, ())) == 1]

    def port_cost(self, block: Block, at: int, shard_type: ShardType, config: SubmeshConfig) -> Cost:
        """The first parameter of an FSDP unit bears the start-up of the collectives that they share."""
        cost, is_divided = self.parameter_cost(block.inputs[at], shard_type, config), shard_type == DIVIDED
        first = next(port for port in self.own_ports(block) if (block.inputs[port] in self.divided) == is_divided)
        return (
            total([cost, self.parameter_costs(config.for_any_rows, is_divided).block_cost()]) if at == first else cost
        )

    def parameter_cost(self, value: Value, shard_type: ShardType, config: SubmeshConfig) -> Cost:
        return self._parameter_cost(value, shard_type, config.for_any_rows)

    def _parameter_cost(self, value: Value, shard_type: ShardType, config: SubmeshConfig) -> Cost:
        costs = self.parameter_costs(config, shard_type == DIVIDED)
        size = self.element_bytes[self.graph.parameter_names[value]]
        if shard_type == WHOLE_FOR_A_STEP:
            elements = self.capture.sizes.bytes(value) // value.dtype.itemsize
            return total([self.parameter_cost(value, split(0), config), costs.whole_for_a_step(size, elements)])
        cost = costs.cost(
            size,
            elements=self.operator_costs(config.tp, config.rows).local_bytes(value, shard_type) // value.dtype.itemsize,
            is_trained=value in self.graph.differentiable,
            shard_type=shard_type,
            is_shared=value in self.shared,
        )
        return cost if value in self.users else Cost(parameters=cost.parameters)

    def first_passes(self, schedule: Schedule) -> int:
        """How many microbatches also run forward beforehand, for a loss whose rows interact."""
        return schedule.microbatches if self.capture.whole_batch.seeds_from_tail and schedule.microbatches > 1 else 0

    @functools.cached_property
    def tail_bytes(self) -> int:
        """What the last submesh needs for the loss on the whole batch."""
        tail = self.capture.whole_batch.tail
        return tail_bytes(tail.operators, self.capture.sizes) if tail else 0

    def can_change_shape(self, at: int) -> bool:
        """Whether the submeshes before and after block `at`'s start may differ in shape."""
        row_dims = self.capture.whole_batch.row_dims
        shared = any(users[0] < at <= users[-1] for users in self.shared.values())
        return not shared and all(row_dims.get(value) == Place(0) for value in self.crossing[at])

    def batch_bytes(self, rows: int, microbatches: int) -> int:
        """The buffers, and the rank's rows of the batch."""
        sizes = self.capture.sizes.with_rows(rows * microbatches)
        return sum(map(sizes.bytes, (*self.graph.inputs.values(), *self.graph.buffers.values())))

    def _is_derived(self, value: Value) -> bool:
        """Whether it is computed from the batch alone, as masks and rotary tables are."""
        return value in self.graph.producers and value not in self.graph.staged

    def derived_bytes(self, blocks: Sequence[Block], rows: int) -> int:
        """Of those that the blocks take, for one microbatch."""
        derived = {value for block in blocks for value in block.inputs if self._is_derived(value)}
        return sum(map(self.capture.sizes.with_rows(rows).bytes, derived))
