"""A head and its loss match, whole and in chunks, also over a split vocabulary."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import stageplan as sp
from stageplan.regions.head import kernel
from tests.runtime.test_memory import measured_and_estimated
from tests.support import forcing
from tests.support.compare import Pair, assert_near
from tests.support.graphs import captured
from tests.support.marks import long, matrix
from tests.support.models import Calling, Tagger, fast_links, llama, token_loss, tokens

IDS, LABELS = tokens(6, 11, 37).values()
WEIGHTS = torch.linspace(0.2, 2, 37)


def frozen():
    model = Tagger(37, 2)
    model.head.requires_grad_(False)
    return model


def biased():
    model = Tagger(37, 2)
    model.head = nn.Linear(8, 37)
    return model


def shifted(logits, labels, **options):
    return F.cross_entropy(logits[:, :-1].reshape(-1, 37), labels[:, 1:].reshape(-1), **options)


def picked(logits, labels):
    return logits[:, :-1].log_softmax(-1).gather(2, labels[:, 1:, None].clamp(min=0))[..., 0]


def preference(logits, labels):
    return -F.logsigmoid(picked(logits / 0.7, labels).sum(1)).mean()


def picked_less_normaliser(logits, labels):
    found = logits[:, 4:].gather(-1, labels[:, 4:, None].clamp(min=0)).squeeze(-1) - logits[:, 4:].logsumexp(-1)
    return found.exp().mean()


def entropy_bonus(logits, labels):
    return token_loss(logits, labels) + (logits.softmax(-1) * logits.log_softmax(-1)).sum(-1).mean()


def with_entropy(logits, labels):
    scores = logits.log_softmax(-1)
    with torch.no_grad():
        metrics = {"entropy": -(scores.exp() * scores).sum(-1).mean(), "hits": (logits.argmax(-1) == labels).sum()}
    return -scores[:, :-1].gather(2, labels[:, 1:, None].clamp(min=0)).square().mean(), metrics


def with_metrics_first(logits, labels):
    late = logits[:, 2:].detach()
    entropy = (late.logsumexp(-1) - (late.softmax(-1) * late).sum(-1)).mean()
    metrics = {"entropy": entropy, "classes": logits[:, :-1].argmax(2).sum()}
    return shifted(logits, labels), metrics


HEADS = {
    "log-probabilities": (biased, preference),
    "picked less the normaliser": (biased, picked_less_normaliser),
    "negative log-likelihood": (biased, lambda x, y: F.nll_loss(x.log_softmax(-1).flatten(0, 1), y.flatten())),
    "with entropy": (biased, with_entropy),
    "entropy bonus": (biased, entropy_bonus),
    "with metrics first": (biased, with_metrics_first),
    "plain": (lambda: Tagger(37, 2), token_loss),
    "tied and shifted": (lambda: Tagger(37, 2, tied=True), shifted),
    "frozen": (frozen, token_loss),
    "smoothed and weighted": (biased, lambda x, y: token_loss(x, y, weight=WEIGHTS, label_smoothing=0.2)),
    "capped": (biased, lambda x, y: token_loss(((x / 0.7).tanh() * 0.7).float() * 2, y, label_smoothing=0.1)),
    "classes second": (biased, lambda x, y: F.cross_entropy(x[:, 1:].transpose(1, 2), y[:, :-1], ignore_index=-100)),
    "each token's": (biased, lambda x, y: shifted(x, y, reduction="none").view(x.shape[0], -1).sum(1).sqrt().mean()),
}
LAYOUTS = {
    "alone": (1, {"microbatches": 2, "recompute": "none"}),
    "tp 2": (2, {"tp": 2, "microbatches": 1, "shard": {"head.weight": 0}, "split_weights": True}),
    "zbv": (2, {"pp": 2, "schedule": "zbv", "microbatches": 3, "recompute": "none"}),
    "fsdp": (2, {"dp": 2, "zero": 3, "microbatches": 1, "recompute": "selective"}),
}
QUICK = [
    ("capped", "alone", "chunked"),
    ("smoothed and weighted", "tp 2", "chunked"),
    ("with entropy", "tp 2", "chunked"),
    ("tied and shifted", "zbv", ""),
]


@pytest.mark.parametrize(("head", "layout", "variant"), matrix(HEADS, LAYOUTS, ["", "chunked"], quick=QUICK))
def test_matches(ranks, head, layout, variant):
    (build, loss_fn), (count, pins) = HEADS[head], LAYOUTS[layout]
    plan = forcing.variant(variant, sp.Planner(build(), IDS, LABELS, loss_fn), count, **pins)

    def case():
        with mock.patch.object(kernel, "tile_shape", lambda *_: (16, 7)):
            pair = Pair(build, IDS, target=LABELS, loss_fn=loss_fn, plan=plan)
            pair.step(IDS, LABELS)
            pair.step(IDS[:5], LABELS[:5], scale=0.5)
            scores = loss_fn(pair.reference(IDS[:5]), LABELS[:5])
            for name, expected in (scores[1] if isinstance(scores, tuple) else {}).items():
                assert_near(pair.parallel.metrics[name], expected, name)

    ranks(count).run(case)


@pytest.mark.parametrize(
    ("loss_fn", "is_joined"),
    [
        (preference, True),
        (picked_less_normaliser, True),
        (with_metrics_first, True),
        (entropy_bonus, True),
        (lambda x, y: token_loss(x, y) + x.softmax(-1).square().mean(), False),
        (lambda x, y: (token_loss(x, y), {"mean": x.mean()}), False),
        (lambda x, y: (token_loss(x * -2, y), {"classes": x.argmax(-1).sum()}), False),
        (lambda x, y: token_loss(x, x.argmax(-1)), False),
    ],
)
def test_logits_stay_only_if_something_else_needs_them(loss_fn, is_joined):
    operators = captured(Tagger(37, 2), IDS, target=LABELS, loss_fn=loss_fn).graph.operators
    assert any(op.name == "linear_cross_entropy" for op in operators) == is_joined
    assert any(op.output.shape[-1:] == (37,) for op in operators) != is_joined


def test_the_search_takes_chunks_only_when_memory_is_short_and_the_step_stays_within_it(ranks):
    def build():
        return llama(1, vocab_size=8192)

    batch = tokens(1, 1024, 8192)  # 32 MiB of logits
    planner = sp.Planner(build(), batch)
    assert "chunks" not in str(planner.search(fast_links(1)))
    plan = planner.search(sp.Cluster.preset("cpu", 1, 1, memory_gib=24 / 1024))
    assert "in chunks" in str(plan) and "in chunks" in plan.to_html()
    ((measured, estimate),) = ranks(1).run(
        lambda: measured_and_estimated(sp.parallelize(build(), batch, plan=plan), batch)
    )
    assert 0.98 * measured <= estimate <= 1.1 * measured


@pytest.mark.long
def test_the_entropy_of_large_logits_in_bfloat16_does_not_cancel(ranks):
    def scores(logits, labels):
        found = logits.log_softmax(-1)
        return found.gather(2, labels[..., None].clamp(min=0)), -(found.exp() * found).sum(-1)

    def case():
        torch.manual_seed(0)
        model = biased().bfloat16().requires_grad_(False)
        model.head.bias += 60
        expected = scores(model(IDS).float(), LABELS)[1]
        found = sp.parallelize(model, IDS).predict(IDS, LABELS, fn=scores)[1]
        torch.testing.assert_close(found.float(), expected, rtol=torch.finfo(torch.bfloat16).eps, atol=0)

    ranks(1).run(case)


@pytest.mark.long
def test_two_passes_of_a_deep_model_are_compared_at_once():
    def forward(model, ids):
        first, second = model.tagger(ids), model.tagger(ids)
        return token_loss(first, ids) + (first.softmax(-1) * second.log_softmax(-1)).sum(-1).detach().mean()

    assert captured(Calling(forward, tagger=Tagger(37, 30)), IDS).graph.differentiable


def test_a_kernel_takes_a_missing_gradient_for_zeros():
    class Stopped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return None

    tokens, weight = torch.randn(5, 4, requires_grad=True), torch.randn(7, 4, requires_grad=True)
    (statistics,) = kernel.statistics_in_tiles(
        tokens, weight, None, torch.arange(5), None, 1.0, 0.0, None, False, False, False
    )
    (Stopped.apply(statistics).sum() + tokens.sum()).backward()
    assert torch.equal(tokens.grad, torch.ones(5, 4))
    assert not weight.grad.any()


@pytest.mark.parametrize("backend", ["aot_eager", long("inductor")])
def test_fused_tiles_give_what_plain_ones_do(backend):
    leaves = [torch.randn(shape, requires_grad=True) for shape in [(9, 4), (12, 4), (12,)]]
    ids, spread, given = torch.arange(-1, 8), torch.rand(12), torch.randn(7, 9)

    def run(is_compiled):
        (found,) = kernel.statistics_in_tiles(*leaves, ids, spread, 0.5, 3.0, 100, True, False, is_compiled)
        return found, *torch.autograd.grad(found, leaves, given)

    with mock.patch.object(kernel, "tile_shape", lambda *_: (9, 6)), torch.compiler.set_stance(force_backend=backend):
        torch.testing.assert_close(run(True), run(False))


def test_a_large_gpu_gets_wide_tiles_where_it_has_room():
    with torch.device("meta"):
        model, batch = llama(1, vocab_size=128_256, hidden_size=256), tokens(1, 8192)
    planner, h100 = sp.Planner(model, batch), sp.Cluster.preset("h100-sxm", 1, 1)
    plans = [planner.search(h100.resized(memory_gib=gib)) for gib in (4, 2.5)]
    assert ["large chunks" in str(plan) for plan in plans] == [True, False] and "in chunks" in str(plans[1])
