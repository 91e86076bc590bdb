"""What one search owns: the costs of its blocks and parameters, under one `cp` and one `ep`."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stageplan.caching import cached_method
from stageplan.capture.capture import Capture
from stageplan.cluster.cluster import Cluster
from stageplan.cost.block import CostGraphBuilder
from stageplan.cost.collectives import Group
from stageplan.cost.cost import Cost
from stageplan.cost.cost_graph import CostGraph
from stageplan.cost.offload import with_activations_on_host
from stageplan.cost.operator import OperatorCosts
from stageplan.cost.parameters import ParameterCosts
from stageplan.ir import Block, Value
from stageplan.ir.values import BATCH_ROWS
from stageplan.ir.work import AxisName
from stageplan.plan.layout import expert_shards
from stageplan.plan.offload import effective_zero, offloads_activations, offloads_state
from stageplan.plan.recomputation import recompute_levels
from stageplan.search.shared import BlockStructure, SearchRequest, ShardingSpace
from stageplan.sharding.types import DIVIDED, WHOLE_FOR_A_STEP, ShardType, split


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
    offload: str = "none"

    @functools.cached_property
    def for_any_rows(self) -> "SubmeshConfig":
        """What parameters cost does not depend on the rows."""
        return dataclasses.replace(self, rows=1)

    @property
    def effective_zero(self) -> int:
        return effective_zero(self.zero, self.shards, self.offload)

    @property
    def expert_shards(self) -> int:
        return expert_shards(self.shards, self.tp, self.ep)


class SearchContext:
    def __init__(self, request: SearchRequest, capture: Capture, space: ShardingSpace) -> None:
        self.request, self.capture, self.space, self.structure = request, capture, space, space.structure
        self.graph, self.blocks = self.structure.graph, self.structure.blocks
        self.cluster, self.layout = self.request.cluster, self.request.layout
        self.cp, self.ep = capture.sizes.context_ranks, capture.sizes.expert_ranks
        levels = recompute_levels() if self.graph.differentiable else ("none",)
        if offloads_activations(self.layout.offload) and len(levels) > 1:  # see `with_activations_on_host`
            levels = levels[-1:] if request.compiled else levels[1:]
        self.levels = (self.layout.recompute,) if self.layout.recompute else levels
        self._cost_graphs: dict[object, CostGraph] = {}

    @classmethod
    def of(cls, request: SearchRequest, capture: Capture, blocks: Sequence[Block]) -> "SearchContext":
        return cls(request, capture, ShardingSpace(BlockStructure(request, capture, blocks), capture.sizes))

    def with_ranks(self, cp: int, ep: int) -> "SearchContext":
        """The same search, with each row shared among `cp` ranks, and the experts divided among `ep`."""
        if (cp, ep) == (self.cp, self.ep):
            return self
        capture = self.capture.unsplit.with_ranks(cp, ep)
        if cp != self.cp:
            return SearchContext.of(self.request, capture, self.structure.same_blocks_in(capture.graph))
        both_divide = ep > 1 and self.ep > 1
        space = self.space if both_divide else ShardingSpace(self.structure, capture.sizes)
        return SearchContext(self.request, capture, space)

    def with_pins(self, **pins: Any) -> "SearchContext":
        """Of a layout's, that leave the shardings' space as it is."""
        request = dataclasses.replace(self.request, layout=dataclasses.replace(self.layout, **pins))
        return SearchContext(request, self.capture, self.space)

    def repriced(self, cluster: Cluster, compiled: bool) -> "SearchContext":
        """The same choices, so that a draft holds in both. The cluster may differ only in its links."""
        request = dataclasses.replace(self.request, cluster=cluster, compiled=compiled)
        return SearchContext(request, self.capture, self.space)

    @cached_method
    def _axes(self, tp: int, rows: int) -> dict[AxisName, Group]:
        # Operators use the data axis only where rows interact, and then there is one microbatch.
        whole_batch = self.capture.whole_batch
        dp = -(-self.capture.sizes(BATCH_ROWS) // rows) if whole_batch.mixing or whole_batch.joined else 1
        nodes = self.cluster.nodes_of(self.ep)
        return {
            "model": Group.of(self.cluster, tp, stride=1),
            "context": Group.of(self.cluster, self.cp, stride=tp),
            "expert": Group.of(self.cluster, self.ep, stride=1),
            "expert, across nodes": Group.of(self.cluster, nodes, stride=self.ep // nodes),
            "expert, within a node": Group.of(self.cluster, self.ep // nodes, stride=1),
            "data": Group.of(self.cluster, min(dp, self.cluster.devices), stride=tp * self.cp),
        }

    @cached_method
    def _price_key(self, tp: int, rows: int) -> object:
        """Equal where operators cost the same, but for those that use the expert axis."""
        used = (group for axis, group in self._axes(tp, rows).items() if not axis.startswith("expert"))
        return rows, self.request.compiled, *(group if group.ranks > 1 else None for group in used)

    @cached_method
    def operator_costs(self, tp: int, rows: int) -> OperatorCosts:
        structure, compiled = self.structure, self.request.compiled
        return OperatorCosts(
            self.graph,
            self.capture.sizes.with_rows(rows),
            self.cluster.device,
            axes=self._axes(tp, rows),
            profile_of=functools.cache(functools.partial(structure.profiles.of, rows=rows)),
            is_view=(lambda operator: operator.is_view) if compiled else structure.is_view,
            first_alike=(lambda operator: operator) if compiled else structure.first_alike,
            priced=structure.priced[self._price_key(tp, rows)],
            moved=self.request.moved(tp),
        )

    @cached_method
    def _parameter_costs(self, config: SubmeshConfig, is_divided: bool) -> ParameterCosts:
        inner, shards = (config.ep, config.expert_shards) if is_divided else (config.tp, config.shards)
        return ParameterCosts(
            self.cluster,
            shards=Group.of(self.cluster, shards, stride=inner),
            replicas=Group.of(self.cluster, config.dp * config.tp // inner // shards, stride=shards * inner),
            model_axis=Group.of(self.cluster, config.tp, stride=1),
            zero=effective_zero(config.zero, shards, config.offload),
            has_backward=bool(self.graph.differentiable),
            steps_per_update=self.request.steps_per_update,
            is_on_host=offloads_state(config.offload),
        )

    def whole_block(self, cost: Cost, config: SubmeshConfig) -> Cost:
        """From the sum of a block's parts."""
        if not offloads_activations(config.offload):
            return cost.with_host()
        return with_activations_on_host(cost.with_host(), self.cluster, self.levels[-1], self.request.compiled)

    def operator_cost_graph(self, block: Block, tp: int, rows: int) -> CostGraph:
        """The block's cost graph, without what its parameters cost to hold."""
        key = (self.space.identity(block, tp), self._price_key(tp, rows))
        if key not in self._cost_graphs:
            costs, known = self.operator_costs(tp, rows), self.space.first_priced.get(key)
            builder = CostGraphBuilder(costs, block, self.space.strategies_on(tp), self.request.compiled)
            self._cost_graphs[key] = builder.repriced(known) if known else builder.build()
            self.space.first_priced.setdefault(key, self._cost_graphs[key])
        return self._cost_graphs[key]

    def cost_graph(self, block: Block, config: SubmeshConfig) -> CostGraph:
        """The same with the block's own parameters. One that other blocks use too is priced once, for the stage."""
        key = (self.space.identity(block, config.tp), config)
        if key not in self._cost_graphs:
            operators = self.operator_cost_graph(block, config.tp, config.rows)
            choices = list(operators.choices)
            for at in self.structure.own_ports(block):
                choices[at] = [o._replace(cost=self.port_cost(block, at, o.name, config)) for o in choices[at]]
            self._cost_graphs[key] = dataclasses.replace(operators, choices=choices)
        return self._cost_graphs[key]

    def port_cost(self, block: Block, at: int, shard_type: ShardType, config: SubmeshConfig) -> Cost:
        """The first parameter of an FSDP unit bears the start-up of the collectives that they share."""
        config, is_divided = config.for_any_rows, shard_type == DIVIDED
        cost = self.parameter_cost(block.inputs[at], shard_type, config)
        is_first = at in self._first_ports(block, config.effective_zero == 3)
        return cost + self._parameter_costs(config, is_divided).block_cost if is_first else cost

    @cached_method
    def _first_ports(self, block: Block, lends: bool) -> set[int]:
        def unit(value: Value) -> object:
            return value in self.space.divided, lends and self.graph.lent.get(value)

        firsts: dict[object, int] = {}
        return {firsts.setdefault(unit(block.inputs[at]), at) for at in self.structure.own_ports(block)}

    @cached_method
    def parameter_cost(self, value: Value, shard_type: ShardType, config: SubmeshConfig) -> Cost:
        costs = self._parameter_costs(config.for_any_rows, shard_type == DIVIDED)
        size = self.request.element_bytes[self.graph.parameter_names[value]]
        if shard_type == WHOLE_FOR_A_STEP:
            elements = math.prod(self.capture.sizes.shape(value))
            return self.parameter_cost(value, split(0), config) + costs.whole_for_a_step(size, elements)
        cost = costs.cost(
            size,
            elements=math.prod(self.operator_costs(config.tp, 1).local(value, shard_type).shape),
            is_trained=value in self.graph.differentiable,
            shard_type=shard_type,
            is_shared=value in self.structure.shared,
        )
        if lent := self.graph.lent.get(value):
            return costs.lent(cost, lent.share)
        return cost if value in self.structure.users else Cost(parameters=cost.parameters, on_host=cost.on_host)
