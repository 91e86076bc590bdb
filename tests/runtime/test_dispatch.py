"""Each way of sending tokens to their experts matches one process, however they are routed."""

import functools
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import stageplan as sp
from stageplan import Layout
from stageplan.lower.zero_bubble import DeferredGradients
from stageplan.sharding.collectives import Pending
from tests.support import forcing
from tests.support.compare import (
    Pair,
    assert_same_gradients,
    no_warnings,
)
from tests.support.marks import long, matrix
from tests.support.models import randn, tokens
from tests.support.sparse import Mixtures, sparse

X = randn(8, 6, 8)
VARIANTS = ("", "overlapped dispatch", "dispatch in 4 waves", "dispatch by node", "dispatch by node in 4 waves")


@pytest.mark.long
@pytest.mark.parametrize(
    ("variant", "recompute"),
    matrix(VARIANTS, ["none", "selective", "full"], quick=[(VARIANTS[1], "none")]),
)
def test_a_rank_may_get_no_token_or_all_of_them(ranks, variant, recompute):
    plan = forcing.variant(variant, sp.Planner(Mixtures(), X), 2, pp=1, dp=2, ep=2, microbatches=2, recompute=recompute)

    def case():
        for experts, imbalances in [((0, 1), (2, 2)), ((2, 3), (2, 2)), ((0, 3), (2, 1)), ((), None)]:
            with no_warnings():
                pair = Pair(Mixtures, X, plan=plan)
                pair.change(lambda model, experts=experts: model.favour(*experts))
                pair.step(X)
                stats = pair.parallel.stats
                pair.step(X[:3])
                pair.evaluate(X)
            assert imbalances in (None, (stats.expert_imbalance, stats.rank_imbalance))

    ranks(2).run(case)


SHARED = {
    "plain": {"dp": 2, "recompute": "none"},
    "deferring": {"dp": 2, "recompute": "none", "schedule": "zbv"},
    "full": {"dp": 2, "recompute": "full", "zero": 3},
    "keep-attention": {"dp": 2, "recompute": "keep-attention"},
    "selective": {"dp": 2, "recompute": "selective"},
    "with tp": {"tp": 2, "recompute": "none", "split_weights": True},
}


@pytest.mark.parametrize(("variant", "case"), matrix(VARIANTS[::2], SHARED, quick=[("", "plain")]))
def test_shared_experts_run_while_tokens_and_gradients_travel(ranks, variant, case):
    build, pins = functools.partial(Mixtures, shared=32), {"pp": 1, "ep": 2, "microbatches": 1} | SHARED[case]
    plan = forcing.variant(variant, sp.Planner(build(), X), forcing.in_nodes(2, 2), **pins)

    def train():
        pair, travelling, begin, wait = Pair(build, X, plan=plan), set(), Pending.all_to_all, Pending.wait

        def begun(*arguments):
            travelling.add(pending := begin(*arguments))
            return pending

        def waited(pending):
            travelling.discard(pending)
            return wait(pending)

        class Looking(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                if travelling and "gelu" in function.__name__ and args[0].ndim == 3:
                    hidden.add(function.__name__)
                return function(*args, **kwargs or {})

        hidden = set()
        with mock.patch.multiple(Pending, all_to_all=begun, wait=waited), Looking():
            pair.parallel.step(X)
        pair.parallel.zero_grad()
        pair.step(X), pair.step(X[:3])
        if case != "plain":  # which is to be quick
            pair.evaluate(X)
        assert not travelling
        return hidden

    assert ranks(2).run(train)[0] == (set() if case == "selective" else {"gelu.default", "gelu_backward.default"})


@pytest.mark.long
def test_shared_experts_may_be_all_that_trains(ranks):
    def build():
        model = Mixtures(shared=32).requires_grad_(False)
        model.layers[0].shared.requires_grad_()
        return model

    ranks(2).run(lambda: Pair(build, X, Layout(pp=1, dp=2, ep=2, recompute="full")).step(X))


def test_the_search_counts_what_shared_experts_hide():
    def exposed_seconds(shared):
        with torch.device("meta"):
            planner = sp.Planner(Mixtures(2, 1024, hidden=1024, shared=shared), torch.empty(4, 4096, 1024))
        pins = {"pp": 1, "dp": 4, "ep": 4, "zero": 0, "microbatches": 1, "recompute": "none"}
        return forcing.variant("", planner, sp.Cluster.preset("h100-sxm", 4, 1), **pins).stages[0].time.expert_axis

    assert 0.5 < exposed_seconds(2**16) / exposed_seconds(0) < 0.9


NODES = {
    "2 nodes": (2, {"dp": 4, "ep": 4, "zero": 0, "recompute": "none"}),
    "4 nodes": (4, {"dp": 4, "ep": 4, "zero": 3, "recompute": "full"}),
    "with tp": (2, {"dp": 2, "tp": 2, "ep": 4, "zero": 1, "recompute": "selective"}),
    "deferring": (4, {"pp": 2, "dp": 2, "ep": 2, "zero": 1, "schedule": "zbv", "recompute": "none"}),
}


@pytest.mark.parametrize(("variant", "case"), matrix(VARIANTS[3:], NODES, quick=[(VARIANTS[4], "2 nodes")]))
def test_a_dispatch_by_node_matches_however_tokens_are_routed(ranks, variant, case):
    (nodes, pins), build = NODES[case], functools.partial(Mixtures, 4 if case == "deferring" else 2, experts=8)
    plan = forcing.variant(
        variant, sp.Planner(build(), X), forcing.in_nodes(nodes, 4), **{"pp": 1, "microbatches": 2} | pins
    )

    def train():
        for experts in [(), (0, 1), (1, 6)]:
            pair = Pair(build, X, plan=plan)
            pair.change(lambda model, experts=experts: model.favour(*experts))
            pair.step(X), pair.step(X[:3]), pair.evaluate(X)

    ranks(4).run(train)


@pytest.mark.long
@pytest.mark.parametrize("variant", VARIANTS)
def test_ranks_may_have_very_unequal_numbers_of_tokens(ranks, variant):
    """A proxy then gets more than it can keep."""
    plan = forcing.variant(variant, sp.Planner(Mixtures(), X), forcing.in_nodes(2, 4), pp=1, dp=4, ep=4, microbatches=1)

    def case():
        pair, rank = Pair(Mixtures, X, plan=plan), torch.distributed.get_rank()
        rows = [randn(2, length, 8, seed=length) for length in (2, 3, 24, 40)]
        pair.parallel(rows[rank]).backward()
        (sum(map(pair.reference, rows)) / 4).backward()
        assert_same_gradients(pair.parallel, pair.reference)

    ranks(4).run(case)


@pytest.mark.parametrize(("ep", "favoured"), matrix([1, 2], [(), (0, 1)], quick=[(1, ())]))
def test_a_zero_bubble_schedule_defers_the_experts_gradients_unless_they_overflow(ranks, ep, favoured):
    def case():
        layout = Layout(pp=1, dp=ep, ep=ep, zero=0, schedule="zbv", microbatches=1, recompute="none")
        pair, take, have_waited = Pair(Mixtures, X, layout), DeferredGradients.take, []
        pair.change(lambda model: model.favour(*favoured or (0, 3)))

        def looking(deferred):
            have_waited.append(any(len(weights) > 1 for weights, _ in deferred._products))
            return take(deferred)

        with mock.patch.object(DeferredGradients, "take", looking):
            pair.step(X)
        return any(have_waited)

    assert ranks(ep).run(case)[0] == (ep == 1 or not favoured)


@pytest.mark.parametrize("variant", ["dispatch by node in 4 waves", long(""), long("chunked")])
def test_the_plans_kernels_run_also_if_a_fused_projection_stays_in_order(ranks, variant):
    """The graph is then captured again, and sharded anew."""
    build, pins = functools.partial(sparse, "mixtral"), {"pp": 1, "dp": 2, "ep": 2, "microbatches": 1}
    plan = forcing.variant(variant, sp.Planner(build(), tokens()), forcing.in_nodes(2, 2), **pins)

    def case():
        pair = Pair(build, tokens(), plan=plan)
        pair.step(tokens())
        running = pair.parallel._runtime.programs.first.plan
        assert running.subject.graph_fingerprint != plan.subject.graph_fingerprint
        return running.variants

    assert ranks(2).run(case) == [plan.variants] * 2
