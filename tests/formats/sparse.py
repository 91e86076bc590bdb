"""Writes a plan and a checkpoint of a sparse model with a balancing loss, and the losses with which its run goes on.

torchrun --standalone --nproc-per-node 4 tests/formats/sparse.py FOLDER
"""

import json
import sys
from pathlib import Path

import torch
from transformers import MixtralConfig, MixtralForCausalLM

import stageplan as sp


def model():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    routing = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 1.0}
    return MixtralForCausalLM(
        MixtralConfig(vocab_size=16, num_hidden_layers=2, initializer_range=0.5, **sizes, **routing)
    )


def batch(step):
    ids = (torch.arange(8 * 6).view(8, 6) ** 2 // 7 + step) % 16
    return {"input_ids": ids, "labels": ids}


def train(parallel):
    losses, optimizer = [], torch.optim.SGD(parallel.parameters(), 0.1)
    for step in range(3):
        losses.append(float(parallel.step(batch(step))))
        optimizer.step()
        optimizer.zero_grad()
    return losses


if __name__ == "__main__":
    folder, layout = Path(sys.argv[1]), sp.Layout(pp=1, dp=2, tp=2, zero=3, microbatches=2, split_weights=True)
    parallel = sp.parallelize(model(), batch(0), layout=layout)
    parallel.save_checkpoint(folder / "checkpoint")
    losses = train(parallel)
    if torch.distributed.get_rank() == 0:
        parallel.plan.save(folder / "plan.json")
        (folder / "losses.json").write_text(json.dumps(losses) + "\n")
