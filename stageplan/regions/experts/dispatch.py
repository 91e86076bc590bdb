"""Sends each slot to the rank that has its expert, and the result back.

A rank has memory for `capacity` slots. They come in one or two *waves*, so that one can travel while the other is
computed. If the routing gives it more, the rest follow in further rounds, of which nothing is kept for backward. So no
token is dropped, and memory does not depend on the routing.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.nn import functional

from stageplan.profiling import named_range
from stageplan.regions.experts.products import Groups
from stageplan.sharding.collectives import Axis
from stageplan.torch_internals import all_gather_single

_CAPACITY_FACTOR = Fraction(5, 4)
"""A rank's capacity, as a multiple of the slots that it gets under even routing."""


def capacity(slots: Any, ranks: int) -> Any:
    return slots if ranks == 1 else slots * _CAPACITY_FACTOR.numerator // _CAPACITY_FACTOR.denominator + 1


def count_slots(ids: torch.Tensor, experts: int, axis: Axis) -> torch.Tensor:
    """On the device: a row for each rank, with its slots for each expert. Several ranks each add their capacity."""
    flat = ids.flatten().long()
    counts = flat.new_zeros(experts).scatter_add_(0, flat, torch.ones_like(flat))
    if axis.ranks == 1:
        return counts[None]
    own = functional.pad(counts, [0, 1], value=capacity(len(flat), axis.ranks))
    table = own.repeat(axis.ranks, 1)  # which a fake group leaves as it is
    with named_range("stageplan: experts' split sizes"):
        all_gather_single(table.view(-1), own, group=axis.group)
    return table


def add_to_tally(tally: torch.Tensor, counts: torch.Tensor) -> None:
    """It adds up the busiest expert's slots times the experts, the busiest rank's times the ranks, and all slots."""
    by_expert = counts.sum(0)
    by_rank = by_expert.view(len(counts), -1).sum(1)
    added = torch.stack([by_expert.max() * len(by_expert), by_rank.max() * len(by_rank), by_rank.sum()])
    tally.data.add_(added.to(tally.device, non_blocking=True))  # a compiled block may have saved it for backward


class Round(NamedTuple):
    slots: slice
    """Of the rank's own, in the order in which they are sent."""
    groups: Groups
    kept: slice | None
    """Where backward finds what was received and computed, if that is kept."""
    sent: Sequence[int] = ()
    received: Sequence[int] = ()
    sorting: torch.Tensor | None = None
    """The received rows come rank by rank. This lists them expert by expert."""

    def by_expert(self, received: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        if self.sorting is None:
            return received if out is None else out.copy_(received)
        return torch.index_select(received, 0, self.sorting, out=out)

    def by_sender(self, result: torch.Tensor) -> torch.Tensor:
        return result if self.sorting is None else result.new_empty(result.shape).index_copy_(0, self.sorting, result)


Compute = Callable[[Round, list[torch.Tensor]], torch.Tensor]


class Dispatch:
    def __init__(self, ids: torch.Tensor, table: torch.Tensor, axis: Axis, waves: int) -> None:
        """`table` is from `count_slots`. Over several ranks it must be on the host."""
        self._axis, self._rounds_ahead, device = axis, waves - 1, ids.device
        self.order = ids.flatten().argsort(stable=True)
        """The slots as they are sent: by round, and then by expert."""
        if axis.ranks == 1:
            self._rounds = [Round(slice(None), Groups(table[0], device), slice(None))]
        else:
            counts = _counts_by_round(table.numpy(), waves)  # (round, sender, receiver, its expert)
            by_round = _transposing(counts[:, axis.rank].reshape(len(counts), -1).T, device)
            self.order = self.order if by_round is None else self.order[by_round]
            self._rounds = self._plan_rounds(counts, waves, device)
        self.places = torch.empty_like(self.order).scatter_(0, self.order, torch.arange(ids.numel(), device=device))
        self.places = self.places.view(ids.shape)
        """For each token and choice, its place in that order."""

    def _plan_rounds(self, counts: np.ndarray, waves: int, device: torch.device) -> list[Round]:
        sent, received = counts[:, self._axis.rank].sum(2), counts[:, :, self._axis.rank]
        slots, places = _slices(sent.sum(1)), _slices(received.sum((1, 2)))
        return [
            Round(
                slots[at],
                Groups(torch.from_numpy(received[at].sum(0)), device),
                places[at] if at < waves else None,
                sent[at].tolist(),
                received[at].sum(1).tolist(),
                _transposing(received[at], device),
            )
            for at in range(len(counts))
        ]

    def permuted(self, by_token: torch.Tensor, slots: slice) -> torch.Tensor:
        """A copy of each slot's token."""
        return by_token.index_select(0, self.order[slots] // self.places.shape[1])

    def combined(self, by_slot: torch.Tensor, weights: torch.Tensor | None = None) -> torch.Tensor:
        """The sum of each token's slots. It is one kernel, which adds in float32 and in a fixed order."""
        weights = None if weights is None else weights.to(by_slot.dtype)
        return functional.embedding_bag(self.places, by_slot, mode="sum", per_sample_weights=weights)

    def run(self, rows_of: Callable[[Round], list[torch.Tensor]], compute: Compute, like: Any) -> Any:
        """Dispatches each round's rows, has `compute` work on those that come, and sends its results back.

        Returns those for the rank's own slots, in their `order`. They have the width and dtype of `like`, and without
        that there are none.
        """
        if self._axis.ranks == 1:
            return compute(self._rounds[0], rows_of(self._rounds[0]))
        returned = None if like is None else like.new_empty(len(self.order), like.shape[1])
        dispatches, combines = list[list[_Transfer]](), list[_Transfer]()
        for at, each in enumerate(self._rounds):
            for ahead in self._rounds[at + len(dispatches) : at + 1 + self._rounds_ahead]:
                dispatches.append([self._send(rows, ahead.sent, ahead.received) for rows in rows_of(ahead)])
            result = compute(each, [transfer.wait() for transfer in dispatches.pop(0)])
            if returned is not None:
                result = each.by_sender(result)
                combines.append(self._send(result, each.received, each.sent, returned[each.slots]))
            del result
            while len(combines) > self._rounds_ahead:
                combines.pop(0).wait()
        for transfer in combines:
            transfer.wait()
        return returned

    def _send(self, rows: torch.Tensor, sent: Sequence[int], received: Sequence[int], into: Any = None) -> "_Transfer":
        into = rows.new_empty(sum(received), rows.shape[1]) if into is None else into
        with named_range("stageplan: all-to-all of tokens"):
            work = dist.all_to_all_single(into, rows.contiguous(), received, sent, self._axis.group, async_op=True)
        return _Transfer(into, work)


class _Transfer:
    def __init__(self, rows: torch.Tensor, work: Any) -> None:
        self._pending = [(rows, work)]

    def wait(self) -> torch.Tensor:
        """Afterwards it holds neither what was sent nor what has come."""
        rows, work = self._pending.pop()
        work.wait()
        return rows


def _counts_by_round(table: np.ndarray, waves: int) -> np.ndarray:
    """The slots for each (round, sender, receiver, expert of the receiver's). Every rank works these out alike.

    A receiver's slots form a queue, expert by expert and then sender by sender. A round is a stretch of that queue.
    """
    ranks, capacities = len(table), table[:, -1]
    # From (sender, expert) to (receiver, its expert × sender).
    runs = table[:, :-1].reshape(ranks, ranks, -1).transpose(1, 2, 0).reshape(ranks, -1)
    run_starts, loads = runs.cumsum(1) - runs, runs.sum(1)
    # The waves share out what fits. Each further round takes as much as a full wave.
    kept, round_size = np.minimum(loads, capacities), -(-capacities // waves)
    further_rounds = math.ceil(((loads - kept) / round_size).max())
    bounds = [kept * at // waves for at in range(waves)] + [kept + at * round_size for at in range(further_rounds + 1)]
    before_bounds = np.clip(np.array(bounds)[:, :, None] - run_starts, 0, runs)  # (bound, receiver, expert × sender)
    counts = np.diff(before_bounds, axis=0)
    return counts.reshape(len(counts), ranks, -1, ranks).transpose(0, 3, 1, 2)


def _transposing(counts: np.ndarray, device: torch.device) -> torch.Tensor | None:
    """Runs of these lengths lie row by row. Gives their positions column by column, or None if that is the same."""
    if 1 in counts.shape:
        return None
    lengths, total = counts.T.flatten(), int(counts.sum())
    starts_by_row = counts.cumsum().reshape(counts.shape) - counts
    shifts = starts_by_row.T.flatten() - (lengths.cumsum() - lengths)  # from each run's new start to its old one
    shift, length = torch.from_numpy(np.stack([shifts, lengths])).to(device, non_blocking=True)
    return shift.repeat_interleave(length, output_size=total) + torch.arange(total, device=device)


def _slices(lengths: Sequence[int] | np.ndarray) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise([0, *np.cumsum(lengths).tolist()])))
