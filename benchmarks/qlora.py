"""A QLoRA step on two CPU ranks, beside peft and bitsandbytes under DDP.

make bench NAME=qlora

Both update with AdamW's `foreach=True`, the default on GPUs, and again without it.
"""

import functools
import sys
import tempfile

import peft
import torch.distributed as dist
import transformers
from safetensors.torch import save_model
from support.measuring import median_ratio, show, take_turns, trainer
from support.models import llama
from torch.nn.parallel import DistributedDataParallel

import stageplan as sp

MOST_TIME, MOST_WEIGHTS = 1.1, 0.6


def quantised():
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    with tempfile.TemporaryDirectory() as folder:
        (model := llama(512)[0]).config.to_json_file(f"{folder}/config.json")  # on every rank
        save_model(model, f"{folder}/model.safetensors")
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, use_cache=False)
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()


def under_ddp():
    loss = peer(**{name: rows.chunk(2)[dist.get_rank()] for name, rows in batch.items()}).loss
    loss.backward()


dist.init_process_group("gloo")
batch, peer = llama(512)[1], DistributedDataParallel(quantised())
peer_bytes = sum(tensor.nbytes for tensor in peer.state_dict().values())
passes, shares = {"DDP": (peer, under_ddp)}, {}
for name, layout in {"searched": None, "ZeRO-2": sp.Layout(dp=2, zero=2), "ZeRO-3": sp.Layout(dp=2, zero=3)}.items():
    parallel = sp.parallelize(quantised(), batch, layout=layout)
    passes[name] = parallel, functools.partial(parallel.step, batch)
    shares[name] = sum(each.to_local().nbytes for each in parallel.parameters()) / peer_bytes
steps = {(name, foreach): trainer(*own, foreach) for name, own in passes.items() for foreach in (True, False)}
seconds, is_met = take_turns(steps, 20), False
for name, share in shares.items():
    fast, slow = (median_ratio(seconds, (name, foreach), ("DDP", foreach)) for foreach in (True, False))
    times = f"{fast:.3f} of the time (target {MOST_TIME}), or {slow:.3f} without foreach"
    show(f"{name}: {times}; {share:.2f} of the weights ({MOST_WEIGHTS})")
    is_met |= max(fast, slow) <= MOST_TIME and share <= MOST_WEIGHTS
dist.destroy_process_group()
sys.exit(not is_met)
