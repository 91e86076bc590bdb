"""Small models with layers that scan or convolve along the row, and batches of packed documents."""

import torch
import transformers
from transformers import DataCollatorWithFlattening

from tests.support.models import roughened, tokens

_SIZES = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "use_cache": False}
_ATTENTION = {"intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
_DELTA = _ATTENTION | {"layer_types": ["linear_attention", "full_attention"], "pad_token_id": 0, "eos_token_id": 1}
_GATED = _DELTA | {"linear_key_head_dim": 8, "linear_value_head_dim": 4}
_GATED |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_MAMBA_2 = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 4}
SCANNING = {
    "qwen3_5_text": _GATED | {"head_dim": 8},
    "qwen3_next": _GATED | {"head_dim": 8, "mlp_only_layers": [0, 1]},
    "olmo_hybrid": _GATED | {"linear_num_value_heads": 2},
    "kimi_linear": _DELTA
    | {"linear_head_dim": 8, "linear_num_heads": 4, "num_key_value_heads": 4, "mlp_layer_types": ["dense"] * 2}
    | {"kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8},
    "lfm2": _ATTENTION | {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
    "jamba": _ATTENTION | {"num_experts": 1, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4},
    "mamba2": {"num_heads": 8, "head_dim": 8, "state_size": 8, "n_groups": 2, "chunk_size": 4},
    "bamba": _ATTENTION | _MAMBA_2 | {"attn_layer_indices": [1]},
    "falcon_h1": _ATTENTION | _MAMBA_2 | {"mamba_d_ssm": 64},
    "nemotron_h": _ATTENTION
    | {"layers_block_type": ["mamba", "attention"], "head_dim": 8, "mamba_num_heads": 8, "mamba_head_dim": 8}
    | {"ssm_state_size": 8, "n_groups": 2, "chunk_size": 4},
}


def scanning(family, **settings):
    config = transformers.AutoConfig.for_model(family, **_SIZES | SCANNING[family] | settings)
    return roughened(transformers.AutoModelForCausalLM.from_config(config))


def packed(*rows, marks=("seq_idx",)):
    """Each row is given by its documents' lengths, and all have one sum."""
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    by_row = [
        collate([{"input_ids": tokens(1, n, seed=7 * at + n)["input_ids"][0].tolist()} for n in row])
        for at, row in enumerate(rows)
    ]
    batch = {name: torch.cat([row[name] for row in by_row]) for name in ("input_ids", "labels", "position_ids")}
    ends = torch.tensor([0, *(length for row in rows for length in row)]).cumsum(0).int()
    found = {"seq_idx": torch.cat([row["seq_idx"] for row in by_row]), "cu_seq_lens_q": ends}
    return batch | {name: found[name] for name in marks}


def loss_of_each_document_alone(model, batch):
    ids = batch["input_ids"].flatten()
    documents = ids.tensor_split((batch["position_ids"].flatten() == 0).nonzero()[1:, 0].tolist())
    sums = [model(each[None], labels=each[None]).loss * (len(each) - 1) for each in documents if len(each) > 1]
    return sum(sums) / (len(ids) - len(documents))
