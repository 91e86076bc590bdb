"""Ways for some ranks to act at once, through their hosts."""

import pickle
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from stageplan.cluster.detect import backend_for
from stageplan.errors import RankFailure, StageplanError, described

T = TypeVar("T")

SLOW_WORK_TIMEOUT = timedelta(hours=1)
"""For captures, searches, files and a trainer's loading, which can be slow without anything being wrong."""


def is_fake() -> bool:
    """Whether the process group only pretends that there are other ranks, as in a dry run."""
    return dist.is_initialized() and backend_for("cpu") == "fake"


def host_backend() -> str:
    return "fake" if is_fake() else "gloo"


def first_other(by_rank: Sequence[object]) -> int | None:
    """The first rank whose entry is not rank 0's."""
    return next((rank for rank, entry in enumerate(by_rank) if entry != by_rank[0]), None)


class Hosts:
    """On a fake process group, every other rank is taken to do and say what this one does."""

    def __init__(self, slow_group: dist.ProcessGroup, device: torch.device, is_on_device: bool = False) -> None:
        """`slow_group` waits for slow work, such as a capture. It is gloo's, unless it `is_on_device`."""
        self.slow_group, self.device = slow_group, device
        self.host, self.host_device = slow_group, device if is_on_device else torch.device("cpu")
        """For small checks. A job has a group of its own for those, which waits less long."""
        self.rank, self.ranks = dist.get_rank(slow_group), dist.get_world_size(slow_group)
        self.is_fake = backend_for("cpu", slow_group) == "fake"
        self._shared: Exception | None = None

    @property
    def has_true_values(self) -> bool:
        return not self.is_fake

    def gather(self, item: T, group: dist.ProcessGroup | None = None) -> list[T]:
        """Every rank's item. Another `group` of them all may wait less long."""
        items = [item] * self.ranks
        if not self.is_fake:
            dist.all_gather_object(items, item, group=group or self.slow_group)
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
        self._shared = error
        for failure in failures if error is None else ():
            if failure is not None:
                raise failure

    def has_shared(self, error: BaseException) -> bool:
        """Whether the other ranks have just been told of this error, and so raise too."""
        return error is self._shared

    def from_first_rank(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0, and give every rank its result or its error."""
        if self.is_fake:
            return work()
        result: list[Any] = [self.together(work if self.rank == 0 else lambda: None)]
        dist.broadcast_object_list(result, group=self.slow_group, group_src=0)
        return result[0]


def _portable(error: Exception, rank: int) -> Exception:
    """The error as other ranks raise it."""
    if isinstance(error, StageplanError):
        copy = pickle.loads(pickle.dumps(error))
        copy.args = (f"{error}" if rank == 0 else f"On rank {rank}: {error}",)
        return copy
    return RankFailure(f"Rank {rank} raised {described(error)}")
