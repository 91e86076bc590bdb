"""The model axis's gathers and scatters run beside the linear layers, and give what one process does."""

import functools

import pytest
import torch

import stageplan as sp
from tests.runtime.test_less_memory import BATCH, LAYOUTS, train
from tests.runtime.test_memory import measured_and_estimated
from tests.support import forcing
from tests.support.compare import Pair
from tests.support.marks import matrix
from tests.support.models import fast_links, gpt2, llama, tokens

ALL_LAYOUTS = [*LAYOUTS, {"tp": 2, "cp": 2, "microbatches": 1, "recompute": "keep-attention"}]


@pytest.mark.parametrize(
    ("model", "regathers", "pins"),
    matrix([llama, gpt2], [False, True], ALL_LAYOUTS, quick=[(llama, True, LAYOUTS[0])]),
    ids=lambda each: getattr(each, "__name__", str(each)),
)
def test_training_matches(ranks, tmp_path, model, regathers, pins):
    build, count = functools.partial(model, 2), pins["tp"] * pins.get("dp", 1) * pins.get("pp", 1) * pins.get("cp", 1)
    plan = forcing.overlapped(sp.Planner(build(), BATCH), count, regathers, **pins)
    assert "beside the linear layers" in str(plan)
    ranks(count).run(lambda: train(build, plan, tmp_path).evaluate(BATCH))


def partly_frozen():
    model = llama(2, attention_bias=True)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not any(part in name for part in ("embed", "0.input", "q_proj.weight", "1.mlp.down")))
    return model


@pytest.mark.long
@pytest.mark.parametrize("regathers", [False, True])
def test_frozen_weights_and_inputs(ranks, regathers):
    plan = forcing.overlapped(sp.Planner(partly_frozen(), BATCH), 2, regathers, tp=2, microbatches=1)
    ranks(2).run(lambda: Pair(partly_frozen, BATCH, plan=plan).step(BATCH))


@pytest.mark.long
@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
def test_compiled_blocks_match(ranks, recompute):
    build = functools.partial(llama, 2)
    plan = forcing.overlapped(sp.Planner(build(), BATCH, compile=True), 2, tp=2, microbatches=1, recompute=recompute)

    @torch.compiler.set_stance(force_backend="aot_eager")
    def case():
        (breaks := torch._dynamo.utils.counters["graph_break"]).clear()
        pair = Pair(build, BATCH, plan=plan)
        pair.step(BATCH), pair.step(tokens(8, 7))
        assert not breaks

    ranks(2).run(lambda: case())


@pytest.mark.parametrize(("regathers", "recompute"), matrix([False, True], ["none", "selective", "full"], quick=[]))
def test_memory_is_within_the_prediction(ranks, regathers, recompute):
    batch, build = tokens(2, 1024), functools.partial(llama, 4, hidden_size=64, intermediate_size=224)
    plan = forcing.overlapped(sp.Planner(build(), batch), 2, regathers, tp=2, microbatches=1, recompute=recompute)
    for measured, estimate in ranks(2).run(
        lambda: measured_and_estimated(sp.parallelize(build(), batch, plan=plan), batch)
    ):
        assert 0.98 * measured <= estimate <= 1.25 * measured


def test_it_is_taken_only_where_it_pays():
    planner, layout = sp.Planner(llama(2), BATCH), sp.Layout(tp=2, microbatches=1, split_weights=True)
    slow = forcing.hidden_links(2)
    hidden, plain, fast = (
        planner.search(each, layout) for each in (slow, slow.with_device(overlap=0.0), fast_links(2))
    )
    assert [any(own.overlapped for own in each.stages[0].shardings) for each in (hidden, plain, fast)] == [
        True,
        False,
        False,
    ]
    assert hidden.stages[0].time.model_axis < plain.stages[0].time.model_axis / 2
