"""Holds predictions for LoRA, QLoRA and torchao's float8 against other people's measurements on GPUs.

make bench NAME=features RUNS=features.csv
"""

import csv
import dataclasses
import functools
import statistics
import sys
from pathlib import Path

import peft
import torch
from support import published_jobs as jobs
from support.large_models import on_meta
from torch.distributed.fsdp import MixedPrecisionPolicy

import stageplan as sp
from tests.support.apart import torchao

LEAST, MOST, MOST_POINTS = 0.7, 1.3, 10
PRESETS = {"H100": "h100-sxm", "A100": "a100-80gb", "B200": "b200", "MI300X": "mi300x"}
MODELS = {
    "llama3-8b": "8B",
    "llama3-70b": "70B",
    "llama3.2-3b": "3B",
    "Mistral-7B-v0.1": "Mistral-7B",
    "Llama-2-70b-hf": "Llama-2-70B",
    "qwen2.5-32b": "Qwen2.5-32B",
}


@functools.cache
def planner_of(model, rows, length, compile, adapted, quantize, recipe):
    model = on_meta(MODELS[model])
    if adapted:
        targets = ["q_proj", "k_proj", "v_proj", "o_proj"] if adapted == "attention" else "all-linear"
        model = peft.get_peft_model(model.bfloat16(), peft.LoraConfig(r=16, target_modules=targets))
    if recipe:
        float8 = torchao("float8")
        float8.convert_to_float8_training(model.model, config=float8.Float8LinearConfig.from_recipe_name(recipe))
    ids = torch.zeros(rows, length, dtype=torch.long, device="meta")
    options = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16), "compile": compile, "quantize": quantize}
    # These runs take a tensor's scale on each rank's own rows.
    return sp.Planner(model, {"input_ids": ids, "labels": ids}, exact_loss=not recipe, **options)


def predicted_seconds(run):
    adapted = "lora" in run["variant"] and ("attention" if run["sweep"].startswith("fmsacc") else "all")
    recipe = run["precision"] and (run["precision"].partition(" ")[2] or "tensorwise")
    rows, quantize = int(run["global_batch"]), "nf4" if run["variant"] == "qlora" else None
    planner = planner_of(run["model"], rows, int(run["seq_len"]), run["compiled"] == "true", adapted, quantize, recipe)
    gpus, network = int(run["gpus"]), float(run["inter_node_gbit_per_node"] or 0) or None
    preset = PRESETS[run["gpu"].partition("-")[0]]
    cluster = sp.Cluster.preset(preset, max(gpus // 8, 1), min(gpus, 8), inter_node_gbit=network)
    dp, tp = int(run["dp"]), int(run["tp"])
    layout = sp.Layout(pp=1, cp=1, dp=dp, tp=tp, split_weights=tp > 1, recompute=run["recompute"] or None)
    pins = {"zero": 3 if dp > 1 else 0, "microbatches": rows // dp // int(run["micro_batch"]), "offload": "none"}
    return jobs.pinned_plan(planner, cluster, dataclasses.replace(layout, **pins))[0].step_seconds


runs = list(csv.DictReader(Path(sys.argv[1]).read_text(encoding="utf-8-sig").splitlines()))
runs = [run for run in runs if run["model"] in MODELS and run["pp"] == "1"]
ratios, errors = [], []
print(f"{'seconds a step':58}{'measured':>9}{'predicted':>10}{'ratio':>7}")
for run in (run for run in runs if run["variant"] in ("lora", "qlora")):
    measured, predicted = float(run["step_seconds"]), predicted_seconds(run)
    ratios.append(predicted / measured)
    print(f"{run['sweep'] + ', ' + run['variant']:58}{measured:9.2f}{predicted:10.2f}{ratios[-1]:7.2f}", flush=True)

print(f"\n{'speed in float8, over bfloat16':58}{'measured':>9}{'predicted':>10}")
runs = [run for run in runs if run["sweep"].startswith(("titan-", "ao-")) and run["variant"] != "plain tp"]
plain = {run["pair"]: run for run in runs if not run["precision"]}
for run in (run for run in runs if run["precision"].startswith("fp8")):
    other = plain[run["pair"]]
    measured = float(other["step_seconds"]) / float(run["step_seconds"])
    predicted = predicted_seconds(other) / predicted_seconds(run)
    errors.append(100 * abs(predicted - measured))
    print(f"{run['pair'] + ', ' + run['precision']:58}{measured:9.2f}{predicted:10.2f}", flush=True)

within, median = sum(LEAST <= ratio <= MOST for ratio in ratios), statistics.median(errors)
print(f"\n{within} of {len(ratios)} steps are predicted at {LEAST} to {MOST} times the measured one")
print(f"The median error of {len(errors)} gains is {median:.1f} points (target {MOST_POINTS})")
sys.exit(within < len(ratios) or median > MOST_POINTS)
