"""What a plan needs of a trainer's batches: an example as large as the largest."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from stageplan.api.trainer.loader import WholeBatches
from stageplan.errors import InputError
from stageplan.runtime.distributed.hosts import Hosts
from stageplan.weights.rng import own_streams

_EXAMPLES_LOOKED_AT = 1024
"""By each rank. A longer row that comes later gets a warning that it may not fit."""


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
