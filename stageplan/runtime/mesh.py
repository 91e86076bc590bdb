"""A rank's place under a plan, and its process groups. Every rank creates every group, in the same order."""

import math

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from stageplan.lower.conversions import Axis
from stageplan.plan.plan import Plan
from stageplan.runtime.job import Job


class Mesh:
    def __init__(self, job: Job, plan: Plan) -> None:
        self.job, self.plan = job, plan
        width = job.ranks // len(plan.stages)
        self.stage_number, place = divmod(job.rank, width)
        self.stage = plan.stages[self.stage_number]

        grids = [torch.tensor(stage.ranks).view(stage.dp, stage.tp) for stage in plan.stages]
        data_group = job.own_group([ranks for grid in grids for ranks in grid.T.tolist()])
        model_group = job.own_group([ranks for grid in grids for ranks in grid.tolist()])
        self.data = Axis(self.stage.dp, place // self.stage.tp, data_group)
        self.model = Axis(self.stage.tp, place % self.stage.tp, model_group)
        self.pipeline_group = job.own_group([range(first, job.ranks, width) for first in range(width)])
        # NCCL needs all of a group in its first batch of sends, and a frozen stage would never issue one.
        dist.all_reduce(torch.zeros(1, device=job.device), group=self.pipeline_group)

        grid, device_type = grids[self.stage_number], job.device.type
        if self.stage.tp == 1:
            self.submesh = DeviceMesh.from_group(data_group, device_type, mesh_dim_names=("data",))
        else:
            self.submesh = DeviceMesh.from_group(
                [data_group, model_group], device_type, grid, mesh_dim_names=("data", "model")
            )

        self.holders: dict[str, tuple[int, ...]] = {}
        """The stages that hold each parameter."""
        for number, stage in enumerate(plan.stages):
            for name in stage.parameters:
                self.holders[name] = (*self.holders.get(name, ()), number)
        ties = sorted({stages for stages in self.holders.values() if len(stages) > 1})
        groups = {tie: job.own_group([[at * width + i for at in tie] for i in range(width)]) for tie in ties}
        self.tie_groups = {tie: group for tie, group in groups.items() if self.stage_number in tie}
        """For stages that share a parameter: the ranks with the same shard of it."""

        self.parts = math.gcd(*(stage.dp for stage in plan.stages))
        """Into how many parts a batch is cut first, so that all stages agree on which rows a rank has."""
        self.part = place * self.parts // width
