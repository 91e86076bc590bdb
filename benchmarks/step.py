"""Times a training step on two CPU ranks, beside the same model parallelised by hand.

    make bench-step

The contenders take turns, one step each, so that a drift in the machine's speed touches all alike. A step is the
forward, the backward and an AdamW update, and its time is the slower rank's.
"""

import statistics
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

import stageplan as sp

WARM_UP, ROUNDS = 3, 30
SIZES = {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,))
ids = torch.randint(SIZES["vocab_size"], (8, 128), generator=torch.Generator().manual_seed(0))
batch = {"input_ids": ids, "labels": ids}
own_rows = {name: tensor.chunk(2)[dist.get_rank()] for name, tensor in batch.items()}


def build():
    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(num_attention_heads=8, num_key_value_heads=4, use_cache=False, **SIZES))


def data_parallel(model):
    def step():
        loss = model(**own_rows).loss
        loss.backward()
        return loss.detach()

    return model, step


def fsdp():
    model = build()
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return data_parallel(model)


def dtensor():
    """Megatron's split, with the embedding and the loss split over the vocabulary."""
    columns = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
    styles = {f"model.layers.*.{name}": ColwiseParallel() for name in columns}
    styles |= {f"model.layers.*.{name}": RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    styles["model.embed_tokens"] = RowwiseParallel(input_layouts=Replicate())
    styles["lm_head"] = ColwiseParallel(use_local_output=False)
    model = parallelize_module(build(), mesh, styles)
    labels = functional.pad(ids[:, 1:], [0, 1], value=-100).flatten()

    def step():
        with loss_parallel():
            loss = functional.cross_entropy(model(input_ids=ids).logits.flatten(0, 1), labels)
            loss.backward()
        return loss.detach().to_local()

    return model, step


def ours(**pins):
    parallel = sp.parallelize(build(), batch, layout=sp.Layout(**pins))
    return parallel, lambda: parallel.step(batch)


contenders = {
    "DDP": data_parallel(DistributedDataParallel(build())),
    "stageplan, dp 2, ZeRO-0": ours(dp=2, zero=0),
    "FSDP2": fsdp(),
    "stageplan, dp 2, ZeRO-3": ours(dp=2, zero=3),
    "DTensor, tp 2": dtensor(),
    "stageplan, tp 2, split_weights": ours(tp=2, split_weights=True),
    "stageplan, pp 2": ours(pp=2),
    "stageplan, searched": ours(),
}
optimizers = {name: torch.optim.AdamW(model.parameters(), lr=1e-4) for name, (model, _) in contenders.items()}
seconds, losses = {name: [] for name in contenders}, {}
for _ in range(WARM_UP + ROUNDS):
    for name, (_, step) in contenders.items():
        dist.barrier()
        start = time.perf_counter()
        losses[name] = step().clone()
        optimizers[name].step()
        optimizers[name].zero_grad()
        dist.barrier()
        seconds[name].append(time.perf_counter() - start)

for loss in losses.values():
    dist.all_reduce(loss.div_(2))
if dist.get_rank() == 0:
    print(f"torch {torch.__version__}; searched: {contenders['stageplan, searched'][0].plan.layout}")
    print(f"{'':32}{'median ms':>10}{'quartiles':>14}{'to DDP':>8}{'last loss':>11}")
    for name, times in seconds.items():
        low, median, high = (1e3 * each for each in statistics.quantiles(times[WARM_UP:]))
        ratio = median / 1e3 / statistics.median(seconds["DDP"][WARM_UP:])
        print(f"{name:32}{median:10.0f}{f'{low:.0f} to {high:.0f}':>14}{ratio:8.2f}{losses[name]:11.4f}")
dist.destroy_process_group()
