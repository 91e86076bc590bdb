"""Plans for GPUs leave room for NCCL."""

import pytest
import torch

import stageplan as sp
from stageplan import Cluster, Layout
from tests.support.models import Calling, Tagger, token_loss

GB = 10**9


@pytest.fixture(scope="module")
def planner():
    with torch.device("meta"):
        model, ids = Tagger(1024, 6, 1024, tied=True), torch.zeros(8, 2048, dtype=torch.long)
    return sp.Planner(model, ids, ids, token_loss)


def least_bytes(planner, cluster, layout):
    with pytest.raises(sp.NoPlanFits) as raised:
        planner.search(cluster.resized(memory_gib=1e-4), layout)
    return raised.value.least_memory_bytes


def with_bytes(cluster, memory_bytes):
    return cluster.resized(memory_gib=memory_bytes / 2**30)


@pytest.mark.parametrize(
    ("devices", "pins", "count"),
    [
        (1, {}, 1),
        (4, {"pp": 1, "dp": 4, "zero": 3, "shard_group": 2}, 3),  # the job, the shards and the replicas
        (4, {"dp": 2, "zero": 0, "cuts": ["layers.3"], "schedule": "gpipe"}, 5),  # job, data, pipeline, pair and tie
    ],
)
def test_tensors_and_communicators_share_all_but_half_of_what_is_held_back(planner, devices, pins, count):
    cluster, layout = Cluster.preset("h100-sxm", 1, devices), Layout(microbatches=2, recompute="none", **pins)
    roomy, least = planner.search(cluster, layout), least_bytes(planner, cluster, layout)
    assert 0.95 * least == pytest.approx(roomy.peak_memory_bytes + count * 0.6 * GB, rel=1e-5)
    assert planner.search(with_bytes(cluster, least), layout).peak_memory_bytes == roomy.peak_memory_bytes
    with pytest.raises(sp.NoPlanFits, match="NCCL's communicators"):
        planner.search(with_bytes(cluster, 0.999 * least), layout)


def test_communicators_that_fit_in_what_is_held_back_are_not_counted_again(planner):
    cluster, layout = Cluster.preset("h100-sxm", 1, 1), Layout(microbatches=1, recompute="none")
    cluster = cluster.model_copy(update={"device": cluster.device.model_copy(update={"usable_share": 0.5})})
    expected = 2 * planner.search(cluster, layout).peak_memory_bytes
    assert least_bytes(planner, cluster, layout) == pytest.approx(expected, rel=1e-5)


def test_blocks_are_recomputed_to_make_room(planner):
    cluster, layout = Cluster.preset("h100-sxm", 1, 1), Layout(microbatches=1)
    roomy = planner.search(cluster, layout)
    memory_bytes = 1.01 * roomy.peak_memory_bytes / 0.9  # enough, if NCCL took nothing
    tight = planner.search(with_bytes(cluster, memory_bytes), layout)
    assert tight.peak_memory_bytes + 0.6 * GB <= 0.95 * memory_bytes < roomy.peak_memory_bytes + 0.6 * GB


def test_a_cpu_has_none(planner):
    cluster, layout = Cluster.preset("cpu", 1, 2), Layout(dp=2, microbatches=1, zero=0, recompute="none")
    expected = planner.search(cluster, layout).peak_memory_bytes
    assert least_bytes(planner, cluster, layout) == pytest.approx(expected, rel=1e-5)


def test_an_all_to_all_takes_room_too():
    with torch.device("meta"):
        members = {name: torch.nn.Parameter(torch.empty(4096, 4096)) for name in "ab"}
        model = Calling(lambda m, x: ((x * m.a).softmax(-1) * m.b).softmax(-2).square().mean(), **members)
        planner = sp.Planner(model, torch.empty(8, 4096, 4096))
    cluster = Cluster.preset("h100-sxm", 1, 8)
    layout = Layout(tp=8, microbatches=1, recompute="none", shard={"a": 0, "b": 1})
    plan = planner.search(cluster, layout)
    assert "all-to-all" in {each.kind for sharding in plan.stages[0].shardings for each in sharding.collectives}
    memory_bytes = (plan.peak_memory_bytes + 2 * 0.6 * GB + 3.3 * GB) / 0.95
    assert planner.search(with_bytes(cluster, 1.001 * memory_bytes), layout).stages == plan.stages
    assert least_bytes(planner, cluster, layout) > (plan.peak_memory_bytes + 2 * 0.6 * GB) / 0.95 * 1.01
