"""The tensors around attention's kernel that do not shrink with a rank's share of the work, or are not always kept."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from stageplan.ir.operator import Operator
from stageplan.sharding.rules.attention import AttentionKernel


class AttentionBytes(NamedTuple):
    """On one rank."""

    mask: int = 0
    """torch turns a boolean mask into one to add. Where heads share a mask, each rank has all of it."""
    repeated_heads: int = 0
    scores: int = 0
    """Of the quadratic kernel's first product."""

    @property
    def copies(self) -> int:
        """What a fused kernel takes and keeps in place of the operator's inputs."""
        return self.mask + self.repeated_heads


def attention_bytes(
    operator: Operator, kernel: AttentionKernel, shapes: Mapping[str, tuple[int, ...]]
) -> AttentionBytes:
    """`shapes` are the rank's, by the argument's name."""
    query, key, value, itemsize = shapes["query"], shapes["key"], shapes["value"], operator.output.dtype.itemsize
    if kernel == AttentionKernel.QUADRATIC:
        return AttentionBytes(scores=math.prod(query[:-1]) * key[-2] * max(itemsize, 4))
    mask, repeats = operator.args["attn_mask"], kernel == AttentionKernel.FUSED_ON_REPEATED_HEADS
    return AttentionBytes(
        mask=math.prod(shapes["attn_mask"]) * itemsize if mask and mask.dtype == torch.bool else 0,
        repeated_heads=math.prod(query[:-2]) * key[-2] * (key[-1] + value[-1]) * itemsize if repeats else 0,
    )
