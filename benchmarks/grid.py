"""The searched plan beside the best of a grid of Megatron-style layouts. Both times are predictions.

make bench NAME=grid
"""

import itertools
import sys

import torch
from llama3 import llama3, planner_for
from transformers import GPT2Config, GPT2LMHeadModel

import stageplan as sp

CLUSTERS = {
    "64 H100s": sp.Cluster.preset("h100-sxm", 8),
    "64 A100s": sp.Cluster.preset("a100-80gb", 8),
    "64 H100s, 100 Gbit/s": sp.Cluster.preset("h100-sxm", 8, inter_node_gbit=100),
}


def gpt3_13b() -> GPT2LMHeadModel:
    with torch.device("meta"):
        return GPT2LMHeadModel(GPT2Config(n_positions=2048, n_embd=5120, n_layer=40, n_head=40))


# The model, its layers' names and count, and the batch's rows and length.
MODELS = {
    "Llama-3-8B": (lambda: llama3("8B"), "model.layers", 32, 128, 8192),
    "GPT-3 13B": (gpt3_13b, "transformer.h", 40, 512, 2048),
    "Llama-3-70B": (lambda: llama3("70B"), "model.layers", 80, 128, 8192),
}


def grid(planner: sp.Planner, cluster: sp.Cluster, prefix: str, layers: int):
    """Microbatches, the ZeRO level and each block's recomputation are searched for each, which favours the grid."""
    for pp, tp, chunks in itertools.product((1, 2, 4, 8, 16), (1, 2, 4, 8), (1, 2, 4)):
        stages = pp * chunks
        if pp * tp <= cluster.devices and layers % stages == 0 and (pp > 1 or chunks == 1):
            cuts = [f"{prefix}.{stage * layers // stages}" for stage in range(1, stages)]
            schedule = "1f1b" if chunks == 1 else "interleaved-1f1b"
            try:
                yield planner.search(cluster, sp.Layout(pp=pp, tp=tp, schedule=schedule, cuts=cuts, split_weights=True))
            except sp.NoPlanFits:
                continue


losses = 0
for name, (build, prefix, layers, rows, length) in MODELS.items():
    planner = planner_for(build(), rows, length)
    for place, cluster in CLUSTERS.items():
        searched = planner.search(cluster)
        best = min(grid(planner, cluster, prefix, layers), key=lambda plan: plan.step_seconds)
        losses += searched.step_seconds > best.step_seconds * (1 + 1e-6)
        print(f"{name} on {place}: {best.step_seconds / searched.step_seconds:.3f} times as fast", flush=True)
        for label, plan in (("searched", searched), ("grid", best)):
            print(f"  {label:9}{plan.step_seconds:7.2f} s{str(plan).splitlines()[1]}")
sys.exit(losses > 0)
