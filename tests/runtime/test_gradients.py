"""Accumulation, tied weights, clipping, frozen and unused parameters, and mixed precision."""

import contextlib
import copy
import math

import peft
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

import stageplan as sp
from stageplan import Layout
from tests.support.compare import Pair, assert_near, assert_same_gradients, matches, whole_gradients, whole_parameters
from tests.support.marks import long
from tests.support.models import Calling, Layer, Tagger, fast_links, llama, mlp, randn, roughened, token_loss, tokens

IDS, LABELS = tokens(vocabulary=16).values()


def mean_square(output, _):
    return output.square().mean()


def tied():
    return Tagger(tied=True)


@pytest.mark.parametrize(
    ("count", "pins"),
    [(4, {"pp": 2}), long(4, {"dp": 2, "zero": 0}), long(4, {"dp": 2, "zero": 1}), long(4, {"dp": 2, "zero": 3})],
    ids=str,
)
def test_three_steps_count_once_each_with_a_tied_weight_and_sequence_split_norms(ranks, count, pins):
    def case():
        layout = Layout(tp=2, microbatches=2, shard={"*": None}, **pins)
        pair = Pair(tied, IDS, layout, target=LABELS, loss_fn=token_loss, cluster=fast_links(count))
        strategies = [
            name for stage in pair.parallel.plan.stages for each in stage.shardings for name in each.strategies
        ]
        assert "S1 R R -> S1" in strategies  # a layer norm on a split sequence
        for seed, scale in ((1, 1.0), (2, 0.5), (3, torch.tensor(2.0))):
            pair.step(*tokens(vocabulary=16, seed=seed).values(), scale=scale)

    ranks(count).run(case)


@pytest.mark.parametrize(
    "pins", [long({"pp": 4}), {"pp": 2, "dp": 2, "zero": 3}, long({"pp": 2, "tp": 2, "split_weights": True})], ids=str
)
def test_copies_of_a_tied_weight_stay_equal(ranks, pins):
    def case():
        pair = Pair(tied, IDS, Layout(microbatches=4, **pins), target=LABELS, loss_fn=token_loss)
        optimizers = [torch.optim.SGD(model.parameters(), 0.1, 0.9) for model in (pair.parallel, pair.reference)]
        for _ in range(3):
            pair.step(IDS, LABELS)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return whole_parameters(pair.parallel).get("embedding.weight"), pair.parallel.full_state_dict()

    results = ranks(4).run(case)
    state = results[0][1]
    assert torch.equal(results[0][0], results[-1][0])
    assert torch.equal(state["head.weight"], results[0][0])
    assert list(state) == list(tied().state_dict())
    assert all(not theirs for _, theirs in results[1:])


@pytest.mark.parametrize(
    "pins", [{"tp": 2, "split_weights": True}, long({"dp": 2, "zero": 0}), {"dp": 2, "zero": 3}], ids=str
)
def test_clipping_uses_the_whole_models_norm(ranks, pins):
    def build():
        def forward(model, ids):
            hidden = model.first(model.embedding(ids))
            hidden = 100 * hidden - 99 * hidden.detach()  # the first stage's gradients are a hundred times larger
            return nn.functional.linear(model.second(hidden), model.embedding.weight)

        return roughened(Calling(forward, embedding=nn.Embedding(16, 8), first=Layer(), second=Layer()))

    def case():
        pair = Pair(build, IDS, Layout(cuts=["second"], **pins), target=LABELS, loss_fn=token_loss)
        for max_norm, norm_type in ((0.5, 2.0), (0.5, math.inf), (1e9, 1)):
            pair.step(IDS, LABELS)
            expected = nn.utils.clip_grad_norm_(pair.reference.parameters(), max_norm, norm_type)
            assert_near(pair.parallel.clip_grad_norm_(max_norm, norm_type), expected, "the norm")
            assert_same_gradients(pair.parallel, pair.reference)

    ranks(4).run(case)


@pytest.mark.long
@pytest.mark.parametrize("pins", [{"dp": 2, "zero": 3}, long({"tp": 2, "split_weights": True})], ids=str)
def test_lora_with_a_frozen_first_stage_and_a_frozen_tied_embedding(ranks, pins):
    def build():
        config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], layers_to_transform=[1])
        return roughened(peft.get_peft_model(llama(2, tie_word_embeddings=True), config))

    def case():
        pair = Pair(build, tokens(), Layout(cuts=["base_model.model.model.layers.1"], microbatches=2, **pins))
        optimizer = torch.optim.AdamW(pair.parallel.parameters())
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
        first = pair.step(tokens())
        pair.parallel.clip_grad_norm_(1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        assert pair.parallel.step(tokens()) < first
        return pair.parallel.plan

    first_stage = ranks(4).run(case)[0].stages[0]
    assert first_stage.memory.gradients == first_stage.memory.optimizer == 0


@pytest.mark.parametrize("pins", [long({"pp": 2}), {"dp": 2, "zero": 1}, long({"dp": 2, "zero": 3})], ids=str)
def test_a_layer_that_is_never_called_is_kept_unchanged(ranks, tmp_path, pins):
    def build():
        members = {"body": mlp(2), "spare": nn.Linear(8, 3), "gain": nn.Parameter(torch.tensor(2.0))}
        return Calling(lambda model, x: (model.gain * model.body(x)).square().mean(), **members)

    def case():
        pair = Pair(build, randn(8, 8), Layout(**pins))
        optimizer = torch.optim.AdamW(pair.parallel.parameters(), weight_decay=0.5)
        pair.step(randn(8, 8))
        optimizer.step()
        pair.parallel.save_checkpoint(tmp_path, optimizer)
        other = sp.parallelize(build(), randn(8, 8), layout=Layout(dp=2, zero=0))
        other.load_checkpoint(tmp_path)
        return other.full_state_dict(), pair.reference.state_dict()

    trained, original = ranks(2).run(case)[0]
    assert torch.equal(trained["spare.weight"], original["spare.weight"])
    assert not torch.equal(trained["gain"], original["gain"])


@pytest.mark.parametrize(
    "pins",
    [
        long({"pp": 2, "dp": 2, "zero": 0}),
        {"dp": 2, "tp": 2, "zero": 3, "split_weights": True},
        long({"pp": 2, "dp": 2, "zero": 1}),
    ],
    ids=str,
)
def test_a_bfloat16_policy_is_as_close_to_float32_as_one_process_in_bfloat16(ranks, pins):
    def case():
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
        pair = Pair(lambda: llama(2), tokens(), Layout(microbatches=2, **pins), mp_policy=policy)
        low = copy.deepcopy(pair.reference)
        for parameter in low.parameters():
            parameter.data = parameter.data.bfloat16()
        for model in (pair.reference, low):
            model(**tokens()).loss.backward()
        pair.parallel.step(tokens())

        ours, theirs = whole_gradients(pair.parallel), {name: p.grad for name, p in low.named_parameters()}
        exact = {name: parameter.grad for name, parameter in pair.reference.named_parameters()}
        errors = [sum((side[name] - exact[name]).square().sum() for name in ours).sqrt() for side in (ours, theirs)]
        assert 0.1 * errors[1] < errors[0] <= 2 * errors[1]
        assert {tensor.dtype for tensor in (*pair.parallel.parameters(), *ours.values())} == {torch.float32}
        assert {buffer.dtype for buffer in pair.parallel.buffers()} == {torch.float32}

    ranks(4).run(case)


@pytest.mark.parametrize("zero", [long(0), 1])
def test_weights_stored_in_16_bits_sum_their_gradients_in_32(ranks, zero):
    def case():
        model = Calling(lambda model, x: (x * model.weight).sum(), weight=nn.Parameter(torch.ones(2).bfloat16()))
        x = torch.tensor([256.0, 1, 1, 1, 1, 1, 1, 2]).bfloat16()[:, None].repeat(1, 2)
        parallel = sp.parallelize(model, x, layout=Layout(dp=2, microbatches=4, zero=zero), master_weights=False)
        parallel.step(x)
        return whole_gradients(parallel)["weight"]

    assert ranks(2).run(case)[0].tolist() == [264, 264]  # adding 1 to 256 in bfloat16 leaves 256


def test_float64_stays_exact(ranks):
    def case():
        x, y = randn(7, 3, 8).double(), randn(7, 3, 8, seed=2).double()
        pair = Pair(
            lambda: mlp(2).double(),
            x,
            Layout(pp=2, tp=[2, 1], microbatches=2),
            target=y,
            loss_fn=nn.functional.mse_loss,
        )
        pair.step(x, y)
        for name, gradient in whole_gradients(pair.parallel).items():
            torch.testing.assert_close(gradient, pair.reference.get_parameter(name).grad, rtol=1e-12, atol=1e-14)

    ranks(4).run(case)


def test_a_penalty_on_every_weight_leaves_each_in_its_own_stage(ranks):
    def forward(model, x):
        return model.body(x).square().mean() + 0.1 * sum(parameter.square().sum() for parameter in model.parameters())

    layout = Layout(pp=2, dp=2, zero=3, microbatches=2)
    plan = ranks(4).run(matches, lambda: Calling(forward, body=mlp(4)), randn(8, 8), layout)[0]
    assert plan.stages[0].parameters.keys().isdisjoint(plan.stages[1].parameters)


def test_a_view_of_a_parameter_outlives_its_block_under_zero_3(ranks):
    def forward(model, x):
        table = model.table[:3].t()
        return (model.body(x) @ table).square().mean()

    def build():
        return Calling(forward, table=nn.Parameter(randn(4, 8)), body=mlp(2))

    ranks(2).run(matches, build, randn(8, 8), Layout(dp=2, zero=3, microbatches=2))


def test_an_unused_layer_under_zero_1_with_mixed_precision(ranks):
    def case():
        model = Calling(lambda model, x: model.body(x).square().mean(), body=mlp(2), spare=nn.Linear(8, 3))
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
        parallel = sp.parallelize(model, randn(8, 8), layout=Layout(dp=2, zero=1), mp_policy=policy)
        parallel.step(randn(8, 8))
        return {name for name, parameter in parallel.named_parameters() if parameter.grad is None}

    assert ranks(2).run(case)[0] == {"spare.weight", "spare.bias"}


@pytest.mark.parametrize("pins", [long({"dp": 2}), {"dp": 4, "shard_group": 2}], ids=str)
def test_a_later_graph_may_use_part_of_a_blocks_parameters_in_another_block(ranks, pins):
    def forward(model, x, again):
        hidden = model.body(x)
        return (model.body[0].norm(hidden) if again else hidden).sin().mean()

    def case():
        pair = Pair(lambda: Calling(forward, body=mlp(2)), (randn(8, 8), False), Layout(zero=3, microbatches=2, **pins))
        for again in (False, True):
            pair.step((randn(8, 8), again))

    ranks(pins["dp"]).run(case)


@pytest.mark.parametrize("zero", [1, long(2), long(3)])
def test_replicas_begin_their_sums_during_the_last_backward(ranks, zero):
    def case():
        x, layout = randn(8, 1024), Layout(dp=4, zero=zero, shard_group=2, microbatches=2)
        pair = Pair(lambda: nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(3))), x, layout, loss_fn=mean_square)
        pair.step(x)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            pair.step(x)
        names = [event.name for event in sorted(profile.events(), key=lambda event: event.time_range.start)]
        of_last = names[names.index("stageplan: stage 0, microbatch 1, backward") :]
        return of_last[: of_last.index("stageplan: block 0, backward")]

    assert all("c10d::allreduce_" in names for names in ranks(4).run(case))


@pytest.mark.parametrize("pins", [long({"zero": 0}), {"zero": 2, "shard_group": 2}], ids=str)
def test_a_narrow_sum_does_not_round_the_gradients_of_earlier_steps(ranks, pins):
    def case():
        model = Calling(lambda m, x: (x * m.weight).sum(), weight=nn.Parameter(torch.ones(8)))
        policy, x = MixedPrecisionPolicy(reduce_dtype=torch.bfloat16), torch.ones(4, 8)
        parallel = sp.parallelize(model, x, mp_policy=policy, layout=Layout(dp=4, microbatches=1, **pins))
        for scale in (1024, 1, 1):
            parallel.step(x, scale=scale)
        return whole_gradients(parallel)["weight"].tolist()

    assert ranks(4).run(case) == [[4 * 1026] * 8] * 4


@pytest.mark.long
def test_stages_that_share_a_weight_agree_on_whether_its_sums_wait(ranks):
    def case():
        torch.manual_seed(0)
        model, (ids, labels) = Tagger(tied=True).bfloat16(), tokens(vocabulary=16).values()
        model.layers[-1].float()
        options = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16), "loss_fn": token_loss}
        parallel = sp.parallelize(model, ids, target=labels, layout=sp.Layout(pp=2, dp=2, zero=0), **options)
        found = []
        for context in (contextlib.nullcontext(), parallel.no_sync()):
            with context:
                parallel.step(ids, labels)
            parallel.step(ids, labels)
            found.append(whole_gradients(parallel))
            parallel.zero_grad()
        torch.testing.assert_close(*found, rtol=0, atol=0)

    ranks(4).run(case)
