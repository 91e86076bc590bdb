"""Attention under masks, as people write it, matches the model's own without a tensor of length × length."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from stageplan import Layout
from stageplan.regions.attention import fused, slabs
from stageplan.regions.attention.bands import OPEN, divide
from stageplan.regions.attention.spans import Spans
from tests.support.compare import Pair, assert_near, whole_gradients
from tests.support.graphs import squares_in
from tests.support.marks import few_by_default, long, matrix
from tests.support.models import Calling, randn

LENGTH, HEADS, SIZE = 41, 4, 8
ALONE = Layout(microbatches=1, recompute="none")
LOWEST = torch.finfo(torch.bfloat16).min


def batch(length=LENGTH):
    """Full, padded on either side, with a hole, and all padding. One row has a document in two pieces."""
    at = torch.arange(length)
    real = torch.stack([at >= 0, at < 30, at >= 9, (at < 12) | (at > 16), at < 0])
    documents = torch.stack([at * 0, at // 7, (at > 20).long(), at // 5 % 2, at])
    return {"x": randn(5, length, 16), "real": real, "documents": documents}


def sdpa(mask):
    return lambda model, q, k, v, seen: F.scaled_dot_product_attention(q, k, v, mask(model, seen), enable_gqa=True)


def written_out(steps, sinks=False):
    def attend(model, q, k, v, seen):
        k, v = (each[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for each in (k, v))
        scores = steps(model, torch.einsum("bhqd,bhkd->bhqk", q, k), seen)
        if sinks:
            scores = torch.cat([scores, model.sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
        weights = scores.softmax(-1).to(v.dtype)
        return (weights[..., :-1] if sinks else weights) @ v

    return attend


class Seen:
    def __init__(self, real, documents):
        self.length = real.shape[1]
        self.keys = torch.arange(self.length, device=real.device)
        self.queries, self.real = self.keys[:, None], real[:, None, None]
        self.causal, self.distance = self.keys <= self.queries, self.queries - self.keys
        self.same = documents[:, None, :, None] == documents[:, None, None]
        self.ones = torch.ones(self.length, self.length, device=real.device)


def relative(model, seen):
    return model.table(seen.distance.clamp(-3, 3) + 3).permute(2, 0, 1)[None]


FORMS = {
    "padding": sdpa(lambda _, s: s.causal & s.real),
    "both directions": sdpa(lambda _, s: s.real & s.real.mT),
    "window": sdpa(lambda _, s: s.causal & (s.distance < 6) & s.real),
    "window both ways": sdpa(lambda _, s: (s.distance.abs() <= 4) & s.real),
    "documents": sdpa(lambda _, s: s.ones.tril().bool() & s.same),
    "all at once": sdpa(lambda _, s: ~(s.distance < 0) & (s.keys > s.queries - 4) & s.same & s.real),
    "added": sdpa(lambda _, s: (1 - (s.causal & s.real).float()) * LOWEST),
    "prefix": sdpa(lambda _, s: (s.causal | (s.keys < 5)) & s.real),
    "strided": sdpa(lambda _, s: s.causal & (s.distance % 3 == 0)),
    "relative bias": sdpa(lambda m, s: relative(m, s).masked_fill(~(s.causal & s.real), LOWEST)),
    "written out": written_out(lambda _, x, s: (x / math.sqrt(SIZE)).masked_fill(~(s.causal & s.same), -math.inf)),
    "finite fill": written_out(lambda _, x, s: torch.where(s.causal & s.real, x * 0.3, -1e9)),
    "two masks added": written_out(lambda _, x, s: x + (s.ones * -1e9).triu(1) + (1 - s.real.float()) * -1e9),
    "soft cap": written_out(lambda _, x, s: (x / 3).tanh() * 3 + torch.where(s.causal & s.real, 0, LOWEST)),
    "alibi": written_out(lambda m, x, s: (x - m.sinks.view(-1, 1, 1) * s.distance).masked_fill(~s.causal, LOWEST)),
    "unread padding": written_out(lambda _, x, s: (x - 1e9 * (1.0 - s.real.float())).masked_fill(~s.causal, -1e9)),
    "padding for each head": written_out(
        lambda _, x, s: (x + ((~s.real) * -1e9).repeat(1, HEADS, 1, 1)).masked_fill(~s.causal, -1e9)
    ),
    "sinks": written_out(lambda _, x, s: x * 0.3 + torch.where(s.causal & s.real, 0, LOWEST), sinks=True),
}
IN_BANDS = {"padding", "both directions", "window", "window both ways", "documents", "all at once", "added"}
IN_BANDS |= {"written out", "finite fill", "sinks"}


def model_of(attend, size=SIZE):
    def forward(model, x, real, documents):
        q, k, v = (each(x).unflatten(-1, (-1, size)).transpose(1, 2) for each in (model.q, model.k, model.v))
        return (attend(model, q, k, v, Seen(real, documents)).transpose(1, 2).flatten(2) + 1).square().mean()

    q, k, v = (nn.Linear(16, heads * size) for heads in (HEADS, HEADS // 2, HEADS // 2))
    return Calling(forward, q=q, k=k, v=v, sinks=nn.Parameter(torch.rand(HEADS)), table=nn.Embedding(7, HEADS))


def in_small_pieces():
    return mock.patch.multiple(fused, QUERIES_AT_ONCE=7), mock.patch.object(slabs, "queries_in_a_slab", lambda *_: 9)


def compare(form, layout, **options):
    first, second = in_small_pieces()
    with first, second, mock.patch.object(fused, "forward", wraps=fused.forward) as in_bands:
        pair = Pair(lambda: model_of(FORMS[form]), batch(), layout, **options)
        for rows in (slice(None), slice(0, 3)):  # the first three have exact spans
            pair.step({name: each[rows] for name, each in batch().items()})
        pair.evaluate(batch(33))
    assert not squares_in(pair.parallel._runtime.programs.first.graph)
    return in_bands.called


@pytest.mark.parametrize("form", few_by_default(FORMS, "all at once", "relative bias", "soft cap", "sinks"))
def test_matches_the_models_own(ranks, form):
    assert ranks(1).run(compare, form, ALONE) == [
        form in IN_BANDS and ranks(1).backend == "gloo"
    ]  # a GPU's take only 16 bits


LAYOUTS = {
    "tp 4": (4, Layout(tp=4, microbatches=1, split_weights=True, recompute="selective")),
    "cp 2": (2, Layout(pp=1, cp=2, microbatches=2, recompute="none")),
    "cp 3": (3, Layout(pp=1, cp=3, microbatches=1, recompute="full")),
}


@pytest.mark.parametrize(("form", "layout"), matrix(FORMS, LAYOUTS, quick=[("window", "cp 2")]))
def test_matches_on_several_ranks(ranks, form, layout):
    count, layout = LAYOUTS[layout]
    ranks(count).run(compare, form, layout)


def test_weights_that_the_user_asks_for_are_made(ranks):
    def attend(model, q, k, v, seen):
        weights = (q[:, :2] @ k.mT).masked_fill(~seen.causal, -math.inf).softmax(-1)
        return weights @ v + weights.square().sum(-1, keepdim=True)

    def case():
        pair = Pair(lambda: model_of(attend), batch(), ALONE)
        pair.step(batch())
        return squares_in(pair.parallel._runtime.programs.first.graph)

    assert "softmax" in ranks(1).run(case)[0]


def test_a_mask_for_each_window_is_not_taken_for_one_for_each_head(ranks):
    def forward(model, x):
        heads = model.q(x).view(-1, 5, HEADS, 4).transpose(1, 2)  # as many windows as heads
        groups = torch.arange(HEADS * 5).view(HEADS, 5) // 3
        scores = (heads @ heads.mT).view(-1, HEADS, HEADS, 5, 5) + -100.0 * (groups[:, None] != groups[..., None])[
            :, None
        ]
        return (scores.view(-1, HEADS, 5, 5).softmax(-1) @ heads).square().mean()

    x = randn(2, HEADS * 5, 16)
    ranks(1).run(lambda: Pair(lambda: Calling(forward, q=nn.Linear(16, 16)), x, ALONE).step(x))


@pytest.mark.parametrize("recompute", ["none", long("selective"), long("full")])
def test_the_backward_repeats_the_dropout(ranks, recompute):
    """With the draws fixed, the loss is linear in the values' bias. So it equals the gradient times the bias."""

    def forward(model, x, real, documents):
        q = model.q(x).unflatten(-1, (-1, SIZE)).transpose(1, 2)
        seen = Seen(real, documents)
        return F.scaled_dot_product_attention(q, q, model.values.expand_as(q), seen.causal & seen.real, 0.5).mean()

    def case():
        first, second = in_small_pieces()
        with first, second:
            build = lambda: Calling(forward, q=nn.Linear(16, 16), values=nn.Parameter(torch.rand(LENGTH, SIZE)))  # noqa: E731
            pair = Pair(build, batch(), Layout(microbatches=1, recompute=recompute))
            loss = pair.parallel.step(batch()).cpu()
            assert_near(
                (whole_gradients(pair.parallel)["values"].cpu() * pair.reference.values.detach()).sum(), loss, "it"
            )
            assert abs(pair.parallel.step(batch()).cpu() - loss) > 1e-5

    ranks(1).run(case)


@pytest.mark.parametrize("seed", range(4))
def test_spans_and_bands_say_what_the_terms_do(seed):
    generator, keys = np.random.default_rng(seed), np.arange(23)
    for _ in range(150):
        breaks = generator.random((3, 23)) < generator.choice([0.05, 0.3])
        documents = breaks.cumsum(1) % generator.choice([2, 99])
        positions = keys - np.maximum.accumulate(breaks * keys, 1) * generator.integers(2)
        real = (keys >= generator.integers(9, size=(3, 1))) & (generator.random((3, 23)) > generator.choice([0, 0.1]))
        shifts = generator.integers(-1, 3), generator.integers(-6, 1)
        terms = {
            ("le", int(shifts[0])): (positions, positions, positions[:, None] <= positions[..., None] + shifts[0]),
            ("ge", int(shifts[1])): (positions, positions, positions[:, None] >= positions[..., None] + shifts[1]),
            ("eq", 0): (documents, documents, documents[:, None] == documents[..., None]),
            ("is", 0): (real, None, real[:, None]),
            ("not", 0): (None, breaks, ~breaks[..., None]),
        }
        terms = {term: each for term, each in terms.items() if generator.random() < 0.6}
        visible = np.all(
            [np.broadcast_to(each[2], (3, 23, 23)) for each in terms.values()] or np.ones((1, 3, 23, 23)), 0
        )
        sides = [[None if each[at] is None else torch.tensor(each[at]) for each in terms.values()] for at in (0, 1)]
        spans = Spans(tuple(terms), False)(keys=sides[0], queries=sides[1], size=[3, 23, 3], key_count=23).numpy()
        inside = (keys >= spans[..., :1]) & (keys < spans[..., 1:2])
        assert (inside >= visible).all() and (inside == visible)[spans[..., 2] == 1].all()

        (bands, rest), banded = divide(spans, 23), np.zeros_like(visible)
        for row, queries, own, left, right in bands:
            ahead = keys[own] - (keys[queries, None] + own.stop - queries.stop)
            banded[row, queries, own] = ((ahead >= -left) | (left == OPEN)) & ((ahead <= right) | (right == OPEN))
        assert (banded == visible)[:, ~rest].all()
