"""Small models and batches for the tests."""

import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

import stageplan as sp


def llama(layers=4, **settings):
    sizes = {
        "vocab_size": 96,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
    }
    return roughened(LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **sizes | settings)))


def gpt2(layers=4, **settings):
    sizes = {"vocab_size": 96, "n_embd": 32, "n_head": 4, "n_positions": 32, "bos_token_id": 0, "eos_token_id": 0}
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    return roughened(GPT2LMHeadModel(GPT2Config(n_layer=layers, **sizes | no_dropout | settings)))


def roughened(model):
    """Zero biases and unit norms would hide a bias added twice, or a norm split wrongly."""
    with torch.no_grad():
        for parameter in model.parameters():
            if not parameter.is_meta:
                parameter.add_(0.05 * torch.randn_like(parameter))
    return model


def tokens(rows=8, length=12, vocabulary=96, seed=1):
    generator = torch.Generator().manual_seed(seed)
    ids, labels = torch.randint(vocabulary, (2, rows, length), generator=generator)
    labels[0, : length // 2] = -100
    return {"input_ids": ids, "labels": labels}


def randn(*shape, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class Layer(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


def mlp(layers=4, width=8):
    return roughened(nn.Sequential(*(Layer(width) for _ in range(layers))))


class Tagger(nn.Module):
    """From ids to logits, with the embedding and the head tied if asked."""

    def __init__(self, vocabulary=16, layers=2, width=8, tied=False):
        super().__init__()
        self.embedding, self.layers = nn.Embedding(vocabulary, width), mlp(layers, width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, ids):
        return self.head(self.layers(self.embedding(ids)))


def token_loss(logits, labels, **settings):
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), **settings)


def fast_links(ranks):
    """A cluster on which splitting pays even for tiny models, so that plans split all that they can."""
    cluster = sp.Cluster.preset("cpu", devices_per_node=ranks)
    device = cluster.device.model_copy(update={"tflops_32_bit": 1e-4, "tflops_16_bit": 1e-4, "launch_microseconds": 0})
    links = cluster.intra_node.model_copy(update={"gbytes_per_second": 100, "latency_microseconds": 0})
    return cluster.model_copy(update={"device": device, "intra_node": links})


class Calling(nn.Module):
    """A model from a function, with modules and parameters by name: `Calling(lambda m, x: m.a(x), a=...)`."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            if isinstance(member, nn.Module | nn.Parameter):
                setattr(self, name, member)
            else:
                self.register_buffer(name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)
