"""What one operator costs under a strategy, and what one value costs to convert, on a rank of the model axis."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stageplan.caching import cached_method
from stageplan.cluster.cluster import Device
from stageplan.cost.collectives import Group
from stageplan.cost.cost import Cost
from stageplan.cost.cost_graph import Conversions, Option
from stageplan.cost.kernels.fusion import Fusion
from stageplan.cost.kernels.local_call import LocalCall, LocalTensor
from stageplan.cost.kernels.profiles import Profile, trained_operands
from stageplan.cost.pricing import kernel_seconds, price
from stageplan.ir import Graph, Operator, Region, Sizes, Trait, Value
from stageplan.ir.deferral import defers
from stageplan.ir.work import AxisName, Exchange, Kernels, Site, Work, WorkItem
from stageplan.plan.stage import Collective
from stageplan.sharding.strategies import Strategy
from stageplan.sharding.types import REGATHERED, Move, ShardRange, ShardType, local_shape
from stageplan.sharding.values import moves, resting_types

_ON_AXIS = {
    "model": "",
    "context": " on the context axis",
    "expert": " among the experts",
    "expert, across nodes": " among the experts' nodes",
    "expert, within a node": " among a node's experts",
    "data": " on the data axis",
}
"""Ends the kind of a collective in a plan."""
_LAYERS_OF_GRADIENTS = 3  # one layer's in 16 bits, and the float32 copy of the last one's that is still being reduced


@dataclass(frozen=True)
class OperatorCosts:
    """For one model axis and one microbatch size."""

    graph: Graph
    sizes: Sizes
    device: Device
    axes: Mapping[AxisName, Group]
    profile_of: Callable[[Operator], Profile]
    is_view: Callable[[Operator], bool]
    first_alike: Callable[[Operator], Operator]
    """Gives one that has the same price under each strategy."""
    priced: dict[object, Any]
    """What `options` and `conversions` have found. It holds for every width of the expert axis."""
    moved: dict[object, Option]
    """What `conversion` has found. It holds wherever the model axis is as wide."""
    _shapes: dict[object, tuple[int, ...]] = field(default_factory=dict)

    @property
    def tp(self) -> int:
        return self.axes["model"].ranks

    def local(self, value: Value, shard_type: ShardType) -> LocalTensor:
        if (shape := self._shapes.get(key := (value.shape, shard_type))) is None:
            shape = self._shapes[key] = local_shape(value, shard_type, self.sizes, self.tp)
        return LocalTensor(value, shape, math.prod(shape) * value.dtype.itemsize)

    @cached_method
    def port_types(self, value: Value) -> tuple[ShardType, ...]:
        return tuple(resting_types(self.graph, value, self.tp, self.sizes))

    def conversion(
        self, whole_bytes: int, forward: Move, backward: Move, is_recomputed: bool = False, regathers: bool = False
    ) -> Option:
        """If it `regathers`, the backward makes the forward move again, unless a recomputation has just done so."""
        if (key := (whole_bytes, forward, backward, is_recomputed, regathers)) not in self.moved:
            self.moved[key] = self._conversion(*key)
        return self.moved[key]

    def _conversion(
        self, whole_bytes: int, forward: Move, backward: Move, is_recomputed: bool, regathers: bool
    ) -> Option:
        backwards = [forward, backward] if regathers else [backward]
        work = Work(
            forward=[*self._move(forward, whole_bytes)],
            backward=[item for move in backwards for item in self._move(move, whole_bytes)],
            dispatches=(_dispatches(forward), sum(map(_dispatches, backwards))),
        )
        cost = price(work, self.device, self.axes, is_recomputed and not regathers)
        cost = cost.replace(model_axis=cost.forward + cost.backward, regathered=whole_bytes if regathers else 0)
        return Option("conversion", cost, collectives=tuple(collectives_of(work)))

    def conversions(
        self, value: Value, made: frozenset[ShardType], used: frozenset[ShardType], is_saved: bool, is_recomputed: bool
    ) -> Conversions:
        """For each pair of these types between which one exists. The copy that it makes of a weight may be saved."""
        key = value.shape, value.dtype, value in self.graph.differentiable, made, used, is_saved, is_recomputed
        if key not in self.priced:
            self.priced[key] = self._conversions(value, made, used, is_saved, is_recomputed)
        return self.priced[key]

    def _conversions(
        self, value: Value, made: frozenset[ShardType], used: frozenset[ShardType], is_saved: bool, is_recomputed: bool
    ) -> Conversions:
        conversions, whole_bytes = {}, self.sizes.bytes(value)
        for source, target in sorted(itertools.product(made, used)):
            if pair := moves(self.graph, value, source, target):
                is_free = pair == (Move.NOTHING, Move.NOTHING) and target != REGATHERED  # most are, and share one price
                option = self.conversion(0 if is_free else whole_bytes, *pair, is_recomputed, target == REGATHERED)
                if is_saved and pair[0] != Move.NOTHING:
                    option = option._replace(cost=option.cost.replace(saved=self.local(value, target).bytes))
                conversions[source, target] = option
        return conversions

    def _move(self, move: Move, whole_bytes: int) -> Iterator[WorkItem]:
        if move != Move.NOTHING:
            yield Kernels(moved_bytes=2 * whole_bytes / (self.tp if move in (Move.SLICE, Move.ALL_TO_ALL) else 1))
        if move.communicates:
            yield Exchange(move.value, whole_bytes, "model")

    def options(
        self,
        operator: Operator,
        strategies: Sequence[Strategy],
        is_recomputed: bool,
        fusion: Fusion | None,
        beside: Sequence[Operator] = (),
    ) -> list[Option]:
        """`is_recomputed` says whether the block's recomputation would reach it. A compiled block has a `fusion`.

        The operators `beside` it run in its pause.
        """
        expert_axis = operator.is_a(Trait.ROUTED) and self.axes["expert"]
        key = self.first_alike(operator), is_recomputed, expert_axis, *map(self.first_alike, beside)
        if key not in self.priced:
            self.priced[key] = [self._option(operator, each, is_recomputed, fusion, beside) for each in strategies]
        return self.priced[key]

    def _with_a_pause(self, work: Work, beside: Sequence[Operator]) -> Work:
        """They are taken to be split evenly, and in backward to defer their weights' gradients."""
        products = [operator for operator in beside if operator.is_a(Trait.MATRIX_PRODUCT)]
        flops = sum(self.profile_of(operator).forward_flops for operator in products) / self.tp
        made = [self.sizes.bytes(value) for each in beside if not self.is_view(each) for value in each.outputs]
        made_bytes = (sum(made) + max(made, default=0)) / self.tp  # in backward, one has a gradient coming and going
        return work._replace(beside=[Kernels(len(products), flops)], temporary_bytes=work.temporary_bytes + made_bytes)

    def _option(
        self,
        operator: Operator,
        strategy: Strategy,
        is_recomputed: bool,
        fusion: Fusion | None,
        beside: Sequence[Operator],
    ) -> Option:
        graph = self.graph
        tensors = list(map(self.local, (*operator.inputs, *operator.outputs), (*strategy.inputs, *strategy.outputs)))
        work = self._work(operator, strategy, tensors, fusion)
        if beside and not strategy.kernel:
            work = self._with_a_pause(work, beside)
        if strategy.kernel and strategy.kernel.finish:  # it gathers a few numbers for each element of its result
            count = self.tp * strategy.kernel.statistics * math.prod(self.sizes.shape(operator.output))
            itemsize = max((operator.autocast or operator.output.dtype).itemsize, 4)
            work = work._replace(forward=[Exchange("all-gather", count * itemsize, "model"), *work.forward])
        if work.deferred_bytes and (fusion or not defers(graph, operator)):
            work = work._replace(backward=[*work.backward, *work.deferred], deferred=(), deferred_bytes=0)
        if fusion and not is_recomputed:  # the compiler keeps only what backward needs
            work = work._replace(kept_bytes=0)
        cost = price(work, self.device, self.axes, is_recomputed, operator)

        workspace_bytes = work.temporary_bytes
        if not fusion and (added_bytes := sum(tensors[at].bytes for at in added_gradients(graph, operator))):
            cost += Cost(backward=kernel_seconds(self.device, 0, 3 * added_bytes))
            if self.profile_of(operator).backward_bytes or isinstance(operator.target, Region):
                workspace_bytes += added_bytes  # the gradient that is added is a new tensor
        if self.is_view(operator):
            return Option(strategy.name, cost, workspace_bytes)
        weights = [t for t in tensors if t.value in graph.parameter_names and t.value in graph.differentiable]
        lent = ((t.bytes, graph.lent[t.value].share) for t in weights if t.value in graph.lent)
        activations = (t for t in tensors if t.value in graph.producers and t.value in graph.staged)
        in_use = sum(t.bytes for t in activations if not fusion or fusion.moves(operator, t.value))
        return Option(
            strategy.name,
            cost,
            workspace_bytes,
            collectives=tuple(collectives_of(work)),
            weight_gradient_bytes=sum(weight.bytes for weight in weights),
            working_bytes=workspace_bytes + in_use,
            reduced_gradient_bytes=sum(size * max(1 - _LAYERS_OF_GRADIENTS * share, 0) for size, share in lent),
        )

    def _work(
        self, operator: Operator, strategy: Strategy, tensors: Sequence[LocalTensor], fusion: Fusion | None
    ) -> Work:
        on_cpu = self.device.kind == "cpu"
        if isinstance(operator.target, Region):
            site = Site(
                operator,
                self.sizes,
                shapes={name: tensor.shape for (name, _), tensor in zip(operator.operands, tensors)},
                trained=trained_operands(self.graph, operator),
                variant=strategy.variant,
                on_cpu=on_cpu,
                is_compiled=fusion is not None,
                has_grouped_kernel=self.device.has_grouped_kernel,
                expert_nodes=self.axes["expert, across nodes"].ranks,
            )
            work = operator.target.work(site)
            return work._replace(forward=self._needed(work.forward), backward=self._needed(work.backward))
        share = 1.0
        if strategy.extent is not None:
            extent = self.sizes(strategy.extent)
            share = ShardRange.of(extent, self.tp, 0).size / extent
        call = LocalCall(self.graph, operator, tensors, self.profile_of(operator), share, fusion)
        return call.view_work(on_cpu) if self.is_view(operator) else call.work()

    def _needed(self, items: Sequence[WorkItem]) -> list[WorkItem]:
        """A rank that is alone on an axis exchanges nothing there."""
        return [item for item in items if not isinstance(item, Exchange) or self.axes[item.axis].ranks > 1]


def added_gradients(graph: Graph, operator: Operator) -> list[int]:
    """Which of its inputs' gradients autograd adds to one that a later user of the input has made."""
    positions = []
    for at, value in enumerate(operator.inputs):
        if value in graph.differentiable and value not in graph.parameter_names:
            users = [user for user in graph.consumers[value] if not graph.differentiable.isdisjoint(user.outputs)]
            if operator in users[:-1]:
                positions.append(at)
    return positions


def surroundings(graph: Graph, operator: Operator) -> Hashable:
    """All that its price depends on, of its place in a graph that is not compiled."""
    values = (*operator.inputs, *operator.outputs)
    kinds = ((v in graph.parameter_names, v in graph.producers, v in graph.staged, graph.lent.get(v)) for v in values)
    return *kinds, *map(values.index, values), defers(graph, operator), *added_gradients(graph, operator)


def _dispatches(move: Move) -> int:
    """The host's time for a collective includes its copy."""
    return 0 if move == Move.NOTHING or move.communicates else 1


def collectives_of(work: Work) -> Iterator[Collective]:
    for phase in ("forward", "backward"):
        for item in getattr(work, phase):
            if isinstance(item, Exchange):
                yield Collective(phase=phase, kind=item.kind + _ON_AXIS[item.axis], bytes=item.whole_bytes)
