"""Makes fused projections splittable by heads.

A projection whose output is cut into query, key and value (or gate and up) holds its output features part by part,
so an even split would give one rank all the queries. Held group by group instead, with a slice of every part in each
group, any run of groups is a projection of the same form. The weight keeps its name and shape; only the order of its
features changes, in stages that have a model axis.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from stageplan.ir import Builder, Graph, Operator, Trait, Value, aten
from stageplan.ir.builder import Replacement, rewrite
from stageplan.ir.values import symbols_in
from stageplan.sharding.places import Place, carry

_GROUPS_WITHOUT_HEADS = 48  # lets the model axis be any of 2, 3, 4, 6, 8, 12 or 16 wide


@dataclass(frozen=True)
class FusedOrder:
    """How the features along one dimension of a parameter are held."""

    dim: int
    parts: tuple[int, ...]
    groups: int

    def held(self, original: torch.Tensor) -> torch.Tensor:
        parts = [part.unflatten(self.dim, (self.groups, -1)) for part in original.split(self.parts, self.dim)]
        return torch.cat(parts, self.dim + 1).flatten(self.dim, self.dim + 1)

    def original(self, held: torch.Tensor) -> torch.Tensor:
        widths = [part // self.groups for part in self.parts]
        parts = held.unflatten(self.dim, (self.groups, -1)).split(widths, self.dim + 1)
        return torch.cat([part.flatten(self.dim, self.dim + 1) for part in parts], self.dim)


def original_order(held: torch.Tensor, order: FusedOrder) -> torch.Tensor:
    return order.original(held)


@dataclass(frozen=True)
class _Projection:
    fused: Value
    parts: tuple[Value, ...]
    orders: Mapping[str, FusedOrder]


def group_fused_projections(
    graph: Graph, fixed: Mapping[str, FusedOrder] | None
) -> tuple[Graph, Mapping[str, FusedOrder]]:
    """The graph for reordered parameters, and their orders: `fixed`, if an earlier graph has settled them."""
    found = [projection for value in graph.consumers if (projection := _projection(graph, value))]
    if fixed is not None:
        found = [p for p in found if all(fixed.get(name) == order for name, order in p.orders.items())]
    orders = {name: order for projection in found for name, order in projection.orders.items()}
    by_part = {part: projection for projection in found for part in projection.parts}
    used_otherwise = {graph.parameters[name]: order for name, order in (fixed or {}).items() if name not in orders}
    new_parts: dict[Value, Value] = {}

    def regroup(builder: Builder, operator: Operator) -> Replacement:
        def restored(value: Value) -> Value:
            if value not in used_otherwise:
                return value
            return builder.emit(original_order, value.shape, value.dtype, held=value, order=used_otherwise[value])

        if projection := by_part.get(operator.output):
            if operator.output not in new_parts:
                new_parts.update(zip(projection.parts, _split_groups(builder, operator.inputs[0], projection)))
            return [new_parts[part] for part in operator.outputs]
        if operator.is_a("reshape"):
            return builder.reshape(restored(operator.inputs[0]), operator.output.shape)
        if not used_otherwise.keys().isdisjoint(operator.inputs):
            return builder.add(operator.with_inputs(restored))
        return None

    return rewrite(graph, regroup), orders if fixed is None else fixed


def _split_groups(builder: Builder, fused: Value, projection: _Projection) -> list[Value]:
    order = next(iter(projection.orders.values()))
    leading, widths = (*fused.shape[:-1], order.groups), [part // order.groups for part in order.parts]
    grouped = builder.reshape(fused, (*leading, sum(widths)))
    outputs = tuple(Value((*leading, width), fused.dtype) for width in widths)
    args = {"self": grouped, "split_sizes": widths, "dim": len(leading)}
    builder.add(Operator(aten.split_with_sizes.default, args, outputs, builder.scope, returns_sequence=True))
    return [builder.reshape(output, part.shape) for output, part in zip(outputs, projection.parts)]


def _projection(graph: Graph, fused: Value) -> _Projection | None:
    parts = _parts(graph, fused) if fused in graph.producers else ()  # a parameter that is cut is no projection
    if not parts or not (features := _feature_dims(graph, fused, Place(fused.ndim - 1, 1, fused.shape[-1]))):
        return None
    widths = tuple(part.shape[-1] for part in parts)
    heads = [_heads(graph, part) for part in parts]
    groups = math.gcd(*heads) if all(heads) else math.gcd(*widths, _GROUPS_WITHOUT_HEADS)
    order = FusedOrder(0, widths, groups)
    orders = {name: dataclasses.replace(order, dim=dim) for name, dim in features.items()}
    return _Projection(fused, parts, orders) if groups > 1 else None


def _parts(graph: Graph, fused: Value) -> tuple[Value, ...]:
    """The values into which the last dimension is cut, if nothing else uses `fused`."""
    users = graph.users(fused)
    if not all(user.is_a("split_with_sizes", "slice") and user.args["dim"] in (-1, fused.ndim - 1) for user in users):
        return ()
    if fused in graph.results or symbols_in([value.shape[-1] for user in users for value in (fused, *user.outputs)]):
        return ()
    if len(users) == 1:
        return users[0].outputs if len(users[0].outputs) > 1 else ()
    if not all(user.is_a("slice", step=1) and isinstance(user.args["start"] or 0, int) for user in users):
        return ()
    starts = {user.output: (user.args["start"] or 0) % fused.shape[-1] for user in users}
    parts = sorted(starts, key=starts.__getitem__)
    edges = [0, *itertools.accumulate(part.shape[-1] for part in parts)]
    return tuple(parts) if edges == [*sorted(starts.values()), fused.shape[-1]] else ()


def _heads(graph: Graph, part: Value) -> int:
    """Into how many heads a part is reshaped, or 0."""
    user = graph.only_user(part)
    return user.output.shape[-2] if user and user.is_a("reshape") and user.output.shape[:-2] == part.shape[:-1] else 0


def _feature_dims(graph: Graph, value: Value, place: Place) -> dict[str, int] | None:
    """The parameter dimensions whose order is the order of the value's features. Nothing else may depend on it."""
    if value.shape[place.dim] != place.size:
        return None
    if value in graph.parameter_names:
        return {graph.parameter_names[value]: place.dim}
    # An adapter's scaled output may be added on, and a weight may be transposed.
    operator = graph.producers.maker(value, Trait.MATRIX_PRODUCT, Trait.COPY, "add", "mul", "permute")
    if not operator or not (places := carry(operator, {value: place})):
        return None
    found: dict[str, int] = {}
    for source in (each for each in operator.inputs if each in places):
        if not graph.only_user(source) or not (more := _feature_dims(graph, source, places[source])):
            return None
        found |= more
    return found
