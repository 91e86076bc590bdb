"""torchao's float8 layers are split like any other, and match one process. A CPU emulates their kernels."""

import dataclasses
import functools

import pytest
import torch
from torch import nn
from transformers import DataCollatorWithFlattening

import stageplan as sp
from stageplan import Layout
from stageplan.api.trainer.documents import keeps_documents_apart
from tests.support import forcing
from tests.support.apart import torchao
from tests.support.compare import Pair, no_warnings
from tests.support.marks import matrix
from tests.support.models import Calling, fast_links, llama, randn, tokens
from tests.support.trainers import documents

ONE = {"pp": 1, "microbatches": 1}
LAYOUTS = {
    "dp": Layout(**ONE, dp=2, zero=3, recompute="selective"),
    "tp": Layout(**ONE, tp=2, split_weights=True),
    "tp, whole weights": Layout(**ONE, tp=2, shard={"*": None}, split_weights=False, offload="activations"),
    "cp": Layout(**ONE, cp=2, recompute="full"),
}
RECIPES = "tensorwise", "rowwise", "rowwise_with_gw_hp"


def in_float8(recipe, build=lambda: llama(2, attention_bias=True), emulate=True, **changes):
    float8 = torchao("float8")
    config = dataclasses.replace(float8.Float8LinearConfig.from_recipe_name(recipe), emulate=emulate, **changes)
    return float8.convert_to_float8_training(build(), config=config)


def matches(recipe, layout, compile=False, **changes):
    with no_warnings():
        pair = Pair(lambda: in_float8(recipe, **changes), tokens(4, 8), layout, cluster=fast_links(2), compile=compile)
    pair.step(tokens(4, 8)), pair.step(tokens(3, 7))
    return pair.parallel.plan


@pytest.mark.parametrize(("recipe", "layout"), matrix(RECIPES, LAYOUTS, quick=[("tensorwise", "tp")]))
def test_each_axis(ranks, recipe, layout):
    plan, _ = ranks(2).run(matches, recipe, LAYOUTS[layout])
    assert not plan.eager
    assert (plan.stages[0].parameters["model.layers.1.mlp.up_proj.weight"] is not None) == (layout == "tp")


@pytest.mark.long
@pytest.mark.parametrize("recipe", RECIPES[:2])
def test_compiled(ranks, recipe):
    ranks(2).run(matches, recipe, dataclasses.replace(LAYOUTS["tp"], recompute="selective"), compile=True)


@pytest.mark.long
def test_scales_that_are_powers_of_two_allow_microbatches(ranks):
    ranks(2).run(matches, "rowwise", Layout(pp=2, microbatches=4, schedule="zbv"))
    with pytest.raises(sp.LayoutError, match=r"float8_linear.*microbatches=1.*exact_loss=False"):
        sp.Planner(in_float8("tensorwise"), tokens()).search(fast_links(2), Layout(microbatches=2))


@pytest.mark.long
def test_a_recipe_that_cannot_be_split_runs_eagerly(ranks):
    assert ranks(2).run(matches, "rowwise", LAYOUTS["dp"], round_scales_to_power_of_2=False)[0].eager


@pytest.mark.long
def test_weights_that_ask_to_be_gathered_in_float8(ranks):
    ranks(2).run(matches, "tensorwise", LAYOUTS["dp"], enable_fsdp_float8_all_gather=True)


@pytest.mark.long
def test_they_are_predicted_to_gain_only_if_compiled():
    def seconds(convert, compile):
        with torch.device("meta"):
            model = convert(functools.partial(llama, 1, hidden_size=4096, intermediate_size=16384)).bfloat16()
        plan = sp.Planner(model, tokens(8, 2048), compile=compile).search(sp.Cluster.preset("h100-sxm", 1, 1))
        return plan.step_seconds

    real, plain = functools.partial(in_float8, "tensorwise", emulate=False), lambda build: build()
    assert seconds(real, True) < 0.9 * seconds(plain, True) and seconds(real, False) > seconds(plain, False)


@pytest.mark.long
@pytest.mark.parametrize("variant", ["split heads", "gathered keys"])
def test_the_filler_among_positions_does_not_count_for_a_scale(ranks, variant):
    def case():
        with forcing.taking(variant):
            pair = Pair(lambda: in_float8("tensorwise"), tokens(3, 7), LAYOUTS["cp"])
        for seed in range(6):
            pair.step(tokens(3, 7, seed=seed))

    ranks(2).run(case)


def small(model, x):
    return model.a(x).tanh() * 0.2


def selecting(model, x):
    return model.b(small(model, x)[x[..., 0] > 0]).square().mean()


def under_autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return model.b(model.a(x)).float().square().mean()


def with_queries(model, x):
    return (model.a(x) + model.b(model.queries)).square().mean()


def mixing_rows(model, x):
    return model.b(model.a(x) + 9 * x.cumsum(0)).square().mean()


def calling(forward, recipe):
    parts = {"a": nn.Linear(16, 16), "b": nn.Linear(16, 16), "queries": nn.Parameter(torch.randn(4, 16))}
    return in_float8(recipe, lambda: Calling(forward, **parts))


@pytest.mark.long
@pytest.mark.parametrize(
    ("forward", "recipe", "dp"),
    [(selecting, "tensorwise", 2), (under_autocast, "rowwise", 1), (with_queries, "rowwise", 2)],
)
def test_they_match_among_other_code(ranks, forward, recipe, dp):
    x = randn(5, 4, 16)
    ranks(dp).run(lambda: Pair(lambda: calling(forward, recipe), x, Layout(**ONE, dp=dp)).step(x))


@pytest.mark.long
def test_a_scale_for_rows_that_were_mixed_needs_them_on_one_rank():
    with pytest.raises(sp.LayoutError, match="dp=1, microbatches=1"):
        sp.Planner(calling(mixing_rows, "tensorwise"), randn(5, 4, 16)).search(fast_links(2), Layout(dp=2))


@pytest.mark.long
@pytest.mark.own_captures
@pytest.mark.parametrize("recipe", RECIPES[:2])
def test_a_trainer_deals_documents_out_only_if_no_scale_would_see_the_filler(recipe):
    model, flat = in_float8(recipe, lambda: llama(1, use_cache=False)), DataCollatorWithFlattening()(documents(3))
    assert keeps_documents_apart(model, flat) == (recipe == "rowwise")
