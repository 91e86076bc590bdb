"""Checks on two NCCL ranks that share the GPU. NVIDIA does not support that, so a bare all-reduce is tried first."""

import socket
import time
from datetime import timedelta
from importlib.util import find_spec

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard

from stageplan.runtime.distributed.job import Job
from tests.auto_parallel.test_auto_parallel import by_function, compare
from tests.gpu.checks import Row, beside_the_stock_trainer, built_in_check, verdict
from tests.gpu.device import DEVICE, IS_GPU, in_new_processes
from tests.runtime import test_optimizers
from tests.support.compare import Pair
from tests.support.models import mlp, randn, token_loss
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


def _auto_parallel():
    Job(timeout_seconds=60)
    mesh, x = init_device_mesh(DEVICE.type, (2,)), randn(8, 4, 8).to(DEVICE).requires_grad_()
    for given, wanted in (([Shard(0)], [Shard(0)]), ([Replicate()], [Shard(2)])):
        torch.manual_seed(0)
        model = mlp(2).to(DEVICE)
        compare(by_function(model, mesh, (x,), [given], [wanted]), model, mesh, (x,), [given], [wanted])
    return Row("auto_parallel", "ok", "outputs and gradients")


def _optimizers():
    """Beside one process on the same device."""
    muon = {"Muon": lambda given: torch.optim.Muon([each for each in given if each.ndim == 2])}
    ids, labels = test_optimizers.IDS.to(DEVICE), test_optimizers.LABELS.to(DEVICE)
    for name, make in (test_optimizers.OPTIMIZERS | muon).items():
        if name in ("bitsandbytes", "torchao") and not find_spec(name):
            continue
        pair = Pair(test_optimizers.build, ids, test_optimizers.LAYOUTS["ZeRO-3"], target=labels, loss_fn=token_loss)
        both = [make(list(each.parameters())) for each in (pair.parallel, pair.reference.to(DEVICE))]
        for _ in range(3):
            pair.parallel.step(ids, labels), token_loss(pair.reference(ids), labels).backward()
            for optimizer in both:
                optimizer.step(), optimizer.zero_grad()
        pair.reference.cpu()
        error = test_optimizers.error_of_the_updates(pair)
        # Muon's iteration runs in bfloat16, and magnifies a gradient's last bit.
        yield Row(name, verdict(error < (2e-2 if name == "Muon" else 1e-3)), f"updates within {error:.1e}")


def _interfaces():
    return [_auto_parallel(), *_optimizers()]


def interfaces_on_two_ranks(seconds):
    return _on_both(_interfaces, seconds)


def check_on_two_ranks(seconds):
    return _on_both(built_in_check, seconds)


def trainer_on_two_ranks(seconds):
    return _on_both(beside_the_stock_trainer, seconds)
