"""Reductions along some dimensions."""

from functools import partial
from typing import Any

import torch

from stageplan.ir import Operator, Trait
from stageplan.ir.traits import names_with
from stageplan.sharding.relation import Kernel, Relation, RelationFunction, all_but, relate
from stageplan.sharding.rules.elementwise import elementwise
from stageplan.sharding.types import ShardRange


def reduced_dims(op: Operator) -> list[int]:
    ndim, dim = op.inputs[0].ndim, op.args.get("dim")
    if dim is None or dim == [] or not ndim:
        return list(range(ndim))
    return sorted(index % ndim for index in ([dim] if isinstance(dim, int) else dim))


def _patterns(op: Operator) -> tuple[list[str | None], list[str | None]]:
    """The input's pattern with the reduced dimensions whole, and the output's."""
    dims = reduced_dims(op)
    pattern = all_but(op.inputs[0].ndim, *dims)
    kept = op.output.ndim == op.inputs[0].ndim
    return pattern, [factor for dim, factor in enumerate(pattern) if kept or dim not in dims]


def reduction(op: Operator) -> Relation:
    pattern, out = _patterns(op)
    return relate(op, others=pattern, out=out)


def extreme(op: Operator) -> Relation:
    return elementwise(op) if op.is_a(Trait.ELEMENTWISE) else reduction(op)


def total(op: Operator) -> Relation:
    linear = op.inputs[0].dtype == op.output.dtype
    return relate(op, self=all_but(op.inputs[0].ndim), out=_patterns(op)[1], linear=linear)


def mean(op: Operator) -> Relation:
    pattern = all_but(op.inputs[0].ndim)
    kernels = {str(pattern[dim]): Kernel(share_of_mean) for dim in reduced_dims(op)}
    return relate(op, self=pattern, out=_patterns(op)[1], kernels=kernels)


def share_of_mean(part: ShardRange, self: torch.Tensor, **args: Any) -> torch.Tensor:
    return torch.mean(self, **args) * (part.size / part.extent)


def logsumexp(op: Operator) -> Relation:
    pattern = all_but(op.inputs[0].ndim)
    kernels = {str(pattern[dim]): Kernel(local_logsumexp, join_logsumexp, statistics=1) for dim in reduced_dims(op)}
    return relate(op, self=pattern, out=_patterns(op)[1], kernels=kernels)


class _LogSumExp(torch.autograd.Function):
    """A part whose entries are all masked out gets a gradient of zero, where torch's is NaN."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, dims: list[int]) -> torch.Tensor:
        total = values.logsumexp(dims, keepdim=True)
        ctx.save_for_backward(values, total)
        return total

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        values, total = ctx.saved_tensors
        return (values - total.masked_fill(total.isneginf(), 0)).exp_().mul_(gradients[0]), None


def local_logsumexp(part: ShardRange, self: torch.Tensor, dim: list[int], keepdim: bool) -> torch.Tensor:
    total = _LogSumExp.apply(self, dim)
    return (total if keepdim else total.squeeze(dim)).unsqueeze(0)


def join_logsumexp(statistics: torch.Tensor, **args: Any) -> torch.Tensor:
    return statistics.squeeze(1).logsumexp(0)


def distance(op: Operator) -> Relation | None:
    if any(value.shape != op.inputs[0].shape for value in op.inputs):
        return None
    return reduction(op) if "dim" in op.args else relate(op, others="... _", out="..." + " _" * op.args["keepdim"])


_OTHERS = "amax amin argmax argmin all any prod var std var_mean std_mean linalg_vector_norm linalg_norm count_nonzero"

RULES: dict[str, RelationFunction] = {
    **dict.fromkeys(_OTHERS.split(), reduction),
    **dict.fromkeys(["max", "min"], extreme),
    **dict.fromkeys(["cosine_similarity", "pairwise_distance"], distance),
    **dict.fromkeys(
        names_with(Trait.VECTOR_LOSS), partial(relate, others="... _", target="...", weight="_", out="...")
    ),
    "sum": total,
    "mean": mean,
    "logsumexp": logsumexp,
}
