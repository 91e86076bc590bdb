"""Joins a linear layer with the cross-entropy of its result, where only that and some metrics use the logits."""

import math
from typing import Any

import torch

from stageplan.ir.builder import Builder, Replacement, rewrite
from stageplan.ir.graph import Graph
from stageplan.ir.operator import Operator, aten
from stageplan.ir.values import Value
from stageplan.regions.head.readers import Readers, readers_of, with_readers_after
from stageplan.regions.head.region import READINGS, HeadAndLoss, HeadWithReadings
from stageplan.regions.head.spellings import expected_logit, respell_log_probabilities
from stageplan.regions.head.views import arranges_tokens, for_each_token


def match_heads(graph: Graph) -> Graph:
    """Other spellings are kept only if that makes more regions."""
    joined = _join_all(graph)
    if not any(operator.name in ("log_softmax", "logsumexp") for operator in graph.operators):
        return joined
    respelled = _join_all(respell_log_probabilities(graph))
    gains = _count(respelled) > _count(joined)
    return respelled if gains and all(op.target is not expected_logit for op in respelled.operators) else joined


def _count(graph: Graph) -> int:
    return sum(isinstance(operator.target, HeadAndLoss) for operator in graph.operators)


def _join_all(graph: Graph) -> Graph:
    found: dict[Value, tuple[list[Operator], Readers]] = {}
    for loss in [operator for operator in graph.operators if operator.name == "cross_entropy_loss"]:
        chain = _chain(graph, loss)
        readers = readers_of(graph, chain, loss) if chain else None
        ordered = with_readers_after(graph, readers, loss) if readers and readers.paths else graph
        if chain and readers and ordered:
            graph, found[loss.output] = ordered, (chain, readers)
    readings: dict[Value, Value] = {}

    def replace(builder: Builder, operator: Operator) -> Replacement:
        if operator.output not in found:
            return readings.get(operator.output)
        chain, readers = found[operator.output]
        return _joined(graph, builder, [builder.producers[step.output] for step in chain], operator, readers, readings)

    return rewrite(graph, replace) if found else graph


def _chain(graph: Graph, loss: Operator) -> list[Operator] | None:
    """The operators from the product to the loss."""
    logits = loss.args["self"]
    if loss.args["target"].dtype.is_floating_point or logits.ndim < 2 or loss.autocast or not loss.grad_enabled:
        return None
    if (weights := loss.args["weight"]) and weights in graph.differentiable:
        return None
    chain: list[Operator] = []
    while (step := graph.producers.get(logits)) and not step.autocast and step.grad_enabled:
        is_transposed = not chain and logits.ndim > 2  # torch wants the classes second
        chain.insert(0, step)
        if step.name in ("linear", "matmul", "mm") and not is_transposed:
            is_weight = step.inputs[1].ndim == 2 and not step.inputs[1].has_rows
            return chain if is_weight and step.inputs[0].ndim > 1 else None
        if not (_puts_classes_second(step) if is_transposed else _keeps_classes_last(step)):
            return None
        logits = step.inputs[0]
    return None


def _puts_classes_second(step: Operator) -> bool:
    last = step.output.ndim - 1
    return step.name == "permute" and list(step.args["dims"]) == [0, last, *range(1, last)]


def _keeps_classes_last(step: Operator) -> bool:
    if step.name == "add":  # a bias
        return len(step.inputs) == 2 and step.args["alpha"] == 1 and step.inputs[0].shape == step.output.shape
    if step.name in ("mul", "div"):
        return isinstance(step.args["other"], int | float) and step.args["other"] != 0 and len(step.args) == 2
    return arranges_tokens(step) or (step.name in ("to", "tanh", "detach") and step.output.dtype.is_floating_point)


def _joined(
    graph: Graph,
    builder: Builder,
    chain: list[Operator],
    loss: Operator,
    readers: Readers,
    readings: dict[Value, Value],
) -> Value | None:
    """The losses. What stands for each reader's result is added to `readings`."""
    product, *rest = chain
    (data, weight), bias, target = product.inputs[:2], product.args.get("bias"), loss.args["target"]
    builder.scope, classes = product.scope, product.output.shape[-1]
    if product.name != "linear":
        source = builder.producers.get(weight)
        weight = source.inputs[0] if source and source.name == "permute" else builder.permute(weight, (1, 0))
    if rest and rest[0].name == "add" and not bias:
        added, rest = rest[0].inputs[1], rest[1:]
        is_bias = added.shape[-1:] == (classes,) == (math.prod(added.shape),) and added.dtype == data.dtype
        if not is_bias:
            return None
        bias = builder.reshape(added, (classes,))
    names = [step.name for step in rest]
    if "add" in names or names.count("tanh") > 1 or (bias and bias.shape != (classes,)) or data not in graph.staged:
        return None

    # A slice of the positions becomes a shift of the labels, if only the losses' sum is wanted, or a reader needs all.
    is_summed = [(op.name, op.output.shape) for op in graph.consumers.get(loss.output, ())] == [("sum", ())]
    is_summed &= (
        "dim" not in graph.consumers.get(loss.output, [loss])[0].args and loss.output not in graph.outputs.values()
    )
    shifts = [step for step in chain[readers.first :] if step.name == "slice"]
    if len(shifts) > 1 or not all(map(_cut_ends, shifts)):
        return None
    if is_summed and names.count("slice") == 1 and not readers.paths:
        shifts = [step for step in rest if step.name == "slice" and _cut_ends(step)]
    for step in (step for step in rest if step.name == "slice"):
        before, after = (each.shape[:-1] for each in (step.inputs[0], step.output))
        if step in shifts:
            padding = _cut_ends(step), "constant", loss.args["ignore_index"]
            target = builder.emit(aten.pad.default, before, target.dtype, builder.reshape(target, after), *padding)
        else:
            data = builder.reshape(data, (*before, data.shape[-1]))
            data = builder.emit(step.target, (*after, data.shape[-1]), data.dtype, **{**step.args, "self": data})

    tokens, steps = math.prod(target.shape), tuple(map(_as_step, filter(_changes_values, rest)))
    args: dict[str, Any] = {"input": builder.reshape(data, (tokens, data.shape[-1])), "weight": weight, "bias": bias}
    args |= {"target": builder.reshape(target, (tokens,)), "class_weights": loss.args["weight"]}
    if "detach" in names:
        args |= {name: builder.emit_like(aten.detach.default, each) for name, each in args.items() if each}
    args |= {name: loss.args[name] for name in ("ignore_index", "label_smoothing")}
    settings = steps, loss.output.dtype, loss.output in graph.differentiable
    if readers.paths:
        wide = torch.promote_types(loss.output.dtype, torch.float32)
        table = builder.emit(HeadWithReadings(*settings), (tokens, 1 + len(READINGS)), wide, **args)
        losses = builder.cast(_column(builder, table, 0), loss.output.dtype)
        builder.scope, table = loss.scope, builder.emit_like(aten.detach.default, table)
        for result, path in readers.paths.items():
            numbers = for_each_token(builder, _column(builder, table, 1 + READINGS.index(path[-1].name)), path)
            readings[result] = builder.cast(builder.reshape(numbers, result.shape), result.dtype)
    else:
        losses = builder.emit(HeadAndLoss(*settings), (tokens,), loss.output.dtype, **args)
    builder.scope = loss.scope
    if shifts and is_summed:
        return losses
    return builder.reshape(for_each_token(builder, losses, shifts), loss.output.shape)


def _column(builder: Builder, table: Value, number: int) -> Value:
    return builder.emit(aten.select.int, table.shape[:1], table.dtype, table, 1, number)


def _cut_ends(cut: Operator) -> list[int] | None:
    """How many entries a slice of the last dimension before the classes drops at each end."""
    args, source = cut.args, cut.inputs[0]
    start, dropped = args["start"] or 0, source.shape[-2] - cut.output.shape[-2]
    if args["dim"] % source.ndim != source.ndim - 2 or source.ndim < 3 or args["step"] != 1:
        return None
    is_fixed = isinstance(start, int) and start >= 0 and not getattr(dropped, "free_symbols", ())
    return [start, int(dropped) - start] if is_fixed else None


def _changes_values(step: Operator) -> bool:
    return step.name in ("to", "mul", "div", "tanh")


def _as_step(step: Operator) -> tuple[str, Any]:
    return step.name, step.output.dtype if step.name == "to" else step.args.get("other")
