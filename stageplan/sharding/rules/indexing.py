"""Operators that read or write at positions that a tensor gives."""

from functools import partial

from stageplan.ir import Operator
from stageplan.sharding.relation import Relation, RelationFunction, all_but, apart_but_for, factors, relate


def gather(op: Operator) -> Relation | None:
    """`gather` and `scatter`. Their tensors may differ in size off `dim`, and then only overlap."""
    tensors, dim = (*op.inputs, op.output), op.args["dim"]
    if dim is None or any(value.ndim != op.output.ndim for value in tensors):
        return None
    differing = [at for at, sizes in enumerate(zip(*(value.shape for value in tensors))) if len(set(sizes)) > 1]
    return apart_but_for(op, dim, *differing)


def index_select(op: Operator) -> Relation:
    pattern = all_but(op.output.ndim)
    return relate(op, self=all_but(op.output.ndim, op.args["dim"]), index=[pattern[op.args["dim"]]], out=pattern)


def index_dims(op: Operator) -> range:
    """The output dimensions of `tensor[indices]` that the indices' broadcast shape fills."""
    indexed = [dim for dim, index in enumerate(op.args["indices"]) if index is not None]
    adjacent = indexed == list(range(indexed[0], indexed[-1] + 1))
    start = indexed[0] if adjacent else 0
    return range(start, start + max(value.ndim for value in op.inputs[1:]))


def index(op: Operator) -> Relation | None:
    if any(value.dtype.itemsize == 1 for value in op.inputs[1:]):
        return None  # a mask
    source, indices, filled = op.inputs[0], op.args["indices"], index_dims(op)
    pattern = [None if dim < len(indices) and indices[dim] is not None else f"s{dim}" for dim in range(source.ndim)]
    kept = [factor for factor in pattern if factor]
    out = [*kept[: filled.start], *all_but(len(filled)), *kept[filled.start :]]
    inputs = (factors(pattern, source), *(factors("...", value) for value in op.inputs[1:]))
    return Relation(inputs, (factors(out, op.output),))


def searchsorted(op: Operator) -> Relation:
    """There is one sorted sequence, or one for each row of the values."""
    is_one = op.args["sorted_sequence"].ndim == 1
    return relate(op, self="... v", others="_" if is_one else "... _", out="... v")


RULES: dict[str, RelationFunction] = {
    **dict.fromkeys(["gather", "scatter", "scatter_add", "take_along_dim"], gather),
    "bucketize": partial(relate, self="...", out="..."),
    "isin": partial(relate, elements="...", out="..."),
    "searchsorted": searchsorted,
    "index_select": index_select,
    "index": index,
    "one_hot": partial(relate, self="...", out="... _"),
}
