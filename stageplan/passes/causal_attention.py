"""Restores the fused attention call that export loses.

Run eagerly, a causal model calls attention with `is_causal=True` and no mask. Traced, it builds a dense mask and
repeats its key and value heads. Where the mask depends on no input's contents, it is computed and compared with the
causal one. That holds only for the length tried (a sliding window is causal up to its width), so each new length is
tried again.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch

from stageplan.ir.builder import Builder, Replacement, rewrite
from stageplan.ir.graph import Graph, Operator, Sizes, Value

_CPU = torch.device("cpu")
_ELEMENTS_AT_ONCE = 2**23


def restore_causal_attention(graph: Graph, sizes: Sizes) -> tuple[Graph, tuple[Graph, ...]]:
    """The rewritten graph, and a graph for each mask that it takes to be causal."""
    dropped: dict[Value, Graph | None] = {}

    def restore(builder: Builder, operator: Operator) -> Replacement:
        if operator.name != "scaled_dot_product_attention":
            return None
        args = dict(operator.args)
        if (mask := args["attn_mask"]) is not None:
            lengths = (args["query"].shape[-2], args["key"].shape[-2])
            if mask.shape[-2:] != lengths or lengths[0] != lengths[1] or mask in graph.staged:
                return None
            if mask not in dropped:
                alone = graph.pruned(outputs={"mask": mask}, updates={})
                dropped[mask] = alone if alone.is_constant and is_causal(alone, sizes) else None
            if dropped[mask] is None:
                return None
            args |= {"attn_mask": None, "is_causal": True}
        key, value = _before_repeating(builder, args["key"]), _before_repeating(builder, args["value"])
        if key and value and key.shape[1] == value.shape[1]:
            args |= {"key": key, "value": value, "enable_gqa": True}
        return builder.add(dataclasses.replace(operator, args=args))

    return rewrite(graph, restore), tuple(mask for mask in dropped.values() if mask)


def _before_repeating(builder: Builder, heads: Value) -> Value | None:
    """The heads that `heads` repeats, each several times in a row."""
    expanded = builder.source(heads, "reshape")
    grouped = builder.source(expanded, "expand")
    if heads.ndim != 4 or grouped is expanded or grouped.ndim not in (4, 5):
        return None
    shape = (heads.shape[0], grouped.shape[1], *heads.shape[2:])
    if grouped.shape not in ((*shape[:2], 1, *shape[2:]), (shape[0], 1, *shape[2:])):
        return None
    if (expanded.shape[: expanded.ndim - 3], expanded.shape[-2:]) != (shape[: expanded.ndim - 3], shape[-2:]):
        return None
    return builder.reshape(grouped, shape)


def is_causal(graph: Graph, sizes: Sizes) -> bool:
    """Whether the graph's mask lets each query see exactly the keys up to its own position."""
    mask, sizes = graph.outputs["mask"], sizes.with_rows(2)
    length = sizes(mask.shape[-1])
    keys, step = np.arange(length, dtype=np.int32), max(_ELEMENTS_AT_ONCE // length, 1)
    whole: dict[Value, torch.Tensor] = {value: tensor.cpu() for value, tensor in graph.constants.items()}
    for start in range(0, length, step):
        queries = slice(start, start + step)
        part, visible = _query_rows(graph, mask, queries, sizes, whole), torch.from_numpy(keys <= keys[queries, None])
        if part.dtype == torch.bool:
            is_right = not np.logical_xor(part.numpy(), visible.numpy()).any()  # many times as fast as torch's
        else:
            is_right = bool(torch.where(visible, part == 0, part <= torch.finfo(part.dtype).min).all())
        if not is_right:
            return False
    return True


def _query_rows(
    graph: Graph, value: Value, rows: slice, sizes: Sizes, whole: dict[Value, torch.Tensor]
) -> torch.Tensor:
    """`value[..., rows, :]`, up to broadcasting. A long sequence's whole mask would not fit in memory."""
    operator = graph.producers.get(value)
    if operator and operator.name == "expand":
        return _query_rows(graph, operator.inputs[0], rows, sizes, whole)
    if operator and operator.inputs and _broadcasts(operator):
        return operator.run([_query_rows(graph, v, rows, sizes, whole) for v in operator.inputs], sizes, _CPU)[0]
    _compute(graph.ancestors([value]), sizes, whole)
    tensor = whole[value]
    return tensor[..., rows, :] if tensor.ndim > 1 and tensor.shape[-2] > 1 else tensor


def _broadcasts(operator: Operator) -> bool:
    tags = getattr(operator.target, "tags", ())
    return torch.Tag.pointwise in tags or operator.name in ("to", "where", "__and__", "__or__")


def _compute(operators: Sequence[Operator], sizes: Sizes, known: dict[Value, torch.Tensor]) -> None:
    for operator in operators:
        if operator.output not in known:
            known.update(zip(operator.outputs, operator.run([known[value] for value in operator.inputs], sizes, _CPU)))
