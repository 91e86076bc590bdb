"""How a job starts and ends, and what it says when a rank or a device stalls."""

import os
import socket
import sys
import threading
import weakref
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import stageplan as sp
from stageplan import Layout
from stageplan.runtime.distributed import job
from stageplan.runtime.distributed.failure import DeviceQueue
from tests.support.compare import Pair, no_warnings
from tests.support.models import mlp, randn
from tests.support.processes import python

X = randn(4, 8)


def small(layout=None):
    return Pair(lambda: mlp(2), X, layout, loss_fn=lambda output, _: output.square().mean())


def started_with(variables):
    """The rank and the number of ranks that `parallelize` finds in a process with these environment variables."""
    rank = dist.get_rank()
    dist.destroy_process_group()
    with mock.patch.dict(os.environ, {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank), **variables}):
        pair = small(Layout(pp=1, tp=1, microbatches=1, zero=0))
        pair.step(X)
        return dist.get_rank(), pair.parallel.plan.cluster.devices


def test_srun_forms_one_job_or_says_that_it_did_not(ranks):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    tasks = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_NTASKS": "2", "SLURM_STEP_NUM_NODES": "1"}

    def apart():
        dist.barrier()  # or one rank might end the group while the other is still connecting
        with pytest.raises(sp.InputError, match=r"srun has started 2 tasks.*MASTER_ADDR.*WORLD_SIZE=1"):
            started_with(tasks)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        with pytest.warns(UserWarning, match="Slurm has 2 tasks.*MASTER_ADDR"):  # as in sbatch's script, without srun
            assert started_with({"SLURM_NTASKS": "2"}) == (0, 1)
        with no_warnings():
            return started_with(tasks | {"WORLD_SIZE": "1"})

    def together():
        dist.barrier()
        with no_warnings():
            return started_with(tasks | address)

    assert ranks(2).run(apart) == [(0, 1), (0, 1)]
    assert ranks(2).run(together) == [(0, 2), (1, 2)]


def test_close_frees_the_groups_threads_and_memory_and_leaves_the_default_group(ranks):
    def in_use():
        process = psutil.Process()
        return (
            len(dist.distributed_c10d._world.pg_map),
            threading.active_count(),
            process.num_threads(),
            process.num_fds(),
        )

    def train_and_close(layout):
        pair = small(layout)
        pair.step(X)
        shard = weakref.ref(next(pair.parallel.parameters()))
        pair.parallel.close()
        pair.parallel.close()
        assert shard() is None
        with pytest.raises(sp.StageplanError, match="has been closed"):
            pair.parallel.step(X)
        assert pair.parallel.plan.layout.pp

    def case():
        train_and_close(Layout(dp=2, zero=3, microbatches=1))
        before = in_use()
        for layout in (
            Layout(pp=2, microbatches=2),
            Layout(tp=2, microbatches=1),
            Layout(dp=2, zero=1, microbatches=1),
        ):
            train_and_close(layout)
        assert all(now <= earlier for now, earlier in zip(in_use(), before)), (in_use(), before)
        dist.all_reduce(total := torch.ones(()))
        assert total == 2

    ranks(2).run(case)


@pytest.mark.parametrize(
    ("has_raised", "others_come", "aborts"), [(False, True, False), (True, True, True), (False, False, True)]
)
def test_nccl_is_aborted_at_exit_unless_all_ranks_end_in_good_order(monkeypatch, has_raised, others_come, aborts):
    monkeypatch.delattr(sys, "last_value", raising=False)
    if has_raised:
        monkeypatch.setattr(sys, "last_value", ValueError(), raising=False)
    monkeypatch.setattr(job, "dist", nccl := mock.Mock())
    monkeypatch.setattr(dist, "get_backend_config", lambda _: "cuda:nccl")
    monkeypatch.setattr(job, "all_arrive", lambda *_: others_come)
    monkeypatch.setattr(job, "abort_process_groups", abort := mock.Mock())
    job.end_process_group()
    assert (abort.called, nccl.destroy_process_group.called) == (aborts, not aborts)


ENDS_AFTER_A_COLLECTIVE = """
import atexit, sys, time, torch, torch.distributed as dist
from stageplan.runtime.distributed.job import Job

def last_collective():
    sys.setswitchinterval(100)  # as on a busy machine, gloo's thread has to wait for its turn
    dist.all_gather([torch.empty(2**23)], torch.ones(2**23), async_op=True)
    end = time.time() + 0.5
    while time.time() < end:
        pass

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
atexit._clear()  # other libraries' handlers may give it one by chance
job = Job(60)
atexit.register(last_collective)
"""


def test_a_script_that_never_ends_its_own_group_is_not_aborted_at_exit():
    with python("-c", ENDS_AFTER_A_COLLECTIVE) as process:
        assert process.wait() == 0


def test_a_stall_is_placed_where_the_device_is_and_not_where_the_host_is(monkeypatch):
    events = [mock.Mock(**{"query.return_value": has_passed}) for has_passed in (True, True, False)]
    stream = mock.Mock(**{"query.return_value": False})
    module = mock.Mock(**{"Event.side_effect": events, "current_stream.return_value": stream})
    monkeypatch.setattr(torch, "get_device_module", lambda _: module)
    queue = DeviceQueue(torch.device("cuda"))
    for microbatch in range(3):
        queue.mark(f"the forward of microbatch {microbatch}")
    place, since = queue.working_since()
    assert place == "the forward of microbatch 1" and queue.working_since() == (place, since)
    events[2].query.return_value = stream.query.return_value = True
    assert queue.working_since() is None
