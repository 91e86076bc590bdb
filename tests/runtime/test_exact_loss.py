"""A loss whose rows interact is the whole batch's."""

import functools
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn import functional

import stageplan as sp
from stageplan import Layout
from stageplan.lower.stage import LoweredStage
from tests.support.compare import (
    Pair,
    assert_near,
    assert_same_gradients,
    no_warnings,
    step_in_pieces,
    whole_gradients,
)
from tests.support.families import padded_tokens
from tests.support.marks import long, matrix
from tests.support.models import Calling, Layer, fast_links, llama, mlp, randn, tokens
from tests.support.sparse import Mixtures, sparse

X, Y = randn(8, 4, 8), randn(8, 4, 8, seed=2)


def root_of_a_mean(model, x, y):
    return ((model.layers(x) - y) ** 2 / x.shape[0]).sum().sqrt()


def dice(model, x, y):
    found, wanted = model.layers(x).sigmoid(), (y > 0).float()
    overlap = (found * wanted).sum((0, 1))
    return (1 - 2 * overlap / (found.sum((0, 1)) + wanted.sum((0, 1)))).mean() + (found - wanted).square().mean()


def against_both_views(model, x, y):
    a, b, rows = model.layers(x).mean(1), model.layers(y).mean(1), x.shape[0]
    return functional.cross_entropy(a @ torch.cat([a, b]).T, torch.arange(rows, device=x.device) + rows)


def two_towers(model, x, y):
    a, b = (functional.normalize(tower(each).mean(1)) for tower, each in zip(model.layers, (x, y)))
    logits, labels = a @ b.T * model.scale.exp() / model.scale, torch.arange(x.shape[0], device=x.device)
    return functional.cross_entropy(logits, labels) + functional.cross_entropy(logits.T, labels)


def supervised_contrast(model, x, y):
    features, labels = model.layers(x)[:, 0], y[:, 0, 0] > 0
    return -((features @ features.T).log_softmax(1) * (labels == labels[:, None])).mean()


def covariance(model, x, y):
    features = model.layers(x).flatten(0, 1)
    centred = features - features.mean(0)
    return (centred.T @ centred).square().mean() / features.shape[0] + (1 - features.std(0)).relu().mean()


def hardest_rows(model, x, y):
    losses = (model.layers(x) - y).square().mean((1, 2))
    return losses.topk(2).values.mean() + losses.max()


def integer_counts(model, x, y):
    """One follows from the batch, and one from the model. The pieces divide neither evenly."""
    errors, counted = (model.layers(x) - y).square().mean(-1), y[..., 0] > -0.3
    return (errors * counted).sum().sqrt() / counted.sum() + (errors * (errors > 1)).sum() / (errors > 1).sum()


LOSSES = {
    each.__name__: each
    for each in (root_of_a_mean, dice, against_both_views, two_towers, supervised_contrast, covariance, hardest_rows)
} | {"integer_counts": integer_counts}
LAYOUTS = {
    "pieces": Layout(pp=1, dp=2, zero=3, microbatches=2),
    "one microbatch": Layout(pp=1, dp=2, zero=1, microbatches=1),
    "pipeline": Layout(pp=2, microbatches=2, schedule="1f1b"),
    "zero bubble": Layout(pp=2, microbatches=4, schedule="zbv", recompute="none"),
    "model axis": Layout(pp=1, tp=2, microbatches=2, split_weights=True),
}
QUICK = [("against_both_views", "pieces"), ("two_towers", "pipeline")]


def model_for(loss):
    return Calling(loss, layers=nn.Sequential(mlp(2), mlp(2)), scale=nn.Parameter(torch.tensor(1.5)))


@pytest.mark.parametrize(("loss", "layout"), matrix(LOSSES, LAYOUTS, quick=QUICK))
def test_it_matches_one_process(ranks, loss, layout):
    def case():
        with no_warnings():
            pair = Pair(functools.partial(model_for, LOSSES[loss]), (X, Y), LAYOUTS[layout], cluster=fast_links(2))
            pair.step((X, Y))
            pair.step((X[:5], Y[:5]), scale=0.5)
            pair.evaluate((X, Y))

    ranks(2).run(case)


def preference(likelihoods):
    chosen, rejected = likelihoods.chunk(2)
    return -functional.logsigmoid(chosen - rejected).mean()


def likelihoods(model, ids, mask):
    logits = model.policy(input_ids=ids, attention_mask=mask).logits[:, :-1]
    return (logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0] * mask[:, 1:]).sum(1)


@pytest.mark.parametrize("is_joined_in_the_model", [True, long(False)])
def test_preference_pairs_stay_pairs(ranks, is_joined_in_the_model):
    ids, mask = padded_tokens()["input_ids"], padded_tokens()["attention_mask"]

    def joining(model, chosen, rejected, *masks):
        return preference(likelihoods(model, torch.cat([chosen, rejected]), torch.cat(masks)))

    def case():
        inputs = (*ids.chunk(2), *mask.chunk(2)) if is_joined_in_the_model else (ids, mask)
        forward = joining if is_joined_in_the_model else lambda *given: preference(likelihoods(*given))
        with no_warnings():
            pair = Pair(lambda: Calling(forward, policy=llama(1)), inputs, replace(LAYOUTS["pieces"], schedule="1f1b"))
            pair.step(inputs)
        return pair.parallel.plan.first_pass_seconds

    assert (ranks(2).run(case)[0] == 0) == is_joined_in_the_model  # then the pairs are rows


@pytest.mark.parametrize(
    ("layout", "schedule", "passes"),
    [
        ("pieces", "1f1b", 4),
        long("pieces", "gpipe", 2),
        long("one microbatch", "1f1b", 1),
        long("pipeline", "1f1b", 4),
        long("pipeline", "gpipe", 2),
    ],
)
def test_metrics_and_predictions_are_the_whole_batchs_and_a_first_pass_runs_only_where_needed(
    ranks, layout, schedule, passes
):
    def similarities(model, x, y):
        model.calls += 1
        return model.layers(x).mean(1) @ model.layers(y).mean(1).T

    def loss_fn(logits, _):
        labels = torch.arange(logits.shape[0], device=logits.device)
        return functional.cross_entropy(logits, labels), {"accuracy": (logits.argmax(1) == labels).float().mean()}

    def case():
        build = functools.partial(Calling, similarities, calls=torch.tensor(0))
        with (
            no_warnings(),
            mock.patch.object(LoweredStage, "__call__", autospec=True, side_effect=LoweredStage.__call__) as run,
        ):
            pair = Pair(
                lambda: build(layers=mlp(2)), (X, X), replace(LAYOUTS[layout], schedule=schedule), loss_fn=loss_fn
            )
            pair.step((X, X))
            assert run.call_count == passes
            pair.assert_same_buffers()
            expected = pair.reference(X, X).detach()
            assert_near(pair.parallel.metrics["accuracy"], loss_fn(expected, None)[1]["accuracy"], "the accuracy")
            assert_near(pair.parallel.predict((X, X)), expected, "the output")

    ranks(2).run(case)


@pytest.mark.long
def test_both_passes_draw_the_same_numbers(ranks):
    def forward(model, x):
        return functional.dropout(model.layer(x), 0.5).square().sum().sqrt()

    def case():
        parallel = sp.parallelize(
            Calling(forward, layer=nn.Linear(8, 8, bias=False)), X, layout=replace(LAYOUTS["pieces"], schedule="1f1b")
        )
        loss, (weight,) = parallel.step(X), parallel.parameters()
        # The loss is homogeneous in the weight, so this holds only if the seeds are for the draws that were made.
        assert_near((weight.grad.full_tensor() * weight.full_tensor()).sum().detach(), loss, "Euler's identity")

    ranks(2).run(case)


def test_it_can_be_turned_off(ranks):
    def case():
        with no_warnings():
            pair = Pair(functools.partial(model_for, dice), (X, Y), LAYOUTS["pieces"], exact_loss=False)
            step_in_pieces(pair, (X, Y))
            step_in_pieces(Pair(functools.partial(model_for, dice), (X, Y), plan=pair.parallel.plan), (X, Y))

    ranks(2).run(case)


def test_the_plan_prices_the_first_pass_and_says_so():
    exact, averaged = (
        sp.Planner(model_for(dice), (X, Y), exact_loss=each).search(
            fast_links(2), replace(LAYOUTS["pieces"], schedule="1f1b")
        )
        for each in (True, False)
    )
    searched = sp.Planner(model_for(dice), (X, Y)).search(fast_links(2), LAYOUTS["pieces"])
    assert searched.layout.schedule == "gpipe" and not searched.first_pass_seconds
    assert exact.first_pass_seconds == 2 * exact.stages[0].forward_seconds and not averaged.first_pass_seconds
    assert 1.2 < exact.step_seconds / averaged.step_seconds < 1.5
    assert all("runs forward twice" in text for text in (str(exact), exact.to_html())) and "twice" not in str(averaged)


@pytest.mark.parametrize(
    ("forward", "rows"),
    [
        (lambda m, x: m.last(m.first(x).cumsum(0)).mean(), 8),
        (lambda m, x: (m.first(x) @ m.last(x).T).logsumexp(1).mean(), 2**15),
    ],
    ids=["much of the model follows", "it takes too much memory"],
)
def test_what_is_too_large_for_a_tail_needs_one_microbatch(forward, rows):
    planner = sp.Planner(Calling(forward, first=Layer(), last=Layer()), randn(rows, 8))
    with pytest.raises(sp.LayoutError, match=r"need Layout\(microbatches=1\)"):
        planner.search(fast_links(2), LAYOUTS["pieces"])


def test_batch_norm_under_a_loss_whose_rows_interact_too(ranks):
    def case():
        build = lambda: nn.Sequential(Layer(), nn.Tanh(), nn.BatchNorm1d(8), Layer())  # noqa: E731
        Pair(build, X[:, 0], Layout(dp=2), loss_fn=lambda y, _: (y @ y.T).logsumexp(1).mean()).step(X[:, 0])

    ranks(2).run(case)


@pytest.mark.parametrize("batch", [padded_tokens, long(tokens)])
def test_only_sums_cross_the_cuts_for_a_balancing_loss(batch):
    planner = sp.Planner(sparse("mixtral", num_hidden_layers=4, output_router_logits=True), batch())
    plan = planner.search(fast_links(4), Layout(pp=4, microbatches=4, schedule="1f1b"))
    assert [len(stage.received) for stage in plan.stages] == [0, 3, 3, 3]  # the hidden state, the counts and the scores


@pytest.mark.long
def test_local_rows_and_a_context_axis(ranks):
    def forward(model, ids):
        features = model.encoder(ids).last_hidden_state.mean(1)
        return (features @ features.T).logsumexp(1).mean()

    def case():
        ids = tokens(7)["input_ids"]
        pair = Pair(lambda: Calling(forward, encoder=llama(1).model), ids, Layout(pp=1, dp=2, cp=2, microbatches=2))
        (expected := pair.reference(ids)).backward()
        assert_near(
            pair.parallel.step(ids.split(5)[pair.parallel.data_rank], local=True), expected.detach(), "the loss"
        )
        assert_same_gradients(pair.parallel, pair.reference)

    ranks(4).run(case)


def sorted_and_put_back(model, x):
    order = x[:, 0, 0].argsort()
    return (model.layers(x[order])[order.argsort()] - x).square().mean()


@pytest.mark.parametrize(
    "build",
    [
        lambda: model_for(sorted_and_put_back),
        long(lambda: Mixtures(between=lambda hidden: functional.dropout(hidden, 1e-9))),
    ],
)
def test_no_tail_takes_indices_that_hold_only_within_a_piece(ranks, build):
    def case():
        Pair(build, X, Layout(dp=2)).step(X)

    ranks(2).run(case)


@pytest.mark.long
@pytest.mark.parametrize("layout", ["pieces", "one microbatch"])
def test_a_loss_scale_saves_the_tails_gradients_from_underflow(ranks, layout):
    def forward(model, x):
        features = model.layers(x).mean(1)
        return 1e-6 * (features @ features.T).float().logsumexp(1).mean()

    def case():
        pair = Pair(
            lambda: Calling(forward, layers=mlp(2)), X, LAYOUTS[layout], mp_policy=MixedPrecisionPolicy(torch.float16)
        )
        pair.parallel.step(X, scale=2.0**16)
        (pair.reference(X) * 2**16).backward()
        for name, found in whole_gradients(pair.parallel).items():
            expected = pair.reference.get_parameter(name).grad
            assert (found - expected).norm() < 5e-3 * expected.norm(), name  # a few of float16's steps of 1e-3

    ranks(2).run(case)


@pytest.mark.long
def test_a_tail_for_a_metric_leaves_the_context_axis_open(ranks):
    def loss_fn(hidden, _):
        last = hidden.cumsum(1)[:, -1]
        return hidden.square().mean(), {"nearest": (last @ last.T).amax(1).mean()}

    def case():
        pair = Pair(lambda: mlp(2), X, Layout(pp=1, cp=2, microbatches=2), loss_fn=loss_fn)
        pair.step(X)
        assert_near(pair.parallel.metrics["nearest"], loss_fn(pair.reference(X), None)[1]["nearest"].detach(), "it")

    ranks(2).run(case)
