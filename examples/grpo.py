"""Group relative policy optimisation with TRL's GRPOTrainer. It rewards a model for writing digits.

    pip install trl
    torchrun --standalone --nproc-per-node 2 examples/grpo.py

Only the line with `sp.trainer` differs from a script for TRL alone. Its `layout` asks for a pipeline of two stages.
"""

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import stageplan as sp


def digits(completions, **_):
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


data = Dataset.from_dict({"prompt": ["The table below lists"] * 64})
settings = GRPOConfig(
    "grpo-output",
    max_steps=12,
    per_device_train_batch_size=8,
    num_generations=8,
    max_completion_length=8,
    learning_rate=3e-5,
    logging_steps=1,
    save_strategy="no",
    bf16=torch.cuda.is_available(),
    use_cpu=not torch.cuda.is_available(),
)

trainer = sp.trainer(GRPOTrainer, layout=sp.Layout(pp=2))("HuggingFaceTB/SmolLM2-135M-Instruct", digits, settings, data)
trainer.train()
