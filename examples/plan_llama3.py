"""Plans Llama-3-8B for 64 H100s. It needs no GPU, no weights and no download.

python examples/plan_llama3.py
"""

import torch
from rich.console import Console
from torch.distributed.fsdp import MixedPrecisionPolicy
from transformers import LlamaConfig, LlamaForCausalLM

import stageplan as sp

config = LlamaConfig(
    vocab_size=128_256,
    hidden_size=4096,
    intermediate_size=14_336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
)
with torch.device("meta"):
    model = LlamaForCausalLM(config)
    ids = torch.zeros(128, 8192, dtype=torch.long)

with Console(stderr=True).status("Capturing Llama-3-8B and searching for a plan"):
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    planner = sp.Planner(model, {"input_ids": ids, "labels": ids}, mp_policy=policy)
    plan = planner.search(sp.Cluster.preset("h100-sxm", nodes=8))
print(plan)
