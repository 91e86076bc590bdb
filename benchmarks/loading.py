"""The peak memory that loading a Llama of 1.1 billion parameters from safetensors adds to each of four ranks.

    make bench NAME=loading

It writes 4.4 GB of random float32 weights to a temporary folder. Memory is Linux's high-water mark of resident pages,
mapped file pages among them, over the whole of `parallelize`: capture and search count too.
"""

import gc
import json
import sys
import tempfile
from pathlib import Path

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


def build():
    with torch.device("meta"):
        return LlamaForCausalLM(LlamaConfig(num_attention_heads=32, num_key_value_heads=4, **SIZES))


def write_weights(folder):
    shapes = [(name, parameter.shape) for name, parameter in build().named_parameters()]
    files = {f"model-{first}.safetensors": dict(shapes[first : first + 40]) for first in range(0, len(shapes), 40)}
    for file, contents in files.items():
        save_file({name: torch.rand(shape) for name, shape in contents.items()}, folder / file)
    index = {"weight_map": {name: file for file, contents in files.items() for name in contents}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def measure(folder, layout):
    model, ids = build(), torch.zeros(8, 128, dtype=torch.long)
    largest_bytes = max(parameter.nbytes for parameter in model.parameters())
    cluster = sp.Cluster.preset("cpu", devices_per_node=4, memory_gib=64)  # nothing is trained
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = resident_bytes("VmRSS")
    parallel = sp.parallelize(model, {"input_ids": ids, "labels": ids}, weights=folder, layout=layout, cluster=cluster)
    added_bytes = resident_bytes("VmHWM") - before
    own_bytes = sum(parameter.to_local().nbytes for parameter in parallel.parameters())
    return added_bytes, own_bytes, 1.25 * own_bytes + largest_bytes, parallel


dist.init_process_group("gloo")
is_first, missed = dist.get_rank() == 0, False
with tempfile.TemporaryDirectory() as temporary:
    if is_first:
        write_weights(Path(temporary))
        print(f"torch {torch.__version__}. The rank nearest its limit, in MiB:")
        print(f"{'':16}{'added':>8}{'own shards':>12}{'limit':>8}")
    folders, kept = [temporary], []
    dist.broadcast_object_list(folders)
    for name, layout in LAYOUTS.items():
        gc.collect()
        *own, parallel = measure(folders[0], layout)
        kept.append(parallel)  # or the next one would reuse its pages, and seem to add nothing
        results = [None] * dist.get_world_size()
        dist.all_gather_object(results, own)
        added, shards, limit = (count / 2**20 for count in max(results, key=lambda result: result[0] / result[2]))
        missed |= added > limit
        if is_first:
            print(f"{name:16}{added:8.0f}{shards:12.0f}{limit:8.0f}", flush=True)
dist.destroy_process_group()
sys.exit(missed)
