"""Lets every stage see an overflow in any of them, so that loss scaling skips the update everywhere.

torch's `GradScaler` looks at a rank's own gradients, and asks only the other ranks of its submesh.
"""

import math

import torch
import torch.distributed as dist

from stageplan.runtime.distributed.mesh import Mesh
from stageplan.runtime.state.parameters import Parameters


def share_overflow(parameters: Parameters, mesh: Mesh) -> None:
    """If any gradient of the model is not finite, the first element of each becomes NaN."""
    gradients = [shard for shard in parameters.gradient_shards().values() if shard.numel()]
    zero = torch.zeros((), device=mesh.job.device)
    largest = torch.nn.utils.get_total_norm(gradients, math.inf) if gradients else zero
    overflows = largest.isfinite().logical_not().float()
    dist.all_reduce(overflows, group=mesh.job.world)
    mark = zero.masked_fill(overflows > 0, math.nan)
    for gradient in gradients:
        gradient[(0,) * gradient.ndim].add_(mark)
    if parameters.placeholder is not None:
        parameters.placeholder.grad = mark.view(1, 1)
