"""Expert parallelism matches one process, with all else that a plan can choose."""

import functools
from unittest import mock

import pytest
import torch
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy

import stageplan as sp
from stageplan import Layout
from stageplan.plan.schedule import LOOPED, SCHEDULES
from stageplan.regions.experts.dispatch.kinds import VARIANTS
from stageplan.weights.files import WeightFiles
from tests.runtime.test_memory import measured_and_estimated
from tests.support import forcing
from tests.support.compare import (
    Pair,
    assert_near,
    assert_same_gradients,
    no_warnings,
    train_through_checkpoints,
    whole_gradients,
)
from tests.support.families import padded_tokens
from tests.support.marks import long, matrix
from tests.support.models import fast_links, randn, tokens
from tests.support.sparse import Mixtures, lora_on_experts, sparse

X = randn(8, 6, 8)


def qwen(**settings):
    return sparse("qwen3_moe", **settings)


@pytest.mark.parametrize(("schedule", "zero"), matrix(SCHEDULES, range(4), quick=[("zbv", 1)]))
def test_each_schedule_and_zero_level(ranks, schedule, zero):
    chunks = 2 if schedule in LOOPED else None
    layout = Layout(pp=2, dp=2, ep=2, zero=zero, schedule=schedule, chunks=chunks, microbatches=4)
    ranks(4).run(lambda: Pair(functools.partial(Mixtures, 4), X, layout).step(X))


MESHES = {
    "experts in FSDP": Layout(pp=1, dp=4, ep=2, zero=3, microbatches=2),
    "replicated experts": Layout(pp=1, dp=4, ep=2, zero=0, microbatches=2),
    "ZeRO-1": Layout(pp=1, dp=4, ep=2, zero=1, microbatches=2),
    "HSDP": Layout(pp=1, dp=4, ep=2, zero=2, shard_group=2),
    "one expert on a rank": Layout(pp=1, dp=2, tp=2, ep=4, zero=3),
    "within the model axis": Layout(pp=1, dp=1, tp=4, ep=2),
    "unequal submeshes": Layout(dp=[2, 1], tp=[1, 2], ep=2, zero=3, microbatches=2),
    "undivided": Layout(pp=1, dp=2, tp=2, zero=3, split_weights=True),
}


@pytest.mark.long
@pytest.mark.parametrize(("mesh", "experts"), matrix(MESHES, [4, 2], quick=[("experts in FSDP", 2)]))
def test_clipping_and_updates_match(ranks, mesh, experts):
    """Two experts are fewer than the ranks that shard them."""
    layout = MESHES[mesh]

    def case():
        pair = Pair(functools.partial(Mixtures, experts=max(experts, layout.ep or 1)), X, layout, cluster=fast_links(4))
        for options in ({}, {"foreach": True}, {"fused": True}):
            optimizers = [
                torch.optim.AdamW(each.parameters(), 0.01, eps=1e-3, **options)
                for each in (pair.parallel, pair.reference)
            ]
            pair.step(X)
            pair.step(X[:5], scale=0.5)
            norm = torch.nn.utils.clip_grad_norm_(pair.reference.parameters(), 0.1)
            assert_near(pair.parallel.clip_grad_norm_(0.1), norm, "the norm")
            assert_same_gradients(pair.parallel, pair.reference)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            pair.assert_same_weights()
        up = dict(pair.parallel.named_parameters()).get("layers.1.up")
        if up is not None:
            assert up.shape == pair.reference.layers[1].up.shape
            return up.to_local().numel() / up.numel()

    if mesh in ("experts in FSDP", "undivided"):
        assert ranks(4).run(case) == [1 / 4] * 4
    else:
        ranks(4).run(case)


@pytest.mark.long
def test_tokens_that_are_whole_rows_are_shared_out_on_the_model_axis(ranks):
    def case():
        pair = Pair(Mixtures, X[:, 0], Layout(pp=1, tp=2, ep=2, microbatches=1))
        for rows in (8, 3, 1):
            pair.step(X[:rows, 0])

    ranks(2).run(case)


@pytest.mark.parametrize(
    "layout",
    [long(Layout(pp=1, dp=2, tp=2, ep=2, zero=3)), long(Layout(pp=2, tp=2, ep=1, split_weights=True))],
    ids=str,
)
def test_lora_on_experts(ranks, layout):
    def case():
        with no_warnings():
            pair = Pair(lora_on_experts, tokens(), layout)
            pair.step(tokens())
            with pair.model.disable_adapter(), pair.reference.disable_adapter():
                pair.evaluate(tokens())
        assert len(pair.parallel.plan.divided) == (4 if layout.ep > 1 else 0)

    ranks(4).run(case)


@pytest.mark.long
def test_each_rank_may_bring_rows_of_its_own_length(ranks):
    def case():
        whole = padded_tokens()
        pair = Pair(functools.partial(qwen, output_router_logits=True), whole, Layout(pp=1, dp=2, ep=2, microbatches=2))
        whole["attention_mask"][4:, 5:], whole["labels"][4:, 5:] = 0, -100
        own = {name: rows[4:, :5] if pair.parallel.data_rank else rows[:4] for name, rows in whole.items()}
        (expected := pair.reference(**whole).loss).backward()
        assert_near(pair.parallel.step(own, local=True), expected.detach(), "the loss")
        assert_same_gradients(pair.parallel, pair.reference)

    ranks(2).run(case)


@pytest.mark.parametrize("recompute", ["full", long("selective")])
def test_recomputation_keeps_the_routers_choices(ranks, recompute):
    def case():
        pair = Pair(Mixtures, X, Layout(pp=1, dp=2, ep=2, microbatches=1, recompute=recompute))
        with mock.patch("torch.topk", wraps=torch.topk) as choosing:
            pair.step(X)
        assert choosing.call_count == 2

    ranks(2).run(case)


@pytest.mark.parametrize(("ep", "recompute"), matrix([1, 2], ["none", "selective", "full"], quick=[]))
def test_compiled_blocks_match(ranks, ep, recompute):
    def case():
        breaks = torch._dynamo.utils.counters["graph_break"]
        breaks.clear()
        layout = Layout(pp=1, dp=2, ep=ep, microbatches=2, recompute=recompute)
        pair = Pair(
            functools.partial(qwen, num_hidden_layers=1, output_router_logits=True), tokens(), layout, compile=True
        )
        for length in (12, 9, 7):
            pair.step(tokens(length=length))
        assert not breaks and pair.parallel.stats.expert_imbalance > 1

    ranks(2).run(case)


@pytest.mark.long
def test_bfloat16_is_as_near_to_float32_as_in_one_process(ranks):
    def case():
        pair = Pair(Mixtures, X, Layout(pp=1, dp=2, ep=2), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        pair.change(lambda model: model.favour(0, 3))  # rounding must not change the routing
        pair.parallel.step(X)
        gradients = []
        for dtype in (torch.float32, torch.bfloat16):
            loss = pair.reference.to(dtype)(X.to(dtype))
            gradients.append(
                torch.cat([g.flatten() for g in torch.autograd.grad(loss, [*pair.reference.parameters()])])
            )
        ours = whole_gradients(pair.parallel)
        found = torch.cat([ours[name].flatten() for name, _ in pair.reference.named_parameters()])
        assert (found - gradients[0]).norm() < 2 * (gradients[1] - gradients[0]).norm()

    ranks(2).run(case)


@pytest.mark.long
def test_an_overflow_in_one_ranks_experts_skips_the_update_on_all(ranks):
    def case():
        pair, scaler = Pair(Mixtures, X, Layout(pp=1, dp=2, ep=2)), torch.amp.GradScaler("cpu", 4.0)
        optimizer = torch.optim.SGD(pair.parallel.parameters(), 0.1)
        pair.parallel.step(X, scale=scaler.scale(torch.ones(())))
        if torch.distributed.get_rank():
            dict(pair.parallel.named_parameters())["layers.0.up"].grad.to_local().fill_(torch.inf)
        pair.parallel.step(X, scale=scaler.scale(torch.ones(())))
        scaler.step(optimizer)
        scaler.update()
        pair.assert_same_weights()
        assert scaler.get_scale() == 2

    ranks(2).run(case)


@pytest.mark.long
def test_a_checkpoint_moves_between_any_two_values_of_ep(ranks, tmp_path):
    values = enumerate([1, 2, 4, 1, 4, 2, 1])
    layouts = [Layout(pp=1, dp=4 // (1 + at % 2), ep=ep, zero=at % 4, microbatches=1) for at, ep in values]
    ranks(4).run(train_through_checkpoints, qwen, layouts, tmp_path)


@pytest.mark.parametrize("layout", [long(Layout(pp=1, dp=4, ep=4)), long(Layout(pp=1, dp=4, ep=1, zero=3))], ids=str)
def test_a_rank_reads_only_its_own_experts_and_the_export_has_them_all(ranks, tmp_path, layout):
    (stored := sparse("mixtral")).save_pretrained(tmp_path / "in")

    def case():
        with torch.device("meta"):
            model = sparse("mixtral")
        with mock.patch.object(
            WeightFiles, "_read_stored", autospec=True, side_effect=WeightFiles._read_stored
        ) as read:
            parallel = sp.parallelize(model, tokens(), layout=layout, weights=tmp_path / "in")
        parallel.save_pretrained(tmp_path / "out")
        keys = [call.args[1] for call in read.call_args_list]
        return {int(key.split(".experts.")[1][0]) for key in keys if ".experts." in key}

    assert ranks(4).run(case) == [{0}, {1}, {2}, {3}]
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(exported.state_dict(), stored.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("variant", "favoured", "shared"), matrix(VARIANTS, [(), (0, 1)], [0, 1024], quick=[]))
def test_memory_is_never_over_the_prediction(ranks, variant, favoured, shared):
    x, build = randn(8, 512, 64), functools.partial(Mixtures, 3, 64, hidden=256, experts=8, shared=shared)
    plan = forcing.variant(
        variant, sp.Planner(build(), x), forcing.in_nodes(2, 4), pp=1, dp=4, ep=4, microbatches=1, recompute="none"
    )

    def case():
        (model := build()).favour(*favoured)
        return measured_and_estimated(sp.parallelize(model, x, plan=plan), x)

    measured, estimate = max(ranks(4).run(case))
    assert 0.98 * measured <= estimate
    assert not favoured or estimate <= 1.25 * measured  # the plan leaves room for this routing


def penalised(output, model):
    return output + model.layers[0].up.square().sum()


def test_an_ep_that_cannot_be_met_names_the_cause():
    cluster, model = fast_links(4), Mixtures(experts=6)
    for planner, pins, cause in [
        (sp.Planner(model, X), {"ep": 4}, "must divide the 6 experts"),
        (sp.Planner(model, X), {"ep": 3}, "must divide the . devices of a submesh"),
        (sp.Planner(model, X), {"ep": 2, "shard": {"*.up": 2}}, "shard splits layers.0.up"),
        (sp.Planner(model, X, loss_fn=lambda y, _: penalised(y, model)), {"ep": 2}, "all the experts of layers.0.up"),
        (sp.Planner(model.first, X, loss_fn=lambda y, _: y.sum()), {"ep": 2}, "has no experts"),
    ]:
        with pytest.raises(sp.LayoutError, match=cause):
            planner.search(cluster, Layout(**pins))


def test_the_search_divides_experts_that_hold_most_of_the_weights():
    with torch.device("meta"):
        planner = sp.Planner(Mixtures(2, 1024, hidden=4096, experts=16), torch.empty(8, 1024, 1024))
    plan = planner.search(sp.Cluster.preset("h100-sxm", 1, 4), Layout(pp=1))
    assert plan.layout.ep == 4 and "ep 4" in str(plan) and "by expert" in str(plan)
    assert "divided by expert" in plan.to_html() and "traffic to the experts" in plan.to_html()
    # Each of the 2 × 1,024 × 2 slots of a rank travels four times in each layer, and the busiest rank has a tenth more.
    sent = [each.bytes for each in plan.stages[0].shardings[-1].collectives if each.kind.startswith("all-to-all")]
    weight_and_its_gradient = 2 * 4
    assert sum(sent) == pytest.approx(4 * 1.1 * 4096 * (4 * 1024 * 4 + weight_and_its_gradient) / plan.microbatches)


@pytest.mark.long
def test_compiled_experts_with_biases_match_for_any_number_of_slots(ranks):
    def case():
        build = functools.partial(sparse, "gpt_oss", num_hidden_layers=1)
        pair = Pair(build, tokens(), Layout(pp=1, dp=2, ep=2, microbatches=1, recompute="none"), compile=True)
        for seed in range(12):
            pair.step(tokens(seed=seed))
        assert not torch._dynamo.utils.counters["unimplemented"]  # as it would be after too many recompilations

    ranks(2).run(case)
