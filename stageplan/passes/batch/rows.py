"""Follows the batch's rows through a graph, to find out whether they stay independent.

The data axis and the microbatches both split rows. That is exact as long as each operator treats rows independently
until they are summed. Shapes cannot tell (`cumsum(0)` looks row-wise), so the rules do, and an operator without a rule
is probed (`capture/probe.py`).
"""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

from stageplan.ir import Graph, Operator, Region, Size, Trait, Value
from stageplan.ir.custom_functions import computes_with_rows, has_own_backward, needs_whole_gradient
from stageplan.ir.region import DATA_AXIS
from stageplan.ir.values import has_rows, leaves
from stageplan.regions.rows import AroundBackward, OverRows
from stageplan.sharding.places import Place, Places, carry_to_outputs, whole_ratio
from stageplan.sharding.rules import relations_of
from stageplan.sharding.rules.indexing import index_dims
from stageplan.sharding.rules.reductions import reduced_dims
from stageplan.sharding.types import extent

SHAPE_ARGUMENTS = ("size", "shape", "repeats")
_ALONG_ROWS = ("cat", "split_with_sizes", "slice", "narrow")


class Probed(enum.Enum):
    """In the place of a rule, for an operator that keeps rows apart. It allows no split of the model axis."""

    PLAIN = enum.auto()
    RANDOM = enum.auto()

    @property
    def is_random(self) -> bool:
        return self is Probed.RANDOM

    def __call__(self, operator: Operator) -> None:
        return None


Probe = Callable[[Operator, Mapping[Value, Place]], Probed | None]
"""Tries an operator whose operands and results have their rows in these places."""


@dataclass
class Rows:
    dims: Places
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

    def reduces_rows(self, operator: Operator, *kinds: Trait) -> bool:
        """Whether the operator is a reduction of one of these kinds, over the rows."""
        place = self.dims.get(operator.inputs[0]) if operator.is_a(*kinds) else None
        return place is not None and place.dim in reduced_dims(operator)

    def takes_first_row(self, operator: Operator) -> bool:
        """As `mask[0]` does, for what is the same in every row. It is a sum in which the other rows count as zero."""
        if not operator.is_a("select", index=0) or operator.output.dtype == torch.bool:
            return False
        place = self.dims.get(operator.inputs[0])
        return place is not None and operator.args["dim"] % operator.inputs[0].ndim == place.dim

    def is_reduction(self, operator: Operator, value: Value, *kinds: Trait) -> bool:
        """Whether `value` is what such a reduction finds, and not the row in which it finds it."""
        return self.reduces_rows(operator, *kinds) and value is operator.output

    def is_summary(self, graph: Graph, value: Value) -> bool:
        """Whether the value sees the rows only through their sums and extremes, and so follows from the pieces'."""
        operator = graph.producers.get(value)
        if operator is None or self.is_shared(value):
            return True
        if any(source in self.dims for source in operator.inputs):
            return self.is_reduction(operator, value, Trait.SUM, Trait.MAXIMUM, Trait.MINIMUM)
        is_real = not any(source.dtype.is_complex for source in operator.inputs)
        return is_real and not operator.is_random and all(self.is_summary(graph, each) for each in operator.inputs)


def numbers_taken(operator: Operator) -> list[object]:
    """Its arguments, but for one that states the shape of its output."""
    return leaves([arg for name, arg in operator.args.items() if name not in SHAPE_ARGUMENTS])


def _uses_row_count(operator: Operator) -> bool:
    return any(map(has_rows, numbers_taken(operator)))


def is_arithmetic(operator: Operator) -> bool:
    return operator.is_a(Trait.ELEMENTWISE, Trait.FILL) and not operator.is_random


def counts_rows(operator: Operator) -> bool:
    """Whether the operator computes with the number of rows, as in `total / x.shape[0]`."""
    return is_arithmetic(operator) and _uses_row_count(operator)


def follow_rows(graph: Graph, probe: Probe | None = None) -> Rows:
    rows = Rows({value: place for value in graph.inputs.values() if (place := _only_row_dim(value))})
    for operator in graph.operators:
        places = _places(operator, rows, probe)
        if places is None and not rows.reduces_rows(operator, Trait.SUM):
            rows.mixing.append(operator)
        is_reduced = places is None or not rows.reduced.isdisjoint(operator.inputs)
        if places is None:
            # Carry on as if the rows had kept their order, so that the loss is still weighed rightly if they did.
            places = {value: place for value in operator.outputs if (place := _only_row_dim(value))}
        made = {value: places[value] for value in operator.outputs if value in places}
        if (made and wants_data_axis(operator)) or _backward_mixes_rows(graph, operator, bool(made)):
            rows.mixing.append(operator)
        if is_reduced:
            rows.reduced.update(value for value in operator.outputs if value not in made)
        rows.dims.update(made)
    return rows


def _backward_mixes_rows(graph: Graph, call: Operator, gives_rows: bool) -> bool:
    """Without rows, a custom backward gets each piece's gradient in turn, where one process gives it their sum."""
    if gives_rows:
        return has_own_backward(call) and computes_with_rows(call)
    users = (user.target for user in graph.users(call.output))
    return needs_whole_gradient(graph, call) and not any(isinstance(each, AroundBackward) for each in users)


def wants_data_axis(operator: Operator) -> bool:
    return isinstance(operator.target, Region) and operator.args.get("rows", DATA_AXIS) is None


def _only_row_dim(value: Value) -> Place | None:
    dims = [dim for dim, size in enumerate(value.shape) if has_rows(size)]
    return Place(dims[0]) if len(dims) == 1 and extent(value.shape[dims[0]]) is not None else None


def _places(operator: Operator, rows: Rows, probe: Probe | None) -> Places | None:
    """Where the outputs have their rows, or None if the operator does not treat them independently."""
    output, given = operator.output, [rows.dims[value] for value in operator.inputs if value in rows.dims]
    if isinstance(operator.target, OverRows):
        own = Place(operator.args.get("dim", 0), operator.args.get("outer", 1))
        return {value: own for value in operator.outputs if value.has_rows}
    if operator.is_a("arange") and output.shape == (operator.args["end"],) and _only_row_dim(output):
        rows.numbering[output] = operator.args["end"]
        return {output: Place(0)}
    takes_numbering = not rows.numbering.keys().isdisjoint(operator.inputs)
    is_cut_or_join = operator.is_a(*_ALONG_ROWS) and len(given) == len(operator.inputs) and not takes_numbering
    if is_cut_or_join and operator.args["dim"] % output.ndim == given[0].dim:
        return _places_in_groups(operator, given)
    if _uses_row_count(operator) and not is_arithmetic(operator):
        return None
    if operator.is_a("repeat") and given and not takes_numbering and operator.inputs[0].ndim == output.ndim:
        return {output: given[0]._replace(outer=given[0].outer * operator.args["repeats"][given[0].dim])}
    if not given:
        return _places_from_nothing(operator)
    if takes_numbering:
        if operator.is_a("index") or (operator.is_a("index_put") and not operator.args["values"].ndim):
            return _places_in_own_row(operator, rows)
        if not operator.is_a(Trait.COPY, "permute", "expand"):
            return None
        rows.numbering[output] = rows.numbering[operator.inputs[0]]
    if places := carry_to_outputs(operator, rows.dims):
        return places if all(sum(map(has_rows, value.shape)) == 1 for value in operator.outputs) else None
    return None if relations_of(operator) else _places_if_probed(operator, rows, probe)


def _places_if_probed(operator: Operator, rows: Rows, probe: Probe | None) -> Places | None:
    """A result's rows are taken to lie as those of an operand with a dimension of that size."""
    places = {value: rows.dims[value] for value in operator.inputs if value in rows.dims}
    outers = {value.shape[place.dim]: place.outer for value, place in places.items()}
    for value in operator.outputs:
        if place := _only_row_dim(value):
            places[value] = Place(place.dim, outers.get(value.shape[place.dim], 1))
    with_rows = (value for value in (*operator.inputs, *operator.outputs) if value.has_rows)
    if any(value not in places for value in (*with_rows, *(() if operator.is_a(Trait.EAGER) else operator.outputs))):
        return None
    if not (verdict := operator.rule if isinstance(operator.rule, Probed) else probe and probe(operator, places)):
        return None
    rows.probed[operator] = verdict
    return places


def _places_from_nothing(operator: Operator) -> Places | None:
    if not any(value.has_rows for value in operator.outputs):
        return {}
    place = _only_row_dim(operator.output)
    return {operator.output: place} if place and operator.is_a(Trait.FILL, "expand", "repeat") else None


def _places_in_groups(operator: Operator, given: list[Place]) -> Places | None:
    """Whole groups of all the rows can be joined and parted again, as with `cat([chosen, rejected])` and `chunk(2)`."""
    dim, args = given[0].dim, operator.args
    groups = {value.shape[dim] / place.outer for value, place in zip(operator.inputs, given)}
    if len(groups) > 1 or any(place.dim != dim for place in given) or args.get("step", 1) != 1:
        return None
    group = groups.pop()
    counts = {value: whole_ratio(value.shape[dim], group) for value in operator.outputs}
    are_whole = all(isinstance(count, int) for count in (whole_ratio(args.get("start") or 0, group), *counts.values()))
    return {value: Place(dim, count) for value, count in counts.items()} if are_whole else None


def _places_in_own_row(operator: Operator, rows: Rows) -> Places | None:
    """`tensor[arange(rows), ...]` reads each row's own entries, or sets them to one number."""
    source, indices = rows.dims.get(operator.inputs[0]), operator.args["indices"]
    if source is None or operator.inputs[0] in rows.numbering:
        return None
    if [dim for dim, index in enumerate(indices) if index in rows.numbering] != [source.dim]:
        return None
    if rows.numbering[indices[source.dim]] != operator.inputs[0].shape[source.dim]:
        return None
    places = {index: rows.dims[index] for index in operator.inputs[1:] if index in rows.dims}
    if any(place.outer != (1 if index in rows.numbering else source.outer) for index, place in places.items()):
        return None
    from_right = {index.ndim - place.dim for index, place in places.items()}
    if len(from_right) > 1:
        return None
    if operator.is_a("index_put"):
        return {operator.output: source}
    return {operator.output: Place(index_dims(operator).stop - from_right.pop(), source.outer)}
