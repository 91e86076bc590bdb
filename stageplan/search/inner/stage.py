"""States the sharding problem of one stage, and reads what any answer to it costs."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from stageplan.cost.block import conversions_along
from stageplan.cost.collectives import Group
from stageplan.cost.cost import Cost, stacked, total
from stageplan.cost.cost_graph import CostGraph, Edge, Endpoint, Option
from stageplan.cost.memory import StageCosts
from stageplan.cost.sends import CutBytes
from stageplan.ir import Value
from stageplan.plan.stage import BlockPlan, Sharding
from stageplan.search.context import SearchContext, SubmeshConfig
from stageplan.search.inner.problem import Answer, BlockGroup, Problem
from stageplan.search.pins import Pins
from stageplan.sharding.types import INVARIANT, WHOLE_FOR_A_STEP, Move, ShardType, resting_dim, split_dim, type_at_cut

Picks = Mapping[int, Sequence[int]]
"""A sharding for each identity of block: the option taken at each choice of its cost graph."""


@dataclass(frozen=True)
class StageSpec:
    blocks: range
    config: SubmeshConfig
    reshapes: tuple[bool, bool] = (False, False)
    """Whether the submesh before, and the one after, has another shape."""


class StageProblem:
    """Equal blocks become one group, and the ports at which one value leaves and enters blocks become one choice."""

    def __init__(self, context: SearchContext, spec: StageSpec, pins: Pins | None = None) -> None:
        """`pins` replace the layout's."""
        self._context, self._structure, self.spec = context, context.structure, spec
        self._pins = pins or context.space.pins(spec.config.tp)
        self._costs = context.operator_costs(spec.config.tp, spec.config.rows)
        self._blocks = [context.blocks[at] for at in spec.blocks]
        self._received = self._structure.crossing[spec.blocks.start]
        self._sent = self._structure.crossing[spec.blocks.stop]
        names = context.graph.parameter_names
        self._dims = {context.graph.parameters[n]: dims for n, dims in self._pins.dims.items()}

        identities = [context.space.identity(block, spec.config.tp) for block in self._blocks]
        self.identities = list(dict.fromkeys(identities))
        self._group_of = list(map(self.identities.index, identities))
        self._firsts = [self._blocks[self._group_of.index(group)] for group in range(len(self.identities))]
        self._choice_of = self._number_ports()
        used = dict.fromkeys(value for block in self._blocks for value in block.inputs if value in names)
        self._shared = [value for value in used if value in context.structure.shared]
        self._unused = [value for at in spec.blocks for value in context.structure.unused[at]]
        self._parameters = [*used, *self._unused]

    def _number_ports(self) -> dict[Value, int]:
        """The choice of each value that enters or leaves a block."""
        leaders: dict[Value, Value] = {}

        def leader(value: Value) -> Value:
            while leaders.setdefault(value, value) is not value:
                value = leaders[value]
            return value

        for block, group in zip(self._blocks, self._group_of):
            first = self._firsts[group]
            for value, in_first in zip((*block.inputs, *block.outputs), (*first.inputs, *first.outputs)):
                leaders[leader(value)] = leader(in_first)
        numbers: dict[Value, int] = {}
        return {value: numbers.setdefault(leader(value), len(numbers)) for value in list(leaders)}

    def _is_tied(self, parameter: Value) -> bool:
        """Whether another stage holds the parameter too."""
        return any(at not in self.spec.blocks for at in self._structure.users[parameter])

    def cut_type(self, value: Value, side: int) -> ShardType:
        """The type in which a value is received (side 0) or sent (side 1)."""
        is_whole = self.spec.reshapes[side] or (side and self.spec.blocks.stop == len(self._context.blocks))
        return INVARIANT if is_whole else type_at_cut(value, self.spec.config.tp, self._costs.sizes)

    def _cut_bytes(self, value: Value, side: int) -> int:
        if self.spec.reshapes[side]:
            return self._costs.sizes.bytes(value) // self.spec.config.tp
        return self._costs.local(value, self.cut_type(value, side)).bytes

    def _crossing_bytes(self, side: int) -> CutBytes:
        sizes = {value: self._cut_bytes(value, side) for value in (self._received, self._sent)[side]}
        needs = self._context.graph.differentiable
        return CutBytes(sum(sizes.values()), sum(size for value, size in sizes.items() if value in needs))

    @cached_property
    def problem(self) -> Problem:
        context = self._context
        ports = {choice: value for value, choice in self._choice_of.items()}
        allowed = [self._allowed(ports[choice]) for choice in range(len(ports))]

        def group(cost_graph: CostGraph, ports: Sequence[Value], count: int, levels: Sequence[str]) -> BlockGroup:
            """The choices after the ports are the group's own."""
            first = len(allowed)
            allowed.extend(list(range(len(options))) for options in cost_graph.choices[len(ports) :])
            choices = [*map(self._choice_of.__getitem__, ports), *range(first, len(allowed))]
            return BlockGroup(cost_graph.without_conversions_of(self._pins.unconverted), choices, count, levels)

        groups = []
        for at, block in enumerate(self._firsts):
            cost_graph, count = context.cost_graph(block, self.spec.config), self._group_of.count(at)
            groups.append(group(cost_graph, (*block.inputs, *block.outputs), count, context.levels))
        values = [v for v in dict.fromkeys((*self._shared, *self._received, *self._sent)) if v in self._choice_of]
        groups.append(group(self._between_blocks(values), values, 1, ("none",)))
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
        return {identity: group.picks(answer) for identity, group in zip(self.identities, self.problem.groups)}

    def allowed_with_ties_as_in(self, answer: Answer) -> list[Sequence[int]]:
        """Copies of a tied parameter must be placed alike, so a stage that is solved alone leaves them as they are."""
        allowed = list(self.problem.allowed)
        for value in filter(self._is_tied, self._shared):
            choice, types = self._choice_of[value], self._costs.port_types(value)
            dim = split_dim(types[answer.picks[choice]])
            allowed[choice] = [at for at in allowed[choice] if split_dim(types[at]) == dim]
        return allowed

    def costs(self, picks: Picks) -> StageCosts | None:
        """None if the picks need a conversion that does not exist."""
        answer, zero = self.answer(picks), self.spec.config.effective_zero
        if (picked := self.problem.picked(answer)) is None:
            return None
        *each, fixed = (total(option.cost for option in options) for options in picked)
        each = [self._context.whole_block(cost, self.spec.config) for cost in each]
        is_cast = any(size.compute != size.summed for size in self._context.request.element_bytes.values())
        keeps_gradients = zero > 1 or (zero == 1 and is_cast)
        peaks = [
            group.cost_graph.peak_bytes(group.picks(answer), keeps_gradients, zero == 3)
            for group in self.problem.groups[:-1]
        ]
        # The shape is stated, since another graph may leave the stage no blocks.
        peak_bytes, gradient_bytes = np.reshape(peaks, (-1, 2))[self._group_of].T
        peak_bytes += max((cost.offloaded for cost in each), default=0)  # a neighbour's, on their way
        options = list(itertools.chain(*picked))
        issued = {collective.kind for option in options for collective in option.collectives}
        return StageCosts(
            Cost(stacked(each).terms[:, self._group_of]),
            peak_bytes=peak_bytes + self._waiting_bytes(answer) if zero < 2 else peak_bytes,
            gradient_bytes=gradient_bytes,
            fixed=fixed.with_host(),
            received=self._crossing_bytes(0),
            sent=self._crossing_bytes(1),
            largest_parameter_bytes=max(option.cost.gradients for option in options),
            has_all_to_all=any(kind.startswith(Move.ALL_TO_ALL.value) for kind in issued),
        )

    def _waiting_bytes(self, answer: Answer) -> np.ndarray:
        """For each block: a shared parameter's gradient waits in autograd from its last user's backward to its first's.

        From ZeRO-2 on, it counts as gathered.
        """
        waiting = np.zeros(len(self._blocks))
        for value in self._context.graph.differentiable.intersection(self._shared):
            users = [at - self.spec.blocks.start for at in self._structure.users[value] if at in self.spec.blocks]
            waiting[users[0] : users[-1]] += self._costs.local(value, self._port_type(value, answer)).bytes
        return waiting

    def _allowed(self, value: Value) -> list[int]:
        types = self._costs.port_types(value)
        return [
            at
            for at, shard_type in enumerate(types)
            if resting_dim(shard_type) in self._dims.get(value, [resting_dim(shard_type)])
            and not (shard_type == WHOLE_FOR_A_STEP and value in self._structure.shared)
        ]

    def _between_blocks(self, values: list[Value]) -> CostGraph:
        """What no block owns: shared and unused parameters, and the ways to and from the cuts."""
        context, costs, config = self._context, self._costs, self.spec.config
        choices = [[Option(t, self._shared_cost(v, t)) for t in costs.port_types(v)] for v in values]
        derived = {value for block in self._blocks for value in self._structure.derived_inputs(block)}
        fixed = [Cost(saved=sum(map(costs.sizes.bytes, derived)))]
        fixed += [context.parameter_cost(value, INVARIANT, config) for value in self._unused]
        edges = []
        for value in dict.fromkeys((*self._received, *self._sent)):
            ends = [Endpoint(len(values), (self.cut_type(value, 0),))] if value in self._received else []
            if value in values:
                ends.append(Endpoint(values.index(value), costs.port_types(value)))
            if value in self._sent:
                ends.append(Endpoint(len(values), (self.cut_type(value, 1),)))
                fixed.append(Cost(saved=self._cut_bytes(value, 1)))
            edges.append(Edge(value, ends[0], ends[1:]))
            edges[-1].conversions = conversions_along(costs, edges[-1])
        for side, crossing in enumerate((self._received, self._sent)):
            if self.spec.reshapes[side] and config.tp > 1:
                regather = (Move.ALL_GATHER, Move.SLICE) if side == 0 else (Move.SLICE, Move.ALL_GATHER)
                fixed += [costs.conversion(costs.sizes.bytes(value), *regather).cost for value in crossing]
        return CostGraph([*choices, [Option("fixed", total(fixed))]], edges, [])

    def _shared_cost(self, value: Value, shard_type: ShardType) -> Cost:
        if value not in self._shared:
            return Cost()
        context, config = self._context, self.spec.config
        cost = context.parameter_cost(value, shard_type, config)
        if not self._is_tied(value):
            return cost
        copies = Group.of(context.cluster, 2, context.cluster.devices // 2)
        return cost + Cost(late_sums=copies.seconds(Move.ALL_REDUCE, cost.gradients))

    def plan_fields(self, picks: Picks, levels: Sequence[str]) -> dict[str, Any]:
        """Those of a plan's `Stage` that say what it holds, and how that is sharded."""
        answer, names = self.answer(picks), self._context.graph.parameter_names
        blocks = zip(self._blocks, self._group_of, levels)
        return {
            "parameters": {names[value]: self._split_dim(value, answer) for value in self._parameters},
            "divided": [names[value] for value in self._parameters if value in self._context.space.divided],
            "blocks": [BlockPlan(name=block.name, sharding=group, level=level) for block, group, level in blocks],
            "shardings": self._shardings(answer),
            "received": [self.cut_type(value, 0) for value in self._received],
        }

    def _split_dim(self, parameter: Value, answer: Answer) -> int | None:
        if parameter not in self._choice_of:
            return self._dims.get(parameter, [None])[0]
        return resting_dim(self._port_type(parameter, answer))

    def _port_type(self, value: Value, answer: Answer) -> ShardType:
        return self._costs.port_types(value)[answer.picks[self._choice_of[value]]]

    def _shardings(self, answer: Answer) -> list[Sharding]:
        found = []
        for block, group, options in zip(self._firsts, self.problem.groups, self.problem.picked(answer) or ()):
            names, ports = [option.name for option in options], len(block.inputs) + len(block.outputs)
            sharding = Sharding(
                inputs=names[: len(block.inputs)],
                outputs=names[len(block.inputs) : ports],
                strategies=names[ports : len(group.choices)],
                collectives=[each for option in options for each in option.collectives],
                overlapped=[option.overlapped for option in options if option.overlapped],
            )
            found.append(sharding)
        return found
