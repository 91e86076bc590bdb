"""Respells a label's log-probability as a cross-entropy, and an entropy as two numbers that a head's region gives."""

import dataclasses
import math

import torch

from stageplan.ir import Builder, Graph, Operator, Value, aten
from stageplan.ir.builder import Replacement, rewrite
from stageplan.ir.patterns import is_along_last_dim
from stageplan.ir.values import sum_dtype
from stageplan.regions.head.views import keeps_logits

_NEVER_A_LABEL = -(2**31)


def expected_logit(self: torch.Tensor, dim: int) -> torch.Tensor:
    return (self.softmax(dim) * self).sum(dim)


def respell_log_probabilities(graph: Graph) -> Graph:
    def respell(builder: Builder, operator: Operator) -> Replacement:
        if operator.is_a("nll_loss", "nll_loss_nd") and operator.inputs[0].ndim == 2:
            logits = _before(builder, operator.inputs[0], "log_softmax")
            args = {**operator.args, "self": logits, "label_smoothing": 0.0}
            loss = dataclasses.replace(operator, target=aten.cross_entropy_loss.default, args=args)
            return builder.add(loss) if logits else None
        if _picks_a_class(operator) and (logits := _before(builder, operator.inputs[0], "log_softmax")):
            return _log_probabilities(builder, logits, operator.inputs[1], operator.output)
        if operator.is_a("sub", alpha=1) and len(operator.inputs) == 2:
            return _as_picked_less_normaliser(builder, operator)
        if operator.is_a("sum") and is_along_last_dim(operator):
            return _as_expectation(builder, operator)
        return None

    return rewrite(graph, respell)


def _picks_a_class(operator: Operator) -> bool:
    if not operator.is_a("gather") or not is_along_last_dim(operator):
        return False
    return operator.inputs[1].shape == (*operator.inputs[0].shape[:-1], 1)


def _before(builder: Builder, value: Value, name: str) -> Value | None:
    """The logits whose `softmax` or `log_softmax` the value is."""
    operator = builder.producers.get(value)
    if operator is None or operator.autocast:
        return None
    if operator.name == name:
        return builder.cast(operator.inputs[0], value.dtype) if is_along_last_dim(operator) else None
    if name == "softmax" and operator.is_a("exp"):
        return _before(builder, operator.inputs[0], "log_softmax")
    logits = _before(builder, operator.inputs[0], name) if keeps_logits(operator) else None
    return logits and builder.add(operator.with_inputs(lambda _: logits).with_new_outputs())[0]


def _log_probabilities(builder: Builder, logits: Value, labels: Value, like: Value) -> Value:
    tokens = math.prod(labels.shape)
    flat = builder.reshape(logits, (tokens, logits.shape[-1])), builder.reshape(labels, (tokens,))
    losses = builder.emit(
        aten.cross_entropy_loss.default, (tokens,), logits.dtype, *flat, reduction=0, ignore_index=_NEVER_A_LABEL
    )
    return builder.emit_like(aten.neg.default, builder.reshape(losses, like.shape))


def _as_picked_less_normaliser(builder: Builder, difference: Operator) -> Replacement:
    output = difference.output
    picked = builder.producers.maker(difference.inputs[0], "gather", through=["reshape"])
    normaliser = builder.producers.maker(difference.inputs[1], "logsumexp", through=["reshape"])
    if not picked or not normaliser or not _picks_a_class(picked) or not is_along_last_dim(normaliser):
        return None
    if any(value.shape != output.shape for value in difference.inputs):
        return None
    if not builder.producers.are_equal(picked.inputs[0], normaliser.inputs[0]):
        return None
    return _log_probabilities(builder, picked.inputs[0], picked.inputs[1], output)


def _as_expectation(builder: Builder, total: Operator) -> Replacement:
    """A sum over the classes of each one's probability, times its logit or its log-probability."""
    product, output = builder.producers.maker(total.inputs[0], "mul"), total.output
    if not product or len(product.inputs) != 2 or product.output.dtype != output.dtype:
        return None
    for first, second in (product.inputs, product.inputs[::-1]):
        logits, normalised = _before(builder, first, "softmax"), _before(builder, second, "log_softmax")
        if logits and builder.producers.are_equal(logits, normalised or second):
            logits = builder.cast(logits, sum_dtype(output.dtype))  # the difference cancels
            found = builder.emit(expected_logit, logits.shape[:-1], logits.dtype, self=logits, dim=-1)
            if normalised:
                normaliser = builder.emit(aten.logsumexp.default, found.shape, logits.dtype, logits, [-1])
                found = builder.emit_like(aten.sub.Tensor, found, normaliser)
            return builder.cast(builder.reshape(found, output.shape), output.dtype)
    return None
