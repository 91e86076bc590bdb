"""Keeps attention with grouped heads on a fused kernel, on devices where it would fall to the quadratic one."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from stageplan.ir import Operator, Sizes
from stageplan.sharding.rules.attention import AttentionKernel, attention_kernel, with_shared_heads


def attention_on(
    device: torch.device, operator: Operator, sizes: Sizes, function: Callable[..., Any]
) -> Callable[..., Any]:
    """What to call in place of `function`, which is the operator's target or its strategy's kernel."""
    if attention_kernel(operator, sizes, device.type == "cpu") != AttentionKernel.FUSED_ON_REPEATED_HEADS:
        return function
    if function is with_shared_heads:
        return functools.partial(with_shared_heads, attend=_with_repeated_heads)
    return _with_repeated_heads if function is operator.target else function


def _with_repeated_heads(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any, enable_gqa: bool, **options: Any
) -> torch.Tensor:
    def repeated(heads: torch.Tensor) -> torch.Tensor:
        group = query.shape[-3] // heads.shape[-3]
        return heads.repeat_interleave(group, -3) if group > 1 else heads

    return functional.scaled_dot_product_attention(query, repeated(key), repeated(value), *args, **options)
