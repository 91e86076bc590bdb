"""The running job: its device and its process groups."""

import atexit
import os
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from stageplan.cluster.detect import own_gpu, uses_gpus
from stageplan.runtime.distributed.hosts import SLOW_WORK_TIMEOUT, Hosts, host_backend


class Job(Hosts):
    def __init__(self, timeout_seconds: float) -> None:
        self.timeout_seconds = timeout_seconds
        self.has_failed = False
        self.device = torch.device("cpu")
        if uses_gpus():
            self.device = torch.device("cuda", own_gpu())
            torch.cuda.set_device(self.device)
        if not dist.is_initialized():
            self._start_process_group()
        # A fifth of the time is kept for finding out which rank is at fault.
        self._timeout = timedelta(seconds=max(0.8 * timeout_seconds, timeout_seconds - 5))
        super().__init__(
            dist.new_group(backend=host_backend(), timeout=max(SLOW_WORK_TIMEOUT, self._timeout)), self.device
        )
        self.host = dist.new_group(backend=host_backend(), timeout=self._timeout)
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

    def new_groups(self, groups: Sequence[Sequence[int]]) -> list[dist.ProcessGroup]:
        """Create all of `groups`, as every rank must, and return those with this rank."""
        created = [(ranks, dist.new_group(list(ranks), timeout=self._timeout)) for ranks in groups]
        return [group for ranks, group in created if self.rank in ranks]

    def own_group(self, groups: Sequence[Sequence[int]]) -> dist.ProcessGroup:
        """The same, where every rank is in exactly one."""
        (group,) = self.new_groups(groups)
        return group
