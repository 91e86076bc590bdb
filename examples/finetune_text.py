"""Fine-tunes a pretrained language model on a text file, with checkpoints, and exports it.

    torchrun --standalone --nproc-per-node 4 examples/finetune_text.py book.txt --output run

The model is built on the meta device, so no rank ever holds all of it. Stop the run at any time and start it again,
with other --pp and --tp or another number of ranks if you like: it goes on from its last checkpoint.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import stageplan as sp

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("text", type=Path, help="a UTF-8 text file")
parser.add_argument("--output", type=Path, required=True, help="a folder for the checkpoint and the exported model")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--save-every", type=int, default=20)
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--length", type=int, default=128)
parser.add_argument("--pp", type=int, help="pin the number of pipeline stages")
parser.add_argument("--tp", type=int, help="pin the tensor-parallel width")
options = parser.parse_args()

try:
    text = options.text.read_text("utf-8-sig")
except (OSError, UnicodeError) as error:
    parser.error(f"cannot read {options.text} as UTF-8 text: {error}")
tokenizer = AutoTokenizer.from_pretrained(options.model)
tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
passages = tokens[: len(tokens) // options.length * options.length].view(-1, options.length)
if len(passages) < 2 * options.batch:
    parser.error(f"{options.text} has {len(tokens)} tokens; this needs {2 * options.batch * options.length} or more")
held_out, passages = (
    {"input_ids": passages[: options.batch], "labels": passages[: options.batch]},
    passages[options.batch :],
)


def batch_for(step):
    """A batch follows from its step alone, so every rank, and a resumed run, gets the same."""
    ids = passages[torch.randint(len(passages), (options.batch,), generator=torch.Generator().manual_seed(step))]
    return {"input_ids": ids, "labels": ids}


def say(message):
    if dist.get_rank() == 0:
        print(message, flush=True)


with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model), dtype=torch.float32)
parallel = sp.parallelize(model, held_out, weights=options.model, layout=sp.Layout(pp=options.pp, tp=options.tp))
optimizer = torch.optim.AdamW(parallel.parameters(), lr=5e-5)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
say(parallel.plan)

checkpoint, first_step = options.output / "checkpoint", 0
if (checkpoint / "checkpoint.json").exists():
    extra = parallel.load_checkpoint(checkpoint, optimizer)
    scheduler.load_state_dict(extra["scheduler"])
    first_step = extra["steps"]
    say(f"Resuming after {first_step} steps")
say(f"Held-out loss before: {parallel.evaluate(held_out):.6f}")

for step in range(first_step, options.steps):
    loss = parallel.step(batch_for(step))
    parallel.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    say(f"step {step:3}  loss {loss:.4f}")
    if (step + 1) % options.save_every == 0:
        parallel.save_checkpoint(checkpoint, optimizer, {"steps": step + 1, "scheduler": scheduler.state_dict()})
        say(f"Saved after {step + 1} steps")

say(f"Held-out loss after: {parallel.evaluate(held_out):.6f}")
parallel.save_pretrained(options.output / "model")
if dist.get_rank() == 0:
    tokenizer.save_pretrained(options.output / "model")
say(f"Exported to {options.output / 'model'}")
