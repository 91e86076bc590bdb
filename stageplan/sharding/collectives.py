"""The conversions between types, as autograd functions on plain tensors.

Megatron's f is the conversion from I to R, and its g that from P to I (arXiv 1909.08053). Its sequence parallelism
converts from S to R and from P to S (arXiv 2205.05198).

Collectives need equal sizes, so the last part of an uneven split is padded while it travels. Results are
contiguous, since some operators, such as `view_as_complex`, take nothing else.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import functional

from stageplan.profiling import named_range
from stageplan.sharding.types import Move, ShardRange, SplitDim
from stageplan.torch_internals import COMPILER_LOSES_GRADIENTS, all_gather_single, group_named, reduce_scatter_single

Transform = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Axis:
    """One rank's place on an axis of its submesh."""

    ranks: int = 1
    rank: int = 0
    group: dist.ProcessGroup | None = None

    @property
    def name(self) -> str:
        return self.group.group_name if self.group else ""

    @classmethod
    def named(cls, name: str) -> "Axis":
        """From its group's name, which a `torch.library` operator can take. Without a name, the rank is alone."""
        group = group_named(name) if name else None
        return cls(dist.get_world_size(group), dist.get_rank(group), group) if group else cls()


@dataclass(frozen=True, eq=False)  # torch 2.11's compiler would hash a new one before its fields are set
class Conversion:
    forward: Transform
    backward: Transform

    @classmethod
    def of(cls, moves: tuple[Move, Move], axis: Axis, source: SplitDim | None, target: SplitDim | None) -> "Conversion":
        """The gradient makes the value's way in reverse."""
        return cls(_transform(moves[0], axis, source, target), _transform(moves[1], axis, target, source))

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        return _Convert.apply(tensor, self) if tensor.requires_grad else self.forward(tensor)


class _Convert(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, conversion: Conversion) -> torch.Tensor:
        ctx.conversion = conversion
        result = conversion.forward(tensor)
        return result.view_as(result) if COMPILER_LOSES_GRADIENTS and torch.compiler.is_compiling() else result

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.conversion.backward(gradients[0]), None


class Pending:
    """A collective that has been issued. Computation that comes before `wait` runs beside it."""

    def __init__(self, result: torch.Tensor, works: Sequence[Any] = (), finish: Transform | None = None) -> None:
        self._pending, self._finish = [(result, works)], finish or _unchanged

    @classmethod
    def all_gather(cls, axis: Axis, local: torch.Tensor) -> "Pending":
        """The ranks' tensors come along a new first dimension."""
        stacked, local = local.new_empty(axis.ranks, *local.shape), local.contiguous()
        with named_range("stageplan: all-gather"):
            if goes_in_pairs(local):
                return cls(stacked, _in_pairs(axis, [local] * axis.ranks, stacked.unbind()))
            return cls(stacked, [all_gather_single(stacked.view(-1), local.view(-1), group=axis.group, async_op=True)])

    @classmethod
    def reduce_scatter(cls, axis: Axis, stacked: torch.Tensor) -> "Pending":
        stacked = stacked.contiguous()
        with named_range("stageplan: reduce-scatter"):
            if goes_in_pairs(stacked):
                terms = torch.empty_like(stacked)
                return cls(terms, _in_pairs(axis, stacked.unbind(), terms.unbind()), partial(torch.sum, dim=0))
            local = stacked.new_empty(stacked.shape[1:])
            return cls(
                local, [reduce_scatter_single(local.view(-1), stacked.view(-1), group=axis.group, async_op=True)]
            )

    @classmethod
    def all_to_all(cls, axis: Axis, rows: torch.Tensor, sent: Sequence[int], received: Sequence[int]) -> "Pending":
        """With so many rows for each rank, and from each."""
        if axis.ranks == 1:
            return cls(rows)
        into, rows = rows.new_empty(sum(received), *rows.shape[1:]), rows.contiguous()
        with named_range("stageplan: all-to-all of tokens"):
            if goes_in_pairs(rows):
                return cls(into, _in_pairs(axis, rows.split_with_sizes(sent), into.split_with_sizes(received)))
            return cls(into, [dist.all_to_all_single(into, rows, received, sent, axis.group, async_op=True)])

    def wait(self) -> torch.Tensor:
        """Afterwards it holds neither what was sent nor what has come."""
        result, works = self._pending.pop()
        for work in filter(None, works):
            work.wait()
        return self._finish(result)


def goes_in_pairs(tensor: torch.Tensor) -> bool:
    """gloo's own collectives take twice as long: they send one way at a time, or reduce-scatter by an all-reduce."""
    return tensor.is_cpu


def _in_pairs(axis: Axis, sent: Sequence[torch.Tensor], received: Sequence[torch.Tensor]) -> list[Any]:
    """A tensor for each rank, and one from each. Receives go first, or word of them would queue behind the sends."""
    others = [rank for rank in range(axis.ranks) if rank != axis.rank]
    works = [dist.irecv(received[at], group=axis.group, group_src=at) for at in others if received[at].numel()]
    works += [dist.isend(sent[at], group=axis.group, group_dst=at) for at in others if sent[at].numel()]
    received[axis.rank].copy_(sent[axis.rank])
    return works


def _transform(move: Move, axis: Axis, source: Any, target: Any) -> Transform:
    transforms: dict[Move, Transform] = {
        Move.NOTHING: _unchanged,
        Move.KEEP_ON_ONE_RANK: _unchanged if axis.rank == 0 else torch.zeros_like,
        Move.SLICE: partial(_slice, axis, target),
        Move.PAD_WITH_ZEROS: partial(_pad_with_zeros, axis, source),
        Move.ALL_GATHER: partial(_all_gather, axis, source),
        Move.REDUCE_SCATTER: partial(_reduce_scatter, axis, target),
        Move.ALL_REDUCE: partial(_all_reduce, axis),
        Move.ALL_TO_ALL: partial(_all_to_all, axis, source, target),
    }
    return transforms[move]


def _unchanged(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _slice(axis: Axis, cut: SplitDim, whole: torch.Tensor) -> torch.Tensor:
    part = ShardRange.of(cut.extent, axis.ranks, axis.rank)
    return window(whole, cut, part.start, part.stop).contiguous()


def _pad_with_zeros(axis: Axis, cut: SplitDim, local: torch.Tensor) -> torch.Tensor:
    part = ShardRange.of(cut.extent, axis.ranks, axis.rank)
    return window(local, cut, -part.start, cut.extent - part.start)


def _all_reduce(axis: Axis, partial_sum: torch.Tensor) -> torch.Tensor:
    total = partial_sum.clone(memory_format=torch.contiguous_format)
    with named_range("stageplan: all-reduce"):
        dist.all_reduce(total, group=axis.group)
    return total


def _all_gather(axis: Axis, cut: SplitDim, local: torch.Tensor) -> torch.Tensor:
    padded = _padded(axis, cut, local).contiguous()
    stacked = padded.new_empty(axis.ranks, *padded.shape)
    with named_range("stageplan: all-gather"):
        all_gather_single(stacked.view(-1), padded.view(-1), group=axis.group)
    return _unstack(cut, stacked)


def _reduce_scatter(axis: Axis, cut: SplitDim, partial_sum: torch.Tensor) -> torch.Tensor:
    stacked = _stack(axis, cut, partial_sum)
    padded = stacked.new_empty(stacked.shape[1:])
    with named_range("stageplan: reduce-scatter"):
        reduce_scatter_single(padded.view(-1), stacked.view(-1), group=axis.group)
    return _trimmed(axis, cut, padded)


def _all_to_all(axis: Axis, source: SplitDim, target: SplitDim, local: torch.Tensor) -> torch.Tensor:
    sent = _stack(axis, target, _padded(axis, source, local))
    received = torch.empty_like(sent)
    with named_range("stageplan: all-to-all"):
        dist.all_to_all_single(received, sent, group=axis.group)
    return _trimmed(axis, target, _unstack(source, received))


def window(tensor: torch.Tensor, cut: SplitDim, start: int, stop: int) -> torch.Tensor:
    """Positions `start` to `stop` of the split factor, with zeros for those that the tensor lacks."""
    size = tensor.shape[cut.dim] // cut.outer
    if (start, stop) == (0, size):
        return tensor
    grouped = tensor.unflatten(cut.dim, (cut.outer, size))
    if start >= 0 and stop <= size:
        grouped = grouped.narrow(cut.dim + 1, start, stop - start)
    else:
        grouped = functional.pad(grouped, [0, 0] * (tensor.ndim - cut.dim - 1) + [-start, stop - size])
    return grouped.flatten(cut.dim, cut.dim + 1)


def _padded(axis: Axis, cut: SplitDim, local: torch.Tensor) -> torch.Tensor:
    return window(local, cut, 0, ShardRange.of(cut.extent, axis.ranks, 0).size)


def _trimmed(axis: Axis, cut: SplitDim, padded: torch.Tensor) -> torch.Tensor:
    return window(padded, cut, 0, ShardRange.of(cut.extent, axis.ranks, axis.rank).size).contiguous()


def _stack(axis: Axis, cut: SplitDim, whole: torch.Tensor) -> torch.Tensor:
    """Every rank's padded part, along a new first dimension."""
    chunk = ShardRange.of(cut.extent, axis.ranks, 0).size
    parts = window(whole, cut, 0, chunk * axis.ranks).unflatten(cut.dim, (cut.outer, axis.ranks, chunk))
    return parts.movedim(cut.dim + 1, 0).contiguous().flatten(cut.dim + 1, cut.dim + 2)


def _unstack(cut: SplitDim, stacked: torch.Tensor) -> torch.Tensor:
    """The inverse of `_stack`."""
    parts = stacked.unflatten(cut.dim + 1, (cut.outer, -1)).movedim(0, cut.dim + 1)
    return window(parts.flatten(cut.dim, cut.dim + 2), cut, 0, cut.extent).contiguous()
