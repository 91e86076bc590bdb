"""Prices the work that a region states."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from stageplan.cluster.cluster import Device
from stageplan.cost.collectives import Group
from stageplan.cost.cost import Cost
from stageplan.cost.cost_graph import Issued
from stageplan.cost.kernels import kernel_seconds, tiled_flops
from stageplan.ir.region import Exchange, Kernels, Work
from stageplan.sharding.types import Move

ON_THE_CONTEXT_AXIS = " on the context axis"
"""Ends the kind of such a collective."""


class _Pass(NamedTuple):
    """In seconds."""

    whole: float
    traffic: float
    products: float
    host: float


def region_cost(
    work: Work, device: Device, context_axis: Group, dtype: torch.dtype, is_recomputed: bool, defers: bool
) -> Cost:
    def seconds(kernels: Kernels) -> float:
        flops = kernels.flops / kernels.launches / (device.attention_share if kernels.is_attention else 1)
        flops = tiled_flops(device, flops, kernels.result, False)
        return kernels.launches * kernel_seconds(device, flops, kernels.moved_bytes / kernels.launches, dtype)

    def priced(steps: Sequence[Kernels | Exchange]) -> _Pass:
        kernels = [each for each in steps if isinstance(each, Kernels)]
        sent = [context_axis.seconds(Move(each.kind), each.whole_bytes) for each in steps if isinstance(each, Exchange)]
        host = (
            sum(k.launches for k in kernels) * device.dispatch_microseconds + len(sent) * device.collective_microseconds
        )
        products, light = (
            sum(seconds(k) for k in kernels if bool(k.flops) == is_product) for is_product in (True, False)
        )
        return _Pass(products + light + sum(sent), sum(sent), products, host * 1e-6)

    forward, backward, deferred = map(priced, (work.forward, work.backward, work.deferred))
    return Cost(
        forward.whole,
        backward.whole + deferred.whole,
        weight=deferred.whole if defers else 0.0,
        context_axis=forward.traffic + backward.traffic,
        full_recompute=forward.whole if is_recomputed else 0.0,
        selective_recompute=forward.whole - forward.products if is_recomputed else 0.0,
        host_forward=forward.host,
        host_backward=backward.host + deferred.host,
        host_recompute=forward.host if is_recomputed else 0.0,
        saved=work.saved_bytes,
        products=work.kept_bytes,
        deferred=work.deferred_bytes if defers else 0.0,
    )


def exchanges(work: Work) -> Iterator[Issued]:
    for phase, steps in (("forward", work.forward), ("backward", work.backward)):
        yield from ((phase, s.kind + ON_THE_CONTEXT_AXIS, s.whole_bytes) for s in steps if isinstance(s, Exchange))
