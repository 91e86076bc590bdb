"""Weights that are stored in 8 or 4 bits with a scale for each block: FP8 as DeepSeek has it, and MXFP4."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from stageplan.errors import InputError

_FP8_SCALES = ("weight_scale_inv", "scale", "qscale_weight")
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E8M0_BIAS = 127
_USUAL_BLOCK = (128, 128)
_ELEMENTS_AT_ONCE = 2**20  # in float32


class Stored(NamedTuple):
    path: Path
    key: str
    shape: list[int]
    dtype: str
    scales: "Stored | None" = None
    """With these, `shape` is that of the weight."""


def with_scales(stored: Mapping[str, Stored]) -> dict[str, Stored]:
    """Each scaled weight stands under its own name, and its scales under none."""
    joined = dict(stored)
    for key, entry in stored.items():
        name, shape, stem = key, entry.shape, key.removesuffix("weight")
        keys = [f"{key}_scale_inv", *(stem + ending for ending in _FP8_SCALES if stem != key)]
        if entry.dtype == "U8" and key.endswith("_blocks") and len(shape) == 4:  # (expert, feature, block, byte)
            name, shape = key.removesuffix("_blocks"), [shape[0], 2 * shape[2] * shape[3], shape[1]]
            keys = [f"{name}_scales"]
        elif entry.dtype == "I8" and len(shape) > 1:
            shape = [*shape[:-1], 2 * shape[-1]]
        elif entry.dtype.startswith("F8_E") and len(shape) > 1:
            keys.append(f"{key}_scale")
        else:
            continue
        if scales := next(filter(None, map(stored.get, keys)), None):
            del joined[key], joined[scales.key]
            joined[name] = entry._replace(shape=shape, scales=scales)
    return joined


def dequantised(
    entry: Stored, read: Callable[[Stored], torch.Tensor], rows: slice, dtype: torch.dtype, block: Sequence[int] | None
) -> torch.Tensor:
    """Some `rows` of dimension 0. `block` is the size of one that the model's config gives."""
    assert entry.scales
    packed, scales, wanted = read(entry), read(entry.scales), range(entry.shape[0])[rows]
    scales = (scales.float() - _E8M0_BIAS).exp2() if scales.dtype == torch.uint8 and packed.ndim < 4 else scales
    result = torch.empty(len(wanted), *entry.shape[1:], dtype=dtype, device="cpu")
    step = max(_ELEMENTS_AT_ONCE // max(math.prod(entry.shape[1:]), 1), 1)
    for at in range(0, len(wanted), step):
        own = torch.tensor(wanted[at : at + step], device="cpu")
        part = packed[wanted[at] : wanted[at] + len(own)]
        if packed.ndim == 4:
            values = _from_fp4(part).ldexp(scales[own, ..., None].int() - _E8M0_BIAS).flatten(2).mT
        else:
            values = _from_fp4(part) if part.dtype == torch.int8 else part.float()
            values *= _for_each_element(entry, scales, own, block)
        result[at : at + step] = values
    return result


def _from_fp4(packed: torch.Tensor) -> torch.Tensor:
    """A byte has two numbers, the first in its low half."""
    table, packed = torch.tensor([*_E2M1, *(-each for each in _E2M1)], device="cpu"), packed.view(torch.uint8).int()
    return torch.stack([table[packed & 15], table[packed >> 4]], -1).flatten(-2)


def _for_each_element(
    entry: Stored, scales: torch.Tensor, own: torch.Tensor, block: Sequence[int] | None
) -> torch.Tensor:
    """Of the rows `own` of dimension 0."""
    shape = entry.shape
    grid = scales.float().reshape(*scales.shape, *[1] * (len(shape) - scales.ndim))

    def covers(sizes: Sequence[int]) -> bool:
        return list(grid.shape[-2:]) == [-(-size // each) for size, each in zip(shape[-2:], sizes)]

    even = [max(size // count, 1) for size, count in zip(shape[-2:], grid.shape[-2:])]
    # The last block may be cut short, so the grid alone need not tell their size.
    if not (sizes := next((each for each in (block, even, _USUAL_BLOCK) if each and covers(each)), None)):
        raise InputError(f"In {entry.path}, scales of shape {list(scales.shape)} do not fit {entry.key}, of {shape}.")
    grid = grid.expand(*shape[:-2], -1, -1)
    for dim, size in enumerate([*[1] * (len(shape) - 2), *sizes]):
        grid = grid.index_select(dim, (torch.arange(shape[dim], device="cpu") if dim else own) // size)
    return grid
