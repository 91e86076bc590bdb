"""What selective recomputation keeps: the results of the kernels behind a block's products and attention."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from stageplan.ir.operator import aten
from stageplan.regions.attention.kernel import attend
from stageplan.regions.experts.kernel import run_experts
from stageplan.regions.head.kernel import statistics_in_tiles
from stageplan.torch_internals import overload_of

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
) | {overload_of(attend), overload_of(statistics_in_tiles), overload_of(run_experts)}


Contexts = tuple[AbstractContextManager[object], AbstractContextManager[object]]
"""For the forward pass, and for its recomputation."""


def keep_all_products() -> Contexts:
    """For a compiled block, in which nothing is overwritten. It keeps a router's choices too."""
    return create_selective_checkpoint_contexts([*_PRODUCT_KERNELS, aten.topk.default])


def keep_choices() -> Contexts:
    """For a compiled block, whose backward would otherwise choose again, with other rounding."""
    return create_selective_checkpoint_contexts([aten.topk.default])


class SelectiveCheckpoint:
    """Leaves out the products inside other operators. A GRU or a Function may go on to overwrite their results."""

    def __init__(self) -> None:
        self._is_keeping = False

    def keeping(self, product: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._is_keeping = True
        try:
            return product(*args, **kwargs)
        finally:
            self._is_keeping = False

    def contexts(self) -> Contexts:
        return create_selective_checkpoint_contexts(
            lambda context, kernel, *_, **__: _policy(context, kernel if self._is_keeping else None)
        )


def _policy(_: object, kernel: object, *args: object, **kwargs: object) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if kernel in _PRODUCT_KERNELS else CheckpointPolicy.PREFER_RECOMPUTE
