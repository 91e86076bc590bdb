"""A rank's place under a plan, and its process groups. Every rank creates every group, in the same order."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from stageplan.plan.layout import expert_shards
from stageplan.plan.offload import effective_zero, offloads_state
from stageplan.plan.plan import Plan
from stageplan.regions.experts.dispatch.kinds import ExpertAxis
from stageplan.runtime.distributed.job import Job
from stageplan.sharding.collectives import Axis
from stageplan.torch_internals import clear_dtensor_caches, forget_mesh


@dataclass(frozen=True)
class ParameterMesh:
    """The two axes over which a submesh holds some parameters: the experts', or all the others."""

    split: Axis
    """The model axis, or the ranks that divide the experts."""
    summed: Axis
    """The ranks with the same part, whose gradients add up."""
    shards: Axis
    replicas: Axis
    """`summed`, divided into the ranks that share one copy and those with the same shard."""
    zero: int
    device_mesh: DeviceMesh


class Mesh:
    def __init__(self, job: Job, plan: Plan) -> None:
        self.job, self.plan, self.schedule = job, plan, plan.schedule
        self.offloads_state = offloads_state(plan.layout.offload)
        self.width = job.ranks // self.schedule.submeshes
        self.submesh, place = divmod(job.rank, self.width)
        self.stages = self.schedule.stages_of(self.submesh)
        """The numbers of this rank's stages."""
        self.placements = {name: dim for at in self.stages for name, dim in plan.stages[at].parameters.items()}
        """The dimension of each of its parameters that its mesh's `split` axis cuts."""
        self.placements |= {name: 0 for at in self.stages for name in plan.stages[at].divided}

        firsts = plan.stages[: self.schedule.submeshes]
        grids = [torch.tensor(stage.ranks, device="cpu").view(-1, stage.tp) for stage in firsts]  # (tokens, model)
        self.tokens, self.model = self._axis(grids, 0), self._axis(grids, 1)
        """The token side sums gradients. It is the data axis, which shares out the rows, times the context axis."""
        cp = firsts[0].cp
        by_context = [grid.view(-1, cp, grid.shape[1]) for grid in grids]  # (data, context, model)
        self.context = self._axis(by_context, 1) if cp > 1 else Axis()
        self.data = self._axis(by_context, 0) if cp > 1 else self.tokens
        self.is_primary = self.model.rank == self.context.rank == 0
        """Whether it is the first of the ranks that have the same results of the same rows."""
        self.pipeline_group = job.own_group([range(first, job.ranks, self.width) for first in range(self.width)])
        if self.schedule.submeshes > 1:
            self._connect_pipeline()
        if job.is_fake:
            self.pipeline_group = job.fake_pipeline_group(range(place, job.ranks, self.width))

        clear_dtensor_caches()
        group, zero = plan.layout.shard_group or 0, plan.layout.zero or 0
        shards = [group or len(grid) if zero else 1 for grid in grids]
        self.dense = self._parameter_mesh(grids, shards, self.tokens, self.model, "model")
        self.experts, self.divided, self.expert_axis = None, set(plan.divided), ExpertAxis()
        if (ep := firsts[0].ep) > 1:
            shards = [expert_shards(count, stage.tp, ep) for count, stage in zip(shards, firsts)]
            grids = [grid.view(-1, ep) for grid in grids]
            self.experts = self._parameter_mesh(grids, shards, self._axis(grids, 0), self._axis(grids, 1), "experts")
            self.expert_axis = self._by_node(grids, self.experts.split)
        self.routing_tally = torch.zeros(3, dtype=torch.long, device=job.device)
        """To which the experts' kernel adds how uneven the routing is."""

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
        by_part = torch.arange(job.ranks, device="cpu").view(-1, self.parts, self.width // self.parts).transpose(0, 1)
        self.ranks_by_part: list[list[int]] = by_part.flatten(1).tolist()
        self.part_group = job.own_group(self.ranks_by_part) if 1 < self.parts < job.ranks else None
        """The ranks with the same part, unless that is all of them or this one alone."""

    def close(self, in_good_order: bool) -> None:
        for each in self.parameter_meshes:
            forget_mesh(each.device_mesh)
        self.job.close(in_good_order)

    @property
    def parameter_meshes(self) -> list[ParameterMesh]:
        return [self.dense, *filter(None, [self.experts])]

    def of(self, parameter: str) -> ParameterMesh:
        return self.experts if self.experts and parameter in self.divided else self.dense

    def _parameter_mesh(
        self, grids: Sequence[torch.Tensor], counts: Sequence[int], summed: Axis, split: Axis, name: str
    ) -> ParameterMesh:
        """For each submesh, its ranks as `summed` × `split`, and how many share one copy."""
        shards, replicas, device = summed, Axis(), self.job.device.type
        widths = [count if count > 1 or self.offloads_state else len(grid) for count, grid in zip(counts, grids)]
        if widths != list(map(len, grids)):
            copies = [grid.view(-1, width, grid.shape[1]) for width, grid in zip(widths, grids)]
            shards, replicas = self._axis(copies, 1), self._axis(copies, 0)  # of (replicas, shards, split)
        assert shards.group and split.group
        if split.ranks == 1:
            device_mesh = DeviceMesh.from_group(shards.group, device, mesh_dim_names=("data",))
        else:
            grid = grids[self.submesh].view(replicas.ranks, shards.ranks, -1)[replicas.rank]
            device_mesh = DeviceMesh.from_group(
                [shards.group, split.group], device, grid, mesh_dim_names=("data", name)
            )
        zero = effective_zero(self.plan.layout.zero or 0, counts[self.submesh], self.plan.layout.offload)
        return ParameterMesh(split, summed, shards, replicas, zero, device_mesh)

    def _by_node(self, grids: Sequence[torch.Tensor], axis: Axis) -> ExpertAxis:
        nodes = self.plan.cluster.nodes_of(axis.ranks)
        across, within = (Axis(), axis) if nodes == 1 else (axis, Axis())
        if 1 < nodes < axis.ranks:
            by_node = [grid.view(len(grid), nodes, -1) for grid in grids]
            across, within = self._axis(by_node, 1), self._axis(by_node, 2)
        return ExpertAxis(axis.ranks, axis.rank, axis.group, across, within)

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
        # The user's own DTensor operations on offloaded shards, such as a GradScaler's, need a backend for the host.
        return Axis(len(own), own.index(self.job.rank), self.job.own_group(lines, on_both=self.offloads_state))

    def peer(self, stage: int) -> int:
        """The rank that has this one's place in a stage's submesh."""
        return self.schedule.submesh_of(stage) * self.width + self.job.rank % self.width
