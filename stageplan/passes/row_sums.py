"""Writes a weighted sum over rows, such as `losses @ weights`, as a product and a sum, which pieces can add up."""

from typing import Any

from stageplan.ir.builder import Builder, Replacement, rewrite
from stageplan.ir.graph import Graph, Operator, Value, aten, has_rows
from stageplan.sharding.rules import relations_of

_PRODUCTS = frozenset({"matmul", "mm", "mv", "dot", "einsum"})


def spell_out_row_sums(graph: Graph) -> Graph:
    return rewrite(graph, _as_product_and_sum)


def _as_product_and_sum(builder: Builder, operator: Operator) -> Replacement:
    """Only where one factor has every dimension of the other, so that the product is no larger than that."""
    output = operator.output
    with_rows = [any(map(has_rows, value.shape)) for value in (*operator.inputs, output)]
    if operator.name not in _PRODUCTS or with_rows != [True, True, False] or not relations_of(operator):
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
