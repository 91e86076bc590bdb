"""A sum or a mean that leaves some entries out: the filler among rows or positions, or what a mask did not select."""

import math

from stageplan.ir import Builder, Operator, Size, Value, aten
from stageplan.ir.values import sum_dtype
from stageplan.sharding.places import Place
from stageplan.sharding.rules.reductions import reduced_dims


def masked_sum(builder: Builder, reduction: Operator, source: Value, place: Place, is_real: Value) -> Value:
    """The sum of `source` over the reduction's dimensions. `is_real` has a flag for each entry of the factor.

    The other dimensions are summed first, so that the mask meets only a few numbers.
    """
    dtype, entries = sum_dtype(reduction.output.dtype), place.dim + 1
    unfolded = builder.reshape(source, place.unfolded(source.shape))  # (..., outer, entries, inner, ...)
    others = {entries - 1, entries + 1, *(dim + 2 if dim > place.dim else dim for dim in reduced_dims(reduction))}
    by_entry = builder.sum(unfolded, [dim for dim in sorted(others) if unfolded.shape[dim] != 1], dtype)
    is_real = builder.reshape(is_real, (place.size, *[1] * (unfolded.ndim - entries - 1)))
    by_entry = builder.emit(aten.where.ScalarOther, by_entry.shape, dtype, is_real, by_entry, 0)
    return builder.reshape(builder.sum(by_entry, [entries], dtype), reduction.output.shape)


def flags_for(builder: Builder, is_real: Value, value: Value, place: Place) -> Value:
    """From a flag for each entry of the factor, flags that broadcast to the value."""
    dim = place.dim
    flags = builder.expand(builder.reshape(is_real, (1, place.size, 1)), place.unfolded(value.shape)[dim : dim + 3])
    return builder.reshape(flags, (value.shape[dim], *[1] * (value.ndim - dim - 1)))


def term_count(reduction: Operator) -> Size:
    """How many numbers go into each of its results."""
    return math.prod(reduction.inputs[0].shape[dim] for dim in reduced_dims(reduction))


def from_total(builder: Builder, reduction: Operator, total: Value, count: Size | Value) -> Value:
    """The reduction's result, from the sum of its `count` terms."""
    if reduction.is_a("mean"):
        total = builder.emit_like(aten.div.Tensor, total, count)
    return builder.cast(total, reduction.output.dtype)
