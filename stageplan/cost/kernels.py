"""How long a kernel takes."""

import math
from collections.abc import Sequence

import torch

from stageplan.cluster.cluster import Device

_TILE = 128


def kernel_seconds(device: Device, flops: float, moved_bytes: float, dtype: torch.dtype = torch.float32) -> float:
    """A kernel is bound by its arithmetic or by its memory traffic, and costs a launch besides."""
    tflops = device.tflops_16_bit if dtype.itemsize <= 2 else device.tflops_32_bit
    return device.launch_microseconds * 1e-6 + max(flops / (tflops * 1e12), memory_seconds(device, moved_bytes))


def tiled_flops(device: Device, flops: float, shape: Sequence[int], is_batched: bool) -> float:
    """The arithmetic that a GPU spends on a matrix product whose result has `shape`.

    It computes whole tiles, one on each multiprocessor at a time. Where there are too few to go round, each one's sum
    is split. What the last of several waves leaves idle is part of the device's measured rate already.
    """
    if not device.multiprocessors or len(shape) < 2 or not math.prod(shape):
        return flops
    batch, rows = (math.prod(shape[:-2]), shape[-2]) if is_batched else (1, math.prod(shape[:-1]))
    tiles = batch * math.ceil(rows / _TILE) * math.ceil(shape[-1] / _TILE)
    splits = max(min(device.multiprocessors / tiles, flops / 2 / math.prod(shape) / _TILE), 1)
    return flops * max(tiles, device.multiprocessors / splits) * _TILE**2 / math.prod(shape)


def pass_seconds(device: Device) -> float:
    """torch's pipelining's and our own work around one forward or backward of a stage."""
    return (2 * device.host_microseconds + device.launch_microseconds) * 1e-6


def memory_seconds(device: Device, moved_bytes: float) -> float:
    return moved_bytes / (device.memory_gbytes_per_second * 1e9)
