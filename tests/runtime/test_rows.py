"""Buffers, metrics and operators that depend on all of a batch's rows are right, or the plan is refused."""

import pytest
import torch
from torch import nn

import stageplan as sp
from stageplan import Layout
from tests.support.compare import Pair, assert_near, assert_same_gradients
from tests.support.marks import few_by_default, long
from tests.support.models import Calling, Layer, randn

X = randn(8, 8)
PIECES = Layout(dp=2, microbatches=2, zero=0)


def counting():
    def forward(model, x):
        hidden = model.first(x) - model.average.clone()
        with torch.no_grad():
            model.hits += (hidden > 0).sum()
            model.float_hits += (hidden > 0).sum(0)
            model.rows += x.shape[0]
            model.calls += 1
            model.average.mul_(0.9).add_(0.1 * hidden.mean(0))
            model.largest.copy_(torch.maximum(model.largest, hidden.abs().amax(0)))
        return model.last(hidden).square().mean()

    counts = {name: torch.tensor(0) for name in ("hits", "rows", "calls")}
    floats = {name: torch.zeros(8) for name in ("float_hits", "average", "largest")}
    return Calling(forward, first=Layer(), last=Layer(), **counts, **floats)


@pytest.mark.parametrize("layout", [PIECES, long(Layout(cuts=["last"], microbatches=4, schedule="1f1b"))])
def test_buffers_that_count_average_or_bound_the_rows_match(ranks, layout):
    def case():
        pair = Pair(counting, X, layout)
        for batch in (X, randn(5, 8, seed=2)):
            pair.step(batch)
            pair.assert_same_buffers()
        pair.evaluate(X)
        pair.assert_same_buffers()
        assert (pair.model.rows, pair.model.calls) == (21, 3)

    ranks(2).run(case)


class DividingByRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / gradient.shape[0]


def average_that_the_loss_reads(model, x):
    hidden = model.layer(x)
    model.centre.mul_(0.9).add_(0.1 * hidden.detach().mean(0))
    return (hidden - model.centre).square().mean()


INTERACTING = {
    "a backward that counts rows": (lambda m, x: DividingByRows.apply(m.layer(x)).square().mean(), None),
    "an average that the loss reads": (average_that_the_loss_reads, None),
    "the number of a row": (lambda m, x: m.layer(x), lambda y, _: (y.mean(), {"best": y.max(0).indices.sum()})),
}


@pytest.mark.own_captures
@pytest.mark.parametrize("name", few_by_default(INTERACTING, "a backward that counts rows"))
def test_what_cannot_be_put_together_from_pieces_runs_on_the_whole_batch(ranks, name):
    def case():
        forward, loss_fn = INTERACTING[name]
        pair = Pair(lambda: Calling(forward, layer=Layer(), centre=torch.zeros(8)), X, PIECES, loss_fn=loss_fn)
        pair.step(X)
        pair.assert_same_buffers()
        assert not loss_fn or pair.parallel.metrics == loss_fn(pair.reference(X), None)[1]

    ranks(2).run(case)


def test_what_the_first_row_of_an_input_holds_reaches_every_piece(ranks):
    def forward(model, x):
        prompt = model.first(torch.arange(8.0).expand(x.shape[0], -1)[:1]).repeat(x.shape[0], 1)  # as peft makes one
        return model.last(model.first(x * x[0, 0]) + x.exp()[0] + x.sin()[:1] + prompt).square().mean()

    def case():
        pair = Pair(lambda: Calling(forward, first=Layer(), last=Layer()), X, PIECES)
        pair.step(X)
        for count in (3, 0):
            (expected := pair.reference(X)).backward()
            own = X.tensor_split([count])[pair.parallel.data_rank]
            assert_near(pair.parallel.step(own, local=True), expected.detach(), "the loss")
            assert_same_gradients(pair.parallel, pair.reference)

    ranks(2).run(case)


def test_pictures_that_are_dealt_out_to_the_rows_need_the_whole_batch(ranks):
    def forward(model, x, is_picture, pictures):
        return model.last(model.first(x).masked_scatter(is_picture[:, None], model.first(pictures))).square().mean()

    def case():
        inputs = X, torch.arange(8) % 3 == 0, randn(3, 8, seed=2)
        options = {"batch_dims": {"2": None}}
        build = lambda: Calling(forward, first=Layer(), last=Layer())  # noqa: E731
        with pytest.raises(sp.LayoutError, match=r"masked_scatter.*Layout\(microbatches=1\)"):
            Pair(build, inputs, PIECES, **options)
        with pytest.raises(sp.LayoutError, match=r"masked_scatter.*Layout\(dp=1, microbatches=1\)"):
            Pair(build, inputs, Layout(dp=2, microbatches=1), exact_loss=False, **options)
        Pair(build, inputs, Layout(dp=2), **options).step(inputs)

    ranks(2).run(case)


def test_a_flag_may_leave_a_value_that_crosses_the_cuts_unused(ranks):
    def forward(model, x, skips):
        first = model.a(x)
        side = model.side(first)
        hidden = model.d(model.c(model.b(first)))
        return (hidden + side if skips else hidden).square().mean()

    def case(schedule):
        layout = Layout(pp=2, cuts=list("bcd"), schedule=schedule, microbatches=4)
        pair = Pair(lambda: Calling(forward, **{name: Layer() for name in ("a", "side", *"bcd")}), (X, True), layout)
        for skips in (False, True, False):
            pair.step((X, skips))

    for schedule in ("interleaved-1f1b", "zbv"):
        ranks(2).run(case, schedule)


def test_a_flag_may_cut_the_loss_off_from_a_stages_output(ranks):
    def forward(model, x, detaches):
        first = model.a(x)
        second = model.b(first)
        hidden = model.d(model.c(second.detach() if detaches else second))
        return (hidden + first).square().mean()

    def case():
        layout = Layout(pp=2, cuts=list("bcd"), schedule="interleaved-1f1b", microbatches=4)
        pair = Pair(lambda: Calling(forward, **{name: Layer() for name in "abcd"}), (X, False), layout)
        for detaches in (True, False):
            pair.step((X, detaches))

    ranks(2).run(case)


def test_every_call_of_an_embedding_has_its_ids_checked(ranks):
    def forward(model, first, second):
        return (model.embedding(first) + model.embedding(second)).square().mean()

    def case():
        ids = torch.arange(8).view(4, 2)
        pair = Pair(
            lambda: Calling(forward, embedding=nn.Embedding(8, 4)), (ids, ids), Layout(tp=2, split_weights=True)
        )
        for bad in ((ids + 1, ids), (ids, ids + 1)):
            with pytest.raises(sp.InputError, match="8"):
                pair.parallel.step(bad)
        pair.step((ids, ids))

    ranks(2).run(case)


def test_a_check_of_the_batch_that_compares_rows_costs_no_microbatches(ranks):
    def forward(model, x):
        if (x.flip(0) == x).all():
            raise ValueError
        return model.layer(x).square().mean()

    def case():
        pair = Pair(lambda: Calling(forward, layer=Layer()), X, PIECES)
        pair.step(X)
        with pytest.raises(sp.InputError, match="own check fails"):
            pair.parallel.step(torch.ones_like(X))

    ranks(2).run(case)
