"""The running job: its device and its process groups."""

import atexit
import contextlib
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from stageplan.cluster import launcher
from stageplan.cluster.detect import backend_for, own_device
from stageplan.errors import InputError, StageplanError
from stageplan.runtime.distributed.fake_group import fake_pipeline_group
from stageplan.runtime.distributed.hosts import SLOW_WORK_TIMEOUT, Hosts, host_backend, is_fake
from stageplan.torch_internals import (
    abort_process_groups,
    default_store,
    fake_backend,
    is_registered,
    unbound_default_group,
)

_EXIT_WAIT_SECONDS = 10
_GLOO_SECONDS = 0.25


class Job(Hosts):
    def __init__(self, timeout_seconds: float, is_alone: bool = False, is_trial: bool = False) -> None:
        """If it `is_alone`, its groups are fake ones, on which each rank goes its own way."""
        self._is_trial = is_trial
        self.timeout_seconds = timeout_seconds
        # A fifth of the time is kept for finding out which rank is at fault.
        self._timeout = timedelta(seconds=max(0.8 * timeout_seconds, timeout_seconds - 5))
        self._groups: list[dist.ProcessGroup] = []
        device = own_device()
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if not dist.is_initialized():
            _start_process_group(device, timeout_seconds)
        atexit.unregister(_let_gloo_finish)
        atexit.register(_let_gloo_finish)
        self._backend = fake_backend() if is_alone else None
        self.connect(device)

    @property
    def has_true_values(self) -> bool:
        """Not on fake groups, nor in a trial, whose weights and batch may be made up."""
        return not (self.is_fake or self._is_trial)

    def connect(self, device: torch.device) -> None:
        """Make the job-wide groups. Those from before a failure may have collectives that never finish."""
        super().__init__(self._host_group(max(SLOW_WORK_TIMEOUT, self._timeout)), device)
        self.host = self._host_group(self._timeout)
        self.world = self.own_group([range(self.ranks)])

    def hosts_for_a_thread(self) -> Hosts:
        """With a group of their own. Every rank calls this."""
        return Hosts(self._host_group(max(SLOW_WORK_TIMEOUT, self._timeout)), torch.device("cpu"))

    def _host_group(self, timeout: timedelta) -> dist.ProcessGroup:
        self._groups.append(dist.new_group(backend=self._backend or host_backend(), timeout=timeout))
        return self._groups[-1]

    def new_groups(
        self, groups: Sequence[Sequence[int]], on_hosts: bool = False, on_both: bool = False
    ) -> list[dist.ProcessGroup]:
        """Create all of `groups`, as every rank must, and return those with this rank."""
        backend = self._backend or (host_backend() if on_hosts else None)
        if on_both and self.device.type == "cuda" and not self.is_fake:
            backend = f"cpu:gloo,cuda:{backend_for('cuda')}"
        with unbound_default_group() if self._backend else contextlib.nullcontext():
            created = [(ranks, dist.new_group(list(ranks), self._timeout, backend)) for ranks in groups]
        own = [group for ranks, group in created if self.rank in ranks]
        self._groups += own
        return own

    def own_group(self, groups: Sequence[Sequence[int]], on_both: bool = False) -> dist.ProcessGroup:
        """The same, where every rank is in exactly one."""
        (group,) = self.new_groups(groups, on_both=on_both)
        return group

    def fake_pipeline_group(self, ranks: Sequence[int]) -> dist.ProcessGroup:
        with unbound_default_group():
            self._groups.append(fake_pipeline_group(ranks))
        return self._groups[-1]

    @contextlib.contextmanager
    def closing_if_refused(self) -> Iterator[None]:
        """All ranks raise such an error together, and may try again."""
        try:
            yield
        except StageplanError:
            self.close()
            raise

    def close(self, in_good_order: bool = True) -> None:
        """End the groups that were made here. Out of order, NCCL's are aborted, lest they wait for the others."""
        while self._groups:
            if not is_registered(group := self._groups.pop()):  # the user has ended the default group
                continue
            if not in_good_order and _has_nccl(group):
                abort_process_groups(group)
            else:
                dist.destroy_process_group(group)
        for name in ("slow_group", "host", "world"):
            vars(self).pop(name, None)


def _has_nccl(group: dist.ProcessGroup | None = None) -> bool:
    """torch 2.16 also has `nccl2`, `nccl-lazy` and `nccl-legacy`."""
    return (backend_for("cuda", group) or "").startswith("nccl")


def all_arrive(place: str, seconds: float) -> bool:
    """Whether every rank comes to `place` within that time. It needs no process group, so it works after a failure."""
    if is_fake():
        return True
    try:
        store = dist.PrefixStore(f"stageplan/{place}", default_store())
        if store.add("ranks", 1) == dist.get_world_size():
            store.set("all", "")
        store.wait(["all"], timedelta(seconds=seconds))
    except RuntimeError:  # the time is up, or the store has died with its host
        return False
    return True


def _start_process_group(device: torch.device, timeout_seconds: float) -> None:
    backend = "nccl" if device.type == "cuda" else "gloo"
    if (rank := launcher.rank()) is not None:
        timeout = timedelta(seconds=max(timeout_seconds, 60))
        dist.init_process_group(backend, timeout=timeout, rank=rank, world_size=launcher.ranks())
    elif (tasks := launcher.srun_tasks()) > 1:
        raise InputError(
            f"srun has started {tasks} tasks, which have no address at which to meet. Each would train alone, and "
            "overwrite the others' files. Export MASTER_ADDR and MASTER_PORT, or use torchrun. If each task is meant "
            "to be a job of its own, export WORLD_SIZE=1."
        )
    else:
        if (tasks := launcher.tasks_left_apart()) > 1:
            warnings.warn(
                f"Slurm has {tasks} tasks for this job, but this process trains alone, as a job of one rank. To form "
                "one job of them, export MASTER_ADDR and MASTER_PORT and start the script with srun, or use torchrun.",
                stacklevel=4,
            )
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    atexit.register(end_process_group)


def _let_gloo_finish() -> None:
    """At exit. Its threads free a collective's tensors after it returns, and abort the process if Python has ended.

    Only a group's destructor waits for them, and the user's own exit handlers may still need the groups.
    """
    time.sleep(_GLOO_SECONDS)


def end_process_group() -> None:
    """At exit. Under NCCL, ending a group in good order blocks for as long as another rank is still using it."""
    if not dist.is_initialized():
        return
    has_raised = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    if _has_nccl() and (has_raised or not all_arrive("exit", _EXIT_WAIT_SECONDS)):
        abort_process_groups()
    else:
        dist.destroy_process_group()
