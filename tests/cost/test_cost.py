"""Costs, against figures worked out by hand."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

import stageplan as sp
from stageplan.cluster.cluster import InterNode, IntraNode, Link
from stageplan.cost.collectives import Group
from stageplan.cost.pricing import tiled_flops
from stageplan.plan.schedule import Schedule
from stageplan.plan.timeline import Timeline
from stageplan.sharding.types import Move
from tests.support.models import randn


def even_pipeline(name, submeshes, chunks, microbatches, weight=0.0, send=0.0):
    """The seconds of a step in which each submesh takes 1 for a forward and 2 for a backward."""
    times = {"forward_seconds": 1 / chunks, "backward_seconds": 2 / chunks, "weight_seconds": weight / chunks}
    stage = SimpleNamespace(**times, send_seconds=send, opening_seconds=0, update_seconds=0)
    return Timeline(Schedule(name, microbatches, submeshes, chunks)).simulate([stage] * submeshes * chunks, 1.0)


def test_idle_time_is_what_the_schedules_papers_derive():
    work = 8 * 3
    assert even_pipeline("gpipe", 4, 1, 8) == even_pipeline("1f1b", 4, 1, 8) == work + 3 * 3
    assert even_pipeline("interleaved-1f1b", 4, 2, 8) == even_pipeline("looped-bfs", 4, 2, 8) == work + 3 * 3 / 2
    assert even_pipeline("interleaved-zero-bubble", 4, 1, 8, weight=1) == work + 3 * 1
    assert even_pipeline("zbv", 4, 2, 8, weight=1) == work + 3 / 2  # the last submesh waits for its first input
    assert even_pipeline("gpipe", 2, 1, 1, send=0.5) == 7
    assert even_pipeline("gpipe", 2, 1, 4, send=10) == 2 * 4 * 10 + 6  # a link carries one send at a time


def test_what_is_in_flight():
    assert Timeline(Schedule("1f1b", 8, 4)).in_flight.tolist() == [[4], [3], [2], [1]]
    assert Timeline(Schedule("gpipe", 8, 4)).in_flight.tolist() == [[8]] * 4
    assert Timeline(Schedule("zbv", 8, 4, 2)).in_flight.tolist() == [[7, 1], [6, 2], [5, 3], [4, 4]]


def test_small_and_ragged_matrices_waste_part_of_a_gpu():
    def spent(rows, columns, inner=4096, device="a100-80gb"):
        """Over the arithmetic that the product needs."""
        flops = 2 * rows * columns * inner
        return tiled_flops(sp.Cluster.preset(device).device, flops, (rows, columns)) / flops

    # The device's rate was measured on products of these sizes.
    assert spent(16_384, 16_384) == spent(4096, 4096) == 1 < spent(1024, 1024, inner=128)
    # One column more begins a new tile, which takes as long as a full one.
    assert 129 * spent(16_384, 129) == pytest.approx(256 * spent(16_384, 256))
    assert 128 * spent(16_384, 128) < 0.75 * 129 * spent(16_384, 129)
    # One tile keeps one of the 108 multiprocessors busy, unless its sum is long enough to be shared out.
    assert spent(128, 128, inner=128) > 100
    assert spent(128, 128, inner=2**20) < 3
    assert spent(128, 129, device="cpu") == 1


def ring_seconds(ranks, laps, whole_bytes, bytes_per_second):
    """Follows a ring hop by hop: each rank hands on the part that it got last, until all have all."""
    held, hops = [[rank] for rank in range(ranks)], 0
    while len(set(held[0])) < ranks:
        held = [[*own, held[rank - 1][-1]] for rank, own in enumerate(held)]
        hops += 1
    return laps * hops * whole_bytes / ranks / bytes_per_second


@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize(("move", "laps"), [(Move.ALL_GATHER, 1), (Move.REDUCE_SCATTER, 1), (Move.ALL_REDUCE, 2)])
def test_a_collective_inside_a_node_takes_as_long_as_a_ring(ranks, move, laps):
    links = IntraNode(gbytes_per_second=50, latency_microseconds=0)
    cluster = sp.Cluster.preset("h100-sxm").model_copy(update={"intra_node": links})
    assert Group.of(cluster, ranks, 1).seconds(move, 1e9) == pytest.approx(ring_seconds(ranks, laps, 1e9, 50e9))


def test_between_nodes_a_ring_gets_its_members_shares_of_the_network_and_waits_at_each_hop():
    cluster = sp.Cluster.preset("h100-sxm", nodes=32, inter_node_gbit=800)
    for ranks, stride, nominal, slowdown in ((4, 8, 100e9 / 8, 1), (32, 1, 100e9, 1), (256, 1, 100e9, 1.4)):
        ideal = ring_seconds(ranks, 1, 1e9, 0.9 * nominal / slowdown)
        assert Group.of(cluster, ranks, stride).transfer_seconds(Move.ALL_GATHER, 1e9) == pytest.approx(ideal)

    wide, narrow = Group.of(cluster, 256, 1), Group.of(cluster, 16, 1)
    assert wide.startup_seconds(Move.ALL_GATHER) == pytest.approx((31 * 20 + 224 * 5.2) / 2 * 1e-6)
    assert wide.startup_seconds(Move.ALL_REDUCE) == pytest.approx(2 * narrow.startup_seconds(Move.ALL_REDUCE))  # a tree


def test_a_network_that_was_measured_on_some_nodes_is_faster_on_fewer_and_slower_on_more():
    measured = {"all-gather": Link(ranks=16, gbytes_per_second=80, latency_microseconds=150)}
    network = InterNode(gbit_per_node=800, latency_microseconds=20, measured=measured, congestion=1)
    cluster = sp.Cluster.preset("h100-sxm", nodes=32).model_copy(update={"inter_node": network})
    links = [Group.of(cluster, nodes, 8).links["all-gather"] for nodes in (8, 16, 32)]
    assert links == [pytest.approx(each) for each in ((70e-6, 20e9), (150e-6, 10e9), (310e-6, 20e9 / 3))]


def test_the_host_sets_the_pace_of_small_operators_and_not_of_large_ones():
    h100 = sp.Cluster.preset("h100-sxm", devices_per_node=1)

    def forward_seconds(width, dispatch_microseconds):
        with torch.device("meta"):
            model, x = nn.Sequential(*(nn.Linear(width, width) for _ in range(10))), torch.empty(width, width)
        device = h100.device.model_copy(update={"dispatch_microseconds": dispatch_microseconds})
        planner = sp.Planner(model, x, loss_fn=lambda output, _: output.sum())
        plan = planner.search(h100.model_copy(update={"device": device}), sp.Layout(microbatches=1))
        return plan.stages[0].forward_seconds

    assert 10 * 100e-6 < forward_seconds(8, 100) < 20 * 100e-6  # ten products, and a few operators for the loss
    assert forward_seconds(8192, 100) == pytest.approx(forward_seconds(8192, 0), rel=0.01)


def test_memory_by_kind():
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4)))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    planner = sp.Planner(model, randn(32, 64), loss_fn=lambda output, _: output.sum(), mp_policy=policy)

    def first_stage(**pins):
        layout = sp.Layout(cuts=["2"], dp=2, microbatches=4, recompute="none", **pins)
        return planner.search(sp.Cluster.preset("cpu", 1, 4), layout).stages[0].memory

    weights, activation = 2 * 64 * 64, 4 * 64 * 2
    replicated, sharded = first_stage(zero=0, schedule="1f1b"), first_stage(zero=1, schedule="gpipe")
    assert (replicated.parameters, replicated.gradients, replicated.optimizer) == (
        4 * weights,
        4 * weights,
        8 * weights,
    )
    assert replicated.gathered_weights == 2 * weights  # the bfloat16 copies
    assert (sharded.parameters, sharded.gathered_weights) == (2 * weights, (2 + 4) * weights)
    # Each microbatch in flight keeps two inputs and the stage's output. 1F1B has two in flight, and GPipe all four.
    assert replicated.activations == 2 * 3 * activation
    assert first_stage(zero=0, schedule="gpipe").activations == 4 * 3 * activation
    # ZeRO-1's whole gradients outweigh a microbatch here, so it is fullest once the first backward has made them.
    assert sharded.activations == 3 * 3 * activation
    assert replicated.receive_buffers >= 4 * activation
