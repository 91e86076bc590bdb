"""The model's buffers. Every rank has them all, and moves to its device those that it uses."""

from collections.abc import Mapping

import torch
import torch.distributed as dist

from stageplan.lower.program import Program
from stageplan.runtime.dist.mesh import Mesh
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

    def share_updates(self, program: Program, mesh: Mesh) -> None:
        """Give every rank the buffers that a call wrote: the data axis's mean for floats, else its first rank's."""
        own = {value for at in mesh.stages for placed in program.stages[at] for value in placed.block.outputs}
        for is_float in (True, False):
            names = [name for name, value in program.graph.updates.items() if value.dtype.is_floating_point == is_float]
            if not names or mesh.job.ranks == 1:
                continue
            buffers, parts = [self.on(self._device, name) for name in names], []
            for name, buffer in zip(names, buffers):
                part = buffer.reshape(-1).to(torch.float64 if is_float else torch.int64)
                speaks = (
                    program.graph.updates[name] in own and mesh.model.rank == 0 and (is_float or mesh.data.rank == 0)
                )
                parts.append(torch.zeros_like(part) if not speaks else part / mesh.data.ranks if is_float else part)
            flat = torch.cat(parts)
            dist.all_reduce(flat, group=mesh.job.world)
            for buffer, part in zip(buffers, flat.split([buffer.numel() for buffer in buffers])):
                buffer.copy_(part.view(buffer.shape))
