"""A parameter that the user's own Python computes with, as a distillation loss does with the head's weight."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist

from stageplan.runtime.state.gradient_norms import share_overflow
from stageplan.runtime.state.state_dict import ModelState
from stageplan.torch_internals import local

Opening = Callable[[str], AbstractContextManager[None]]
"""Around a call that every rank makes."""


def whole_weight(state: ModelState, name: str, opening: Opening) -> torch.Tensor:
    """Every rank calls this. Its backward adds the mean of the ranks' gradients to the shards', as a call's does."""
    with opening(f"a use of {name}"):
        whole = state.to_compute_with(name, state.tensors[name].dtype)
    anchor = torch.zeros((), device="cpu", requires_grad=state.tensors[name].requires_grad)
    return _Used.apply(anchor, [whole], lambda gradient: _add_gradient(state, name, gradient, opening))


def _add_gradient(state: ModelState, name: str, own: torch.Tensor, opening: Opening) -> None:
    mesh, parameters = state.mesh, state.parameters
    with opening(f"backward through a use of {name}"), torch.no_grad():
        mean = (own.to(torch.promote_types(own.dtype, torch.float32)) / mesh.job.ranks).contiguous()
        dist.all_reduce(mean, group=mesh.job.world)
        if held := parameters.held.get(name):
            if held.parameter.grad is None:
                held.parameter.grad = held.like(torch.zeros_like(local(held.parameter)))
            copies = mesh.of(name).replicas if held.unit else mesh.of(name).summed
            if name not in parameters.unsummed or copies.rank == 0:  # a later sum over those must count it once
                local(held.parameter.grad).add_(held.shard_of(mean).to(local(held.parameter).device))
        share_overflow(state)


class _Used(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, whole: list[torch.Tensor], add: Callable[..., None]) -> torch.Tensor:
        ctx.add = add
        return whole[0].detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[None, None, None]:
        ctx.add(gradients[0])
        return None, None, None
