"""An offloaded run equals one process, with all else that a plan can choose."""

import functools
from unittest import mock

import pytest
import torch

import stageplan as sp
from stageplan import Layout
from stageplan.plan.schedule import LOOPED, SCHEDULES
from tests.runtime import test_eager_layers
from tests.support import forcing
from tests.support.compare import Pair, assert_near, assert_same_gradients, train_through_checkpoints
from tests.support.marks import long, matrix
from tests.support.models import Tagger, llama, randn, token_loss, tokens
from tests.support.sparse import Mixtures

IDS, LABELS = tokens(16, 4, vocabulary=16).values()


@pytest.mark.parametrize(("schedule", "zero"), matrix(SCHEDULES, range(4), quick=[("zbv", 0)]))
def test_each_schedule_and_zero_level_with_tied_weights(ranks, schedule, zero):
    chunks = 2 if schedule in LOOPED else None
    layout = Layout(pp=2, dp=2, zero=zero, schedule=schedule, chunks=chunks, microbatches=4, offload="all")

    def case():
        pair = Pair(functools.partial(Tagger, layers=4, tied=True), IDS, layout, target=LABELS, loss_fn=token_loss)
        pair.step(IDS, LABELS), pair.step(IDS[:5], LABELS[:5]), pair.evaluate(IDS, LABELS)
        norm = torch.nn.utils.clip_grad_norm_(pair.reference.parameters(), 0.1)
        assert_near(pair.parallel.clip_grad_norm_(0.1), norm, "the norm")
        assert_same_gradients(pair.parallel, pair.reference)

    ranks(4).run(case)


AXES = {"alone": {"dp": 1}, "tp": {"tp": 2, "split_weights": True}, "cp": {"cp": 2}, "dp": {"dp": 2, "zero": 3}}


@pytest.mark.parametrize(
    ("axis", "recompute", "compiled"),
    matrix(AXES, ["none", "selective", "full"], [False], quick=[])
    + matrix(["dp"], ["none", "selective"], [True], quick=[]),
)
def test_each_axis_and_recomputation(ranks, axis, recompute, compiled):
    layout = Layout(pp=1, microbatches=2, recompute=recompute, offload="all", **AXES[axis])

    def case():
        pair = Pair(functools.partial(llama, 2), tokens(), layout, compile=compiled)
        pair.step(tokens()), pair.step(tokens(seed=1))

    ranks(1 if axis == "alone" else 2).run(case)


@pytest.mark.long
@pytest.mark.parametrize("force", [forcing.regathering, forcing.overlapped, forcing.whole_for_a_step])
def test_the_model_axis_own_ways_to_save_memory(ranks, force):
    build = functools.partial(llama, 2)
    plan = force(sp.Planner(build(), tokens()), 2, tp=2, microbatches=2, recompute="none", offload="all")
    ranks(2).run(lambda: Pair(build, tokens(), plan=plan).step(tokens()))


@pytest.mark.parametrize(("dp", "zero"), [long(2, 3), long(4, 0), long(4, 3)])
def test_experts(ranks, dp, zero):
    x, layout = randn(8, 6, 8), Layout(pp=1, dp=dp, ep=2, zero=zero, microbatches=2, offload="all")
    ranks(dp).run(lambda: Pair(functools.partial(Mixtures, shared=8), x, layout).step(x))


@pytest.mark.long
@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
def test_calls(ranks, schedule):
    def case():
        x, layout = randn(8, 6, 8), Layout(pp=2, schedule=schedule, microbatches=2, offload="all")
        pair, rank = Pair(Mixtures, x, layout, called=True), torch.distributed.get_rank()
        (pair.parallel(x.chunk(2)[rank]) + pair.parallel(x[rank : rank + 1])).backward()
        (pair.reference(x) + pair.reference(x[:2])).backward()
        assert_same_gradients(pair.parallel, pair.reference)

    ranks(2).run(case)


@pytest.mark.long
def test_a_run_resumes_with_and_without_it(ranks, tmp_path):
    kinds = [("state", 3), ("none", 2), ("all", 0), ("activations", 0), ("state", 1)]
    layouts = [Layout(pp=1, dp=2, zero=zero, offload=offload) for offload, zero in kinds]
    ranks(2).run(train_through_checkpoints, functools.partial(llama, 2), layouts, tmp_path)


@pytest.mark.parametrize("case", [long("plain"), long("recomputed"), long("frozen layer")])
def test_an_eager_region_that_gathers_its_own_layers(ranks, case):
    def run():
        with mock.patch.dict(test_eager_layers.ZERO_3, offload="all"):
            test_eager_layers.with_own_branches(case)

    ranks(2).run(run)
