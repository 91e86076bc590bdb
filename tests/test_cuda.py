"""One GPU, over NCCL. These skip without one. Each case runs in a new process, since a fork cannot use CUDA."""

import copy
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy

import stageplan as sp
from stageplan.runtime.peak_memory import PeakMemory
from stageplan.torch_internals import start_fake_process_group
from tests.support.compare import whole_gradients
from tests.support.models import llama, tokens

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
BFLOAT16 = MixedPrecisionPolicy(torch.bfloat16)
SIZES = {"hidden_size": 512, "intermediate_size": 1024, "vocab_size": 4096}


def in_a_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result(timeout=600)


def distances_from_float32(compile):
    """Of our gradients and of plain PyTorch's in bfloat16, and the operators that our step ran."""
    torch.manual_seed(0)
    model, batch = llama(2, **SIZES), tokens(4, 256, 4096)
    exact, plain = copy.deepcopy(model).cuda(), copy.deepcopy(model).cuda()
    for parameter in plain.parameters():
        parameter.data = parameter.data.bfloat16()
    for each in (exact, plain):
        each(**{name: tensor.cuda() for name, tensor in batch.items()}).loss.backward()
    parallel = sp.parallelize(model, batch, mp_policy=BFLOAT16, compile=compile)
    with torch.profiler.profile() as profile:
        parallel.step(batch)

    def distance(gradients):
        return float(sum((gradients[name] - p.grad).square().sum() for name, p in exact.named_parameters()).sqrt())

    theirs = {name: parameter.grad for name, parameter in plain.named_parameters()}
    return distance(whole_gradients(parallel)), distance(theirs), {event.name for event in profile.events()}


@pytest.mark.parametrize("compile", [False, True])
def test_bfloat16_is_as_near_as_plain_pytorch_and_attention_is_fused(compile):
    ours, theirs, names = in_a_new_process(distances_from_float32, compile)
    assert ours <= 2 * theirs
    assert any("flash_attention" in name or "cudnn_attention" in name for name in names)


def peak_of_one_rank(rank):
    with torch.device("meta"):
        model = llama(8, hidden_size=2048, intermediate_size=8192, vocab_size=32_000)
    batch, layout = tokens(64, 2048, 32_000), sp.Layout(pp=2, tp=2, zero=3, schedule="1f1b", microbatches=4)
    plan = sp.Planner(model, batch, mp_policy=BFLOAT16).search(sp.Cluster.preset("h100-sxm", 2), layout)
    start_fake_process_group(rank, 16)
    parallel = sp.parallelize(model, batch, plan=plan)
    optimizer = torch.optim.AdamW(parallel.parameters())
    with PeakMemory() as meter:
        for _ in range(2):
            parallel.step(batch)
            optimizer.step()
    return meter.peak, plan.stages[rank // 8].peak_memory_bytes / plan.cluster.device.usable_share


@pytest.mark.parametrize("rank", [0, 15])
def test_one_rank_of_a_large_plan_fits_the_device_that_its_estimate_asks_for(rank):
    measured, needed = in_a_new_process(peak_of_one_rank, rank)
    assert needed / 2 < measured <= needed
