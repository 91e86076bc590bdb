"""The CPU time and memory that planning Llama-3-8B for 64 H100s takes, capture included.

make bench-planning
"""

import resource
import sys
import time

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy
from transformers import LlamaConfig, LlamaForCausalLM

import stageplan as sp

TARGET_CPU_SECONDS, TARGET_GIB = 40, 1.0

sizes = {"vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14_336, "max_position_embeddings": 8192}
config = LlamaConfig(num_hidden_layers=32, num_attention_heads=32, num_key_value_heads=8, **sizes)
with torch.device("meta"):
    model, ids = LlamaForCausalLM(config), torch.zeros(128, 8192, dtype=torch.long)
started = time.process_time()
planner = sp.Planner(model, {"input_ids": ids, "labels": ids}, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
captured = time.process_time()
plan = planner.search(sp.Cluster.preset("h100-sxm", nodes=8))
finished = time.process_time()
peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)

print(f"{plan!r}\ntorch {torch.__version__}")
print(f"imports and model {started:5.1f} CPU s\ncapture           {captured - started:5.1f} CPU s")
print(f"search            {finished - captured:5.1f} CPU s")
print(f"whole process     {finished:5.1f} CPU s (target {TARGET_CPU_SECONDS})")
print(f"peak memory       {peak_gib:5.2f} GiB (target {TARGET_GIB})")
sys.exit(finished > TARGET_CPU_SECONDS or peak_gib > TARGET_GIB)
