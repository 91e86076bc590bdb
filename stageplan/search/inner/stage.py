"""States the sharding problem of one stage, and reads what any answer to it costs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stageplan.cost.collectives import Group
from stageplan.cost.cost import Cost, total
from stageplan.cost.cost_graph import End, Link, Menu, Option
from stageplan.cost.memory import StageCosts
from stageplan.ir.graph import Value
from stageplan.plan.plan import BlockPlan, Collective, Sharding
from stageplan.search.context import Catalog, Setting
from stageplan.search.inner.problem import Answer, Part, Problem
from stageplan.sharding.types import INVARIANT, Move, ShardType, split_dim, wire_type

Picks = Mapping[int, Sequence[int]]
"""A sharding for each identity of block: the option taken at each choice of its menu."""


@dataclass(frozen=True)
class StageSpec:
    blocks: range
    setting: Setting
    reshapes: tuple[bool, bool] = (False, False)
    """Whether the submesh before, and the one after, has another shape."""


class StageProblem:
    """Equal blocks become one part, and the ports at which one value leaves and enters blocks become one choice."""

    def __init__(self, catalog: Catalog, spec: StageSpec) -> None:
        self._catalog, self.spec = catalog, spec
        self._pricer = catalog.pricer(spec.setting.tp, spec.setting.rows)
        self._blocks = [catalog.blocks[at] for at in spec.blocks]
        self._received, self._sent = catalog.crossing[spec.blocks.start], catalog.crossing[spec.blocks.stop]
        names = catalog.graph.parameter_names
        self._dims = {catalog.graph.parameters[n]: dims for n, dims in catalog.pins(spec.setting.tp).dims.items()}

        identities = [catalog.identity(block, spec.setting.tp) for block in self._blocks]
        self.identities = list(dict.fromkeys(identities))
        self._part_of = list(map(self.identities.index, identities))
        self._firsts = [self._blocks[self._part_of.index(part)] for part in range(len(self.identities))]
        self._choice_of = self._number_ports()
        used = dict.fromkeys(value for block in self._blocks for value in block.inputs if value in names)
        self._shared = [value for value in used if len(catalog.users[value]) > 1]
        self._idle = [value for at in spec.blocks for value in catalog.idle[at]]
        self._parameters = [*used, *self._idle]

    def _number_ports(self) -> dict[Value, int]:
        """The choice of each value that enters or leaves a block."""
        leaders: dict[Value, Value] = {}

        def leader(value: Value) -> Value:
            while leaders.setdefault(value, value) is not value:
                value = leaders[value]
            return value

        for block, part in zip(self._blocks, self._part_of):
            first = self._firsts[part]
            for value, twin in zip((*block.inputs, *block.outputs), (*first.inputs, *first.outputs)):
                leaders[leader(value)] = leader(twin)
        numbers: dict[Value, int] = {}
        return {value: numbers.setdefault(leader(value), len(numbers)) for value in list(leaders)}

    def _is_tied(self, parameter: Value) -> bool:
        """Whether another stage holds the parameter too."""
        return any(at not in self.spec.blocks for at in self._catalog.users[parameter])

    def wire(self, value: Value, side: int) -> ShardType:
        """The type in which a value is received (side 0) or sent (side 1)."""
        return INVARIANT if self.spec.reshapes[side] else wire_type(value, self.spec.setting.tp, self._pricer.sizes)

    def _wire_bytes(self, value: Value, side: int) -> int:
        if self.spec.reshapes[side]:
            return self._pricer.sizes.bytes(value) // self.spec.setting.tp
        return self._pricer.local_bytes(value, self.wire(value, side))

    def _crossing_bytes(self, side: int, with_gradients_only: bool = False) -> int:
        needs = self._catalog.graph.differentiable
        values = (self._received, self._sent)[side]
        return sum(self._wire_bytes(value, side) for value in values if value in needs or not with_gradients_only)

    @cached_property
    def problem(self) -> Problem:
        catalog, spec = self._catalog, self.spec
        ports = {choice: value for value, choice in self._choice_of.items()}
        allowed = [self._allowed(ports[choice]) for choice in range(len(ports))]

        def new_choices(menu: Menu, first: int) -> list[int]:
            allowed.extend(list(range(len(options))) for options in menu.choices[first:])
            return list(range(len(allowed) - len(menu.choices) + first, len(allowed)))

        parts = []
        for part, block in enumerate(self._firsts):
            menu, count = catalog.menu(block, spec.setting), self._part_of.count(part)
            choices = [self._choice_of[value] for value in (*block.inputs, *block.outputs)]
            parts.append(Part(menu, choices + new_choices(menu, len(choices)), count, catalog.levels))
        values = [v for v in dict.fromkeys((*self._shared, *self._received, *self._sent)) if v in self._choice_of]
        menu = self._between_blocks(values)
        parts.append(Part(menu, [self._choice_of[value] for value in values] + new_choices(menu, len(values))))
        return Problem(allowed, parts, overlap=catalog.cluster.device.overlap)

    def answer(self, picks: Picks, levels: Sequence[str] = ()) -> Answer:
        """`levels` are the blocks' recomputation."""
        chosen = [0] * len(self.problem.allowed)
        for identity, part in zip(self.identities, self.problem.parts):
            for choice, pick in zip(part.choices, picks[identity]):
                chosen[choice] = pick
        counts: list[Counter[str]] = [Counter() for _ in self.identities]
        for at, level in zip(self._part_of, levels):
            counts[at][level] += 1
        return Answer(chosen, [*counts, {"none": 1}])

    def picks(self, answer: Answer) -> Picks:
        parts = zip(self.identities, self.problem.parts)
        return {identity: tuple(answer.picks[choice] for choice in part.choices) for identity, part in parts}

    def allowed_with_ties_as_in(self, answer: Answer) -> list[Sequence[int]]:
        """Copies of a tied parameter must be placed alike, so a stage that is solved alone leaves them as they are."""
        allowed = list(self.problem.allowed)
        for value in filter(self._is_tied, self._shared):
            choice, types = self._choice_of[value], self._pricer.port_types(value)
            dim = split_dim(types[answer.picks[choice]])
            allowed[choice] = [at for at in allowed[choice] if split_dim(types[at]) == dim]
        return allowed

    def costs(self, picks: Picks) -> StageCosts | None:
        """None if the picks need a conversion that does not exist."""
        problem, answer, holding = self.problem, self.answer(picks), self._catalog.holding(self.spec.setting)
        picked = [options for part in problem.parts if (options := problem.picked(part, answer)) is not None]
        if len(picked) < len(problem.parts):
            return None
        *each, fixed = (total(option.cost for option in options) for options in picked)
        is_cast = any(storage.compute != storage.summed for storage in self._catalog.storage.values())
        keeps_gradients = holding.zero > 1 or (holding.zero == 1 and is_cast)
        needs = [
            part.menu.peak_bytes([answer.picks[choice] for choice in part.choices], keeps_gradients)
            for part in problem.parts[:-1]
        ]
        peaks, fresh = np.reshape(needs, (-1, 2))[self._part_of].T  # another graph may leave the stage no blocks
        held = [
            part.menu.choices[at][answer.picks[choice]]
            for part in problem.parts
            for at, choice in enumerate(part.choices)
        ]
        return StageCosts(
            Cost(*np.reshape(each, (-1, len(fixed)))[self._part_of].T),
            peaks=peaks + self._waiting_bytes(answer) * (holding.zero < 2),
            fresh=fresh,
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
        for value in self._catalog.graph.differentiable.intersection(self._shared):
            users = [at - self.spec.blocks.start for at in self._catalog.users[value] if at in self.spec.blocks]
            shard_type = self._pricer.port_types(value)[answer.picks[self._choice_of[value]]]
            waiting[users[0] : users[-1]] += self._pricer.local_bytes(value, shard_type)
        return waiting

    def _allowed(self, value: Value) -> list[int]:
        types = self._pricer.port_types(value)
        return [
            at
            for at, shard_type in enumerate(types)
            if split_dim(shard_type) in self._dims.get(value, [split_dim(shard_type)])
        ]

    def _between_blocks(self, values: list[Value]) -> Menu:
        """The menu of what no block owns: shared and idle parameters, and the ways to and from the cuts."""
        catalog, pricer, setting = self._catalog, self._pricer, self.spec.setting
        choices = [[Option(t, self._shared_cost(v, t)) for t in pricer.port_types(v)] for v in values]
        fixed = [Cost(saved=catalog.derived_bytes(self._blocks, setting.rows))]
        fixed += [catalog.parameter_cost(value, INVARIANT, setting) for value in self._idle]
        links = []
        for value in dict.fromkeys((*self._received, *self._sent)):
            ends = [End(len(values), (self.wire(value, 0),))] if value in self._received else []
            if value in values:
                ends.append(End(values.index(value), pricer.port_types(value)))
            if value in self._sent:
                ends.append(End(len(values), (self.wire(value, 1),)))
                fixed.append(Cost(saved=self._wire_bytes(value, 1)))
            links.append(Link(ends[0], ends[1:]))
            pricer.price_link(links[-1], value)
        for side, crossing in enumerate((self._received, self._sent)):
            if self.spec.reshapes[side] and setting.tp > 1:
                regather = (Move.ALL_GATHER, Move.SLICE) if side == 0 else (Move.SLICE, Move.ALL_GATHER)
                fixed += [pricer.conversion(value, *regather).cost for value in crossing]
        return Menu([*choices, [Option("fixed", total(fixed))]], links, [])

    def _shared_cost(self, value: Value, shard_type: ShardType) -> Cost:
        if value not in self._shared:
            return Cost()
        catalog, setting = self._catalog, self.spec.setting
        cost = catalog.parameter_cost(value, shard_type, setting)
        if not self._is_tied(value):
            return cost
        copies = Group.of(catalog.cluster, 2, catalog.cluster.devices // 2)
        return total([cost, Cost(sums=copies.seconds(Move.ALL_REDUCE, cost.gradients))])

    def placements(self, answer: Answer) -> Mapping[str, int | None]:
        """The dimension that is split, for each parameter of the stage."""

        def dim(value: Value) -> int | None:
            if value not in self._choice_of:
                return self._dims.get(value, [None])[0]
            return split_dim(self._pricer.port_types(value)[answer.picks[self._choice_of[value]]])

        return {self._catalog.graph.parameter_names[value]: dim(value) for value in self._parameters}

    def shardings(self, answer: Answer) -> list[Sharding]:
        found = []
        for block, part in zip(self._firsts, self.problem.parts):
            options = self.problem.picked(part, answer) or []
            names, ports = [option.name for option in options], len(block.inputs) + len(block.outputs)
            issued = (dict(zip(Collective.model_fields, each)) for option in options for each in option.collectives)
            sharding = Sharding(
                inputs=names[: len(block.inputs)],
                outputs=names[len(block.inputs) : ports],
                strategies=names[ports : len(part.choices)],
                collectives=list(map(Collective.model_validate, issued)),
            )
            found.append(sharding)
        return found

    def blocks(self, levels: Sequence[str]) -> list[BlockPlan]:
        return [
            BlockPlan(name=block.name, sharding=part, recompute=level != "none", selective=level == "selective")
            for block, part, level in zip(self._blocks, self._part_of, levels)
        ]

    def received(self) -> list[ShardType]:
        return [self.wire(value, 0) for value in self._received]
