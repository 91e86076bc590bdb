"""Fine-tunes the real DistilGPT2 under a two-stage pipeline, on Python's own documentation.

    torchrun --standalone --nproc-per-node 2 examples/finetune_distilgpt2.py [--compare]

With --compare, dropout is off, and rank 0 then repeats the run in plain PyTorch to show that the losses are equal.
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import stageplan as sp

NAME = "distilbert/distilgpt2"

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--compare", action="store_true")
options = parser.parse_args()

tokens = torch.tensor(AutoTokenizer.from_pretrained(NAME)("\n".join(topics.values()), verbose=False).input_ids)
batches = [{"input_ids": ids, "labels": ids} for ids in tokens.unfold(0, 256, 256).view(-1, 4, 64)[: options.steps]]
no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0} if options.compare else {}


def train(model, step):
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    for batch in batches:
        loss = step(batch)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


parallel = sp.parallelize(AutoModelForCausalLM.from_pretrained(NAME, **no_dropout), batches[0], layout=sp.Layout(pp=2))
losses = []
for number, loss in enumerate(train(parallel, parallel.step)):
    losses.append(loss)
    if dist.get_rank() == 0:
        print(f"step {number:3}  loss {loss:.5f}", flush=True)

if options.compare and dist.get_rank() == 0:
    plain = AutoModelForCausalLM.from_pretrained(NAME, **no_dropout).train()

    def plain_step(batch):
        loss = plain(**batch).loss
        loss.backward()
        return loss

    difference = max(abs(ours / theirs - 1) for ours, theirs in zip(losses, train(plain, plain_step)))
    print(f"Largest relative difference from one process: {difference:.1e}")
