"""Times a training step on two CPU ranks, beside the same model parallelised by hand.

make bench NAME=step [ONLY=searched]

About 5 ms of a step does not depend on the model's width: the opening check, torch's pipelining, and wrapping gradients
as DTensors. Larger buckets, summing only after the backward, and a cross-entropy with fewer temporaries were tried, and
gained nothing that could be measured.
"""

import statistics
import sys

import torch
import torch.distributed as dist
from support.measuring import median_ratio, show, take_turns, trainer
from support.models import llama
from support.peers import with_dtensor
from support.pins import CUT, MICROBATCHES, STEP_PINS
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import stageplan as sp

ROUNDS = 60

dist.init_process_group("gloo")
mesh, rank = init_device_mesh("cpu", (2,)), dist.get_rank()
batch = llama()[1]
ids, own_rows = batch["input_ids"], {name: tensor.chunk(2)[rank] for name, tensor in batch.items()}
next_ids = functional.pad(ids[:, 1:], [0, 1], value=-100)


def data_parallel(model, foreach=None):
    def step():
        loss = model(**own_rows).loss
        loss.backward()
        return loss.detach()

    return trainer(model, step, foreach)


def fsdp():
    model = llama()[0]
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return data_parallel(model)


def dtensor():
    return with_dtensor(llama()[0], ids)


class Half(torch.nn.Module):
    """This rank's stage, made by deleting the other's modules."""

    def __init__(self):
        super().__init__()
        whole = llama()[0]
        self.body, self.head = whole.model, whole.lm_head if rank else None
        self.body.layers = self.body.layers[CUT:] if rank else self.body.layers[:CUT]
        setattr(self.body, "embed_tokens" if rank else "norm", torch.nn.Identity())

    def forward(self, x):
        return self.head(self.body(inputs_embeds=x)[0]) if rank else self.body(input_ids=x)[0]


def pipelining():
    model, losses = Half(), []
    schedule = Schedule1F1B(
        PipelineStage(model, rank, 2, torch.device("cpu")),
        MICROBATCHES,
        loss_fn=lambda logits, labels: functional.cross_entropy(logits.flatten(0, 1), labels.flatten()),
    )

    def step():
        schedule.step(target=next_ids, losses=losses, return_outputs=False) if rank else schedule.step(ids)
        return 2 * torch.stack(losses).mean().detach() if rank else torch.zeros(())

    return trainer(model, step)


def ours(foreach=None, **pins):
    parallel = sp.parallelize(llama()[0], batch, layout=sp.Layout(**pins), cluster=cluster)
    if not pins and not foreach:
        show(f"torch {torch.__version__}; searched: {parallel.plan.layout}")
    return trainer(parallel, lambda: parallel.step(batch), foreach)


cluster = sp.Cluster.calibrate()
by_hand = {
    "DDP": data_parallel(DistributedDataParallel(llama()[0])),
    "FSDP2": fsdp(),
    "DTensor": dtensor(),
    "pipelining": pipelining(),
}
# Each with the hand-written step that it is held against, and the ratio that it should not exceed.
pairs = {
    "stageplan, searched": (ours(), None, 1.05),
    "stageplan, fsdp 2": (ours(**STEP_PINS["fsdp 2"]), "FSDP2", 1.05),
    "stageplan, tp 2": (ours(**STEP_PINS["tp 2"]), "DTensor", 0.85),
    "stageplan, pp 2": (ours(**STEP_PINS["pp 2"]), "pipelining", 1.05),
    "searched, foreach": (ours(foreach=True), "DDP, foreach", 1.02),
}
# On GPUs AdamW updates all tensors in each call, unless told otherwise. On CPUs it must be told to.
steps = by_hand | {"DDP, foreach": data_parallel(DistributedDataParallel(llama()[0]), foreach=True)}
steps |= {name: step for name, (step, _, _) in pairs.items()}
if sys.argv[1:] == ["searched"]:  # a shorter run
    steps = {name: step for name, step in steps.items() if "DDP" in name or "searched" in name}
seconds = take_turns(steps, ROUNDS)
best = min(by_hand.keys() & steps.keys(), key=lambda name: statistics.median(seconds[name]))
show(f"{'':22}{'median ms':>10}{'quartiles':>14}{'last loss':>11}  median ratio within a round")
misses = 0
for name, step in steps.items():
    dist.all_reduce(loss := step() / 2)
    low, median, high = (1e3 * each for each in statistics.quantiles(seconds[name]))
    line = f"{name:22}{median:10.0f}{f'{low:.0f} to {high:.0f}':>14}{loss:11.4f}"
    if name in pairs:
        _, peer, target = pairs[name]
        ratio = median_ratio(seconds, name, peer or best)
        line += f"  {ratio:.3f} × {peer or best} (target {target})"
        misses += ratio > target
    show(line)
dist.destroy_process_group()
sys.exit(misses > 0)
