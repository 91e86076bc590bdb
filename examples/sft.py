"""Fine-tunes a language model with TRL's SFTTrainer, on the paragraphs of Python's own documentation.

    pip install trl
    torchrun --standalone --nproc-per-node 2 examples/sft.py

Only the line with `sp.trainer` differs from a script for TRL alone.
"""

from pydoc_data.topics import topics

import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

import stageplan as sp

paragraphs = sorted({each for text in topics.values() for each in text.split("\n\n") if len(each) > 100})
data = Dataset.from_dict({"text": paragraphs}).train_test_split(test_size=16, seed=0)
settings = SFTConfig(
    "sft-output",
    max_steps=10,
    per_device_train_batch_size=2,
    learning_rate=5e-5,
    packing=True,
    max_length=128,
    eval_on_start=True,
    eval_strategy="steps",
    eval_steps=10,
    logging_steps=2,
    bf16=torch.cuda.is_available(),
    use_cpu=not torch.cuda.is_available(),
)

trainer = sp.trainer(SFTTrainer)(
    "HuggingFaceTB/SmolLM2-135M-Instruct", settings, train_dataset=data["train"], eval_dataset=data["test"]
)
trainer.train()
trainer.save_model()
