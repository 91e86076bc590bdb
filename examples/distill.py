"""Distils GPT-2 into DistilGPT2 on Python's own documentation. Each model has a plan of its own.

    torchrun --standalone --nproc-per-node 2 examples/distill.py

Only the teacher's likeliest tokens are gathered, and never its logits.
"""

from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import stageplan as sp

TEACHER, STUDENT, STEPS, ROWS, LENGTH, TOP = "openai-community/gpt2", "distilbert/distilgpt2", 8, 4, 64, 32
text = AutoTokenizer.from_pretrained(TEACHER)(" ".join(topics["types"].split()), return_tensors="pt").input_ids[0]
held_out, *batches = ({"input_ids": ids} for ids in text[: (STEPS + 1) * ROWS * LENGTH].view(-1, ROWS, LENGTH))


def likeliest(output, _):
    logits, tokens = output.logits.topk(TOP)
    return {"tokens": tokens, "probabilities": logits.softmax(-1)}


def loss_fn(output, target):
    """The divergence of the student from the teacher."""
    own = output.logits.log_softmax(-1).gather(2, target["tokens"])
    return (target["probabilities"] * (target["probabilities"].log() - own)).sum(-1).mean()


def say(message):
    if torch.distributed.get_rank() == 0:
        print(message, flush=True)


teacher = sp.parallelize(AutoModelForCausalLM.from_pretrained(TEACHER).requires_grad_(False), held_out)
target = teacher.predict(held_out, fn=likeliest)
student = sp.parallelize(AutoModelForCausalLM.from_pretrained(STUDENT), held_out, target=target, loss_fn=loss_fn)
optimizer = torch.optim.AdamW(student.parameters(), lr=5e-5)

say(f"Held-out divergence before: {student.evaluate(held_out, target):.4f}")
for step, batch in enumerate(batches):
    say(f"step {step}  loss {student.step(batch, teacher.predict(batch, fn=likeliest)):.4f}")
    optimizer.step()
    optimizer.zero_grad()
say(f"Held-out divergence after: {student.evaluate(held_out, target):.4f}")
student.save_pretrained("student")
