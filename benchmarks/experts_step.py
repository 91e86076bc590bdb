"""A training step of a mixture of experts on two CPU ranks, beside transformers' own expert parallelism and FSDP2.

make bench NAME=experts-step
"""

import statistics
import sys

import torch
import torch.distributed as dist
from support.measuring import median_ratio, show, take_turns, trainer
from support.models import mixture_of_experts
from support.peers import by_hand, with_transformers
from torch.distributed.fsdp import fully_shard

import stageplan as sp

ROUNDS, TARGET = 20, 0.9

dist.init_process_group("gloo")
model, batch = mixture_of_experts()
own = {name: rows.chunk(2)[dist.get_rank()] for name, rows in batch.items()}
share = sum(p.numel() for name, p in model.named_parameters() if ".experts." in name) / model.num_parameters()
show(f"torch {torch.__version__}; {model.num_parameters():,} parameters, {share:.0%} of them in experts")


def fsdp():
    model = mixture_of_experts()[0]
    for module in (*model.model.layers, model):
        fully_shard(module)
    return by_hand(model, own)


def ours(**pins):
    parallel = sp.parallelize(mixture_of_experts()[0], batch, layout=sp.Layout(**pins), cluster=cluster)
    show(parallel.plan.layout)
    return trainer(parallel, lambda: parallel.step(batch))


cluster = sp.Cluster.calibrate()
peers = {
    "FSDP2": fsdp(),
    "transformers, fsdp 2, ep 2": with_transformers(model, own, fsdp_size=2, ep_size=2),
    "transformers, tp 2, ep 2": with_transformers(model, batch, tp_size=2, ep_size=2),
}
steps = peers | {"stageplan, ep 2": ours(ep=2), "stageplan, searched": ours()}
seconds = take_turns(steps, ROUNDS)
best = min(peers, key=lambda name: statistics.median(seconds[name]))
ratios = {name: median_ratio(seconds, name, best) for name in steps}
show(f"{'':28}{'median ms':>10}{'last loss':>11}  median ratio within a round")
for name, step in steps.items():
    dist.all_reduce(loss := step() / 2)
    show(f"{name:28}{1e3 * statistics.median(seconds[name]):10.0f}{loss:11.4f}  {ratios[name]:.3f} × {best}")
dist.destroy_process_group()
sys.exit(ratios["stageplan, ep 2"] > TARGET)
