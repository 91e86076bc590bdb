"""Shards a Hugging Face model with `auto_parallel`, and runs forward and backward on a fake process group.

    python examples/example_hf.py --model gpt2 --mesh 8
    python examples/example_hf.py --model gpt2 --mesh 2,4

One process plays rank 0. Only the model's config is read, and collectives move no data, so the values mean nothing.
"""

import argparse
import math

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # registers the fake backend
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from transformers import AutoConfig, AutoModelForCausalLM

from stageplan import auto_parallel

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="gpt2", help="a Hugging Face name or folder")
parser.add_argument("--mesh", default=[8], type=lambda text: list(map(int, text.split(","))), help="dp, or dp,tp")
parser.add_argument("--rows", type=int, default=2, help="of the batch, on each rank")
parser.add_argument("--seq-len", type=int, default=128)
arguments = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=math.prod(arguments.mesh))
mesh = init_device_mesh(device, tuple(arguments.mesh))
config = AutoConfig.from_pretrained(arguments.model)
with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)

by_rows = (Shard(0), Replicate())[: mesh.ndim]
ids = torch.randint(config.vocab_size, (arguments.rows, arguments.seq_len), device=device)
module = auto_parallel(model, mesh, (DTensor.from_local(ids, mesh, by_rows),), by_rows)
module.to_empty(device=device)
with torch.no_grad():
    for parameter in module.parameters():  # a real run would call set_model_state_dict here
        parameter.to_local().normal_(std=0.02)

logits = module(ids).logits
logits.backward(torch.randn_like(logits))
held, whole = (sum(count) for count in zip(*((p.to_local().numel(), p.numel()) for p in module.parameters())))
print(f"Rank 0 holds {held:,} of {whole:,} parameters, and gives logits of shape {tuple(logits.shape)}.")
dist.destroy_process_group()
print("Forward + backward OK")
