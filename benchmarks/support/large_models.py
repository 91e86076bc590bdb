"""Large models on the meta device, for the benchmarks that plan."""

import torch
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy

import stageplan as sp


def _llama3(
    layers: int, hidden: int, feed_forward: int, heads: int, vocabulary: int = 128_256, **more
) -> transformers.LlamaConfig:
    return transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=feed_forward,
        num_attention_heads=heads,
        num_key_value_heads=8,
        vocab_size=vocabulary,
        max_position_embeddings=131_072,
        **more,
    )


_NEMOTRON_H_8B = "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-"
_CONFIGS = {
    "3B": lambda: _llama3(28, 3072, 8192, 24, tie_word_embeddings=True),
    "8B": lambda: _llama3(32, 4096, 14_336, 32),
    "70B": lambda: _llama3(80, 8192, 28_672, 64),
    "405B": lambda: _llama3(126, 16_384, 53_248, 128),
    "Llama-2-70B": lambda: _llama3(80, 8192, 28_672, 64, 32_000),
    "Mistral-7B": lambda: transformers.MistralConfig(),
    "Qwen2.5-32B": lambda: transformers.Qwen2Config(
        vocab_size=152_064,
        hidden_size=5120,
        intermediate_size=27_648,
        num_hidden_layers=64,
        num_attention_heads=40,
        num_key_value_heads=8,
    ),
    "GPT-3 13B": lambda: transformers.GPT2Config(n_positions=2048, n_embd=5120, n_layer=40, n_head=40),
    "Mixtral-8x7B": lambda: transformers.MixtralConfig(),
    "Qwen3-30B-A3B": lambda: transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128),
    "Qwen3.5-9B": lambda: transformers.Qwen3_5TextConfig(),
    "Qwen3-Next-80B-A3B": lambda: transformers.Qwen3NextConfig(),
    "Nemotron-H-8B": lambda: transformers.NemotronHConfig(hybrid_override_pattern=_NEMOTRON_H_8B),
    "Jamba-52B": lambda: transformers.JambaConfig(),
}
"""A size alone is Llama 3's."""


def on_meta(name: str) -> torch.nn.Module:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(_CONFIGS[name]())


def planner_for(model: torch.nn.Module, rows: int, length: int = 8192, compile: bool = False) -> sp.Planner:
    ids = torch.zeros(rows, length, dtype=torch.long, device="meta")
    policy = MixedPrecisionPolicy(torch.bfloat16)
    return sp.Planner(model, {"input_ids": ids, "labels": ids}, mp_policy=policy, compile=compile)
