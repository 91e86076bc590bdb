"""The peak memory of a submesh, and the cheapest recomputation that brings it under a limit.

A *mix* gives each block a level of recomputation, as its place in a list of levels. Many mixes are measured at once,
as the rows of an array.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stageplan.caching import cached_method
from stageplan.cost.cost import Cost, total
from stageplan.cost.sends import CutBytes
from stageplan.plan.stage import Memory
from stageplan.plan.timeline import Moments


@dataclass(frozen=True, eq=False)
class StageCosts:
    """A sharded stage, before its recomputation is chosen."""

    blocks: Cost
    """Arrays, with an entry for each block in running order."""
    peak_bytes: np.ndarray
    """For each block, the most that one microbatch needs while it runs, with what it has saved so far."""
    gradient_bytes: np.ndarray
    """For each block, the weights' gradients that it holds until its backward ends."""
    fixed: Cost
    """What belongs to no block."""
    received: CutBytes
    sent: CutBytes
    largest_parameter_bytes: float
    has_all_to_all: bool

    @cached_method
    def bytes_at(self, level: str, defers: bool) -> "_StageBytes":
        """With all its blocks at one level."""
        return _stage_bytes(self, [level], np.zeros((1, len(self.peak_bytes)), int), defers)

    @cached_property
    def edge(self) -> Cost:
        """Of the first block and the shared parameters. Their weights are needed first, and their gradients last."""
        return Cost(self.blocks.terms[:, :1].sum(1)) + self.fixed

    @cached_property
    def total(self) -> Cost:
        return Cost(self.blocks.terms.sum(1)) + self.fixed


class Recomputation(NamedTuple):
    """Of one stage."""

    levels: Sequence[str]
    """For each block."""
    seconds: float
    deferrable_seconds: float
    """The weights' half of the backward, in the blocks that are not recomputed."""
    uncovered_seconds: float
    """What deferring that adds to the backward."""
    kept_bytes: float
    deferred_bytes: float
    backward_bytes: float
    """These are of one microbatch, as in `_StageBytes`."""


def fit(
    stages: Sequence[StageCosts],
    moments: Moments,
    levels: Sequence[str],
    buffer_bytes: int,
    update_bytes: float,
    defers: bool,
    limit_bytes: float,
) -> tuple[list[Recomputation], Memory]:
    """The cheapest mix that fits, stage by stage, and its memory. If none fits, it is the one that needs least.

    `update_bytes` is what the optimizer needs once the activations are gone.
    """
    whole = total(stage.total for stage in stages)
    block_counts = [len(stage.peak_bytes) for stage in stages]
    free_bytes = limit_bytes - whole.resident - buffer_bytes - len(Memory.model_fields)  # each kind is rounded up
    mixes = np.zeros((1, sum(block_counts)), int)
    each = [stage.bytes_at(levels[0], defers) for stage in stages]
    activations, workspace = _at_fullest_moment(stages, moments, each)
    if activations[0] + workspace[0] > free_bytes and len(levels) > 1:
        seconds = np.hstack([[stage.blocks.recompute_seconds(level) for level in levels] for stage in stages])
        kept_bytes = np.hstack([[stage.blocks.kept_bytes(level) for level in levels] for stage in stages])
        mixes = _cheapest_mixes(seconds, kept_bytes, np.repeat(moments.most_in_flight.clip(0.5), block_counts))
        each = [_stage_bytes(stage, levels, own, defers) for stage, own in zip(stages, _by_stage(stages, mixes))]
        activations, workspace = _at_fullest_moment(stages, moments, each)
    fits = activations + workspace <= free_bytes
    best = fits.argmax() if fits.any() else (activations + workspace).argmin()
    memory = _by_kind(whole, activations[best], workspace[best], buffer_bytes, update_bytes)
    chosen = [
        _recomputation(
            stage.blocks, [levels[at] for at in mix.tolist()], *(float(amounts[best]) for amounts in own[:3])
        )
        for stage, mix, own in zip(stages, _by_stage(stages, mixes[best]), each)
    ]
    return chosen, memory


def _recomputation(blocks: Cost, levels: Sequence[str], *amounts: float) -> Recomputation:
    seconds = sum(blocks.recompute_seconds(level)[at] for at, level in enumerate(levels) if level != "none")
    are_kept = [level == "none" for level in levels]
    deferrable, uncovered = (
        sum(itertools.compress(each.tolist(), are_kept)) for each in (blocks.weight, blocks.uncovered)
    )
    return Recomputation(tuple(levels), seconds, deferrable, uncovered, *amounts)


def _by_stage(stages: Sequence[StageCosts], mixes: np.ndarray) -> list[np.ndarray]:
    ends = itertools.accumulate((len(stage.peak_bytes) for stage in stages), initial=0)
    return [mixes[..., start:stop] for start, stop in itertools.pairwise(ends)]


def _cheapest_mixes(seconds: np.ndarray, kept_bytes: np.ndarray, in_flight: np.ndarray) -> np.ndarray:
    """Mixes that recompute more and more, each adding the block where that frees most bytes per second.

    `seconds` and `kept_bytes` are (level, block). `in_flight` has each block's microbatches.
    """
    levels, blocks = seconds.shape
    current = np.zeros(blocks, int)  # each block's level
    rate = np.zeros(blocks)  # the seconds per byte of its latest move, which never falls
    moves = []
    for _ in range(levels - 1):
        freed = (kept_bytes[current, range(blocks)] - kept_bytes) * in_flight
        rates = np.where(freed > 0, (seconds - seconds[current, range(blocks)]) / np.maximum(freed, 1e-9), np.inf)
        rate, best = np.maximum(rate, rates.min(0)), rates.argmin(0)
        moves += [(rate[at], at, best[at]) for at in np.flatnonzero(np.isfinite(rate))]
        current = np.where(np.isfinite(rate), best, current)
    mixes = np.zeros((len(moves) + 1, blocks), int)
    # Of equal blocks the earlier go first: by the time they are recomputed, the later ones have been freed.
    for first_mix, (_, block, level) in enumerate(sorted(moves), 1):
        mixes[first_mix:, block] = level
    return mixes


class _StageBytes(NamedTuple):
    """Of one microbatch in one stage, with an entry for each mix."""

    kept: np.ndarray
    """From its forward to its backward."""
    deferred: np.ndarray
    """From its backward until the weights' gradients are computed."""
    backward: np.ndarray
    """The most that its backward needs on top of what was kept."""
    first_backward: np.ndarray
    """The same if it is the stage's first, which allocates ZeRO-1's whole gradients as it goes."""


def _stage_bytes(stage: StageCosts, levels: Sequence[str], mixes: np.ndarray, defers: bool) -> _StageBytes:
    blocks = stage.blocks
    by_level = np.array([blocks.kept_bytes(level) for level in levels])  # (level, block)
    kept = by_level[mixes, np.arange(mixes.shape[1])]  # (mix, block)
    is_recomputed = np.array([level != "none" for level in levels])[mixes]
    deferred = np.where(is_recomputed, 0, blocks.deferred if defers else 0)

    # When a block's backward runs, what it and the later blocks kept is gone, and what the later ones deferred is new.
    change = _from_here_on(deferred - kept) - deferred
    held_to_recompute = np.where(is_recomputed, blocks.checkpoint + blocks.regathered, 0)
    computing = np.maximum(stage.peak_bytes, deferred) + held_to_recompute
    # FSDP fetches the weights of the block before, and is still reducing the gradients of the block after.
    prefetched = np.append(0, blocks.zero3_weights)[:-1]
    computing += prefetched + blocks.zero3_weights + np.append(blocks.flat_gradients, 0)[1:]
    reducing = prefetched + stage.gradient_bytes + blocks.flat_gradients  # at the block's end
    backward = np.maximum(computing, reducing) + change
    allocated = _from_here_on(blocks.accumulated) - blocks.accumulated  # ZeRO-1's whole gradients of the later blocks
    first_backward = np.maximum(backward, blocks.accumulated + change) + allocated

    all_kept = kept.sum(1) + stage.fixed.saved
    at_the_end = stage.fixed.flat_gradients - all_kept  # the shared parameters' gradients are reduced last
    peaks = (np.maximum(each.max(1, initial=-np.inf), at_the_end) for each in (backward, first_backward))
    return _StageBytes(all_kept, deferred.sum(1), *peaks)


def _from_here_on(amounts: np.ndarray) -> np.ndarray:
    """For each block, the sum over it and the later ones."""
    return amounts[..., ::-1].cumsum(-1)[..., ::-1]


def _at_fullest_moment(
    stages: Sequence[StageCosts], moments: Moments, each: Sequence[_StageBytes]
) -> tuple[np.ndarray, np.ndarray]:
    """For each mix, the activations and the workspace."""
    kept, deferred, backward, first_backward = map(np.array, zip(*each))  # (stage, mix)

    activations = moments.in_flight @ kept + moments.deferred @ deferred  # (moment, mix)
    workspace = np.where(moments.is_first[:, None], first_backward[moments.running], backward[moments.running])
    workspace -= np.where(moments.has_begun, 0, [stage.total.accumulated for stage in stages]).sum(1)[:, None]
    fullest = (activations + workspace).argmax(0), np.arange(kept.shape[1])
    return activations[fullest], workspace[fullest]


def _by_kind(resident: Cost, activations: float, workspace: float, buffer_bytes: int, update_bytes: float) -> Memory:
    """A negative workspace means that some of what counts as gathered, and then of the activations, is not there."""
    workspace = max(workspace, update_bytes - resident.gathered - activations)
    absent = max(-workspace, 0)
    not_gathered = min(absent, resident.gathered)
    amounts = {
        "parameters": resident.parameters,
        "gradients": resident.gradients,
        "optimizer": resident.optimizer,
        "gathered_weights": resident.gathered - not_gathered,
        "activations": activations - (absent - not_gathered),
        "receive_buffers": buffer_bytes,
        "workspace": max(workspace, 0),
    }
    return Memory(**{kind: int(np.ceil(amount)) for kind, amount in amounts.items()})
