"""Families of transformers that have Python which cannot be traced."""

import pytest
import torch
import transformers as hf
from torch.nn import functional

import stageplan as sp
from tests.support.compare import Pair
from tests.support.models import Calling, fast_links, llama, mlp, randn, roughened, tokens
from tests.support.pictures import SQUARE, TOWER

pytestmark = pytest.mark.long


def clip():
    text = TOWER | {"vocab_size": 96, "bos_token_id": 0, "eos_token_id": 2}
    return roughened(hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config=SQUARE, projection_dim=8)))


def captioned(rows, length, seed):
    return {
        "input_ids": tokens(rows, length, seed=seed)["input_ids"],
        "pixel_values": randn(rows, 3, 8, 8, seed=seed),
    } | {"return_loss": True}


def wav2vec2(**draws):
    settings = dict.fromkeys(["hidden_dropout", "attention_dropout", "activation_dropout", "final_dropout"], 0.0)
    settings |= {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (4, 2), "num_conv_pos_embeddings": 4}
    settings |= {"num_conv_pos_embedding_groups": 2, "vocab_size": 12, "ctc_loss_reduction": "mean"}
    config = hf.Wav2Vec2Config(
        **TOWER | {"num_hidden_layers": 2}, **settings, **{"layerdrop": 0.0, "mask_time_prob": 0.0} | draws
    )
    return roughened(hf.Wav2Vec2ForCTC(config))


def spoken(rows, length, seed):
    labels = 1 + tokens(rows, 4, 11, seed)["input_ids"]
    labels[0, 2:] = -100
    return {"input_values": randn(rows, 16 * length, seed=seed), "labels": labels}


def dynamic_rotations():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    return llama(2, rope_parameters=rope, max_position_embeddings=10)


def dbrx():
    experts = {"ffn_hidden_size": 16, "moe_num_experts": 4, "moe_top_k": 2, "hidden_size": 32}
    attention = {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4}
    sizes = {"d_model": 32, "n_heads": 4, "n_layers": 2, "vocab_size": 96}
    return roughened(hf.DbrxForCausalLM(hf.DbrxConfig(**sizes, attn_config=attention, ffn_config=experts)))


def text(rows, length, seed):
    return tokens(rows, length, seed=seed)


FAMILIES = {
    "clip": (clip, captioned),
    "ctc": (wav2vec2, spoken),
    "dynamic": (dynamic_rotations, text),
    "dbrx": (dbrx, text),
}
LAYOUTS = {
    "dp": sp.Layout(dp=2, zero=3),
    "pp": sp.Layout(pp=2, microbatches=2),
    "tp": sp.Layout(tp=2, split_weights=True),
    "cp": sp.Layout(cp=2),
}


def three_batches(family, layout):
    build, batch = FAMILIES[family]
    pair = Pair(build, batch(4, 14, 1), LAYOUTS[layout], cluster=fast_links(2))
    for rows, length in [(4, 14), (3, 12), (4, 8)]:  # the rotations grow, stay, and are set back
        pair.step(batch(rows, length, length))
        pair.assert_same_buffers()
    return [region.name for region in pair.parallel.plan.eager]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_match(ranks, family, layout):
    assert ranks(2).run(three_batches, family, layout)[0]


def test_speech_trains_with_masking_and_layer_drop(ranks):
    def run():
        torch.manual_seed(0)
        model, batch = wav2vec2(layerdrop=0.5, mask_time_prob=0.3, mask_time_length=2), spoken(4, 12, 1)
        parallel = sp.parallelize(model, batch, layout=LAYOUTS["dp"])
        losses = {float(parallel.step(batch)) for _ in range(4)}
        return losses, all(each.grad is not None for each in parallel.parameters())

    (losses, have_gradients), other = ranks(2).run(run)
    assert len(losses) == 4 and have_gradients and other == (losses, True)


def mapped_mask(documents):
    def sees(row, query, key):
        return (query >= key) & (row.gather(0, query[None]) == row.gather(0, key[None]))[0]

    places = torch.arange(documents.shape[1], device=documents.device)
    for dims in [(None, None, 0), (None, 0, None), (0, None, None)]:
        sees = torch.vmap(sees, dims)
    return sees(documents, places, places)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_mask_that_is_built_with_vmap_matches(ranks, layout):
    def forward(model, x, documents):
        mask = mapped_mask(documents)
        for layer in model.layers:
            heads = layer(x).unflatten(-1, (2, 4)).transpose(1, 2)
            x = functional.scaled_dot_product_attention(heads, heads, heads, mask[:, None]).transpose(1, 2).flatten(2)
        return x.square().mean()

    def batch(rows, length):
        return randn(rows, length, 8), (randn(rows, length, seed=length) > 0.6).cumsum(1)

    def run():
        pair = Pair(lambda: Calling(forward, layers=mlp(2)), batch(4, 6), LAYOUTS[layout], cluster=fast_links(2))
        pair.step(batch(4, 6))
        pair.step(batch(3, 9))
        return [region.name for region in pair.parallel.plan.eager]

    assert ranks(2).run(run)[0] == ["mapped_mask"]
