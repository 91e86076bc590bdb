"""Where offloaded tensors lie, when the host waits for them, and what is left on the device."""

import gc

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

import stageplan as sp
from stageplan.torch_internals import local
from tests.accelerator.device import NAME, bytes_in_use, host_waits
from tests.accelerator.job import as_rank
from tests.accelerator.replay import replay
from tests.support import eager
from tests.support.compare import Pair
from tests.support.marks import long, matrix
from tests.support.models import Calling, Tagger, randn, token_loss, tokens

OFFLOADS = ("state", "activations", "all")
LAYOUTS = {
    "one device": {"zero": 3, "microbatches": 2, "recompute": "none"},
    "one device, ZeRO-0": {"zero": 0, "microbatches": 1, "recompute": "full"},
    "ZeRO-3": {"dp": 2, "zero": 3, "microbatches": 1, "recompute": "full"},
    "ZeRO-2": {"dp": 2, "zero": 2, "microbatches": 2, "recompute": "selective"},
    "replicas": {"dp": 2, "zero": 0, "microbatches": 1, "recompute": "none"},
    "tp": {"tp": 2, "zero": 3, "microbatches": 1, "recompute": "none", "split_weights": True},
    "pipeline": {"pp": 2, "zero": 1, "microbatches": 4, "recompute": "none", "schedule": "gpipe"},
    "zero bubble": {"pp": 2, "zero": 1, "microbatches": 4, "recompute": "none", "schedule": "zbv"},
}


def build():
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)) for _ in range(8)))
    return Calling(lambda model, x: model.layers(x).square().mean(), layers=layers)


def gpus(ranks):
    return sp.Cluster.preset("h100-sxm", 1, ranks)


def run_rank(rank, plan, batch, **options):
    with as_rank(rank, plan.cluster.devices) as calls:
        parallel = sp.parallelize(build(), batch, plan=plan, **options)
        optimizer = torch.optim.AdamW(parallel.parameters())
        parallel.step(batch), optimizer.step(), gc.collect()
        with bytes_in_use() as readings:
            optimizer.step()
            with host_waits() as waits:
                parallel.step(batch)
            parallel.clip_grad_norm_(1.0)
        moments = [each["exp_avg"] for each in optimizer.state.values()]
        state = [*parallel.parameters(), *(each.grad for each in parallel.parameters()), *moments]
        return calls, waits, max(readings), {local(each).device.type for each in state}


@pytest.mark.parametrize(("offload", "layout"), matrix(OFFLOADS, LAYOUTS, quick=[("all", "ZeRO-3")]))
def test_the_device_holds_what_is_predicted(accelerator, offload, layout):
    """The model has no attention, for which this device lacks a GPU's kernel."""
    pins, batch = {"pp": 1, "dp": 1, "tp": 1} | LAYOUTS[layout], randn(8, 64, 256)
    options = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16) if layout == "ZeRO-2" else None}
    planner, ranks = sp.Planner(build(), batch, **options), pins["pp"] * pins["dp"] * pins["tp"]
    plan = planner.search(gpus(ranks), sp.Layout(offload=offload, **pins))
    plain = planner.search(gpus(ranks), sp.Layout(offload="none", cuts=plan.layout.cuts, **pins))
    assert plan.host_bytes and not plain.host_bytes
    ours, theirs = (each.stages[0].memory for each in (plan, plain))
    assert (ours.parameters == 0, ours.activations < theirs.activations) == (
        offload != "activations",
        offload != "state",
    )

    runs = [accelerator(run_rank, rank, plan, batch, **options) for rank in range(ranks)]
    replay([calls for calls, *_ in runs])
    for rank, (_, waits, peak_bytes, devices) in enumerate(runs):
        predicted_bytes = next(stage for stage in plan.stages if rank in stage.ranks).peak_memory_bytes
        print(offload, layout, f"measured over predicted: {peak_bytes / predicted_bytes:.3f}")
        assert peak_bytes <= 1.02 * predicted_bytes
        assert devices == {NAME if offload == "activations" else "cpu"}
        assert offload != "activations" or not waits


@pytest.mark.parametrize("zero", [3, long(1)])
def test_one_device_trains_saves_and_exports_as_one_process_does(accelerator, tmp_path, zero):
    def case():
        ids, labels = tokens(8, 4, vocabulary=16).values()
        with as_rank():
            layout = sp.Layout(offload="all", zero=zero, microbatches=2)
            pair = Pair(Tagger, ids, layout, target=labels, loss_fn=token_loss, cluster=gpus(1))
            optimizers = [torch.optim.AdamW(each.parameters(), eps=1e-3) for each in (pair.parallel, pair.reference)]
            for _ in range(2):
                pair.parallel.step(ids, labels), token_loss(pair.reference(ids), labels).backward()
                pair.parallel.clip_grad_norm_(0.1), torch.nn.utils.clip_grad_norm_(pair.reference.parameters(), 0.1)
                for optimizer in optimizers:
                    optimizer.step(), optimizer.zero_grad()
                if torch.__version__ >= "2.13":  # before, a fake group of one does not gather its own objects
                    pair.parallel.save_checkpoint(tmp_path, optimizers[0])
                    pair.parallel.load_checkpoint(tmp_path, optimizers[0])
            torch.testing.assert_close(pair.parallel.full_state_dict(), pair.reference.state_dict())

    accelerator(case)


def test_an_eager_region_that_gathers_offloaded_layers_is_recomputed(accelerator):
    (x, y), counts = eager.rows(), torch.ones(8, 3, dtype=torch.long)
    options = {"target": y, "loss_fn": eager.mse}
    layout = sp.Layout(pp=1, dp=2, zero=3, microbatches=2, recompute="full", offload="all")
    plan = sp.Planner(eager.Repeating(), (x, counts), **options).search(gpus(2), layout)

    def run(rank):
        with as_rank(rank, 2) as calls:
            parallel = sp.parallelize(eager.Repeating(), (x, counts), plan=plan, **options)
            parallel.step((x, counts), y)
            assert {local(each.grad).device.type for each in parallel.parameters()} == {"cpu"}
            return calls

    replay([accelerator(run, rank) for rank in range(2)])
