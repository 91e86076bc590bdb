"""The model's buffers. They stay in the model, where the user can read and write them, and every rank has them all."""

from collections.abc import Collection, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import nn

from stageplan.modules import copy_attributes, replace_tensors
from stageplan.sharding.collectives import Axis
from stageplan.torch_internals import own_tensors


class Buffers:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device = model, device
        self._places: dict[str, tuple[dict[str, torch.Tensor], str]] = {}
        """The table of each buffer's module, and its key there."""
        for name in dict(model.named_buffers()):
            path, _, key = name.rpartition(".")
            self._places[name] = own_tensors(model.get_submodule(path))[1], key

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def __getitem__(self, name: str) -> torch.Tensor:
        table, own = self._places[name]
        return table[own]

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: self[name] for name in self._places}

    def are_in_place(self) -> bool:
        """Whether the model still has these buffers and no others, in the modules that had them."""
        now = dict(self._model.named_buffers())
        return now.keys() == self._places.keys() and all(now[n] is t.get(own) for n, (t, own) in self._places.items())

    @torch.no_grad()
    def fill(self, values: Mapping[str, torch.Tensor]) -> None:
        """Give the buffers these values, on the rank's device. One that is there already stays the same object."""
        replacements = {}
        for name, value in values.items():
            buffer = self[name]
            is_alike = (buffer.device, buffer.shape) == (self._device, value.shape)
            if is_alike and buffer.is_contiguous() and not buffer.is_inference():
                buffer.copy_(value)
            else:
                replacements[buffer] = value.to(self._device, buffer.dtype, copy=True)
                copy_attributes(buffer, replacements[buffer])
        if replacements:
            replace_tensors(self._model, replacements)

    def move_to_device(self) -> None:
        """Those that the user has assigned from elsewhere."""
        self.fill({n: t for n, t in self.tensors.items() if t.device != self._device or t.is_inference()})

    def share_updates(
        self, updated: Collection[str], own: Collection[str], data: Axis, groups: Sequence[dist.ProcessGroup]
    ) -> None:
        """Give every rank the buffers that its stages wrote: the data axis's mean for floats, else its first rank's.

        For each buffer, one line of ranks along the data axis has it among its `own`. The sum is over each of `groups`.
        """
        for is_float, dtype in ((True, torch.float64), (False, torch.int64)):
            names = [name for name in updated if self[name].is_floating_point() == is_float]
            if not names:
                continue
            buffers, parts = [self[name].detach() for name in names], []
            for name, buffer in zip(names, buffers):
                part = buffer.reshape(-1).to(dtype)
                counts = name in own and (is_float or data.rank == 0)
                share = part / data.ranks if is_float else part
                parts.append(share if counts else torch.zeros_like(part))
            flat = torch.cat(parts)
            for group in groups:
                dist.all_reduce(flat, group=group)
            for buffer, part in zip(buffers, flat.split([buffer.numel() for buffer in buffers])):
                buffer.copy_(part.view(buffer.shape))
