"""Runs any attention a slab at a time: some queries against the keys in their spans, with the model's own operators.

The backward computes each slab again, so none is kept.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from stageplan.ir.values import sum_dtype
from stageplan.regions import routine
from stageplan.torch_internals import SAFE_SOFTMAX, seeded_generator, with_autograd

_FEWEST_QUERIES = 16
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""cuDNN's is built anew for each shape."""
_KERNELS_FOR_GROUPS = [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]


class Recipe(NamedTuple):
    scale: float
    dropout: float
    routine: str
    """Of the scores if it `is_written_out`, and else of the mask, if there is one."""
    is_written_out: bool
    is_plain: bool
    """Whether exact spans say all that the routine does."""
    is_safe: bool = False
    """Whether its softmax gives zeros for a query that sees no key."""
    avoids_efficient: bool = False
    """Whether the model's own call has grouped heads, which a GPU's memory-efficient kernel does not take.

    That kernel gives another result for a query whose keys are all hidden by a finite number.
    """

    def has_fused_kernel(self, on_cpu: bool, itemsize: int) -> bool:
        if self.is_written_out:
            return False
        return not self.dropout if on_cpu else itemsize <= 4 and not self.avoids_efficient


class Inputs(NamedTuple):
    """The first three are rows × heads × positions × size."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    sinks: torch.Tensor | None
    operands: Sequence[torch.Tensor]

    @property
    def flat(self) -> list[torch.Tensor]:
        return [self.query, self.key, self.value, *([] if self.sinks is None else [self.sinks]), *self.operands]

    def like(self, flat: Sequence[torch.Tensor]) -> "Inputs":
        has_sinks = self.sinks is not None
        return Inputs(flat[0], flat[1], flat[2], flat[3] if has_sinks else None, flat[3 + has_sinks :])

    def heads(self, part: int, parts: int) -> "Inputs":
        """Views of one of so many equal shares of the heads. What the heads have in common is whole."""
        if parts == 1:
            return self
        return self.like([t.chunk(parts, 1)[part] if t.ndim > 1 and t.shape[1] > 1 else t for t in self.flat])

    def cut(self, queries: slice, keys: slice) -> "Inputs":
        operands = [_cut(operand, queries, keys) for operand in self.operands]
        return Inputs(self.query[:, :, queries], self.key[:, :, keys], self.value[:, :, keys], self.sinks, operands)


def squares_in_a_slab(recipe: Recipe, rows: int, heads: int, on_cpu: bool, itemsize: int, has_bias: bool) -> int:
    """A fused kernel needs only the mask, which the heads share unless it `has_bias` for each."""
    return rows if recipe.has_fused_kernel(on_cpu, itemsize) and not has_bias else rows * heads


def queries_in_a_slab(squares: int, key_count: int, on_cpu: bool) -> int:
    elements, most = (2**21, 256) if on_cpu else (2**26, 1024)
    return min(max(elements // (squares * key_count), _FEWEST_QUERIES), most)


def _slabs(recipe: Recipe, inputs: Inputs, spans: np.ndarray, wanted: np.ndarray) -> Iterator[tuple[slice, slice]]:
    query, has_bias = inputs.query, any(each.ndim and each.shape[1] > 1 for each in inputs.operands)
    squares = squares_in_a_slab(recipe, query.shape[0], query.shape[1], query.is_cpu, query.itemsize, has_bias)
    size = queries_in_a_slab(squares, inputs.key.shape[2], query.is_cpu)
    for first, end in np.flatnonzero(np.diff(wanted, prepend=False, append=False)).reshape(-1, 2).tolist():
        for queries in (slice(start, min(start + size, end)) for start in range(first, end, size)):
            if len(seeing := spans[:, queries][spans[:, queries, 1] > 0]):
                yield queries, slice(int(seeing[:, 0].min()), int(seeing[:, 1].max()))


def forward(
    recipe: Recipe, inputs: Inputs, spans: np.ndarray, wanted: np.ndarray, seed: int, out: torch.Tensor
) -> None:
    """Writes the `wanted` queries into `out`."""
    with _drawing(recipe, seed, out.device):
        for queries, keys in _slabs(recipe, inputs, spans, wanted):
            slab = inputs.cut(queries, keys)
            # Whether there are gradients may decide on the kernel, and so on what is drawn.
            found = _traced(recipe, slab, [True] * 3)[0].detach() if recipe.dropout else _attend(recipe, slab)
            out[:, :, queries] = found


def backward(
    recipe: Recipe, inputs: Inputs, spans: np.ndarray, wanted: np.ndarray, seed: int, given: torch.Tensor, sums: Inputs
) -> None:
    """Adds the gradients to `sums`, but for those of its tensors that are empty."""
    are_trained = [bool(each.numel()) for each in sums.flat]
    with _drawing(recipe, seed, given.device):
        for queries, keys in _slabs(recipe, inputs, spans, wanted):
            out, leaves = _traced(recipe, inputs.cut(queries, keys), are_trained)
            found = torch.autograd.grad(out, leaves, given[:, :, queries], materialize_grads=True)
            for total, gradient in zip((s for s, has in zip(sums.cut(queries, keys).flat, are_trained) if has), found):
                total.add_(gradient)
            del out, leaves, found


@contextlib.contextmanager
def _drawing(recipe: Recipe, seed: int, device: torch.device) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(sdpa_kernel(_KERNELS_FOR_GROUPS if recipe.avoids_efficient else _KERNELS))
        if recipe.dropout:
            stack.enter_context(seeded_generator(device)).manual_seed(seed)
        yield


def _traced(recipe: Recipe, slab: Inputs, are_trained: Sequence[bool]) -> tuple[torch.Tensor, list[torch.Tensor]]:
    with with_autograd():
        flat = [each.detach() for each in slab.flat]
        leaves = [each.requires_grad_() for each, is_trained in zip(flat, are_trained) if is_trained]
        return _attend(recipe, slab.like(flat)), leaves


def _attend(recipe: Recipe, slab: Inputs) -> torch.Tensor:
    query, key, value, sinks, operands = slab
    shape, groups = (*query.shape[:3], key.shape[2]), query.shape[1] // key.shape[1]
    if not recipe.is_written_out:
        mask = None
        if recipe.routine:
            (mask,) = routine.run(recipe.routine, [None, *operands], look_up=look_up)
            mask = (mask.to(query.dtype) if mask.is_floating_point() else mask).expand(-1, -1, *shape[2:]).contiguous()
        if groups > 1 and not query.is_cpu:
            key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        options = {"scale": recipe.scale, "enable_gqa": query.shape[1] != key.shape[1]}
        return functional.scaled_dot_product_attention(query, key, value, mask, recipe.dropout, **options)  # type: ignore[arg-type]

    by_group = (*key.shape[:2], groups * shape[2], -1)
    inputs = [(query.reshape(by_group) @ key.mT).view(shape), *operands]  # the routine frees these scores
    (scores,) = routine.run(recipe.routine, inputs, look_up=look_up)
    if sinks is not None:
        scores = torch.cat([scores, sinks.expand(*shape[:3], 1)], -1)
    scores = (SAFE_SOFTMAX if recipe.is_safe else torch.softmax)(scores, -1, sum_dtype(scores.dtype))
    scores = functional.dropout((scores if sinks is None else scores[..., :-1]).to(value.dtype), recipe.dropout)
    return (scores.reshape(by_group) @ value).view(*shape[:3], -1)


def _cut(operand: torch.Tensor, queries: slice, keys: slice) -> torch.Tensor:
    """An operand's part of a slab. A table and a number are whole."""
    if operand.ndim != 4:
        return operand
    return operand[..., queries if operand.shape[2] > 1 else slice(None), keys if operand.shape[3] > 1 else slice(None)]


def look_up(table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """From a table with a column for each head, at 1 × 1 × queries × keys."""
    return functional.embedding(ids[:, 0], table).permute(0, 3, 1, 2)
