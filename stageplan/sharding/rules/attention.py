"""Attention, with grouped key and value heads."""

from typing import Any

import torch
from torch.nn import functional

from stageplan.ir.graph import Operator
from stageplan.sharding.relation import Kernel, Relation, RelationFunction, relate
from stageplan.sharding.types import ShardRange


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
    part: ShardRange, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **args: Any
) -> torch.Tensor:
    """Some query heads against whole keys and values, for when there are fewer key heads than ranks."""
    group = part.extent // key.shape[-3]
    first, last = part.start // group, (part.stop - 1) // group

    def needed(heads: torch.Tensor) -> torch.Tensor:
        heads = heads.narrow(-3, first, last - first + 1)
        return heads if first == last else heads.repeat_interleave(group, -3).narrow(-3, part.start % group, part.size)

    return functional.scaled_dot_product_attention(query, needed(key), needed(value), **args)


RULES: dict[str, RelationFunction] = {"scaled_dot_product_attention": attention}
