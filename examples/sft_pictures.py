"""Teaches a vision-language model names for colours, with TRL's SFTTrainer. A question has one picture or two.

    pip install trl pillow
    torchrun --standalone --nproc-per-node 2 examples/sft_pictures.py

Only the line with `sp.trainer` differs from a script for TRL alone.
"""

import random

import torch
from datasets import Dataset
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import SFTConfig, SFTTrainer

import stageplan as sp

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
NAMES = {"red": "ruby", "green": "jade", "blue": "sapphire", "yellow": "amber"}


def example(colours):
    return {
        "images": [Image.new("RGB", (64, 64), colour) for colour in colours],
        "prompt": [{"role": "user", "content": "Which colours are these?"}],
        "completion": [{"role": "assistant", "content": " and ".join(NAMES[colour] for colour in colours)}],
    }


draws = random.Random(0)
data = Dataset.from_list([example(draws.choices(list(NAMES), k=draws.randint(1, 2))) for _ in range(20)])
data = data.train_test_split(test_size=4, seed=0)
settings = SFTConfig(
    "sft-pictures-output",
    max_steps=4,
    per_device_train_batch_size=2,
    learning_rate=1e-4,
    max_length=None,
    eval_on_start=True,
    eval_strategy="steps",
    eval_steps=4,
    logging_steps=1,
    bf16=torch.cuda.is_available(),
    use_cpu=not torch.cuda.is_available(),
)

model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
model.model.vision_model.requires_grad_(False)
processor = AutoProcessor.from_pretrained(MODEL, do_image_splitting=False)
trainer = sp.trainer(SFTTrainer)(
    model, settings, train_dataset=data["train"], eval_dataset=data["test"], processing_class=processor
)
trainer.train()
trainer.save_model()
