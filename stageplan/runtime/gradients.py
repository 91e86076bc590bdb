"""The gradient sums that are made once a step, and the gradient norm.

FSDP sums over the data axis. The rest is done here: over the data axis for parameters outside FSDP, over the model axis
for replicated parameters with partial gradients, and between the stages that share a parameter. Gradients of earlier
steps are already summed, so a step begins by dropping them on all ranks of each sum but the first.
"""

import contextlib
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from stageplan.runtime.mesh import Mesh
from stageplan.runtime.parameters import Held, Parameters, local

_BUCKET_BYTES = 2**25


@dataclass(frozen=True)
class _Sum:
    group: Any
    is_first: bool
    names: Sequence[str]


@contextlib.contextmanager
def accumulating(
    parameters: Parameters, mesh: Mesh, trained: Collection[str], partial: Collection[str]
) -> Iterator[None]:
    """Around a step's backward passes: adds the whole batch's gradients to `.grad` of the `trained` parameters."""
    held = {name: item for name, item in parameters.held.items() if name in trained}
    sums = [
        _Sum(mesh.model.group, mesh.model.rank == 0, [name for name in held if name in partial]),
        _Sum(
            mesh.data.group, mesh.data.rank == 0, [name for name in held if not held[name].unit and mesh.data.ranks > 1]
        ),
    ]
    for stages, group in mesh.tie_groups.items():
        sums.append(
            _Sum(group, mesh.stage_number == stages[0], [name for name in held if mesh.holders[name] == stages])
        )
    for name in {name for each in sums if not each.is_first for name in each.names}:
        held[name].parameter.grad = None
    totals = {name: _Total(item, parameters.working[name]) for name, item in held.items() if not item.unit}

    yield

    gradients = {name: total.result() for name, total in totals.items()}
    gradients |= {
        name: local(item.parameter.grad) for name, item in held.items() if item.unit and item.parameter.grad is not None
    }
    for each in sums:
        for name in each.names:
            if gradients.get(name) is None:  # another rank may have one
                gradients[name] = torch.zeros_like(local(held[name].parameter))
        _all_reduce([(gradients[name], held[name].gradient_dtype) for name in each.names], each.group)  # type: ignore[misc]
    for name, gradient in gradients.items():
        if gradient is not None:
            held[name].parameter.grad = held[name].like(gradient.to(held[name].parameter.dtype))


class _Total:
    """Adds up the microbatches' gradients of a parameter outside FSDP, on top of its earlier ones."""

    def __init__(self, held: Held, working: torch.Tensor) -> None:
        self._working, self._dtype = working.requires_grad_(), held.gradient_dtype
        self._total = None if held.parameter.grad is None else local(held.parameter.grad).detach().to(self._dtype)
        if working.dtype == self._dtype:
            working.grad, self._total = self._total, None
        else:
            self._hook = working.register_post_accumulate_grad_hook(self._widen)

    def _widen(self, working: Any) -> None:
        self._total = working.grad.to(self._dtype) if self._total is None else self._total.add_(working.grad)
        working.grad = None

    def result(self) -> torch.Tensor | None:
        if self._working.dtype == self._dtype:
            return self._working.grad
        self._hook.remove()
        return self._total


def _all_reduce(tensors: Sequence[tuple[torch.Tensor, torch.dtype]], group: Any) -> None:
    """Sum each tensor in place, in the dtype given with it. Small ones travel together in a flat buffer."""
    buckets: list[tuple[torch.dtype, list[torch.Tensor]]] = []
    room = 0
    for tensor, dtype in tensors:
        if not buckets or buckets[-1][0] != dtype or tensor.numel() * dtype.itemsize > room:
            buckets.append((dtype, []))
            room = _BUCKET_BYTES
        buckets[-1][1].append(tensor)
        room -= tensor.numel() * dtype.itemsize
    for dtype, bucket in buckets:
        if len(bucket) == 1 and bucket[0].dtype == dtype and bucket[0].is_contiguous():
            dist.all_reduce(bucket[0], group=group)
            continue
        flat = torch.cat([tensor.reshape(-1).to(dtype) for tensor in bucket])
        dist.all_reduce(flat, group=group)
        for tensor, summed in zip(bucket, flat.split([tensor.numel() for tensor in bucket])):
            tensor.copy_(summed.view(tensor.shape))


def clip_by_norm(
    parameters: Parameters, mesh: Mesh, max_norm: float, norm_type: float, dtype: torch.dtype
) -> torch.Tensor:
    """Scale all gradients as `torch.nn.utils.clip_grad_norm_` would on the whole model, and return their norm."""
    gradients = {
        name: local(held.parameter.grad) for name, held in parameters.held.items() if held.parameter.grad is not None
    }
    norms = [torch.zeros((), dtype=dtype, device=mesh.job.device)]
    for name, gradient in gradients.items():
        is_copy = (
            mesh.holders[name][0] != mesh.stage_number
            or (mesh.data.rank > 0 and not parameters.held[name].unit)
            or (mesh.model.rank > 0 and mesh.stage.parameters[name] is None)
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
