"""Traces a call of FlexAttention as plain attention, which then becomes the attention region.

Its own kernel has no backward on a CPU.

Its functions are written for one score. Here they run once, on indices that broadcast to rows × heads × queries × keys.
"""

import math
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention.flex_attention import noop_mask
from torch.overrides import TorchFunctionMode

from stageplan.errors import CaptureError
from stageplan.ir.values import sum_dtype
from stageplan.torch_internals import FLEX_ATTENTION, FLEX_DEVICE_CHECK, SAFE_SOFTMAX, FlexBlocks, pytree


def as_plain_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: Callable[..., Any],
    block_mask: tuple[Any, ...],
    scale: float,
    kernel_options: dict[str, Any],
    *_: object,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Takes and gives what torch's operator does: the result, and each query's log-sum-exp and greatest score."""
    blocks, shape = FlexBlocks.of(block_mask), (*query.shape[:3], key.shape[2])
    if blocks.mask_mod is noop_mask and blocks.are_several:
        raise CaptureError("FlexAttention is given a BlockMask without a mask_mod. Make it with create_block_mask.")
    indices = [
        torch.arange(size, device=query.device).view([size if at == dim else 1 for at in range(4)])
        for dim, size in enumerate(shape)
    ]
    mask = None if blocks.mask_mod is noop_mask else _for_all_scores(blocks.mask_mod, indices, indices[1])
    keys, values = (_for_each_head(each, query) for each in (key, value))
    products = (query @ keys.mT).to(sum_dtype(query.dtype)) * scale
    scores = changed = _for_all_scores(score_mod, [products, *indices], indices[1])
    scores = scores.expand(shape) if mask is None else scores.expand(shape).masked_fill(~mask, -math.inf)
    if changed is products:
        mask = None if mask is None else mask.expand(-1, -1, *shape[2:]) if mask.ndim else mask.expand(shape[2:])
        result = functional.scaled_dot_product_attention(query, keys, values, mask, scale=scale)
    else:
        result = SAFE_SOFTMAX(scores, -1).to(value.dtype) @ values
    base = 1 if kernel_options.get("BACKEND") == "FLASH" else math.log(2)
    return result, scores.logsumexp(-1) / base, scores.amax(-1) / base


def is_checking_device() -> bool:
    """Whether FlexAttention is asking if a tensor requires a gradient. It is told no: its own backward will not run."""
    return any(frame.f_code is FLEX_DEVICE_CHECK for frame, _ in traceback.walk_stack(None))


class AsPlainAttention(TorchFunctionMode):
    """For an eager region on a CPU. It needs torch's stance `force_eager`."""

    was_needed = False

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func == torch.Tensor.requires_grad.__get__ and is_checking_device():  # type: ignore[attr-defined]
            return False
        self.was_needed |= func is FLEX_ATTENTION
        return (as_plain_attention if func is FLEX_ATTENTION else func)(*args, **(kwargs or {}))


def _for_each_head(grouped: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    rows, heads, groups = query.shape[0], query.shape[1], grouped.shape[1]
    repeated = grouped[:, :, None].expand(rows, groups, heads // groups, *grouped.shape[2:])
    return repeated.reshape(rows, heads, *grouped.shape[2:])


def _for_all_scores(function: Callable[..., Any], arguments: Sequence[torch.Tensor], heads: torch.Tensor) -> Any:
    with _OneScore(arguments, heads):
        result = function(*arguments)
    return result if isinstance(result, torch.Tensor) else torch.full((), result, device=heads.device)


@dataclass(frozen=True)
class _Indexed:
    """A tensor of which only the first dimensions have their index yet, as after the first step of `x[b][q]`."""

    mode: "_OneScore"
    tensor: torch.Tensor
    indices: tuple[Any, ...] = ()

    def __getitem__(self, more: Any) -> Any:
        indices = (*self.indices, *(more if isinstance(more, tuple) else [more]))
        if any(not isinstance(each, int | torch.SymInt | torch.Tensor) for each in indices):
            raise CaptureError(_NOT_POINTWISE)
        if len(indices) < self.tensor.ndim:
            return _Indexed(self.mode, self.tensor, indices)
        return self.mode.entries(self.tensor, indices)


_NOT_POINTWISE = "A function for FlexAttention may only index tensors, and compute with single entries."


class _OneScore(TorchFunctionMode):
    """Keeps what a function computes from its arguments as it would be for single numbers."""

    def __init__(self, arguments: Sequence[torch.Tensor], heads: torch.Tensor) -> None:
        super().__init__()
        self._spread, self._heads, self._is_indexing = set(arguments), heads, False

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        given = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if self._is_indexing or self._spread.isdisjoint(given):
            return func(*args, **(kwargs or {}))
        if func is torch.Tensor.__getitem__ and args[0] not in self._spread:
            return _Indexed(self, args[0])[args[1]]
        if any(tensor.ndim and tensor not in self._spread for tensor in given):
            raise CaptureError(_NOT_POINTWISE)
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not func.__name__.startswith("new_"):
            if result.shape != torch.broadcast_shapes(*(tensor.shape for tensor in given)):
                raise CaptureError(_NOT_POINTWISE)
            self._spread.add(result)
        return result

    def entries(self, tensor: torch.Tensor, indices: tuple[Any, ...]) -> torch.Tensor:
        """A bias for each distance is looked up as an embedding, which the region does for a few queries at a time."""
        self._is_indexing = True
        others = [each for each in indices if each is not self._heads]
        ids = others[0] if len(others) == 1 and others[0] in self._spread else None
        if ids is not None and tensor.is_floating_point() and all(type(n) is int and n == 1 for n in ids.shape[:2]):
            table = tensor[:, None] if tensor.ndim == 1 else tensor.T if indices[0] is self._heads else tensor
            result = functional.embedding(ids.reshape(ids.shape[2:]) % len(table), table).permute(2, 0, 1)[None]
        else:
            result = tensor[indices]
        self._is_indexing = False
        self._spread.add(result)
        return result
