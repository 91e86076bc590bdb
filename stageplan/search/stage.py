"""States the problem of one stage, and reads its answer back as a stage of a plan."""

from collections.abc import Mapping
from dataclasses import dataclass

from stageplan.cost.collectives import Group
from stageplan.cost.cost import Cost, total
from stageplan.graph.ir import Value
from stageplan.plan.plan import BlockPlan, Sharding, Stage
from stageplan.search.catalog import Catalog, Setting
from stageplan.search.menu import End, Link, Menu, Option
from stageplan.search.problem import Answer, Part, Price, Problem
from stageplan.sharding.types import INVARIANT, Move, ShardType, split_dim, wire_type


@dataclass(frozen=True)
class StageSpec:
    blocks: range
    setting: Setting
    microbatches: int
    in_flight: int
    reshapes: tuple[bool, bool] = (False, False)
    """Whether the submesh before, and the one after, has another shape."""
    dims: tuple[tuple[str, int | None], ...] = ()
    """Placements that other stages, or an earlier plan, have settled."""


class StageProblem:
    """Equal blocks become one part, and the ports at which one value leaves and enters blocks become one choice."""

    def __init__(self, catalog: Catalog, spec: StageSpec) -> None:
        self._catalog, self.spec = catalog, spec
        self._pricer = catalog.pricer(spec.setting.tp, spec.setting.rows)
        self._blocks = [catalog.blocks[at] for at in spec.blocks]
        self._received, self._sent = catalog.crossing[spec.blocks.start], catalog.crossing[spec.blocks.stop]
        names = catalog.graph.parameter_names
        settled = {name: (dim,) for name, dim in spec.dims}
        self._dims = {
            catalog.graph.parameters[n]: d for n, d in {**catalog.pins(spec.setting.tp).dims, **settled}.items()
        }

        kinds: dict[object, int] = {}
        self._part_of = [
            kinds.setdefault((catalog.identity(b, spec.setting.tp), *(self._dims.get(v) for v in b.inputs)), len(kinds))
            for b in self._blocks
        ]
        self._firsts = [self._blocks[self._part_of.index(part)] for part in range(len(kinds))]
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

    @property
    def key(self) -> object:
        """Equal for stages with the same problem, but for the microbatches in flight."""
        catalog, spec = self._catalog, self.spec
        parts = [
            (
                catalog.identity(b, spec.setting.tp),
                *((self._choice_of[v], self._dims.get(v)) for v in (*b.inputs, *b.outputs)),
            )
            for b in self._firsts
        ]
        edges = [
            tuple((v.shape, v.dtype, v in catalog.graph.differentiable, self._choice_of.get(v)) for v in values)
            for values in (self._received, self._sent, self._shared, self._idle)
        ]
        ties = tuple(self._is_tied(value) for value in self._shared)
        derived_bytes = catalog.derived_bytes(self._blocks, spec.setting.rows)
        return (
            *parts,
            *edges,
            ties,
            derived_bytes,
            tuple(self._part_of),
            spec.setting,
            spec.microbatches,
            spec.reshapes,
        )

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

    @property
    def received_bytes(self) -> int:
        return sum(self._wire_bytes(value, 0) for value in self._received)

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
            recomputed = {None: range(count + 1), "none": range(1), "full": range(count, count + 1)}[
                catalog.layout.recompute
            ]
            parts.append(Part(menu, choices + new_choices(menu, len(choices)), count, recomputed))
        values = [v for v in dict.fromkeys((*self._shared, *self._received, *self._sent)) if v in self._choice_of]
        menu = self._between_blocks(values)
        parts.append(Part(menu, [self._choice_of[value] for value in values] + new_choices(menu, len(values))))

        # The engine allocates a buffer for each microbatch's inputs, and for its outputs' gradients, all at once.
        returned_bytes = sum(
            self._wire_bytes(value, 1) for value in self._sent if value in catalog.graph.differentiable
        )
        buffer_bytes = spec.microbatches * (self.received_bytes + returned_bytes)
        buffer_bytes += catalog.batch_bytes(spec.setting.rows, spec.microbatches)
        return Problem(allowed, parts, spec.microbatches, catalog.cluster.device.overlap, spec.in_flight, buffer_bytes)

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
        return total([cost, Cost(update=copies.seconds(Move.ALL_REDUCE, cost.gradients))])

    def placements(self, answer: Answer) -> Mapping[str, int | None]:
        """The dimension that is split, for each parameter of the stage."""

        def dim(value: Value) -> int | None:
            if value not in self._choice_of:
                return self._dims.get(value, [None])[0]
            return split_dim(self._pricer.port_types(value)[answer.picks[self._choice_of[value]]])

        return {self._catalog.graph.parameter_names[value]: dim(value) for value in self._parameters}

    def stage(self, number: int, answer: Answer, price: Price) -> Stage:
        problem, setting = self.problem(), self.spec.setting
        shardings = []
        for block, part in zip(self._firsts, problem.parts):
            options = problem.picked(part, answer) or []
            names, ports = [option.name for option in options], len(block.inputs) + len(block.outputs)
            sharding = Sharding(
                inputs=names[: len(block.inputs)],
                outputs=names[len(block.inputs) : ports],
                strategies=names[ports : len(part.choices)],
                collectives=[collective for option in options for collective in option.collectives],
            )
            shardings.append(sharding)
        # The earlier of equal blocks are recomputed: by the time they replay, the later ones have been freed.
        blocks = [
            BlockPlan(
                name=block.name, sharding=part, recompute=self._part_of[:at].count(part) < answer.recomputed[part]
            )
            for at, (block, part) in enumerate(zip(self._blocks, self._part_of))
        ]
        devices = setting.dp * setting.tp
        return Stage(
            ranks=list(range(number * devices, (number + 1) * devices)),
            dp=setting.dp,
            tp=setting.tp,
            parameters=dict(self.placements(answer)),
            blocks=blocks,
            shardings=shardings,
            received=[self.wire(value, 0) for value in self._received],
            forward_seconds=price.forward_seconds,
            backward_seconds=price.backward_seconds,
            update_seconds=price.update_seconds,
            memory=price.memory,
        )
