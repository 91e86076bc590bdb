"""Direct preference optimisation with TRL's DPOTrainer and LoRA. It teaches a model to prefer answers in capitals.

    pip install trl peft
    torchrun --standalone --nproc-per-node 2 examples/dpo.py

Only the line with `sp.trainer` differs from a script for TRL alone.
"""

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer

import stageplan as sp

NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight"]
sums = [(f"What is {NUMBERS[a]} plus {NUMBERS[b]}?", f" It is {NUMBERS[a + b]}.") for a in range(5) for b in range(5)]
data = Dataset.from_list([{"prompt": prompt, "chosen": answer.upper(), "rejected": answer} for prompt, answer in sums])
settings = DPOConfig(
    "dpo-output",
    max_steps=8,
    per_device_train_batch_size=2,
    learning_rate=1e-3,
    logging_steps=1,
    bf16=torch.cuda.is_available(),
    use_cpu=not torch.cuda.is_available(),
)

lora = LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
trainer = sp.trainer(DPOTrainer)(
    "HuggingFaceTB/SmolLM2-135M-Instruct", args=settings, train_dataset=data, peft_config=lora
)
trainer.train()
trainer.save_model()
