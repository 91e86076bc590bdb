"""How the ranks of the context axis share out a row's positions (arXiv 2407.21783), and bring them together again.

A row is filled up to twice as many equal chunks as there are ranks. Each rank takes one chunk from the head and one
from the tail, so that all have the same work under a causal mask. The filler repeats the last position.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from stageplan.ir import Operator, Region
from stageplan.ir.work import Exchange, Kernels, Site, Work
from stageplan.sharding.collectives import Axis, Conversion
from stageplan.sharding.relation import Relation, apart_but_for, relate
from stageplan.sharding.types import Move, SplitDim


def own_positions(length: int, axis: Axis, device: torch.device) -> torch.Tensor:
    """The filler's are `length` or more."""
    size = -(-length // (2 * axis.ranks))
    chunk = torch.arange(size, device=device)
    return torch.cat([chunk + axis.rank * size, chunk + (2 * axis.ranks - 1 - axis.rank) * size])


def own_part(whole: torch.Tensor, dim: int, axis: Axis) -> torch.Tensor:
    length = whole.shape[dim]
    return whole.index_select(dim, own_positions(length, axis, whole.device).clamp(max=length - 1))


def in_order(parts: torch.Tensor, dim: int, length: int, ranks: int) -> torch.Tensor:
    """From the ranks' parts, laid end to end."""
    chunks = parts.chunk(2 * ranks, dim)
    return torch.cat([*chunks[::2], *chunks[::-2]], dim).narrow(dim, 0, length)


def by_rank(whole: torch.Tensor, dim: int, ranks: int) -> torch.Tensor:
    """The inverse of `in_order`, with zeros for the filler."""
    if filler := -whole.shape[dim] % (2 * ranks):
        whole = functional.pad(whole, [0, 0] * (whole.ndim - dim - 1) + [0, filler])
    chunks = whole.chunk(2 * ranks, dim)
    return torch.cat([chunk for rank in range(ranks) for chunk in (chunks[rank], chunks[-1 - rank])], dim)


def in_order_of_stacked(stacked: torch.Tensor, length: int) -> torch.Tensor:
    """From (rank, row, its position, ...) to (row, position, ...)."""
    heads, tails = stacked.chunk(2, 2)
    return torch.cat([*heads, *tails.unbind()[::-1]], 1).narrow(1, 0, length)


def stacked_by_rank(whole: torch.Tensor, ranks: int) -> torch.Tensor:
    """The inverse, with zeros for the filler."""
    return by_rank(whole, 1, ranks).unflatten(1, (ranks, -1)).transpose(0, 1)


def gather_positions(part: torch.Tensor, dim: int, length: int, axis: Axis) -> torch.Tensor:
    """The gradient of the whole is a partial sum on each rank, as that of every value without positions is."""
    cut = SplitDim(dim, 1, part.shape[dim] * axis.ranks)
    gathering = Conversion.of((Move.ALL_GATHER, Move.REDUCE_SCATTER), axis, cut, None)
    return in_order(gathering(part), dim, length, axis.ranks)


def heads_for_positions(part: torch.Tensor, length: int, axis: Axis) -> torch.Tensor:
    """From all heads at the rank's positions to its share of the heads at all, as in Ulysses (arXiv 2309.14509)."""
    positions, heads = SplitDim(2, 1, part.shape[2] * axis.ranks), SplitDim(1, 1, part.shape[1])
    exchange = Conversion.of((Move.ALL_TO_ALL, Move.ALL_TO_ALL), axis, positions, heads)
    return in_order(exchange(part), 2, length, axis.ranks)


def positions_for_heads(some_heads: torch.Tensor, axis: Axis) -> torch.Tensor:
    """The way back."""
    parts = by_rank(some_heads, 2, axis.ranks)
    positions, heads = SplitDim(2, 1, parts.shape[2]), SplitDim(1, 1, parts.shape[1] * axis.ranks)
    return Conversion.of((Move.ALL_TO_ALL, Move.ALL_TO_ALL), axis, heads, positions)(parts)


def _work(site: Site, forward: str, backward: str, ranks: int) -> Work:
    whole_bytes = ranks * math.prod(site.shapes["part"]) * site.operator.output.dtype.itemsize
    copy = Kernels(1, 0, 2 * whole_bytes)
    back: list[Exchange | Kernels] = [Exchange(backward, whole_bytes), copy] if site.trained else []
    return Work([Exchange(forward, whole_bytes), copy], back, temporary_bytes=whole_bytes)


@dataclass(frozen=True)
class SumOverContext(Region):
    __name__ = "sum_over_context"

    def __call__(self, **args: Any) -> torch.Tensor:
        return Conversion.of((Move.ALL_REDUCE, Move.ALL_REDUCE), args["axis"], None, None)(args["part"])

    def relations(self, operator: Operator) -> Relation:
        return relate(operator, part="...", out="...", linear=True)

    def work(self, site: Site) -> Work:
        return _work(site, "all-reduce", "all-reduce", 1)


@dataclass(frozen=True)
class GatherPositions(Region):
    __name__ = "gather_positions"

    def __call__(self, **args: Any) -> torch.Tensor:
        return gather_positions(args["part"], args["dim"], args["length"], args["axis"])

    def relations(self, operator: Operator) -> Relation:
        return apart_but_for(operator, operator.args["dim"])

    def work(self, site: Site) -> Work:
        return _work(site, "all-gather", "reduce-scatter", site.sizes.context_ranks)
