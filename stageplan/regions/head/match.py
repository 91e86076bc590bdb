"""Joins a linear layer with the cross-entropy of its result, where nothing else uses the logits."""

import math
from typing import Any

from stageplan.ir.builder import Builder, Replacement, rewrite
from stageplan.ir.graph import Graph, Operator, Shape, Value, aten, has_rows
from stageplan.regions.head.region import HeadAndLoss


def match_heads(graph: Graph) -> Graph:
    def replace(builder: Builder, loss: Operator) -> Replacement:
        chain = _chain(graph, builder, loss) if loss.name == "cross_entropy_loss" else None
        return _joined(graph, builder, chain, loss) if chain else None

    return rewrite(graph, replace) if any(op.name == "cross_entropy_loss" for op in graph.operators) else graph


def _chain(graph: Graph, builder: Builder, loss: Operator) -> list[Operator] | None:
    """The operators from the product to the loss, if each has just the one user."""
    logits, results = loss.args["self"], {*graph.outputs.values(), *graph.updates.values()}
    if loss.args["target"].dtype.is_floating_point or logits.ndim < 2 or loss.autocast or not loss.grad_enabled:
        return None
    if (weights := loss.args["weight"]) and weights in graph.differentiable:
        return None
    chain: list[Operator] = []
    while (step := builder.producers.get(logits)) and len(graph.consumers.get(logits, ())) == 1:
        if logits in results or step.autocast or not step.grad_enabled:
            return None
        is_transposed = not chain and logits.ndim > 2  # torch wants the classes second
        chain.insert(0, step)
        if step.name in ("linear", "matmul", "mm") and not is_transposed:
            is_weight = step.inputs[1].ndim == 2 and not any(map(has_rows, step.inputs[1].shape))
            return chain if is_weight and step.inputs[0].ndim > 1 else None
        if not (_puts_classes_second(step) if is_transposed else _keeps_classes_last(step)):
            return None
        logits = step.inputs[0]
    return None


def _puts_classes_second(step: Operator) -> bool:
    last = step.output.ndim - 1
    return step.name == "permute" and list(step.args["dims"]) == [0, last, *range(1, last)]


def _keeps_classes_last(step: Operator) -> bool:
    if step.name in ("reshape", "contiguous", "slice"):
        return step.inputs[0].ndim > 1 and step.inputs[0].shape[-1] == step.output.shape[-1]
    if step.name == "add":  # a bias
        return len(step.inputs) == 2 and step.args["alpha"] == 1 and step.inputs[0].shape == step.output.shape
    if step.name in ("mul", "div"):
        return isinstance(step.args["other"], int | float) and step.args["other"] != 0 and len(step.args) == 2
    return step.name in ("to", "tanh") and step.output.dtype.is_floating_point


def _joined(graph: Graph, builder: Builder, chain: list[Operator], loss: Operator) -> Value | None:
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

    # A slice of the positions becomes a shift of the labels, if only the losses' sum is wanted.
    is_summed = [(op.name, op.output.shape) for op in graph.consumers.get(loss.output, ())] == [("sum", ())]
    is_summed &= (
        "dim" not in graph.consumers.get(loss.output, [loss])[0].args and loss.output not in graph.outputs.values()
    )
    shape: Shape | None = loss.output.shape
    for step in rest:
        before, after = (each.shape[:-1] for each in (step.inputs[0], step.output))
        if step.name == "slice" and is_summed and names.count("slice") == 1 and (ends := _cut_ends(step)):
            target, shape = builder.reshape(target, after), None
            target = builder.emit(
                aten.pad.default, before, target.dtype, target, ends, "constant", loss.args["ignore_index"]
            )
        elif step.name == "slice":
            data = builder.reshape(data, (*before, data.shape[-1]))
            data = builder.emit(step.target, (*after, data.shape[-1]), data.dtype, **{**step.args, "self": data})

    tokens, steps = math.prod(target.shape), tuple(map(_as_step, filter(_changes_values, rest)))
    args: dict[str, Any] = {"input": builder.reshape(data, (tokens, data.shape[-1])), "weight": weight, "bias": bias}
    args |= {"target": builder.reshape(target, (tokens,)), "class_weights": loss.args["weight"]}
    args |= {name: loss.args[name] for name in ("ignore_index", "label_smoothing")}
    losses = builder.emit(HeadAndLoss(steps, loss.output.dtype), (tokens,), loss.output.dtype, **args)
    builder.scope = loss.scope
    return losses if shape is None else builder.reshape(losses, shape)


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
