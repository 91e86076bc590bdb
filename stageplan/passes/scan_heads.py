"""Keeps the heads of a layer with a scan in sight, from its first projection to its last, so that `tp` can split them.

Such a layer convolves its queries, keys and values as one tensor, and cuts that afterwards. Cut before, they are the
parts of a fused projection like any other. And its norm flattens the heads into the tokens, which is undone.
"""

import dataclasses
from collections.abc import Sequence

from stageplan.ir import Builder, Graph, Operator, Trait, Value, aten
from stageplan.ir.builder import Replacement, rewrite
from stageplan.ir.patterns import is_along_last_dim
from stageplan.ir.values import Shape
from stageplan.sharding.places import Place, carry_to_outputs

_SPLIT = "split_with_sizes"


def expose_heads(graph: Graph) -> Graph:
    modules = {operator.scope for operator in graph.operators if operator.is_a(Trait.SCAN)}
    if not modules:
        return graph

    def cut_earlier(builder: Builder, operator: Operator) -> Replacement:
        if operator.is_a(_SPLIT) and operator.scope in modules and all(type(n) is int for n in _sizes_of(operator)):
            return _parts(builder, operator.inputs[0], operator.args["dim"], _sizes_of(operator))
        return None

    return _unflattened(_with_merged_splits(rewrite(graph, cut_earlier), modules))


def _sizes_of(split: Operator) -> list[int]:
    return list(split.args["split_sizes"])


def _split(builder: Builder, whole: Value, dim: int, sizes: Sequence[int]) -> Sequence[Value]:
    parts = tuple(Value((*whole.shape[:dim], size, *whole.shape[dim + 1 :]), whole.dtype) for size in sizes)
    args = {"self": whole, "split_sizes": list(sizes), "dim": dim}
    return builder.add(Operator(aten.split_with_sizes.default, args, parts, builder.scope, returns_sequence=True))


def _parts(builder: Builder, whole: Value, dim: int, sizes: Sequence[int]) -> Sequence[Value]:
    """Each is made from parts of the operands, as far back as the layer's own operators treat channels apart."""
    maker = builder.producers.get(whole)
    if not maker or maker.scope != builder.scope or maker.is_random:
        return _split(builder, whole, dim, sizes)
    if maker.is_a("cat") and [(each.shape[dim], each.dtype) for each in maker.inputs] == [
        (n, whole.dtype) for n in sizes
    ]:
        return maker.inputs
    is_per_channel = maker.is_a(Trait.ELEMENTWISE, "permute") or (
        maker.is_a(Trait.SCAN) and maker.target.kind.is_convolution
    )
    places = is_per_channel and carry_to_outputs(maker, {whole: Place(dim, 1, whole.shape[dim])})
    if not places:
        return _split(builder, whole, dim, sizes)
    cut = {value: _parts(builder, value, places[value].dim, sizes) for value in maker.inputs if value in places}
    parts = [Value(places[whole].resized(whole.shape, size), whole.dtype) for size in sizes]
    for part, *operands in zip(parts, *cut.values()):
        own = dict(zip(cut, operands))
        builder.add(dataclasses.replace(maker.with_inputs(lambda v: own.get(v, v)), outputs=(part,)))  # noqa: B023
    return parts


def _with_merged_splits(graph: Graph, modules: set[tuple[str, ...]]) -> Graph:
    """One split, where a part of one is only split further."""
    merged: dict[Value, Value] = {}

    def finest(part: Value, dim: int) -> Sequence[Value]:
        user = graph.only_user(part)
        return user.outputs if user and user.is_a(_SPLIT, dim=dim) else [part]

    def merge(builder: Builder, operator: Operator) -> Replacement:
        if not operator.is_a(_SPLIT) or operator.scope not in modules:
            return None
        dim = operator.args["dim"]
        parts = [each for part in operator.outputs for each in finest(part, dim)]
        if operator.output not in merged and len(parts) > len(operator.outputs):
            merged.update(zip(parts, _split(builder, operator.inputs[0], dim, [each.shape[dim] for each in parts])))
        return [merged.get(part, part) for part in operator.outputs] if merged.keys() & operator.outputs else None

    return rewrite(graph, merge)


def _unflattened(graph: Graph) -> Graph:
    """What is computed from a scan's flattened result, one vector at a time, is computed with the heads in place."""
    leading: dict[Value, Shape] = {}
    """The dimensions that each such value has in one."""
    twins: dict[Value, Value] = {}

    def with_heads(builder: Builder, flat: Value, dims: Shape) -> Value:
        maker = builder.producers.get(flat)
        if flat.ndim < 2 or flat.shape[0] == 1:  # it broadcasts
            return flat
        if not maker or not _is_per_vector(maker) or maker.scope[: len(builder.scope)] != builder.scope:
            return builder.reshape(flat, (*dims, flat.shape[1]))
        if flat not in twins:
            twin = maker.with_inputs(lambda value: with_heads(builder, value, dims))
            twins[flat] = Value((*dims, flat.shape[1]), flat.dtype)
            args = {**twin.args, "dim": [-1]} if maker.is_a(Trait.SUM) else twin.args
            builder.add(dataclasses.replace(twin, args=args, outputs=(twins[flat],)))
        return twins[flat]

    def unflatten(builder: Builder, operator: Operator) -> Replacement:
        output, known = operator.output, [leading[value] for value in operator.inputs if value in leading]
        if known and operator.is_a("reshape"):
            return builder.reshape(with_heads(builder, operator.inputs[0], known[0]), output.shape)
        if known and _is_per_vector(operator):
            leading[output] = known[0]
        scan = operator.is_a("reshape") and builder.producers.maker(operator.inputs[0], Trait.SCAN)
        if scan and output.ndim == 2 and output.shape[1:] == scan.output.shape[3:]:
            leading[output] = scan.output.shape[:3]
        return None

    return rewrite(graph, unflatten)


def _is_per_vector(operator: Operator) -> bool:
    is_mean = operator.is_a(Trait.SUM, keepdim=True) and is_along_last_dim(operator)
    is_elementwise = operator.is_a(Trait.ELEMENTWISE) and len(operator.outputs) == 1 and not operator.is_random
    return operator.output.ndim == 2 and (is_mean or is_elementwise)
