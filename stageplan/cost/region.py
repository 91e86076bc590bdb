"""Prices the work that a region states."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from stageplan.cluster.cluster import Device
from stageplan.cost.collectives import Group
from stageplan.cost.cost import Cost
from stageplan.cost.cost_graph import Issued
from stageplan.cost.kernels import kernel_seconds, tiled_flops
from stageplan.ir.region import AxisName, Exchange, Kernels, Step, Wait, Work
from stageplan.sharding.types import Move

_ON_AXIS = {"context": " on the context axis", "expert": " among the experts", "data": " on the data axis"}
"""Ends the kind of such a collective."""
_LAUNCHES_AFTER_A_WAIT = 10  # until the host is ahead of the device again


class _Pass(NamedTuple):
    """In seconds."""

    whole: float
    traffic: Mapping[AxisName, float]
    """On each axis."""
    kept: float
    """What selective recomputation does not do again."""
    host: float


def region_cost(
    work: Work, device: Device, axes: Mapping[AxisName, Group], dtype: torch.dtype, is_recomputed: bool, defers: bool
) -> Cost:
    def seconds(kernels: Kernels) -> float:
        flops = kernels.flops / kernels.launches / (device.attention_share if kernels.is_attention else 1)
        flops = tiled_flops(device, flops, kernels.result, False)
        return kernels.launches * kernel_seconds(device, flops, kernels.moved_bytes / kernels.launches, dtype)

    def priced(steps: Sequence[Step]) -> _Pass:
        kernels = [each for each in steps if isinstance(each, Kernels)]
        sent = [each for each in steps if isinstance(each, Exchange)]
        host = (
            sum(k.launches for k in kernels) * device.dispatch_microseconds + len(sent) * device.collective_microseconds
        )
        products, light = (
            sum(seconds(k) for k in kernels if bool(k.flops) == is_product) for is_product in (True, False)
        )
        traffic, beside = dict.fromkeys(axes, 0.0), 0.0
        for each in sent:
            sending = axes[each.axis].seconds(Move(each.kind), each.whole_bytes)
            traffic[each.axis] += sending
            beside += sending * each.is_overlapped
        traffic["expert"] -= device.overlap * min(beside, products)
        waiting = sum(isinstance(each, Wait) for each in steps) * 1e-6
        waiting *= device.collective_microseconds + _LAUNCHES_AFTER_A_WAIT * device.dispatch_microseconds
        whole = products + light + sum(traffic.values()) + waiting
        return _Pass(whole, traffic, whole if work.is_kept_whole else products, host * 1e-6)

    forward, backward, deferred = map(priced, (work.forward, work.backward, work.deferred))
    return Cost(
        forward.whole,
        backward.whole + deferred.whole,
        weight=deferred.whole if defers else 0.0,
        context_axis=forward.traffic["context"] + backward.traffic["context"],
        expert_axis=forward.traffic["expert"] + backward.traffic["expert"],
        data_axis=forward.traffic["data"] + backward.traffic["data"],
        full_recompute=forward.whole if is_recomputed else 0.0,
        selective_recompute=forward.whole - forward.kept if is_recomputed else 0.0,
        host_forward=forward.host,
        host_backward=backward.host + deferred.host,
        host_recompute=forward.host if is_recomputed else 0.0,
        saved=work.saved_bytes,
        products=work.kept_bytes,
        deferred=work.deferred_bytes if defers else 0.0,
    )


def exchanges(work: Work) -> Iterator[Issued]:
    for phase, steps in (("forward", work.forward), ("backward", work.backward)):
        yield from ((phase, s.kind + _ON_AXIS[s.axis], s.whole_bytes) for s in steps if isinstance(s, Exchange))
