"""Holds the cost model against other people's measurements on GPU clusters.

    make bench-published RUNS=runs.csv

docs/benchmarks.md describes the table, credits its sources and defines the scores.
"""

import argparse
import csv
import functools
import itertools
import statistics
import sys

import torch
from llama3 import planner_for
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

import stageplan as sp

RANKING = ("aleph-", "vtrain-", "bloom-", "lucie-", "nanotron-8.86b-8h100")
UNSEEN = ("aleph-13b-s8k-128a100-fa2", "aleph-13b-s2k-64a100-fa2rms", "lucie-", "vtrain-1.3b-s1k-8a100")
"""The sweeps that the cost model was not built with."""
TARGETS = {"regret": 0.03, "scaled error": 0.06, "raw error": 0.15}
MODEL = ("arch", "layers", "hidden", "ffn", "heads", "kv_heads", "vocab", "tied_embeddings", "seq_len", "global_batch")
PRESETS = {"A100-40": "a100-40gb", "A100": "a100-80gb", "H100": "h100-sxm", "B200": "b200"}
GIB = 2**30


@functools.lru_cache(1)
def planner(arch, layers, hidden, ffn, heads, kv_heads, vocab, tied, length, rows, flash):
    sizes = {"num_hidden_layers": int(layers), "hidden_size": int(hidden), "num_attention_heads": int(heads)}
    sizes |= {"vocab_size": int(vocab or 51_200), "max_position_embeddings": int(length)}
    sizes |= {"attn_implementation": "sdpa" if flash == "true" else "eager"}
    with torch.device("meta"):
        if arch == "gpt":
            model = GPT2LMHeadModel(GPT2Config(n_inner=int(ffn), tie_word_embeddings=tied != "false", **sizes))
        else:
            model = LlamaForCausalLM(
                LlamaConfig(intermediate_size=int(ffn), num_key_value_heads=int(kv_heads), **sizes)
            )
    return planner_for(model, int(rows), int(length), compile=True)


def predict(run, zero=1):
    """The plan with the run's layout, and no limit on memory."""
    layers, dp, tp, pp = (int(run[name]) for name in ("layers", "dp", "tp", "pp"))
    microbatches = int(run["global_batch"]) // dp // int(run["micro_batch"])
    prefix = "transformer.h" if run["arch"] == "gpt" else "model.layers"
    layout = sp.Layout(
        dp=dp,
        tp=tp,
        microbatches=microbatches,
        schedule="1f1b" if microbatches >= pp else "gpipe",
        zero=zero,
        recompute=run["recompute"],
        cuts=[f"{prefix}.{round(stage * layers / pp)}" for stage in range(1, pp)],
        split_weights=True,
    )
    preset = next(preset for gpu, preset in PRESETS.items() if run["gpu"].startswith(gpu))
    network = float(run["inter_node_gbit_per_node"] or 0) or (135 if run["sweep"].startswith("bloom") else None)
    cluster = sp.Cluster.preset(preset, int(run["gpus"]) // 8, memory_gib=2**20, inter_node_gbit=network)
    return planner(*(run[name] for name in MODEL), run["flash_attention"]).search(cluster, layout)


def layout_of(run):
    return tuple(run[name] for name in ("dp", "tp", "pp", "micro_batch", "recompute"))


def rank(runs, verbose):
    print(f"{'sweep':40}{'layouts':>8}{'regret':>8}{'scaled':>8}{'raw':>8}{'predicted / measured':>22}")
    scores = {}
    finished = (
        r for r in runs if r["sweep"].startswith(RANKING) and r["status"] == "ok" and "SUSPECT" not in r["note"]
    )
    for sweep, group in itertools.groupby(finished, lambda run: run["sweep"]):
        fastest = {layout_of(run): run for run in sorted(group, key=lambda run: -float(run["step_seconds"]))}
        pairs = [(predict(run).step_seconds, float(run["step_seconds"])) for run in fastest.values()]
        ratio = statistics.median(predicted / measured for predicted, measured in pairs)
        errors = [statistics.mean(abs(p / factor / measured - 1) for p, measured in pairs) for factor in (ratio, 1)]
        scores[sweep] = [min(pairs)[1] / min(measured for _, measured in pairs) - 1, *errors]
        print(f"{sweep:40}{len(pairs):8}{''.join(f'{score:8.1%}' for score in scores[sweep])}{ratio:22.2f}", flush=True)
        for layout, (predicted, measured) in zip(fastest, pairs) if verbose else ():
            print(f"    {' '.join(layout):20}{predicted:8.2f}{measured:8.2f}{predicted / measured / ratio:8.2f}")
    holds = True
    for title, is_unseen in (("built with", False), ("not built with", True)):
        if own := [score for sweep, score in scores.items() if sweep.startswith(UNSEEN) == is_unseen]:
            means = dict(zip(TARGETS, map(statistics.mean, zip(*own))))
            figures = (f"{name} {score:.1%} (target {TARGETS[name]:.0%})" for name, score in means.items())
            print(f"{len(own)} sweeps that the model was {title}: {', '.join(figures)}")
            holds &= all(score <= TARGETS[name] for name, score in means.items())
    return holds


def memory(runs, verbose):
    """Context parallelism has no counterpart here. Nor has a run without sequence parallelism, but it is counted."""
    print(f"\n{'memory':12}{'runs':>6}  predicted / measured: least, median, most")
    usable = sp.Cluster.preset("a100-80gb").usable_memory_bytes
    known = [
        r for r in runs if r["cp"] in ("", "1") and (r["peak_memory_gib"] or r["sweep"].startswith(("aleph", "bloom")))
    ]
    for source, group in itertools.groupby(known, lambda run: run["sweep"].partition("-")[0]):
        ratios, labels = [], []
        for run in group:
            plan = predict(run, int(run["zero_stage"] or 1))
            if source in ("aleph", "bloom"):
                labels.append((run["status"] == "oom", plan.peak_memory_bytes > usable))
            if run["peak_memory_gib"]:
                peak = plan.stages[0].peak_memory_bytes if source == "nanotron" else plan.peak_memory_bytes
                ratios.append(peak / GIB / float(run["peak_memory_gib"]))
            if verbose:
                kinds = " ".join(
                    f"{size / GIB:.1f}" for size in vars(max(plan.stages, key=lambda s: s.memory.total).memory).values()
                )
                figures = (
                    f"{run['status']} {run['peak_memory_gib']}, predicted {plan.peak_memory_bytes / GIB:.1f}: {kinds}"
                )
                print(f"    {run['sweep']} {' '.join(layout_of(run))} sp={run['sequence_parallel']} {figures}")
        if ratios:
            print(f"{source:12}{len(ratios):6}  {min(ratios):.2f}, {statistics.median(ratios):.2f}, {max(ratios):.2f}")
        if labels:
            right, missed = sum(was == would for was, would in labels), labels.count((True, False))
            print(
                f"{source:12}{len(labels):6}  out-of-memory labels: {right} right; {missed} ran out but would fit; "
                f"{len(labels) - right - missed} ran but would not fit",
                flush=True,
            )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("runs", type=argparse.FileType(encoding="utf-8-sig"))
parser.add_argument("--only", choices=["ranking", "memory"])
parser.add_argument("--verbose", action="store_true", help="list every run")
arguments = parser.parse_args()
table = sorted(csv.DictReader(arguments.runs), key=lambda run: run["sweep"])
holds = arguments.only == "memory" or rank(table, arguments.verbose)
if arguments.only != "ranking":
    memory(table, arguments.verbose)
sys.exit(not holds)
