"""The model's buffers. Every rank has them all, and moves to its device those that it uses."""

from collections.abc import Collection, Mapping, Sequence

import torch
import torch.distributed as dist

from stageplan.lower.collectives import Axis
from stageplan.torch_internals import version_of


class Buffers:
    def __init__(self, tensors: Mapping[str, torch.Tensor], device: torch.device) -> None:
        self.tensors = dict(tensors)
        self._device = device
        self._on_host: dict[str, tuple[int, torch.Tensor]] = {}

    def on(self, device: torch.device, name: str) -> torch.Tensor:
        """The buffer on `device`. Once it has been on the rank's own, that copy is the one that is kept and written."""
        tensor = self.tensors[name]
        if device == self._device:
            self.tensors[name] = tensor.to(device)
            return self.tensors[name]
        if tensor.device == device:
            return tensor
        if self._on_host.get(name, (None,))[0] != version_of(tensor):  # fetching it would stall every step
            self._on_host[name] = version_of(tensor), tensor.to(device)
        return self._on_host[name][1]

    def share_updates(
        self, updated: Collection[str], own: Collection[str], data: Axis, groups: Sequence[dist.ProcessGroup]
    ) -> None:
        """Give every rank the buffers that a call wrote: the data axis's mean for floats, else its first rank's.

        For each buffer, one line of ranks along the data axis has it among its `own`. The sum is over each of `groups`.
        """
        for is_float, dtype in ((True, torch.float64), (False, torch.int64)):
            names = [name for name in updated if self.tensors[name].is_floating_point() == is_float]
            if not names:
                continue
            buffers, parts = [self.on(self._device, name).detach() for name in names], []
            for name, buffer in zip(names, buffers):
                part = buffer.reshape(-1).to(dtype)
                counts = name in own and (is_float or data.rank == 0)
                parts.append(torch.zeros_like(part) if not counts else part / data.ranks if is_float else part)
            flat = torch.cat(parts)
            for group in groups:
                dist.all_reduce(flat, group=group)
            for buffer, part in zip(buffers, flat.split([buffer.numel() for buffer in buffers])):
                buffer.copy_(part.view(buffer.shape))
