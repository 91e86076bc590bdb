"""Rewrites a graph for ranks that share each row's positions (`regions/positions.py`).

What follows from the batch alone is computed whole, and a rank takes its part where that meets a split value. Attention
and scans exchange what they need, and a sum over the positions is added up over the ranks. A slice such as `[:, :-1]`
leaves each position on its rank, and turns those that it drops into filler. Any other operator that mixes positions
runs on gathered inputs, as an eager region always does. That rules out `cp` if it happens in the layers that attend.

So a value without positions is the same on all ranks, the loss too. Each rank's backward starts from its share of the
loss, and their gradients add up to the whole.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import sympy
import torch

from stageplan.caching import cached_method
from stageplan.ir import ROWS, Builder, Graph, Operator, Size, Sizes, Trait, Value, aten
from stageplan.ir.builder import ANY_DEVICE, Replacement, rewrite
from stageplan.ir.custom_functions import needs_whole_gradient
from stageplan.ir.outputs import LOSS
from stageplan.ir.region import CONTEXT_AXIS
from stageplan.ir.traits import SDPA
from stageplan.ir.values import CONTEXT_RANKS, has_rows, plain
from stageplan.passes.masked_sums import flags_for, from_total, masked_sum, term_count
from stageplan.regions.attention.match import Matcher, suits_region
from stageplan.regions.attention.region import Attention
from stageplan.regions.positions import GatherPositions, SumOverContext, own_positions
from stageplan.sharding.places import Place, Places, carry_to_outputs
from stageplan.sharding.rules import relations_of
from stageplan.sharding.rules.reductions import reduced_dims


class SplitPositions(NamedTuple):
    graph: Graph
    mixers: Sequence[Operator]
    """All that need them together."""
    mixes_for_loss: bool
    """Whether the loss needs any of those, other than an eager region."""
    obstacle: str | None
    """Names the first that rules out `cp`, if one does."""
    splits_any: bool

    @property
    def objection(self) -> str | None:
        """To a plan that splits them."""
        return self.obstacle or (None if self.splits_any else "the model has no positions that it treats apart")


class _Window(NamedTuple):
    """Which of a row's `length` positions a value has: `size` of them, from `start` on."""

    length: Size
    start: int
    size: Size

    @classmethod
    def whole(cls, length: Size) -> "_Window":
        return cls(length, 0, length)

    @property
    def part_size(self) -> Size:
        """With the filler."""
        return 2 * sympy.ceiling(self.length / (2 * CONTEXT_RANKS))


class _OwnPositions(NamedTuple):
    """Each has an entry for each position of the rank's part."""

    numbers: Value
    """Counted from the window's start."""
    is_real: Value
    sources: Value | None = None
    """After a slice: the position of the part that this one repeats, or else itself."""


def attended_lengths(graph: Graph) -> list[Size]:
    """And those that are scanned."""
    calls = (operator for operator in graph.operators if operator.is_a(Trait.ATTENTION, Trait.SCAN))
    lengths = (call.target.length(call) if call.is_a(Trait.SCAN) else call.output.shape[-2] for call in calls)
    return list(dict.fromkeys(length for length in lengths if length != 1))


def split_positions(graph: Graph, sizes: Sizes) -> SplitPositions:
    matcher = Matcher(graph, sizes)

    def as_region(builder: Builder, call: Operator) -> Replacement:
        return matcher.as_region(builder, call) if call.is_a(SDPA) and suits_region(call) else None

    splitter = _Splitter(rewrite(graph, as_region))
    split = splitter.split()
    ends = (end for end in graph.ends if end in graph.differentiable or end is graph.outputs.get(LOSS))
    needed = {operator for operator in splitter.graph.ancestors(ends) if not operator.is_a(Trait.EAGER)}
    mixers = [operator for operator in splitter.mixing if operator in needed]
    obstacles = (f"{op.describe()} mixes the positions of a row, or may" for op in _obstacles(splitter.graph, mixers))
    return SplitPositions(split, splitter.mixing, bool(mixers), next(obstacles, None), bool(splitter.places))


def _obstacles(graph: Graph, mixers: Sequence[Operator]) -> Sequence[Operator]:
    """A gather before or after the layers, as for a classifier, costs little. One in each layer leaves no gain."""

    def layer_of(operator: Operator) -> str | None:
        return next((call for call in operator.scope if call.partition("@")[0].rpartition(".")[2].isdigit()), None)

    layers = {layer_of(op) for op in graph.operators if op.is_a(Trait.ATTENTION, Trait.SCAN)} - {None}
    if not layers and not any(operator.is_a(Trait.EAGER) for operator in graph.operators):
        return mixers
    return [op for op in mixers if layer_of(op) in layers or needs_whole_gradient(graph, op)]


class _Splitter:
    def __init__(self, graph: Graph) -> None:
        self.graph, self._builder = graph, Builder()
        sequences = (value.shape for value in graph.inputs.values() if value.ndim > 1 and ROWS in value.shape[:2])
        self._lengths = attended_lengths(graph) or [
            size for shape in sequences for size in shape[:2] if size not in (ROWS, 1)
        ]
        self.places: Places = {}
        """Of the values that are split."""
        self.mixing: list[Operator] = []
        self._windows: dict[Value, _Window] = {}
        self._parts: dict[tuple[Value, Place, _Window], Value] = {}
        self._gathered: set[Value] = set()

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
        is_layer = any(value in self.graph.parameter_names for value in operator.inputs)
        reads_rows = is_layer and any(map(self._is_sequence, operator.inputs))  # as a recurrent first layer does
        is_attention = operator.is_a(Trait.ATTENTION) and operator.output.shape[-2] != 1
        takes_parts = not self.places.keys().isdisjoint(operator.inputs)
        if is_attention or reads_rows or takes_parts or needs_whole_gradient(self.graph, operator):
            self.mixing.append(operator)
        for value in operator.inputs:
            self._gather(value)
        if operator.is_a(Trait.EAGER) and needs_whole_gradient(self.graph, operator):
            operator = dataclasses.replace(operator, args={**operator.args, "axis": CONTEXT_AXIS})
        self._builder.add(operator)

    def _is_sequence(self, value: Value) -> bool:
        return value.ndim > 2 and any({*value.shape[:2]} == {ROWS, length} for length in self._lengths)

    def _add_split(self, operator: Operator) -> bool:
        if isinstance(operator.target, Attention):
            return self._add_attention(operator)
        if operator.is_a(Trait.SCAN):
            return self._add_scan(operator)
        windows = {self._windows[value] for value in operator.inputs if value in self.places}
        if not windows:
            first = self._first_place(operator)
            places = first and carry_to_outputs(operator, {operator.output: first})
            return bool(first and places and self._add(operator, places, _Window.whole(first.size)))
        if len(windows) > 1:
            return False
        place = self.places.get(operator.inputs[0])
        if place and operator.is_a(Trait.SUM) and place.dim in reduced_dims(operator):
            return self._add_sum(operator, place)
        if place and operator.is_a("slice") and operator.args["dim"] % operator.output.ndim == place.dim:
            return self._add_slice(operator, place)
        places = carry_to_outputs(operator, self.places)
        return bool(places and self._add(operator, places, windows.pop()))

    def _first_place(self, operator: Operator) -> Place | None:
        """Where a value is first split: it has rows, positions and more, as an embedding's result has."""
        shape = operator.output.shape
        for dim in (1, 0) if len(shape) > 2 and not operator.is_view else ():
            is_for_all_rows = dim == 1 and shape[0] == 1 and len(shape) == 3  # as a table of positions gives
            if shape[dim] in self._lengths and (has_rows(shape[1 - dim]) or is_for_all_rows):
                return Place(dim, 1, shape[dim])
        return None

    def _add(self, operator: Operator, places: Places, window: _Window) -> bool:
        """On the parts of the tensors that have `places`."""
        local = operator.with_inputs(
            lambda value: self._part(value, places[value], window) if value in places else value
        )
        parts = tuple(Value(places[v].resized(v.shape, window.part_size), v.dtype) for v in operator.outputs)
        args = dict(local.args)
        if shape_argument := relations_of(operator)[0].shape_argument:
            args[shape_argument] = list(parts[0].shape)
        if args.get("context") == CONTEXT_AXIS:  # it takes a statistic over the positions
            place = places[operator.output]._replace(size=window.part_size)
            args["is_real"] = flags_for(self._builder, self._own_positions(window).is_real, parts[0], place)
        self._builder.add(dataclasses.replace(local, args=args, outputs=parts))
        for value, part in zip(operator.outputs, parts):
            self._define(value, places[value], window, part)
        return True

    def _define(self, value: Value, place: Place, window: _Window, part: Value) -> None:
        self.places[value], self._windows[value] = place, window
        self._parts[value, place, window] = part

    def _add_attention(self, call: Operator) -> bool:
        """Its queries and its keys may have different lengths."""
        places = {name: Place(2, 1, call.args[name].shape[2]) for name in ("query", "key", "value")}
        return self._add_exchanging(call, places, places["query"])

    def _add_scan(self, call: Operator) -> bool:
        scan, length = call.target, call.target.length(call)
        places = {name: Place(dim, 1, length) for name in call.args if (dim := scan.kind.dim(name, "l")) is not None}
        call = dataclasses.replace(call, args={**call.args, "length": length})
        return self._add_exchanging(call, places, places[scan.kind.like])

    def _add_exchanging(self, call: Operator, places: Mapping[str, Place], place: Place) -> bool:
        """A region that takes the parts of these operands, and gives its own."""
        split = [(name, value) for name, value in call.operands if value in self.places]
        if not split or any(self.places[value] != places.get(name) for name, value in split):
            return False
        if any(self._windows[value] != _Window.whole(places[name].size) for name, value in split):
            return False
        parts = {name: self._part(call.args[name], each, _Window.whole(each.size)) for name, each in places.items()}
        window = _Window.whole(place.size)
        part = Value(place.resized(call.output.shape, window.part_size), call.output.dtype)
        self._builder.add(dataclasses.replace(call, args={**call.args, **parts, "axis": CONTEXT_AXIS}, outputs=(part,)))
        self._define(call.output, place, window, part)
        return True

    def _add_sum(self, reduction: Operator, place: Place) -> bool:
        builder, source = self._builder, reduction.inputs[0]
        window = self._windows[source]
        part, is_real = self._part(source, place, window), self._own_positions(window).is_real
        total = masked_sum(builder, reduction, part, place._replace(size=window.part_size), is_real)
        total = builder.emit(SumOverContext(), total.shape, total.dtype, part=total, axis=CONTEXT_AXIS)
        builder.define(reduction.output, from_total(builder, reduction, total, term_count(reduction)))
        return True

    def _add_slice(self, cut: Operator, place: Place) -> bool:
        """Only if it drops a few positions at the ends. Otherwise the ranks would work on little but filler."""
        source, start, size = cut.inputs[0], cut.args["start"] or 0, cut.output.shape[place.dim]
        dropped = plain(place.size - size)
        is_few = isinstance(dropped, int) and (not isinstance(size, int) or dropped < size)
        if not is_few or source.shape[place.dim] != place.size or cut.args["step"] != 1:
            return False
        if not isinstance(start, int) or start < 0:
            return False
        before = self._windows[source]
        window, part = _Window(before.length, before.start + start, size), self._part(source, place, before)
        sources = self._own_positions(window).sources
        part = self._builder.emit_like(aten.index_select.default, part, place.dim, sources) if sources else part
        self._define(cut.output, place._replace(size=size), window, part)
        return True

    @cached_method
    def _own_positions(self, window: _Window) -> _OwnPositions:
        builder, shape = self._builder, (window.part_size,)
        args = {"length": window.length, "axis": CONTEXT_AXIS, "device": ANY_DEVICE}
        numbers = builder.emit(own_positions, shape, torch.long, **args)
        if window == _Window.whole(window.length):
            is_real = builder.emit(aten.lt.Scalar, shape, torch.bool, numbers, window.size)
            return _OwnPositions(builder.emit_like(aten.clamp_max.default, numbers, window.size - 1), is_real)
        # A dropped position repeats one that the rank keeps. Its own values might give a NaN, and reach a gradient.
        numbers = builder.emit_like(aten.sub.Tensor, numbers, window.start)
        within = builder.emit_like(aten.clamp.default, numbers, 0, window.size - 1)
        is_real = builder.emit(aten.eq.Tensor, shape, torch.bool, numbers, within)
        first_real = builder.emit(aten.argmax.default, (), torch.long, builder.cast(is_real, torch.int32))
        itself = builder.emit(aten.arange.default, shape, torch.long, window.part_size, device=ANY_DEVICE)
        sources = builder.emit(aten.where.self, shape, torch.long, is_real, itself, first_real)
        return _OwnPositions(builder.emit_like(aten.index_select.default, within, 0, sources), is_real, sources)

    def _part(self, value: Value, place: Place, window: _Window) -> Value:
        if (value, place, window) not in self._parts:
            builder, shape = self._builder, place.resized(value.shape, window.part_size)
            whole, numbers = builder.reshape(value, place.unfolded(value.shape)), self._own_positions(window).numbers
            unfolded = place._replace(size=window.part_size).unfolded(shape)
            part = builder.emit(aten.index_select.default, unfolded, value.dtype, whole, place.dim + 1, numbers)
            self._parts[value, place, window] = builder.reshape(part, shape)
        return self._parts[value, place, window]

    def _gather(self, value: Value) -> None:
        """Afterwards the graph has the value itself again."""
        if not (place := self.places.get(value)) or value in self._gathered:
            return
        self._gathered.add(value)
        builder, window, dim = self._builder, self._windows[value], place.dim + 1
        part = self._parts[value, place, window]
        part = builder.reshape(part, place._replace(size=window.part_size).unfolded(part.shape))
        shape = (*part.shape[:dim], window.length, *part.shape[dim + 1 :])
        args = {"part": part, "dim": dim, "length": window.length, "axis": CONTEXT_AXIS}
        whole = builder.emit(GatherPositions(), shape, value.dtype, **args)
        if window.size != window.length:
            shape = place.unfolded(value.shape)
            whole = builder.emit(aten.narrow.default, shape, value.dtype, whole, dim, window.start, window.size)
        builder.define(value, whole)
