"""The norm of the whole model's gradients, and clipping by it."""

import math

import torch
import torch.distributed as dist

from stageplan.runtime.distributed.mesh import Mesh
from stageplan.runtime.state.parameters import Parameters
from stageplan.runtime.state.sharded import local


def clip_by_norm(
    parameters: Parameters, mesh: Mesh, max_norm: float | torch.Tensor, norm_type: float, dtype: torch.dtype
) -> torch.Tensor:
    """Scale all gradients as `torch.nn.utils.clip_grad_norm_` would on the whole model, and return their norm."""
    gradients = {
        name: local(held.parameter.grad) for name, held in parameters.held.items() if held.parameter.grad is not None
    }
    norms = [torch.zeros((), dtype=dtype, device=mesh.job.device)]
    for name, gradient in gradients.items():
        is_copy = (
            mesh.holders[name][0] != mesh.submesh
            or (mesh.of(name).replicas if parameters.held[name].unit else mesh.of(name).summed).rank > 0
            or (mesh.model.rank > 0 and mesh.placements[name] is None)
        )
        if gradient.numel() and not is_copy:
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
