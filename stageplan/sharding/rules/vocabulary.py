"""Embedding and cross-entropy, which split over a vocabulary of any size without gathering the logits."""

from typing import Any

import torch
from torch.nn import functional

from stageplan.ir import Operator, Trait
from stageplan.ir.traits import names_with
from stageplan.ir.values import sum_dtype
from stageplan.sharding.relation import Kernel, Relation, RelationFunction, all_but, relate
from stageplan.sharding.types import ShardRange


def embedding(op: Operator) -> Relation | None:
    if op.args["scale_grad_by_freq"]:
        return None
    kernels = {"v": Kernel(embed_own_ids)}
    return relate(op, weight="v h", indices="...", out="... h", kernels=kernels, matrices=("weight",))


def embed_own_ids(
    part: ShardRange, weight: torch.Tensor, indices: torch.Tensor, padding_idx: int, **_: object
) -> torch.Tensor:
    """The vectors of the ids in this rank's part of the table, and zeros for the others."""
    foreign = _foreign(indices, part)
    padding = padding_idx - part.start if part.start <= padding_idx < part.stop else None
    vectors = functional.embedding((indices - part.start).masked_fill(foreign, 0), weight, padding)
    return vectors.masked_fill(foreign.unsqueeze(-1), 0)


def _foreign(ids: torch.Tensor, part: ShardRange) -> torch.Tensor:
    """Which ids another rank holds. One outside the vocabulary stays with an end rank, where torch refuses it."""
    foreign = torch.zeros_like(ids, dtype=torch.bool)
    if part.start > 0:
        foreign |= ids < part.start
    if part.stop < part.extent:
        foreign |= ids >= part.stop
    return foreign


def class_loss(op: Operator) -> Relation | None:
    """A loss per position. Capture has made its reduction a separate operator."""
    if op.args["reduction"] != 0 or op.args["self"].ndim < 2:
        return None
    positions = all_but(op.output.ndim)
    scores = [positions[0], None, *positions[1:]]
    if op.args["target"].dtype.is_floating_point:
        return relate(op, self=scores, target=scores, out=positions)
    if not op.is_a("cross_entropy_loss"):
        return relate(op, self=scores, target=positions, out=positions)
    kernels = {"v": Kernel(own_statistics, cross_entropy_from_statistics, statistics=3)}
    return relate(op, self=[positions[0], "v", *positions[1:]], target=positions, out=positions, kernels=kernels)


class _LogSumExpAndPick(torch.autograd.Function):
    """Both at once, so that the backward makes one tensor of the logits' size where autograd's would make four."""

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        normaliser = logits.logsumexp(1, keepdim=True)
        ctx.save_for_backward(logits, ids, normaliser)
        return normaliser, logits.gather(1, ids)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        logits, ids, normaliser = ctx.saved_tensors
        finite = normaliser.masked_fill(normaliser.isneginf(), 0)  # a part whose classes are all masked out
        return (logits - finite).exp_().mul_(gradients[0]).scatter_add_(1, ids, gradients[1]), None


def own_statistics(
    part: ShardRange, self: torch.Tensor, target: torch.Tensor, weight: torch.Tensor | None, **args: Any
) -> torch.Tensor:
    """Over this rank's classes: the log of the summed exponentials, the label's logit, and the sum of the logits."""
    logits = self.to(sum_dtype(self.dtype))
    absent = (_foreign(target, part) | (target == args["ignore_index"])).unsqueeze(1)
    normaliser, picked = _LogSumExpAndPick.apply(logits, (target - part.start).unsqueeze(1).masked_fill(absent, 0))
    if not args["label_smoothing"]:
        total = torch.zeros_like(normaliser)
    elif weight is None:
        total = logits.sum(1, keepdim=True)
    else:
        total = (logits.movedim(1, -1) @ weight[part.start : part.stop].to(logits.dtype)).unsqueeze(1)
    return torch.stack([normaliser, picked.masked_fill(absent, 0), total]).squeeze(2)


def cross_entropy_from_statistics(statistics: torch.Tensor, self: torch.Tensor, **args: Any) -> torch.Tensor:
    return loss_from_statistics(statistics, **args).to(self.dtype)


def loss_from_statistics(
    statistics: torch.Tensor, part: ShardRange, target: torch.Tensor, weight: torch.Tensor | None, **args: Any
) -> torch.Tensor:
    """From those of each part of the classes, along the first dimension."""
    ignored, normaliser = target == args["ignore_index"], statistics[:, 0].logsumexp(0)
    loss = normaliser - statistics[:, 1].sum(0)
    if weight is not None:
        loss = loss * weight[target.masked_fill(ignored, 0)]
    if smoothing := args["label_smoothing"]:
        spread = normaliser * (part.extent if weight is None else weight.sum()) - statistics[:, 2].sum(0)
        loss = (1 - smoothing) * loss + smoothing / part.extent * spread
    return loss.masked_fill(ignored, 0)


RULES: dict[str, RelationFunction] = {
    **dict.fromkeys(names_with(Trait.CLASS_LOSS), class_loss),
    "embedding": embedding,
}
