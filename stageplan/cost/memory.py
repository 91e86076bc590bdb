"""The peak memory of a submesh, and the cheapest recomputation that brings it under a limit."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stageplan.cost.cost import Cost
from stageplan.plan.layout import RECOMPUTE
from stageplan.plan.plan import Memory

_RESIDENT = ("parameters", "gradients", "optimizer", "gathered")


@dataclass(frozen=True, eq=False)
class StageCosts:
    """A sharded stage, before its recomputation is chosen."""

    blocks: Cost
    """Arrays, with an entry for each block in running order."""
    peaks: np.ndarray
    """For each block, the most that one microbatch needs while it runs, with what it has saved so far."""
    gradient_bytes: np.ndarray
    """For each block, the bytes of weight gradients that it holds until its backward ends."""
    fixed: Cost
    """What belongs to no block."""
    received_bytes: int
    """At the cut before the stage, for one microbatch. So are the next three, with the gradients that come back."""
    received_gradient_bytes: int
    sent_bytes: int
    sent_gradient_bytes: int
    largest_parameter_bytes: float

    @cached_property
    def recompute_seconds(self) -> dict[str, list[float]]:
        return {level: self.blocks.recompute_seconds(level).tolist() for level in RECOMPUTE}

    @cached_property
    def total(self) -> Cost:
        return Cost(*(float(each.sum()) + fixed for each, fixed in zip(self.blocks, self.fixed)))


def cheapest_order(seconds: np.ndarray, kept_bytes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A row of each block's level for each step. A step recomputes more of the block where that frees most per second.

    `seconds` and `kept_bytes` have a row for each level. `weights` are each block's microbatches in flight.
    """
    levels, blocks = seconds.shape
    current, rate, moves = np.zeros(blocks, int), np.zeros(blocks), []
    for _ in range(levels - 1):
        freed = (kept_bytes[current, range(blocks)] - kept_bytes) * weights
        rates = np.where(freed > 0, (seconds - seconds[current, range(blocks)]) / np.maximum(freed, 1e-9), np.inf)
        rate, best = np.maximum(rate, rates.min(0)), rates.argmin(0)
        moves += [(rate[at], at, best[at]) for at in np.flatnonzero(np.isfinite(rate))]
        current = np.where(np.isfinite(rate), best, current)
    order = np.zeros((len(moves) + 1, blocks), int)
    # Of equal blocks the earlier go first: by the time they replay, the later ones have been freed.
    for step, (_, block, level) in enumerate(sorted(moves), 1):
        order[step:, block] = level
    return order


def fit(
    stages: Sequence[StageCosts],
    moments: np.ndarray,
    levels: Sequence[str],
    buffer_bytes: int,
    update_bytes: float,
    defers: bool,
    limit_bytes: float,
) -> tuple[list[np.ndarray], Memory]:
    """For each stage its blocks' places in `levels`, and the memory. If nothing fits, they are those that need least.

    `moments` are a `Timeline`'s. `update_bytes` is what the optimizer needs once the activations are gone.
    """
    sizes = [len(stage.peaks) for stage in stages]
    (flying, awaiting, has_begun), running = np.hsplit(moments[:, :-1], 3), moments[:, -1]
    is_first = 1 - has_begun[range(len(moments)), running]
    unallocated = (1 - has_begun) @ [stage.blocks.accumulated.sum() for stage in stages]
    seconds = np.hstack([[stage.blocks.recompute_seconds(level) for level in levels] for stage in stages])
    kept_bytes = np.hstack([[stage.blocks.kept_bytes(level) for level in levels] for stage in stages])
    resident = [sum(stage.total[at] for stage in stages) for at in map(Cost._fields.index, _RESIDENT)]
    is_whole = np.array([level == "none" for level in levels])

    def measure(order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each row of levels, the activations and the workspace at the fullest moment."""
        held, backlogs, workspaces = [], [], []
        for stage, end, size in zip(stages, np.cumsum(sizes), sizes):
            chosen, blocks = order[:, end - size : end], stage.blocks
            kept, whole = kept_bytes[chosen, np.arange(end - size, end)], is_whole[chosen]
            deferred = whole * blocks.deferred * defers
            held.append(kept.sum(1) + stage.fixed.saved)
            backlogs.append(deferred.sum(1))
            # A block's backward runs when the later ones have been freed, while FSDP fetches the one before, and
            # still holds the gradients of the one after.
            gained = np.cumsum((deferred - kept)[:, ::-1], axis=1)[:, ::-1] - deferred
            computing = np.maximum(stage.peaks, deferred) + ~whole * blocks.checkpoint
            computing += blocks.zero3_weights + np.append(blocks.flat_gradients, 0)[1:]
            needs = (
                np.maximum(computing, stage.gradient_bytes + blocks.flat_gradients)
                + np.append(0, blocks.zero3_weights)[:-1]
                + gained
            )
            later = np.cumsum(blocks.accumulated[::-1])[::-1] - blocks.accumulated
            at_first = np.maximum(needs, blocks.accumulated + gained) + later
            workspaces.append(
                [
                    np.maximum(each.max(1, initial=-np.inf), stage.fixed.flat_gradients - held[-1])
                    for each in (needs, at_first)
                ]
            )
        activations = flying @ np.array(held) + awaiting @ np.array(backlogs)
        workspace = np.array(workspaces)[running, is_first] - unallocated[:, None]
        fullest, rows = (activations + workspace).argmax(0), np.arange(len(order))
        return activations[fullest, rows], workspace[fullest, rows]

    room_bytes = limit_bytes - sum(resident) - buffer_bytes - len(Memory.model_fields)  # each kind is rounded up
    order = np.zeros((1, sum(sizes)), int)
    activations, workspace = measure(order)
    if activations[0] + workspace[0] > room_bytes and len(levels) > 1:
        order = cheapest_order(seconds, kept_bytes, np.repeat(flying[flying.sum(1).argmax()].clip(0.5), sizes))
        activations, workspace = measure(order)
    fits = activations + workspace <= room_bytes
    step = fits.argmax() if fits.any() else (activations + workspace).argmin()
    kept, extra = activations[step], max(workspace[step], update_bytes - resident[-1] - activations[step])
    missing = min(max(-extra, 0), resident[-1])  # at the fullest moment, not all that is gathered need be there
    amounts = [*resident[:-1], resident[-1] - missing, kept + min(extra + missing, 0), buffer_bytes, max(extra, 0)]
    memory = Memory(**{kind: int(np.ceil(amount)) for kind, amount in zip(Memory.model_fields, amounts)})
    return np.split(order[step], np.cumsum(sizes)[:-1]), memory
