"""Models that CPU ranks train in a fraction of a second a step, each with its batch."""

import torch
import transformers


def tokens(vocabulary: int, rows: int, length: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(vocabulary, (rows, length), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "labels": ids}


def llama(
    vocabulary: int = 4096, rows: int = 8, layers: int = 4, length: int = 128, **sizes: int
) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 8, "num_key_value_heads": 4} | sizes
    config = transformers.LlamaConfig(vocab_size=vocabulary, num_hidden_layers=layers, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config), tokens(vocabulary, rows, length)


def gpt2() -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    torch.manual_seed(0)
    settings = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=2048, n_positions=64, n_embd=384, n_layer=4, n_head=6, **settings)
    return transformers.GPT2LMHeadModel(config), tokens(2048, 8, 64)


def vit() -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    torch.manual_seed(0)
    sizes = {"hidden_size": 192, "intermediate_size": 768, "num_hidden_layers": 6, "num_attention_heads": 4}
    config = transformers.ViTConfig(image_size=64, patch_size=8, num_labels=100, **sizes)
    batch = {"pixel_values": torch.randn(16, 3, 64, 64), "labels": torch.randint(100, (16,))}
    return transformers.ViTForImageClassification(config), batch


MODELS = {"Llama": llama, "GPT-2": gpt2, "ViT": vit}


def mixture_of_experts(rows=8, length=128, width=256, choices=2, layers=4):
    """DeepSeek-V3's router, with Llama's attention."""
    torch.manual_seed(0)
    config = transformers.Glm4MoeConfig(
        vocab_size=1024,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=4,
        first_k_dense_replace=0,
        n_routed_experts=16,
        num_experts_per_tok=choices,
        moe_intermediate_size=width,
    )
    ids = torch.randint(1024, (rows, length))
    return transformers.Glm4MoeForCausalLM(config), {"input_ids": ids, "labels": ids}
