"""Gradients match one process under every schedule and memory option."""

import functools
import random

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

import stageplan as sp
from stageplan import Layout
from stageplan.lower.zero_bubble import DeferredGradients
from stageplan.plan.schedule import CUSTOM, SCHEDULES, SINGLE, ZERO_BUBBLE
from stageplan.plan.timeline import Timeline
from stageplan.runtime.microbatches import MicrobatchPasses
from stageplan.torch_internals import local
from tests.support import forcing
from tests.support.compare import Pair, assert_near, reference_loss, whole_gradients
from tests.support.marks import long, matrix
from tests.support.models import Calling, Layer, Tagger, fast_links, gpt2, llama, roughened, token_loss, tokens

IDS, LABELS = tokens(vocabulary=16).values()


def tagger(layers=4, tied=True):
    return roughened(Tagger(layers=layers, tied=tied))


def train(build, layout, inputs=IDS, target=LABELS, loss_fn=token_loss, **options):
    """Accumulates two batches, clips, updates and evaluates, and then steps again."""
    pair = Pair(build, inputs, layout, target=target, loss_fn=loss_fn, **options)
    models = (pair.parallel, pair.reference)
    pair.step(inputs, target)
    pair.step(inputs, target, scale=0.5)
    assert_near(
        pair.parallel.clip_grad_norm_(0.5), nn.utils.clip_grad_norm_(pair.reference.parameters(), 0.5), "the norm"
    )
    for optimizer in (torch.optim.SGD(model.parameters(), lr=0.3) for model in models):
        optimizer.step()
        optimizer.zero_grad()
    expected = reference_loss(pair.reference, inputs, target, loss_fn).detach()
    assert_near(pair.parallel.evaluate(inputs, target), expected, "the loss in evaluation")
    pair.step(inputs, target)
    for name, pin in layout.pins().items():
        assert getattr(pair.parallel.plan.layout, name) == pin
    return pair.parallel.plan


def in_order(name, dp):
    """Also returns the passes that torch's schedule asked for, and how many products each backward deferred."""
    order, deferred = [], []

    class Recording(MicrobatchPasses):
        def forward(self, stage, number, arrived):
            order.append((stage, "F"))
            return super().forward(stage, number, arrived)

        def weights_half(self, stage, number):
            order.append((stage, "I"))
            deferred.append(len(self.deferred._products) if self.deferred else 0)
            run = super().weights_half(stage, number)
            return lambda: order.append((stage, "W")) or run()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("stageplan.runtime.executable.MicrobatchPasses", Recording)
        plan = train(
            tagger, Layout(pp=2, dp=dp, zero=1, microbatches=4, schedule=name, chunks=1 if name in SINGLE else 2)
        )
    return plan, order, deferred


@pytest.mark.parametrize(("name", "dp"), [*((name, 1) for name in SCHEDULES), *(long(name, 2) for name in SCHEDULES)])
def test_each_schedule_matches_and_runs_in_the_order_that_is_simulated(ranks, name, dp):
    results = ranks(2 * dp).run(in_order, name, dp)
    plan = results[0][0]
    for actions, (_, order, deferred) in zip(Timeline(plan.schedule).actions, results[::dp]):
        halves = [(stage, half) for stage, kind, _ in actions for half in kind.replace("B", "IW")]
        assert order[: len(halves)] == halves
        assert any(deferred) == plan.schedule.splits_backward
    assert any(stage.weight_seconds for stage in plan.stages) == plan.schedule.splits_backward
    assert name == CUSTOM or plan.schedule.splits_backward == (name in ZERO_BUBBLE)


@pytest.mark.parametrize("seed", [0, *map(long, range(1, 12))])
def test_a_random_table_matches(ranks, seed):
    draw = random.Random(seed)
    pp, dp = draw.choice([(2, 1), (3, 1), (2, 2)]) if seed else (2, 1)
    name = draw.choice(["gpipe", "looped-bfs", "zbv"])
    layout = Layout(pp=pp, dp=dp, zero=draw.randrange(4), microbatches=4, schedule=name, chunks=1 + (name != "gpipe"))
    named = sp.Planner(tagger(), IDS, LABELS, token_loss).search(fast_links(pp * dp), layout)
    plan = forcing.with_a_random_table(named, draw)

    def case():
        pair = Pair(tagger, IDS, target=LABELS, loss_fn=token_loss, plan=plan)
        pair.step(IDS, LABELS), pair.step(IDS[:5, :3], LABELS[:5, :3])

    ranks(pp * dp).run(case)


def frozen_start():
    model = tagger(tied=False)
    for module in (model.embedding, *model.layers[:2]):
        module.requires_grad_(False)
    return model


def used_twice():
    def forward(m, ids):
        return m.head(m.c(m.c(m.b(m.b(m.a(m.embedding(ids)))))))

    layers = {name: Layer() for name in "abc"}
    return roughened(Calling(forward, embedding=nn.Embedding(16, 8), **layers, head=nn.Linear(8, 16)))


CONDITIONS = {
    "a frozen first stage": (frozen_start, {"dp": 2, "zero": 1, "cuts": ["layers.1", "layers.3", "head"]}),
    "a weight used twice": (used_twice, {"dp": 2, "zero": 1, "cuts": ["b", "c", "c@1"]}),
    "recomputation": (tagger, {"tp": 2, "split_weights": True, "recompute": "full"}),
    "ZeRO-3": (tagger, {"dp": 2, "zero": 3}),
}


@pytest.mark.parametrize(
    ("name", "condition"),
    matrix(
        ZERO_BUBBLE,
        CONDITIONS,
        quick=[("interleaved-zero-bubble", "a frozen first stage"), ("zbv", "a weight used twice")],
    ),
)
def test_zero_bubble_schedules_are_exact_where_torchs_own_split_is_not(ranks, name, condition):
    build, pins = CONDITIONS[condition]
    plan = ranks(4).run(train, build, Layout(pp=2, microbatches=4, schedule=name, chunks=2, **pins))[0]
    assert any(stage.weight_seconds for stage in plan.stages) == condition.startswith("a ")


@pytest.mark.parametrize(
    ("name", "pins"),
    [
        ("zbv", {"pp": 2, "recompute": "selective"}),
        *(pytest.param(name, {"pp": 2}, marks=pytest.mark.long) for name in ZERO_BUBBLE),
        pytest.param("1f1b", {"dp": 2, "zero": 3, "recompute": "full"}, marks=pytest.mark.long),
        pytest.param("1f1b", {"tp": 2, "split_weights": True}, marks=pytest.mark.long),
        pytest.param("1f1b", {"tp": 2, "split_weights": True, "recompute": "selective"}, marks=pytest.mark.long),
    ],
    ids=str,
)
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_compiled_blocks_match(ranks, name, pins, backend):
    """Both backends trace and partition the same graphs. Only the usual one waits for a C++ compiler."""

    def check():
        pair = Pair(
            tagger, IDS, Layout(microbatches=4, schedule=name, **pins), target=LABELS, loss_fn=token_loss, compile=True
        )
        pair.step(IDS, LABELS)
        counts = dict(torch._dynamo.utils.counters["stats"])
        pair.step(IDS.flip(0), LABELS)
        assert counts["unique_graphs"] and counts == torch._dynamo.utils.counters["stats"]
        assert not any(stage.weight_seconds for stage in pair.parallel.plan.stages)

    ranks(2).run(lambda: torch.compiler.set_stance(force_backend=backend)(check)(), timeout=600)


def test_the_search_takes_a_zero_bubble_schedule_only_where_it_can_split_the_backward():
    with torch.device("meta"):
        model, ids = Tagger(64, 16, 2048), torch.zeros(8, 4096, dtype=torch.long)
    cluster, planner = sp.Cluster.preset("h100-sxm"), sp.Planner(model, ids, ids, token_loss)
    assert planner.search(cluster, Layout(pp=4, tp=1)).schedule.splits_backward
    compiled = sp.Planner(model, ids, ids, token_loss, compile=True)
    for plan in (planner.search(cluster, Layout(pp=4, tp=1, zero=3)), compiled.search(cluster, Layout(pp=4, tp=1))):
        assert {plan.layout.schedule, *(other.layout.schedule for other in plan.alternatives)}.isdisjoint(ZERO_BUBBLE)
        assert not plan.schedule.splits_backward


@pytest.mark.parametrize(
    ("build", "pins"),
    [
        (gpt2, {"pp": 2, "tp": 2, "schedule": "zbv", "microbatches": 4, "split_weights": True}),
        long(
            llama,
            {"pp": 2, "tp": [1, 2], "schedule": "interleaved-zero-bubble", "chunks": 2, "microbatches": 2, "zero": 1},
        ),
        long(llama, {"dp": 2, "tp": 2, "zero": 2, "microbatches": 2, "recompute": "selective", "split_weights": True}),
    ],
    ids=lambda item: getattr(item, "__name__", str(item)),
)
@pytest.mark.long
def test_transformers(ranks, build, pins):
    ranks(4).run(train, functools.partial(build, 2), Layout(**pins), tokens(), None, None)


@pytest.mark.parametrize(
    "pins",
    [
        {"pp": 4, "schedule": "interleaved-1f1b", "chunks": 2, "microbatches": 2},
        long({"pp": 2, "schedule": "looped-bfs", "chunks": 4, "microbatches": 3, "zero": 2}),
        long({"pp": 2, "schedule": "interleaved-zero-bubble", "chunks": 1, "microbatches": 4, "zero": 0}),
        {"pp": 1, "schedule": "zbv", "microbatches": 2, "dp": 4, "zero": 1},
    ],
    ids=str,
)
@pytest.mark.long
def test_unusual_counts(ranks, pins):
    ranks(4).run(train, functools.partial(tagger, 7), Layout(**pins))


@pytest.mark.parametrize("zero", [1, long(2), long(3)])
@pytest.mark.long
def test_a_shard_group_holds_one_copy(ranks, zero, tmp_path):
    def check():
        layout = Layout(dp=4, zero=zero, shard_group=2, microbatches=2)
        plan = train(tagger, layout)
        pair = Pair(tagger, IDS, target=LABELS, loss_fn=token_loss, plan=plan)
        assert all(2 * local(parameter).numel() == parameter.numel() for parameter in pair.parallel.parameters())
        pair.parallel.save_checkpoint(tmp_path / "saved")
        for parameter in pair.parallel.parameters():
            local(parameter).zero_()
        pair.parallel.load_checkpoint(tmp_path / "saved")
        pair.step(IDS, LABELS)

    ranks(4).run(check)


@pytest.mark.long
def test_each_zero_level_gathers_and_reduces_as_often_as_it_says(ranks):
    def count(zero):
        pair = Pair(
            lambda: tagger(2, False), IDS, Layout(dp=2, zero=zero, microbatches=4), target=LABELS, loss_fn=token_loss
        )
        pair.step(IDS, LABELS)
        with torch.profiler.profile() as profile:
            pair.parallel.step(IDS, LABELS)
        names = [event.name for event in profile.events() if event.name.startswith("c10d::")]
        gathers = sum("gather" in name for name in names) - 1  # the batch check
        return gathers / 4, sum("reduce_scatter" in name for name in names) / 4  # for each of the four blocks

    # ZeRO-3 gathers three blocks twice for each microbatch, and the last one once.
    assert ranks(2).run(lambda: [count(zero) for zero in range(4)])[0] == [(0, 0), (1, 1), (1, 4), (7, 4)]


@pytest.mark.parametrize("zero", [long(0), 1])
def test_deferred_gradients_are_summed_in_float32(ranks, zero):
    def gradients(name):
        policy, cuts = MixedPrecisionPolicy(torch.bfloat16), ["layers.1", "layers.2", "layers.3"]
        layout = Layout(pp=2, dp=2, zero=zero, microbatches=4, schedule=name, cuts=cuts)
        pair = Pair(lambda: tagger(tied=False), IDS, layout, target=LABELS, loss_fn=token_loss, mp_policy=policy)
        pair.parallel.step(IDS, LABELS)
        return whole_gradients(pair.parallel)

    def check():
        whole, split = gradients("interleaved-1f1b"), gradients("interleaved-zero-bubble")
        for name in [name for name in whole if name.endswith("weight")]:
            assert_near(split[name], whole[name], name)

    ranks(4).run(check)


def test_a_deferred_product_has_no_gradient_until_its_second_half():
    deferred, x = DeferredGradients(), torch.randn(3, 2, 4, requires_grad=True)
    linear, other = nn.Linear(4, 5), nn.Parameter(torch.randn(5, 6))
    expected = torch.autograd.grad((linear(x).flatten(0, 1) @ other).square().sum(), [x, *linear.parameters(), other])
    hidden = deferred.linear(x, linear.weight, linear.bias).flatten(0, 1)
    deferred.addmm(torch.zeros(6), hidden, other).square().sum().backward()
    assert linear.weight.grad is None and other.grad is None
    deferred.take()()
    torch.testing.assert_close([x.grad, linear.weight.grad, linear.bias.grad, other.grad], list(expected))
