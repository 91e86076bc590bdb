"""Operators that move elements without computing on them."""

from collections.abc import Iterator
from functools import partial

from stageplan.ir import ROWS, Operator, Size
from stageplan.ir.values import Shape, has_rows
from stageplan.sharding.relation import Relation, RelationFunction, all_but, apart_but_for, relate
from stageplan.sharding.types import extent


def reshape(op: Operator) -> Relation:
    """Two dimensions share a factor if equally many elements come before each, as features and their heads do."""
    before = {count: f"r{dim}" for dim, count in _counts_before(op.inputs[0].shape)}
    after = dict(_counts_before(op.output.shape))
    out = [before.get(after.get(dim)) for dim in range(op.output.ndim)]
    source = [f"r{dim}" if f"r{dim}" in out else None for dim in range(op.inputs[0].ndim)]
    return relate(op, self=source, out=out, linear=True, shape_argument="shape")


def _counts_before(shape: Shape) -> Iterator[tuple[int, Size]]:
    count: Size = 1
    for dim, size in enumerate(shape):
        if extent(size) not in (None, 1):
            yield dim, count * ROWS if has_rows(size) else count
        count *= size


def permute(op: Operator) -> Relation:
    pattern = all_but(op.output.ndim)
    return relate(op, self=pattern, out=[pattern[dim] for dim in op.args["dims"]], linear=True)


def repeat(op: Operator) -> Relation:
    return apart_but_for(op, *(dim for dim, times in enumerate(op.args["repeats"]) if times != 1))


def along_dim(op: Operator) -> Relation | None:
    """Slices, joins and the like: each changes its `dim` or `dims`, and leaves the others."""
    dims = op.args.get("dim", op.args.get("dims"))
    if dims is None or dims == []:
        return None
    pattern = all_but(op.output.ndim, *([dims] if isinstance(dims, int) else dims))
    same_rank = {name: pattern for name, value in op.operands if value.ndim == op.output.ndim and name != "repeats"}
    return relate(op, out=pattern, **same_rank)  # type: ignore[arg-type]


def dropping_dim(op: Operator) -> Relation:
    """`select`, `stack` and the like: some tensors have dimension `dim`, and the others lack it."""
    ndim = max(value.ndim for value in (*op.inputs, *op.outputs))
    longer = all_but(ndim, op.args["dim"])
    shorter = [factor for factor in longer if factor]
    patterns = {name: longer if value.ndim == ndim else shorter for name, value in op.operands}
    return relate(op, out=longer if op.output.ndim == ndim else shorter, **patterns)  # type: ignore[arg-type]


def pad(op: Operator) -> Relation:
    widths = op.args["pad"]
    return apart_but_for(op, *(-1 - at // 2 for at, width in enumerate(widths) if width != 0))


def unfold(op: Operator) -> Relation:
    pattern = all_but(op.inputs[0].ndim, op.args["dimension"])
    return relate(op, self=pattern, out=[*pattern, None])


_ALONG_DIM = "slice narrow slice_scatter split_with_sizes cat flip roll diff repeat_interleave"

RULES: dict[str, RelationFunction] = {
    **dict.fromkeys(_ALONG_DIM.split(), along_dim),
    **dict.fromkeys(["select", "select_scatter", "unbind", "stack"], dropping_dim),
    **dict.fromkeys(["pad", "constant_pad_nd"], pad),
    **dict.fromkeys(["tril", "triu"], partial(relate, self="... _ _", out="... _ _")),
    "reshape": reshape,
    "permute": permute,
    "expand": partial(relate, self="...", out="...", linear=True, shape_argument="size"),
    "repeat": repeat,
    "unfold": unfold,
    "view_as_complex": partial(relate, self="... _", out="..."),
    "view_as_real": partial(relate, self="...", out="... _"),
}
