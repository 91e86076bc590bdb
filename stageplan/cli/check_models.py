"""The small models that `stageplan check` trains. Between them they use what a plan can split, and need only torch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn import functional

_VOCABULARY, _WIDTH, _HEADS, _LENGTH, _CLASSES, _WINDOW = 50, 32, 8, 15, 5, 6
EXPERTS, _SPARSE_LAYERS = 24, 4
LAYERS = 6


class Subject(NamedTuple):
    name: str
    model: nn.Module
    inputs: Any
    options: Mapping[str, Any]
    """For `parallelize`."""


def in_bfloat16(subject: Subject) -> Subject:
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    return subject._replace(name=f"{subject.name}, bfloat16", options={**subject.options, "mp_policy": policy})


class _Layer(nn.Module):
    """Causal attention with grouped heads and a fused projection, and a gated feed-forward part."""

    def __init__(self) -> None:
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(_WIDTH), nn.RMSNorm(_WIDTH)
        self.qkv, self.out = nn.Linear(_WIDTH, 4 * _WIDTH, bias=False), nn.Linear(2 * _WIDTH, _WIDTH)
        self.gate_and_up, self.down = nn.Linear(_WIDTH, 96), nn.Linear(48, _WIDTH)

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        parts = self.qkv(self.first_norm(x)).split([2 * _WIDTH, _WIDTH, _WIDTH], -1)
        query, key, value = (part.unflatten(-1, (-1, 2 * _WIDTH // _HEADS)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, enable_gqa=True
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_and_up(self.second_norm(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


class _Decoder(nn.Module):
    """Its head is tied to its embedding. Every other layer sees documents, padding and a window."""

    def __init__(self, layers: int) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(_VOCABULARY, _WIDTH), nn.LayerNorm(_WIDTH)
        self.layers = nn.ModuleList(_Layer() for _ in range(layers))

    def forward(self, ids: torch.Tensor, documents: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        x, keys, own = self.embedding(ids), torch.arange(ids.shape[1], device=ids.device), documents[:, None, None]
        mask = (keys <= keys[:, None]) & (keys > keys[:, None] - _WINDOW) & (own == own.mT) & (own >= 0)
        for number, layer in enumerate(self.layers):
            x = layer(x, mask if number % 2 else None)
        logits = functional.linear(self.norm(x), self.embedding.weight) / _WIDTH**0.5
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def decoder(rows: int, layers: int = LAYERS) -> Subject:
    ids, labels = torch.randint(_VOCABULARY, (2, rows, _LENGTH))
    labels[0, : _LENGTH // 2] = -100
    documents = (torch.rand(rows, _LENGTH) < 0.15).cumsum(1)
    documents[0, : _LENGTH // 2] = -1  # padding
    return Subject("decoder", _Decoder(layers), {"ids": ids, "documents": documents, "labels": labels}, {})


class _Mixture(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.router = nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, EXPERTS)
        self.gate_and_up = nn.Parameter(torch.randn(EXPERTS, _WIDTH, 96) / _WIDTH**0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, 48, _WIDTH) / 48**0.5)

    def forward(self, x: torch.Tensor, bias: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Also gives its balancing loss. Every token's first choice is the first expert, whose rank is overfull."""
        tokens = self.norm(x).flatten(0, 1)
        scores = self.router(tokens).softmax(1)
        ids = functional.pad((scores[:, 1:] + bias.flatten(0, 1)).argmax(1, keepdim=True) + 1, [1, 0])
        order, chosen = ids.flatten().argsort(), functional.one_hot(ids.flatten(), EXPERTS)
        ends = chosen.sum(0).cumsum(0, dtype=torch.int32)
        gate, up = functional.grouped_mm(tokens[order // 2], self.gate_and_up, offs=ends).chunk(2, 1)
        results = functional.grouped_mm(functional.silu(gate) * up, self.down, offs=ends)[order.argsort()]
        mixed = (results.view(-1, 2, _WIDTH) * scores.gather(1, ids)[..., None]).sum(1)
        return x + mixed.view_as(x), (chosen.float().mean(0) * scores.mean(0)).sum()


class _Mixtures(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_Mixture() for _ in range(_SPARSE_LAYERS))

    def forward(self, x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        losses = []
        for layer in self.layers:
            x, balancing = layer(x, bias)
            losses.append(balancing)
        return x.square().mean() + torch.stack(losses).sum()


def mixture(rows: int) -> Subject:
    """A bias decides each token's second choice, or rounding could send it to another expert than in one process."""
    bias = 2.0 * functional.one_hot(torch.randint(EXPERTS - 1, (rows, _LENGTH)), EXPERTS - 1)
    return Subject("experts", _Mixtures(), (torch.randn(rows, _LENGTH, _WIDTH), bias), {})


class _ChosenLayers(nn.Module):
    """Each row chooses one, so ranks take different branches."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_Layer() for _ in range(2))

    def forward(self, x: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
        for number, layer in enumerate(self.layers):
            if (choices == number).any():
                x = torch.where(choices[:, None, None] == number, layer(x, None), x)
        return x


class _WithEagerRegion(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers, self.chosen = nn.ModuleList(_Layer() for _ in range(LAYERS)), _ChosenLayers()

    def forward(self, x: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
        for number, layer in enumerate(self.layers):
            x = layer(self.chosen(x, choices) if number == 1 else x, None)
        return x.square().mean()


def with_eager_region(rows: int) -> Subject:
    inputs = torch.randn(rows, _LENGTH, _WIDTH), (torch.arange(rows) == 1).long()
    return Subject("eager region", _WithEagerRegion(), inputs, {})


def classifier(rows: int) -> Subject:
    """Its first convolution is frozen, and its loss has class weights."""
    convolutions = (nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.GELU()) for _ in range(LAYERS))
    model = nn.Sequential(nn.Conv2d(3, 8, 2, 2).requires_grad_(False), *convolutions, nn.Flatten())
    model.append(nn.Linear(8 * 4 * 4, _CLASSES))
    options = {"target": torch.randint(_CLASSES, [rows]), "loss_fn": nn.CrossEntropyLoss(torch.rand(_CLASSES) + 0.5)}
    return Subject("classifier", model, torch.randn(rows, 3, 8, 8), options)
