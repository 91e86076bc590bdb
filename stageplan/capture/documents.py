"""Keeps packed documents apart wherever a kernel would in one process, or refuses them.

Scans are told where the documents begin. Other code that transformers has a kernel for is traced as its reference,
which drops the borders. Attention that asks for FlashAttention is traced as plain attention, which goes by its mask.
"""

import dataclasses
from collections.abc import Sequence

import torch

from stageplan.capture.batch import Batch
from stageplan.errors import CaptureError
from stageplan.integrations.tracing import BORDER_KEYS
from stageplan.ir import Builder, Graph, Operator, Output, Role, Sizes, Trait, Value, aten
from stageplan.ir.builder import Replacement, rewrite
from stageplan.passes.context_parallel import split_positions
from stageplan.regions.scans.documents import DocumentStarts

_LEAK = (
    "position_ids, which pack several documents into a row. FlashAttention would keep them apart, but with these "
    "inputs the model's mask does not. Leave out attention_mask, or give each document a row of its own."
)
_ONLY_SCANS = (
    "marks of packed documents, which its scans keep apart, but with these inputs its attention does not. Pass "
    "position_ids that start at 0 in each document, and leave out attention_mask."
)


def keeping_documents_apart(graph: Graph, batch: Batch, sizes: Sizes, asks_for_flash: bool) -> Graph:
    """The graph may get a check of its batches."""
    given = [name for name in BORDER_KEYS if isinstance(batch.inputs, dict) and batch.inputs.get(name) is not None]
    users = graph.users(*(graph.inputs[name] for name in given if name in graph.inputs))
    unused = given and all(user.is_a(Trait.EAGER, Trait.SCAN) for user in users)  # a region may heed them, or may not
    graph = _with_check_of_attention(_with_starts(graph, given))
    if unused and (mixer := _first_mixer(graph, sizes)):
        raise CaptureError(
            f"The batch marks packed documents with {given[0]}, but the traced model does not use that, and "
            f"{mixer.describe()} mixes a row's positions. So the documents would leak into each other. Give each "
            "document a row of its own."
        )
    positions = graph.inputs.get("position_ids")
    if unused and asks_for_flash and positions is None:
        raise CaptureError(
            f"The batch marks packed documents with {given[0]} alone, and the model's mask does not use that. Pass "
            "position_ids too, which start at 0 in each document."
        )
    if asks_for_flash and positions is not None and not _masks_follow(graph, positions):
        return _with_check_of_packing(graph, positions)
    return graph


def _with_starts(graph: Graph, given: Sequence[str]) -> Graph:
    """A scan goes by the numbers of documents that its call was given, and else by the batch's marks."""
    if not any(operator.is_a(Trait.SCAN) for operator in graph.operators):
        return graph
    # cu_seq_lens_q has no rows, and says again what the positions do.
    marks = (graph.inputs["seq_idx"], 0) if "seq_idx" in given else (graph.inputs.get("position_ids"), 1)
    starts: dict[Value, Value] = {}

    def tell(builder: Builder, scan: Operator) -> Replacement:
        if not scan.is_a(Trait.SCAN) or not (given or "documents" in scan.args):
            return None
        args, shape = dict(scan.args), (scan.output.shape[0], scan.target.length(scan))
        numbers, step = (args.pop("documents"), 0) if "documents" in args else marks
        if not numbers or numbers.ndim < 2 or numbers.shape[-1] != shape[1] or numbers.shape[-2] not in (1, shape[0]):
            raise CaptureError(
                f"The batch marks packed documents, but {scan.describe()} runs over other positions than those. Give "
                "each document a row of its own."
            )
        if numbers not in starts:
            text = numbers  # the positions of pictures follow those of text
            if numbers.ndim == 3:
                text = builder.emit(aten.select.int, numbers.shape[1:], numbers.dtype, numbers, 0, 0)
            text = builder.expand(text, shape)
            starts[numbers] = builder.emit(DocumentStarts(), shape, torch.bool, numbers=text, step=step)
        return builder.add(dataclasses.replace(scan, args={**args, "starts": starts[numbers]}))

    return rewrite(graph, tell)


def _with_check_of_attention(graph: Graph) -> Graph:
    """Beside scans that keep the documents apart, attention must do so too, or a row must have only one."""
    starts = next((operator for operator in graph.operators if isinstance(operator.target, DocumentStarts)), None)
    marks = [graph.inputs[name] for name in ("position_ids", "seq_idx") if name in graph.inputs]
    attends = any(operator.is_a(Trait.ATTENTION) for operator in graph.operators)
    if not starts or starts.output in graph.staged or not attends or any(_masks_follow(graph, each) for each in marks):
        return graph
    builder = Builder()
    (is_first,) = builder.add(starts.with_new_outputs())  # the scans' stays on the host
    if (mask := graph.inputs.get("attention_mask")) is not None and mask.shape == is_first.shape:
        is_first = builder.emit_like(aten.logical_and.default, is_first, mask)
    outputs = {**graph.outputs, Output(Role.CHECK, len(graph.outputs), _ONLY_SCANS): _is_packed(builder, is_first)}
    return dataclasses.replace(graph, operators=(*graph.operators, *builder.operators), outputs=outputs)


def _is_packed(builder: Builder, is_first: Value) -> Value:
    """Whether any row has several documents."""
    documents = builder.sum(is_first, [is_first.ndim - 1], torch.long)
    is_packed = builder.emit(aten.gt.Scalar, documents.shape, torch.bool, documents, 1)
    return builder.emit(aten.any.default, (), torch.bool, is_packed)


def _first_mixer(graph: Graph, sizes: Sizes) -> Operator | None:
    """Other than scans, and attention in any spelling. A slice or a shift outside the layers belongs to the loss."""
    mixers = split_positions(graph, sizes).mixers
    attending = {operator.scope for operator in mixers if operator.is_a(Trait.ATTENTION) or "softmax" in operator.name}

    def counts(operator: Operator) -> bool:
        if operator.is_a(Trait.SCAN):
            return False
        is_in_a_layer = any(part.isdigit() for part in operator.module.split("."))
        has_weights = any(value in graph.parameter_names for value in operator.inputs)
        return operator.is_a(Trait.CONVOLUTION) or (operator.scope not in attending and (is_in_a_layer or has_weights))

    return next(filter(counts, mixers), None)


def _masks_follow(graph: Graph, positions: Value) -> bool:
    derived = graph.reached_from([positions]) - graph.staged
    calls = [operator for operator in graph.operators if operator.is_a(Trait.ATTENTION)]
    return bool(calls) and all(not derived.isdisjoint(call.inputs) for call in calls)


def _with_check_of_packing(graph: Graph, positions: Value) -> Graph:
    """Where the mask has padding, FlashAttention does not look at the positions either."""
    builder = Builder()
    fails = _is_packed(builder, builder.emit(aten.eq.Scalar, positions.shape, torch.bool, positions, 0))
    if (mask := graph.inputs.get("attention_mask")) is not None:
        is_full = builder.emit(aten.all.default, (), torch.bool, builder.cast(mask, torch.bool))
        fails = builder.emit_like(aten.logical_and.default, fails, is_full)
    outputs = {**graph.outputs, Output(Role.CHECK, len(graph.outputs), _LEAK): fails}
    return dataclasses.replace(graph, operators=(*builder.operators, *graph.operators), outputs=outputs)
