"""Trains, saves a plan and a checkpoint, trains on, and writes down those later losses. Run it once for each release:

torchrun --standalone --nproc-per-node 4 -m tests.formats.resume FOLDER
"""

import json
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import stageplan as sp

LAYOUT = sp.Layout(pp=2, tp=2, schedule="1f1b", microbatches=2, recompute="selective", split_weights=True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(4, 12, bias=False), nn.Linear(4, 4, bias=False)

    def forward(self, x):
        heads = (part.unflatten(-1, (2, 2)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        return x + self.out(functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))


class Model(nn.Module):
    """With a tied weight, fused projections, a buffer that it writes, and a random number in each step."""

    def __init__(self):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(8, 4), nn.Sequential(Block(), Block())
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids):
        self.calls += 1
        hidden = self.blocks(self.embedding(ids) * (1 + torch.rand(())))
        return functional.cross_entropy(
            functional.linear(hidden, self.embedding.weight).flatten(0, 1), ids.flip(1).flatten()
        )


def batch(step):
    return (torch.arange(24).view(4, 6) * (step + 3)) % 8


def train(parallel, optimizer, steps):
    losses = []
    for step in steps:
        losses.append(parallel.step(batch(step)).item())
        optimizer.step()
        optimizer.zero_grad()
    return losses


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    torch.manual_seed(0)
    parallel = sp.parallelize(Model(), batch(0), layout=LAYOUT, cluster=sp.Cluster.preset("cpu", 1, 4), seed=7)
    optimizer = torch.optim.AdamW(parallel.parameters(), lr=0.05, eps=1e-3)
    train(parallel, optimizer, range(3))
    parallel.save_checkpoint(folder / "checkpoint", optimizer, extra={"step": 3})
    losses = train(parallel, optimizer, range(3, 7))
    if torch.distributed.get_rank() == 0:
        parallel.plan.save(folder / "plan.json")
        (folder / "losses.json").write_text(json.dumps(losses) + "\n")
