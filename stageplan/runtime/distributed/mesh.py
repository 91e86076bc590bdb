"""A rank's place under a plan, and its process groups. Every rank creates every group, in the same order."""

import itertools
import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from stageplan.plan.plan import Plan
from stageplan.runtime.distributed.job import Job
from stageplan.sharding.collectives import Axis
from stageplan.torch_internals import clear_dtensor_caches, forget_mesh


class Mesh:
    def __init__(self, job: Job, plan: Plan) -> None:
        self.job, self.plan, self.schedule = job, plan, plan.layout.timetable()
        self.width = job.ranks // self.schedule.submeshes
        self.submesh, place = divmod(job.rank, self.width)
        self.stages = self.schedule.stages_of(self.submesh)
        """The numbers of this rank's stages."""
        self.placements = {name: dim for at in self.stages for name, dim in plan.stages[at].parameters.items()}

        firsts = plan.stages[: self.schedule.submeshes]
        grids = [torch.tensor(stage.ranks, device="cpu").view(-1, stage.tp) for stage in firsts]
        self.tokens, self.model = self._axis(grids, 0), self._axis(grids, 1)
        """The token side sums gradients. It is the data axis, which shares out the rows, times the context axis."""
        cp = firsts[0].cp
        self.context = self._axis([grid.view(-1, cp, grid.shape[1]) for grid in grids], 1) if cp > 1 else Axis()
        self.data = Axis(self.tokens.ranks // cp, self.tokens.rank // cp)
        self.speaks = self.model.rank == self.context.rank == 0
        """Whether it is the first of the ranks that have the same results of the same rows."""
        self.pipeline_group = job.own_group([range(first, job.ranks, self.width) for first in range(self.width)])
        if self.schedule.submeshes > 1:
            self._connect_pipeline()
        if job.is_fake:
            self.pipeline_group = job.fake_pipeline_group(range(place, job.ranks, self.width))

        self.shards, self.replicas = self.tokens, Axis()
        """The token side, divided into the ranks that share one copy of a parameter and those with the same shard."""
        group = plan.layout.shard_group or 0
        if group > 1 and any(group < stage.dp * cp for stage in firsts):
            copies = [grid.view(-1, group, grid.shape[1]) for grid in grids]  # (replicas, shards, tp)
            self.shards, self.replicas = self._axis(copies, 1), self._axis(copies, 0)
        self.zero = (plan.layout.zero or 0) if self.shards.ranks > 1 and group != 1 else 0

        grid = grids[self.submesh].view(self.replicas.ranks, self.shards.ranks, -1)[self.replicas.rank]
        assert self.shards.group and self.model.group
        clear_dtensor_caches()
        if self.model.ranks == 1:
            self.device_mesh = DeviceMesh.from_group(self.shards.group, job.device.type, mesh_dim_names=("data",))
        else:
            self.device_mesh = DeviceMesh.from_group(
                [self.shards.group, self.model.group], job.device.type, grid, mesh_dim_names=("data", "model")
            )

        holders: dict[str, set[int]] = {}
        for number, stage in enumerate(plan.stages):
            for name in stage.parameters:
                holders.setdefault(name, set()).add(self.schedule.submesh_of(number))
        self.holders = {name: tuple(sorted(submeshes)) for name, submeshes in holders.items()}
        """The submeshes that hold each parameter."""
        ties = sorted({submeshes for submeshes in self.holders.values() if len(submeshes) > 1})
        self.tie_groups = {
            tie: own
            for tie in ties
            for own in job.new_groups([[at * self.width + place for at in tie] for place in range(self.width)])
        }
        """For submeshes that share a parameter: the ranks with the same shard of it."""

        self.parts = math.gcd(*(stage.dp for stage in plan.stages))
        """Into how many parts a batch is cut first, so that all stages agree on which rows a rank has."""
        self.part = place * self.parts // self.width

    def close(self, in_good_order: bool) -> None:
        forget_mesh(self.device_mesh)
        self.job.close(in_good_order)

    def _connect_pipeline(self) -> None:
        """NCCL makes a communicator at its first use, and blocks the host until all of its ranks have come."""
        token, group = torch.zeros(1, device=self.job.device), self.pipeline_group
        dist.all_reduce(token, group=group)  # batches of sends use the group's, and a frozen stage would issue none
        # A send on its own uses one for the pair of ranks. All take the pairs in one order, so none waits in a circle.
        homes = map(self.schedule.submesh_of, range(self.schedule.stages))
        for first, second in sorted({(min(pair), max(pair)) for pair in itertools.pairwise(homes)}):
            if first == self.submesh != second:
                dist.send(token, group=group, group_dst=second)
            elif first != self.submesh == second:
                dist.recv(token, group=group, group_src=first)

    def _axis(self, grids: Sequence[torch.Tensor], dim: int) -> Axis:
        """Along one dimension of each submesh's grid of ranks."""
        lines = [line for grid in grids for line in grid.movedim(dim, -1).flatten(0, -2).tolist()]
        own = next(line for line in lines if self.job.rank in line)
        return Axis(len(own), own.index(self.job.rank), self.job.own_group(lines))

    def peer(self, stage: int) -> int:
        """The rank that has this one's place in a stage's submesh."""
        return self.schedule.submesh_of(stage) * self.width + self.job.rank % self.width
