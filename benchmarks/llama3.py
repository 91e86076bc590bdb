"""Llama 3 on the meta device, for the benchmarks that plan."""

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy
from transformers import LlamaConfig, LlamaForCausalLM

import stageplan as sp

# Layers, hidden size, feed-forward size, heads.
SIZES = {"8B": (32, 4096, 14_336, 32), "70B": (80, 8192, 28_672, 64), "405B": (126, 16_384, 53_248, 128)}


def llama3(size: str) -> LlamaForCausalLM:
    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
    sizes = dict(zip(names, SIZES[size]), vocab_size=128_256, max_position_embeddings=8192, num_key_value_heads=8)
    with torch.device("meta"):
        return LlamaForCausalLM(LlamaConfig(**sizes))


def planner_for(model: torch.nn.Module, rows: int, length: int = 8192, compile: bool = False) -> sp.Planner:
    ids = torch.zeros(rows, length, dtype=torch.long, device="meta")
    policy = MixedPrecisionPolicy(torch.bfloat16)
    return sp.Planner(model, {"input_ids": ids, "labels": ids}, mp_policy=policy, compile=compile)
