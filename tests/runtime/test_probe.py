"""An operator without a rule is run, to see whether it keeps the rows apart."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import stageplan as sp
from stageplan import Layout
from tests.support.compare import Pair, no_warnings, whole_gradients
from tests.support.marks import long
from tests.support.models import Calling, Layer, randn

X = randn(4, 3, 8)


def opaque(name, kernel):
    """A custom operator with the gradient of its kernel."""
    operator = torch.library.custom_op(f"probed::{name}", kernel, mutates_args=(), schema="(Tensor x) -> Tensor")
    operator.register_fake(torch.empty_like)

    def backward(ctx, gradient):
        return torch.func.vjp(kernel, ctx.saved_tensors[0])[1](gradient)[0]

    operator.register_autograd(backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
    return operator


def function(backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.flip(1)

    Custom.backward = staticmethod(lambda ctx, gradient: backward(gradient.flip(1)))
    return Custom.apply


def around(middle):
    forward = lambda m, x: m.last(middle(m.first(x))).square().mean()  # noqa: E731
    return lambda: Calling(forward, first=Layer(), last=Layer())


APART = {
    "a scan": lambda: opaque("scan", lambda x: x.cumsum(1).sin()),
    "a root of positive numbers": lambda: opaque("root", lambda x: x.sqrt().flip(2)),
    "noise": lambda: opaque("noise", functional.dropout),
    "torch's own": lambda: lambda x: torch.fft.irfft(torch.fft.rfft(x).square()),
    "a Function": lambda: function(lambda gradient: gradient / gradient.norm(dim=2, keepdim=True)),
}
TOGETHER = {
    "a mean": lambda: opaque("centre", lambda x: x - 0.01 * x.mean(0)),
    "earlier rows": lambda: opaque("rising", lambda x: x.cumsum(0)),
    "the count of rows": lambda: opaque("share", lambda x: x / len(x)),
    "a row's number": lambda: opaque("numbered", lambda x: x + torch.arange(len(x))[:, None, None]),
    "only the backward, for large gradients": lambda: function(lambda g: g / g.norm().clamp(min=50)),
    "a kernel that does not run": lambda: opaque("failing", lambda x: x[100]),
}


@pytest.mark.own_captures
@pytest.mark.parametrize("name", [*APART, *TOGETHER])
def test_only_an_operator_that_keeps_rows_apart_gets_microbatches(name):
    model = around((APART | TOGETHER)[name]())()
    state = torch.get_rng_state()
    planner, cluster, pins = sp.Planner(model, X), sp.Cluster.preset("cpu", 1, 2), Layout(dp=2, microbatches=2)
    assert torch.equal(state, torch.get_rng_state())
    if name in APART:
        assert not planner.search(cluster, pins).first_pass_seconds
    else:
        with pytest.raises(sp.LayoutError, match="rows of a batch interact"):
            planner.search(cluster, pins)


@pytest.mark.own_captures
def test_both_kinds_match(ranks):
    def case():
        recurrent = lambda m, x: m.last(m.lstm(m.first(x))[0]).square().mean()  # noqa: E731
        with no_warnings():
            Pair(around(APART["a scan"]()), X, Layout(dp=2, microbatches=2, zero=3)).step(X)
            Pair(around(TOGETHER["a row's number"]()), X, Layout(dp=2)).step(X)
            lstm = lambda: Calling(recurrent, first=Layer(), lstm=nn.LSTM(8, 8, batch_first=True), last=Layer())  # noqa: E731
            pair = Pair(lstm, X, Layout(cuts=["lstm"], microbatches=2))
            pair.step(X), pair.step(X)

    ranks(2).run(case)


@pytest.mark.own_captures
@pytest.mark.parametrize("microbatches", [long(1), 2])
def test_what_only_real_values_show_is_refused_before_any_gradient(ranks, microbatches):
    def case():
        capped = opaque("capped", lambda x: x / (x.abs().amax() / 10).clamp(min=1))
        pair = Pair(around(capped), X, Layout(dp=2, microbatches=microbatches))
        with pytest.raises(sp.LayoutError, match=r"capped.*on this batch a row's result depends on the others"):
            pair.parallel.step(100 * X)
        assert all(gradient is None for gradient in whole_gradients(pair.parallel).values())
        pair.step(X)

    ranks(2).run(case)


@pytest.mark.own_captures
def test_an_operator_that_draws_without_saying_so_draws_once_for_all_stages(ranks):
    def case():
        noise = opaque("untagged", torch.rand_like)
        kept = Calling(lambda m, x: x * m.one, one=nn.Parameter(torch.ones(8)))
        last = Calling(lambda m, y, drawn: m.layer(y - drawn), layer=nn.Linear(8, 8, bias=False))
        model = Calling(lambda m, x: m.last(m.first(drawn := noise(x)), drawn).abs().mean(), first=kept, last=last)
        assert sp.parallelize(model, X, layout=Layout(cuts=["last"], microbatches=2)).step(X) == 0

    ranks(2).run(case)
