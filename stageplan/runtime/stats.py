"""How fast the last few steps ran. Keeping the figures never waits for the device."""

import collections
import functools
import os
import warnings
from dataclasses import dataclass
from typing import NamedTuple

import torch

from stageplan.cost.workload import length_of, workload_of
from stageplan.ir import Sizes
from stageplan.ir.values import BATCH_ROWS
from stageplan.lower.program import Program
from stageplan.plan.plan import Plan, Workload
from stageplan.report.units import format_seconds

_STEPS = 8
_FAR_SLOWER, _NEGLIGIBLE_SECONDS = 2, 0.02
"""A run gets one warning if all of its last `_STEPS` steps take so many times the prediction, and that much more."""


@dataclass(frozen=True)
class Stats:
    """The rates are None until a second step has begun."""

    step_seconds: float | None
    tokens_per_second: float | None
    mfu: float | None
    peak_memory_bytes: int | None
    """Of this rank's tensors. None on a CPU."""
    expert_imbalance: float | None = None
    """The tokens that a layer's busiest expert gets in a microbatch, over the mean. None on a rank without experts."""
    rank_imbalance: float | None = None
    """The same for the busiest of the `ep` ranks."""


class StepSize:
    """Of the batches of one shape."""

    def __init__(self, program: Program, sizes: Sizes) -> None:
        self._program, self.sizes = program, sizes
        self.tokens: int = sizes(BATCH_ROWS) * (length_of(program.graph, sizes) or 1)
        self.has_run = False

    @functools.cached_property
    def work(self) -> Workload:
        program = self._program
        blocks = [placed.block for stage in program.stages for placed in stage]
        return workload_of(program.capture.at(self.sizes), blocks, program.plan.cluster.device)


class _Timed(NamedTuple):
    size: StepSize
    seconds: float


class StepClock:
    """A step is *usual* unless it was the first of its shape, or an evaluation or a save followed it."""

    def __init__(self, plan: Plan, planned_tokens: int, routing_tally: torch.Tensor) -> None:
        self._plan, self._planned_tokens, self._device = plan, planned_tokens, routing_tally.device
        self._tally, self._earlier_tallies = routing_tally, collections.deque[torch.Tensor](maxlen=_STEPS)
        self._usual, self._all = (collections.deque[_Timed](maxlen=_STEPS) for _ in range(2))
        self._running: tuple[StepSize, float] | None = None
        self._is_usual = False
        self._may_warn = not plan.trials

    def begin_step(self, size: StepSize, started: float) -> None:
        """`started` is by `time.perf_counter`."""
        self._earlier_tallies.append(self._tally.clone())
        if self._running:
            last_size, last_started = self._running
            self._all.append(_Timed(last_size, started - last_started))
            if self._is_usual:
                self._usual.append(self._all[-1])
        self._running, self._is_usual = (size, started), size.has_run
        size.has_run = True
        if self._may_warn and len(self._usual) == _STEPS and all(map(self._is_far_slower, self._usual)):
            self._may_warn = False
            warnings.warn(
                f"Steps take {format_seconds(min(each.seconds for each in self._usual))} or more, and the plan "
                f"predicts {format_seconds(self._plan.step_seconds)}. Unless your loop spends that time elsewhere, as "
                "on loading data, another plan may be faster on this cluster. Time a few with `stageplan tune`, or "
                "with trials=4.",
                stacklevel=4,
            )

    def interrupt(self) -> None:
        self._is_usual = False

    def _is_far_slower(self, timed: _Timed) -> bool:
        predicted = self._plan.step_seconds * max(timed.size.tokens / self._planned_tokens, 1)
        if self._device.type == "cpu":  # the plan counts on a core for each rank
            predicted *= max(self._plan.cluster.devices_per_node / (os.cpu_count() or 1), 1)
        return timed.seconds > _FAR_SLOWER * predicted + _NEGLIGIBLE_SECONDS

    def stats(self) -> Stats:
        peak_bytes = torch.cuda.max_memory_allocated(self._device) if self._device.type == "cuda" else None
        of_busiest_expert, of_busiest_rank, slots = (self._tally - next(iter(self._earlier_tallies), 0)).tolist()
        steps = self._usual or self._all
        seconds = sum(each.seconds for each in steps)
        return Stats(
            step_seconds=seconds / len(steps) if steps else None,
            tokens_per_second=sum(each.size.tokens for each in steps) / seconds if steps else None,
            mfu=sum(each.size.work.mfu(self._plan.cluster, seconds) for each in steps) if steps else None,
            peak_memory_bytes=peak_bytes,
            expert_imbalance=of_busiest_expert / slots if slots else None,
            rank_imbalance=of_busiest_rank / slots if slots else None,
        )
