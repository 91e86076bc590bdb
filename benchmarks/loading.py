"""The peak memory that loading a Llama of 1.1 billion parameters from safetensors adds to each of four ranks.

    make bench NAME=loading

It writes 4.4 GB of random float32 weights to a temporary folder, and a copy in FP8. Memory is Linux's high-water mark
of resident pages, mapped file pages among them, over the whole of `parallelize`: capture and search count too.
"""

import gc
import json
import sys
import tempfile
from collections import ChainMap
from pathlib import Path

import peft
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from support.measuring import resident_bytes
from transformers import LlamaConfig, LlamaForCausalLM

import stageplan as sp

SIZES = {"vocab_size": 32_000, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
LAYOUTS = {
    "fsdp 4": sp.Layout(dp=4, zero=3),
    "pp 4": sp.Layout(pp=4),
    "tp 4": sp.Layout(tp=4, microbatches=1, split_weights=True),
}


QUANTISED = {"fsdp 4, from FP8": {"weights": "fp8"}, "fsdp 4, to NF4": {"quantize": "nf4"}}


def build():
    with torch.device("meta"):
        return LlamaForCausalLM(LlamaConfig(num_attention_heads=32, num_key_value_heads=4, **SIZES))


def in_fp8(name, weight):
    if "proj" not in name:
        return {name: weight}
    scales = torch.rand(len(weight) // 128, weight.shape[1] // 128)
    return {name: weight.to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}


def write_weights(folder, stored):
    shapes, index = [(name, parameter.shape) for name, parameter in build().named_parameters()], {}
    folder.mkdir()
    for first in range(0, len(shapes), 40):
        parts = [stored(name, torch.rand(shape)) for name, shape in shapes[first : first + 40]]
        save_file(contents := dict(ChainMap(*parts)), folder / (file := f"model-{first}.safetensors"))
        index |= dict.fromkeys(contents, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))


def reset_adapter(module):
    if isinstance(module, peft.tuners.lora.LoraLayer):
        module.reset_lora_parameters("default", True)


def measure(folder, layout, weights="plain", quantize=None):
    model, ids = build(), torch.zeros(8, 128, dtype=torch.long)
    largest_bytes = max(parameter.nbytes for parameter in model.parameters())
    cluster = sp.Cluster.preset("cpu", devices_per_node=4, memory_gib=64)  # nothing is trained
    options = {"weights": Path(folder, weights), "layout": layout, "cluster": cluster}
    if quantize:
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
        options |= {"quantize": quantize, "init_fn": reset_adapter}
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = resident_bytes("VmRSS")
    parallel = sp.parallelize(model, {"input_ids": ids, "labels": ids}, **options)
    added_bytes = resident_bytes("VmHWM") - before
    own_bytes = sum(parameter.to_local().nbytes for parameter in parallel.parameters())
    is_plain = weights == "plain" and not quantize
    limit_bytes = 1.25 * own_bytes + largest_bytes if is_plain else own_bytes + 2 * largest_bytes
    return added_bytes, own_bytes, limit_bytes, parallel


dist.init_process_group("gloo")
is_first, missed = dist.get_rank() == 0, False
with tempfile.TemporaryDirectory() as temporary:
    if is_first:
        write_weights(Path(temporary, "plain"), lambda name, weight: {name: weight})
        write_weights(Path(temporary, "fp8"), in_fp8)
        print(f"torch {torch.__version__}. The rank nearest its limit, in MiB:")
        print(f"{'':18}{'added':>8}{'own shards':>12}{'limit':>8}")
    folders, kept = [temporary], []
    dist.broadcast_object_list(folders)
    for name in (*LAYOUTS, *QUANTISED):
        gc.collect()
        *own, parallel = measure(folders[0], LAYOUTS[name.partition(",")[0]], **QUANTISED.get(name, {}))
        kept.append(parallel)  # or the next one would reuse its pages, and seem to add nothing
        results = [None] * dist.get_world_size()
        dist.all_gather_object(results, own)
        added, shards, limit = (count / 2**20 for count in max(results, key=lambda result: result[0] / result[2]))
        missed |= added > limit
        if is_first:
            print(f"{name:18}{added:8.0f}{shards:12.0f}{limit:8.0f}", flush=True)
dist.destroy_process_group()
sys.exit(missed)
