"""A collator that flattens makes one row of all documents. Where that changes no result, they are dealt out to rows."""

import itertools
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from stageplan.capture.batch import Batch
from stageplan.capture.capture import Capture, capture
from stageplan.capture.task import Task
from stageplan.errors import CaptureError
from stageplan.integrations.tracing import FLASH_KEYS, without_hub_kernels
from stageplan.ir import Trait, Value
from stageplan.ir.outputs import LOSS
from stageplan.ir.traits import SDPA
from stageplan.lower.codegen import LoweringContext, lower_whole
from stageplan.modules import restoring_modes
from stageplan.passes.context_parallel import split_positions
from stageplan.regions.attention.region import Attention
from stageplan.regions.positions import SumOverContext

IGNORED = -100
_FILLERS = {"input_ids": 0, "labels": IGNORED, "shift_labels": IGNORED, "position_ids": 0, "seq_idx": -1}
_CPU = torch.device("cpu")
_PROBE_DOCUMENT_TOKENS, _LEAST_PROBE_TOKENS, _MOST_PROBE_TOKENS = 7, 19, 2**15


def documents_of(batch: Mapping[str, Any]) -> list[range]:
    """Where each lies in the batch's one row. There are none unless it is flattened, and has only known inputs."""
    tensors = _token_inputs(batch)
    positions, labels = tensors.get("position_ids"), tensors.get("labels")
    if positions is None or labels is None or positions.shape[:-1] != (1,):
        return []
    if tensors.keys() - _FILLERS.keys() or any(tensor.shape != positions.shape for tensor in tensors.values()):
        return []
    starts = (positions[0].diff(prepend=positions[0, :1]) != 1).nonzero()[:, 0]
    if (labels[0, starts] != IGNORED).any():  # a document's last token predicts the next one's first
        return []
    return list(itertools.starmap(range, itertools.pairwise([*starts, labels.shape[1]])))


def dealt_out(batch: dict[str, Any], documents: Collection[range], rows: int) -> dict[str, Any]:
    """To `rows`, as DDP's ranks have them. Each row is filled up with a document that has no labels."""
    dealt: list[list[int]] = [[] for _ in range(min(rows, len(documents)))]
    for document in sorted(documents, key=len)[::-1]:
        min(dealt, key=len).extend(document)
    length = max(map(len, dealt))

    def row(name: str, taken: list[int]) -> torch.Tensor:
        filled = functional.pad(batch[name][0, taken], (0, length - len(taken)), value=_FILLERS[name])
        if name == "position_ids":
            filled[len(taken) :] = torch.arange(length - len(taken))
        return filled

    return batch | {name: torch.stack([row(name, taken) for taken in dealt]) for name in _token_inputs(batch)}


def _token_inputs(batch: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {name: item for name, item in batch.items() if torch.is_tensor(item) and name not in FLASH_KEYS}


def keeps_documents_apart(model: nn.Module, like: Mapping[str, Any]) -> bool:
    """Whether a document's logits are the same wherever it stands in a flattened batch `like` this one.

    That holds if only attention, and scans that know the borders, mix positions. And nothing that the layers get from
    the batch may tell a document's place or its neighbours. The model's graph shows both, so no weights are needed.
    """
    length = min(max(like["position_ids"].shape[1], _LEAST_PROBE_TOKENS), _MOST_PROBE_TOKENS)
    places = torch.arange(length)[None]
    probe = {"input_ids": places % 5 + 2, "position_ids": places % _PROBE_DOCUMENT_TOKENS}
    if "seq_idx" in like:
        probe["seq_idx"] = (places // _PROBE_DOCUMENT_TOKENS).to(like["seq_idx"].dtype)
    withheld = {name: like[name] for name in FLASH_KEYS if name in like}
    without_hub_kernels(model)
    try:
        with restoring_modes(model):
            captured = capture(Task(model.train()), Batch.of(probe | withheld), 1, "call", _CPU)
    except CaptureError:  # the plan's own capture names the cause, if it meets it too
        return False
    return _mixes_only_within_documents(captured) and _moves_with_its_document(captured, model, probe)


def _mixes_only_within_documents(captured: Capture) -> bool:
    if captured.whole_batch.mixing or captured.whole_batch.joined or captured.whole_batch.tail:
        return False
    logits, *_ = captured.whole_batch.results.values()
    split = split_positions(captured.graph.pruned(outputs={LOSS: logits}, updates={}), captured.sizes)
    has_no_mask = any(operator.name == SDPA for operator in captured.graph.operators)
    sums_positions = any(isinstance(operator.target, SumOverContext) for operator in split.graph.operators)
    drops_positions = logits.shape[:2] != captured.graph.inputs["position_ids"].shape[:2]
    scans_on = any(op.is_a(Trait.SCAN) and "starts" not in op.args for op in captured.graph.operators)
    return split.splits_any and not (
        split.mixes_for_loss or has_no_mask or scans_on or sums_positions or drops_positions
    )


def _moves_with_its_document(captured: Capture, model: nn.Module, probe: Mapping[str, torch.Tensor]) -> bool:
    """Moves the first document to the row's end. What follows from the batch alone must move in the same way."""
    graph, length = captured.graph, probe["position_ids"].shape[1]
    layers = [operator for operator in graph.operators if operator.output in graph.staged]
    spans = {operator.args["spans"] for operator in layers if isinstance(operator.target, Attention)}
    others = {value for operator in layers if not isinstance(operator.target, Attention) for value in operator.inputs}
    if any(value in graph.staged for value in spans):
        return False
    wanted = {value: value for value in spans | others if value in graph.producers and value not in graph.staged}
    compute = lower_whole(LoweringContext(graph, captured.sizes, _CPU), wanted)
    held = {value: model.get_buffer(name) for name, value in graph.buffers.items()} | dict(graph.constants)

    def moved(tensor: torch.Tensor, value: Value) -> torch.Tensor:
        for dim, size in enumerate(value.shape):
            if not isinstance(size, int) and captured.sizes(size) == length:  # a width may equal it by chance
                tensor = tensor.roll(-_PROBE_DOCUMENT_TOKENS, dim)
        return tensor

    def given_to_layers(inputs: Mapping[str, torch.Tensor]) -> dict[Value, torch.Tensor]:
        known = held | {graph.inputs[name]: tensor for name, tensor in inputs.items()}
        found = compute(lambda value: _on_host(known[value]))
        # A query's first key and its end, counted from the query.
        return found | {value: found[value][..., :2] - torch.arange(length)[:, None] for value in spans}

    before = given_to_layers(probe)
    after = given_to_layers({name: each.roll(-_PROBE_DOCUMENT_TOKENS, 1) for name, each in probe.items()})
    return all(torch.allclose(moved(before[value], value), after[value], atol=1e-6) for value in wanted)


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return torch.ones_like(tensor, device=_CPU) if tensor.is_meta else tensor.to(_CPU)
