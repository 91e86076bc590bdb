"""Moves tensors among the ranks of a part, which run each other's batches."""

import itertools
import math
from collections import deque
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist

from stageplan.runtime.distributed.mesh import Mesh
from stageplan.torch_internals import all_gather_single

Shapes = Mapping[str, tuple[int, ...]]

_ALIGNMENT_BYTES = 16


class Part:
    """Every rank makes one at the same time."""

    def __init__(self, mesh: Mesh) -> None:
        job, last = mesh.job, mesh.plan.stages[-1]
        self._job, self.ranks = job, mesh.ranks_by_part[mesh.part]
        self._group = self._hosts = mesh.part_group or job.world
        if job.device.type != "cpu" and len(self.ranks) > 1:
            (self._hosts,) = job.new_groups(mesh.ranks_by_part, on_hosts=True)
            # NCCL's first batch of sends on a group needs all of its ranks.
            dist.all_reduce(torch.zeros(1, device=job.device), group=self._group)
        self.dps = [stage.dp // mesh.parts for stage in mesh.plan.stages]
        """How many ranks of each stage's data axis serve the part."""
        self.dp = mesh.data.ranks // mesh.parts
        self.data_rank = mesh.data.rank % self.dp
        own, width = [rank for rank in last.ranks if rank in self.ranks], last.cp * last.tp
        self.last_stage = [own[start : start + width] for start in range(0, len(own), width)]
        """For each of those of the last stage, the ranks that have the same outputs."""

    @property
    def groups(self) -> list[dist.ProcessGroup]:
        """To sum over."""
        return [self._group] if len(self.ranks) > 1 else []

    def gather(
        self, own: Mapping[str, torch.Tensor], shapes: Sequence[Shapes], on_hosts: bool
    ) -> list[dict[str, torch.Tensor]]:
        """A copy of each rank's tensors, which have those shapes. They stay `on_hosts`, or else end on the device."""
        if len(self.ranks) == 1:
            return [{name: tensor.detach().clone() for name, tensor in own.items()}]
        sizes = [[math.prod(each[name]) * tensor.itemsize for name, tensor in own.items()] for each in shapes]
        starts = [[0, *itertools.accumulate(size + -size % _ALIGNMENT_BYTES for size in each)] for each in sizes]

        def unpacked(flat: torch.Tensor, at: int) -> dict[str, torch.Tensor]:
            return {
                name: flat[start : start + size].view(tensor.dtype).view(shapes[at][name])
                for (name, tensor), start, size in zip(own.items(), starts[at], sizes[at])
            }

        device = "cpu" if on_hosts else self._job.device
        flat = torch.zeros(max(each[-1] for each in starts), dtype=torch.uint8, device=device)
        for name, place in unpacked(flat, self.ranks.index(self._job.rank)).items():
            place.copy_(own[name].detach(), non_blocking=not on_hosts)
        table = flat.repeat(len(self.ranks), 1)  # a fake process group leaves it so
        all_gather_single(table.view(-1), flat, group=self._hosts if on_hosts else self._group)
        return [unpacked(row, at) for at, row in enumerate(table)]

    def exchange(
        self, sends: Sequence[tuple[int, torch.Tensor]], expected: Sequence[tuple[int, Sequence[int], torch.dtype]]
    ) -> list[torch.Tensor]:
        """Returns what is `expected`: from a rank, in a shape and a dtype. Both ends list these in one order."""
        job, received, transfers = self._job, [], []
        own = deque(tensor for rank, tensor in sends if rank == job.rank)
        for rank, shape, dtype in expected:
            received.append(own.popleft() if rank == job.rank else torch.empty(shape, dtype=dtype, device=job.device))
            if rank != job.rank and received[-1].numel():
                transfers.append(dist.P2POp(dist.irecv, received[-1], rank, self._group))
        others = ((rank, tensor) for rank, tensor in sends if rank != job.rank and tensor.numel())
        transfers += [dist.P2POp(dist.isend, tensor.contiguous(), rank, self._group) for rank, tensor in others]
        for work in dist.batch_isend_irecv(transfers) if transfers else ():
            work.wait()
        return received

    def sum_for(self, rank: int, tensor: torch.Tensor) -> None:
        """In place on that rank."""
        for group in self.groups:
            dist.reduce(tensor, rank, group=group)
