"""Every rank of a layout on the pretend accelerator: none waits on the host, and their calls fit together."""

import contextlib
import functools
import random

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy

import stageplan as sp
from stageplan.plan.schedule import LOOPED, SCHEDULES
from tests.accelerator.device import NAME
from tests.accelerator.job import run_all, run_rank
from tests.accelerator.replay import communicators, replay
from tests.models.test_float8 import in_float8
from tests.support import eager, forcing
from tests.support.families import padded_tokens
from tests.support.kernels import installed
from tests.support.marks import long, matrix
from tests.support.models import Tagger, fast_links, llama, randn, token_loss, tokens
from tests.support.scans import packed, scanning
from tests.support.sparse import Mixtures

IDS, LABELS = tokens(16, 4, vocabulary=16).values()


def tagger(layers=2, tied=True, frozen=()):
    model = Tagger(layers=layers, tied=tied)
    for name in frozen:
        model.get_submodule(name).requires_grad_(False)
    return model


def layout_of(schedule, pp, **pins):
    chunks = 2 if schedule in LOOPED else None
    return sp.Layout(pp=pp, schedule=schedule, chunks=chunks, **{"microbatches": 2 * pp, "recompute": "none"} | pins)


def check(runs, waits=0):
    replay([run.calls for run in runs])
    for run in runs:
        assert len(run.waits) == waits, run.waits
        assert {each for each in communicators(run.calls) if "pair" in each} <= run.connected


def check_tagger(accelerator, ranks, layout, **settings):
    build = functools.partial(tagger, **settings)
    check(runs := accelerator(run_all, ranks, build, IDS, LABELS, loss_fn=token_loss, layout=layout))
    # So small a model needs no memory but its communicators'.
    with pytest.raises(sp.NoPlanFits) as raised:
        gpus = sp.Cluster.preset("h100-sxm", 1, ranks, memory_gib=0.1)
        sp.Planner(build(), IDS, LABELS, token_loss).search(gpus, runs[0].plan.layout)
    assert round(0.95 * raised.value.least_memory_bytes / 0.6e9) == max(len(communicators(run.calls)) for run in runs)


@pytest.mark.parametrize(("schedule", "zero"), matrix(SCHEDULES, range(4), quick=[("zbv", 1)]))
def test_each_schedule_and_zero_level_with_tied_weights(accelerator, schedule, zero):
    check_tagger(accelerator, 4, layout_of(schedule, 2, dp=2, zero=zero))


@pytest.mark.parametrize(("schedule", "pp"), matrix(SCHEDULES, [2, 4], quick=[("dualpipe-v", 2)]))
def test_a_frozen_first_stage_gets_no_gradients_back(accelerator, schedule, pp):
    layout = layout_of(schedule, pp, zero=0)
    check_tagger(accelerator, pp, layout, layers=2 * pp - 2, tied=False, frozen=["embedding"])


@pytest.mark.parametrize("seed", [0, *map(long, range(1, 12))])
def test_a_random_table(accelerator, seed):
    draw = random.Random(seed)
    pp, dp = draw.choice([(3, 1), (2, 2), (4, 1)]) if seed else (2, 1)
    layout = layout_of(draw.choice(["gpipe", "looped-bfs", "zbv"]), pp, dp=dp, zero=draw.randrange(4), microbatches=3)
    build = functools.partial(tagger, 2 * pp - 2, tied=False, frozen=draw.choice([(), ["embedding"]]))
    plan = forcing.with_a_random_table(
        sp.Planner(build(), IDS, LABELS, token_loss).search(fast_links(pp * dp), layout), draw
    )
    check(
        [
            accelerator(run_rank, rank, pp * dp, build, IDS, LABELS, loss_fn=token_loss, plan=plan)
            for rank in range(pp * dp)
        ]
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("regathers", "pins"),
    [
        (True, {"pp": 1}),
        long(False, {"pp": 2, "schedule": "zbv", "zero": 0}),
        long(False, {"pp": 1, "recompute": "selective"}),
    ],
)
def test_conversions_beside_linear_layers(accelerator, regathers, pins):
    build, ranks = functools.partial(llama, 2), 2 * pins["pp"]
    plan = forcing.overlapped(sp.Planner(build(), tokens()), ranks, regathers, tp=2, microbatches=2, **pins)
    check([accelerator(run_rank, rank, ranks, build, tokens(), plan=plan) for rank in range(ranks)])


@pytest.mark.long
@pytest.mark.parametrize(("schedule", "zero"), [("1f1b", 3), ("zbv", 0)])
def test_only_an_eager_regions_own_python_waits_on_the_host(accelerator, schedule, zero):
    def build():
        return eager.between_layers(eager.Part(eager.writing_its_argument))

    layout = layout_of(schedule, 2, dp=2, zero=zero)
    runs = accelerator(run_all, 4, build, *eager.rows(), loss_fn=eager.mse, layout=layout)
    replay([run.calls for run in runs])
    assert {len(run.waits) > 0 for run in runs} == {False, True}


@pytest.mark.long
@pytest.mark.parametrize("recompute", ["none", "full"])
def test_ranks_gather_a_regions_layers_in_one_order_whichever_they_call(accelerator, recompute):
    (x, y), counts = eager.rows(), torch.tensor([[1, 0, 0]] * 4 + [[0, 1, 1]] * 4)
    layout = sp.Layout(dp=2, zero=3, microbatches=2, recompute=recompute)
    runs = accelerator(run_all, 2, eager.Repeating, (x, counts), y, loss_fn=eager.mse, layout=layout)
    replay([run.calls for run in runs])


def scanning_rank(rank, family, batch, has_kernels, plan):
    build = functools.partial(scanning, family)
    with installed(build(), NAME) if has_kernels else contextlib.nullcontext():
        return run_rank(rank, plan.cluster.devices, build, batch, plan=plan)


@pytest.mark.long
@pytest.mark.own_captures
@pytest.mark.parametrize(("family", "has_kernels"), [("qwen3_5_text", True), ("mamba2", True), ("jamba", False)])
def test_scans_of_packed_rows_on_a_context_and_a_model_axis(accelerator, family, has_kernels):
    batch, layout = packed([5, 7], [3, 9]), sp.Layout(pp=1, cp=2, tp=2, microbatches=2, split_weights=True)
    plan = sp.Planner(scanning(family), batch).search(fast_links(4), layout)
    check([accelerator(scanning_rank, rank, family, batch, has_kernels, plan) for rank in range(4)])


@pytest.mark.long
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("pp", [3, 4])
def test_longer_pipelines(accelerator, schedule, pp):
    check_tagger(accelerator, pp, layout_of(schedule, pp, zero=0), layers=6)


@pytest.mark.long
@pytest.mark.parametrize(("schedule", "zero"), [("1f1b", 1), ("interleaved-1f1b", 2), ("zbv", 3)])
def test_hsdp(accelerator, schedule, zero):
    check_tagger(accelerator, 8, layout_of(schedule, 2, dp=4, zero=zero, shard_group=2))


@pytest.mark.long
@pytest.mark.parametrize(("schedule", "zero"), [("1f1b", 0), ("gpipe", 3), ("looped-bfs", 1), ("dualpipe-v", 2)])
def test_unequal_tp(accelerator, schedule, zero):
    layout = layout_of(schedule, 2, dp=[4, 2], tp=[1, 2], zero=zero, split_weights=True)
    check_tagger(accelerator, 8, layout, tied=False)


@pytest.mark.parametrize(
    ("schedule", "pp", "zero", "recompute"), [long("1f1b", 4, 3, "selective"), long("zbv", 2, 1, "none")]
)
def test_a_llama_in_bfloat16_on_all_three_axes(accelerator, schedule, pp, zero, recompute):
    layout = layout_of(schedule, pp, dp=2, tp=2, zero=zero, recompute=recompute, split_weights=True)
    build, policy = functools.partial(llama, 4, tie_word_embeddings=True), MixedPrecisionPolicy(torch.bfloat16)
    check(accelerator(run_all, 4 * pp, build, tokens(16), layout=layout, mp_policy=policy))


@pytest.mark.parametrize("force", [long(forcing.regathering), forcing.whole_for_a_step])
@pytest.mark.long
def test_the_choices_that_save_memory(accelerator, force):
    pins = {"dp": 2, "tp": 2, "zero": 1, "microbatches": 2, "recompute": "none"}
    plan = force(sp.Planner(tagger(), IDS, LABELS, token_loss), 4, **pins)
    check([accelerator(run_rank, rank, 4, tagger, IDS, LABELS, loss_fn=token_loss, plan=plan) for rank in range(4)])


@pytest.mark.parametrize(
    ("variant", "pins"),
    [
        ("gathered keys", {"pp": 1, "zero": 3}),
        ("gathered keys in waves", {"pp": 1, "zero": 2, "recompute": "keep-attention"}),
        long("split heads", {"pp": 2, "zero": 1, "schedule": "1f1b", "recompute": "selective"}),
        long("chunked", {"pp": 1, "tp": 2, "zero": 0, "split_weights": True}),
    ],
)
@pytest.mark.long
def test_padded_rows_on_a_context_axis(accelerator, variant, pins):
    build, batch, ranks = functools.partial(llama, 1), padded_tokens(), 2 * pins["pp"] * pins.get("tp", 1)
    plan = forcing.variant(variant, sp.Planner(build(), batch), ranks, cp=2, microbatches=2, **pins)
    check([accelerator(run_rank, rank, ranks, build, batch, plan=plan) for rank in range(ranks)])


@pytest.mark.long
@pytest.mark.parametrize(
    ("variant", "ranks", "pins"),
    [
        long("overlapped dispatch", 4, {"pp": 1, "dp": 4, "zero": 3, "microbatches": 2}),
        ("dispatch by node in 2 waves", 4, {"pp": 1, "dp": 4, "ep": 4, "zero": 3, "microbatches": 2}),
        long(
            "dispatch in 4 waves",
            4,
            {"pp": 2, "dp": 2, "zero": 1, "microbatches": 2, "schedule": "interleaved-zero-bubble", "chunks": 1},
        ),
        long("", 8, {"pp": 2, "tp": 2, "zero": 1, "microbatches": 2, "schedule": "1f1b", "recompute": "full"}),
        long("", 4, {"pp": 1, "dp": 2, "cp": 2, "zero": 0, "microbatches": 1}),
    ],
)
def test_experts_with_a_loss_whose_rows_interact(accelerator, variant, ranks, pins):
    """The host waits for the split sizes alone, once in each forward pass of a layer."""
    x, options = randn(8, 4, 8), {"loss_fn": lambda mean, _: mean.sqrt()}
    cluster = forcing.in_nodes(2, ranks).with_device(launch_microseconds=8)  # or evaluation takes waves of one token
    plan = forcing.variant(
        variant,
        sp.Planner(Mixtures(), x, **options),
        cluster,
        **{"recompute": "none", "ep": 2} | pins,
    )
    runs = [accelerator(run_rank, rank, ranks, Mixtures, x, plan=plan, **options) for rank in range(ranks)]
    passes = 1 + (not plan.schedule.holds_all) + (plan.layout.recompute == "full")
    check(runs, waits=2 // pins["pp"] * plan.microbatches * passes)


@pytest.mark.long
def test_float8_layers_share_their_maxima_on_each_axis(accelerator):
    layout = sp.Layout(pp=1, dp=2, tp=2, zero=3, microbatches=1, split_weights=True, recompute="selective")
    check(accelerator(run_all, 4, functools.partial(in_float8, "tensorwise"), tokens(), layout=layout))
