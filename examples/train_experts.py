"""Trains a small mixture of experts, with its balancing loss, on the bytes of Python's own documentation.

torchrun --standalone --nproc-per-node 2 examples/train_experts.py [--ep 2]
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import stageplan as sp

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--ep", type=int, help="among how many ranks the experts are divided; the default is searched")
options = parser.parse_args()

rows = torch.tensor(list("\n".join(topics.values()).encode())).unfold(0, 128, 128)
rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
held_out, *batches = ({"input_ids": ids, "labels": ids} for ids in rows.split(16))

config = Qwen3MoeConfig(
    vocab_size=256,
    hidden_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_experts=8,
    num_experts_per_tok=2,
    moe_intermediate_size=256,
    output_router_logits=True,  # which turns the balancing loss on
    router_aux_loss_coef=0.02,
)
with torch.device("meta"):
    model = Qwen3MoeForCausalLM(config)
parallel = sp.parallelize(model, held_out, layout=sp.Layout(ep=options.ep))
optimizer = torch.optim.AdamW(parallel.parameters(), lr=2e-3)


def say(message):
    if dist.get_rank() == 0:
        print(message, flush=True)


say(parallel.plan)
say(f"Held-out loss before: {parallel.evaluate(held_out):.4f}")
for step, batch in zip(range(options.steps), batches):
    loss = parallel.step(batch)
    parallel.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()
    say(f"step {step:3}  loss {loss:.4f}  the busiest expert gets {parallel.stats.expert_imbalance:.2f} times the mean")
say(f"Held-out loss after: {parallel.evaluate(held_out):.4f}")
