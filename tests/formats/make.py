"""Writes a plan, a cluster file and a checkpoint with the stageplan at hand. Run it once for each new format:

torchrun --standalone --nproc-per-node 4 -m tests.formats.make FOLDER
"""

import sys
from pathlib import Path

import torch
from torch import nn

import stageplan as sp

X = torch.arange(32.0).view(8, 4).sin()


def model():
    layers = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    for at, parameter in enumerate(layers.parameters()):
        parameter.data = torch.arange(at, at + parameter.numel()).cos().view(parameter.shape)
    return layers


def loss_fn(output, _):
    return output.square().mean()


if __name__ == "__main__":
    folder, layout = (
        Path(sys.argv[1]),
        sp.Layout(pp=2, dp=2, zero=3, microbatches=2, recompute="full", schedule="custom", offload="all"),
    )
    cluster = sp.Cluster.preset("h100-sxm", devices_per_node=4)
    parallel = sp.parallelize(model(), X, loss_fn=loss_fn, layout=layout, cluster=cluster)
    optimizer = torch.optim.AdamW(parallel.parameters(), lr=0.1)
    parallel.step(X)
    optimizer.step()
    parallel.save_checkpoint(folder / "checkpoint", optimizer, extra={"step": 1})
    if torch.distributed.get_rank() == 0:
        parallel.plan.save(folder / "plan.json")
        cluster.save(folder / "cluster.toml")
