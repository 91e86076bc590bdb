"""Rewrites a graph for ranks that share each row's positions (`regions/positions.py`).

Positions are followed as rows are, by the sharding rules. What follows from the batch alone is computed whole, and a
rank takes its part where that meets a split value. Attention exchanges what it needs, and a sum over the positions is
added up over the ranks. Any other operator that mixes positions is reported, and runs on gathered inputs.

So a value without positions is the same on all ranks, the loss too. Each rank's backward starts from its share of the
loss, and their gradients add up to the whole.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import sympy
import torch

from stageplan.ir.builder import ANY_DEVICE, Builder, Replacement, rewrite
from stageplan.ir.custom_functions import has_linear_backward, has_own_backward
from stageplan.ir.graph import Graph
from stageplan.ir.operator import Operator, aten
from stageplan.ir.outputs import LOSS
from stageplan.ir.region import CONTEXT_AXIS
from stageplan.ir.traits import SDPA, Trait
from stageplan.ir.values import CONTEXT_RANKS, ROWS, Shape, Size, Sizes, Value, has_rows, plain, sum_dtype
from stageplan.regions.attention.match import Matcher, suits_region
from stageplan.regions.attention.region import Attention
from stageplan.regions.context import GatherPositions, SumOverContext
from stageplan.regions.positions import own_positions
from stageplan.sharding.relation import Relation
from stageplan.sharding.rules import relations_of
from stageplan.sharding.rules.reductions import reduced_dims


class SplitPositions(NamedTuple):
    graph: Graph
    mixing: str | None
    """Names the first operator on the way to the loss that needs them together, if one does."""
    splits_any: bool
    mixers: Sequence[Operator]
    """All that need them together."""

    @property
    def objection(self) -> str | None:
        """To a plan that splits them."""
        return self.mixing or (None if self.splits_any else "the model has no positions that it treats apart")


class _Place(NamedTuple):
    """Where a value has its positions: dimension `dim` runs over `outer × length × the rest`."""

    dim: int
    outer: Size
    length: Size


def attended_lengths(graph: Graph) -> list[Size]:
    calls = (operator for operator in graph.operators if operator.is_a(Trait.ATTENTION))
    return list(dict.fromkeys(call.output.shape[-2] for call in calls if call.output.shape[-2] != 1))


def split_positions(graph: Graph, sizes: Sizes) -> SplitPositions:
    matcher = Matcher(graph, sizes)

    def as_region(builder: Builder, call: Operator) -> Replacement:
        return matcher.as_region(builder, call) if call.name == SDPA and suits_region(call) else None

    splitter = _Splitter(rewrite(graph, as_region))
    split = splitter.split()
    ends = (end for end in graph.ends if end in graph.differentiable or end is graph.outputs.get(LOSS))
    needed = set(splitter.graph.ancestors(ends))
    mixing = (f"{op.describe()} mixes the positions of a row, or may" for op in splitter.mixing if op in needed)
    return SplitPositions(split, next(mixing, None), bool(splitter.places), splitter.mixing)


def _own_length(length: Size) -> Size:
    return 2 * sympy.ceiling(length / (2 * CONTEXT_RANKS))


@functools.lru_cache(maxsize=4096)
def _ratio(size: Size, other: Size) -> Size | None:
    """If it is a whole number for all sizes."""
    ratio = sympy.cancel(sympy.sympify(size) / other)
    return plain(ratio) if ratio.is_integer else None


@functools.lru_cache(maxsize=4096)
def _own_shape(shape: Shape, place: _Place) -> Shape:
    size = _ratio(shape[place.dim], place.length) * _own_length(place.length)
    return (*shape[: place.dim], size, *shape[place.dim + 1 :])


@functools.lru_cache(maxsize=4096)
def _after_reshape(before: Shape, after: Shape, place: _Place) -> _Place | None:
    ahead = math.prod(before[: place.dim]) * place.outer
    for dim, size in enumerate(after):
        if (outer := _ratio(ahead, math.prod(after[:dim]))) and _ratio(size, outer * place.length):
            return _Place(dim, outer, place.length)
    return None


class _Splitter:
    def __init__(self, graph: Graph) -> None:
        self.graph, self._builder = graph, Builder()
        sequences = (value.shape for value in graph.inputs.values() if value.ndim > 1 and ROWS in value.shape[:2])
        self._lengths = attended_lengths(graph) or [
            size for shape in sequences for size in shape[:2] if size not in (ROWS, 1)
        ]
        self.places: dict[Value, _Place] = {}
        self.mixing: list[Operator] = []
        self._parts: dict[tuple[Value, _Place], Value] = {}
        self._gathered: set[Value] = set()
        self._positions: dict[Size, tuple[Value, Value]] = {}

    def split(self) -> Graph:
        for operator in self.graph.operators:
            self._builder.scope = operator.scope
            if operator.output not in self.graph.staged:
                self._builder.add(operator)
            elif not self._add_split(operator):
                self._add_whole(operator)
        for value in (*self.graph.outputs.values(), *self.graph.updates.values()):
            self._gather(value)
        return self.graph.pruned(operators=tuple(self._builder.operators))

    def _add_whole(self, operator: Operator) -> None:
        is_custom = has_own_backward(operator) and operator.output in self.graph.differentiable
        is_layer = any(value in self.graph.parameter_names for value in operator.inputs)
        reads_rows = is_layer and any(map(self._is_sequence, operator.inputs))  # as a recurrent first layer does
        is_attention = operator.is_a(Trait.ATTENTION) and operator.output.shape[-2] != 1
        is_nonlinear = is_custom and not has_linear_backward(operator)  # its backward would get a share of the gradient
        if is_attention or is_nonlinear or reads_rows or not self.places.keys().isdisjoint(operator.inputs):
            self.mixing.append(operator)
        for value in operator.inputs:
            self._gather(value)
        self._builder.add(operator)

    def _is_sequence(self, value: Value) -> bool:
        return value.ndim > 2 and any({*value.shape[:2]} == {ROWS, length} for length in self._lengths)

    def _add_split(self, operator: Operator) -> bool:
        places = [self.places.get(value) for value in operator.inputs]
        if isinstance(operator.target, Attention):
            return self._add_attention(operator)
        if operator.name == "reshape" and (place := places[0]):
            after = _after_reshape(operator.inputs[0].shape, operator.output.shape, place)
            return bool(after and self._add(operator, places, [after], "shape"))
        if operator.name in ("sum", "mean") and (place := places[0]) and place.dim in reduced_dims(operator):
            return self._add_sum(operator, place)
        if not any(places) and not self._first_place(operator):
            return False
        return any(self._add_by_rule(operator, places, relation) for relation in relations_of(operator)[:1])

    def _first_place(self, operator: Operator) -> _Place | None:
        """Where a value is first split: it has rows, positions and more, as an embedding's result has."""
        shape = operator.output.shape
        for dim in (1, 0) if len(shape) > 2 and not operator.is_view else ():
            if shape[dim] in self._lengths and (has_rows(shape[1 - dim]) or (dim, shape[0], len(shape)) == (1, 1, 3)):
                return _Place(dim, 1, shape[dim])
        return None

    def _add_by_rule(self, operator: Operator, places: Sequence[_Place | None], relation: Relation) -> bool:
        carried = {(names[p.dim], p.outer, p.length) for names, p in zip(relation.inputs, places) if p}
        if not carried and (first := self._first_place(operator)):
            carried = {(relation.outputs[0][first.dim], first.outer, first.length)}
        factor, outer, length = carried.pop()
        if carried or factor is None or factor in relation.kernels or relation.multiple != 1:
            return False
        named = list(zip((*operator.inputs, *operator.outputs), (*relation.inputs, *relation.outputs)))
        if any(names.count(factor) > 1 for _, names in named) or any(factor not in each for each in relation.outputs):
            return False
        if len({value.shape[names.index(factor)] for value, names in named if factor in names}) > 1:
            return False
        found = [_Place(names.index(factor), outer, length) if factor in names else None for _, names in named]
        return self._add(
            operator, found[: len(places)], list(filter(None, found[len(places) :])), relation.shape_argument
        )

    def _add_attention(self, call: Operator) -> bool:
        places = [_Place(2, 1, value.shape[2]) for value in call.inputs[:3]]
        known = [self.places.get(value) for value in call.inputs]
        if not any(known) or any(known[3:]) or any(each not in (None, new) for each, new in zip(known, places)):
            return False
        on_axis = dataclasses.replace(call, args={**call.args, "axis": CONTEXT_AXIS})
        return self._add(on_axis, [*places, *known[3:]], places[:1], None)

    def _add(
        self, operator: Operator, taken: Sequence[_Place | None], made: Sequence[_Place], shape_argument: str | None
    ) -> bool:
        parts = iter([self._part(value, place) if place else value for value, place in zip(operator.inputs, taken)])
        outputs = tuple(Value(_own_shape(v.shape, place), v.dtype) for v, place in zip(operator.outputs, made))
        args = dict(operator.with_inputs(lambda _: next(parts)).args)
        if shape_argument:
            args[shape_argument] = list(outputs[0].shape)
        self._builder.add(dataclasses.replace(operator, args=args, outputs=outputs))
        self.places.update(zip(operator.outputs, made))
        self._parts.update(zip(zip(operator.outputs, made), outputs))
        return True

    def _add_sum(self, reduction: Operator, place: _Place) -> bool:
        builder, source, result = self._builder, reduction.inputs[0], reduction.output
        part, dims = self._unflattened(self._part(source, place), place, True), reduced_dims(reduction)
        is_real = builder.reshape(
            self._own_positions(place.length)[1], (*part.shape[place.dim + 1 :][:1], *[1] * (part.ndim - place.dim - 2))
        )
        wide = sum_dtype(result.dtype)
        real = builder.emit(aten.where.ScalarOther, part.shape, wide, is_real, builder.cast(part, wide), 0)
        summed = sorted({place.dim, place.dim + 1, *(dim + 2 * (dim >= place.dim) for dim in dims)})
        total = builder.reshape(builder.sum(real, summed, wide), result.shape)
        total = builder.emit(SumOverContext(), result.shape, wide, part=total, axis=CONTEXT_AXIS)
        if reduction.name == "mean":
            total = builder.emit_like(aten.div.Tensor, total, math.prod(source.shape[dim] for dim in dims))
        args = {"self": total, "dtype": result.dtype, "non_blocking": False, "copy": False, "memory_format": None}
        builder.add(dataclasses.replace(reduction, target=aten.to.dtype, args=args, rule=None))
        return True

    def _own_positions(self, length: Size) -> tuple[Value, Value]:
        """Their numbers, and which are no filler."""
        if length not in self._positions:
            builder, shape = self._builder, (_own_length(length),)
            numbers = builder.emit(
                own_positions, shape, torch.long, length=length, axis=CONTEXT_AXIS, device=ANY_DEVICE
            )
            is_real = builder.emit(aten.lt.Scalar, shape, torch.bool, numbers, length)
            self._positions[length] = builder.emit_like(aten.clamp_max.default, numbers, length - 1), is_real
        return self._positions[length]

    def _unflattened(self, value: Value, place: _Place, is_part: bool) -> Value:
        """With three dimensions in place of the one, of which the second is the positions."""
        length = _own_length(place.length) if is_part else place.length
        middle = place.outer, length, _ratio(value.shape[place.dim], place.outer * length)
        return self._builder.reshape(value, (*value.shape[: place.dim], *middle, *value.shape[place.dim + 1 :]))

    def _part(self, value: Value, place: _Place) -> Value:
        if (value, place) not in self._parts:
            whole, numbers = self._unflattened(value, place, False), self._own_positions(place.length)[0]
            shape = _own_shape(whole.shape, _Place(place.dim + 1, 1, place.length))
            part = self._builder.emit(aten.index_select.default, shape, value.dtype, whole, place.dim + 1, numbers)
            self._parts[value, place] = self._builder.reshape(part, _own_shape(value.shape, place))
        return self._parts[value, place]

    def _gather(self, value: Value) -> None:
        """Afterwards the graph has the value itself again."""
        if not (place := self.places.get(value)) or value in self._gathered:
            return
        self._gathered.add(value)
        builder, part = self._builder, self._unflattened(self._parts[value, place], place, True)
        shape = (*part.shape[: place.dim + 1], place.length, *part.shape[place.dim + 2 :])
        where = {"dim": place.dim + 1, "length": place.length, "axis": CONTEXT_AXIS}
        whole = builder.emit(GatherPositions(), shape, value.dtype, part=part, **where)
        builder.add(
            Operator(aten.reshape.default, {"self": whole, "shape": list(value.shape)}, (value,), builder.scope)
        )
