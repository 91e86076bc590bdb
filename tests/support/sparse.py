"""Small mixtures of experts: transformers' own, and some written by hand."""

import peft
import torch
import transformers
from torch import nn
from torch.nn import functional

from tests.support.models import roughened

_SIZES = {
    **{"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 32, "sliding_window": 8},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "first_k_dense_replace": 1, "num_dense_layers": 1},
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk", "n_group"], 2),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 16),
    **{"topk_group": 1, "kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8},
    **{"v_head_dim": 8, "n_shared_experts": 1, "router_aux_loss_coef": 0.5},
}


def sparse(model_type, **settings):
    """With those of the small sizes that its config has."""
    known = transformers.AutoConfig.for_model(model_type).to_dict()
    sizes = {name: size for name, size in _SIZES.items() if name in known}
    if "kv_lora_rank" in sizes:  # latent attention has a key for every head
        sizes = {name: size for name, size in sizes.items() if name != "head_dim"} | {"num_key_value_heads": 4}
    still = {name: 0.0 for name, x in known.items() if isinstance(x, float) and ("drop" in name or "jitter" in name)}
    config = transformers.AutoConfig.for_model(model_type, **sizes | still | settings)
    return roughened(transformers.AutoModelForCausalLM.from_config(config))


_LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 8,
    "indexer_budget": 4,
    "indexer_compress_ratio": 2,
}
_DELTA_ATTENTION = {"layer_types": ["linear_attention", "full_attention"], "linear_head_dim": 8, "linear_num_heads": 4}
_AS_THEY_ARE = """
    afmoe aria_text axk1 cohere2_moe deepseek_v2 deepseek_v3 dots1 ergo ernie4_5_moe exaone_moe flex_olmo glm4_moe
    glm4_moe_lite gpt_oss granitemoe granitemoe_swa granitemoeshared hunyuan_v1_moe hy_v3 inkling_text inkling2_text
    inkling2_loop_text jamba kolibri1 laguna lara_mini mellum mimo_v2_flash minicpm5_moe minimax minimax_m2
    minimax_m3_vl_text mixtral nemotron_h olmoe phimoe qwen2_moe qwen3_moe solar_open axk2
    deepseek_v32 glm_moe_dsa hy_v4 dots3_note_text
"""
SPARSE_FAMILIES = {
    **{name: {} for name in _AS_THEY_ARE.split()},
    **dict.fromkeys(["qwen3_next", "qwen3_5_moe_text"], _LINEAR_ATTENTION),
    **dict.fromkeys(["qwen4_exp_text", "qwen4_moe_text"], _LINEAR_ATTENTION | _INDEXER),
    "gemma4_text": {"enable_moe_block": True, "top_k_experts": 2, "vocab_size_per_layer_input": 96},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_chunk_size": 4},
    "deepseek_v4": {"mlp_layer_types": ["hash_moe", "moe"]},
    "beam": {"mlp_layer_types": ["dense", "sparse"]},
    "flint": {"mlp_only_layers": [0]},
    "kimi_linear": _DELTA_ATTENTION,
    "bailing_hybrid": _DELTA_ATTENTION | {"num_expert_group": 2},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1, "mlp_only_layers": [0]},
    "zaya": {"num_experts_per_tok": 1, "router_hidden_size": 8},
    "longcat_flash": {
        "num_layers": 2,
        "ffn_hidden_size": 48,
        "expert_ffn_hidden_size": 16,
        "zero_expert_num": 2,
        "head_dim": 4,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
}


def lora_on_experts():
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=experts, task_type="CAUSAL_LM")
    return roughened(peft.get_peft_model(sparse("qwen3_moe"), config))


def sum_by_unsorting(results, weights, order):
    by_choice = results[order.argsort()].view(*weights.shape, -1)
    return (by_choice * weights[..., None]).sum(1)


def sum_by_adding(results, weights, order):
    weighted = results * weights.flatten()[order, None]
    return results.new_zeros(weights.shape[0], results.shape[1]).index_add(0, order // weights.shape[1], weighted)


def sum_by_scattering(results, weights, order):
    tokens = (order // weights.shape[1])[:, None].expand(-1, results.shape[1])
    weighted = weights.flatten().gather(0, order)[:, None] * results
    return results.new_zeros(weights.shape[0], results.shape[1]).scatter_add(0, tokens, weighted)


class Mixture(nn.Module):
    """A layer with two matrices for each expert. Its buffer `favour` can steer the routing."""

    def __init__(
        self, width=8, hidden=16, experts=4, choices=2, add_up=sum_by_unsorting, between=functional.gelu, shared=0
    ):
        super().__init__()
        self.router, self.choices, self.add_up, self.between = nn.Linear(width, experts), choices, add_up, between
        self.up = nn.Parameter(torch.randn(experts, width, hidden) / width**0.5)
        self.down = nn.Parameter(torch.randn(experts, hidden, width) / hidden**0.5)
        self.register_buffer("favour", torch.zeros(experts))
        self.shared = nn.Sequential(nn.Linear(width, shared), nn.GELU(), nn.Linear(shared, width)) if shared else None

    def forward(self, x):
        tokens = x.flatten(0, -2)
        scores = self.router(tokens).softmax(-1)
        ids = (scores + self.favour).topk(self.choices).indices
        order = ids.flatten().argsort()
        ends = functional.one_hot(ids.flatten(), len(self.up)).sum(0).cumsum(0, dtype=torch.int32)
        hidden = self.between(functional.grouped_mm(tokens[order // self.choices], self.up, offs=ends))
        results = functional.grouped_mm(hidden, self.down, offs=ends)
        mixed = x + self.add_up(results.tanh(), scores.gather(1, ids), order).view_as(x)
        return mixed + self.shared(x) if self.shared else mixed


class Mixtures(nn.Module):
    def __init__(self, layers=2, width=8, **settings):
        super().__init__()
        self.first = nn.Linear(width, width)
        self.layers = nn.Sequential(*(Mixture(width, **settings) for _ in range(layers)))

    def forward(self, x):
        return self.layers(self.first(x)).square().mean()

    def favour(self, *experts):
        """All tokens then go to these."""
        for layer in self.layers:
            layer.favour.zero_()[list(experts)] = 10
