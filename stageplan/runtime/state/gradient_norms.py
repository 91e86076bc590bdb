"""The norm of the whole model's gradients: to clip them by it, and to see an overflow in any of them."""

import functools
import math

import torch
import torch.distributed as dist

from stageplan.runtime.state.state_dict import ModelState


def clip_by_norm(state: ModelState, max_norm: float | torch.Tensor, norm_type: float) -> torch.Tensor:
    """Scale all gradients as `torch.nn.utils.clip_grad_norm_` would on the whole model, and return their norm."""
    parameters, job, gradients = state.parameters, state.mesh.job, state.parameters.gradient_shards()
    dtypes = {tensor.dtype for tensor in state.tensors.values() if tensor.requires_grad}
    dtype = functools.reduce(torch.promote_types, dtypes, torch.float32)
    norms = [torch.zeros((), dtype=dtype, device=job.device)]
    for name, gradient in gradients.items():
        if gradient.numel() and parameters.has_first_copy(name):
            norms.append(
                torch.linalg.vector_norm(gradient, norm_type, dtype=torch.promote_types(gradient.dtype, dtype))
            )
    own = torch.linalg.vector_norm(
        torch.stack([each.to(job.device, non_blocking=True) for each in norms]), norm_type
    ).double()
    # A NaN would not survive a maximum on every backend, so it travels beside the norm.
    shared = torch.stack([own if math.isinf(norm_type) else own**norm_type, own.isnan().double()])
    dist.all_reduce(shared, dist.ReduceOp.MAX if math.isinf(norm_type) else dist.ReduceOp.SUM, group=job.world)
    norm = shared[0] if math.isinf(norm_type) else shared[0] ** (1 / norm_type)
    norm = norm.masked_fill(shared[1] > 0, math.nan).to(dtype)
    scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    scale_on = functools.cache(scale.to)  # offloaded gradients are on the host
    for gradient in gradients.values():
        gradient.mul_(scale_on(gradient.device))
    return norm


def share_overflow(state: ModelState) -> None:
    """If any gradient of the model is not finite, the first element of each becomes NaN.

    Loss scaling then skips the update on every stage. torch's `GradScaler` asks only the other ranks of its submesh.
    """
    parameters, job = state.parameters, state.mesh.job
    if state.mesh.schedule.submeshes == 1 and not state.mesh.experts:
        return
    gradients = [shard for shard in parameters.gradient_shards().values() if shard.numel()]
    zero = torch.zeros((), device=job.device)
    largest = torch.nn.utils.get_total_norm(gradients, math.inf) if gradients else zero
    overflows = largest.isfinite().logical_not().to(job.device, torch.float32, non_blocking=True)
    dist.all_reduce(overflows, group=job.world)
    mark = zero.masked_fill(overflows > 0, math.nan)
    mark_on = functools.cache(mark.to)
    for gradient in gradients:
        gradient[(0,) * gradient.ndim].add_(mark_on(gradient.device))
    if parameters.placeholder is not None:
        parameters.placeholder.grad = mark.view(1, 1)
