"""A model with nothing to train is planned for scoring, and two models share a job's memory."""

import copy
import gc
import weakref

import pytest
import torch

import stageplan as sp
from stageplan import Layout
from tests.runtime.test_scoring import log_probabilities
from tests.support.compare import Pair, assert_near, counting_captures, no_warnings
from tests.support.marks import long
from tests.support.models import llama, mlp, randn, tokens

X = randn(8, 4, 8)


def frozen(model):
    return model.requires_grad_(False).eval()


@pytest.mark.parametrize(
    "options",
    [
        {"layout": Layout(pp=2, microbatches=2)},
        long({"layout": Layout(pp=1, dp=2, zero=3)}),
        long({"layout": Layout(pp=1, dp=2, zero=1)}),
        long({"layout": Layout(pp=2, schedule="zbv", microbatches=2)}),
        long({"trials": 2}),
    ],
    ids=str,
)
def test_a_frozen_model_needs_no_loss(ranks, options):
    def case():
        torch.manual_seed(0)
        expected = (model := frozen(mlp(4)))(X)
        with no_warnings():
            parallel = sp.parallelize(model, X, **options)
        with counting_captures() as captures:
            assert_near(parallel.predict(X), expected, "the output")
        assert not captures.called and not model.training
        assert all(stage.memory.optimizer == stage.memory.gradients == 0 for stage in parallel.plan.stages)
        assert "Sequential" in str(parallel.plan) and "Sequential" in parallel.plan.to_html()
        with pytest.raises(sp.InputError, match="no trainable parameter"):
            parallel.step(X)

    ranks(2).run(case)


@pytest.mark.long
@pytest.mark.parametrize(
    "layout",
    [Layout(pp=2, dp=2), Layout(pp=1, dp=2, tp=2, split_weights=True), Layout(pp=1, dp=4, zero=3), Layout(dp=2, cp=2)],
    ids=str,
)
def test_a_reference_scores_rows_of_each_ranks_own_length_beside_a_policy(ranks, layout):
    def case():
        pair, ids = Pair(llama, tokens(), Layout(pp=2, dp=2, microbatches=2)), tokens(8, 16)["input_ids"]
        model = frozen(copy.deepcopy(pair.reference))
        reference = sp.parallelize(model, {"input_ids": ids}, layout=layout)
        own = ids[reference.rows(7), : 16 - 4 * (reference.data_rank % 2)]
        for _ in range(2):
            found = reference.predict({"input_ids": own}, own, fn=log_probabilities, local=True)
            assert_near(found, log_probabilities(pair.reference(own), own).detach(), "its own rows")
            pair.step(tokens())
        assert_near(reference.evaluate(tokens()), pair.reference(**tokens()).loss.detach(), "the loss")

    ranks(4).run(case)


@pytest.mark.long
def test_the_second_model_is_planned_within_what_the_first_leaves(ranks):
    def case():
        def with_memory(memory_bytes):
            share = sp.Cluster.preset("cpu").device.usable_share
            return sp.Cluster.preset("cpu", devices_per_node=2, memory_gib=memory_bytes / share / 2**30)

        def second(cluster):
            return sp.parallelize(mlp(4, 64), x, loss_fn=lambda y, _: y.square().mean(), cluster=cluster)

        x = randn(8, 64, 64)
        (alone := second(with_memory(2**30))).close()
        cluster = with_memory(1.1 * alone.plan.peak_memory_bytes)
        first = sp.parallelize(frozen(mlp(4, 128)), randn(8, 4, 128), cluster=cluster)
        assert first.plan.peak_memory_bytes + alone.plan.peak_memory_bytes > cluster.usable_memory_bytes
        beside = second(cluster)
        assert first.plan.peak_memory_bytes + beside.plan.peak_memory_bytes <= cluster.usable_memory_bytes
        with pytest.raises(sp.NoPlanFits, match="Other models take") as caught:
            second(cluster)
        second(sp.Cluster.preset("cpu", devices_per_node=2, memory_gib=caught.value.least_memory_bytes / 2**30)).close()
        first.close()
        del beside
        assert second(cluster).plan.cluster == cluster

    ranks(2).run(case)


@pytest.mark.parametrize("layout", [Layout(pp=1, dp=2, zero=3), long(Layout(pp=2, microbatches=2))], ids=str)
@pytest.mark.own_captures
def test_the_whole_frozen_weights_are_freed_once_the_ranks_have_their_shards(ranks, layout):
    def case():
        model = llama(2).requires_grad_(False)
        model.lm_head.requires_grad_()
        memory = [weakref.ref(parameter.untyped_storage()) for parameter in model.parameters()]
        parallel = sp.parallelize(model, tokens(), layout=layout)
        gc.collect()
        return sum(each() is not None for each in memory), float(parallel.step(tokens()))

    assert all(kept == 0 and loss > 0 for kept, loss in ranks(2).run(case))
