"""The norm of the whole model's gradients, and clipping by it."""

import math

import torch
import torch.distributed as dist

from stageplan.runtime.distributed.mesh import Mesh
from stageplan.runtime.state.parameters import Parameters


def clip_by_norm(
    parameters: Parameters, mesh: Mesh, max_norm: float | torch.Tensor, norm_type: float, dtype: torch.dtype
) -> torch.Tensor:
    """Scale all gradients as `torch.nn.utils.clip_grad_norm_` would on the whole model, and return their norm."""
    gradients = parameters.gradient_shards()
    norms = [torch.zeros((), dtype=dtype, device=mesh.job.device)]
    for name, gradient in gradients.items():
        if gradient.numel() and parameters.has_first_copy(name):
            norms.append(
                torch.linalg.vector_norm(gradient, norm_type, dtype=torch.promote_types(gradient.dtype, dtype))
            )
    own = torch.linalg.vector_norm(torch.stack(norms), norm_type).double()
    # A NaN would not survive a maximum on every backend, so it travels beside the norm.
    shared = torch.stack([own if math.isinf(norm_type) else own**norm_type, own.isnan().double()])
    dist.all_reduce(shared, dist.ReduceOp.MAX if math.isinf(norm_type) else dist.ReduceOp.SUM, group=mesh.job.world)
    norm = shared[0] if math.isinf(norm_type) else shared[0] ** (1 / norm_type)
    norm = norm.masked_fill(shared[1] > 0, math.nan).to(dtype)
    scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for gradient in gradients.values():
        gradient.mul_(scale)
    return norm
