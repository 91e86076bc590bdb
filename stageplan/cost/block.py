"""Writes a block's menu: prices each operator's strategies, and each value's conversions."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from stageplan.capture.markers import FunctionCall
from stageplan.cluster.cluster import Device
from stageplan.cost.collectives import Group
from stageplan.cost.cost import Cost
from stageplan.cost.cost_graph import CostGraph, Edge, Endpoint, Issued, Option, SavedTensor
from stageplan.cost.fusion import Fusion
from stageplan.cost.kernels import kernel_seconds, tiled_flops
from stageplan.cost.profiles import Profile
from stageplan.ir.blocks import Block
from stageplan.ir.graph import Graph, Operator, Sizes, Value
from stageplan.ir.operators import ATTENTION, MATRIX_PRODUCTS, deferrable_weight, is_product
from stageplan.sharding.strategies import Strategy
from stageplan.sharding.types import Move, ShardRange, ShardType, local_shape, split_dim
from stageplan.sharding.values import effective, moves, resting_types

_LOOKUPS = ("embedding", "index", "index_select", "gather")


@dataclass(frozen=True)
class CostGraphBuilder:
    """For one model axis and one microbatch size."""

    graph: Graph
    sizes: Sizes
    device: Device
    model_axis: Group
    strategies_of: Callable[[Operator], Sequence[Strategy]]
    profile_of: Callable[[Operator], Profile]
    is_view: Callable[[Operator], bool]
    unconverted: frozenset[Value]
    """Weights, and views of them, that must be used as they are held."""
    compiled: bool
    _known: dict[object, object] = field(default_factory=dict)

    def local_shape(self, value: Value, shard_type: ShardType) -> tuple[int, ...]:
        key = (value.shape, shard_type)
        if key not in self._known:
            self._known[key] = local_shape(value, shard_type, self.sizes, self.model_axis.ranks)
        return self._known[key]  # type: ignore[return-value]

    def local_bytes(self, value: Value, shard_type: ShardType) -> int:
        return math.prod(self.local_shape(value, shard_type)) * value.dtype.itemsize

    def port_types(self, value: Value) -> tuple[ShardType, ...]:
        return tuple(resting_types(self.graph, value, self.model_axis.ranks, self.sizes))

    def cost_graph(self, block: Block) -> CostGraph:
        graph, fusion = self.graph, Fusion(self.graph, block) if self.compiled else None
        choices: list[list[Option]] = []
        for value in (*block.inputs, *block.outputs):
            is_activation = value in block.inputs and value in graph.staged and value in graph.producers
            types = self.port_types(value)
            choices.append([Option(t, Cost(checkpoint=is_activation * self.local_bytes(value, t))) for t in types])
        edges = {value: Edge(Endpoint(at, self.port_types(value))) for at, value in enumerate(block.inputs)}

        ends: dict[Operator, list[Endpoint]] = {}
        recomputed = self._recomputed(block)
        for operator in block.operators:
            strategies, ends[operator] = self.strategies_of(operator), []
            for at, value in enumerate((*operator.inputs, *operator.outputs)):
                types = tuple(effective(graph, value, (*s.inputs, *s.outputs)[at]) for s in strategies)
                ends[operator].append(end := Endpoint(len(choices), types))
                if at < len(operator.inputs):
                    edges[value].targets.append(end)
                else:
                    edges[value] = Edge(end)
            choices.append([self._option(operator, s, operator in recomputed, fusion) for s in strategies])
        for at, value in enumerate(block.outputs, len(block.inputs)):
            edges[value].targets.append(Endpoint(at, self.port_types(value)))

        saved_tensors: dict[Value, SavedTensor] = {}
        saved_weights: set[Value] = set()
        for operator, at in self._saved(block, fusion):
            *_, base = chain = list(self._bases((*operator.inputs, *operator.outputs)[at], edges))
            if base in graph.parameter_names:
                saved_weights.update(chain)
            elif base in graph.staged:
                saved = saved_tensors.setdefault(base, SavedTensor(self.sizes.bytes(base)))
                saved.savers.append(ends[operator][at])
                if any(split_dim(shard_type) is not None for shard_type in ends[operator][at].types):
                    saved.split_bytes = saved.whole_bytes / self.model_axis.ranks
        for value, edge in edges.items():
            self.add_conversions(
                edge, value, value in saved_weights, not recomputed.isdisjoint(graph.consumers.get(value, ()))
            )
            edge.live_bytes = self._live_bytes(value, edge, edges, fusion)
        used = [edge for edge in edges.values() if edge.targets]
        return CostGraph(choices, used, list(saved_tensors.values()), len(block.inputs), len(block.outputs))

    def _recomputed(self, block: Block) -> set[Operator]:
        """Recomputation stops once it has all that backward needs, which is often before the last product."""
        for count in range(len(block.operators), 0, -1):
            operator = block.operators[count - 1]
            profile = self.profile_of(operator)
            if profile.saved or profile.own_saved_bytes:
                needs_results = profile.own_saved_bytes or max(profile.saved) >= len(operator.inputs)
                return set(block.operators[: count if needs_results else count - 1])
        return set()

    def _saved(self, block: Block, fusion: Fusion | None) -> Iterator[tuple[Operator, int]]:
        for operator in block.operators:
            profile = self.profile_of(operator)
            for at in sorted(
                profile.saved | ({0} if fusion and profile.own_saved_bytes and operator.inputs else set())
            ):
                yield from fusion.saved_instead(operator, at) if fusion else [(operator, at)]

    def _bases(self, value: Value, in_block: Mapping[Value, Edge]) -> Iterator[Value]:
        """The value, what it is a view of, and so on."""
        yield value
        producer = self.graph.producers.get(value)
        if producer and producer.inputs and producer.inputs[0] in in_block and self.is_view(producer):
            yield from self._bases(producer.inputs[0], in_block)

    def _live_bytes(
        self, value: Value, edge: Edge, edges: Mapping[Value, Edge], fusion: Fusion | None
    ) -> dict[ShardType, float]:
        """A value and a view of it overlap only at the viewing operator, so there the view counts for nothing."""
        producer = self.graph.producers.get(value)
        if not producer or value not in self.graph.staged or (fusion and not fusion.moves(producer, value)):
            return {}
        if [*self._bases(value, edges)][-1] in self.graph.parameter_names:
            return {}
        return {shard_type: self.local_bytes(value, shard_type) for pair in edge.conversions for shard_type in pair}

    def add_conversions(
        self, edge: Edge, value: Value, is_saved_weight: bool = False, is_recomputed: bool = False
    ) -> None:
        conversions = {}
        for made, used in sorted(edge.pairs()):
            pair = moves(self.graph, value, made, used)
            if pair is not None and (made == used or value not in self.unconverted):
                option = self.conversion(value, *pair, is_recomputed)
                if is_saved_weight and pair[0] != Move.NOTHING:  # the copy lives until backward
                    option = option._replace(cost=option.cost._replace(saved=self.local_bytes(value, used)))
                conversions[made, used] = option
        edge.conversions = conversions

    def conversion(self, value: Value, forward: Move, backward: Move, is_recomputed: bool = False) -> Option:
        whole_bytes = self.sizes.bytes(value)
        key = (whole_bytes, forward, backward, is_recomputed)
        if key not in self._known:
            there, back = (self._move_seconds(move, whole_bytes) for move in (forward, backward))
            again = there * is_recomputed
            cost = Cost(there, back, model_axis=there + back, full_recompute=again, selective_recompute=again)
            passes = (("forward", forward), ("backward", backward))
            issued = tuple((phase, move.value, whole_bytes) for phase, move in passes if move.communicates)
            self._known[key] = Option("conversion", cost, collectives=issued)
        return self._known[key]  # type: ignore[return-value]

    def _move_seconds(self, move: Move, whole_bytes: int) -> float:
        if move == Move.NOTHING:
            return 0.0
        copied_bytes = whole_bytes / (self.model_axis.ranks if move in (Move.SLICE, Move.ALL_TO_ALL) else 1)
        copy = kernel_seconds(self.device, 0, 2 * copied_bytes)
        return copy + (self.model_axis.seconds(move, whole_bytes) if move.communicates else 0)

    def _option(self, operator: Operator, strategy: Strategy, is_recomputed: bool, fusion: Fusion | None) -> Option:
        graph, profile, ranks = self.graph, self.profile_of(operator), self.model_axis.ranks
        tensors = list(zip((*operator.inputs, *operator.outputs), (*strategy.inputs, *strategy.outputs)))
        is_trained = not graph.differentiable.isdisjoint(operator.outputs)
        share = 1.0
        if strategy.extent is not None:
            share = ShardRange.of(self.sizes(strategy.extent), ranks, 0).size / self.sizes(strategy.extent)
        added_bytes = 0 if fusion else self._added_bytes(operator, tensors)
        adding = kernel_seconds(self.device, 0, 3 * added_bytes) if added_bytes else 0
        temporary_bytes = profile.temporary_bytes * share + added_bytes * bool(profile.backward_bytes)
        if self.is_view(operator):
            host = self.device.launch_microseconds * 1e-6 * (not self.device.multiprocessors and not fusion)
            again, backward = host * is_recomputed, host * is_trained
            if profile.backward_bytes and not fusion:  # as a slice's, which is as large as the whole
                backward = kernel_seconds(self.device, 0, profile.backward_bytes * share)
            alias_bytes = self.local_bytes(*tensors[-1]) * (operator.inputs[0] in graph.producers)
            cost = Cost(host, backward + adding, full_recompute=again, selective_recompute=again)
            return Option(strategy.name, cost, temporary_bytes - alias_bytes)
        is_fused = fusion is not None and operator in fusion.fused
        moved = [tensor for tensor in tensors if not fusion or fusion.moves(operator, tensor[0])]
        dtype = operator.autocast or operator.output.dtype
        weights = [t for t in tensors if t[0] in graph.parameter_names and t[0] in graph.differentiable]
        deferred = deferrable_weight(graph, operator) if not self.compiled else None

        weight = deferred = 0.0
        if operator.name in MATRIX_PRODUCTS and profile.forward_flops and len(operator.inputs) > 1:
            seconds = self._product_seconds(operator, tensors, profile.forward_flops * share)
            forward, backward = seconds.pop(len(tensors) - 1), sum(seconds.values()) * is_trained
            if deferred:
                weight = seconds[operator.inputs.index(deferred)]
                deferred = sum(self.local_bytes(*t) for t in tensors if t[0] not in graph.parameter_names)
        else:
            own_bytes = 0 if is_fused else profile.own_saved_bytes * share
            moved_bytes = sum(self.local_bytes(*tensor) for tensor in moved) + own_bytes
            gradient_bytes = sum(self.local_bytes(*tensor) for tensor in moved if tensor[0] in graph.differentiable)
            if operator.name in _LOOKUPS:  # these read only what they return
                moved_bytes = 2 * self.local_bytes(*tensors[-1])
            rate = share / (self.device.attention_share if operator.name == ATTENTION else 1)
            reads_again = bool(profile.saved or own_bytes or is_fused)
            backward_bytes = gradient_bytes + reads_again * moved_bytes
            if isinstance(operator.target, FunctionCall) or operator.name == ATTENTION:  # these may be many kernels
                moved_bytes = max(moved_bytes, profile.forward_bytes * share)
                backward_bytes = max(backward_bytes, profile.backward_bytes * share)
            forward = kernel_seconds(self.device, profile.forward_flops * rate, moved_bytes, dtype) * bool(moved)
            backward = kernel_seconds(self.device, profile.backward_flops * rate, backward_bytes, dtype)
            backward *= is_trained and bool(moved)

        issued: tuple[Issued, ...] = ()
        gather = 0.0
        if strategy.kernel and strategy.kernel.finish:
            elements = ranks * strategy.kernel.statistics * math.prod(self.sizes.shape(operator.output))
            issued = (("forward", Move.ALL_GATHER.value, elements * max(dtype.itemsize, 4)),)
            gather = self.model_axis.seconds(Move.ALL_GATHER, issued[0][2])
        own_saved_bytes = profile.own_saved_bytes * share * (not is_fused or operator.is_random)
        is_kept = is_product(operator)
        cost = Cost(
            forward + gather,
            backward + adding,
            weight=weight,
            model_axis=gather,
            full_recompute=(forward + gather) * is_recomputed,
            selective_recompute=(forward + gather) * (is_recomputed and not is_kept),
            saved=own_saved_bytes,
            products=is_kept
            * (is_recomputed or not self.compiled)
            * (self.local_bytes(*tensors[-1]) + own_saved_bytes),
            deferred=deferred,
        )
        workspace_bytes = own_saved_bytes if is_fused else temporary_bytes
        return Option(strategy.name, cost, workspace_bytes, issued, sum(self.local_bytes(*t) for t in weights))

    def _added_bytes(self, operator: Operator, tensors: Sequence[tuple[Value, ShardType]]) -> int:
        """Of its inputs' gradients, those that are added to one which a later user of the input has made."""
        graph = self.graph

        def passes_gradient(user: Operator) -> bool:
            return not graph.differentiable.isdisjoint(user.outputs)

        return passes_gradient(operator) * sum(
            self.local_bytes(value, shard_type)
            for value, shard_type in tensors[: len(operator.inputs)]
            if value in graph.differentiable
            and value not in graph.parameter_names
            and next(filter(passes_gradient, reversed(graph.consumers[value])), operator) is not operator
        )

    def _product_seconds(
        self, operator: Operator, tensors: Sequence[tuple[Value, ShardType]], flops: float
    ) -> dict[int, float]:
        """By position: the time of the product that gives the result, and of those that give the factors' gradients."""
        factors = [at for at, value in enumerate(operator.inputs) if value.ndim > 1][-2:] or [0, 1]
        if operator.name == "linear":
            factors = [0, 1]
        places = [*factors, len(tensors) - 1]
        moved_bytes = sum(self.local_bytes(*tensors[at]) for at in places)
        is_batched = all(tensors[at][0].ndim > 2 for at in places)
        dtype = operator.autocast or operator.output.dtype
        return {
            at: kernel_seconds(
                self.device,
                tiled_flops(self.device, flops, self.local_shape(*tensors[at]), is_batched),
                moved_bytes,
                dtype,
            )
            for at in places
            if at == places[-1] or tensors[at][0] in self.graph.differentiable
        }
