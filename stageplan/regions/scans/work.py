"""What a scan does on one rank. The kernels' figures follow from their algorithms, and have not been measured."""

import math

import torch

from stageplan.ir.work import Exchange, Kernels, Site, Work, WorkItem
from stageplan.regions.scans.kinds import Counts, Kind

_BACKWARD_OVER_FORWARD = 2.5
_MOVED_OVER_SAVED = 6
"""By a reference, as counted."""


def of(site: Site, kind: Kind, counts: Counts, is_reference: bool) -> Work:
    operator, shape = site.operator, site.shapes[kind.like]
    ranks = site.sizes.context_ranks if "axis" in operator.args else 1
    heads, length = (shape[dim] for dim in kind.result_dims)
    copies = ranks if heads % ranks else 1  # if the heads do not divide, each rank runs them all
    count = copies * math.prod(shape[:3])
    with_positions = ((name, value) for name, value in operator.operands if kind.dim(name, "l") is not None)
    given = [math.prod(site.shapes[name]) * value.dtype.itemsize for name, value in with_positions]
    parts = [*given, math.prod(shape) * operator.output.dtype.itemsize]

    if is_reference:
        saved_bytes = 4 * count * counts.saved_by_reference
        temporary_bytes, launches = saved_bytes / 2, 10 + counts.loop_launches * ranks * length
        kernels = [Kernels(launches, 0, _MOVED_OVER_SAVED * saved_bytes), Kernels(1, count * counts.flops)]
    else:
        saved_bytes, temporary_bytes = 0, 8 * count * counts.scratch
        moved_bytes = copies * sum(parts) + temporary_bytes
        kernels = [Kernels(6 if counts.flops else 1, count * counts.flops, moved_bytes, attention="masked")]

    moves: list[WorkItem] = []
    if ranks > 1:
        moves = [Exchange("all-gather" if copies > 1 else "all-to-all", ranks * each) for each in parts]
        moves.append(Kernels(len(parts), 0, 4 * sum(parts)))
        saved_bytes, temporary_bytes = saved_bytes + (copies - 1) * sum(given), temporary_bytes + sum(parts)
    return Work(
        forward=[*kernels, *moves],
        backward=[*map(_backward_of, kernels), *moves] if site.trained else (),
        saved_bytes=saved_bytes if site.trained else 0,
        temporary_bytes=temporary_bytes + (0 if site.trained else saved_bytes),
        dtype=torch.float32 if is_reference else None,
    )


def _backward_of(forward: Kernels) -> Kernels:
    flops, moved_bytes = (_BACKWARD_OVER_FORWARD * each for each in (forward.flops, forward.moved_bytes))
    return forward._replace(launches=2 * forward.launches, flops=flops, moved_bytes=moved_bytes)
