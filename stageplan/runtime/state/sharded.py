"""One parameter on one rank, and the ways between its shard and the whole."""

import dataclasses
import itertools
from collections.abc import Iterator

import torch
from torch.distributed.tensor import DTensor

from stageplan.passes.fused_projections import FusedOrder
from stageplan.runtime.state.fsdp_units import FsdpUnit
from stageplan.sharding.collectives import Axis, Conversion
from stageplan.sharding.types import Move, SplitDim
from stageplan.torch_internals import laid_out_as, local


@dataclasses.dataclass(frozen=True)
class ShardedParameter:
    parameter: DTensor
    """With the whole shape."""
    window: tuple[slice, ...]
    """Which elements of the whole, in its held order, this rank has."""
    splits: tuple[tuple[Axis, SplitDim], ...]
    """How the whole was cut down to that, first on the model axis or by expert, and then by FSDP."""
    order: FusedOrder | None
    compute_dtype: torch.dtype
    gradient_dtype: torch.dtype
    unit: FsdpUnit | None
    device: torch.device
    """The rank's. The shard may rest on the host."""

    @property
    def rows(self) -> slice | None:
        """The range of dimension 0, in the model's own order, that holds this rank's part. None if that is spread."""
        return self.window[0] if self.window and not (self.order and self.order.dim == 0) else None

    def shard_of(self, values: torch.Tensor) -> torch.Tensor:
        """This rank's part of a tensor like the parameter or like its `rows`, in the model's own order."""
        window = self.window
        if self.rows:
            window = (slice(None), *window[1:])
            if len(values) == len(self.parameter):
                values = values[self.rows]
        return (self.order.held(values) if self.order else values)[window] if values.numel() else values[window]

    def place(self, target: torch.Tensor, first_row: int) -> None:
        """Write this rank's part into some rows of the whole, in the model's own order. It needs no other rank."""
        shard = local(self.parameter).detach()
        for inside, outside in self._stretches():
            if not outside:
                target.copy_(shard)
                continue
            start, stop = max(outside[0].start, first_row), min(outside[0].stop, first_row + len(target))
            if start < stop:
                rows = shard[inside][start - outside[0].start : stop - outside[0].start]
                target[(slice(start - first_row, stop - first_row), *outside[1:])].copy_(rows)

    def _stretches(self) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
        """The parts of the shard that are contiguous in the model's own order too: where each is here, and there."""
        if self.order is None:
            yield (), self.window
            return
        dim, own, held_at = self.order.dim, self.window[self.order.dim], 0
        for group in range(self.order.groups):
            for part, part_at in zip(self.order.parts, itertools.accumulate(self.order.parts, initial=0)):
                width = part // self.order.groups
                start, stop = max(held_at, own.start), min(held_at + width, own.stop)
                if start < stop:
                    shift = part_at + group * width - held_at
                    inside = (*[slice(None)] * dim, slice(start - own.start, stop - own.start))
                    yield inside, (*self.window[:dim], slice(start + shift, stop + shift), *self.window[dim + 1 :])
                held_at += width

    def whole(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The parameter, or a tensor laid out like it, in the model's own order. All the submesh's ranks call this."""
        whole = self.gathered(tensor, dtype)
        return self.order.original(whole) if self.order else whole

    def gathered(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        whole = local(tensor).detach().to(self.device, dtype)
        for axis, cut in reversed(self.splits):
            whole = Conversion.of((Move.ALL_GATHER, Move.NOTHING), axis, cut, None)(whole)
        return whole

    def scattered(self, partial_sum: torch.Tensor) -> torch.Tensor:
        """The way back of `gathered`, for a gradient: this rank's shard of the sum over those ranks."""
        for axis, cut in self.splits:
            partial_sum = Conversion.of((Move.REDUCE_SCATTER, Move.NOTHING), axis, None, cut)(partial_sum)
        return partial_sum.to(local(self.parameter).device)

    def has_layout_of(self, tensor: DTensor) -> bool:
        return (tensor.shape, tensor.placements) == (self.parameter.shape, self.parameter.placements)

    def like(self, shard: torch.Tensor) -> DTensor:
        """A DTensor that is laid out like the parameter, on the parameter's device."""
        return laid_out_as(self.parameter, shard.to(local(self.parameter).device))
