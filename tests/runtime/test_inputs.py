"""Batches that change, other graphs of the same model, and batches that cannot be used."""

import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.nn import functional

import stageplan as sp
from stageplan import Layout
from tests.support.compare import Pair, assert_near, assert_same_gradients, matches, whole_gradients
from tests.support.marks import long
from tests.support.models import Calling, Layer, Tagger, fast_links, gpt2, llama, mlp, randn, token_loss, tokens


@pytest.mark.parametrize(("count", "pins"), [(4, {"tp": 4}), long(4, {"pp": 2, "tp": 2})], ids=str)
@pytest.mark.long
def test_lengths_change_under_a_plan_that_splits_the_sequence(ranks, count, pins):
    def case():
        layout = Layout(microbatches=2, shard={"*": None}, **pins)
        pair = Pair(lambda: llama(2), tokens(length=12), layout, cluster=fast_links(count))
        assert any("S1 R -> S1" in each.strategies for stage in pair.parallel.plan.stages for each in stage.shardings)
        for seed, length in enumerate((8, 9, 5, 8)):
            pair.step(tokens(length=length, seed=seed))

    ranks(count).run(case)


def test_a_sliding_window_is_dropped_only_for_lengths_within_it(ranks):
    def case():
        config = transformers.MistralConfig(
            **{**llama(1).config.to_dict(), "sliding_window": 8, "model_type": "mistral"}
        )
        pair = Pair(lambda: transformers.MistralForCausalLM(config), tokens(length=8))
        for length in (8, 12, 6):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                pair.step(tokens(length=length))

    ranks(1).run(case)


@pytest.mark.parametrize(
    "pins", [{"pp": 2, "dp": 2, "zero": 3}, long({"pp": 2, "tp": [1, 2]}), long({"dp": 4, "zero": 0})], ids=str
)
def test_short_batches_are_filled_with_rows_that_carry_no_weight(ranks, pins):
    def loss_fn(logits, labels):
        return token_loss(logits, labels) + logits.square().mean() + 1e-3 * logits.sum()

    def case():
        ids, labels = tokens(vocabulary=16).values()
        pair = Pair(Tagger, ids, Layout(microbatches=2, **pins), target=labels, loss_fn=loss_fn)
        for rows in (8, 5, 1):
            pair.step(ids[:rows], labels[:rows])

        pair = Pair(Tagger, ids[:1], Layout(microbatches=2, **pins), target=labels[:1], loss_fn=loss_fn)
        pair.step(ids[:1], labels[:1])
        with pytest.warns(UserWarning, match="larger than") as caught:
            pair.step(ids, labels)
            pair.step(ids[:6], labels[:6])
        assert len(caught) == 1

    ranks(4).run(case)


@pytest.mark.long
@pytest.mark.parametrize(
    "pins", [{"pp": 2, "dp": 2, "zero": 1}, long({"dp": 2, "tp": 2, "zero": 3, "split_weights": True})], ids=str
)
def test_evaluate_and_predict_in_any_order_have_no_dropout_and_change_nothing(ranks, pins):
    def case():
        pair = Pair(lambda: gpt2(2, resid_pdrop=0.5).eval(), tokens(), Layout(microbatches=2, **pins))
        parallel, reference = pair.parallel, pair.reference.eval()
        optimizer = torch.optim.SGD(parallel.parameters(), 0.5)
        with torch.inference_mode():
            before = parallel.evaluate(tokens())
        assert_near(before, reference(**tokens()).loss.detach(), "the loss")
        assert all(parameter.grad is None for parameter in parallel.parameters())

        assert abs(parallel.step(tokens()) - before) > 1e-4  # the model came in eval mode, yet a step has dropout
        gradients = whole_gradients(parallel)
        assert_near(parallel.evaluate(tokens(3, 7)), reference(**tokens(3, 7)).loss.detach(), "the loss")
        ids = {"input_ids": tokens(5, 7)["input_ids"]}
        output = parallel.predict(ids)
        assert type(output) is type(reference(**ids))
        assert_near(output.logits, reference(**ids).logits.detach(), "the logits")
        torch.testing.assert_close(whole_gradients(parallel), gradients, rtol=0, atol=0)

        optimizer.step()
        assert parallel.evaluate(tokens()) < before

    ranks(4).run(case)


@pytest.mark.long
def test_predict_gives_outputs_of_every_stage_in_their_own_structure(ranks):
    def forward(model, x):
        first = model.first(x)
        return {
            "early": first.transpose(0, 1).flatten(0, 1),
            "late": [model.second(first) > 0, None, 3],
            "table": model.first.up.bias * 2,
            "mean": first.mean(),
        }

    def case():
        layout = Layout(cuts=["second"], tp=2, microbatches=2)
        pair = Pair(
            lambda: Calling(forward, first=Layer(), second=Layer()),
            randn(4, 3, 8),
            layout,
            loss_fn=lambda out, _: out["mean"] + out["late"][0].float().mean(),
        )
        torch.testing.assert_close(pair.parallel.predict(randn(3, 5, 8)), pair.reference(randn(3, 5, 8)))

    ranks(4).run(case)


def test_keywords_nones_unbatched_tables_other_batch_dimensions_and_flags(ranks):
    def forward(model, x, mask, nothing, extras, double):
        assert nothing is None
        hidden = model.first(x + extras["table"]) * mask.unsqueeze(-1)
        hidden = model.second(hidden + extras["by_time"].transpose(0, 1)) * mask.unsqueeze(-1) + extras["table"]
        return (2 * hidden if double else hidden).square().mean()

    def case():
        extras = {"table": randn(5, 8, seed=2), "by_time": randn(5, 8, 8, seed=3)}
        batch = {"x": randn(8, 5, 8), "mask": randn(8, 5) > 0, "nothing": None, "extras": extras, "double": False}
        dims = {"extras": None, "extras.by_time": 1}
        layout = Layout(cuts=["second"], dp=2, microbatches=2, zero=3)
        pair = Pair(lambda: Calling(forward, first=Layer(), second=Layer()), batch, layout, batch_dims=dims)
        for double in (False, True, False):
            pair.step(batch | {"double": double})
        with pytest.raises(sp.InputError, match=r"'extras.by_time' has 5 rows.*batch_dims"):
            sp.parallelize(Calling(forward, first=Layer(), second=Layer()), batch)
        with pytest.raises(sp.InputError, match="batch_dims names 'msak'"):
            sp.parallelize(Calling(forward, first=Layer(), second=Layer()), batch, batch_dims=dims | {"msak": 1})

    ranks(4).run(case)


@pytest.mark.parametrize(("count", "tp", "schedule"), [(4, 1, "1f1b"), long(4, 1, "gpipe"), long(8, 2, "1f1b")])
def test_integer_boolean_and_detached_values_cross_several_cuts(ranks, count, tp, schedule):
    def forward(model, x):
        first = model.a(x)
        best, positive, frozen = first.argmax(-1), first > 0, first.detach()
        hidden = model.d(model.c(model.b(first) * first) + frozen) + first
        return (hidden * positive).square().mean() + hidden.gather(-1, best[..., None]).mean()

    def with_noise(model, x):
        """Zero if the loss sees the noise that the first stage drew."""
        noise = torch.randn_like(x)
        early = 0 * model.a(x) + noise
        return (early + 0 * model.d(model.c(model.b(early))) - noise).square().mean()

    def build(function=forward):
        return Calling(function, **{name: Layer() for name in "abcd"})

    def case():
        x, layout = randn(4, 6, 8), Layout(cuts=list("bcd"), tp=tp, microbatches=4, schedule=schedule)
        matches(build, x, layout, cluster=fast_links(count))
        assert sp.parallelize(build(with_noise), x, layout=layout).step(x) == 0

    ranks(count).run(case)


@pytest.mark.parametrize(
    "pins", [{"pp": 2, "dp": 2}, long({"dp": 2, "tp": 2}), long({"pp": 2, "tp": [1, 2]}), long({"dp": 4})], ids=str
)
def test_each_rank_may_load_only_its_own_rows(ranks, pins):
    def case():
        ids, labels = tokens(vocabulary=16).values()
        pair = Pair(Tagger, ids, Layout(microbatches=2, **pins), target=labels, loss_fn=token_loss)
        parallel = pair.parallel
        for count in (8, 5, 1):
            own = list(parallel.rows(count))
            expected = token_loss(pair.reference(ids[:count]), labels[:count])
            expected.backward()
            assert_near(parallel.step(ids[own], labels[own], local=True), expected.detach(), "the loss")
            assert_near(parallel.evaluate(ids[own], labels[own], local=True), expected.detach(), "the loss")
            assert_same_gradients(parallel, pair.reference)
        return parallel.data_rank, parallel.data_size

    expected = {"dp": [0, 1, 2, 3], "pp dp": [0, 1, 0, 1], "dp tp": [0, 0, 1, 1], "pp tp": [0, 0, 0, 0]}[" ".join(pins)]
    assert ranks(4).run(case) == [(part, max(expected) + 1) for part in expected]


def test_bad_input_raises_on_every_rank_and_the_next_step_works(ranks):
    def case():
        rank, (ids, labels) = dist.get_rank(), tokens(vocabulary=16).values()
        pair = Pair(Tagger, ids, Layout(pp=2, dp=2, zero=3, microbatches=2), target=labels, loss_fn=token_loss)
        parallel = pair.parallel
        pair.step(ids, labels)
        own = list(parallel.rows(8))
        faults = [
            (r"Ranks 0 and 1 pass different values for \['0'\]", lambda: parallel.step(ids.roll(rank), labels)),
            ("but rank 3 called", lambda: parallel.step(ids[: 8 - (rank == 3)], labels[: 8 - (rank == 3)])),
            ("but rank 2 called evaluate", lambda: (parallel.evaluate if rank == 2 else parallel.step)(ids, labels)),
            ("is a ndarray", lambda: parallel.step(ids.numpy() if rank == 1 else ids, labels)),
            ("'target' has 7 rows", lambda: parallel.step(ids, labels[:7])),
            ("empty", lambda: parallel.step(ids[:0], labels[:0])),
            ("meta device", lambda: parallel.step(ids.to("meta"), labels)),
            ("index 16 to `embedding`", lambda: parallel.step(ids.masked_fill(ids == 3, 16), labels)),
            ("index -1 to `linear_cross_entropy` in head", lambda: parallel.step(ids, labels.clamp(min=-1))),
            ("index 99", lambda: parallel.step(ids[own], labels[own].clamp(min=99 * parallel.data_rank), local=True)),
            ("same data_rank", lambda: parallel.step(ids[own].roll(rank), labels[own], local=True)),
            ("scale must be", lambda: parallel.step(ids, labels, scale="half")),
        ]
        for message, call in faults:
            with pytest.raises(sp.InputError, match=message):
                call()
        with pytest.raises(sp.CaptureError, match="Cannot capture"):
            parallel.step(ids, labels[:, :5])
        assert_same_gradients(parallel, pair.reference)
        pair.step(ids, labels)

        next(parallel.parameters()).requires_grad_(rank > 0)
        with pytest.raises(sp.InputError, match=r"requires_grad of embedding\.weight has changed"):
            parallel.step(ids, labels)

    ranks(4).run(case)


def test_what_a_parallel_model_cannot_do_names_what_to_use(ranks):
    def case():
        parallel = sp.parallelize(mlp(1), randn(2, 8), target=randn(2, 8), loss_fn=functional.mse_loss)
        assert isinstance(parallel, nn.Module)
        for remedy, call in (("full_state_dict", parallel.state_dict), ("mp_policy", parallel.half)):
            with pytest.raises(sp.StageplanError, match=remedy):
                call()

    ranks(1).run(case)


@pytest.mark.parametrize("skipped", [long(0), long(1), 2])
def test_a_path_that_leaves_a_stage_nothing_to_do(ranks, skipped):
    def forward(model, x, skip):
        for at, layer in enumerate(model.layers):
            x = x if skip and at == skipped else layer(x)
        return x

    def case():
        x, y = randn(8, 8), randn(8, 8, seed=2)
        layout = Layout(cuts=["layers.1", "layers.2"], schedule="gpipe", microbatches=2)
        options = {"target": y, "loss_fn": functional.mse_loss}
        pair = Pair(lambda: Calling(forward, layers=mlp(3)), (x, False), layout, **options)
        pair.step((x, True), y)
        assert_near(pair.parallel.predict((x, True)), pair.reference(x, True).detach(), "the output")

    ranks(3).run(case)


def test_a_batch_from_inference_mode_and_another_default_device(ranks):
    def case():
        with torch.inference_mode():
            x = randn(8, 8)
        model, reference = mlp(2), mlp(2)
        reference.load_state_dict(model.state_dict())
        with torch.device("meta"):
            parallel = sp.parallelize(model, x, loss_fn=lambda output, _: output.sum(), layout=Layout(dp=2))
            loss = parallel.step(x)
        assert_near(loss, reference(x.clone()).sum().detach(), "the loss")

    ranks(2).run(case)
