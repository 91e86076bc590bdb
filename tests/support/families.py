"""Small, unmodified models of many families, each with a batch."""

import peft
import torch
import transformers
from torch import nn

from tests.support.models import llama, randn, roughened, tokens
from tests.support.sparse import sparse

_DECODER = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ENCODER = {key: size for key, size in _DECODER.items() if key != "num_key_value_heads"}
_MIXED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_IMAGES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_IMAGES |= {"image_size": 16, "patch_size": 4, "num_labels": 6}
_T5 = {
    "vocab_size": 96,
    "d_model": 32,
    "d_kv": 8,
    "d_ff": 48,
    "num_layers": 2,
    "num_heads": 4,
    "decoder_start_token_id": 0,
}
_BART = {"vocab_size": 96, "d_model": 32, "max_position_embeddings": 32}
for _side in ("encoder", "decoder"):
    _BART |= {f"{_side}_layers": 2, f"{_side}_attention_heads": 4, f"{_side}_ffn_dim": 48}


def padded_tokens():
    mask = (torch.arange(12) < torch.tensor([12, 9, 12, 7, 12, 12, 4, 12])[:, None]).long()
    batch = tokens()
    return batch | {"attention_mask": mask, "labels": batch["labels"].masked_fill(mask == 0, -100)}


def left_padded_tokens():
    return {name: tensor.flip(1) for name, tensor in padded_tokens().items()}


def packed_tokens():
    return tokens() | {
        "position_ids": torch.stack([torch.arange(12) % length for length in (5, 12, 3, 1, 7, 2, 11, 4)])
    }


def translation():
    return padded_tokens() | {"labels": tokens(length=10, seed=2)["labels"]}


def images():
    return {"pixel_values": randn(8, 3, 16, 16), "labels": torch.arange(8) % 6}


def sentences():
    return padded_tokens() | {"labels": torch.arange(8) % 2}


def _family(head, model_type, settings, batch=tokens):
    def build(depth=1):
        deeper = {
            key: depth * count for key, count in settings.items() if key.endswith(("layers", "n_layer", "layer_types"))
        }
        config = transformers.AutoConfig.for_model(model_type, **settings | deeper)
        for name, number in config.to_dict().items():
            if "drop" in name and isinstance(number, float):
                setattr(config, name, 0.0)
        return roughened(getattr(transformers, f"AutoModelFor{head}").from_config(config))

    return build, batch


def _causal(model_type, base=_DECODER, batch=tokens, **settings):
    return _family("CausalLM", model_type, base | settings, batch)


def lora():
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"], task_type="CAUSAL_LM")
    return roughened(peft.get_peft_model(llama(2), config))


class _Scored(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x, y):
        return nn.functional.mse_loss(self.body(x), y)


def sequential():
    return _Scored(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 4)))


class UNet(nn.Module):
    """Long skip connections, and no repeated block."""

    def __init__(self):
        super().__init__()
        self.enter, self.down = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 8, 3, 2, 1)
        self.middle, self.norm = nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(2, 8)
        self.up, self.leave = nn.ConvTranspose2d(16, 4, 2, 2), nn.Conv2d(8, 4, 1)

    def forward(self, x):
        fine = self.enter(x).relu_()
        coarse = nn.functional.silu(self.down(fine))
        up = self.up(torch.cat([self.norm(self.middle(coarse)), coarse], 1))
        return self.leave(torch.cat([up, fine], 1))


def torch_encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    return _Scored(roughened(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)))


class _Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 12, batch_first=True), nn.Linear(12, 8)

    def forward(self, x):
        return self.head(self.lstm(x)[0])


def _sequences():
    return randn(8, 6, 8), randn(8, 6, 8, seed=2)


FAMILIES = {
    "Llama": _causal("llama", batch=padded_tokens),
    "Mistral": _causal("mistral", sliding_window=8),
    "Qwen2": _causal("qwen2", use_sliding_window=True, **_MIXED),
    "Qwen3": _causal("qwen3", head_dim=8),
    "Gemma 2": _causal("gemma2", head_dim=8, sliding_window=8),
    "Phi-3": _causal("phi3"),
    "GPT-2": _causal("gpt2", _ENCODER),
    "GPT-NeoX": _causal("gpt_neox", _ENCODER),
    "OPT": _causal("opt", _ENCODER, ffn_dim=48, word_embed_proj_dim=32),
    "BLOOM": _causal("bloom", {"vocab_size": 96, "hidden_size": 32, "n_layer": 2, "n_head": 4}),
    "Mixtral": _causal("mixtral", num_local_experts=4, output_router_logits=True),
    "Mamba": _causal("mamba", {"vocab_size": 96, "hidden_size": 16, "state_size": 4, "num_hidden_layers": 2}),
    "BERT": _family("MaskedLM", "bert", _ENCODER, padded_tokens),
    "T5": _family("Seq2SeqLM", "t5", _T5, translation),
    "ViT": _family("ImageClassification", "vit", _IMAGES, images),
    "ResNet": _family(
        "ImageClassification",
        "resnet",
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 2], "num_labels": 6},
        images,
    ),
    "LoRA on Llama": (lora, tokens),
    "nn.Sequential": (sequential, lambda: (randn(8, 8), randn(8, 4, seed=2))),
    "U-Net": (lambda: _Scored(UNet()), lambda: (randn(8, 3, 8, 8), randn(8, 4, 8, 8, seed=2))),
    "Gemma 3": _causal("gemma3_text", head_dim=8, **_MIXED),
    "OLMo 3": _causal("olmo3", batch=padded_tokens, **_MIXED),
    "Phi-2": _causal("phi"),
    "OLMo 2": _causal("olmo2"),
    "Granite": _causal("granite"),
    "Cohere": _causal("cohere"),
    "StarCoder2": _causal("starcoder2"),
    "GLM-4": _causal("glm4", head_dim=8),
    "Falcon": _causal(
        "falcon", {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    ),
    "GPT-J": _causal("gptj", _ENCODER, rotary_dim=4),
    "GPTBigCode": _causal("gpt_bigcode", _ENCODER),
    "MPT": _causal("mpt", {"vocab_size": 96, "d_model": 32, "n_layers": 2, "n_heads": 4, "max_seq_len": 32}),
    "Qwen3-MoE": _causal("qwen3_moe", head_dim=8, num_experts=4, **_EXPERTS),
    "gpt-oss": _causal("gpt_oss", head_dim=8, sliding_window=8, num_local_experts=4, num_experts_per_tok=2),
    "DeepSeek-V3": (lambda depth=1: sparse("deepseek_v3", num_hidden_layers=2 * depth), tokens),
    "RoBERTa": _family("SequenceClassification", "roberta", _ENCODER, sentences),
    "DistilBERT": _family(
        "MaskedLM",
        "distilbert",
        {"vocab_size": 96, "dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48},
        padded_tokens,
    ),
    "ALBERT": _family("MaskedLM", "albert", _ENCODER | {"embedding_size": 16}, padded_tokens),
    "ModernBERT": _family(
        "MaskedLM", "modernbert", _ENCODER | {"cls_token_id": 1, "sep_token_id": 2, "local_attention": 8}, padded_tokens
    ),
    "Llama classifier": _family("SequenceClassification", "llama", _DECODER, sentences),
    "BART": _family("Seq2SeqLM", "bart", _BART, translation),
    "DINOv2": _family("ImageClassification", "dinov2", _IMAGES, images),
    "ConvNeXt": _family(
        "ImageClassification",
        "convnext",
        {"hidden_sizes": [8, 16], "depths": [2, 2], "num_stages": 2, "num_labels": 6},
        images,
    ),
    "nn.TransformerEncoder": (torch_encoder, _sequences),
    "nn.LSTM": (lambda: _Scored(_Recurrent()), _sequences),
}
