"""Calls under every layout, with each rank's own rows and lengths."""

import functools

import pytest
import torch
import torch.distributed as dist

import stageplan as sp
from stageplan.plan.schedule import LOOPED, SCHEDULES
from tests.support import eager
from tests.support.calls import CalledPair, of_logits, own_tokens
from tests.support.marks import few_by_default, long, matrix
from tests.support.models import fast_links, gpt2, llama, mlp, randn, tokens
from tests.support.sparse import Mixtures

LAYOUTS = {
    "dp": (2, {"dp": 2, "zero": 0, "microbatches": 1}),
    "zero-1": (2, {"dp": 2, "zero": 1, "microbatches": 1}),
    "zero-2 in pieces": (2, {"dp": 2, "zero": 2, "microbatches": 2, "schedule": "1f1b"}),
    "zero-3": (2, {"dp": 2, "zero": 3, "microbatches": 1, "recompute": "full"}),
    "tp": (2, {"tp": 2, "split_weights": True}),
    "tp in one piece": (2, {"tp": 2, "microbatches": 1, "split_weights": True}),
    "cp": (2, {"cp": 2, "pp": 1}),
    "1f1b": (2, {"pp": 2, "schedule": "1f1b", "microbatches": 4}),
    "gpipe": (2, {"pp": 2, "schedule": "gpipe", "microbatches": 2}),
    "searched": (2, {}),
    "pp × zero-3": (4, {"pp": 2, "dp": 2, "zero": 3, "schedule": "1f1b", "microbatches": 2}),
    "pp × zero-1": (4, {"pp": 2, "dp": 2, "zero": 1, "schedule": "gpipe", "microbatches": 4}),
    "pp × tp": (4, {"pp": 2, "tp": 2, "schedule": "1f1b", "split_weights": True}),
    "unequal stages": (4, {"pp": 2, "tp": [2, 1], "microbatches": 2, "schedule": "1f1b"}),
    "hsdp": (4, {"dp": 4, "zero": 3, "shard_group": 2}),
    "cp × tp": (4, {"pp": 1, "cp": 2, "tp": 2, "split_weights": True}),
}


def train(build, layout, **options):
    pair = CalledPair(build, tokens(12), layout, cluster=fast_links(dist.get_world_size()), **options)
    for seed in range(2):
        pair.step(lambda model, rank, seed=seed: of_logits(model(**own_tokens(rank, seed))))
    pair.assert_same_outputs(own_tokens(dist.get_rank()) | {"use_cache": False})


@pytest.mark.parametrize("name", few_by_default(LAYOUTS, "pp × zero-3"))
def test_each_layout(ranks, name):
    count, pins = LAYOUTS[name]
    ranks(count).run(train, functools.partial(llama, 2), sp.Layout(**pins))


@pytest.mark.parametrize(("schedule", "zero"), matrix(SCHEDULES, [0, 1], quick=[]))
def test_each_schedule_with_tied_weights(ranks, schedule, zero):
    layout = sp.Layout(
        pp=2, dp=2, zero=zero, schedule=schedule, chunks=2 if schedule in LOOPED else None, microbatches=4
    )
    ranks(4).run(train, gpt2, layout)


@pytest.mark.parametrize("name", [long("1f1b"), long("tp"), long("zero-3")])
def test_a_plan_for_steps_serves_calls_too(ranks, name):
    ranks(2).run(train, functools.partial(llama, 2), sp.Layout(**LAYOUTS[name][1]), called=False)


@pytest.mark.long
def test_compiled_blocks(ranks):
    ranks(2).run(train, functools.partial(llama, 2), sp.Layout(pp=2, microbatches=2), compile=True)


@pytest.mark.long
@pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])
def test_experts(ranks, schedule):
    def case():
        layout = sp.Layout(pp=1, dp=2, ep=2, microbatches=2, schedule=schedule)
        pair = CalledPair(Mixtures, randn(8, 6, 8), layout)
        pair.step(lambda model, rank: model(randn(3 + rank, 6 - rank, 8, seed=rank)))

    ranks(2).run(case)


@pytest.mark.parametrize("name", few_by_default(["1f1b", "zero-3", "gpipe", "tp"], "1f1b"))
def test_an_eager_region_runs_again_as_it_was_at_the_call(ranks, name):
    def scaled_where_large(module, x):
        return module.linear(x) * (module.factor if x.abs().max().item() > 0 else 1)

    def loss_of(model, rank, part):
        part.factor = 2.0
        output = model(eager.rows(2 + rank, 6 - rank, seed=rank)[0])
        part.factor = 5.0
        return output.square().mean()

    def case():
        torch.manual_seed(0)
        part = eager.Part(scaled_where_large, factor=2.0)
        pair = CalledPair(lambda: eager.between_layers(part), eager.rows()[0], sp.Layout(**LAYOUTS[name][1]))
        assert pair.parallel.plan.eager
        pair.step(lambda model, rank: loss_of(model, rank, part if model is pair.parallel else model[1]))
        assert part.factor == 5.0

    ranks(2).run(case)


def test_a_plan_says_why_a_call_runs_forward_twice():
    planner = sp.Planner(mlp(), randn(8, 5, 8), called=True)
    text = str(planner.search(fast_links(2), sp.Layout(pp=2, schedule="1f1b", microbatches=4)))
    assert "a call returns before its backward" in text and "exact_loss" not in text
