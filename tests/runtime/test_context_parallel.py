"""Ranks that share the positions of a row match one process, together with every other choice."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import stageplan as sp
from stageplan import Layout
from stageplan.cli.dry_run import measure_alone
from stageplan.plan.schedule import SCHEDULES, SINGLE
from tests.runtime.test_memory import measured_and_estimated
from tests.support import forcing
from tests.support.compare import Pair, assert_near, train_through_checkpoints
from tests.support.families import left_padded_tokens, packed_tokens
from tests.support.marks import few_by_default, long, matrix
from tests.support.models import Calling, Layer, gpt2, llama, randn, tokens

VARIANTS = ["gathered keys", "split heads", "gathered keys in waves"]
LAYOUTS = {
    "cp 2": {"cp": 2, "pp": 1, "microbatches": 2, "zero": 0},
    "cp 4": {"cp": 4, "pp": 1, "microbatches": 1, "zero": 1, "recompute": "selective"},
    "dp": {"cp": 2, "dp": 2, "microbatches": 2, "zero": 3, "recompute": "full"},
    "hsdp": {"cp": 2, "dp": 2, "microbatches": 1, "zero": 2, "shard_group": 2},
    "tp": {"cp": 2, "tp": 2, "microbatches": 1, "zero": 3, "split_weights": True},
    **{
        name: {"cp": 2, "pp": 2, "microbatches": 4, "zero": at % 4, "schedule": name, "chunks": 2 - (name in SINGLE)}
        for at, name in enumerate(SCHEDULES)
    },
}


def count_of(pins):
    return pins["cp"] * pins.get("dp", 1) * pins.get("tp", 1) * pins.get("pp", 1)


def train(build, plan, batches):
    pair = Pair(build, batches[0], plan=plan)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (pair.parallel, pair.reference)]
    for batch in batches:
        pair.step(batch)
        assert_near(
            pair.parallel.clip_grad_norm_(0.5), nn.utils.clip_grad_norm_(pair.reference.parameters(), 0.5), "it"
        )
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return pair


@pytest.mark.parametrize(
    ("layout", "variant"), matrix(LAYOUTS, VARIANTS, quick=[("cp 2", "split heads"), ("cp 2", VARIANTS[2])])
)
def test_matches_with_any_length_padding_and_packing(ranks, layout, variant):
    pins, build = LAYOUTS[layout], functools.partial(llama, 2, num_key_value_heads=2, use_cache=False)
    build = functools.partial(build, num_key_value_heads=4) if (layout, variant) == ("tp", VARIANTS[2]) else build
    plan = forcing.variant(variant, sp.Planner(build(), tokens()), count_of(pins), **pins)
    assert {stage.cp for stage in plan.stages} == {plan.layout.cp} == {pins["cp"]} and f"cp {pins['cp']}" in str(plan)
    batches = [tokens(), tokens(5, 7), tokens(8, 2), left_padded_tokens(), packed_tokens()]
    ranks(count_of(pins)).run(lambda: train(build, plan, batches if layout != "tp" else batches[:2]).parallel.close())


@pytest.mark.long
def test_evaluation_prediction_and_own_rows(ranks):
    def case():
        pair = Pair(lambda: gpt2(1), tokens(), Layout(dp=2, cp=2, microbatches=1, zero=1))
        parallel, batch = pair.parallel, tokens(8, 11)
        assert (parallel.data_size, parallel.data_rank) == (2, torch.distributed.get_rank() // 2)
        own = {name: each.chunk(2)[parallel.data_rank] for name, each in batch.items()}
        assert_near(parallel.step(own, local=True), pair.evaluate(batch).cpu(), "the loss")
        ids = {"input_ids": batch["input_ids"]}
        assert_near(parallel.predict(ids).logits, pair.reference(**ids).logits.detach(), "the logits")

    ranks(4).run(case)


def attending(after, before=lambda model, x: x):
    def forward(model, x):
        heads = before(model, model.first(x)).unflatten(-1, (2, 4)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return after(model, model.last(mixed.transpose(1, 2).flatten(2)))

    return lambda: Calling(
        forward, first=Layer(), last=Layer(), head=nn.Linear(8, 8), local=nn.Conv1d(8, 8, 3, padding=1)
    )


def pooled(model, x):
    loss = model.head(x.mean(1)).tanh().square().mean() + 0.1 * model.head.weight.square().sum()
    return loss + x.square().sum((1, 2)).sqrt().mean()


def test_sums_over_positions_may_be_followed_by_anything(ranks):
    def case():
        Pair(attending(pooled), randn(4, 9, 8), Layout(cp=2, pp=1, microbatches=2)).step(randn(3, 9, 8))

    ranks(2).run(case)


def weighted_token_loss(output, target):
    labels, weights = target
    losses = F.cross_entropy(output.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="none")
    return (losses * weights[:, 1:].flatten()).sum() / weights[:, 1:].sum()


def weighted_batch(rows, length):
    ids = tokens(rows, length)["input_ids"]
    return {"input_ids": ids}, (ids, randn(rows, length).abs())


@pytest.mark.parametrize("pins", [{"cp": 2}, long({"cp": 4}), long({"cp": 2, "tp": 2, "split_weights": True})], ids=str)
def test_each_tokens_loss_may_have_a_weight_after_the_shift(ranks, pins):
    def case():
        inputs, target = weighted_batch(4, 16)
        layout = Layout(pp=1, microbatches=2, **pins)
        pair = Pair(lambda: llama(1, use_cache=False), inputs, layout, target=target, loss_fn=weighted_token_loss)
        for rows, length in ((4, 16), (3, 9), (2, 3)):
            pair.step(*weighted_batch(rows, length))

    ranks(count_of(pins)).run(case)


def without_ends(model, x):
    """The logarithm of the first position, which the slices drop, is not a number."""
    logarithms = (x.square() + torch.arange(x.shape[1])[:, None] * 1e3 - 5e2)[:, :-1][:, 1:].log()
    return model.head(logarithms).tanh()


def test_slices_that_drop_a_rows_ends_leave_the_positions_split(ranks):
    def case():
        x = randn(2, 12, 8)
        pair = Pair(attending(without_ends), x, Layout(cp=2, pp=1), loss_fn=lambda y, _: y.square().mean())
        pair.step(x)
        assert_near(pair.parallel.predict(x[:, :7]), pair.reference(x[:, :7]).detach(), "the prediction")

    ranks(2).run(case)


MIXING = {
    "sub": attending(lambda _, x: (x[:, 1:] - x[:, :-1]).square().mean()),
    "slice": attending(lambda _, x: x[:, ::2].mean()),
    "conv1d": attending(lambda _, x: x.mean(), lambda model, x: model.local(x.mT).mT),
    "cumsum": attending(lambda _, x: x.cumsum(1).mean()),
    "select": attending(lambda _, x: x[:, -1].mean()),
    "softmax": attending(lambda _, x: (x.softmax(1) * x).mean()),
}


@pytest.mark.parametrize("name", few_by_default(MIXING, "conv1d", "slice"))
def test_where_positions_mix_it_is_not_offered_and_a_pin_names_the_operator(name):
    planner, cluster = sp.Planner(MIXING[name](), randn(1, 64, 8)), sp.Cluster.preset("cpu", 1, 2)
    assert planner.search(cluster).layout.cp == 1
    with pytest.raises(sp.LayoutError, match=f"cp=2 cannot be met: `{name}` in"):
        planner.search(cluster, Layout(cp=2))


def test_the_search_splits_one_long_row_unless_dp_or_tp_is_pinned():
    with torch.device("meta"):
        model = llama(2, num_attention_heads=1, num_key_value_heads=1)
    planner, cluster = sp.Planner(model, tokens(1, 8192)), sp.Cluster.preset("cpu", 1, 4)
    plan, whole = planner.search(cluster), planner.search(cluster, Layout(cp=1))
    assert plan.layout.cp == 4 and plan.model_flops == whole.model_flops and "context-axis traffic" in plan.to_html()
    assert planner.search(cluster, Layout(dp=1)).layout.cp == planner.search(cluster, Layout(tp=1)).layout.cp == 1
    with pytest.raises(sp.LayoutError, match="pp × dp × cp × tp must be the cluster's 4"):
        planner.search(cluster, Layout(cp=3))


@pytest.mark.long
def test_a_dry_run_and_trials_take_a_context_axis(ranks):
    def case():
        plan = sp.parallelize(build(), batch, layout=Layout(cp=2), trials=1).plan
        assert plan.trials[0].measured_seconds
        return plan

    def alone(plan):
        torch.distributed.destroy_process_group()
        run = measure_alone(build(), batch, {}, plan, 1, 1, lambda _: None)
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        return run.peak_bytes / run.predicted_bytes

    build = functools.partial(llama, 4, hidden_size=64, intermediate_size=224)
    batch = tokens(4, 1024) | {"attention_mask": (torch.arange(1024) > 9).long().expand(4, -1)}
    assert 0.9 < ranks(1).run(alone, ranks(2).run(case)[0])[0] < 1.02


def test_ranks_draw_apart_for_their_positions_and_alike_for_a_row(ranks):
    def forward(model, x):
        return F.dropout(model.layer(x) * 0 + 1, 0.5, True) * torch.rand(x.shape[0], 1, 1)

    def case():
        x = randn(2, 8, 8)
        parallel = sp.parallelize(
            Calling(forward, layer=Layer()), x, loss_fn=lambda y, _: y.mean(), layout=Layout(cp=2)
        )
        return parallel.predict(x).cpu()

    drawn = ranks(2).run(case)[0]
    assert all(len(row.unique()) == 2 for row in drawn) and not drawn[:, :2].equal(drawn[:, 2:4])


@pytest.mark.long
def test_a_checkpoint_moves_between_plans_with_and_without_it(ranks, tmp_path):
    layouts = Layout(cp=2, pp=1, zero=3, microbatches=1), Layout(pp=2, microbatches=2), Layout(cp=2, pp=1, zero=1)
    ranks(2).run(train_through_checkpoints, lambda: llama(2), layouts, tmp_path)


@pytest.mark.parametrize("variant", list(map(long, VARIANTS)))
def test_memory_is_as_predicted(ranks, variant):
    batch, build = tokens(1, 2048), functools.partial(llama, 4, hidden_size=64, intermediate_size=224)
    plan = forcing.variant(variant, sp.Planner(build(), batch), 2, cp=2, pp=1, recompute="none")
    for measured, estimate in ranks(2).run(
        lambda: measured_and_estimated(sp.parallelize(build(), batch, plan=plan), batch)
    ):
        assert 0.98 * measured <= estimate <= 1.1 * measured


@pytest.mark.parametrize(("variant", "recompute"), matrix([*VARIANTS, "chunked"], ["none", "selective"], quick=[]))
def test_compiled_blocks_match(ranks, variant, recompute):
    batch, build = left_padded_tokens(), functools.partial(llama, 1)
    plan = forcing.variant(
        variant, sp.Planner(build(), batch, compile=True), 2, cp=2, pp=1, microbatches=1, recompute=recompute
    )

    def case():
        breaks = torch._dynamo.utils.counters["graph_break"]
        breaks.clear()
        Pair(build, batch, plan=plan).step(batch)
        assert not breaks

    ranks(2).run(case)
