"""Runs bands on torch's fused kernels: one call for each band on a CPU, and one for all that are alike on a GPU.

Tensors here are rows × positions × heads × size, and the log-sum-exp is rows × positions × heads.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from stageplan.fused_kernels import has_flash_kernel
from stageplan.regions.attention.bands import OPEN, Band
from stageplan.sharding.rules.attention import LARGEST_FLASH_HEAD
from stageplan.torch_internals import CPU_FLASH, CPU_FLASH_BACKWARD, FLASH, FLASH_BACKWARD

QUERIES_AT_ONCE = 256
"""On a CPU, for a band that needs a mask."""

Tensors = Sequence[torch.Tensor]


def has_kernel(on_cpu: bool, itemsize: int, head_size: int) -> bool:
    return on_cpu or (itemsize == 2 and head_size <= LARGEST_FLASH_HEAD)


def runs_on(query: torch.Tensor, value: torch.Tensor) -> bool:
    is_known = query.is_cpu or has_flash_kernel(query.device)
    return is_known and has_kernel(query.is_cpu, query.itemsize, max(query.shape[-1], value.shape[-1]))


def forward(bands: Sequence[Band], scale: float, inputs: Tensors, out: torch.Tensor, normalisers: torch.Tensor) -> None:
    """Writes the bands' queries into `out` and `normalisers`."""
    query, key, value = _of_one_size(inputs)
    for call in _calls(bands, query, key):
        found, logs = call.forward(scale, query, key, value)
        _flat(out)[call.queries], _flat(normalisers)[call.queries] = found[..., : out.shape[-1]], logs


def backward(
    bands: Sequence[Band], scale: float, given: Tensors, normalisers: torch.Tensor, gradients: Tensors
) -> None:
    """`given` are the result's gradient, the three inputs and the result. Adds to the inputs' `gradients`."""
    given = _of_one_size(given)
    for call in _calls(bands, given[1], given[2]):
        found = call.backward(scale, given, _flat(normalisers)[call.queries])
        for gradient, part, places in zip(map(_flat, gradients), found, (call.queries, call.keys, call.keys)):
            if isinstance(places, slice):
                gradient[places].add_(part[..., : gradient.shape[-1]])
            else:
                gradient.index_add_(0, places, part[..., : gradient.shape[-1]])


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten(0, 1)


def _of_one_size(tensors: Tensors) -> list[torch.Tensor]:
    """With the rows end to end. The kernels want equal heads, and a GPU's a multiple of 8. Zeros change nothing."""
    size = max(tensor.shape[-1] for tensor in tensors)
    size += 0 if tensors[0].is_cpu else -size % 8
    return [t.contiguous() if t.shape[-1] == size else functional.pad(t, [0, size - t.shape[-1]]) for t in tensors]


class _CpuCall(NamedTuple):
    queries: slice
    keys: slice
    is_causal: bool = False
    mask: torch.Tensor | None = None

    def _own(self, tensors: Tensors, *are_keys: bool) -> list[torch.Tensor]:
        return [_flat(t)[None, self.keys if k else self.queries].transpose(1, 2) for t, k in zip(tensors, are_keys)]

    def forward(self, scale: float, *inputs: torch.Tensor) -> Tensors:
        found = CPU_FLASH(*self._own(inputs, False, True, True), 0.0, self.is_causal, attn_mask=self.mask, scale=scale)
        return [each[0].transpose(0, 1) for each in found]

    def backward(self, scale: float, given: Tensors, normalisers: torch.Tensor) -> Tensors:
        own = *self._own(given, False, False, True, True, False), normalisers.T[None]
        found = CPU_FLASH_BACKWARD(*own, 0.0, self.is_causal, attn_mask=self.mask, scale=scale)
        return [each[0].transpose(0, 1) for each in found]


class _GpuCall(NamedTuple):
    queries: Any
    keys: Any
    """Each a slice, or a tensor of places."""
    layout: tuple[torch.Tensor, torch.Tensor, int, int]
    """Where each band's queries and keys begin among those, and the most that one has."""
    window: dict[str, int]

    def _own(self, tensors: Tensors, *are_keys: bool) -> list[torch.Tensor]:
        return [_flat(tensor)[self.keys if is_key else self.queries] for tensor, is_key in zip(tensors, are_keys)]

    def forward(self, scale: float, *inputs: torch.Tensor) -> Tensors:
        own = self._own(inputs, False, True, True)
        found, normalisers, *_ = FLASH(*own, *self.layout, 0.0, False, False, scale=scale, **self.window)
        return found, normalisers.T

    def backward(self, scale: float, given: Tensors, normalisers: torch.Tensor) -> Tensors:
        own = *self._own(given, False, False, True, True, False), normalisers.T.contiguous()
        unused_rng = torch.empty(2, dtype=torch.uint64, device=normalisers.device)
        return FLASH_BACKWARD(*own, *self.layout, 0.0, False, unused_rng, unused_rng, scale=scale, **self.window)


def _calls(bands: Sequence[Band], query: torch.Tensor, key: torch.Tensor) -> Iterator[_CpuCall | _GpuCall]:
    alike = collections.defaultdict(list)
    for band in bands:
        queries, keys = _moved(band.queries, band.row * query.shape[1]), _moved(band.keys, band.row * key.shape[1])
        alike[band.left, band.right].append((queries, keys))
    for (left, right), members in alike.items():
        if query.is_cpu:
            yield from (call for each in members for call in _cpu_calls(*each, left, right, query.dtype))
        else:
            yield _gpu_call(members, left, right, query.device)


def _moved(places: slice, by: int) -> slice:
    return slice(places.start + by, places.stop + by)


def _cpu_calls(queries: slice, keys: slice, left: int, right: int, dtype: torch.dtype) -> Iterator[_CpuCall]:
    shift = keys.stop - queries.stop
    if left == OPEN and (right == OPEN or keys.start - queries.start == shift):
        yield _CpuCall(queries, keys, is_causal=right != OPEN)
        return
    for start in range(queries.start, queries.stop, QUERIES_AT_ONCE):
        stop = min(start + QUERIES_AT_ONCE, queries.stop)
        first = keys.start if left == OPEN else start + shift - left
        end = keys.stop if right == OPEN else stop + shift
        mask = torch.zeros(stop - start, end - first, dtype=dtype, device="cpu")
        corner = torch.full([stop - start] * 2, -torch.inf, dtype=dtype, device="cpu")
        if left != OPEN:
            mask[:, : stop - start] += corner.tril(-1)
        if right != OPEN:
            mask[:, start - stop :] += corner.triu(1)
        yield _CpuCall(slice(start, stop), slice(first, end), mask=mask)


def _gpu_call(members: Sequence[tuple[slice, slice]], left: int, right: int, device: torch.device) -> _GpuCall:
    def on_device(numbers: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(numbers.astype(np.int32)).pin_memory().to(device, non_blocking=True)

    places, beginnings, longest = list[Any](), [], []
    for side in zip(*members):
        starts, stops = np.array([(each.start, each.stop) for each in side]).T
        beginnings.append(np.append(0, np.cumsum(stops - starts)))
        longest.append(max(int((stops - starts).max()), 2))  # for a single query the kernel takes another path
        if (starts[1:] == stops[:-1]).all():
            places.append(slice(int(starts[0]), int(stops[-1])))
        else:
            shifts = (starts - beginnings[-1][:-1]).repeat(stops - starts)
            places.append(on_device(np.arange(len(shifts)) + shifts))
    query_starts, key_starts = on_device(np.stack(beginnings))
    window = {"window_size_left": left, "window_size_right": right}
    return _GpuCall(places[0], places[1], (query_starts, key_starts, longest[0], longest[1]), window)
