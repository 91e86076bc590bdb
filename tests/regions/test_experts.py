"""What the experts' region matches, and that its kernel gives what the model's own operators do."""

import functools

import numpy as np
import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn import functional

import stageplan as sp
from stageplan.regions.experts.dispatch.counts import counts_by_round
from stageplan.regions.experts.products import Groups
from tests.support.compare import Pair, matches, no_warnings
from tests.support.graphs import captured, names
from tests.support.marks import long
from tests.support.models import Calling, randn, tokens
from tests.support.sparse import Mixtures, sparse, sum_by_adding, sum_by_scattering, sum_by_unsorting

X = randn(8, 6, 8)


@pytest.mark.parametrize(
    "settings",
    [
        {"add_up": sum_by_adding},
        long({"add_up": sum_by_scattering}),
        long({"choices": 1}),
        long({"between": lambda hidden: functional.rms_norm(hidden, [16])}),
    ],
)
def test_other_spellings_get_the_region(ranks, settings):
    def case():
        with no_warnings():
            assert matches(functools.partial(Mixtures, 1, **settings), X, sp.Layout(pp=1, dp=2, ep=2)).divided

    ranks(2).run(case)


def dropping_late_slots(results, weights, order):
    return sum_by_unsorting(results * (torch.arange(order.shape[0]) < 1000)[:, None], weights, order)


@pytest.mark.parametrize(
    "settings",
    [
        {"between": lambda hidden: hidden - hidden.mean(0)},
        long({"add_up": dropping_late_slots}),
        long({"add_up": lambda results, *rest: sum_by_unsorting(results.detach(), *rest)}),
        long({"add_up": lambda results, weights, order: sum_by_unsorting(results, weights, order.flip(0))}),
    ],
)
def test_what_only_looks_like_experts_runs_as_it_is(ranks, settings):
    build = functools.partial(Mixtures, 1, **settings)
    assert "experts" not in names(captured(build(), X).graph.operators)

    def case():
        matches(build, X, sp.Layout(pp=1, tp=2, microbatches=1, split_weights=True))

    ranks(2).run(case)


def with_a_teacher(model, x):
    with torch.no_grad():
        wanted = model.teacher.layers(x)
    return (model.student.layers(x) - wanted).square().mean()


@pytest.mark.parametrize("ep", [long(1), 2])
def test_experts_under_no_grad_get_no_gradient(ranks, ep):
    def case():
        with no_warnings():
            Pair(
                lambda: Calling(with_a_teacher, teacher=Mixtures(1), student=Mixtures(1)),
                X,
                sp.Layout(pp=1, dp=2, ep=ep),
            ).step(X)

    ranks(2).run(case)


def skipping_tokens(model, x):
    tokens = x.flatten(0, 1)
    weights, ids = model.sparse.gate(tokens)[1:]
    return model.sparse.experts(tokens, ids.masked_fill(tokens[:, :1] > 0.5, 4), weights).square().mean()


@pytest.mark.parametrize("ep", [long(1), long(2)])
def test_a_slot_whose_id_is_that_of_no_expert_adds_nothing(ranks, ep):
    def build():
        layer = sparse("mixtral", num_hidden_layers=1).model.layers[0].mlp
        layer.experts._is_expert_parallel = True  # transformers then masks such slots
        return Calling(skipping_tokens, sparse=layer)

    def case():
        x = randn(8, 6, 32)
        with no_warnings():
            Pair(build, x, sp.Layout(pp=1, dp=2, ep=ep)).step(x)

    ranks(2).run(case)


@pytest.mark.parametrize("implementation", ["eager", long("batched_mm")])
def test_every_implementation_in_transformers_gets_the_same_graph(implementation):
    model, usual = (
        sparse("mixtral", num_hidden_layers=1, experts_implementation=each) for each in (implementation, None)
    )
    assert captured(model, tokens()).fingerprint == captured(usual, tokens()).fingerprint
    assert model.config._experts_implementation == implementation


def test_the_experts_arithmetic_is_that_of_the_slots():
    planner = sp.Planner(Mixtures(1), X, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    first, router, experts = 2 * 48 * 8 * 8, 2 * 48 * 8 * 4, 2 * (48 * 2) * (8 * 16 + 16 * 8)
    for ep in (1, 4):
        plan = planner.search(sp.Cluster.preset("h100-sxm", 1, 4), sp.Layout(pp=1, dp=4, ep=ep))
        assert plan.model_flops == 2 * first + 3 * (router + experts)  # the input gets no gradient


@pytest.mark.parametrize("waves", [1, 2])
def test_rounds_carry_every_slot_and_overfill_no_rank(waves):
    generator = np.random.default_rng(0)
    for _ in range(50):
        counts, room = generator.integers(40, size=(4, 8)) * (generator.random(8) < 0.5), generator.integers(1, 90, 4)
        rounds = counts_by_round(counts, room, waves)
        assert (rounds.sum(0).reshape(4, 8) == counts).all()
        received = rounds.sum((1, 3))
        kept, loads, senders = received[:waves].sum(0), received.sum(0), 4  # each one's share is rounded down
        assert (kept <= room).all() and np.where(loads <= room, kept == loads, kept > room - senders).all()
        assert (rounds >= 0).all() and (received < -(-room // waves) + senders).all()
    assert (counts_by_round(np.full((4, 4), 8), np.full(4, 40), waves) == 8 // waves).all()


@pytest.mark.parametrize("is_transposed", [False, True])
def test_torchs_grouped_kernel_gives_what_the_loop_does(monkeypatch, is_transposed):
    """A GPU takes that kernel. On a CPU it has the same rules for its arguments."""
    groups, rows, given = Groups(torch.tensor([5, 0, 11]), torch.device("cpu")), randn(16, 8), randn(16, 24, seed=2)
    stack = randn(3, 24, 8).mT if is_transposed else randn(3, 8, 24)

    def products():
        first = groups.stack_gradient(rows, given, stack, None)
        assert first.stride() == stack.stride()
        return (
            groups.times(rows, stack),
            groups.times(given, stack.mT),
            groups.stack_gradient(rows, given, stack, first),
        )

    expected = products()
    monkeypatch.setattr("stageplan.regions.experts.products.has_one_kernel", lambda _: True)
    torch.testing.assert_close(products(), expected)
