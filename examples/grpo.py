"""Group relative policy optimisation (arXiv 2402.03300). It rewards a model for writing digits.

    torchrun --standalone --nproc-per-node 2 examples/grpo.py

The sampler is a plain transformers model on rank 0. One such as vLLM takes `stream_weights` in the same way.
"""

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import stageplan as sp

NAME, GROUP, NEW_TOKENS, BETA = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 8, 0.02
tokenizer = AutoTokenizer.from_pretrained(NAME)
prompt = tokenizer("The table below lists", return_tensors="pt").input_ids


def load():
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


def sample():
    """One group of completions, with a reward for each."""
    settings = {"do_sample": True, "top_k": 0, "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    ids = sampler.generate(prompt.expand(GROUP, -1).to(sampler.device), **settings).cpu()
    texts = tokenizer.batch_decode(ids[:, -NEW_TOKENS:])
    return ids, torch.tensor([sum(map(str.isdigit, text)) / len(text) for text in texts])


def log_probabilities(output, target):
    logits = output.logits[:, -NEW_TOKENS - 1 : -1]
    return logits.log_softmax(-1).gather(2, target["completions"][..., None])[..., 0]


def loss_fn(output, target):
    """Each group is used for one update, so the ratio to the sampler's probabilities is 1 and needs no clipping."""
    own = log_probabilities(output, target)
    divergence = (target["reference"] - own).exp() - (target["reference"] - own) - 1
    return (BETA * divergence - own * target["advantages"][:, None]).mean(), {"kl": divergence.mean()}


inputs = {"input_ids": torch.ones(GROUP, prompt.shape[1] + NEW_TOKENS, dtype=torch.long)}
target = {"completions": inputs["input_ids"][:, -NEW_TOKENS:]}
reference = sp.parallelize(load().requires_grad_(False), inputs)  # first, so that the policy gets the memory it leaves
target |= {"reference": torch.zeros(GROUP, NEW_TOKENS), "advantages": torch.zeros(GROUP)}
policy = sp.parallelize(load(), inputs, target=target, loss_fn=loss_fn)
optimizer = torch.optim.AdamW(policy.parameters(), lr=3e-5)
torch.manual_seed(0)
sampler = load().to(next(policy.parameters()).device) if dist.get_rank() == 0 else None

for step in range(12):
    for name, tensor in policy.stream_weights():
        if sampler:
            sampler.get_parameter(name).data.copy_(tensor)
    dist.broadcast_object_list(sampled := [sampler and sample()])
    ids, rewards = sampled[0]
    inputs, target = {"input_ids": ids}, {"completions": ids[:, -NEW_TOKENS:]}
    target["reference"] = reference.predict(inputs, target, fn=log_probabilities)
    target["advantages"] = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    policy.step(inputs, target)
    optimizer.step()
    optimizer.zero_grad()
    if sampler:
        print(f"step {step:2}  reward {rewards.mean():.3f}  kl {policy.metrics['kl']:.4f}", flush=True)
