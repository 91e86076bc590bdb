"""The searched plan beside the best of a grid of Megatron-style layouts. Both times are predictions.

make bench NAME=grid
"""

import itertools
import sys

from support.large_models import on_meta, planner_for

import stageplan as sp

CLUSTERS = {
    "64 H100s": sp.Cluster.preset("h100-sxm", 8),
    "64 A100s": sp.Cluster.preset("a100-80gb", 8),
    "64 H100s, 100 Gbit/s": sp.Cluster.preset("h100-sxm", 8, inter_node_gbit=100),
}


# The model, its layers' names and count, and the batch's rows and length.
MODELS = {
    "Llama-3-8B": ("8B", "model.layers", 32, 128, 8192),
    "GPT-3 13B": ("GPT-3 13B", "transformer.h", 40, 512, 2048),
    "Llama-3-70B": ("70B", "model.layers", 80, 128, 8192),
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
for name, (model, prefix, layers, rows, length) in MODELS.items():
    planner = planner_for(on_meta(model), rows, length)
    for place, cluster in CLUSTERS.items():
        searched = planner.search(cluster)
        best = min(grid(planner, cluster, prefix, layers), key=lambda plan: plan.step_seconds)
        losses += searched.step_seconds > best.step_seconds * (1 + 1e-6)
        print(f"{name} on {place}: {best.step_seconds / searched.step_seconds:.3f} times as fast", flush=True)
        for label, plan in (("searched", searched), ("grid", best)):
            print(f"  {label:9}{plan.step_seconds:7.2f} s{str(plan).splitlines()[1]}")
sys.exit(losses > 0)
