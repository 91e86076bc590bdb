"""What an operator computes and keeps, as torch itself reports it, and how long that takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.utils.flop_counter import FlopCounterMode

from stageplan.cluster.cluster import Device
from stageplan.graph.ir import Operator, Sizes, has_rows
from stageplan.graph.products import ATTENTION
from stageplan.torch_internals import storage_id

_META = torch.device("meta")
_PROFILED_ROWS = 2
_TILE = 128


@dataclass(frozen=True)
class Profile:
    """Of the whole operator. Figures are for one row if it has rows, since they grow in proportion."""

    forward_flops: float
    backward_flops: float
    saved: frozenset[int]
    """Which of its inputs and then outputs it keeps for backward, by position."""
    own_saved_bytes: float
    """What else it keeps, such as a dropout mask."""
    has_rows: bool


def profile(operator: Operator, differentiable: Sequence[bool], sizes: Sizes) -> Profile:
    """Run the operator forward and backward on meta tensors. `differentiable` says which inputs need gradients."""
    if operator.name == ATTENTION:
        return _fused_attention(operator, any(differentiable), sizes.with_rows(1))
    with_rows = any(has_rows(size) for value in (*operator.inputs, *operator.outputs) for size in value.shape)
    if operator.is_view:
        return Profile(0, 0, frozenset(), 0, with_rows)
    sizes, rows = sizes.with_rows(_PROFILED_ROWS), _PROFILED_ROWS if with_rows else 1
    inputs = [
        torch.empty(sizes.shape(value), dtype=value.dtype, device=_META, requires_grad=needs_gradient)
        for value, needs_gradient in zip(operator.inputs, differentiable)
    ]
    kept: list[torch.Tensor] = []
    try:
        with torch.enable_grad(), FlopCounterMode(display=False) as counter:
            with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):  # type: ignore[func-returns-value]
                outputs = operator.run(inputs, sizes, _META)
            forward_flops = counter.get_total_flops()
            if forward_flops and (roots := [output for output in outputs if output.requires_grad]):
                torch.autograd.backward(roots, [torch.empty_like(root) for root in roots])
            backward_flops = counter.get_total_flops() - forward_flops
    except (RuntimeError, ValueError):
        # It does not run on meta tensors, or not on two rows. Price it as a pass over memory that keeps its inputs.
        return Profile(0, 0, frozenset(range(len(inputs)) if any(differentiable) else ()), 0, with_rows)
    storages = {storage_id(tensor): tensor.untyped_storage().nbytes() for tensor in kept}
    known = [storage_id(tensor) for tensor in (*inputs, *outputs)]
    saved = frozenset(at for at, storage in enumerate(known) if storage in storages)
    own_bytes = sum(size for storage, size in storages.items() if storage not in known)
    return Profile(forward_flops / rows, backward_flops / rows, saved, own_bytes / rows, with_rows)


def _fused_attention(operator: Operator, differentiable: bool, sizes: Sizes) -> Profile:
    """On meta tensors attention keeps its square of scores, which a GPU's fused kernel does not."""
    query, key, value = (sizes.shape(operator.args[name]) for name in ("query", "key", "value"))
    queries = math.prod(query[:-1])
    flops = 2 * queries * key[-2] * (query[-1] + value[-1]) * (0.5 if operator.args["is_causal"] else 1)
    with_rows = any(map(has_rows, operator.output.shape))
    if not differentiable:
        return Profile(flops, 0, frozenset(), 0, with_rows)
    own_bytes = 4 * queries  # one log-sum-exp for each
    if (mask := operator.args["attn_mask"]) and mask.dtype == torch.bool:
        own_bytes += sizes.bytes(mask) * operator.output.dtype.itemsize  # torch turns it into a mask to add
    # The backward computes the scores again, and then four products for the forward's two.
    return Profile(flops, 2.5 * flops, frozenset(range(len(operator.inputs) + 1)), own_bytes, with_rows)


def kernel_seconds(device: Device, flops: float, moved_bytes: float, dtype: torch.dtype = torch.float32) -> float:
    """A kernel is bound by its arithmetic or by its memory traffic, and costs a launch besides."""
    tflops = device.tflops_16_bit if dtype.itemsize <= 2 else device.tflops_32_bit
    return device.launch_microseconds * 1e-6 + max(flops / (tflops * 1e12), memory_seconds(device, moved_bytes))


def tiled_flops(device: Device, flops: float, shape: Sequence[int], is_batched: bool) -> float:
    """The arithmetic that a GPU spends on a matrix product whose result has `shape`.

    It computes whole tiles, one on each multiprocessor at a time, and on average half of the last wave is idle. Where
    there are too few tiles to go round, each one's sum is split.
    """
    if not device.multiprocessors or len(shape) < 2 or not math.prod(shape):
        return flops
    batch, rows = (math.prod(shape[:-2]), shape[-2]) if is_batched else (1, math.prod(shape[:-1]))
    tiles = batch * math.ceil(rows / _TILE) * math.ceil(shape[-1] / _TILE)
    splits = max(min(device.multiprocessors / tiles, flops / 2 / math.prod(shape) / _TILE), 1)
    return (
        flops * (tiles + device.multiprocessors / splits) * _TILE**2 / math.prod(shape)
    )  # a usual tile is two of these


def pass_seconds(device: Device) -> float:
    """The engine's and our own work around one forward or backward of a stage."""
    return (2 * device.host_microseconds + device.launch_microseconds) * 1e-6


def memory_seconds(device: Device, moved_bytes: float) -> float:
    return moved_bytes / (device.memory_gbytes_per_second * 1e9)
