"""Awkward shapes on the model axis and at cuts, and the collectives that a block issues."""

from collections import Counter
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.profiler import ProfilerActivity, profile

import stageplan as sp
from stageplan import Layout
from stageplan.sharding import collectives
from tests.support.compare import Pair, latest_stages, matches
from tests.support.marks import long, matrix
from tests.support.models import Calling, Layer, fast_links, gpt2, llama, mlp, randn, roughened, tokens

SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "pad_token_id": 0}


def test_per_head_norms_and_an_output_bias(ranks):
    def build():
        config = transformers.Qwen3Config(
            num_attention_heads=4, num_key_value_heads=4, head_dim=8, attention_bias=True, **SIZES
        )
        return roughened(transformers.Qwen3ForCausalLM(config))

    layout = Layout(tp=2, microbatches=1, split_weights=True, shard={"*o_proj.weight": 1, "*_proj.weight": 0})
    plan = ranks(2).run(matches, build, tokens(), layout, cluster=fast_links(2))[0]
    assert "S2 S1 P -> P" in [name for sharding in plan.stages[0].shardings for name in sharding.strategies]


def test_fused_projections_split_by_heads_and_are_saved_in_the_original_order(ranks):
    def build():
        config = transformers.Phi3Config(num_attention_heads=8, num_key_value_heads=2, eos_token_id=0, **SIZES)
        return roughened(transformers.Phi3ForCausalLM(config))

    def case():
        layout = Layout(
            dp=2,
            tp=2,
            zero=3,
            microbatches=1,
            split_weights=True,
            shard={"*qkv_proj.weight": 0, "*gate_up_proj.weight": 0},
        )
        pair = Pair(build, tokens(), layout)
        pair.step(tokens())
        return pair.parallel.plan, pair.parallel.full_state_dict(), pair.reference.state_dict()

    plan, state, original = ranks(4).run(case)[0]
    torch.testing.assert_close(state, dict(original), rtol=0, atol=0)
    layer = plan.stages[0].shardings[plan.stages[0].blocks[1].sharding]
    assert "S1 S1 S1 -> S1" in layer.strategies  # attention, by heads
    assert Counter(c.phase for c in layer.collectives) == {"forward": 2, "backward": 2}  # as for separate weights


@pytest.mark.parametrize(
    "sizes",
    [
        {"vocab_size": 101, "hidden_size": 24, "num_attention_heads": 6, "num_key_value_heads": 6},
        long({"vocab_size": 101, "num_key_value_heads": 1, "tie_word_embeddings": True}),
        long({"num_key_value_heads": 2}),
    ],
    ids=str,
)
def test_sizes_that_the_model_axis_does_not_divide(ranks, sizes):
    layout = Layout(tp=4, microbatches=1, split_weights=True, shard={"*embed_tokens.weight": 0, "lm_head.weight": 0})
    batch = tokens(vocabulary=sizes.get("vocab_size", 96))
    ranks(4).run(matches, lambda: llama(1, **sizes), batch, layout, cluster=fast_links(4))


@pytest.mark.parametrize("vocabulary", [long(101), long(102), 5])
def test_an_uneven_split_under_fsdp_saves_and_loads(ranks, tmp_path, vocabulary):
    def build():
        return Calling(lambda model, ids: model.table(ids).square().mean(), table=nn.Embedding(vocabulary, 3))

    def case():
        ids = tokens(vocabulary=vocabulary)["input_ids"]
        layout = Layout(dp=2, tp=2, zero=3, shard={"*": 0})
        pair = Pair(build, ids, layout)
        pair.step(ids)
        (parameter,) = pair.parallel.parameters()
        assert torch.equal(parameter.full_tensor(), pair.reference.table.weight)
        pair.parallel.save_checkpoint(tmp_path / "split")
        whole = sp.parallelize(build(), ids, layout=Layout(dp=4, zero=0))
        whole.load_checkpoint(tmp_path / "split")
        whole.save_checkpoint(tmp_path / "whole")
        again = sp.parallelize(build(), ids, layout=layout)
        again.load_checkpoint(tmp_path / "whole")
        return [model.full_state_dict() for model in (whole, again)], dict(pair.reference.state_dict())

    states, original = ranks(4).run(case)[0]
    for state in states:
        torch.testing.assert_close(state, original, rtol=0, atol=0)


STRIDED = {
    "transpose": lambda x: x.transpose(1, 2),
    "stepped slice": lambda x: torch.cat([x, x.sin()], -1)[..., ::2],
    "expand": lambda x: x[:, :1].expand(-1, 8, -1),
}


@pytest.mark.parametrize(
    ("view", "tp"),
    matrix(STRIDED, [1, 2, [1, 2], [2, 1]], quick=[("expand", [2, 1])]),
    ids=str,
)
def test_a_cut_after_a_strided_view(ranks, view, tp):
    def build():
        return Calling(lambda m, x: m.second(STRIDED[view](m.first(x))).square().mean(), first=Layer(), second=Layer())

    ranks(4).run(matches, build, randn(4, 8, 8), Layout(cuts=["second"], tp=tp, microbatches=2), cluster=fast_links(4))


def test_a_cut_between_shapes_that_do_not_divide_a_row(ranks):
    def build():
        return Calling(lambda model, x: model.body(x).square().mean(), body=mlp(2, width=5))

    ranks(8).run(matches, build, randn(6, 3, 5), Layout(pp=2, tp=[2, 4], microbatches=2, schedule="1f1b"))


def test_each_rank_sends_only_its_share_across_a_cut(ranks):
    def case(tp):
        layout = Layout(pp=2, tp=tp, microbatches=2, chunks=1)
        pair = Pair(lambda: mlp(2), randn(4, 6, 8), layout, loss_fn=lambda out, _: out.mean())
        pair.step(randn(4, 6, 8))
        (stage,) = latest_stages(pair.parallel)
        return [transfer.new_buffer().numel() for transfer in stage.outgoing]

    for tp in (2, [2, 1]):
        assert ranks(4).run(case, tp)[:2] == [[2 * 6 * 8 // 2]] * 2


@pytest.mark.parametrize(("build", "links"), matrix([llama, gpt2], ["slow", "fast"], quick=[(llama, "fast")]))
def test_blocks_issue_exactly_the_collectives_that_were_priced(ranks, build, links):
    def case():
        layout = Layout(tp=2, microbatches=1, split_weights=links == "slow")
        pair = Pair(lambda: build(2), tokens(), layout, cluster=fast_links(2) if links == "fast" else None)
        pair.step(tokens())
        issued = []

        def recording(kind, function, whole_bytes):
            def record(*tensors, **options):
                phase = "backward" if torch._C._current_graph_task_id() >= 0 else "forward"
                issued.append((phase, kind, whole_bytes(*tensors)))
                return function(*tensors, **options)

            return record

        dist = mock.Mock(
            all_reduce=recording("all-reduce", torch.distributed.all_reduce, lambda tensor: tensor.nbytes),
            all_to_all_single=recording(
                "all-to-all", torch.distributed.all_to_all_single, lambda out, _: 2 * out.nbytes
            ),
        )
        gather = recording("all-gather", collectives.all_gather_single, lambda out, _: out.nbytes)
        scatter = recording("reduce-scatter", collectives.reduce_scatter_single, lambda _, whole: whole.nbytes)
        with (
            mock.patch.multiple(collectives, dist=dist, all_gather_single=gather, reduce_scatter_single=scatter),
            profile(activities=[ProfilerActivity.CPU]) as profiler,
        ):
            pair.parallel.step(tokens())
        all_calls = sum(event.name.startswith("c10d::") for event in profiler.events())
        program = pair.parallel._runtime.programs.first
        return pair.parallel.plan.stages[0], issued, all_calls, set(program.parameters_of_type("R", [0]))

    stage, issued, all_calls, partial = ranks(2).run(case)[0]
    priced = [(c.phase, c.kind, c.bytes) for block in stage.blocks for c in stage.shardings[block.sharding].collectives]
    assert priced
    assert Counter(issued) == Counter(priced)
    # Beside them: the batch check, the loss, and a bucket for each kind of gradient that a whole weight has.
    whole = {name for name, dim in stage.parameters.items() if dim is None}
    assert all_calls - len(priced) == 2 + bool(partial) + bool(whole - partial)


def test_a_z_loss_where_one_ranks_classes_are_all_masked_out(ranks):
    def build():
        mask = torch.zeros(4096).masked_fill(torch.arange(4096) >= 2000, -torch.inf)
        return Calling(lambda m, x: (m.head(x) + m.mask).logsumexp(-1).mean(), head=nn.Linear(4, 4096), mask=mask)

    layout = Layout(tp=2, split_weights=True, shard={"head.weight": 0})
    plan = ranks(2).run(matches, build, randn(8, 3, 4), layout)[0]
    assert [c.kind for s in plan.stages[0].shardings for c in s.collectives if c.bytes < 1000]  # not the logits


@pytest.mark.parametrize(("rank", "shard"), [long(1, None), (2, {"*": 0}), long(2, {"*": 1})], ids=str)
def test_two_split_weights_in_one_product(ranks, rank, shard):
    def build():
        shapes = {"w": (8, 4), "a": (rank, 4), "b": (8, rank)}
        weights = {name: nn.Parameter(torch.randn(shape)) for name, shape in shapes.items()}
        return Calling(lambda m, x: nn.functional.linear(x, m.w + m.b @ m.a).square().mean(), **weights)

    ranks(2).run(matches, build, randn(8, 3, 4), Layout(tp=2, split_weights=True, shard=shard))
