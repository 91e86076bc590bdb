"""Attention, with grouped key and value heads: how it is split, and which kernel runs it."""

import enum
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from stageplan.ir import Operator, Sizes
from stageplan.ir.traits import SDPA
from stageplan.sharding.relation import Kernel, Relation, RelationFunction, relate
from stageplan.sharding.types import ShardRange
from stageplan.torch_internals import CPU_ATTENTION_TAKES_MORE_SHAPES

LARGEST_FLASH_HEAD = 256
_ALIGNMENT_BYTES = 16


class AttentionKernel(enum.Enum):
    FUSED = enum.auto()
    FUSED_ON_REPEATED_HEADS = enum.auto()
    """The memory-efficient kernel takes no grouped heads, so the lowering repeats them."""
    QUADRATIC = enum.auto()
    """Plain operators, in float32 at least, which keep the square of scores."""


def attention_kernel(op: Operator, sizes: Sizes, on_cpu: bool, trains_mask: bool = False) -> AttentionKernel:
    """The lowering and the cost model both go by this. It follows torch's `sdp_utils`, for GPUs from the A100 on."""
    query, key, value, mask = (op.args[name] for name in ("query", "key", "value", "attn_mask"))
    takes_more = on_cpu and CPU_ATTENTION_TAKES_MORE_SHAPES
    if query.ndim not in ((3, 4) if takes_more else (4,)) or not query.ndim == key.ndim == value.ndim:
        return AttentionKernel.QUADRATIC
    if not query.shape[:-3] == key.shape[:-3] == value.shape[:-3]:
        return AttentionKernel.QUADRATIC
    is_grouped = not query.shape[-3] == key.shape[-3] == value.shape[-3]
    if is_grouped and not op.args["enable_gqa"] and not (takes_more and key.shape[-3] == 1):  # they are broadcast
        return AttentionKernel.QUADRATIC

    key_size, value_size, itemsize = sizes(key.shape[-1]), sizes(value.shape[-1]), op.output.dtype.itemsize
    suits_flash = key_size == value_size and key.shape[-3] == value.shape[-3]
    if on_cpu:
        suits_flash &= not op.args["dropout_p"] and not (mask and (trains_mask or mask.ndim not in (2, query.ndim)))
        return AttentionKernel.FUSED if suits_flash else AttentionKernel.QUADRATIC
    is_skewed = op.args["is_causal"] and sizes(query.shape[-2]) != sizes(key.shape[-2])
    if suits_flash and itemsize == 2 and key_size <= LARGEST_FLASH_HEAD and not mask and not is_skewed:
        return AttentionKernel.FUSED
    if itemsize > 4 or any(size * itemsize % _ALIGNMENT_BYTES for size in (key_size, value_size)):
        return AttentionKernel.QUADRATIC
    return AttentionKernel.FUSED_ON_REPEATED_HEADS if is_grouped else AttentionKernel.FUSED


def attention(op: Operator) -> list[Relation]:
    if op.output.ndim < 3:
        return []
    # `is_causal` counts positions from the first query given, so a rank cannot take later queries alone.
    query = "... h _ _" if op.args["is_causal"] else "... h q _"
    relations = [relate(op, query=query, key="... h _ _", value="... h _ _", attn_mask=query, out=query)]
    if op.args["enable_gqa"]:
        shared = "... _ _ _"
        kernels = {"h": Kernel(with_shared_heads)}
        relations.append(relate(op, query=query, key=shared, value=shared, attn_mask=query, out=query, kernels=kernels))
    return relations


def with_shared_heads(
    part: ShardRange,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attend: Callable[..., torch.Tensor] = functional.scaled_dot_product_attention,
    **args: Any,
) -> torch.Tensor:
    """Some query heads against whole keys and values, for when there are fewer key heads than ranks."""
    group = part.extent // key.shape[-3]
    first, last = part.start // group, (part.stop - 1) // group

    def needed(heads: torch.Tensor) -> torch.Tensor:
        heads = heads.narrow(-3, first, last - first + 1)
        return heads if first == last else heads.repeat_interleave(group, -3).narrow(-3, part.start % group, part.size)

    return attend(query=query, key=needed(key), value=needed(value), **args)


RULES: dict[str, RelationFunction] = {SDPA: attention}
