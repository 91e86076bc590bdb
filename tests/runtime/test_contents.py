"""Code that reads tensors' values and still has one graph: selections by a mask, checks that raise, scaled noise."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import stageplan as sp
from stageplan import Layout
from stageplan.capture.eager.callees import Choices
from tests.support.compare import Pair, assert_near, counting_captures, matches, no_warnings, whole_gradients
from tests.support.graphs import captured
from tests.support.marks import long, matrix
from tests.support.models import Calling, Layer, Tagger, llama, mlp, randn, token_loss, tokens

X, Y = randn(6, 4, 8), randn(6, 4, 8, seed=2)
Y[:3] = -Y[:3].abs()  # so that some pieces select nothing
Y[4, 1] = torch.nan
IDS, LABELS = tokens(6, 11, 37).values()
LAYOUTS = {
    "dp": Layout(pp=1, dp=2, microbatches=2),
    "pp": Layout(pp=2, microbatches=3),
    "tp": Layout(pp=1, tp=2, microbatches=1, split_weights=True),
}


def selecting(function):
    return lambda: Calling(
        lambda m, x, y: function(m, m.body(x), y), body=mlp(2), last=Layer(), scale=nn.Parameter(torch.ones(()))
    )


def by_count(_, x, y):
    chosen = x[y[..., 0] > 0]
    return chosen.square().sum() / chosen.numel() + chosen.mean(0).sum() + chosen.flatten().exp().mean()


def written_back(m, x, y):
    x = x.clone()
    x[y[..., 0] > 0] = m.last(x[y[..., 0] > 0])
    return x.square().mean()


SELECTIONS = {
    "written back": written_back,
    "squared error": lambda _, x, y: F.mse_loss(x[y > 0], y[y > 0]),
    "missing targets": lambda _, x, y: (x - y)[~y.isnan()].abs().mean(),
    "a logarithm": lambda m, x, y: (
        ((x[x > 0.1] - 0.6).abs() * m.scale).log().sum() + (y[y > 0.6] - 0.6).log().mul(m.scale).mean()
    ),
    "through a layer": lambda m, x, y: m.last(x[y[..., 0] > 0]).square().mean(),
    "whole rows": lambda _, x, y: x[y[:, 0, 0] > -0.5].sum(-1).square().mean(),
    "features": lambda _, x, y: x[..., torch.arange(8) % 3 == 0].sum(-1).square().mean(),
    "masked_select": lambda _, x, y: x.masked_select(y[..., :1] > 0).square().mean(),
    "by count": by_count,
    "shifted labels": lambda _, x, y: F.cross_entropy(
        x[y[..., 0] > 0], y[..., 0].ceil().clamp(max=8).long()[y[..., 0] > 0] - 1
    ),
    "a divisor": lambda _, x, y: (x[y > 0] * (12 // y.ceil().long()[y > 0])).mean(),
    "back into the rows": lambda _, x, y: (x - x[y > 0].mean()).square().mean(),
}


@pytest.mark.parametrize(("loss", "layout"), matrix(SELECTIONS, LAYOUTS, quick=[("squared error", "dp")]))
def test_what_a_mask_selects_may_end_in_a_sum_or_a_mean(ranks, loss, layout):
    def case():
        with no_warnings():
            pair = Pair(selecting(SELECTIONS[loss]), (X, Y), LAYOUTS[layout])
            pair.step((X, Y))
            pair.step((X[1:], Y[1:]))
            pair.evaluate((X, Y))

    ranks(2).run(case)


def selected_tokens(logits, labels):
    kept = labels != -100
    return F.cross_entropy(logits[kept], labels[kept]), {"hits": (logits.argmax(-1) == labels)[kept].float().mean()}


@pytest.mark.long
def test_selected_logits_still_join_their_head(ranks):
    def case():
        pair = Pair(lambda: Tagger(37), IDS, LAYOUTS["dp"], target=LABELS, loss_fn=selected_tokens)
        pair.step(IDS, LABELS)
        assert_near(pair.parallel.metrics["hits"], selected_tokens(pair.reference(IDS), LABELS)[1]["hits"], "hits")

    ranks(2).run(case)
    graph = captured(Tagger(37), IDS, target=LABELS, loss_fn=selected_tokens).graph
    assert any(operator.name == "linear_cross_entropy" for operator in graph.operators)


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (lambda _, x, y: F.mse_loss(x[y > 0], x[y < 0]), "another mask"),
        long(lambda _, x, y: x[y > 0].cumsum(0).sum(), "`cumsum`.*apart"),
        long(lambda _, x, y: x[y > 0].max(), "`max`.*apart"),
        long(lambda _, x, y: x[y > 0].softmax(0).square().sum(), "`softmax`.*apart"),
        long(lambda _, x, y: x[y[..., 0] > 0].T.flatten().square().sum(), "apart"),
        long(lambda _, x, y: x.sum() + x[y > 0].shape[0], "as a number"),
        long(lambda _, x, y: x[y > 0][x[y > 0] > 0].sum(), "selects again"),
    ],
)
def test_other_uses_of_a_selection_run_eagerly(ranks, loss, cause):
    without_eager_regions = mock.patch.object(Choices, "learns_from", return_value=False)
    with without_eager_regions, pytest.raises(sp.CaptureError, match=f"(?s){cause}.*torch.where.*test_contents.py"):
        captured(selecting(loss)(), (X, Y))
    if cause != "another mask":  # whose sizes differ
        assert ranks(2).run(matches, selecting(loss), (X, Y), Layout(dp=2))[0].eager


def checking(model, x):
    if (x > 50).any() or not torch.allclose(x, x.clamp(min=-50)):
        raise ValueError(f"An input is as large as {x.abs().max()}")
    assert x.mean().item() < 10
    hidden = model.first(x)
    largest = hidden.abs().max().item()
    if largest > 30:
        raise FloatingPointError
    return model.second(hidden).square().mean()


@pytest.mark.parametrize("layout", ["pp", long("dp"), long("tp")])
def test_a_check_that_only_raises_is_made_at_run_time_on_every_rank(ranks, layout):
    def case():
        with no_warnings():
            pair = Pair(lambda: Calling(checking, first=Layer(), second=Layer()), X, LAYOUTS[layout])
        for number, line in [(60, "x > 50"), (-60, "x > 50"), (None, "x.mean")]:
            bad = X + 11 if number is None else X.index_fill(0, torch.tensor(5), number)
            with pytest.raises(sp.InputError, match=rf"(?s)own check fails.*test_contents.py.*{line}"):
                pair.parallel.step(bad)
        pair.step(X)  # those added nothing to the gradients
        pair.step(X.index_fill(0, torch.tensor(5), 20))  # the mean of that row alone would fail
        for call in (pair.parallel.step, pair.parallel.evaluate, pair.parallel.predict)[: 1 if layout == "pp" else 3]:
            with pytest.raises(sp.InputError, match="largest > 30"):
                call(X.index_fill(0, torch.tensor(5), 40))

    ranks(2).run(case)


class Asserting(Layer):
    def forward(self, x):
        torch._assert((x < 30).all(), "too large")
        torch._assert_async((x > -30).all())
        return super().forward(x) + 10


def test_torchs_own_assertions_are_made_in_every_layer(ranks):
    def case():
        small = X / 100
        layers = lambda: nn.Sequential(Asserting(), Asserting(), Asserting())  # noqa: E731
        pair = Pair(layers, small, LAYOUTS["dp"], loss_fn=lambda y, _: y.square().mean())
        pair.step(small)
        for shift, line in ((15, "x < 30"), (-40, "x > -30")):  # the first fails only in the last layer
            with pytest.raises(sp.InputError, match=f"(?s)own check fails.*{line}"):
                pair.parallel.step(small + shift)

    ranks(2).run(case)


def checking_several(model, x):
    if (x > 50).any() and (x < -50).any():
        raise ValueError("both")
    for is_strict, limit in ((False, 20), (True, 70)):
        if (x > limit).any() and is_strict:
            raise ValueError(f"over {limit}")
    if model.training and (x < -70).any():
        raise ValueError("under")
    return model.layer(x).square().mean()


def test_a_condition_of_several_parts_fails_only_if_all_do_in_whatever_order(ranks):
    def with_entries(first, last):
        return X.index_fill(0, torch.tensor(0), first).index_fill(0, torch.tensor(5), last)

    def case():
        pair = Pair(lambda: Calling(checking_several, layer=Layer()), X, LAYOUTS["dp"])
        for first, last, line in [(60, -60, "x > 50"), (80, 0, "x > limit"), (0, -80, "x < -70")]:
            with pytest.raises(ValueError):
                pair.reference(with_entries(first, last))
            with pytest.raises(sp.InputError, match=rf"(?s)own check fails.*{line}"):
                pair.parallel.step(with_entries(first, last))
        pair.step(with_entries(60, 0))
        pair.step(with_entries(0, -60))

    ranks(2).run(case)


class Checked(Layer):
    def forward(self, x):
        if x.abs().max() > 30:
            raise ValueError("too large")
        return super().forward(x) * 4


@pytest.mark.long
def test_checks_in_repeated_layers_and_in_torchs_distributions(ranks):
    def likelihood(output, target):
        # Any `torch.compile` in the process turns validation off by default, and bitsandbytes has one at import.
        return -torch.distributions.Normal(output, target.abs(), validate_args=True).log_prob(target).mean()

    def case():
        small = X / 100
        pair = Pair(
            lambda: nn.Sequential(Checked(), Checked(), Checked()), small, LAYOUTS["dp"], target=X, loss_fn=likelihood
        )
        pair.step(small, X)
        with pytest.raises(sp.InputError, match="> 30"):
            pair.parallel.step(small + 3, X)  # only the last layer's fails
        with pytest.raises(sp.InputError, match="distribution"):
            pair.parallel.step(small[:3], X[:3] * pair.parallel.data_rank, local=True)

    ranks(2).run(case)


def raises_on_one_way(_, x):
    if x.sum() > 0:
        if x.mean() > 1:
            raise ValueError
        x = -x
    return x.sum()


def test_a_branch_that_does_more_than_raise_runs_eagerly(ranks):
    def build():
        return Calling(lambda m, x: raises_on_one_way(None, m.layer(x)), layer=Layer())

    assert [region.name for region in ranks(1).run(matches, build, X)[0].eager] == ["raises_on_one_way"]


@pytest.mark.long
@pytest.mark.parametrize("layout", [Layout(pp=2, microbatches=2), Layout(pp=1, cp=2), LAYOUTS["tp"]], ids=str)
def test_neftunes_noise_has_its_size_at_each_length(ranks, layout):
    from transformers.integrations.neftune import activate_neftune

    def case():
        model, seen = llama(2), []
        activate_neftune(model, 5.0)
        table = model.get_input_embeddings().weight.detach().clone()

        def loss_fn(output, ids):
            noise = output.hidden_states[0] - table[ids]
            return token_loss(output.logits, ids), {"most": noise.abs().max(), "power": noise.square().mean()}

        ids = tokens(8, 48)["input_ids"]
        parallel = sp.parallelize(
            model, {"input_ids": ids, "output_hidden_states": True}, target=ids, loss_fn=loss_fn, layout=layout
        )
        for _ in range(2):  # transformers installs its hooks in the first call
            parallel.step({"input_ids": ids, "output_hidden_states": True}, ids)
        with counting_captures() as captures:
            for length in (48, 24):
                parallel.step({"input_ids": ids[:, :length], "output_hidden_states": True}, ids[:, :length])
                bound = 5 / (length * 32) ** 0.5
                seen.append((parallel.metrics["most"] / bound, parallel.metrics["power"] / bound**2))
        assert not captures.called and all(each.isfinite().all() for each in whole_gradients(parallel).values())
        assert all(0.99 < most < 1.001 and 0.3 < power < 0.37 for most, power in seen), seen

    ranks(2).run(case)


@pytest.mark.parametrize("build", ["mlp", long("llama")])
def test_a_python_number_that_changes_at_every_step_is_not_captured_at_every_step(ranks, build):
    def model():
        return (
            llama(2)
            if build == "llama"
            else Calling(lambda m, x, count: m.layer(x).square().sum() / count, layer=Layer())
        )

    def batch(count):
        return tokens() | {"num_items_in_batch": count} if build == "llama" else (X, count)

    def case():
        pair = Pair(model, batch(10), LAYOUTS["dp"])
        with no_warnings(), counting_captures() as captures:
            for count in (10, 11, 12, 13, 7, 10):
                pair.step(batch(count))
        assert captures.call_count == 2
        with pytest.raises(sp.InputError, match="called with"):
            pair.parallel.step(batch(1 + torch.distributed.get_rank()))

    ranks(2).run(case)


@pytest.mark.long
def test_a_python_number_that_picks_a_way_is_still_followed(ranks):
    def forward(model, x, depth):
        for _ in range(depth):
            x = model.layer(x)
        return x.square().mean()

    def case():
        pair = Pair(lambda: Calling(forward, layer=Layer()), (X, 1), Layout(microbatches=1))
        with pytest.warns(UserWarning, match="The input '1' keeps changing"):
            for depth in (1, 2, 3, 4, 2):
                pair.step((X, depth))

    ranks(1).run(case)


@pytest.mark.long
@pytest.mark.parametrize(
    "weight",
    [lambda n: 2**-n, lambda n: n if isinstance(n, int) else 2 * n, lambda n: (n + 10**7) / 3 - (n + 10**7) // 3 + 1],
    ids=["a negative power", "by type", "a large quotient"],
)
def test_a_number_stays_pythons_where_a_tensor_would_give_another_result(ranks, weight):
    def case():
        pair = Pair(lambda: Calling(lambda m, x, n: m.layer(x).square().mean() * weight(n), layer=Layer()), (X, 1))
        for number in range(1, 6):
            pair.step((X, number))

    ranks(1).run(case)


def test_an_item_that_is_used_after_its_check_runs_eagerly(ranks):
    def forward(model, x):
        count = (x > 0).sum().item()
        assert count > 0
        return model.layer(x).sum() / count

    assert ranks(1).run(matches, lambda: Calling(forward, layer=Layer()), X)[0].eager
