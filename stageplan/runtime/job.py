"""The running job: its device, its process group, and ways to act on every rank at once."""

import atexit
import os
import pickle
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from stageplan.cluster.cluster import own_gpu, uses_gpus
from stageplan.errors import RankFailure, StageplanError

T = TypeVar("T")

_PATIENCE = timedelta(hours=1)


class Job:
    def __init__(self, timeout_seconds: float) -> None:
        self.timeout_seconds = timeout_seconds
        self.has_failed = False
        self.device = torch.device("cpu")
        if uses_gpus():
            self.device = torch.device("cuda", own_gpu())
            torch.cuda.set_device(self.device)
        if not dist.is_initialized():
            self._start_process_group()
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        # A fifth of the time is kept for finding out which rank is at fault.
        self._timeout = timedelta(seconds=max(0.8 * timeout_seconds, timeout_seconds - 5))
        self.patient = dist.new_group(backend="gloo", timeout=max(_PATIENCE, self._timeout))
        self.host = dist.new_group(backend="gloo", timeout=self._timeout)
        """For small checks, which must not wait for the device."""
        self.world = self.own_group([list(range(self.ranks))])

    def _start_process_group(self) -> None:
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        if "RANK" in os.environ:
            dist.init_process_group(backend, timeout=timedelta(seconds=max(self.timeout_seconds, 60)))
        else:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        # After a failure, ending the group in good order would wait for collectives that never finish.
        atexit.register(lambda: dist.is_initialized() and not self.has_failed and dist.destroy_process_group())

    def own_group(self, groups: Sequence[Sequence[int]]) -> Any:
        """Create all of `groups`, as every rank must, and return the one with this rank, if there is one."""
        created = [(ranks, dist.new_group(list(ranks), timeout=self._timeout)) for ranks in groups]
        return next((group for ranks, group in created if self.rank in ranks), None)

    def gather(self, item: T) -> list[T]:
        """Every rank's item. This waits for slow work such as a capture, not just for `timeout`."""
        items: list[Any] = [None] * self.ranks
        dist.all_gather_object(items, item, group=self.patient)
        return items

    def together(self, work: Callable[[], T]) -> T:
        """Do `work` on every rank. If it raises on any, it raises on all."""
        try:
            result = work()
        except Exception as error:
            self.share_failure(error)
            raise
        self.share_failure(None)
        return result

    def share_failure(self, error: Exception | None) -> None:
        """Every rank calls this. One that has no error of its own to raise raises another's."""
        failures = self.gather(None if error is None else _portable(error, self.rank))
        for failure in failures if error is None else ():
            if failure is not None:
                raise failure

    def from_first_rank(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0, and give every rank its result or its error."""
        result: list[Any] = [self.together(work if self.rank == 0 else lambda: None)]
        dist.broadcast_object_list(result, 0, group=self.patient)
        return result[0]


def _portable(error: Exception, rank: int) -> Exception:
    """The error as other ranks raise it."""
    if isinstance(error, StageplanError):
        copy = pickle.loads(pickle.dumps(error))
        copy.args = (f"{error}" if rank == 0 else f"On rank {rank}: {error}",)
        return copy
    return RankFailure(f"Rank {rank} raised {type(error).__name__}: {error}")
