"""Joins a linear layer with the cross-entropy of its result, where only that and some metrics use the logits."""

import math
from typing import Any

from stageplan.ir import Builder, Graph, Operator, Value, aten
from stageplan.ir.builder import Replacement, rewrite
from stageplan.ir.values import sum_dtype, symbols_in
from stageplan.regions.head.readers import Readers, readers_of, with_readers_after
from stageplan.regions.head.region import READINGS, HeadAndLoss, HeadWithReadings
from stageplan.regions.head.spellings import expected_logit, respell_log_probabilities
from stageplan.regions.head.views import arranges_tokens, for_each_token


def match_heads(graph: Graph) -> Graph:
    """Other spellings are kept only if that makes more regions."""
    joined = _join_all(graph)
    if not any(operator.is_a("log_softmax", "logsumexp") for operator in graph.operators):
        return joined
    respelled = _join_all(respell_log_probabilities(graph))
    gains = _count(respelled) > _count(joined)
    return respelled if gains and all(op.target is not expected_logit for op in respelled.operators) else joined


def _count(graph: Graph) -> int:
    return sum(isinstance(operator.target, HeadAndLoss) for operator in graph.operators)


def _join_all(graph: Graph) -> Graph:
    found: dict[Value, tuple[list[Operator], Readers]] = {}
    for loss in [operator for operator in graph.operators if operator.is_a("cross_entropy_loss")]:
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
        current = [builder.producers[each.output] for each in chain]
        return _joined(graph, builder, current, operator, readers, readings)

    return rewrite(graph, replace) if found else graph


def _chain(graph: Graph, loss: Operator) -> list[Operator] | None:
    """The operators from the product to the loss."""
    logits, transposing = loss.args["self"], []
    if loss.args["target"].dtype.is_floating_point or logits.ndim < 2 or loss.args["weight"] in graph.differentiable:
        return None
    if logits.ndim > 2:  # torch wants the classes second
        classes_second = [0, logits.ndim - 1, *range(1, logits.ndim - 1)]
        if not (permute := graph.producers.maker(logits, "permute", dims=classes_second)):
            return None
        logits, transposing = permute.inputs[0], [permute]
    start, between = graph.producers.trail(logits, _keeps_classes_last)
    product = graph.producers.maker(start, "linear", "matmul", "mm")
    if not product or product.inputs[0].ndim < 2 or product.inputs[1].ndim != 2 or product.inputs[1].has_rows:
        return None
    chain = [product, *between, *transposing]
    return None if any(operator.autocast for operator in (*chain, loss)) else chain


def _keeps_classes_last(operator: Operator) -> bool:
    if operator.is_a("add", alpha=1):  # a bias
        return len(operator.inputs) == 2 and operator.inputs[0].shape == operator.output.shape
    if operator.is_a("mul", "div"):
        number = operator.args["other"]
        return isinstance(number, int | float) and number != 0 and len(operator.args) == 2
    if operator.is_a("to", "tanh", "detach"):
        return operator.output.dtype.is_floating_point
    return arranges_tokens(operator)


def _joined(
    graph: Graph,
    builder: Builder,
    chain: list[Operator],
    loss: Operator,
    readers: Readers,
    readings: dict[Value, Value],
) -> Value | None:
    """The losses. What stands for each reader's result is added to `readings`."""
    builder.scope = chain[0].scope
    head, rest = _as_linear(builder, chain)
    names = [operator.name for operator in rest]
    if "add" in names or names.count("tanh") > 1 or head["input"] not in graph.staged:
        return None
    if head["bias"] and head["bias"].shape != head["weight"].shape[:1]:
        return None

    # A slice of the positions becomes a shift of the labels, if only the losses' sum is wanted, or a reader needs all.
    total = graph.only_user(loss.output)
    is_summed = total is not None and total.is_a("sum") and "dim" not in total.args
    shifts = [operator for operator in chain[readers.first :] if operator.is_a("slice")]
    if len(shifts) > 1 or not all(map(_cut_ends, shifts)):
        return None
    if is_summed and names.count("slice") == 1 and not readers.paths:
        shifts = [operator for operator in rest if operator.is_a("slice") and _cut_ends(operator)]
    data, target = _tokens_and_labels(builder, head["input"], loss, rest, shifts)

    args = head | {"input": data, "target": target, "class_weights": loss.args["weight"]}
    if "detach" in names:
        args |= {name: builder.emit_like(aten.detach.default, each) for name, each in args.items() if each}
    args |= {name: loss.args[name] for name in ("ignore_index", "label_smoothing")}
    to_logits = tuple(_name_and_argument(operator) for operator in rest if operator.is_a("to", "mul", "div", "tanh"))
    kind, dtype = HeadWithReadings if readers.paths else HeadAndLoss, loss.output.dtype
    region = kind(
        to_logits, dtype, loss.output in graph.differentiable, not graph.differentiable.isdisjoint(readers.paths)
    )
    if readers.paths:
        table = builder.emit(region, (*target.shape, 1 + len(READINGS)), sum_dtype(dtype), **args)
        losses = builder.cast(_column(builder, table, 0), dtype)
        builder.scope, detached = loss.scope, builder.emit_like(aten.detach.default, table)
        for result, path in readers.paths.items():
            source = table if result in graph.differentiable else detached
            numbers = for_each_token(builder, _column(builder, source, 1 + READINGS.index(path[-1].name)), path)
            readings[result] = builder.cast(builder.reshape(numbers, result.shape), result.dtype)
    else:
        losses = builder.emit(region, target.shape, dtype, **args)
    builder.scope = loss.scope
    if shifts and is_summed:
        return losses
    return builder.reshape(for_each_token(builder, losses, shifts), loss.output.shape)


def _as_linear(builder: Builder, chain: list[Operator]) -> tuple[dict[str, Any], list[Operator]]:
    """The arguments of `linear` that stand for the chain's beginning, and the rest of the chain."""
    product, *rest = chain
    data, weight, bias = product.inputs[0], product.inputs[1], product.args.get("bias")
    if not product.is_a("linear"):
        weight = builder.transposed(weight)
    if rest and rest[0].is_a("add") and not bias:
        added, classes = rest[0].inputs[1], weight.shape[:1]
        if added.shape[-1:] == classes == (math.prod(added.shape),) and added.dtype == data.dtype:
            bias, rest = builder.reshape(added, classes), rest[1:]
    return {"input": data, "weight": weight, "bias": bias}, rest


def _tokens_and_labels(
    builder: Builder, data: Value, loss: Operator, after_product: list[Operator], shifts: list[Operator]
) -> tuple[Value, Value]:
    """Both flat. A slice of the logits is taken of the head's input, unless it is among the `shifts` of the labels."""
    target, width = loss.args["target"], data.shape[-1]
    for cut in (operator for operator in after_product if operator.is_a("slice")):
        before, after = cut.inputs[0].shape[:-1], cut.output.shape[:-1]
        if cut in shifts:
            target = builder.reshape(target, after)
            target = builder.emit(
                aten.pad.default, before, target.dtype, target, _cut_ends(cut), "constant", loss.args["ignore_index"]
            )
        else:
            data = builder.reshape(data, (*before, width))
            data = builder.emit(cut.target, (*after, width), data.dtype, **{**cut.args, "self": data})
    tokens = math.prod(target.shape)
    return builder.reshape(data, (tokens, width)), builder.reshape(target, (tokens,))


def _column(builder: Builder, table: Value, number: int) -> Value:
    return builder.emit(aten.select.int, table.shape[:1], table.dtype, table, 1, number)


def _cut_ends(cut: Operator) -> list[int] | None:
    """How many entries a slice of the last dimension before the classes drops at each end."""
    args, source = cut.args, cut.inputs[0]
    start, dropped = args["start"] or 0, source.shape[-2] - cut.output.shape[-2]
    if args["dim"] % source.ndim != source.ndim - 2 or source.ndim < 3 or args["step"] != 1:
        return None
    is_fixed = isinstance(start, int) and start >= 0 and not symbols_in(dropped)
    return [start, int(dropped) - start] if is_fixed else None


def _name_and_argument(operator: Operator) -> tuple[str, Any]:
    return operator.name, operator.output.dtype if operator.is_a("to") else operator.args.get("other")
