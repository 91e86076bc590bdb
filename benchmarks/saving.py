"""How long a save holds up training, and the memory that `stream_weights` adds, on two ranks.

    make bench NAME=saving

A save has 1 GB of weights and AdamW's state, and goes to a temporary folder. The two kinds take turns. Memory is
Linux's high-water mark of resident pages, over a plain `for` loop, which holds one tensor while the next is made.
"""

import ctypes
import statistics
import sys
import tempfile
import time
from pathlib import Path

import peft
import torch
import torch.distributed as dist
import transformers
from support.measuring import resident_bytes, show

import stageplan as sp

ROUNDS, HELD_UP_LIMIT, MEMORY_LIMIT = 5, 1 / 3, 2
IDS = torch.zeros(2, 8, dtype=torch.long)
BATCH = {"input_ids": IDS, "labels": IDS}
SIZES = {"hidden_size": 1024, "num_attention_heads": 8, "num_hidden_layers": 2}
FSDP, EXPERTS = sp.Layout(dp=2, zero=3, microbatches=1), sp.Layout(dp=2, ep=2, zero=3, microbatches=1)
M_MMAP_THRESHOLD = -3


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=28_500, intermediate_size=2816, **SIZES))


def mixture():
    sizes = {"vocab_size": 1000, "num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 768}
    return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes, **SIZES))


def adapted():
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    return peft.get_peft_model(mixture(), peft.LoraConfig(target_modules=["q_proj"], target_parameters=experts))


STREAMS = {
    "Llama, fsdp 2": (llama, FSDP, {}),
    "Llama, tp 2": (llama, sp.Layout(tp=2, microbatches=1, split_weights=True), {}),
    "Llama, pp 2, in bfloat16": (llama, sp.Layout(pp=2, microbatches=2), {"dtype": torch.bfloat16}),
    "Qwen3-MoE, ep 2": (mixture, EXPERTS, {}),
    "Qwen3-MoE, ep 2, LoRA merged": (adapted, EXPERTS, {"merged": True}),
}


def largest_on_any_rank(number):
    dist.all_reduce(tensor := torch.tensor(float(number), dtype=torch.float64), dist.ReduceOp.MAX)
    return tensor.item()


def share_held_up(folder):
    parallel = sp.parallelize(llama(), BATCH, layout=FSDP)
    optimizer = torch.optim.AdamW(parallel.parameters())
    parallel.step(BATCH)
    optimizer.step()
    seconds = {True: [], False: []}
    for wait in [True, False] * ROUNDS:
        dist.barrier()
        started = time.perf_counter()
        saving = parallel.save_checkpoint(folder, optimizer, wait=wait)
        seconds[wait].append(largest_on_any_rank(time.perf_counter() - started))
        if saving:
            saving.result()
    show(f"Seconds in save_checkpoint for {3 * sum(p.nbytes for p in parallel.parameters()) / 1e9:.2f} GB:")
    for wait, each in seconds.items():
        show(f"  {f'wait={wait}':12}median {statistics.median(each):.2f}, from {min(each):.2f} to {max(each):.2f}")
    parallel.close()
    return statistics.median(seconds[False]) / statistics.median(seconds[True])


def streaming_bytes(build, layout, options):
    model = build()
    largest = max(parameter.nbytes for parameter in model.parameters())
    parallel = sp.parallelize(model, BATCH, layout=layout)
    ctypes.CDLL(None).malloc_trim(0)  # or it would reuse freed pages, and seem to add nothing
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before, started = resident_bytes("VmRSS"), time.perf_counter()
    for _name, _tensor in parallel.stream_weights(**options):
        pass
    added, seconds = resident_bytes("VmHWM") - before, time.perf_counter() - started
    parallel.close()
    return largest_on_any_rank(added), largest, seconds


dist.init_process_group("gloo")
show(f"torch {torch.__version__}")
with tempfile.TemporaryDirectory() as temporary:
    dist.broadcast_object_list(folders := [temporary])
    share = share_held_up(folders[0])
    dist.barrier()
show(f"  held up for {share:.2f} of a waiting save; the limit is {HELD_UP_LIMIT:.2f}")
missed = share > HELD_UP_LIMIT
ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**17)  # a freed tensor then leaves the count at once
show(f"{'stream_weights, in MiB':32}{'added':>8}{'largest':>9}{'ratio':>7}{'seconds':>9}")
for name, case in STREAMS.items():
    added, largest, seconds = streaming_bytes(*case)
    missed |= added > MEMORY_LIMIT * largest
    show(f"{name:32}{added / 2**20:8.0f}{largest / 2**20:9.0f}{added / largest:7.2f}{seconds:9.1f}")
dist.destroy_process_group()
sys.exit(missed)
