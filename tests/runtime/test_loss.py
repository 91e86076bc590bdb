"""The loss and its gradients are the whole batch's, however the rows are split."""

import functools

import pytest
import torch
from torch.nn import functional

from stageplan import Layout
from tests.support.compare import Pair, assert_near, matches, step_in_pieces, whole_gradients
from tests.support.marks import few_by_default, long, matrix
from tests.support.models import Calling, Layer, Tagger, fast_links, llama, mlp, randn, token_loss, tokens


@pytest.mark.parametrize(
    ("count", "pins"), [long(2, {"pp": 2}), (2, {"dp": 2, "zero": 3}), long(4, {"pp": 2, "dp": 2})]
)
def test_mean_and_sum_losses_with_any_number_of_microbatches(ranks, count, pins):
    def case():
        for reduction in ("mean", "sum"):
            for microbatches in (2, 4, 8):
                loss_fn = functools.partial(functional.mse_loss, reduction=reduction)
                layout = Layout(microbatches=microbatches, **pins)
                matches(lambda: mlp(2), randn(16, 8), layout, target=randn(16, 8, seed=2), loss_fn=loss_fn)

    ranks(count).run(case)


def uneven_labels():
    """Rows with 0, 1, 5 and 16 labels that count."""
    batch = tokens(4, 16, 16)
    counted = torch.arange(16) < torch.tensor([0, 1, 5, 16])[:, None]
    return batch["input_ids"], batch["input_ids"].flip(1).masked_fill(~counted, -100)


LAYOUTS = {
    "pp": Layout(pp=2, microbatches=4),
    "dp": Layout(dp=2, microbatches=2),
    "tp": Layout(tp=2, microbatches=4, shard={"head.*": 0}),
}


@pytest.mark.parametrize(("name", "is_weighted"), matrix(LAYOUTS, [False, True], quick=[("pp", False), ("dp", True)]))
def test_microbatches_with_unequal_counts_of_labels(ranks, name, is_weighted):
    layout, class_weights = LAYOUTS[name], torch.linspace(0.2, 2, 16) if is_weighted else None

    def case():
        ids, labels = uneven_labels()
        loss_fn = functools.partial(token_loss, weight=class_weights)
        pair = Pair(Tagger, ids, layout, target=labels, loss_fn=loss_fn, cluster=fast_links(2))
        pair.step(ids, labels)
        pair.parallel.zero_grad()
        assert pair.parallel.step(ids, torch.full_like(labels, -100)).isnan()  # as torch gives for an empty mean
        assert all(not gradient.any() for gradient in whole_gradients(pair.parallel).values())

    ranks(2).run(case)


def masked_mean(logits, labels):
    counted = (labels >= 0).float()
    return (token_loss(logits, labels, reduction="none") * counted.flatten()).sum() / counted.sum().clamp(min=1)


def normalised_weights(logits, labels):
    weights = (labels + 101).float()
    return (logits.square().mean(-1) * (weights / weights.sum())).sum()


def by_row_count(logits, labels):
    return 1 + logits.sin().sum() / logits.shape[0] - (logits / logits.numel()).sum()


def mean_of_row_means(logits, labels):
    last = logits[torch.arange(logits.shape[0]), labels.argmax(1)]
    return torch.stack([last.mean(), logits.mean(0).sum(), 2 - logits.transpose(0, 1).flatten(0, 1).mean()]).mean()


def row_count_in_other_places(logits, labels):
    weights = torch.where(labels >= 0, 1 / labels.shape[0], 0.0).masked_fill(labels == 3, 2 / labels.shape[0])
    return torch.sub(1, (logits[..., 0] * weights).sum()) + torch.true_divide(logits.cos(), labels.shape[0]).sum()


def picked_by_position(logits, labels):
    labels = labels.flatten().clone()
    labels[labels < 0] = 0
    picked = logits.flatten(0, 1).log_softmax(-1)[torch.arange(labels.shape[0]), labels]
    count = torch.count_nonzero(labels)
    return torch.where(count > 0, -(picked * (labels > 0)).sum() / count, 0.0)


def sums_written_as_products(logits, labels):
    losses, weights = logits.square().mean(-1), (labels + 101).float()
    by_position = torch.einsum("tb,btv->vt", weights.T, logits) / weights.sum()
    by_row = losses[:, 0] @ weights[:, 0] + (weights[None, :, 1] @ losses).mean() + (losses.T @ weights[:, 2]).sum()
    return (by_row + torch.einsum("bt,bt->", losses, weights)) / weights.sum() + by_position[:3, 1].sum()


@pytest.mark.parametrize(
    "loss_fn",
    [
        row_count_in_other_places,
        long(picked_by_position),
        masked_mean,
        normalised_weights,
        long(by_row_count),
        long(mean_of_row_means),
        long(sums_written_as_products),
    ],
)
def test_losses_written_by_hand_are_exact(ranks, loss_fn):
    def case():
        ids, labels = uneven_labels()
        pair = Pair(Tagger, ids, Layout(dp=2, microbatches=2), target=labels, loss_fn=loss_fn)
        pair.step(ids, labels)
        pair.step(ids[1:], labels[1:])

    ranks(2).run(case)


def test_each_term_of_a_loss_has_its_own_denominator(ranks):
    def forward(model, ids, labels):
        first = model.first(model.embedding(ids))
        second = model.second(first)
        penalty = model.first.up.weight.square().sum()
        return token_loss(model.head(second), labels) + 0.3 * first.square().mean() + second.abs().mean() + penalty

    def build():
        parts = {
            "embedding": torch.nn.Embedding(16, 8),
            "first": Layer(),
            "second": Layer(),
            "head": torch.nn.Linear(8, 16),
        }
        return Calling(forward, **parts)

    ranks(4).run(matches, build, uneven_labels(), Layout(dp=2, microbatches=2, cuts=["second"]))


def test_an_example_with_one_tensor_as_ids_and_labels(ranks):
    def case():
        ids = tokens()["input_ids"]
        Pair(lambda: llama(2), {"input_ids": ids, "labels": ids}, Layout(pp=2, microbatches=2)).step(tokens())

    ranks(2).run(case)


def test_smoothing_class_weights_and_a_z_loss_on_a_split_vocabulary(ranks):
    def loss_fn(logits, labels):
        loss = token_loss(logits, labels, label_smoothing=0.1, weight=torch.linspace(0.2, 2, 101))
        return loss + 1e-2 * logits.logsumexp(-1).square().mean()

    ids, labels = tokens(vocabulary=101).values()
    layout = Layout(tp=4, microbatches=2, split_weights=True, shard={"head.weight": 0})
    plan = ranks(4).run(
        matches, lambda: Tagger(101), ids, layout, target=labels, loss_fn=loss_fn, cluster=fast_links(4)
    )[0]
    logits_bytes = 4 * 12 * 101 * 4
    assert all(c.bytes < logits_bytes for sharding in plan.stages[0].shardings for c in sharding.collectives)


def test_metrics_are_the_whole_batchs(ranks):
    def loss_fn(logits, labels):
        loss, counted = token_loss(logits, labels), labels >= 0
        accuracy = ((logits.argmax(-1) == labels) & counted).sum() / counted.sum()
        extremes = {"largest": logits.max(), "smallest": logits.amin()}
        return loss, {"accuracy": accuracy, "perplexity": loss.exp(), "labels": counted.sum(), "rate": 0.5, **extremes}

    def case():
        ids, labels = uneven_labels()
        pair = Pair(Tagger, ids, Layout(pp=2, dp=2, microbatches=2), target=labels, loss_fn=loss_fn)
        for call, rows in ((pair.step, slice(4)), (pair.parallel.evaluate, slice(1, 4))):
            call(ids[rows], labels[rows])
            expected = loss_fn(pair.reference(ids[rows]), labels[rows])[1]
            assert pair.parallel.metrics.keys() == expected.keys()
            for name, metric in pair.parallel.metrics.items():
                assert_near(metric, torch.as_tensor(expected[name]).detach(), name)

    ranks(4).run(case)


INTERACTING = {
    "sqrt": lambda output, target: functional.mse_loss(output, target).sqrt(),
    "cumsum": lambda output, target: output.cumsum(0).square().mean(),
    "sub": lambda output, target: (output - output.mean(0) / 2).square().mean(),
    "matmul": lambda output, target: functional.cross_entropy(output @ target.T, torch.arange(output.shape[0])),
}


@pytest.mark.parametrize("operator", few_by_default(INTERACTING, "sqrt", "matmul"))
def test_interacting_rows_match_or_give_the_mean_over_pieces_if_asked(ranks, operator):
    def case():
        x, y = randn(8, 8), randn(8, 8, seed=2)
        options = {"target": y, "loss_fn": INTERACTING[operator]}
        matches(lambda: mlp(2), x, Layout(dp=2, microbatches=2), **options)
        step_in_pieces(Pair(lambda: mlp(2), x, Layout(dp=2, microbatches=2), exact_loss=False, **options), x, y)

    ranks(2).run(case)
