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
from tests.support.compare import Pair
from tests.support.graphs import captured
from tests.support.marks import matrix
from tests.support.models import Tagger, fast_links, llama, token_loss, tokens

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


HEADS = {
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
QUICK = [("capped", "alone", "chunked"), ("smoothed and weighted", "tp 2", "chunked"), ("tied and shifted", "zbv", "")]


@pytest.mark.parametrize(("head", "layout", "variant"), matrix(HEADS, LAYOUTS, ["", "chunked"], quick=QUICK))
def test_matches(ranks, head, layout, variant):
    (build, loss_fn), (count, pins) = HEADS[head], LAYOUTS[layout]
    plan = forcing.variant(variant, sp.Planner(build(), IDS, LABELS, loss_fn), count, **pins)

    def case():
        with mock.patch.object(kernel, "tile_shape", lambda *_: (16, 7)):
            pair = Pair(build, IDS, target=LABELS, loss_fn=loss_fn, plan=plan)
            pair.step(IDS, LABELS)
            pair.step(IDS[:5], LABELS[:5], scale=0.5)

    ranks(count).run(case)


def test_logits_that_something_else_uses_stay():
    def with_accuracy(logits, labels):
        return token_loss(logits, labels), {"hits": (logits.argmax(-1) == labels).sum()}

    for loss_fn, is_joined in ((token_loss, True), (with_accuracy, False)):
        names = {op.name for op in captured(Tagger(37, 2), IDS, target=LABELS, loss_fn=loss_fn).graph.operators}
        assert ("linear_cross_entropy" in names) == is_joined != ("cross_entropy_loss" in names)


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
