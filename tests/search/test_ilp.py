"""The ILP's optimum equals brute force on small graphs."""

import dataclasses
import itertools
from collections import Counter

import pytest
import torch
from torch import nn

import stageplan as sp
from stageplan.search.context import SubmeshConfig
from stageplan.search.inner.ilp import fastest
from stageplan.search.inner.problem import Answer
from stageplan.search.inner.stage import StageProblem, StageSpec
from tests.support.marks import long
from tests.support.models import fast_links, llama, tokens


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(256, 1024, bias=False), nn.Linear(1024, 256, bias=False)

    def forward(self, x):
        return self.down(self.up(x).relu())


class Fork(nn.Module):
    """Two operators share their input, and so may share its conversion."""

    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(256, 256, bias=False), nn.Linear(256, 256, bias=False)

    def forward(self, x):
        return self.left(x) * self.right(x)


def middle_stage(layer, shape, cluster, zero):
    with torch.device("meta"):
        model = nn.Sequential(*(layer() for _ in range(5)))
    planner = sp.Planner(model, torch.empty(shape, device="meta"), loss_fn=lambda output, _: output.mean())
    context = planner._example.context(cluster, sp.Layout())
    problem = StageProblem(
        context, StageSpec(range(1, 4), SubmeshConfig(2, 2, shape[0], zero, 2 if zero else 1))
    ).problem
    return dataclasses.replace(problem, microbatches=4, in_flight=3)


def every_score(problem):
    mixes = [list(map(Counter, itertools.combinations_with_replacement(p.levels, p.count))) for p in problem.groups]
    for picks in itertools.product(*problem.allowed):
        for levels in itertools.product(*mixes):
            if not (score := problem.score(Answer(picks, levels))):
                break
            yield score


@pytest.mark.parametrize(
    ("layer", "shape", "cluster", "zero"),
    [
        (Pair, (2048, 256), sp.Cluster.preset("h100-sxm"), 3),
        long(Pair, (16, 256), fast_links(8), 0),
        long(Fork, (512, 256), sp.Cluster.preset("cpu"), 1),
    ],
)
def test_the_optimum_equals_brute_force_under_every_memory_limit(layer, shape, cluster, zero):
    problem = middle_stage(layer, shape, cluster, zero)
    scores = sorted(set(every_score(problem)))
    least_bytes = min(memory for _, memory in scores)
    assert fastest(problem, least_bytes - 100) is None

    optima = set()
    for limit in [None, *(int(least_bytes + 100 + (scores[0][1] - least_bytes) * step / 6) for step in range(6))]:
        found_seconds, found_bytes = problem.score(fastest(problem, limit))
        best = min(seconds for seconds, memory in scores if limit is None or memory <= limit)
        assert found_seconds == pytest.approx(best, rel=2e-6)
        assert limit is None or found_bytes <= limit
        optima.add(best)
    assert len(optima) > 1


def test_the_ilp_finds_megatron_without_being_told():
    with torch.device("meta"):
        model = llama(3, hidden_size=4096, intermediate_size=14336, num_attention_heads=32, num_key_value_heads=8)
    planner = sp.Planner(model, tokens(1, 512))
    (stage,) = planner.search(sp.Cluster.preset("h100-sxm"), sp.Layout(tp=8)).stages
    dims = {
        name.split(".")[-2]: dim for name, dim in stage.parameters.items() if "layers.1." in name and "proj" in name
    }
    assert dims == {"q_proj": 0, "k_proj": 0, "v_proj": 0, "o_proj": 1, "gate_proj": 0, "up_proj": 0, "down_proj": 1}
    collectives = stage.shardings[stage.blocks[2].sharding].collectives
    # Two all-reduces each way, or their halves. Query, key and value share one.
    assert sum(2 if collective.kind == "all-reduce" else 1 for collective in collectives) == 8
    assert len(stage.shardings) == 3


def test_the_limit_on_nodes_ends_a_search_without_an_error(monkeypatch):
    problem = middle_stage(Pair, (2048, 256), sp.Cluster.preset("h100-sxm"), 3)
    limit = 0.9 * problem.score(fastest(problem))[1]
    assert problem.score(fastest(problem, limit))[1] <= limit
    monkeypatch.setattr("stageplan.search.inner.linear._MOST_NODES", 0)
    assert fastest(problem, limit) is None  # it has had no node in which to find one
