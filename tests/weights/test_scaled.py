"""FP8 and MXFP4 files load with their scales, as transformers would dequantise them."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import stageplan as sp
from stageplan.weights.files import WeightFiles
from tests.support.marks import long
from tests.support.models import randn, tokens
from tests.support.sparse import sparse


def as_fp8(key, weight):
    if not key.endswith(("proj.weight", "proj_with_mqa.weight")):
        return {key: weight}
    scales = torch.rand(len(weight) // 4, weight.shape[1] // 4) / 4096
    return {key: (100 * torch.randn(weight.shape)).clamp(-400, 400).to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}


def as_mxfp4(key, weight):
    if not key.endswith(("gate_up_proj", "down_proj")):
        return {key: weight}
    experts, inputs, features = weight.shape
    blocks = torch.randint(256, (experts, features, inputs // 32, 16), dtype=torch.uint8)
    return {f"{key}_blocks": blocks, f"{key}_scales": torch.randint(118, 124, blocks.shape[:-1], dtype=torch.uint8)}


FORMATS = {
    "FP8": ("deepseek_v3", {}, as_fp8, {"quant_method": "fp8", "weight_block_size": [4, 4]}),
    "MXFP4": ("gpt_oss", {"hidden_size": 64, "intermediate_size": 32}, as_mxfp4, {"quant_method": "mxfp4"}),
}


@pytest.mark.parametrize(
    ("name", "pins"),
    [long("FP8", {"dp": 2, "ep": 2, "zero": 3}), ("MXFP4", {"dp": 2, "ep": 2}), long("FP8", {"tp": 2})],
)
def test_they_load_as_transformers_dequantises_them_and_export_without_scales(ranks, tmp_path, name, pins):
    family, settings, quantise, config = FORMATS[name]
    sparse(family, num_hidden_layers=2, **settings).save_pretrained(folder := tmp_path / "in")
    stored = load_file(folder / "model.safetensors")
    save_file(dict(item for each in stored.items() for item in quantise(*each).items()), folder / "model.safetensors")
    described = json.loads((folder / "config.json").read_text()) | {"quantization_config": config}
    (folder / "config.json").write_text(json.dumps(described))

    def case():
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
        layout = sp.Layout(pp=1, microbatches=1, **pins)
        sp.parallelize(model, tokens(), layout=layout, weights=folder).save_pretrained(tmp_path / "out")

    ranks(2).run(case)
    expected, found = map(transformers.AutoModelForCausalLM.from_pretrained, (folder, tmp_path / "out"))
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "block", "is_in_config"),
    [((576, 256), (128, 128), False), ((192, 130), (128, 128), True), ((6, 8), (1, 8), False), ((6, 8), (6, 8), False)],
)
def test_blocks_may_be_cut_short_or_be_rows_or_the_whole(tmp_path, shape, block, is_in_config):
    values, scales = randn(*shape).to(torch.float8_e4m3fn), randn(*(-(-n // b) for n, b in zip(shape, block)), seed=2)
    save_file({"weight": values, "weight_scale_inv": scales.squeeze()}, tmp_path / "model.safetensors")
    if is_in_config:
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"weight_block_size": block}}))
    files = WeightFiles(tmp_path, nn.Linear(shape[1], shape[0], bias=False, device="meta"))
    expected = values.float() * scales.kron(torch.ones(block))[: shape[0], : shape[1]]
    assert files.read("weight").equal(expected) and files.read("weight", slice(3, 200)).equal(expected[3:200])
