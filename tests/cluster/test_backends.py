"""A process group is known by what carries its tensors, however the user has named that."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from stageplan.cluster.detect import backend_for, uses_gpus
from stageplan.runtime.distributed import job


@pytest.fixture
def bare_group():
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_a_group_without_a_name_has_its_devices_backend(bare_group):
    kind, backend = ("cuda", "nccl") if torch.cuda.is_available() else ("cpu", "gloo")
    assert backend_for(kind) == backend_for(kind, dist.new_group()) == backend


@pytest.mark.parametrize(
    ("config", "is_nccl"),
    [
        ("cuda:nccl", True),  # what a bare init_process_group() gives on a GPU
        ("cpu:gloo,cuda:nccl", True),
        ("cuda:nccl2", True),
        ("cpu:gloo,cuda:gloo", False),
        ("cpu:gloo", False),
    ],
)
def test_nccl_is_used_and_aborted_under_any_of_its_names(bare_group, config, is_nccl):
    with mock.patch.object(job, "own_device", lambda: torch.device("cpu")):
        failed = job.Job(10)
    with (
        mock.patch.object(dist, "get_backend_config", lambda group: config),
        mock.patch.object(torch.cuda, "is_available", lambda: True),
        mock.patch.object(job, "abort_process_groups") as abort,
    ):
        assert uses_gpus() == is_nccl
        failed.close(in_good_order=False)
    assert abort.called == is_nccl
