"""How the benchmarks time steps and count bytes on real ranks."""

import gc
import random
import re
import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
import torch.distributed as dist

import stageplan as sp
from stageplan.runtime.peak_memory import PeakMemory

WARM_UP = 2


def trainer(
    model: torch.nn.Module, forward_and_backward: Callable[[], torch.Tensor], foreach: bool | None = None
) -> Callable[[], torch.Tensor]:
    """A whole step: the forward, the backward and an AdamW update."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, foreach=foreach)

    def step() -> torch.Tensor:
        loss = forward_and_backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def take_turns(
    steps: Mapping[str, Callable[[], object]],
    rounds: int,
    preparations: Mapping[str, Callable[[], object]] | None = None,
) -> dict[str, list[float]]:
    """Each step's times on the slower rank. They take turns, so a drift in the machine's speed touches all alike.

    The order changes from round to round, since a step's time depends on what ran before it.
    """
    seconds = {name: [] for name in steps}
    warnings.filterwarnings("ignore", "Steps take")  # the other contenders' steps lie between its own
    gc.collect()
    gc.freeze()  # or every full collection would walk all the contenders' graphs, in whichever step it fell
    for number in range(WARM_UP + rounds):
        for name in random.Random(number).sample(list(steps), len(steps)):
            if preparations:
                preparations[name]()
            dist.barrier()
            start = time.perf_counter()
            steps[name]()
            dist.barrier()
            seconds[name].append(time.perf_counter() - start)
    gc.unfreeze()
    return {name: times[WARM_UP:] for name, times in seconds.items()}


def medians(seconds: Mapping[str, list[float]]) -> dict[str, float]:
    return {name: statistics.median(times) for name, times in seconds.items()}


def median_ratio(seconds: Mapping[str, list[float]], ours: str, theirs: str) -> float:
    """Within a round."""
    return statistics.median(own / other for own, other in zip(seconds[ours], seconds[theirs]))


def resident_bytes(field: str) -> int:
    """Linux's `VmRSS`, or its high-water mark `VmHWM`."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_bytes(parallel: sp.ParallelModel, batch: object, target: object = None) -> list[int]:
    """Each rank's peak over an AdamW update and two accumulated steps, after a first step has made Adam's state."""
    optimizer = torch.optim.AdamW(parallel.parameters(), lr=1e-4)
    parallel.step(batch, target)
    optimizer.step()
    gc.collect()
    with PeakMemory() as counter:
        optimizer.step()
        optimizer.zero_grad()
        for _ in range(2):
            parallel.step(batch, target)
    optimizer.zero_grad()
    peaks = [0] * dist.get_world_size()
    dist.all_gather_object(peaks, counter.peak)
    return peaks


def show(*parts: object, sep: str = " ") -> None:
    if dist.get_rank() == 0:
        print(*parts, sep=sep, flush=True)
