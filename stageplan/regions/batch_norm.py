"""Batch norm with the whole batch's statistics, as `SyncBatchNorm` has them, but on any device and without filler."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from stageplan.ir import Operator
from stageplan.ir.values import sum_dtype
from stageplan.ir.work import Exchange, Kernels, Site, Work, WorkItem
from stageplan.regions.rows import OverRows, OwnRows
from stageplan.sharding.relation import Relation
from stageplan.sharding.rules.norms import per_channel

_FORWARD_PASSES, _BACKWARD_PASSES = 3, 8
"""How often a tensor as large as the input is read or written."""


@dataclass(frozen=True)
class BatchNormOverRows(OverRows):
    """The rows are in dimension 0. With running statistics, it returns their new values too."""

    __name__ = "batch_norm_over_rows"

    def __call__(self, **args: Any) -> tuple[torch.Tensor, ...]:
        x, rows, momentum, eps = args["input"], args["rows"], args["momentum"], args["eps"]
        running = [args[name] for name in ("mean", "variance") if args[name] is not None]
        if not rows.axes:
            running = [each.clone() for each in running]
            mean, variance = running or (None, None)
            return functional.batch_norm(x, mean, variance, args["weight"], args["bias"], True, momentum, eps), *running
        count = x.numel() // x.shape[1] // rows.piece * rows.batch
        mean, variance = _statistics(x.detach(), rows)
        output = _Normalize.apply(x, args["weight"], args["bias"], mean, variance, eps, rows, count)
        unbiased = variance * (count / max(count - 1, 1))
        return output, *(old.lerp(new.to(old.dtype), momentum) for old, new in zip(running, (mean, unbiased)))

    def relations(self, operator: Operator) -> Relation:
        return per_channel(operator)

    def saved(self, operator: Operator) -> Collection[int]:
        return [at for at, (name, _) in enumerate(operator.operands) if name in ("input", "weight")]

    def work(self, site: Site) -> Work:
        shape = site.shapes["input"]
        input_bytes = math.prod(shape) * site.operator.output.dtype.itemsize
        sums = Exchange("all-reduce", 2 * shape[1] * torch.float64.itemsize, "data")
        backward: list[WorkItem] = [Kernels(_BACKWARD_PASSES, 0, _BACKWARD_PASSES * input_bytes), sums]
        forward: list[WorkItem] = [Kernels(_FORWARD_PASSES, 0, _FORWARD_PASSES * input_bytes), sums]
        temporary_bytes = 2 * math.prod(shape) * torch.float32.itemsize
        return Work(forward, backward if site.trained else (), temporary_bytes=temporary_bytes)


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(sum_dtype(tensor.dtype))


def _real_entries(x: torch.Tensor, rows: OwnRows) -> int:
    """Along dimension 0, which may have several for each row."""
    return x.shape[0] // rows.piece * rows.real


def _statistics(x: torch.Tensor, rows: OwnRows) -> tuple[torch.Tensor, torch.Tensor]:
    """Each channel's mean and variance. The ranks' moments are combined in float64, where little cancels."""
    real = _wide(x[: _real_entries(x, rows)])
    moments = torch.zeros(2, x.shape[1], dtype=torch.float64, device=x.device)
    if rows.real:
        variance, mean = torch.var_mean(real, [dim for dim in range(real.ndim) if dim != 1], correction=0)
        moments = torch.stack([mean.double(), variance + mean.double().square()]) * (rows.real / rows.batch)
    mean, square = rows.summed(moments)
    return mean.to(real.dtype), (square - mean.square()).clamp(min=0).to(real.dtype)


class _Normalize(torch.autograd.Function):
    """It keeps only its input, where the same operators under autograd would keep several tensors of that size."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        mean: torch.Tensor,
        variance: torch.Tensor,
        eps: float,
        rows: OwnRows,
        count: int,
    ) -> torch.Tensor:
        ctx.save_for_backward(x, weight, mean, (variance + eps).rsqrt())
        ctx.rows, ctx.count = rows, count
        weight, bias = (None if each is None else each.to(mean.dtype) for each in (weight, bias))
        return functional.batch_norm(x, mean, variance, weight, bias, False, 0.0, eps)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, weight, mean, inverse_deviation), rows, gradient = ctx.saved_tensors, ctx.rows, _wide(gradients[0])
        channels, others = (-1, *[1] * (x.ndim - 2)), [dim for dim in range(x.ndim) if dim != 1]
        normalised = (x - mean.view(channels)) * inverse_deviation.view(channels)
        # The filler's gradient is zero, so these sums are over the real rows.
        of_bias, of_weight = gradient.sum(others), (gradient * normalised).sum(others)
        shift, slope = rows.summed(torch.stack([of_bias, of_weight])) / ctx.count
        scale = inverse_deviation if weight is None else inverse_deviation * weight
        of_input = gradient - shift.view(channels)
        of_input.addcmul_(normalised, -slope.view(channels)).mul_(scale.view(channels))
        of_input[_real_entries(x, rows) :] = 0
        found = zip((of_input.to(x.dtype), of_weight, of_bias), ctx.needs_input_grad)
        return *(each if is_needed else None for each, is_needed in found), *[None] * 5
