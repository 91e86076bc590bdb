"""What a conversion does on a rank together with its linear layers, whose weights are taken to be split."""

import math

from stageplan.ir import Graph, Sizes, Value
from stageplan.ir.deferral import linear_operands
from stageplan.ir.work import Exchange, Kernels, Work, WorkItem
from stageplan.regions.overlap.match import Overlap

CHUNKS = (2, 4, 8)


def products_alone(graph: Graph, sizes: Sizes, overlap: Overlap, value: Value, ranks: int, chunks: int = 1) -> Work:
    *leading, width = sizes.shape(value)
    tokens, itemsize = math.prod(leading), value.dtype.itemsize
    forward, backward, deferred = list[Kernels](), list[Kernels](), list[Kernels]()
    for layer in filter(None, map(linear_operands, overlap.products)):
        other = math.prod(layer.weight.shape) // width // ranks
        inner, outer = (width, other) if overlap.gathers else (other, width)
        flops, moved_bytes = 2 * tokens * inner * outer, itemsize * (tokens * (inner + outer) + chunks * inner * outer)
        forward.append(Kernels(chunks, flops, moved_bytes, (max(tokens // chunks, 1), outer)))
        if layer.data in graph.differentiable:
            backward.append(Kernels(chunks, flops, moved_bytes, (max(tokens // chunks, 1), inner)))
        if layer.weight in graph.differentiable:
            count = 1 if overlap.gathers else chunks
            deferred.append(Kernels(count, flops, moved_bytes + (count - 1) * itemsize * inner * outer, (outer, inner)))
    return Work(forward, backward, deferred, dtype=value.dtype)


def with_conversion(
    graph: Graph, sizes: Sizes, overlap: Overlap, value: Value, ranks: int, chunks: int, regathers: bool
) -> Work:
    """Nothing runs beside the first chunk of a gather, or the last of a forward's reduce-scatter."""
    whole_bytes, products = sizes.bytes(value), products_alone(graph, sizes, overlap, value, ranks, chunks)
    layers = list(filter(None, map(linear_operands, overlap.products)))
    weight_bytes = [sizes.bytes(layer.weight) // ranks for layer in layers if layer.weight in graph.differentiable]
    other_bytes = (
        sum(sizes.bytes(op.output if overlap.gathers else each.data) for op, each in zip(overlap.products, layers))
        / ranks
    )

    def exchanges(kind: str, exposed: int) -> list[WorkItem]:
        return [Exchange(kind, whole_bytes // chunks, "model", at >= exposed) for at in range(chunks)]

    def copies(size: float, count: int = 1) -> Kernels:
        return Kernels(chunks * count, 0, 2 * size)

    forward = [*products.forward, copies(other_bytes, len(layers))]
    backward = [*products.backward, forward[-1]] if products.backward else []
    if overlap.gathers:
        forward += [*exchanges("all-gather", 1), *([copies(whole_bytes)] if weight_bytes and not regathers else [])]
        backward += [*exchanges("all-gather", 0), copies(whole_bytes)] if weight_bytes and regathers else []
        backward += exchanges("reduce-scatter", 0 if weight_bytes else 1) if value in graph.differentiable else []
    else:
        forward += exchanges("reduce-scatter", 1)
        backward += [*exchanges("all-gather", 1), copies(other_bytes)] if value in graph.differentiable else []
    temporary_bytes = whole_bytes + other_bytes + sum(weight_bytes) - min(weight_bytes, default=0)
    return Work(forward, backward, products.deferred, temporary_bytes=temporary_bytes, dtype=value.dtype)
