"""Follows the batch's rows through a graph, to find out whether they stay independent.

The data axis and the microbatches both split rows. That is exact as long as each operator treats rows independently
until they are summed. Shapes cannot tell (`cumsum(0)` looks row-wise), so the rules do, and an operator without a rule
is probed (`capture/probe.py`).
"""

import enum
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

from stageplan.ir.custom_functions import computes_with_rows, has_linear_backward, has_own_backward
from stageplan.ir.graph import Graph
from stageplan.ir.operator import Operator
from stageplan.ir.values import ROWS, Size, Value, has_rows, leaves, plain
from stageplan.regions.rows import AroundBackward, OverRows
from stageplan.sharding.rules import relations_of
from stageplan.sharding.rules.indexing import index_dims
from stageplan.sharding.rules.reductions import reduced_dims
from stageplan.sharding.types import extent

SHAPE_ARGUMENTS = ("size", "shape", "repeats")
_ARITHMETIC = frozenset({"rsub", "where", "masked_fill", "clip", "full", "scalar_tensor"})  # beside the pointwise ones
_ALONG_ROWS = ("cat", "split_with_sizes", "slice", "narrow")
_FILLING = frozenset({"full", "rand", "randn", "randint", "expand", "repeat"})


@dataclass(frozen=True)
class RowDim:
    """Where a value has its rows: dimension `dim` runs over `outer × rows × the rest`."""

    dim: int
    outer: Size = 1


class Probed(enum.Enum):
    """In the place of a rule, for an operator that keeps rows apart. It allows no split of the model axis."""

    PLAIN = enum.auto()
    RANDOM = enum.auto()

    @property
    def is_random(self) -> bool:
        return self is Probed.RANDOM

    def __call__(self, operator: Operator) -> None:
        return None


Probe = Callable[[Operator, Mapping[Value, RowDim]], Probed | None]
"""Tries an operator whose operands and results have their rows in these places."""


@dataclass
class Rows:
    dims: dict[Value, RowDim]
    """The values that have an entry for each row."""
    reduced: set[Value] = field(default_factory=set)
    """The values that depend on the rows at hand, yet have no entry for each. The rest are the same in every piece."""
    mixing: list[Operator] = field(default_factory=list)
    """The operators that give some row a result which depends on the others."""
    numbering: dict[Value, Size] = field(default_factory=dict)
    """The values that are `arange(n)` in any shape, where n is a multiple of the rows."""
    probed: dict[Operator, Probed] = field(default_factory=dict)
    """The operators that have passed the probe."""

    def is_shared(self, value: Value) -> bool:
        return value not in self.dims and value not in self.reduced

    def reduces_rows(self, operator: Operator, *names: str) -> bool:
        """Whether the operator is one of the named reductions, over the rows."""
        place = self.dims.get(operator.inputs[0]) if operator.name in names and len(operator.inputs) == 1 else None
        return place is not None and place.dim in reduced_dims(operator)

    def takes_first_row(self, operator: Operator) -> bool:
        """As `mask[0]` does, for what is the same in every row. It is a sum in which the other rows count as zero."""
        place = self.dims.get(operator.inputs[0]) if operator.name == "select" else None
        is_first = place and (operator.args["dim"] % operator.inputs[0].ndim, operator.args["index"]) == (place.dim, 0)
        return bool(is_first) and operator.output.dtype != torch.bool

    def is_extreme(self, operator: Operator, value: Value, *names: str) -> bool:
        """Whether `value` is what such a reduction finds, and not the row in which it finds it."""
        return self.reduces_rows(operator, *names) and value is operator.output

    def is_summary(self, graph: Graph, value: Value) -> bool:
        """Whether the value sees the rows only through their sums and extremes, and so follows from the pieces'."""
        operator = graph.producers.get(value)
        if operator is None or self.is_shared(value):
            return True
        if any(source in self.dims for source in operator.inputs):
            return self.is_extreme(operator, value, "sum", "mean", "max", "amax", "any", "min", "amin", "all")
        is_real = not any(source.dtype.is_complex for source in operator.inputs)
        return is_real and not operator.is_random and all(self.is_summary(graph, each) for each in operator.inputs)


def _uses_row_count(operator: Operator) -> bool:
    """Whether the number of rows is among the operator's arguments, other than as the shape of its output."""
    return any(map(has_rows, leaves([arg for name, arg in operator.args.items() if name not in SHAPE_ARGUMENTS])))


def is_arithmetic(operator: Operator) -> bool:
    return operator.name in _ARITHMETIC or torch.Tag.pointwise in getattr(operator.target, "tags", ())


def counts_rows(operator: Operator) -> bool:
    """Whether the operator computes with the number of rows, as in `total / x.shape[0]`."""
    return is_arithmetic(operator) and _uses_row_count(operator)


def follow_rows(graph: Graph, probe: Probe | None = None) -> Rows:
    rows = Rows({value: place for value in graph.inputs.values() if (place := _only_row_dim(value))})
    for operator in graph.operators:
        places = _places(operator, rows, probe)
        if places is None:
            # Carry on as if the rows had kept their order, so that the loss is still weighed rightly if they did.
            places = [_only_row_dim(value) for value in operator.outputs]
            if not rows.reduces_rows(operator, "sum", "mean"):
                rows.mixing.append(operator)
            rows.reduced.update(value for value, place in zip(operator.outputs, places) if not place)
        elif not rows.reduced.isdisjoint(operator.inputs):
            rows.reduced.update(value for value, place in zip(operator.outputs, places) if not place)
        # Without rows, a custom backward gets each piece's gradient in turn, where one process gives it their sum.
        is_custom = has_own_backward(operator) and operator.output in graph.differentiable
        is_nonlinear = is_custom and not any(places) and not _gets_whole_gradient(graph, operator)
        is_nonlinear = is_nonlinear and not has_linear_backward(operator)
        if is_nonlinear or (has_own_backward(operator) and any(places) and computes_with_rows(operator)):
            rows.mixing.append(operator)
        rows.dims.update((value, place) for value, place in zip(operator.outputs, places) if place)
    return rows


def _gets_whole_gradient(graph: Graph, operator: Operator) -> bool:
    return any(isinstance(user.target, AroundBackward) for user in graph.consumers.get(operator.output, ()))


def _only_row_dim(value: Value) -> RowDim | None:
    dims = [dim for dim, size in enumerate(value.shape) if has_rows(size)]
    return RowDim(dims[0]) if len(dims) == 1 and extent(value.shape[dims[0]]) is not None else None


def _places(operator: Operator, rows: Rows, probe: Probe | None) -> list[RowDim | None] | None:
    """Where each output has its rows, or None if the operator does not treat them independently."""
    given = [rows.dims.get(value) for value in operator.inputs]
    if isinstance(operator.target, OverRows):
        own = RowDim(operator.args.get("dim", 0), operator.args.get("outer", 1))
        return [own if value.has_rows else None for value in operator.outputs]
    if (
        operator.name == "arange"
        and operator.output.shape == (operator.args["end"],)
        and _only_row_dim(operator.output)
    ):
        rows.numbering[operator.output] = operator.args["end"]
        return [RowDim(0)]
    if all(given) and operator.name in _ALONG_ROWS and rows.numbering.keys().isdisjoint(operator.inputs):
        places = [place for place in given if place]
        if places and operator.args["dim"] % operator.output.ndim == places[0].dim:
            return _places_in_groups(operator, places)
    if _uses_row_count(operator) and not counts_rows(operator):
        return None
    if not any(given):
        return _places_from_nothing(operator)
    if not rows.numbering.keys().isdisjoint(operator.inputs):
        if operator.name == "index":
            return _places_in_own_row(operator, rows)
        if operator.name not in ("reshape", "permute", "expand", "to"):
            return None
        rows.numbering[operator.output] = rows.numbering[operator.inputs[0]]
    if operator.name == "reshape":
        return _place_after_reshape(operator, rows.dims[operator.inputs[0]])
    if not (relations := relations_of(operator)):
        return _places_if_probed(operator, rows, probe)
    carried = {(factors[place.dim], place.outer) for factors, place in zip(relations[0].inputs, given) if place}
    factor, outer = carried.pop()
    if carried or factor is None or any(factor not in factors for factors in relations[0].outputs):
        return None
    if any(sum(map(has_rows, value.shape)) != 1 for value in operator.outputs):
        return None
    return [RowDim(factors.index(factor), outer) for factors in relations[0].outputs]


def _places_if_probed(operator: Operator, rows: Rows, probe: Probe | None) -> list[RowDim | None] | None:
    """A result's rows are taken to lie as those of an operand with a dimension of that size."""
    places = {value: rows.dims[value] for value in operator.inputs if value in rows.dims}
    outers = {value.shape[place.dim]: place.outer for value, place in places.items()}
    for value in operator.outputs:
        if place := _only_row_dim(value):
            places[value] = RowDim(place.dim, outers.get(value.shape[place.dim], 1))
    with_rows = (value for value in operator.inputs if value.has_rows)
    if any(value not in places for value in (*with_rows, *operator.outputs)):
        return None
    if not (verdict := operator.rule if isinstance(operator.rule, Probed) else probe and probe(operator, places)):
        return None
    rows.probed[operator] = verdict
    return [places[value] for value in operator.outputs]


def _places_from_nothing(operator: Operator) -> list[RowDim | None] | None:
    if not any(value.has_rows for value in operator.outputs):
        return [None] * len(operator.outputs)
    place = _only_row_dim(operator.output)
    return [place] if place and operator.name in _FILLING else None


def _places_in_groups(operator: Operator, given: list[RowDim]) -> list[RowDim | None] | None:
    """Whole groups of all the rows can be joined and parted again, as with `cat([chosen, rejected])` and `chunk(2)`."""
    dim, args = given[0].dim, operator.args
    groups = {value.shape[dim] / place.outer for value, place in zip(operator.inputs, given) if place.dim == dim}
    if len(groups) > 1 or any(place.dim != dim for place in given) or args.get("step", 1) != 1:
        return None
    group = groups.pop()
    start, *counts = (
        plain(size / group) for size in (args.get("start") or 0, *(v.shape[dim] for v in operator.outputs))
    )
    return [RowDim(dim, count) for count in counts] if all(type(n) is int for n in (start, *counts)) else None


def _place_after_reshape(operator: Operator, place: RowDim) -> list[RowDim | None] | None:
    after = _only_row_dim(operator.output)
    if after is None:
        return None
    count_before = math.prod(operator.inputs[0].shape[: place.dim]) * place.outer
    outer = plain((count_before * ROWS / (math.prod(operator.output.shape[: after.dim]) * ROWS)).cancel())
    inner = plain((operator.output.shape[after.dim] / (outer * ROWS)).cancel())
    whole_numbers = all(isinstance(size, int) or getattr(size, "is_integer", False) is True for size in (outer, inner))
    return [RowDim(after.dim, outer)] if whole_numbers else None


def _places_in_own_row(operator: Operator, rows: Rows) -> list[RowDim | None] | None:
    """`tensor[arange(rows), ...]` reads each row's own entries."""
    source, indices = rows.dims.get(operator.inputs[0]), operator.args["indices"]
    if source is None or operator.inputs[0] in rows.numbering:
        return None
    if [dim for dim, index in enumerate(indices) if index in rows.numbering] != [source.dim]:
        return None
    if rows.numbering[indices[source.dim]] != operator.inputs[0].shape[source.dim]:
        return None
    outers = {index: rows.dims[index].outer for index in operator.inputs[1:] if index in rows.dims}
    if any(outer != (1 if index in rows.numbering else source.outer) for index, outer in outers.items()):
        return None
    from_right = {index.ndim - rows.dims[index].dim for index in operator.inputs[1:] if index in rows.dims}
    return [RowDim(index_dims(operator).stop - from_right.pop(), source.outer)] if len(from_right) == 1 else None
