"""Direct preference optimisation (arXiv 2305.18290) with LoRA. It teaches a model to prefer answers in capitals.

    pip install peft
    torchrun --standalone --nproc-per-node 2 examples/dpo.py

The reference is the same model with its adapter off, so there is one copy of the weights.
"""

import torch
from peft import LoraConfig, get_peft_model
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

import stageplan as sp

NAME, BETA, PAIRS = "HuggingFaceTB/SmolLM2-135M-Instruct", 0.1, 4
NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight"]
tokenizer = AutoTokenizer.from_pretrained(NAME)


def batch(step):
    """The chosen answers, and then the rejected ones."""
    terms = torch.randint(5, (PAIRS, 2), generator=torch.Generator().manual_seed(step)).tolist()
    questions = [f"What is {NUMBERS[a]} plus {NUMBERS[b]}?" for a, b in terms]
    answers = [case(f" It is {NUMBERS[a + b]}.") for case in (str.upper, str.lower) for a, b in terms]
    rows = tokenizer(2 * questions, answers, padding="max_length", max_length=16, return_token_type_ids=True)
    ids, is_answer = torch.tensor(rows.input_ids), torch.tensor(rows.token_type_ids)
    return {"input_ids": ids}, {"ids": ids[:, 1:], "is_answer": is_answer[:, 1:]}


def log_likelihoods(output, target):
    picked = output.logits[:, :-1].log_softmax(-1).gather(2, target["ids"][..., None])[..., 0]
    return (picked * target["is_answer"]).sum(1)


def loss_fn(output, target):
    chosen, rejected = (BETA * (log_likelihoods(output, target) - target["reference"])).chunk(2)
    return -functional.logsigmoid(chosen - rejected).mean(), {"margin": (chosen - rejected).mean()}


torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
inputs, target = batch(0)
parallel = sp.parallelize(model, inputs, target=target | {"reference": torch.zeros(2 * PAIRS)}, loss_fn=loss_fn)
optimizer = torch.optim.AdamW(parallel.parameters(), lr=1e-3)

for step in range(8):
    inputs, target = batch(step)
    with model.disable_adapter():
        reference = parallel.predict(inputs, target, fn=log_likelihoods)
    loss = parallel.step(inputs, target | {"reference": reference})
    optimizer.step()
    optimizer.zero_grad()
    if torch.distributed.get_rank() == 0:
        print(f"step {step}  loss {loss:.4f}  margin {parallel.metrics['margin']:.4f}", flush=True)
parallel.save_pretrained("dpo-adapter")
