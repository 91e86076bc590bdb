"""Trains a small Llama on Python's own documentation, byte by byte, as pp 2 × tp 2.

torchrun --standalone --nproc-per-node 4 examples/train_llama.py
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from rich.progress import Progress
from transformers import LlamaConfig, LlamaForCausalLM

import stageplan as sp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=60)
steps = parser.parse_args().steps

text = torch.tensor(list("\n".join(topics.values()).encode()))
passages = text[: len(text) // 64 * 64].view(-1, 64)
order = torch.Generator().manual_seed(0)  # every rank must see the same batches


def next_batch():
    ids = passages[torch.randint(len(passages), (16,), generator=order)]
    return {"input_ids": ids, "labels": ids}


torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=256,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=2,
)
# Leave out `layout`, and the search chooses everything.
parallel = sp.parallelize(LlamaForCausalLM(config), next_batch(), layout=sp.Layout(pp=2, tp=2, split_weights=True))
optimizer = torch.optim.AdamW(parallel.parameters(), lr=2e-3)

is_first = dist.get_rank() == 0
if is_first:
    print(parallel.plan, end="\n\n", flush=True)
with Progress(disable=not is_first) as progress:
    for step in progress.track(range(steps), description="Training"):
        loss = parallel.step(next_batch())
        parallel.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        if is_first and (step % 10 == 0 or step == steps - 1):
            print(f"step {step:3}  loss {loss:.3f}", flush=True)
