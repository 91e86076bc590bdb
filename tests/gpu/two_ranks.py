"""Checks on two NCCL ranks that share the GPU. NVIDIA does not support that, so a bare all-reduce is tried first."""

import socket
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.gpu.checks import Row, beside_the_stock_trainer, built_in_check
from tests.gpu.device import DEVICE, IS_GPU, in_new_processes
from tests.support.ranks import as_a_host

NAME = f"two {'NCCL' if IS_GPU else 'gloo'} ranks"


def _two_hosts():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}
    return [common | {"RANK": str(rank), "LOCAL_RANK": "0"} | as_a_host(rank) for rank in range(2)]


def _all_reduce():
    dist.init_process_group("nccl", timeout=timedelta(seconds=20))
    dist.all_reduce(total := torch.ones(1, device=DEVICE))
    assert total.item() == 2
    dist.destroy_process_group()


def _on_both(function, seconds):
    deadline = time.monotonic() + seconds
    if IS_GPU:
        try:
            in_new_processes(_all_reduce, environments=_two_hosts(), seconds=seconds / 2)
        except (RuntimeError, TimeoutError) as error:
            return [Row(NAME, "unavailable", f"a bare all-reduce fails: {error}")]
    by_rank = in_new_processes(function, environments=_two_hosts(), seconds=deadline - time.monotonic())
    worst = [next((row for row in rows if row.result != "ok"), rows[0]) for rows in zip(*by_rank)]
    return [row._replace(check=f"{NAME}: {row.check}") for row in worst]


def check_on_two_ranks(seconds):
    return _on_both(built_in_check, seconds)


def trainer_on_two_ranks(seconds):
    return _on_both(beside_the_stock_trainer, seconds)
