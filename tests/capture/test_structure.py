"""Attention, blocks and fingerprints."""

import torch
import transformers
from torch import nn
from torch.nn import functional as F

from stageplan.capture.batch import Batch
from stageplan.passes.fused_projections import FusedOrder
from tests.support.families import UNet
from tests.support.graphs import captured
from tests.support.models import Calling, Layer, gpt2, llama, mlp, randn, tokens


def attention_calls(capture):
    calls = [op.args for op in capture.graph.operators if op.name == "scaled_dot_product_attention"]
    return [(args["attn_mask"] is None, args["is_causal"], args["enable_gqa"], args["key"].shape[1]) for args in calls]


def test_causal_grouped_attention_is_restored_and_equal_layers_are_one_kind():
    with torch.device("meta"):
        model = llama(3)
    capture = captured(model, tokens())
    assert attention_calls(capture) == [(True, True, True, 4)] * 3
    blocks = capture.blocks()
    assert [block.name for block in blocks] == ["model", *(f"model.layers.{n}" for n in range(3)), "model.norm"]
    assert len({block.kind for block in blocks}) == 3
    in_blocks = [operator for block in blocks for operator in block.operators]
    assert in_blocks == [operator for operator in capture.graph.operators if operator.output in capture.graph.staged]
    assert capture.sizes_for(Batch.of(tokens(3, 40)), 3)


def reaches(capture):
    return [op.target.reach for op in capture.graph.operators if op.name == "masked_attention"]


def test_a_mask_that_depends_on_the_batch_makes_a_region():
    batch = tokens() | {"attention_mask": torch.ones(8, 12, dtype=torch.long)}
    assert reaches(captured(llama(1), batch)) == [(None, 0)]


def test_a_sliding_window_is_causal_only_up_to_its_width():
    config = transformers.MistralConfig(**llama(1).config.to_dict() | {"sliding_window": 8, "model_type": "mistral"})
    short = captured(transformers.MistralForCausalLM(config), tokens(length=6))
    assert attention_calls(short)[0][:2] == (True, True)
    assert [bool(short.sizes_for(Batch.of(tokens(length=length)), 8)) for length in (7, 9)] == [True, False]
    assert reaches(captured(transformers.MistralForCausalLM(config), tokens(length=9))) == [(7, 0)]


def test_a_constant_mask_that_is_not_causal_makes_a_region():
    def forward(model, x):
        positions = torch.arange(x.shape[1])
        heads = model.layer(x)[:, None]
        return F.scaled_dot_product_attention(heads, heads, heads, positions <= positions[:, None] + 1).mean()

    assert reaches(captured(Calling(forward, layer=Layer()), randn(2, 5, 8))) == [(None, 1)]


def test_layers_that_differ_by_a_constant_are_different_kinds():
    blocks = captured(gpt2(2, scale_attn_by_inverse_layer_idx=True), tokens()).blocks()
    assert blocks[1].kind != blocks[2].kind


def test_models_without_repeats_are_divided_where_few_bytes_are_live():
    blocks = captured(UNet(), randn(2, 3, 8, 8), loss_fn=lambda output, _: output.mean()).blocks()
    assert [block.name for block in blocks] == ["enter", "down", "middle", "up", "leave"]

    def forward(model, x):
        for name in model.weights:
            x = (x @ model.weights[name]).tanh()
        return x.mean()

    shapes = [(2, 50), (50, 2)] * 30
    weights = nn.ParameterDict({f"w{n:02}x": nn.Parameter(torch.zeros(shape)) for n, shape in enumerate(shapes)})
    blocks = captured(Calling(forward, weights=weights), randn(4, 2)).blocks()
    assert [block.outputs[0].shape[1] for block in blocks[:-1]] == [2] * 29


def test_a_graph_holds_only_for_the_sizes_that_its_code_assumed():
    def forward(model, x):
        return (model.body(x) if x.shape[1] > 4 else model.body[0](x)).mean()

    capture = captured(Calling(forward, body=mlp(2)), randn(4, 6, 8))
    holds = {
        shape: bool(capture.sizes_for(Batch.of(randn(*shape)), shape[0])) for shape in [(1, 5, 8), (9, 4, 8), (4, 6, 7)]
    }
    assert list(holds.values()) == [True, False, False]


def test_a_fused_order_holds_a_slice_of_every_part_in_each_group():
    order = FusedOrder(0, (4, 2, 2), 2)
    held = order.held(torch.arange(8))
    assert held.tolist() == [0, 1, 4, 6, 2, 3, 5, 7]
    assert order.original(held).tolist() == list(range(8))


def test_a_parameter_that_is_itself_cut_keeps_its_order():
    def forward(model, x):
        scale, shift = model.layer.bias.chunk(2)
        return (F.linear(x, model.layer.weight[:8]) * scale + shift).mean()

    assert not captured(Calling(forward, layer=nn.Linear(8, 16)), randn(2, 5, 8)).fused_orders
