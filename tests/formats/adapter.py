"""Writes the sample of a checkpoint without frozen parameters:

python -m tests.formats.adapter FOLDER
"""

import sys

import torch

import stageplan as sp
from tests.formats import make


def model():
    layers = make.model()
    layers[0].requires_grad_(False)
    return layers


if __name__ == "__main__":
    parallel = sp.parallelize(model(), make.X, loss_fn=make.loss_fn)
    optimizer = torch.optim.AdamW(parallel.parameters(), lr=0.1)
    parallel.step(make.X)
    optimizer.step()
    parallel.save_checkpoint(sys.argv[1], optimizer, frozen=False)
