"""Costs, against figures worked out by hand."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

import stageplan as sp
from stageplan.cost.collectives import Group
from stageplan.cost.operators import profile
from stageplan.cost.schedule import finish_seconds, least_seconds
from stageplan.sharding.types import Move
from tests.support.graphs import captured
from tests.support.models import llama, randn, tokens


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
def test_an_even_pipeline_takes_microbatches_plus_stages_less_one(schedule):
    assert finish_seconds(schedule, 8, [1] * 4, [2] * 4, [0] * 4) == [33, 31, 29, 27]
    assert least_seconds(8, [3] * 4) == 33
    assert finish_seconds("gpipe", 1, [1, 1], [2, 2], [0, 0.5])[0] == 7


def test_collectives_inside_and_between_nodes():
    cluster = sp.Cluster.preset("h100-sxm", nodes=4, inter_node_gbit=800)
    assert Group.of(cluster, 8, 1).transfer_seconds(Move.ALL_REDUCE, 1e9) == pytest.approx(2 * 7 / 8 / 322)
    # With one member a node, a ring gets an eighth of the node's 100 GB/s; with eight, all of it.
    assert Group.of(cluster, 4, 8).transfer_seconds(Move.ALL_GATHER, 1e9) == pytest.approx(3 / 4 / (12.5 * 0.9))
    assert Group.of(cluster, 32, 1).transfer_seconds(Move.ALL_GATHER, 1e9) == pytest.approx(31 / 32 / (100 * 0.9))


def test_arithmetic_and_saved_tensors_come_from_torch_but_attention_is_fused():
    capture = captured(llama(1), tokens())
    first = {operator.name: operator for operator in reversed(capture.graph.operators)}
    trained, frozen = (profile(first["linear"], [True, weight], capture.sizes) for weight in (True, False))
    assert (trained.forward_flops, trained.backward_flops, trained.saved) == (
        2 * 12 * 32 * 32,
        4 * 12 * 32 * 32,
        {0, 1},
    )
    assert (frozen.backward_flops, frozen.saved) == (trained.forward_flops, {1})
    attention = profile(first["scaled_dot_product_attention"], [True] * 3, capture.sizes)
    assert (attention.forward_flops, attention.own_saved_bytes) == (4 * 12 * 12 * 32 / 2, 4 * 8 * 12)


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
    assert (sharded.parameters, sharded.gathered_weights) == (2 * weights, (2 + 4) * weights + 4 * weights // 2)
    # Each microbatch in flight keeps two inputs and the stage's output. 1F1B has two in flight, and GPipe all four.
    assert (replicated.activations, sharded.activations) == (2 * 3 * activation, 4 * 3 * activation)
    assert replicated.receive_buffers >= 4 * activation
