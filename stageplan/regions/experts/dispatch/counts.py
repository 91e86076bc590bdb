"""How many slots go where. One all-gather tells every rank's host, which then works out the rounds."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from stageplan.profiling import named_range
from stageplan.regions.experts.dispatch.interface import capacity
from stageplan.sharding.collectives import Axis
from stageplan.torch_internals import all_gather_single


def count(ids: torch.Tensor, length: int) -> torch.Tensor:
    """How often each id occurs. Unlike `bincount`, it does not wait on the host."""
    flat = ids.flatten().long()
    return flat.new_zeros(length).scatter_add_(0, flat, torch.ones_like(flat))


def gather_counts(own: torch.Tensor, limit: int, axis: Axis) -> torch.Tensor:
    """On the host: a row for each rank, with its counts and then its `limit`."""
    own = functional.pad(own, [0, 1], value=limit)
    table = own.repeat(axis.ranks, 1)  # which a fake group leaves as it is
    with named_range("stageplan: experts' split sizes"):
        all_gather_single(table.view(-1), own, group=axis.group)
    return table.cpu()  # the host waits here


def add_to_tally(tally: torch.Tensor, counts: torch.Tensor) -> None:
    """It adds up the busiest expert's slots times the experts, the busiest rank's times the ranks, and all slots."""
    by_expert = counts.sum(0)
    by_rank = by_expert.view(len(counts), -1).sum(1)
    added = torch.stack([by_expert.max() * len(by_expert), by_rank.max() * len(by_rank), by_rank.sum()])
    tally.data.add_(added.to(tally.device, non_blocking=True))  # a compiled block may have saved it for backward


def counts_by_round(counts: np.ndarray, capacities: np.ndarray, waves: int) -> np.ndarray:
    """From (sender, expert) to (round, sender, receiver, expert of the receiver's). The first rounds are the waves.

    A receiver's slots form a queue, expert by expert, and a round is a stretch of that. Where it has only a part of an
    expert, it takes that share from every sender, so that all links are in use.
    """
    runs = counts.reshape(len(counts), len(counts), -1)  # (sender, receiver, its expert)
    totals = runs.sum(0)
    starts, loads = totals.cumsum(1) - totals, totals.sum(1)
    # The waves share out what fits. Each further round takes as much as a full wave.
    kept, round_size = np.minimum(loads, capacities), -(-capacities // waves)
    further_rounds = math.ceil(((loads - kept) / round_size).max())
    bounds = [kept * at // waves for at in range(waves)] + [kept + at * round_size for at in range(further_rounds + 1)]
    before_bounds = np.clip(np.array(bounds)[:, :, None] - starts, 0, totals)  # (bound, receiver, its expert)
    return np.diff(runs * before_bounds[:, None] // np.maximum(totals, 1), axis=0)


def in_parts(counts: np.ndarray, round_size: int) -> np.ndarray:
    """One round as several, if a sender would otherwise hold far more rows than a receiver does."""
    parts = max(-(-counts.sum((1, 2)).max() // capacity(round_size)), 1)
    return np.diff([counts * at // parts for at in range(parts + 1)], axis=0)


def transposing(counts: np.ndarray, device: torch.device) -> torch.Tensor | None:
    """Runs of these lengths lie row by row. Gives their positions column by column, or None if that is the same."""
    if 1 in counts.shape:
        return None
    lengths, total = counts.T.flatten(), int(counts.sum())
    starts_by_row = counts.cumsum().reshape(counts.shape) - counts
    shifts = starts_by_row.T.flatten() - (lengths.cumsum() - lengths)  # from each run's new start to its old one
    shift, length = torch.from_numpy(np.stack([shifts, lengths])).to(device, non_blocking=True)
    return shift.repeat_interleave(length, output_size=total) + torch.arange(total, device=device)


def slices(lengths: Sequence[int] | np.ndarray, start: int = 0) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(np.cumsum([start, *lengths]).tolist())))
