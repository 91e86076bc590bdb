"""A diffusion transformer of diffusers is loaded from its own files, trained, and read back by its own methods."""

import pytest
import torch

import stageplan as sp
from tests.support.compare import Pair
from tests.support.models import fast_links, randn, roughened

LAYOUTS = {
    "pp": sp.Layout(pp=2, microbatches=2),
    "dp": sp.Layout(dp=2, zero=3),
    "tp": sp.Layout(tp=2, split_weights=True),
}


def flux():
    from diffusers import FluxTransformer2DModel

    sizes = {"in_channels": 4, "joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": (2, 2, 4)}
    heads = {"num_attention_heads": 2, "attention_head_dim": 8}
    return roughened(FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes, **heads))


def add_lora(model):
    from peft import LoraConfig

    model.add_adapter(LoraConfig(r=2, lora_alpha=6, target_modules=["to_q"], init_lora_weights=False))
    model.proj_out.bias.requires_grad_().data += 1


def noised(rows, patches):
    """The positions have no rows."""
    return {
        "hidden_states": randn(rows, patches, 4, seed=1),
        "encoder_hidden_states": randn(rows, 3, 8, seed=2),
        "pooled_projections": randn(rows, 8, seed=3),
        "timestep": torch.linspace(0, 1, rows),
        "img_ids": randn(patches, 3, seed=4),
        "txt_ids": torch.zeros(3, 3),
    }


def squared_error(output, target):
    return (output.sample - target).square().mean()


def two_batches(layout):
    options = {"target": randn(4, 6, 4, seed=5), "loss_fn": squared_error, "cluster": fast_links(2)}
    pair = Pair(flux, noised(4, 6), LAYOUTS[layout], **options)
    for rows, patches in [(4, 6), (6, 10)]:
        pair.step(noised(rows, patches), randn(rows, patches, 4, seed=6))


@pytest.mark.long
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients_match(ranks, layout):
    ranks(2).run(two_batches, layout)


def loaded_and_exported(folder, has_lora):
    (model := flux()).save_pretrained(folder / "base", max_shard_size=20_000)
    if has_lora:
        add_lora(model)
    expected = model(**(batch := noised(4, 6))).sample.detach()
    if not has_lora:
        with torch.device("meta"):
            model = flux()
    weights = None if has_lora else folder / "base"
    parallel = sp.parallelize(model, batch, target=expected, loss_fn=squared_error, weights=weights)
    parallel.save_pretrained(folder / "out", shard_bytes=30_000)
    read = type(model).from_pretrained(folder / ("base" if has_lora else "out"))
    if has_lora:
        read.load_lora_adapter(folder / "out", prefix=None, weight_name="pytorch_lora_weights.safetensors")
    torch.testing.assert_close(read(**batch).sample, expected)


@pytest.mark.parametrize("has_lora", [False, True])
def test_diffusers_reads_the_export(ranks, tmp_path, has_lora):
    ranks(1).run(loaded_and_exported, tmp_path, has_lora)
