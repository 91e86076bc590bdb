"""Holds the plans for long rows against other people's measurements on GPU clusters. Ours are predictions.

make bench-long-context RUNS=experts-and-long.csv MODELS=models.json

docs/benchmarks.md credits the sources. `MODELS` has each model's config, under its name in the table of runs.
"""

import csv
import itertools
import json
import re
import sys
import time
from pathlib import Path

import torch
from llama3 import planner_for
from transformers import AutoConfig, AutoModelForCausalLM

import stageplan as sp
from stageplan.report.summary import layout_line

LEAST, MOST, MOST_CPU_SECONDS = 0.7, 1.4, 60


def compare(run, config):
    """`run` is the fastest of its sweep."""
    length, rows = int(run["seq_len"]), int(run["global_batch"] or 1)
    preset, network = "h100-sxm" if "H100" in run["gpu"] else "a100-80gb", float(run["inter_node_gbit_per_node"] or 0)
    cluster, start = (
        sp.Cluster.preset(preset, int(run["gpus"]) // 8, inter_node_gbit=network or None),
        time.process_time(),
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config, max_position_embeddings=length))
    planner = planner_for(model, rows, length, compile=True)
    free, cpu_seconds = planner.search(cluster), time.process_time() - start

    pins = {name: int(run[name]) for name in ("pp", "dp", "cp", "tp")} | {"recompute": run["recompute"] or None}
    layout = sp.Layout(**pins, zero=int(run["zero_stage"]) if run["zero_stage"] else None, split_weights=True)
    try:
        pinned, remark = planner.search(cluster, layout), ""
    except sp.NoPlanFits:
        pinned, remark = planner.search(cluster.resized(memory_gib=2**20), layout), " (it needs more memory here)"
    measured = [float(run["step_seconds"]), *map(float, re.findall(r"SCALE-UNSURE: ([\d.]+) s", run["note"]))]
    ratios = [pinned.step_seconds / each for each in measured]
    print(
        f"{run['sweep']:38}{measured[0]:8.2f}{pinned.step_seconds:8.2f} {'/'.join(f'{r:.2f}' for r in ratios):>10}"
        f"{free.step_seconds:8.2f}{cpu_seconds:7.0f}   {layout_line(free.layout)}{remark}",
        flush=True,
    )
    is_near = any(LEAST <= ratio <= MOST for ratio in ratios)
    return is_near and free.step_seconds <= pinned.step_seconds and cpu_seconds <= MOST_CPU_SECONDS


table, configs = (Path(path).read_text(encoding="utf-8-sig") for path in sys.argv[1:3])
runs = [run for run in csv.DictReader(table.splitlines()) if run["sweep"].startswith(("usp-", "loong-", "llama3-"))]
print(f"{'seconds a step':38}{'measured':>8}{'pinned':>8}{'ratio':>11}{'free':>8}{'CPU s':>7}")
fastest = (min(own, key=lambda r: float(r["step_seconds"])) for _, own in itertools.groupby(runs, lambda r: r["sweep"]))
sys.exit(sum(not compare(run, json.loads(configs)[run["model"]]) for run in fastest) > 0)
