"""How the benchmarks time steps and count bytes on real ranks."""

import gc
import statistics
import time
import weakref
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import stageplan as sp

WARM_UP = 2


def trainer(model: torch.nn.Module, forward_and_backward: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """A whole step: the forward, the backward and an AdamW update."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step() -> torch.Tensor:
        loss = forward_and_backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def take_turns(steps: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Each step's times on the slower rank. They take turns, so that a drift in the machine's speed touches all alike."""
    seconds = {name: [] for name in steps}
    gc.collect()
    gc.freeze()  # or every full collection would walk all the contenders' graphs, in whichever step it fell
    for _ in range(WARM_UP + rounds):
        for name, step in steps.items():
            dist.barrier()
            start = time.perf_counter()
            step()
            dist.barrier()
            seconds[name].append(time.perf_counter() - start)
    gc.unfreeze()
    return {name: times[WARM_UP:] for name, times in seconds.items()}


def medians(seconds: Mapping[str, list[float]]) -> dict[str, float]:
    return {name: statistics.median(times) for name, times in seconds.items()}


class TensorBytes(TorchDispatchMode):
    """Follows the memory behind every tensor that an operator touches, and notes the greatest sum after any operator."""

    def __init__(self) -> None:
        super().__init__()
        self._storages = weakref.WeakSet()
        self.peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back here with the local tensors
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves((args, result)):
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta:
                self._storages.add(tensor.untyped_storage())
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._storages))
        return result


def peak_bytes(parallel: sp.ParallelModel, batch: object, target: object = None) -> list[int]:
    """Each rank's peak over an AdamW update and two accumulated steps, after a first step has made Adam's state."""
    optimizer = torch.optim.AdamW(parallel.parameters(), lr=1e-4)
    parallel.step(batch, target)
    optimizer.step()
    gc.collect()
    with TensorBytes() as counter:
        optimizer.step()
        optimizer.zero_grad()
        for _ in range(2):
            parallel.step(batch, target)
    optimizer.zero_grad()
    peaks = [0] * dist.get_world_size()
    dist.all_gather_object(peaks, counter.peak)
    return peaks


def show(*parts: object) -> None:
    if dist.get_rank() == 0:
        print(*parts, flush=True)
