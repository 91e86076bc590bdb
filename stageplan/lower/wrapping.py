"""Recomputation and compilation, around a lowered block."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from stageplan.graph.ir import aten

_PRODUCT_KERNELS = frozenset(
    operator.default
    for operator in (
        aten.mm,
        aten.addmm,
        aten.bmm,
        aten.baddbmm,
        aten.convolution,
        aten._grouped_mm,
        aten._scaled_dot_product_flash_attention,
        aten._scaled_dot_product_flash_attention_for_cpu,
        aten._scaled_dot_product_efficient_attention,
        aten._scaled_dot_product_cudnn_attention,
    )
)


def wrap(forward: Callable[..., Any], recompute: str, compiled: bool, is_random: bool) -> Callable[..., Any]:
    if not compiled:
        return _recomputed(forward, recompute)
    if is_random:  # seeding a draw breaks the graph, and a break inside a checkpoint would leave all of it eager
        return _recomputed(torch.compile(forward, dynamic=False), recompute)
    inner = _recomputed(forward, recompute)
    # torch keeps compiled graphs by code object, and only a few for each. So every block gets a function of its own.
    names = {"inner": inner}
    exec("def block(draws, *inputs): return inner(None, *inputs)", names)
    return torch.compile(names["block"], dynamic=False)


def _recomputed(forward: Callable[..., Any], recompute: str) -> Callable[..., Any]:
    if recompute == "none":
        return forward
    options: dict[str, Any] = {"context_fn": _keeping_products} if recompute == "selective" else {}
    return partial(checkpoint, forward, use_reentrant=False, preserve_rng_state=False, **options)


def _keeping_products() -> Any:
    return create_selective_checkpoint_contexts(_policy)


def _policy(_: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if operator in _PRODUCT_KERNELS else CheckpointPolicy.PREFER_RECOMPUTE
