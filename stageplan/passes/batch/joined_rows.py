"""Rewrites a graph in which rows interact, so that it is exact when ranks share out one microbatch (`regions/rows.py`).

An operator that needs the rows together runs on the whole batch, on every rank, and so does what follows from it until
there is an entry for each row again. Of that, a rank takes its own. Sums and batch norms need only the ranks' totals.
"""

import dataclasses
from collections.abc import Collection

import torch

from stageplan.ir import ROWS, Builder, Graph, Operator, Region, Trait, Value, aten
from stageplan.ir.custom_functions import needs_whole_gradient
from stageplan.ir.region import DATA_AXIS
from stageplan.ir.values import Shape, for_all_rows, sum_dtype
from stageplan.passes.batch.rows import Rows, wants_data_axis
from stageplan.passes.functionalize import normalize_and_track
from stageplan.passes.masked_sums import from_total, term_count
from stageplan.regions.batch_norm import BatchNormOverRows
from stageplan.regions.rows import AroundBackward, GatherRows, SumOverRows, TakeRows
from stageplan.sharding.places import Place, whole_ratio
from stageplan.sharding.rules.reductions import reduced_dims


class _RegionNeedsAllRows(Exception):
    """Its kernel is made for a rank's own."""


def join_rows(graph: Graph, rows: Rows, interacting: Collection[Operator]) -> Graph | None:
    """None if that cannot be done."""
    try:
        joined = _Joiner(graph, rows, {value for operator in interacting for value in operator.outputs}).joined()
    except _RegionNeedsAllRows:
        return None
    if any(map(wants_data_axis, graph.operators)) and any(isinstance(op.target, TakeRows) for op in joined.operators):
        return None  # the filler would no longer be a copy of a row, and might have the largest entry
    on_host = (operator for operator in joined.operators if operator.is_a(Trait.ON_HOST))
    return None if any(operator.output in joined.staged for operator in on_host) else joined


def _batch_shape(value: Value) -> Shape:
    return tuple(map(for_all_rows, value.shape))


class _Joiner:
    def __init__(self, graph: Graph, rows: Rows, interacting: set[Value]) -> None:
        self._graph, self._rows, self._interacting, self._builder = graph, rows, interacting, Builder()
        self._mixing = set(rows.mixing)
        self._wholes: dict[Value, Value] = {}
        self._only_whole: set[Value] = set()
        """The values of which a rank has no part of its own."""

    def joined(self) -> Graph:
        for operator in self._graph.operators:
            self._builder.scope = operator.scope
            if self._interacting.isdisjoint(operator.outputs) and self._only_whole.isdisjoint(operator.inputs):
                self._builder.add(operator)
            elif self._is_row_wise(operator):
                self._builder.add(operator.with_inputs(lambda v: v if v in self._rows.dims else self._whole(v)))
            elif wants_data_axis(operator) and self._has_own_part(operator.inputs[0]):
                self._builder.add(dataclasses.replace(operator, args={**operator.args, "rows": DATA_AXIS}))
            elif not self._add_batch_norm(operator):
                self._add_whole(operator)
                for value in operator.outputs:
                    self._take_own_rows(value)
        outputs, updates = (
            {name: self._wholes[value] if value in self._only_whole else value for name, value in ends.items()}
            for ends in (self._graph.outputs, self._graph.updates)
        )
        return self._graph.pruned(operators=tuple(self._builder.operators), outputs=outputs, updates=updates)

    def _has_own_part(self, value: Value) -> bool:
        return value in self._rows.dims and value not in self._only_whole

    def _is_row_wise(self, operator: Operator) -> bool:
        """Once it is given the whole batch's sums."""
        are_own = all(self._has_own_part(value) for value in operator.inputs if value.has_rows)
        return are_own and operator not in self._mixing and operator.output in self._rows.dims

    def _whole(self, value: Value) -> Value:
        if value in self._wholes or self._rows.is_shared(value):
            return self._wholes.get(value, value)
        if value in self._rows.dims and value not in self._rows.numbering:
            self._wholes[value] = self._emit(GatherRows(), _batch_shape(value), value.dtype, value)
        else:
            self._add_whole(self._graph.producers[value])
        return self._wholes[value]

    def _emit(self, target: Region, shape: Shape, dtype: torch.dtype, own: Value, /, **args: object) -> Value:
        place = self._rows.dims[own]
        return self._builder.emit(
            target, shape, dtype, input=own, dim=place.dim, outer=place.outer, rows=DATA_AXIS, **args
        )

    def _add_whole(self, operator: Operator) -> None:
        if self._rows.reduces_rows(operator, Trait.SUM) and self._has_own_part(operator.inputs[0]):
            self._wholes[operator.output] = self._sum(operator)
            return
        if isinstance(operator.target, Region) and not operator.target.takes_all_rows:
            raise _RegionNeedsAllRows
        is_nonlinear = needs_whole_gradient(self._graph, operator)

        def guarded(value: Value, whole: Value, is_result: bool) -> Value:
            if not is_nonlinear or value not in self._graph.differentiable:
                return whole
            return self._builder.emit(AroundBackward(is_result), whole.shape, whole.dtype, input=whole, rows=DATA_AXIS)

        whole = operator.with_args(for_all_rows).with_inputs(lambda value: guarded(value, self._whole(value), False))
        outputs = tuple(Value(_batch_shape(value), value.dtype) for value in operator.outputs)
        self._builder.add(dataclasses.replace(whole, outputs=outputs))
        self._wholes.update({value: guarded(value, new, True) for value, new in zip(operator.outputs, outputs)})

    def _sum(self, reduction: Operator) -> Value:
        source, dims, dtype = reduction.inputs[0], reduced_dims(reduction), sum_dtype(reduction.output.dtype)
        shape = tuple(1 if dim in dims else size for dim, size in enumerate(source.shape))
        total = self._emit(SumOverRows(), shape, dtype, source, summed=dims, dtype=dtype)
        total = self._builder.reshape(total, reduction.output.shape)
        return from_total(self._builder, reduction, total, for_all_rows(term_count(reduction)))

    def _take_own_rows(self, value: Value) -> None:
        """Afterwards the graph has the value itself again, unless its rows cannot be told apart."""
        place = self._rows.dims.get(value)
        if place is None or whole_ratio(value.shape[place.dim], place.outer * ROWS) is None:
            self._only_whole.add(value)
            return
        args = {"input": self._wholes[value], "dim": place.dim, "outer": place.outer, "rows": DATA_AXIS}
        self._builder.add(Operator(TakeRows(), args, (value,), self._builder.scope))

    def _add_batch_norm(self, operator: Operator) -> bool:
        args = operator.args
        if operator.target is normalize_and_track and args["norm"] is aten.batch_norm.default:
            (_, momentum, eps, *_), running = args["settings"], (args["mean"], args["variance"])
        elif operator.target is aten.batch_norm.default and args["training"]:
            momentum, eps, running = args["momentum"], args["eps"], (None, None)
        else:
            return False
        source, (output, *statistics) = args["input"], operator.outputs
        if not self._has_own_part(source) or self._rows.dims[source] != Place(0):
            return False
        others = {"weight": args["weight"], "bias": args["bias"], "mean": running[0], "variance": running[1]}
        others = {name: value and self._whole(value) for name, value in others.items()}
        self._wholes.update({value: dataclasses.replace(value) for value in statistics})
        self._only_whole.update(statistics)
        given = {"input": source, **others, "momentum": momentum, "eps": eps, "rows": DATA_AXIS}
        outputs = (output, *map(self._wholes.__getitem__, statistics))
        norm = dataclasses.replace(operator, target=BatchNormOverRows(), args=given, returns_sequence=True)
        self._builder.add(dataclasses.replace(norm, outputs=outputs))
        return True
