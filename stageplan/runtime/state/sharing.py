"""Finds tensors of a model that share memory with a trained parameter. Sharding would part them."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import combinations

import torch

from stageplan.errors import InputError
from stageplan.torch_internals import storage_id


def check_unshared(tensors: Mapping[str, torch.Tensor]) -> None:
    """Views of one flat buffer are fine, as long as no element is in two of them."""
    by_storage = defaultdict(list)
    for name, tensor in tensors.items():
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.numel():
            by_storage[storage_id(tensor)].append(name)
    for first, second in (pair for names in by_storage.values() for pair in combinations(names, 2)):
        one, other = tensors[first], tensors[second]
        if (one.requires_grad or other.requires_grad) and _overlap(one, other):
            raise InputError(
                f"{first} and {second} are two tensors in the same memory, and training would part them. To tie them, "
                "use one Parameter in both places, and take any view of it in `forward`. Otherwise clone() one."
            )


def _byte_range(tensor: torch.Tensor) -> range:
    first = int(tensor.storage_offset())
    last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return range(first * tensor.itemsize, (last + 1) * tensor.itemsize)


def _overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    spans = _byte_range(one), _byte_range(other)
    if spans[0].stop <= spans[1].start or spans[1].stop <= spans[0].start:
        return False
    if one.itemsize != other.itemsize or (one.is_contiguous() and other.is_contiguous()):
        return True
    taken = torch.zeros(max(span.stop for span in spans) // one.itemsize, dtype=torch.bool, device="cpu")
    taken.as_strided(one.shape, one.stride(), one.storage_offset()).fill_(True)
    return bool(taken.as_strided(other.shape, other.stride(), other.storage_offset()).any())
