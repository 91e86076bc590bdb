"""Runs the ranks of a job one after the other, each on the pretend accelerator and a fake process group."""

import contextlib
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

import stageplan as sp
from stageplan.torch_internals import pytree, start_fake_process_group
from tests.accelerator.device import NAME, host_waits, register
from tests.accelerator.recorder import Recorder
from tests.accelerator.replay import communicators
from tests.support.models import fast_links


@contextlib.contextmanager
def as_rank(rank=0, ranks=1):
    """Yields the list of the rank's calls to its process groups."""
    dist.destroy_process_group()
    register()
    start_fake_process_group(rank, ranks)
    _clear_sharding_prop_cache()  # it would hand this rank the mesh of the one before
    own_device = mock.patch("stageplan.runtime.distributed.job.own_device", lambda: torch.device(NAME, 0))
    with own_device, Recorder().recording() as calls:
        yield calls


class Run(NamedTuple):
    """What one rank did."""

    plan: sp.Plan
    calls: list
    connected: set
    """The communicators that it had used when `parallelize` returned."""
    waits: list
    """In its second step, with the clipping and the update."""


def run_rank(rank, ranks, build, inputs, target=None, **options):
    """One rank's training and evaluation. The other ranks' data is missing, so the values mean nothing."""
    with as_rank(rank, ranks) as calls:
        torch.manual_seed(0)
        parallel = sp.parallelize(build(), inputs, target=target, **options)
        connected, optimizer = communicators(calls), torch.optim.AdamW(parallel.parameters())
        for _ in range(2):
            with host_waits() as waits:
                loss = parallel.step(inputs, target)
                norm = parallel.clip_grad_norm_(1.0)
                optimizer.step()
                optimizer.zero_grad()
        results = [loss, norm, parallel.evaluate(inputs, target), parallel.predict(inputs), *parallel.parameters()]
        assert {leaf.device.type for leaf in pytree.tree_leaves(results) if leaf is not None} == {NAME}
    return Run(parallel.plan, calls, connected, waits)


def run_all(ranks, *arguments, layout, **options):
    """Every rank's, under the plan that the first finds."""
    first = run_rank(0, ranks, *arguments, layout=layout, cluster=fast_links(ranks), **options)
    return [first, *(run_rank(rank, ranks, *arguments, plan=first.plan, **options) for rank in range(1, ranks))]
