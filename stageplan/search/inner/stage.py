"""States the sharding problem of one stage, and reads what any answer to it costs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stageplan.cost.collectives import Group
from stageplan.cost.cost import Cost, total
from stageplan.cost.cost_graph import CostGraph, Edge, Endpoint, Option
from stageplan.cost.memory import StageCosts
from stageplan.ir.graph import Value
from stageplan.plan.plan import BlockPlan, Collective, Sharding
from stageplan.search.context import SearchContext, SubmeshConfig
from stageplan.search.inner.problem import Answer, BlockGroup, Problem
from stageplan.sharding.types import INVARIANT, Move, ShardType, split_dim, type_at_cut

Picks = Mapping[int, Sequence[int]]
"""A sharding for each identity of block: the option taken at each choice of its menu."""


@dataclass(frozen=True)
class StageSpec:
    blocks: range
    config: SubmeshConfig
    reshapes: tuple[bool, bool] = (False, False)
    """Whether the submesh before, and the one after, has another shape."""


class StageProblem:
    """Equal blocks become one part, and the ports at which one value leaves and enters blocks become one choice."""

    def __init__(self, context: SearchContext, spec: StageSpec) -> None:
        self._context, self.spec = context, spec
        self._builder = context.builder(spec.config.tp, spec.config.rows)
        self._blocks = [context.blocks[at] for at in spec.blocks]
        self._received, self._sent = context.crossing[spec.blocks.start], context.crossing[spec.blocks.stop]
        names = context.graph.parameter_names
        self._dims = {context.graph.parameters[n]: dims for n, dims in context.pins(spec.config.tp).dims.items()}

        identities = [context.identity(block, spec.config.tp) for block in self._blocks]
        self.identities = list(dict.fromkeys(identities))
        self._group_of = list(map(self.identities.index, identities))
        self._firsts = [self._blocks[self._group_of.index(group)] for group in range(len(self.identities))]
        self._choice_of = self._number_ports()
        used = dict.fromkeys(value for block in self._blocks for value in block.inputs if value in names)
        self._shared = [value for value in used if len(context.users[value]) > 1]
        self._idle = [value for at in spec.blocks for value in context.idle[at]]
        self._parameters = [*used, *self._idle]

    def _number_ports(self) -> dict[Value, int]:
        """The choice of each value that enters or leaves a block."""
        leaders: dict[Value, Value] = {}

        def leader(value: Value) -> Value:
            while leaders.setdefault(value, value) is not value:
                value = leaders[value]
            return value

        for block, group in zip(self._blocks, self._group_of):
            first = self._firsts[group]
            for value, twin in zip((*block.inputs, *block.outputs), (*first.inputs, *first.outputs)):
                leaders[leader(value)] = leader(twin)
        numbers: dict[Value, int] = {}
        return {value: numbers.setdefault(leader(value), len(numbers)) for value in list(leaders)}

    def _is_tied(self, parameter: Value) -> bool:
        """Whether another stage holds the parameter too."""
        return any(at not in self.spec.blocks for at in self._context.users[parameter])

    def cut_type(self, value: Value, side: int) -> ShardType:
        """The type in which a value is received (side 0) or sent (side 1)."""
        return INVARIANT if self.spec.reshapes[side] else type_at_cut(value, self.spec.config.tp, self._builder.sizes)

    def _cut_bytes(self, value: Value, side: int) -> int:
        if self.spec.reshapes[side]:
            return self._builder.sizes.bytes(value) // self.spec.config.tp
        return self._builder.local_bytes(value, self.cut_type(value, side))

    def _crossing_bytes(self, side: int, with_gradients_only: bool = False) -> int:
        needs = self._context.graph.differentiable
        values = (self._received, self._sent)[side]
        return sum(self._cut_bytes(value, side) for value in values if value in needs or not with_gradients_only)

    @cached_property
    def problem(self) -> Problem:
        context, spec = self._context, self.spec
        ports = {choice: value for value, choice in self._choice_of.items()}
        allowed = [self._allowed(ports[choice]) for choice in range(len(ports))]

        def new_choices(cost_graph: CostGraph, first: int) -> list[int]:
            allowed.extend(list(range(len(options))) for options in cost_graph.choices[first:])
            return list(range(len(allowed) - len(cost_graph.choices) + first, len(allowed)))

        groups = []
        for group, block in enumerate(self._firsts):
            cost_graph, count = context.cost_graph(block, spec.config), self._group_of.count(group)
            choices = [self._choice_of[value] for value in (*block.inputs, *block.outputs)]
            groups.append(
                BlockGroup(cost_graph, choices + new_choices(cost_graph, len(choices)), count, context.levels)
            )
        values = [v for v in dict.fromkeys((*self._shared, *self._received, *self._sent)) if v in self._choice_of]
        cost_graph = self._between_blocks(values)
        groups.append(
            BlockGroup(cost_graph, [self._choice_of[value] for value in values] + new_choices(cost_graph, len(values)))
        )
        return Problem(allowed, groups, overlap=context.cluster.device.overlap)

    def answer(self, picks: Picks, levels: Sequence[str] = ()) -> Answer:
        """`levels` are the blocks' recomputation."""
        chosen = [0] * len(self.problem.allowed)
        for identity, group in zip(self.identities, self.problem.groups):
            for choice, pick in zip(group.choices, picks[identity]):
                chosen[choice] = pick
        counts: list[Counter[str]] = [Counter() for _ in self.identities]
        for at, level in zip(self._group_of, levels):
            counts[at][level] += 1
        return Answer(chosen, [*counts, {"none": 1}])

    def picks(self, answer: Answer) -> Picks:
        groups = zip(self.identities, self.problem.groups)
        return {identity: tuple(answer.picks[choice] for choice in group.choices) for identity, group in groups}

    def allowed_with_ties_as_in(self, answer: Answer) -> list[Sequence[int]]:
        """Copies of a tied parameter must be placed alike, so a stage that is solved alone leaves them as they are."""
        allowed = list(self.problem.allowed)
        for value in filter(self._is_tied, self._shared):
            choice, types = self._choice_of[value], self._builder.port_types(value)
            dim = split_dim(types[answer.picks[choice]])
            allowed[choice] = [at for at in allowed[choice] if split_dim(types[at]) == dim]
        return allowed

    def costs(self, picks: Picks) -> StageCosts | None:
        """None if the picks need a conversion that does not exist."""
        problem, answer, parameter_costs = (
            self.problem,
            self.answer(picks),
            self._context.parameter_costs(self.spec.config),
        )
        picked = [options for group in problem.groups if (options := problem.picked(group, answer)) is not None]
        if len(picked) < len(problem.groups):
            return None
        *each, fixed = (total(option.cost for option in options) for options in picked)
        is_cast = any(
            element_bytes.compute != element_bytes.summed for element_bytes in self._context.element_bytes.values()
        )
        keeps_gradients = parameter_costs.zero > 1 or (parameter_costs.zero == 1 and is_cast)
        needs = [
            group.cost_graph.peak_bytes([answer.picks[choice] for choice in group.choices], keeps_gradients)
            for group in problem.groups[:-1]
        ]
        peaks, gradient_bytes = np.reshape(needs, (-1, 2))[
            self._group_of
        ].T  # another graph may leave the stage no blocks
        held = [
            group.cost_graph.choices[at][answer.picks[choice]]
            for group in problem.groups
            for at, choice in enumerate(group.choices)
        ]
        return StageCosts(
            Cost(*np.reshape(each, (-1, len(fixed)))[self._group_of].T),
            peaks=peaks + self._waiting_bytes(answer) * (parameter_costs.zero < 2),
            gradient_bytes=gradient_bytes,
            fixed=fixed,
            received_bytes=self._crossing_bytes(0),
            received_gradient_bytes=self._crossing_bytes(0, True),
            sent_bytes=self._crossing_bytes(1),
            sent_gradient_bytes=self._crossing_bytes(1, True),
            largest_parameter_bytes=max(option.cost.gradients for option in held),
        )

    def _waiting_bytes(self, answer: Answer) -> np.ndarray:
        """For each block: a shared parameter's gradient waits in autograd from its last user's backward to its first's.

        From ZeRO-2 on, it counts as gathered.
        """
        waiting = np.zeros(len(self._blocks))
        for value in self._context.graph.differentiable.intersection(self._shared):
            users = [at - self.spec.blocks.start for at in self._context.users[value] if at in self.spec.blocks]
            shard_type = self._builder.port_types(value)[answer.picks[self._choice_of[value]]]
            waiting[users[0] : users[-1]] += self._builder.local_bytes(value, shard_type)
        return waiting

    def _allowed(self, value: Value) -> list[int]:
        types = self._builder.port_types(value)
        return [
            at
            for at, shard_type in enumerate(types)
            if split_dim(shard_type) in self._dims.get(value, [split_dim(shard_type)])
        ]

    def _between_blocks(self, values: list[Value]) -> CostGraph:
        """The menu of what no block owns: shared and idle parameters, and the ways to and from the cuts."""
        context, builder, config = self._context, self._builder, self.spec.config
        choices = [[Option(t, self._shared_cost(v, t)) for t in builder.port_types(v)] for v in values]
        fixed = [Cost(saved=context.derived_bytes(self._blocks, config.rows))]
        fixed += [context.parameter_cost(value, INVARIANT, config) for value in self._idle]
        edges = []
        for value in dict.fromkeys((*self._received, *self._sent)):
            ends = [Endpoint(len(values), (self.cut_type(value, 0),))] if value in self._received else []
            if value in values:
                ends.append(Endpoint(values.index(value), builder.port_types(value)))
            if value in self._sent:
                ends.append(Endpoint(len(values), (self.cut_type(value, 1),)))
                fixed.append(Cost(saved=self._cut_bytes(value, 1)))
            edges.append(Edge(ends[0], ends[1:]))
            builder.add_conversions(edges[-1], value)
        for side, crossing in enumerate((self._received, self._sent)):
            if self.spec.reshapes[side] and config.tp > 1:
                regather = (Move.ALL_GATHER, Move.SLICE) if side == 0 else (Move.SLICE, Move.ALL_GATHER)
                fixed += [builder.conversion(value, *regather).cost for value in crossing]
        return CostGraph([*choices, [Option("fixed", total(fixed))]], edges, [])

    def _shared_cost(self, value: Value, shard_type: ShardType) -> Cost:
        if value not in self._shared:
            return Cost()
        context, config = self._context, self.spec.config
        cost = context.parameter_cost(value, shard_type, config)
        if not self._is_tied(value):
            return cost
        copies = Group.of(context.cluster, 2, context.cluster.devices // 2)
        return total([cost, Cost(late_sums=copies.seconds(Move.ALL_REDUCE, cost.gradients))])

    def placements(self, answer: Answer) -> Mapping[str, int | None]:
        """The dimension that is split, for each parameter of the stage."""

        def dim(value: Value) -> int | None:
            if value not in self._choice_of:
                return self._dims.get(value, [None])[0]
            return split_dim(self._builder.port_types(value)[answer.picks[self._choice_of[value]]])

        return {self._context.graph.parameter_names[value]: dim(value) for value in self._parameters}

    def shardings(self, answer: Answer) -> list[Sharding]:
        found = []
        for block, group in zip(self._firsts, self.problem.groups):
            options = self.problem.picked(group, answer) or []
            names, ports = [option.name for option in options], len(block.inputs) + len(block.outputs)
            issued = (dict(zip(Collective.model_fields, each)) for option in options for each in option.collectives)
            sharding = Sharding(
                inputs=names[: len(block.inputs)],
                outputs=names[len(block.inputs) : ports],
                strategies=names[ports : len(group.choices)],
                collectives=list(map(Collective.model_validate, issued)),
            )
            found.append(sharding)
        return found

    def blocks(self, levels: Sequence[str]) -> list[BlockPlan]:
        return [
            BlockPlan(name=block.name, sharding=group, recompute=level != "none", selective=level == "selective")
            for block, group, level in zip(self._blocks, self._group_of, levels)
        ]

    def received(self) -> list[ShardType]:
        return [self.cut_type(value, 0) for value in self._received]
