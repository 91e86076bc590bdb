"""Prices the `Work` that an operator states, on one device and its links."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from stageplan.cluster.cluster import Device
from stageplan.cost.collectives import Group
from stageplan.cost.cost import Cost
from stageplan.ir import Operator, Trait
from stageplan.ir.work import AxisName, Exchange, Kernels, Work, WorkItem
from stageplan.plan.recomputation import KEPT_TRAITS
from stageplan.sharding.types import Move

_TILE = 128  # the side of what one of a GPU's multiprocessors computes of a matrix product at a time
_KEPT = [[Trait[name] for name in names] for names in KEPT_TRAITS.values()]
_LAUNCHES_AFTER_A_WAIT = 10  # until the host is ahead of the device again


def price(
    work: Work, device: Device, axes: Mapping[AxisName, Group], is_recomputed: bool, operator: Operator | None = None
) -> Cost:
    """`is_recomputed` says whether the block's recomputation would reach it. A conversion has no `operator`."""
    dtype = work.dtype or (operator.inputs[0].dtype if operator else torch.float32)
    beside_seconds = _price_pass(work.beside, device, axes, dtype).seconds if work.beside else 0.0
    forward = _price_pass(work.forward, device, axes, dtype, beside_seconds)
    backward = _price_pass([*work.backward, *work.deferred], device, axes, dtype, beside_seconds)
    weight_seconds = _price_pass(work.deferred, device, axes, dtype).seconds if work.deferred else 0.0
    uncovered_seconds = 0.0
    if weight_seconds and backward.collectives:
        input_seconds = _price_pass(work.backward, device, axes, dtype, beside_seconds).seconds
        uncovered_seconds = input_seconds + weight_seconds - backward.seconds

    dispatches = work.dispatches or (forward.launches, backward.launches)
    on_axes = defaultdict[str, float](float)
    for axis, seconds in (*forward.on_axes.items(), *backward.on_axes.items()):
        on_axes[f"{axis.partition(',')[0]}_axis"] += seconds
    host_forward = _host_seconds(device, dispatches[0], forward.collectives)
    is_kept = [bool(operator and traits and operator.is_a(*traits)) for traits in _KEPT]
    spared_seconds = forward.seconds if work.is_kept_whole else forward.product_seconds
    spared_seconds -= forward.paused_seconds + backward.paused_seconds
    return Cost(
        forward=forward.seconds,
        backward=backward.seconds,
        weight=weight_seconds,
        uncovered=uncovered_seconds,
        host_forward=host_forward,
        host_backward=_host_seconds(device, dispatches[1], backward.collectives),
        host_recompute=host_forward if is_recomputed else 0,
        saved=work.saved_bytes,
        deferred=work.deferred_bytes,
        recompute=[forward.seconds - (spared_seconds if kept else 0) for kept in is_kept] if is_recomputed else 0,
        kept=[work.kept_bytes if kept else 0 for kept in is_kept],
        **on_axes,
    )


class _Pass(NamedTuple):
    seconds: float
    product_seconds: float
    """What the pass would be shorter without its products, behind which traffic may hide."""
    paused_seconds: float
    """What it would be longer without its pause."""
    on_axes: Mapping[AxisName, float]
    launches: float
    collectives: int


def _price_pass(
    items: Sequence[WorkItem],
    device: Device,
    axes: Mapping[AxisName, Group],
    dtype: torch.dtype,
    beside_seconds: float = 0,
) -> _Pass:
    products = others = launches = paused = 0.0
    on_axes, overlapped, collectives = defaultdict[AxisName, float](float), defaultdict[AxisName, float](float), 0
    for item in items:
        if isinstance(item, Kernels):
            launches += item.launches
            flops = item.flops / item.launches / _share_of_matrix_rate(device, item)
            flops = tiled_flops(device, flops, item.result)
            seconds = item.launches * kernel_seconds(device, flops, item.moved_bytes / item.launches, dtype)
            if item.flops:
                products += seconds
            else:
                others += seconds
        elif isinstance(item, Exchange):
            collectives += 1
            is_in_pairs = item.is_overlapped is not None and device.kind == "cpu"
            timing = axes[item.axis].seconds_in_pairs if is_in_pairs else axes[item.axis].seconds
            seconds = timing(Move(item.kind), item.whole_bytes)
            if item.is_in_the_pause:
                paused = max(device.overlap, axes[item.axis].idle_share) * min(seconds, beside_seconds)
                seconds -= paused
            on_axes[item.axis] += seconds
            if item.is_overlapped:
                overlapped[item.axis] += seconds
        else:
            others += _host_seconds(device, _LAUNCHES_AFTER_A_WAIT, collectives=1)
    hidden = 0.0
    for axis, seconds in overlapped.items():
        own = max(device.overlap, axes[axis].idle_share) * min(seconds, products - hidden)
        on_axes[axis], hidden = on_axes[axis] - own, hidden + own
    return _Pass(products + others + sum(on_axes.values()), products - hidden, paused, on_axes, launches, collectives)


def _share_of_matrix_rate(device: Device, kernels: Kernels) -> float:
    if kernels.attention == "masked":
        return device.masked_attention_share or device.attention_share
    return device.attention_share if kernels.attention else kernels.speedup


def kernel_seconds(device: Device, flops: float, moved_bytes: float, dtype: torch.dtype = torch.float32) -> float:
    """A kernel is bound by its arithmetic or by its memory traffic, and costs a launch besides."""
    tflops = device.tflops_16_bit if dtype.itemsize <= 2 else device.tflops_32_bit
    return device.launch_microseconds * 1e-6 + max(flops / (tflops * 1e12), memory_seconds(device, moved_bytes))


def memory_seconds(device: Device, moved_bytes: float) -> float:
    return moved_bytes / (device.memory_gbytes_per_second * 1e9)


def _host_seconds(device: Device, dispatches: float, collectives: int) -> float:
    return (dispatches * device.dispatch_microseconds + collectives * device.collective_microseconds) * 1e-6


def pass_seconds(device: Device) -> float:
    """torch's pipelining's and our own work around one forward or backward of a stage."""
    return (2 * device.host_microseconds + device.launch_microseconds) * 1e-6


def tiled_flops(device: Device, flops: float, shape: Sequence[int]) -> float:
    """The arithmetic that a GPU spends on a matrix product whose result has `shape`.

    It computes whole tiles, one on each multiprocessor at a time. Where there are too few to go round, each one's sum
    is split. What the last of several waves leaves idle is part of the device's measured rate already. Of the
    published sweeps only Aleph Alpha's speak for that, and no other choice matters as much (docs/benchmarks.md).
    """
    if not device.multiprocessors or len(shape) < 2 or not math.prod(shape):
        return flops
    *batch, rows, columns = shape
    tiles = math.prod(batch) * math.ceil(rows / _TILE) * math.ceil(columns / _TILE)
    summed = flops / 2 / math.prod(shape)
    splits = max(min(device.multiprocessors / tiles, summed / _TILE), 1)
    return flops * max(tiles, device.multiprocessors / splits) * _TILE**2 / math.prod(shape)
