"""What a plan needs of a trainer's batches: an example as large as the largest, and rows that ranks can share."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional

from stageplan.api.trainer.loader import WholeBatches
from stageplan.capture.batch import FLASH_KEYS
from stageplan.errors import InputError
from stageplan.runtime.distributed.hosts import Hosts
from stageplan.weights.rng import own_streams

IGNORED = -100
_EXAMPLES_LOOKED_AT = 1024
"""By each rank."""
_FILLERS = {"input_ids": 0, "labels": IGNORED, "shift_labels": IGNORED, "position_ids": 0, "seq_idx": -1}


def largest_batch(loader: WholeBatches, hosts: Hosts, prepare: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
    """Each dimension has the greatest size that it has in the first batches. Every rank calls this."""
    with own_streams():
        own = itertools.islice(loader.preview(), max(_EXAMPLES_LOOKED_AT // loader.total_batch_size, 1))
        largest = hosts.together(lambda: functools.reduce(_covering, map(prepare, own), dict[str, Any]()))
    shapes = hosts.gather({name: each.shape for name, each in largest.items() if torch.is_tensor(each)})
    if not shapes[0]:
        raise InputError("The trainer's data gives no batch with a tensor, so there is nothing to plan for.")
    example = hosts.from_first_rank(lambda: largest)
    for name, shape in (item for of_rank in shapes for item in of_rank.items() if item[0] in example):
        example[name] = _grown(example[name], shape)
    return example


def _covering(batch: dict[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    grown = {name: _grown(batch[name], t.shape) for name, t in other.items() if torch.is_tensor(t) and name in batch}
    return {**other, **batch, **grown}


def _grown(tensor: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    for dim, (size, wanted) in enumerate(zip(tensor.shape, shape)):
        if 0 < size < wanted:
            tensor = tensor.index_select(dim, torch.arange(wanted) % size)
    return tensor


def unflattened(batch: dict[str, Any], rows: int) -> dict[str, Any]:
    """A collator that flattens makes one row of all documents. This deals them out to `rows`, as DDP's ranks have them.

    Each row is filled up with a document that has no labels. Any other batch is returned as it is.
    """
    tensors = {name: item for name, item in batch.items() if torch.is_tensor(item) and name not in FLASH_KEYS}
    positions, labels = tensors.get("position_ids"), tensors.get("labels")
    if rows == 1 or positions is None or labels is None or positions.shape[:-1] != (1,):
        return batch
    if tensors.keys() - _FILLERS.keys() or any(tensor.shape != positions.shape for tensor in tensors.values()):
        return batch
    starts = (positions[0].diff(prepend=positions[0, :1]) != 1).nonzero()[:, 0]
    if (labels[0, starts] != IGNORED).any():  # a document's last token predicts the next one's first
        return batch
    dealt: list[list[int]] = [[] for _ in range(min(rows, len(starts)))]
    for document in sorted(itertools.starmap(range, itertools.pairwise([*starts, labels.shape[1]])), key=len)[::-1]:
        min(dealt, key=len).extend(document)
    length = max(map(len, dealt))

    def row(name: str, taken: list[int]) -> torch.Tensor:
        filled = functional.pad(tensors[name][0, taken], (0, length - len(taken)), value=_FILLERS[name])
        if name == "position_ids":
            filled[len(taken) :] = torch.arange(length - len(taken))
        return filled

    return batch | {name: torch.stack([row(name, taken) for taken in dealt]) for name in tensors}
