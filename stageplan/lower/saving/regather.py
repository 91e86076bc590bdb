"""Keeps only the shard of a gathered activation for backward, which gathers it again (arXiv 2205.05198)."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import checkpoint

from stageplan.sharding.collectives import Conversion
from stageplan.torch_internals import storage_id


def gather(conversion: Conversion, shard: torch.Tensor) -> torch.Tensor:
    """Contiguous, or a product would save a copy of its own."""
    return conversion(shard).contiguous()


def gather_compiled(conversion: Conversion, shard: torch.Tensor) -> torch.Tensor:
    """The compiler chooses what to save, and never saves what a checkpoint makes."""
    return checkpoint(gather, conversion, shard, use_reentrant=False, preserve_rng_state=False)


class _View(NamedTuple):
    size: torch.Size
    stride: tuple[int, ...]
    offset: int


class _Save(torch.autograd.Function):
    """Holds a tensor as autograd does, so that it is offloaded with the rest. No backward comes here."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(tensor)
        return anchor.clone()


class Regather:
    """For one gathered tensor in eager code. All the products that save it share one gather in backward."""

    def __init__(self, conversion: Conversion, shard: torch.Tensor, whole: torch.Tensor) -> None:
        anchor = torch.empty(0, device="cpu", requires_grad=True)
        self._conversion, self._saver = conversion, _Save.apply(anchor, shard.detach())
        """On torch 2.11 its `grad_fn` alone would not keep what is saved."""
        self._storage, self._offset = storage_id(whole), whole.storage_offset()
        self._saves = self._loads = 0
        self._whole: torch.Tensor | None = None

    def saving(self) -> AbstractContextManager[Any]:
        """Around a product of the gathered tensor."""
        return torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)

    def _pack(self, tensor: torch.Tensor) -> torch.Tensor | _View:
        if storage_id(tensor) != self._storage:
            return tensor.detach()
        self._saves += 1
        return _View(tensor.shape, tensor.stride(), int(tensor.storage_offset() - self._offset))

    def _unpack(self, saved: torch.Tensor | _View) -> torch.Tensor:
        if not isinstance(saved, _View):
            return saved
        whole = gather(self._conversion, *self._saver.grad_fn.saved_tensors) if self._whole is None else self._whole
        self._loads += 1
        self._whole = whole if self._loads % self._saves else None
        return whole.as_strided(saved.size, saved.stride, whole.storage_offset() + saved.offset)
