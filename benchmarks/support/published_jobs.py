"""Reads and plans the published jobs with experts and long rows. docs/benchmarks.md credits their sources."""

import contextlib
import csv
import dataclasses
import itertools
import json
import re
import statistics
from pathlib import Path

import torch
from support.large_models import planner_for
from transformers import AutoConfig, AutoModelForCausalLM

import stageplan as sp

LEAST, MOST, MOST_CPU_SECONDS = 0.7, 1.4, 45


def sweeps(table, models):
    """Each sweep's runs, the fastest first. `models` has each model's config, under its name in the table."""
    table, configs = (Path(path).read_text(encoding="utf-8-sig") for path in (table, models))
    runs = [run | {"config": json.loads(configs)[run["model"]]} for run in csv.DictReader(table.splitlines())]
    by_sweep = itertools.groupby(runs, lambda run: run["sweep"])
    return {name: sorted(own, key=lambda run: float(run["step_seconds"])) for name, own in by_sweep}


def cluster_of(run):
    preset, network = "h100-sxm" if "H100" in run["gpu"] else "a100-80gb", float(run["inter_node_gbit_per_node"] or 0)
    return sp.Cluster.preset(preset, int(run["gpus"]) // 8, inter_node_gbit=network or None)


def planner_of(run):
    length = int(run["seq_len"])
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**run["config"], max_position_embeddings=length))
    return planner_for(model, int(run["global_batch"] or 1), length, compile=True)


def pinned_plan(planner, cluster, layout):
    """And a remark, if not all of the pins fit in memory here."""
    degrees = sp.Layout(**{name: getattr(layout, name) for name in ("pp", "dp", "cp", "tp", "ep", "split_weights")})
    for pins, remark in [
        (layout, ""),
        (dataclasses.replace(layout, recompute=None), " (pinned without its recomputation)"),
        (degrees, " (only its degrees are pinned)"),
    ]:
        with contextlib.suppress(sp.NoPlanFits):
            return planner.search(cluster, pins), remark
    return planner.search(cluster.resized(memory_gib=2**20), layout), " (it needs more memory here)"


def measured_seconds(run):
    """Two, where the source does not say how it counts."""
    return [float(run["step_seconds"]), *map(float, re.findall(r"SCALE-UNSURE: ([\d.]+) s", run["note"]))]


def scores_of(predicted, measured):
    """The regret of the first choice and of the best of four, and the mean error with and without a common factor."""
    pairs, ratio = sorted(zip(predicted, measured)), statistics.median(p / m for p, m in zip(predicted, measured))
    regrets = [min(m for _, m in pairs[:count]) / min(measured) - 1 for count in (1, 4)]
    return *regrets, *(statistics.mean(abs(p / factor / m - 1) for p, m in pairs) for factor in (ratio, 1))
