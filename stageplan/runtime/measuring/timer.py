"""Times work on all ranks at once. Each figure is the same on every rank, so all take the same next step."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from stageplan.runtime.distributed.job import Job

Work = Callable[[], object]
_MOST_REPEATS = 500


class Timer:
    def __init__(self, job: Job, seconds_each: float, most_seconds: float = math.inf) -> None:
        """`seconds_each` is spent on one figure, where the work is shorter than that."""
        self.job, self.seconds_each, self.is_gpu = job, seconds_each, job.device.type == "cuda"
        self.is_late = False
        """Whether `most_seconds` had passed on any rank at the last timing."""
        self._deadline = time.perf_counter() + most_seconds

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._deadline += time.perf_counter() - start

    def own_seconds(self, work: Work, repeats: int = 1) -> float:
        """This rank's mean, from a start together."""
        dist.barrier(self.job.host)
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        if self.is_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / repeats

    def once(self, work: Work, repeats: int = 1) -> float:
        own = [self.own_seconds(work, repeats), time.perf_counter() > self._deadline]
        slowest = torch.tensor(own, dtype=torch.float64, device="cpu")
        dist.all_reduce(slowest, dist.ReduceOp.MAX, group=self.job.host)
        self.is_late = bool(slowest[1])
        return float(slowest[0])

    def seconds(self, work: Work) -> float:
        """The mean of enough repeats to hide the waits at their ends."""
        self.once(work)  # the first call loads kernels and opens connections
        repeats = min(int(self.seconds_each / (single := self.once(work))), _MOST_REPEATS)
        return self.once(work, repeats) if repeats > 1 else single


def rounded(number: float) -> float:
    return float(f"{number:.3g}")
