"""There is one search for each `cp` and `ep`. This is what they share, worked out once and when first asked for.

| class            | is shared by the searches                                          |
|------------------|--------------------------------------------------------------------|
| `SearchRequest`  | all                                                                |
| `BlockStructure` | with one `cp`, and so with one graph                               |
| `ShardingSpace`  | with one `cp` that divide the experts, among however many ranks    |
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stageplan.caching import cached_method
from stageplan.capture.capture import Capture
from stageplan.cluster.cluster import Cluster
from stageplan.cost.cost_graph import CostGraph, Option
from stageplan.cost.kernels.profiles import Profiles
from stageplan.cost.kernels.views import views
from stageplan.cost.operator import surroundings
from stageplan.cost.parameters import ElementBytes
from stageplan.cost.sends import Sends
from stageplan.ir import Block, Graph, Operator, Sizes, Value
from stageplan.ir.blocks import BlockStarts, crossing_values
from stageplan.ir.values import BATCH_ROWS
from stageplan.passes.batch.tail import tail_bytes
from stageplan.plan.layout import Layout
from stageplan.plan.optimizers import OPTIMIZERS, OptimizerKind
from stageplan.plan.schedule import Schedule
from stageplan.plan.timeline import Timeline
from stageplan.search.pins import Pins, pins_for
from stageplan.sharding.places import Place
from stageplan.sharding.strategies import Strategy, offered_strategies
from stageplan.sharding.values import effective


@dataclass(frozen=True)
class SearchRequest:
    cluster: Cluster
    layout: Layout
    named_dims: Callable[[int], Mapping[str, int | None]]
    """Gives the placements that are pinned by name, on a model axis of a given width."""
    element_bytes: Mapping[str, ElementBytes]
    compiled: bool
    steps_per_update: int = 1
    generation_bytes: int = 0
    """What `generate` needs at the least, between steps."""
    variants: Sequence[str] | None = None
    """If they are pinned: a region takes one of these where it can, and else its plain kernel."""
    timeline: Callable[[Schedule], Timeline] = field(default_factory=lambda: functools.cache(Timeline))

    @cached_method
    def moved(self, tp: int) -> dict[object, Option]:
        """The conversions that have been priced on a model axis of that width."""
        return {}

    @cached_method
    def sends(self, schedule: Schedule) -> Sends:
        return Sends(self.cluster, schedule)


class BlockStructure:
    """How a graph's blocks hang together, however they are sharded."""

    def __init__(self, request: SearchRequest, capture: Capture, blocks: Sequence[Block]) -> None:
        self.request, self.graph, self.blocks = request, capture.graph, blocks
        self._capture, self._sizes, self._whole_batch = capture, capture.sizes, capture.whole_batch
        self.profiles = Profiles(self.graph, capture.sizes, request.cluster.device)
        self.priced: dict[object, dict[object, Any]] = defaultdict(dict)
        """Operators and conversions, by all that their prices depend on but the expert axis."""
        self._alike: dict[object, Operator] = {}
        self.crossing = crossing_values(self.graph, blocks)
        self._block_of = {operator: block for block in blocks for operator in block.operators}
        self.users: dict[Value, list[int]] = {}
        """The blocks that use each parameter."""
        for at, block in enumerate(blocks):
            for value in block.inputs:
                if value in self.graph.parameter_names:
                    self.users.setdefault(value, []).append(at)
        self.shared = {value: users for value, users in self.users.items() if len(users) > 1}
        self.unused: list[list[Value]] = [[] for _ in blocks]
        """For each block, the parameters that this graph never uses and that follow the block's own in the model."""
        at = 0
        for value in self.graph.parameters.values():
            if value in self.users:
                at = self.users[value][0]
            else:
                self.unused[at].append(value)

    @cached_method
    def same_blocks_in(self, other: Graph) -> list[Block]:
        return BlockStarts(other).blocks(block.name for block in self.blocks)

    def is_view(self, operator: Operator) -> bool:
        """Without `compile`, under which a block chooses its own strides."""
        block = self._block_of.get(operator)
        return operator in self._views(block) if block else operator.is_view

    @cached_method
    def _views(self, block: Block) -> set[Operator]:
        return views(block, self._sizes)

    @cached_method
    def first_alike(self, operator: Operator) -> Operator:
        """One operator stands for all with the same prices, unless it is compiled, and its neighbours decide those."""
        key = self.profiles.first_equal(operator), self.is_view(operator), surroundings(self.graph, operator)
        return self._alike.setdefault(key, operator)

    @cached_method
    def own_ports(self, block: Block) -> list[int]:
        """Which of a block's inputs are parameters that no other block uses."""
        return [at for at, value in enumerate(block.inputs) if len(self.users.get(value, ())) == 1]

    def can_change_shape(self, at: int) -> bool:
        """Whether the submeshes before and after block `at`'s start may differ in shape."""
        shared = any(users[0] < at <= users[-1] for users in self.shared.values())
        return not shared and all(self._whole_batch.row_dims.get(value) == Place(0) for value in self.crossing[at])

    def first_passes(self, schedule: Schedule) -> int:
        """How many microbatches also run forward beforehand, in a call or for a loss whose rows interact."""
        return schedule.microbatches if self.needs_all_outputs and not schedule.holds_all else 0

    @property
    def needs_all_outputs(self) -> bool:
        """Before any backward can begin."""
        whole_batch = self._whole_batch
        return bool(self.graph.differentiable if whole_batch.is_per_rank else whole_batch.seeds_from_tail)

    @functools.cached_property
    def optimizer(self) -> tuple[OptimizerKind, int]:
        """Its kind, and the bytes of the largest parameter that it updates."""
        sizes, parameters = self.request.element_bytes, self.graph.parameters
        trained = [
            (sizes[name].optimizer, sizes[name].stored * math.prod(parameters[name].shape))
            for name in self.graph.trained
        ]
        return max(trained, key=lambda each: each[1], default=(OPTIMIZERS["adamw"], 0))

    @functools.cached_property
    def tail_bytes(self) -> int:
        """What the last submesh needs for the loss on the whole batch."""
        tail = self._whole_batch.tail
        return tail_bytes(tail.operators, self._sizes) if tail else 0

    @functools.cached_property
    def own_output_bytes(self) -> int:
        """Of the outputs that a call gives each rank."""
        sizes = self._sizes.with_rows(-(-self._sizes(BATCH_ROWS) // self.request.cluster.devices))
        return sum(map(sizes.bytes, set(self.graph.ends))) if self._whole_batch.is_per_rank else 0

    @cached_method
    def batch_bytes(self, rows: int) -> int:
        """The buffers, and so many rows of the batch."""
        values, capture = (*self.graph.inputs.values(), *self.graph.buffers.values()), self._capture
        picture_bytes = capture.picture_bytes * (rows if capture.deals_pictures else self._sizes(BATCH_ROWS))
        return picture_bytes + sum(map(self._sizes.with_rows(rows).bytes, values))

    def derived_inputs(self, block: Block) -> list[Value]:
        """Those that are computed from the batch alone, as masks and rotary tables are."""
        return [value for value in block.inputs if value in self.graph.producers and value not in self.graph.staged]


class ShardingSpace:
    """The choices on the model axis: each operator's strategies, the pins, and which blocks have the same."""

    def __init__(self, structure: BlockStructure, sizes: Sizes) -> None:
        self.structure, self._request, self._graph, self._sizes = structure, structure.request, structure.graph, sizes
        self.divided = self._graph.divided if sizes.expert_ranks > 1 else frozenset()
        self.first_priced: dict[object, CostGraph] = {}
        """Each cost graph under the expert axis that needed it first. Others price only its routed operators."""
        self._numbers: dict[object, int] = {}

    def strategies_on(self, tp: int) -> Callable[[Operator], Sequence[Strategy]]:
        return lambda operator: self._strategies(self.structure.profiles.first_equal(operator), tp)

    @cached_method
    def _strategies(self, operator: Operator, tp: int) -> list[Strategy]:
        """Of those that come to the same, the first."""
        values, distinct = (*operator.inputs, *operator.outputs), {}
        for strategy in reversed(self._with_pinned_variants(offered_strategies(operator, tp, self._sizes))):
            types = (*strategy.inputs, *strategy.outputs)
            distinct[strategy.variant, tuple(effective(self._graph, *typed) for typed in zip(values, types))] = strategy
        return list(distinct.values())[::-1]

    def _with_pinned_variants(self, offered: Sequence[Strategy]) -> Sequence[Strategy]:
        if (pinned := self._request.variants) is None:
            return offered
        choices = ([each for each in offered if each.variant in names] for names in (pinned, {""}))
        return next(filter(None, choices), offered)

    @cached_method
    def pins(self, tp: int, split_weights: bool = False) -> Pins:
        """The layout's, with `split_weights` if either asks for that."""
        graph, named = self._graph, self._request.named_dims(tp)
        named = {name: dim for name, dim in named.items() if graph.parameters[name] not in self.divided}
        split_weights = split_weights or self._request.layout.split_weights
        return pins_for(graph, named, split_weights, tp, self._sizes, self.strategies_on(tp))

    def _number(self, key: object) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    @cached_method
    def identity(self, block: Block, tp: int) -> int:
        """Equal for blocks that have the same cost graph and the same pins."""
        pins, names = self.pins(tp), self._graph.parameter_names
        parameters = tuple(
            (pins.dims.get(names[value]), self._request.element_bytes[names[value]], value in self.structure.shared)
            for value in block.inputs
            if value in names
        )
        made = (value for operator in block.operators for value in operator.outputs)
        return self._number((block.kind, parameters, tuple(v in pins.unconverted for v in (*block.inputs, *made))))

    @cached_method
    def block_keys(self, tp: int) -> tuple[int, ...]:
        """A number for each block. Stages whose blocks have the same numbers have the same problem."""
        structure, needs, keys = self.structure, self._graph.differentiable, []
        for at, block in enumerate(structure.blocks):
            ports = {value: port for port, value in enumerate((*block.inputs, *block.outputs))}
            before = {value: place for place, value in enumerate(structure.crossing[at])}
            sides = tuple(
                tuple((v.shape, v.dtype, v in needs, ports.get(v), before.get(v)) for v in values)
                for values in structure.crossing[at : at + 2]
            )
            is_unique = structure.unused[at] or any(value in structure.shared for value in block.inputs)
            derived = tuple(structure.derived_inputs(block))
            keys.append(self._number((self.identity(block, tp), sides, derived, at if is_unique else None)))
        return tuple(keys)
