"""Fine-tunes a pretrained language model on packed documents: the paragraphs of Python's own documentation.

    torchrun --standalone --nproc-per-node 2 examples/finetune_packed.py [--cp 2]

Each rank flattens its own documents into one row, with no padding. With --cp, ranks share a row's positions.
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorWithFlattening

import stageplan as sp

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--documents", type=int, default=4, help="in each row")
parser.add_argument("--length", type=int, default=96, help="the most tokens in a document")
parser.add_argument("--cp", type=int, default=1, help="how many ranks share a row")
options = parser.parse_args()

paragraphs = [each for text in topics.values() for each in text.split("\n\n") if len(each) > 100]
tokenized = AutoTokenizer.from_pretrained(options.model)(paragraphs, truncation=True, max_length=options.length)
documents, collate = [{"input_ids": ids} for ids in tokenized.input_ids], DataCollatorWithFlattening()

dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
rows = dist.get_world_size() // options.cp
longest = collate([{"input_ids": [0] * options.length}] * options.documents)
example = {name: row.expand(rows, -1) for name, row in longest.items()}  # the largest whole batch
model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
parallel = sp.parallelize(model, example, layout=sp.Layout(pp=1, dp=rows, cp=options.cp))
optimizer = torch.optim.AdamW(parallel.parameters(), lr=5e-5)


def own_row(step):
    first = (step * parallel.data_size + parallel.data_rank) * options.documents
    return collate(documents[first : first + options.documents])


def say(message):
    if dist.get_rank() == 0:
        print(message, flush=True)


say(parallel.plan)
say(f"Held-out loss before: {parallel.evaluate(own_row(options.steps), local=True):.4f}")
for step in range(options.steps):
    loss = parallel.step(own_row(step), local=True)
    optimizer.step()
    optimizer.zero_grad()
    say(f"step {step:3}  loss {loss:.4f}")
say(f"Held-out loss after: {parallel.evaluate(own_row(options.steps), local=True):.4f}")
dist.destroy_process_group()
