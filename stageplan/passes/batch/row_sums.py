"""Spells out the sums over rows inside other operators, so that pieces can add them up.

That is a weighted sum such as `losses @ weights`, a count of the tokens that each expert or class gets, and the first
row, which is a sum in which the others count as zero.
"""

from typing import Any

import torch

from stageplan.ir import ROWS, Builder, Graph, Operator, Value, aten
from stageplan.ir.builder import ANY_DEVICE, Replacement, rewrite
from stageplan.ir.values import has_rows
from stageplan.sharding.rules import relations_of

_COUNTS = ("histc", "scatter_add", "index_add")
_MOST_BINS = 1024


def spell_out_row_sums(graph: Graph) -> Graph:
    def respell(builder: Builder, operator: Operator) -> Replacement:
        if operator.is_a("repeat_interleave"):
            return _as_expansion(builder, operator)
        if operator.is_a("slice", "narrow"):
            return _as_first_row(builder, operator)
        return (_as_sum_of_matches if operator.name in _COUNTS else _as_product_and_sum)(builder, operator)

    return rewrite(graph, respell)


def _as_first_row(builder: Builder, cut: Operator) -> Replacement:
    """`tokens[:1]`, as in peft's prompt tuning."""
    source, dim, output = cut.inputs[0], cut.args["dim"] % cut.output.ndim, cut.output
    if source.shape[dim] != ROWS or output.shape[dim] != 1 or cut.args["start"] not in (0, None):
        return None
    repeated = builder.producers.source(source, "expand")
    if not repeated.has_rows:  # all rows are alike, so every piece has the first
        return builder.expand(repeated, output.shape)
    row = builder.emit(aten.select.int, output.shape[:dim] + output.shape[dim + 1 :], output.dtype, source, dim, 0)
    return builder.reshape(row, output.shape)


def _as_expansion(builder: Builder, operator: Operator) -> Replacement:
    """Where it repeats each row's entries."""
    source, times, dim = operator.inputs[0], operator.args["repeats"], operator.args.get("dim")
    if not isinstance(times, int) or (dim is None and source.ndim != 1) or not has_rows(source.shape[dim or 0]):
        return None
    after = (dim or 0) % source.ndim + 1
    before, rest = source.shape[:after], source.shape[after:]
    repeated = builder.expand(builder.reshape(source, (*before, 1, *rest)), (*before, times, *rest))
    return builder.reshape(repeated, operator.output.shape)


def _as_sum_of_matches(builder: Builder, operator: Operator) -> Replacement:
    """Each entry is compared with each bin, so only where those are few."""
    args, output, bins = operator.args, operator.output, operator.output.shape[:1]
    ids = builder.producers.source(args["self"], "to") if operator.is_a("histc") else args["index"]
    has_few_bins = output.ndim == ids.ndim == 1 and isinstance(bins[0], int) and bins[0] <= _MOST_BINS
    if not has_few_bins or not has_rows(ids.shape[0]) or ids.dtype.is_floating_point or args.get("alpha", 1) != 1:
        return None
    numbers = builder.emit(aten.arange.default, bins, torch.long, bins[0], device=ANY_DEVICE)
    column, square = builder.reshape(ids, (*ids.shape, 1)), (*ids.shape, *bins)
    if operator.is_a("histc"):
        if args["min"] != 0 or args["max"] not in (bins[0] - 1, bins[0]) or not args["max"]:
            return None
        is_at_the_top = builder.emit(aten.eq.Scalar, column.shape, torch.bool, column, args["max"])
        column = builder.emit_like(aten.masked_fill.Scalar, column, is_at_the_top, bins[0] - 1)
    matches = builder.emit(aten.eq.Tensor, square, torch.bool, column, numbers)
    if operator.is_a("histc"):  # which counts in floats on a CPU, and in integers on a GPU
        return builder.cast(builder.reshape(builder.sum(matches, [0], torch.float32), bins), output.dtype)
    if (added := operator.inputs[2]).shape != ids.shape:
        return None
    spread = builder.emit(
        aten.where.ScalarOther, square, output.dtype, matches, builder.reshape(added, column.shape), 0
    )
    total = builder.reshape(builder.sum(spread, [0], output.dtype), bins)
    return builder.emit_like(aten.add.Tensor, args["self"], total)


def _as_product_and_sum(builder: Builder, operator: Operator) -> Replacement:
    """Only where one factor has every dimension of the other, so that the product is no larger than that."""
    output = operator.output
    with_rows = [value.has_rows for value in (*operator.inputs, output)]
    is_product = operator.is_a("matmul", "mm", "mv", "dot", "einsum")
    if not is_product or with_rows != [True, True, False] or not relations_of(operator):
        return None
    relation = relations_of(operator)[0]
    (narrow, few), (wide, many) = sorted(
        ((value, _named_sizes(value, names)) for value, names in zip(operator.inputs, relation.inputs)),
        key=lambda operand: len(operand[1]),
    )
    if not set(few) <= set(many) or len(dict(many)) < len(many) or len(set(few)) < len(few):
        return None
    kept = _named_sizes(output, relation.outputs[0])

    def arranged(value: Value, dims: list[tuple[Any, Any]], order: list[tuple[Any, Any]]) -> Value:
        squeezed = builder.reshape(value, tuple(size for _, size in dims))
        return builder.permute(squeezed, [dims.index(dim) for dim in order if dim in dims])

    narrow = builder.reshape(arranged(narrow, few, many), tuple(dim[1] if dim in few else 1 for dim in many))
    wide = builder.cast(arranged(wide, many, many), output.dtype)
    product = builder.emit_like(aten.mul.Tensor, wide, builder.cast(narrow, output.dtype))
    total = builder.sum(product, [at for at, dim in enumerate(many) if dim not in kept], output.dtype)
    return builder.reshape(arranged(total, [dim for dim in many if dim in kept], kept), output.shape)


def _named_sizes(value: Value, names: Any) -> list[tuple[Any, Any]]:
    return [(name, size) for name, size in zip(names, value.shape) if size != 1]
