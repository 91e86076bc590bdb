"""Holds the predicted gain of each schedule over 1F1B against Sea AI Lab's runs on A100s (arXiv 2401.10241).

    make bench NAME=zero-bubble RUNS=features.csv

Their ZB-1p and ZB-2p are tables that were searched within once and twice 1F1B's activations. A custom schedule in that
memory stands for each. The first and the last stage have one layer fewer, as theirs do.
"""

import csv
import functools
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from published import cluster_of, planner_of

import stageplan as sp
from stageplan.search.outer.communicators import COMMUNICATOR_BYTES

MOST_POINTS, NCCL_BYTES = 5, 4 * COMMUNICATOR_BYTES
ACTIVATIONS = {"zb-1p": 1, "zb-2p": 2}


@functools.cache
def search(planner, cluster, *pins):
    return planner.search(cluster, sp.Layout(**dict(pins), recompute="none", zero=0, tp=1))


def plan_of(run, name):
    layers, pp, chunks = (
        int(run["layers"]),
        int(run["pp"]),
        int(run["virtual_stages"]) if name == run["schedule"] else 1,
    )
    places = [round(stage * (layers + 2) / (pp * chunks)) - 1 for stage in range(1, pp * chunks)]
    cuts = tuple("transformer.ln_f" if at == layers else f"transformer.h.{at}" for at in places)
    pins = {
        "pp": pp,
        "chunks": chunks,
        "microbatches": int(run["global_batch"]) // int(run["micro_batch"]),
        "cuts": cuts,
    }
    cluster = cluster_of(run)
    if name in ACTIVATIONS:
        plain = plan_of(run, "1f1b")
        limit_bytes = (
            plain.peak_memory_bytes + (ACTIVATIONS[name] - 1) * plain.stages[0].memory.activations + NCCL_BYTES
        )
        cluster = cluster.resized(memory_gib=limit_bytes / cluster.device.usable_share / 2**30)
    planner = planner_of(run | {"flash_attention": "true"}, compile=False)
    return search(planner, cluster, *pins.items(), ("schedule", "custom" if name in ACTIVATIONS else name))


with Path(sys.argv[1]).open(encoding="utf-8-sig") as file:
    runs = [run for run in csv.DictReader(file) if run["sweep"].startswith("zb-")]
plain, errors = {run["sweep"]: run for run in runs if run["schedule"] == "1f1b"}, defaultdict(list)
for run in (run for run in runs if run["schedule"] != "1f1b"):
    base = plain[run["sweep"]]
    measured = float(base["step_seconds"]) / float(run["step_seconds"])
    predicted = plan_of(base, "1f1b").step_seconds / plan_of(run, run["schedule"]).step_seconds
    print(f"{run['sweep']:28}{run['schedule']:18} measured {measured:.2f}, predicted {predicted:.2f}", flush=True)
    errors[run["schedule"]].append(100 * (predicted - measured))
misses = {name: statistics.median(map(abs, points)) for name, points in errors.items()}
for name, points in errors.items():
    print(f"{name}: {len(points)} runs, off by {misses[name]:.1f} points; signed {statistics.median(points):+.1f}")
print(f"all: off by {statistics.median(abs(each) for points in errors.values() for each in points):.1f} points")
sys.exit(max(misses.values()) > MOST_POINTS)
