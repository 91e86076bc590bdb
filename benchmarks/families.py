"""Predicted peak memory against the measured bytes of tensors, for other kinds of model, on two CPU ranks.

make bench NAME=families
"""

import sys
import warnings

import peft
import torch
import torch.distributed as dist
import transformers
from support.measuring import peak_bytes, show
from support.models import llama, tokens

import stageplan as sp

_ENCODER = {"vocab_size": 2048, "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
_ENCODER |= {"num_attention_heads": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = _ENCODER | {"num_key_value_heads": 4}
_SMALL = {"vocab_size": 2048, "hidden_size": 256}
_T5 = {"vocab_size": 2048, "d_model": 256, "d_kv": 32, "d_ff": 768, "num_layers": 2, "decoder_start_token_id": 0}
LAYOUTS = {
    "dp 2, ZeRO-3": sp.Layout(dp=2, zero=3, microbatches=1, recompute="none"),
    "recomputed": sp.Layout(dp=2, zero=0, microbatches=1, recompute="full"),
    "pp 2, 1F1B": sp.Layout(pp=2, microbatches=2, schedule="1f1b", recompute="none"),
    "tp 2": sp.Layout(tp=2, microbatches=1, split_weights=True, recompute="none"),
}


def built(head: str, model_type: str, settings: dict, dropout: float = 0.0) -> torch.nn.Module:
    config = transformers.AutoConfig.for_model(model_type, **settings)
    for name, number in config.to_dict().items():
        if "drop" in name and isinstance(number, float):
            setattr(config, name, dropout)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config)


def lora() -> torch.nn.Module:
    config = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(llama(2048)[0], config)


TEXT = tokens(2048, 8, 128)
IMAGES = {
    "pixel_values": torch.randn(16, 3, 64, 64, generator=torch.Generator().manual_seed(0)),
    "labels": torch.arange(16) % 2,
}
FAMILIES = {
    "Gemma 2": (lambda: built("CausalLM", "gemma2", _DECODER | {"head_dim": 32}), TEXT),
    "Phi-3": (lambda: built("CausalLM", "phi3", _DECODER), TEXT),
    "GPT-NeoX": (lambda: built("CausalLM", "gpt_neox", _ENCODER), TEXT),
    "OPT": (lambda: built("CausalLM", "opt", _ENCODER | {"ffn_dim": 768, "word_embed_proj_dim": 256}), TEXT),
    "BLOOM": (lambda: built("CausalLM", "bloom", _SMALL | {"n_layer": 4, "n_head": 8}), TEXT),
    "Mixtral": (lambda: built("CausalLM", "mixtral", _DECODER | {"num_local_experts": 4}), TEXT),
    "BERT": (lambda: built("MaskedLM", "bert", _ENCODER), TEXT),
    "T5": (lambda: built("Seq2SeqLM", "t5", _T5), TEXT),
    "LoRA on Llama": (lora, TEXT),
    "GPT-2 with dropout": (lambda: built("CausalLM", "gpt2", _ENCODER, dropout=0.1), TEXT),
    "Mamba": (lambda: built("CausalLM", "mamba", _SMALL | {"num_hidden_layers": 2}), tokens(2048, 8, 16)),
    "ResNet": (
        lambda: built("ImageClassification", "resnet", {"hidden_sizes": [64, 128, 256], "depths": [2, 2, 2]}),
        IMAGES,
    ),
}

warnings.simplefilter("ignore")  # that ResNet's rows interact
dist.init_process_group("gloo")
show(f"{'error of the prediction':24}", *(f"{name:>14}" for name in LAYOUTS))
for name in sys.argv[1:] or FAMILIES:
    build, batch = FAMILIES[name]
    errors = []
    for layout in LAYOUTS.values():
        torch.manual_seed(0)
        parallel = sp.parallelize(build(), batch, layout=layout)
        errors.append(parallel.plan.peak_memory_bytes / max(peak_bytes(parallel, batch)) - 1)
    show(f"{name:24}", *(f"{error:+14.1%}" for error in errors))
dist.destroy_process_group()
