"""TRL's head, which gives log-probabilities without whole logits. A trace sees it in the form that becomes a region."""

import contextlib
import sys
from collections.abc import Collection, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import functional


@contextlib.contextmanager
def spelling_out_fused_heads() -> Iterator[None]:
    """Around an export. An eager region that is rehearsed within it runs TRL's own."""
    names = getattr(sys.modules.get("trl.trainer.utils"), "__dict__", {})
    if "_ChunkedLogProbFunction" not in names:
        yield
        return
    own, selects = names["_ChunkedLogProbFunction"], names["_use_triton"]

    def apply(*args: Any) -> Any:
        *usual, support_ids, score_ids, classes = args
        if not torch.compiler.is_exporting() or support_ids is not None or score_ids is not None:
            return own.apply(*args)
        return _for_each_token(classes, *usual)

    names["_ChunkedLogProbFunction"] = SimpleNamespace(apply=apply)
    names["_use_triton"] = lambda device: not torch.compiler.is_exporting() and selects(device)
    try:
        yield
    finally:
        names.update(_ChunkedLogProbFunction=own, _use_triton=selects)


def _for_each_token(
    classes: int | None,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    labels: torch.Tensor,
    temperature: float,
    _chunk: int,
    cap: float | None,
    scale: float,
    wanted: Collection[str],
) -> tuple[torch.Tensor | None, ...]:
    if classes is not None:  # the others are padding
        weight, bias = weight[:classes], None if bias is None else bias[:classes]
    weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)

    def logits_of(hidden: torch.Tensor, temperature: float) -> torch.Tensor:
        logits = functional.linear(hidden, weight, bias).float() * scale
        return ((logits / cap).tanh() * cap if cap else logits) / temperature

    logits = logits_of(hidden, temperature)
    losses = functional.cross_entropy(logits, labels, reduction="none")
    entropy = logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1) if "entropy" in wanted else None
    mean = logits.detach().mean(-1) if "mean_logits" in wanted else None
    is_top = logits.argmax(-1) == labels if "is_top1" in wanted else None
    squares = None
    if "log_sum_sq_probs" in wanted:  # at half the temperature, the normaliser is that of the squares
        sharper = functional.cross_entropy(logits_of(hidden, temperature / 2).detach(), labels, reduction="none")
        squares = sharper - 2 * losses.detach()
    return -losses, entropy, squares, mean, is_top, None
