"""Builds a block's cost graph: its operators' strategies, its values' conversions, and what backward keeps."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

from stageplan.cost.cost import Cost
from stageplan.cost.cost_graph import Conversions, CostGraph, Edge, Endpoint, Option, SavedTensor
from stageplan.cost.kernels.fusion import Fusion
from stageplan.cost.operator import OperatorCosts
from stageplan.cost.overlap import WithOverlaps
from stageplan.ir import Block, Operator, Trait, Value
from stageplan.regions.experts.shared import shared_experts
from stageplan.regions.overlap.match import LAYERS
from stageplan.sharding.strategies import Strategy
from stageplan.sharding.types import ShardType, is_kept_split
from stageplan.sharding.values import effective

StrategiesOf = Callable[[Operator], Sequence[Strategy]]


def _recomputed_operators(costs: OperatorCosts, block: Block) -> set[Operator]:
    """Recomputation stops once it has all that backward needs, which is often before the last product."""
    operators = block.operators
    for count in range(len(operators), 0, -1):
        profile = costs.profile_of(operators[count - 1])
        if profile.saved or profile.own_saved_bytes:
            needs_results = profile.own_saved_bytes or max(profile.saved) >= len(operators[count - 1].inputs)
            return set(operators[: count if needs_results else count - 1])
    return set()


def conversions_along(
    costs: OperatorCosts, edge: Edge, is_saved_weight: bool = False, is_recomputed: bool = False
) -> Conversions:
    used = frozenset().union(*(target.types for target in edge.targets))
    return costs.conversions(edge.value, frozenset(edge.source.types), used, is_saved_weight, is_recomputed)


class CostGraphBuilder:
    """For one block, and one use."""

    def __init__(self, costs: OperatorCosts, block: Block, strategies_of: StrategiesOf, compiled: bool) -> None:
        self._costs, self._graph, self._block, self._strategies_of = costs, costs.graph, block, strategies_of
        self._fusion = Fusion(costs.graph, block) if compiled else None
        self._recomputed = _recomputed_operators(costs, block)
        self._choices = [self._port_options(value) for value in (*block.inputs, *block.outputs)]
        self._edges = {v: Edge(v, Endpoint(at, costs.port_types(v))) for at, v in enumerate(block.inputs)}

    def repriced(self, known: CostGraph) -> CostGraph:
        """From the block's cost graph with the experts divided among other ranks, so that only routing differs."""
        choices = list(known.choices)
        for at, operator in enumerate(self._block.operators, known.inputs + known.outputs):
            if operator.is_a(Trait.ROUTED):
                choices[at] = self._options(operator)
        return dataclasses.replace(known, choices=choices, known={})

    def build(self) -> CostGraph:
        block, costs = self._block, self._costs
        endpoints = {operator: self._add(operator) for operator in block.operators}
        for at, value in enumerate(block.outputs, len(block.inputs)):
            self._edges[value].targets.append(Endpoint(at, costs.port_types(value)))
        saved_tensors, saved_weights = self._saved(endpoints)
        may_overlap = costs.tp > 1 and (costs.device.overlap or costs.axes["model"].idle_share)
        typical = CostGraph(self._choices, [], []).least if may_overlap else None
        for value, edge in self._edges.items():
            is_recomputed = not self._recomputed.isdisjoint(self._graph.consumers.get(value, ()))
            edge.conversions = conversions_along(costs, edge, value in saved_weights, is_recomputed)
            if typical and self._is_beside_a_layer(value):
                edge.conversions = WithOverlaps(costs, block, edge, is_recomputed, typical)
            edge.live_bytes = self._live_bytes(edge)
        edges = [edge for edge in self._edges.values() if edge.targets]
        return CostGraph(self._choices, edges, saved_tensors, len(block.inputs), len(block.outputs))

    def _is_beside_a_layer(self, value: Value) -> bool:
        neighbours = (self._graph.producers.get(value), *self._graph.consumers.get(value, ())[:1])
        return any(each and each.name in LAYERS for each in neighbours)

    def _port_options(self, value: Value) -> list[Option]:
        """A recomputed block keeps the activations that enter it."""
        costs, graph = self._costs, self._graph
        is_kept = value in self._block.inputs and value in graph.staged and value in graph.producers
        return [
            Option(kind, Cost(checkpoint=costs.local(value, kind).bytes if is_kept else 0))
            for kind in costs.port_types(value)
        ]

    def _options(self, operator: Operator) -> list[Option]:
        may_pause = operator.is_a(Trait.ROUTED) and self._costs.sizes.expert_ranks > 1 and not self._fusion
        beside = shared.beside if may_pause and (shared := shared_experts(self._block)) else ()
        strategies, is_recomputed = self._strategies_of(operator), operator in self._recomputed
        return self._costs.options(operator, strategies, is_recomputed, self._fusion, beside)

    def _add(self, operator: Operator) -> list[Endpoint]:
        """Add an operator's choice. Returns the endpoints of its inputs and then its outputs."""
        endpoints, strategies = [], self._strategies_of(operator)
        for at, value in enumerate((*operator.inputs, *operator.outputs)):
            types = tuple(effective(self._graph, value, (*s.inputs, *s.outputs)[at]) for s in strategies)
            endpoint = Endpoint(len(self._choices), types)
            endpoints.append(endpoint)
            if at < len(operator.inputs):
                self._edges[value].targets.append(endpoint)
            else:
                self._edges[value] = Edge(value, endpoint)
        self._choices.append(self._options(operator))
        return endpoints

    def _saved(self, endpoints: Mapping[Operator, Sequence[Endpoint]]) -> tuple[list[SavedTensor], set[Value]]:
        """The activations that backward needs, and the weights and views of weights that it needs."""
        activations: dict[Value, SavedTensor] = {}
        weights: set[Value] = set()
        for operator, at in self._saves():
            views = list(self._bases((*operator.inputs, *operator.outputs)[at]))
            base = views[-1]
            if base in self._graph.parameter_names:
                weights.update(views)
            elif base in self._graph.staged:
                saved = activations.setdefault(base, SavedTensor(self._costs.sizes.bytes(base)))
                saved.savers.append(endpoints[operator][at])
                if any(map(is_kept_split, endpoints[operator][at].types)):
                    saved.split_bytes = saved.whole_bytes / self._costs.tp
        return list(activations.values()), weights

    def _saves(self) -> Iterator[tuple[Operator, int]]:
        """Each saved tensor, as a position among an operator's inputs and outputs."""
        for operator in self._block.operators:
            profile = self._costs.profile_of(operator)
            if not self._fusion:
                yield from ((operator, at) for at in sorted(profile.saved))
                continue
            # What an operator saves of its own, a fused backward computes again from the first input.
            positions = profile.saved | {0} if profile.own_saved_bytes and operator.inputs else profile.saved
            for at in sorted(positions):
                yield from self._fusion.saved_instead(operator, at)

    def _bases(self, value: Value) -> Iterator[Value]:
        """The value, what it is a view of within the block, and so on."""
        yield value
        producer = self._graph.producers.get(value)
        if producer and producer.inputs and producer.inputs[0] in self._edges and self._costs.is_view(producer):
            yield from self._bases(producer.inputs[0])

    def _live_bytes(self, edge: Edge) -> dict[ShardType, float]:
        """Nothing for a weight or a view of one, for what follows from the batch, and inside a fused kernel."""
        graph, value = self._graph, edge.value
        producer = graph.producers.get(value)
        if not producer or value not in graph.staged or (self._fusion and not self._fusion.moves(producer, value)):
            return {}
        if [*self._bases(value)][-1] in graph.parameter_names:
            return {}
        return {kind: self._costs.local(value, kind).bytes for kind in set(itertools.chain(*edge.conversions))}
