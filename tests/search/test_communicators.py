"""Plans for GPUs leave room for NCCL."""

import pytest
import torch

import stageplan as sp
from stageplan import Cluster, Layout
from stageplan.search.outer import communicators
from tests.support.models import Calling, Tagger, token_loss

COMMUNICATOR, ALL_TO_ALL = 10**9, 7 * 10**9


@pytest.fixture(autouse=True)
def round_sizes(monkeypatch):
    monkeypatch.setattr(communicators, "COMMUNICATOR_BYTES", COMMUNICATOR)
    monkeypatch.setattr(communicators, "ALL_TO_ALL_BYTES", ALL_TO_ALL)


def h100s(count):
    """Nothing is held back, so all that NCCL takes is missed. And nothing can be offloaded."""
    return Cluster.preset("h100-sxm", 1, count).with_device(usable_share=1.0).model_copy(update={"host": None})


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
def test_each_group_that_a_rank_is_in_takes_a_communicators_memory(planner, devices, pins, count):
    cluster, layout = h100s(devices), Layout(microbatches=2, recompute="none", **pins)
    roomy, least = planner.search(cluster, layout), least_bytes(planner, cluster, layout)
    assert least == pytest.approx(roomy.peak_memory_bytes + count * COMMUNICATOR, rel=1e-5)
    assert planner.search(with_bytes(cluster, least), layout).peak_memory_bytes == roomy.peak_memory_bytes
    with pytest.raises(sp.NoPlanFits, match="NCCL's communicators"):
        planner.search(with_bytes(cluster, 0.999 * least), layout)


def test_communicators_that_fit_in_what_is_held_back_are_not_counted_again(planner):
    cluster, layout = h100s(1).with_device(usable_share=0.25), Layout(microbatches=1, recompute="none")
    expected = 4 * planner.search(cluster, layout).peak_memory_bytes
    assert least_bytes(planner, cluster, layout) == pytest.approx(expected, rel=1e-5)


def test_communicators_do_not_take_all_that_is_held_back(planner):
    """The driver and fragmentation need some."""
    layout = Layout(microbatches=1, recompute="none")
    together = planner.search(h100s(1), layout).peak_memory_bytes + COMMUNICATOR
    assert 1.01 * together < least_bytes(planner, h100s(1).with_device(usable_share=0.9), layout) < together / 0.91


def test_blocks_are_recomputed_to_make_room(planner):
    layout = Layout(microbatches=1)
    roomy = planner.search(h100s(1), layout)
    memory_bytes = roomy.peak_memory_bytes + COMMUNICATOR / 2
    tight = planner.search(with_bytes(h100s(1), memory_bytes), layout)
    assert tight.peak_memory_bytes + COMMUNICATOR <= memory_bytes and tight.layout.recompute != "none"


def test_a_cpu_has_none(planner):
    cluster, layout = Cluster.preset("cpu", 1, 2), Layout(dp=2, microbatches=1, zero=0, recompute="none")
    expected = planner.search(cluster, layout).peak_memory_bytes
    assert least_bytes(planner, cluster, layout) == pytest.approx(expected, rel=1e-5)


def test_an_all_to_all_takes_room_too():
    with torch.device("meta"):
        members = {name: torch.nn.Parameter(torch.empty(4096, 4096)) for name in "ab"}
        model = Calling(lambda m, x: ((x * m.a).softmax(-1) * m.b).softmax(-2).square().mean(), **members)
        planner = sp.Planner(model, torch.empty(8, 4096, 4096))
    cluster = h100s(8)
    layout = Layout(tp=8, microbatches=1, recompute="none", shard={"a": 0, "b": 1})
    plan = planner.search(cluster, layout)
    assert "all-to-all" in {each.kind for sharding in plan.stages[0].shardings for each in sharding.collectives}
    memory_bytes = plan.peak_memory_bytes + 2 * COMMUNICATOR + ALL_TO_ALL
    assert planner.search(with_bytes(cluster, 1.001 * memory_bytes), layout).stages == plan.stages
    assert least_bytes(planner, cluster, layout) > 1.01 * (plan.peak_memory_bytes + 2 * COMMUNICATOR)
