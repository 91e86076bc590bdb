"""Holds the price of wide rings against published pairs of one job under full and under hybrid sharding.

    make bench NAME=hybrid-sharding RUNS=features.csv

docs/benchmarks.md credits the source. Its table has only a model's layers and width. So this assumes a GPT with a
vocabulary of 50,304, gradients that are summed in bfloat16, four GPUs in a node, a node as the shard group, and the
networks of `CLUSTERS`. Neither GPU is a preset's, so its speed is taken from its runs on up to eight.
"""

import argparse
import csv
import functools
import statistics
import sys
from collections import defaultdict

import numpy as np
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy
from transformers import GPT2Config, GPT2LMHeadModel

import stageplan as sp
from stageplan.search.inner.drafts import Drafts
from stageplan.search.outer.candidates import Candidate
from stageplan.search.outer.estimate import Estimator

CLUSTERS = {"A100-64GB": ("a100-80gb", 400), "H100-64GB": ("h100-sxm", 800)}
"""Leonardo and MareNostrum 5: the preset, and the Gbit/s of a node."""
PER_NODE = 4
TRIED = (0, 0.1, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6)
"""For `inter_node.congestion`. It slows both runs of a pair, so it is fitted to how steps grow with the GPUs."""
APART, TARGETS = 0.1, (0.15, 0.05)
"""The median errors over the pairs that differ by more than `APART`, and over the rest."""


@functools.cache
def planner(layers, hidden, length):
    sizes = {"n_layer": layers, "n_embd": hidden, "n_head": hidden // 128, "n_positions": length, "vocab_size": 50_304}
    with torch.device("meta"):
        model = GPT2LMHeadModel(
            GPT2Config(**sizes, attn_pdrop=0, resid_pdrop=0, embd_pdrop=0, tie_word_embeddings=False)
        )
    ids = torch.zeros(2048, length, dtype=torch.long, device="meta")
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)
    return sp.Planner(model, {"input_ids": ids, "labels": ids}, mp_policy=policy)


def predicted_seconds(run, speed):
    """For each of `TRIED`, on a GPU with so many times its preset's `speed`. Those runs had FlashAttention-2."""
    gpus, (preset, gbit) = int(run["gpus"]), CLUSTERS[run["gpu"]]
    cluster = sp.Cluster.preset(preset, gpus // PER_NODE, PER_NODE, memory_gib=2**20, inter_node_gbit=gbit)
    device = cluster.device
    cluster = cluster.with_device(
        attention_share=device.masked_attention_share or device.attention_share,
        tflops_16_bit=speed * device.tflops_16_bit,
        memory_gbytes_per_second=speed * device.memory_gbytes_per_second,
    )
    example = planner(*(int(run[name]) for name in ("layers", "hidden", "seq_len")))._example
    context = example.context(cluster, sp.Layout(recompute=run["recompute"]))
    group = PER_NODE if run["variant"] == "hybrid shard" else gpus
    layout = sp.Layout(pp=1, dp=gpus, tp=1, microbatches=1, schedule="1f1b", chunks=1, zero=3, shard_group=group)
    candidate = Candidate.of_layout(layout, int(run["global_batch"]), (0, len(context.blocks)))
    drafts, seconds = Drafts(context).of, []
    for congestion in TRIED:
        network = cluster.inter_node.model_copy(update={"congestion": congestion})
        repriced = context.repriced(cluster.model_copy(update={"inter_node": network}), compiled=False)
        seconds.append(Estimator(repriced, drafts).estimate(candidate).step_seconds)
    return np.array(seconds)


def grouped(runs, *names):
    groups = defaultdict(list)
    for run in runs:
        groups[tuple(run[name] for name in names)].append(run)
    return list(groups.values())


def scaling_errors(runs):
    """For each of `TRIED`: the mean error of how much longer a job's steps take than on its fewest GPUs, from 64 on."""
    errors = []
    for job in grouped(runs, "gpu", "hidden", "seq_len", "micro_batch", "recompute", "variant"):
        least = min(job, key=lambda run: int(run["gpus"]))
        errors += [abs(run["off"] / least["off"] - 1) for run in job if int(run["gpus"]) >= 64 and run is not least]
    return np.mean(errors, axis=0)


def best_fit(runs):
    return TRIED[scaling_errors(runs).argmin()]


def report(title, runs, congestion_for):
    errors = {True: [], False: []}
    for pair in grouped((run for run in runs if run["pair"]), "pair"):
        fastest = {run["variant"]: run for run in sorted(pair, key=lambda run: -run["seconds"])}
        full, hybrid = fastest["full shard"], fastest["hybrid shard"]
        error = abs(full["off"] / hybrid["off"] - 1)[TRIED.index(congestion_for[full["gpu"]])]
        errors[abs(full["seconds"] / hybrid["seconds"] - 1) > APART].append(error)
    medians = [statistics.median(each) for each in errors.values()]
    said = (f"{median:.1%} over {len(each)} pairs" for median, each in zip(medians, errors.values()))
    print(f"{title}: {' that differ, and '.join(said)} that do not")
    return all(median <= target for median, target in zip(medians, TARGETS))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=argparse.FileType(encoding="utf-8-sig"))
    table = [run for run in csv.DictReader(parser.parse_args().runs) if run["sweep"].startswith("modalities")]
    for own in grouped(table, "gpu"):
        small = (each for each in own if int(each["gpus"]) <= 8)
        speed = statistics.median(predicted_seconds(each, 1)[0] / float(each["step_seconds"]) for each in small)
        print(f"{own[0]['gpu']} runs at {speed:.2f} of its preset's speed")
        for each in own:
            each["seconds"] = float(each["step_seconds"])
            each["off"] = predicted_seconds(each, speed) / each["seconds"]
    for tried, scaling_error in zip(TRIED, scaling_errors(table)):
        report(f"at {tried}, scaling is off by {scaling_error:.1%}. The ratio", table, dict.fromkeys(CLUSTERS, tried))
    by_other = {gpu: best_fit([run for run in table if run["gpu"] != gpu]) for gpu in CLUSTERS}
    report(f"each cluster with the other's best fit, {by_other}", table, by_other)
    default = sp.Cluster.preset("h100-sxm").inter_node.congestion
    sys.exit(not report(f"the default of {default}", table, dict.fromkeys(CLUSTERS, default)))
