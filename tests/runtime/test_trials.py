"""Trials choose the plan that runs fastest, and leave no trace."""

import gc
import random
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import stageplan as sp
from stageplan import Layout
from stageplan.api import trials
from stageplan.ir.outputs import Role
from stageplan.runtime import lowered
from stageplan.runtime.runtime import Runtime
from stageplan.weights.files import WeightFiles
from tests.support.command import stageplan
from tests.support.compare import whole_gradients
from tests.support.models import Calling, Layer, llama, randn, tokens

X = randn(8, 8)


def with_state():
    def forward(model, x):
        model.calls += 1
        return model.last(model.dropout(model.first(x))).square().mean()

    torch.manual_seed(0)
    return Calling(forward, first=Layer(), dropout=nn.Dropout(), last=Layer(), calls=torch.tensor(0))


def briefly():
    return mock.patch.object(trials, "_MOST_STEPS", 2)


def in_steps(act):
    """`act(plan, is_alone)` runs before each step."""
    run = Runtime.run

    def acting(runtime, *args, **kwargs):
        act(runtime.mesh.plan, runtime.mesh.job.is_fake)
        return run(runtime, *args, **kwargs)

    return mock.patch.object(Runtime, "run", acting)


def holdings():
    gc.collect()
    tensors = sum(isinstance(each, DTensor) for each in gc.get_objects() if type(each).__name__ == "DTensor")
    return len(dist.distributed_c10d._world.pg_map), tensors


def test_the_fastest_is_kept_and_trains_as_if_it_had_been_given(ranks, tmp_path):
    def case():
        cluster = sp.Cluster.detect()
        plans = sp.Planner(with_state(), X).shortlist(cluster, count=3)
        model, before = with_state(), (torch.get_rng_state(), random.getstate(), holdings())
        threads = set(threading.enumerate())  # those of earlier cases may end meanwhile
        slowed = in_steps(lambda plan, is_alone: is_alone or plan.layout == plans[2].layout or time.sleep(0.3))
        with briefly(), slowed:
            tuned = sp.parallelize(model, X, trials=3, cache=tmp_path)
        assert torch.get_rng_state().equal(before[0]) and random.getstate() == before[1] and model.calls == 0
        plan = tuned.plan
        assert plan.model_copy(update={"trials": []}) == plans[2]
        assert [(each.layout, each.step_seconds) for each in plan.trials] == [(p.layout, p.step_seconds) for p in plans]
        assert plan.trials[0].measured_seconds > 0.3 and "chosen" in str(plan) and "Trials" in plan.to_html()

        given = sp.parallelize(with_state(), X, plan=plan)
        assert tuned.step(X).equal(given.step(X))
        torch.testing.assert_close(whole_gradients(tuned), whole_gradients(given), rtol=0, atol=0)
        tuned.close(), given.close()
        assert holdings() == before[2] and set(threading.enumerate()) <= threads

        with in_steps(lambda *_: pytest.fail("The trials ran again.")):
            assert sp.parallelize(with_state(), X, trials=3, cache=tmp_path).plan == plan
        assert not sp.parallelize(with_state(), X, cache=tmp_path).plan.trials

    ranks(2).run(case)


def test_a_plan_that_does_not_fit_one_rank_is_never_run_together(ranks):
    def case():
        together = []

        def run_out(plan, is_alone):
            together.extend([] if is_alone else [plan.layout])
            if dist.get_rank() == 1 and plan.layout.dp == 2:
                raise torch.OutOfMemoryError

        with briefly(), in_steps(run_out):
            plan = sp.parallelize(with_state(), X, trials=3).plan
            with pytest.raises(sp.NoPlanFits, match="All 2 plans that were tried ran out of memory"):
                sp.parallelize(with_state(), X, trials=2, layout=Layout(dp=2))
        assert {each.layout.dp for each in plan.trials if each.measured_seconds is None} == {2}
        assert {each.dp for each in together} == {plan.layout.dp} == {1} and "out of memory" in str(plan)

    ranks(2).run(case)


def test_made_up_values_never_meet_the_models_own_check(ranks):
    """On a GPU, a check that fails ends the process."""

    def forward(model, x):
        if (model.layer(x) != 8).any():  # as it is with all weights at 1
            raise ValueError("not the true weights")
        return model.layer(x).mean()

    def case():
        x, model = torch.ones(8, 8), Calling(forward, layer=nn.Linear(8, 8, bias=False, device="meta"))
        with briefly(), mock.patch.object(lowered, "passing_checks", wraps=lowered.passing_checks) as checking:
            parallel = sp.parallelize(
                model, x, trials=1, init_fn=lambda each: list(map(nn.init.ones_, each.parameters()))
            )
        assert not any(has_failed(call.args[0]) for call in checking.call_args_list)
        assert parallel.plan.trials[0].measured_seconds and parallel.step(x) == 8
        with pytest.raises(sp.InputError, match="own check fails"):
            parallel.step(2 * x)

    def has_failed(results):
        return any(result for name, result in results.items() if name.role is Role.CHECK)

    ranks(2).run(case)


@pytest.mark.long
def test_a_meta_models_weights_are_read_once(ranks, tmp_path):
    llama(1).save_pretrained(tmp_path)
    example = {"input_ids": torch.full((4, 8), 1000), "labels": torch.empty(4, 8, dtype=torch.long, device="meta")}

    def case():
        with torch.device("meta"):
            model = llama(1)
        with briefly(), mock.patch.object(WeightFiles, "read", autospec=True, side_effect=WeightFiles.read) as read:
            parallel = sp.parallelize(model, example, weights=tmp_path, trials=2, layout=Layout(pp=1))
        assert all(each.measured_seconds for each in parallel.plan.trials)
        assert read.call_count == len(list(parallel.parameters()))
        expected = type(model).from_pretrained(tmp_path)(**tokens(4, 8)).loss.detach()
        torch.testing.assert_close(parallel.step(tokens(4, 8)), expected)

    ranks(2).run(case)


@pytest.mark.parametrize(
    ("options", "message"), [({"trials": -1}, "0 or more"), ({"trials": 2, "plan": "plan.json"}, "Leave out one")]
)
def test_bad_arguments(ranks, options, message):
    def case():
        with pytest.raises(sp.InputError, match=message):
            sp.parallelize(with_state(), X, **options)

    ranks(2).run(case)


@pytest.mark.long
def test_tune_saves_a_plan_with_its_trials(ranks, tmp_path):
    llama(1).config.save_pretrained(tmp_path)

    def case():
        with briefly():
            sizes = "--batch", 4, "--seq-len", 8
            return stageplan("tune", tmp_path, *sizes, "--trials", 2, "--pp", 1, "-o", tmp_path / "plan.json")

    (status, said), other = ranks(2).run(case)
    assert status == 0 and "trials:" in said and other == (0, "")
    plan = sp.Plan.load(tmp_path / "plan.json")
    assert [each.layout.pp for each in plan.trials] == [1, 1]
    assert min(plan.trials, key=lambda each: each.measured_seconds).layout == plan.layout
