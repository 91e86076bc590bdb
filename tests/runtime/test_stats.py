"""What a plan and a step say of their speed."""

import contextlib
import io
import itertools
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy

import stageplan as sp
from stageplan import Layout
from stageplan.runtime import runtime
from tests.support.compare import no_warnings
from tests.support.models import llama, mlp, randn, tokens


def llama_flops(rows, length, layers=2):
    """Each weight is multiplied and added once for each token forward, and twice backward."""
    weights = layers * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48) + 32 * 96
    attention = layers * 2 * (2 * length * 32) // 2
    return 3 * rows * length * (2 * weights + attention)


def steps_that_take(*seconds):
    clock = itertools.accumulate(itertools.cycle(seconds), initial=0)
    return mock.patch.object(runtime, "time", SimpleNamespace(perf_counter=lambda: next(clock)))


def test_a_plans_flops_and_mfu():
    planner = sp.Planner(llama(2), tokens(8, 16), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    h100 = sp.Cluster.preset("h100-sxm", devices_per_node=2)
    plan = planner.search(h100, Layout(dp=2, microbatches=2, recompute="full"))
    assert plan.model_flops == llama_flops(8, 16)
    assert plan.mfu == pytest.approx(plan.model_flops / plan.step_seconds / (2 * 989e12))
    for shown in (str(plan), plan.to_html()):
        assert all(words in shown for words in ("tokens a second", "MFU", "2 on a device"))

    unknown = h100.model_copy(update={"device": h100.device.model_copy(update={"peak_tflops_16_bit": None})})
    plan = planner.search(unknown, Layout(dp=2))
    assert plan.mfu == pytest.approx(plan.model_flops / plan.step_seconds / (2 * 713e12))


@pytest.mark.long
def test_stats_follow_the_batches_and_leave_out_first_steps_and_evaluations(ranks):
    def case():
        parallel = sp.parallelize(llama(2), tokens(8, 16), layout=Layout(dp=2, microbatches=2, zero=0))
        assert parallel.stats.step_seconds is parallel.stats.peak_memory_bytes is None
        with steps_that_take(60, 1, 30, 30, 60, 3):
            for call, length in (("step", 16), ("step", 16), ("step", 16), ("evaluate", 16), *[("step", 8)] * 3):
                getattr(parallel, call)(tokens(8, length))
        return parallel.stats

    for stats in ranks(2).run(case):
        assert (stats.step_seconds, stats.tokens_per_second) == (2, 8 * (16 + 8) / 4)
        assert stats.mfu == pytest.approx((llama_flops(8, 16) + llama_flops(8, 8)) / 4 / (2 * 0.08e12))


def test_steps_that_stay_far_slower_than_predicted_get_one_warning(ranks):
    def case():
        x = randn(6, 8)
        parallel = sp.parallelize(mlp(1), x, loss_fn=lambda output, _: output.mean())
        with no_warnings(), steps_that_take(1, 1, 1, parallel.plan.step_seconds):
            for _ in range(20):
                parallel.step(x)
        with pytest.warns(UserWarning, match="stageplan tune") as caught, steps_that_take(1):
            for _ in range(30):
                parallel.step(x)
        assert len(caught) == 1 and parallel.stats.tokens_per_second == 6
        assert "rows a second" in str(parallel.plan)

    ranks(1).run(case)


def test_cpu_ranks_that_share_cores_may_be_so_much_slower(ranks):
    def case():
        x = randn(6, 8)
        parallel = sp.parallelize(mlp(1), x, loss_fn=lambda output, _: output.mean(), layout=Layout(dp=2))
        with steps_that_take(3 * parallel.plan.step_seconds + 0.02):
            with mock.patch("os.cpu_count", return_value=1), no_warnings():
                for _ in range(12):
                    parallel.step(x)
            with mock.patch("os.cpu_count", return_value=2), pytest.warns(UserWarning, match="stageplan tune"):
                parallel.step(x)

    ranks(2).run(case)


def test_a_profile_has_named_ranges(ranks):
    def case():
        layout = Layout(cuts=["model.layers.1"], tp=2, microbatches=2, schedule="1f1b", split_weights=True)
        parallel = sp.parallelize(llama(2), tokens(), layout=layout)
        with mock.patch("stageplan.profiling.record_function", side_effect=AssertionError):
            parallel.step(tokens())
        with torch.profiler.profile() as profile:
            parallel.step(tokens())
        return {each.key: each.count for each in profile.key_averages() if each.key.startswith("stageplan")}

    for rank, counts in enumerate(ranks(4).run(case)):
        stage = rank // 2
        for number, phase in itertools.product((0, 1), ("forward", "backward")):
            assert counts[f"stageplan: stage {stage}, microbatch {number}, {phase}"] == 1
        block = f"stageplan: block model.layers.{stage}"
        assert counts[block] == counts[f"{block}, backward"] == 2
        assert counts["stageplan: gradient sums"] == 1
        assert counts.keys() & {"stageplan: all-reduce", "stageplan: reduce-scatter"}


def test_rank_0_says_what_a_long_wait_is_for(ranks):
    def case():
        class AtOnce(threading.Timer):
            def start(self):
                self.function(*self.args)

        with mock.patch("threading.Timer", AtOnce), contextlib.redirect_stderr(io.StringIO()) as said:
            parallel = sp.parallelize(mlp(1), randn(4, 8), loss_fn=lambda y, _: y.sum(), layout=sp.Layout(dp=2))
            for _ in range(2):
                parallel.step(randn(4, 8))
        return said.getvalue()

    first, second = ranks(2).run(case)
    assert all(
        first.count(f"stageplan: {words}") == 1 for words in ("searching", "giving each", "running the first step")
    )
    assert first.startswith("stageplan: capturing the model ...") and not second
