"""Holds the cost model against other people's measurements on GPU clusters.

    make bench NAME=published RUNS=runs.csv

The table has a row for each run, and docs/benchmarks.md credits its sources. For each layout of a sweep, the fastest
run counts. The scores are:

- regret: how much slower than the best layout the one that is predicted fastest really ran;
- of four: the same, for the best of the four that are predicted fastest;
- raw: the mean relative error of the predicted step time;
- scaled: the same, after dividing the sweep's predictions by their median ratio to the measurements.

Do not tune the cost model to these misses, whose causes are inferred from the runs' settings:

- lucie launched its kernels with blocking calls, so probably none of its traffic overlapped computation.
- aleph on 128 GPUs had unfused norms and no sequence parallelism. vtrain and bloom had no fused attention.
- Under ZeRO-1, FSDP holds a stage's whole gradients in float32, where those runtimes may add them up in bfloat16.
- The memory that nanotron, titan and bloom report seems to include the allocator's reserve.
"""

import argparse
import csv
import functools
import itertools
import math
import statistics
import sys
from collections import defaultdict

import torch
from support.large_models import planner_for
from support.published_jobs import scores_of
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

import stageplan as sp
from stageplan.search.inner.drafts import Drafts
from stageplan.search.outer.candidates import Candidate
from stageplan.search.outer.estimate import Estimator

RANKING = ("aleph-", "vtrain-", "bloom-", "lucie-", "nanotron-8.86b-8h100")
TRIED = (0, 120, 240, 360, 480)
"""For `collective_microseconds`, the one constant that is fitted to these sweeps."""
TARGETS = {"regret": 0.04, "regret of four": 0.01, "scaled error": 0.07, "raw error": math.inf}
MOST_MEMORY = 1.5
MODEL = ("arch", "layers", "hidden", "ffn", "heads", "kv_heads", "vocab", "tied_embeddings", "seq_len", "global_batch")
PRESETS = {"A100-40": "a100-40gb", "A100": "a100-80gb", "H100": "h100-sxm", "B200": "b200"}
GIB = 2**30


@functools.lru_cache(1)
def planner(arch, layers, hidden, ffn, heads, kv_heads, vocab, tied, length, rows, flash, compile):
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
    return planner_for(model, int(rows), int(length), compile)


def planner_of(run, compile=True):
    return planner(*(run[name] for name in MODEL), run["flash_attention"], compile)


def cluster_of(run):
    """With no limit on memory. Those runs had FlashAttention, where torch would take cuDNN's kernel."""
    preset = next(preset for gpu, preset in PRESETS.items() if run["gpu"].startswith(gpu))
    network = float(run["inter_node_gbit_per_node"] or 0) or (135 if run["sweep"].startswith("bloom") else None)
    cluster = sp.Cluster.preset(preset, int(run["gpus"]) // 8, memory_gib=2**20, inter_node_gbit=network)
    return cluster.with_device(attention_share=cluster.device.masked_attention_share or cluster.device.attention_share)


def pins_of(run, zero=1):
    layers, dp, tp, pp = (int(run[name]) for name in ("layers", "dp", "tp", "pp"))
    microbatches = int(run["global_batch"]) // dp // int(run["micro_batch"])
    prefix = "transformer.h" if run["arch"] == "gpt" else "model.layers"
    return sp.Layout(
        pp=pp,
        dp=dp,
        tp=tp,
        microbatches=microbatches,
        schedule="1f1b" if microbatches >= pp else "gpipe",
        chunks=1,
        zero=zero,
        recompute=run["recompute"],
        cuts=[f"{prefix}.{round(stage * layers / pp)}" for stage in range(1, pp)],
        split_weights=True,
    )


@functools.lru_cache(2)
def estimator(planner, cluster, recompute):
    context = planner._example.context(cluster, sp.Layout(recompute=recompute, split_weights=True))
    return Estimator(context, Drafts(context).of)


def estimates(run, cluster, zero=1):
    """Under each draft. A sweep's runs share their drafts, which makes this far quicker than a search for each."""
    own, layout = estimator(planner_of(run), cluster, run["recompute"]), pins_of(run, zero)
    names = [block.name for block in own.context.blocks]
    candidate = Candidate.of_layout(layout, int(run["global_batch"]), (0, *map(names.index, layout.cuts), len(names)))
    return list(filter(None, map(own.estimate, own.with_each_draft(candidate))))


def predicted_seconds(run, microseconds):
    cluster = cluster_of(run).with_device(collective_microseconds=microseconds)
    return min(each.step_seconds for each in estimates(run, cluster))


def layout_of(run):
    return tuple(run[name] for name in ("dp", "tp", "pp", "micro_batch", "recompute"))


def source_of(sweep):
    return sweep.partition("-")[0]


def best_fit(scores, sweeps):
    """Regret moves in jumps, so it counts for less."""
    return min(
        TRIED, key=lambda microseconds: sum(scores[s][microseconds][2] + scores[s][microseconds][0] / 4 for s in sweeps)
    )


def rank(runs, verbose):
    scores, counts = {}, {}
    finished = (
        r for r in runs if r["sweep"].startswith(RANKING) and r["status"] == "ok" and "SUSPECT" not in r["note"]
    )
    for sweep, group in itertools.groupby(finished, lambda run: run["sweep"]):
        fastest = {layout_of(run): run for run in sorted(group, key=lambda run: -float(run["step_seconds"]))}
        measured, scores[sweep], counts[sweep] = (
            [float(run["step_seconds"]) for run in fastest.values()],
            {},
            len(fastest),
        )
        for microseconds in TRIED:
            predicted = [predicted_seconds(run, microseconds) for run in fastest.values()]
            scores[sweep][microseconds] = scores_of(predicted, measured)
            for row in zip(fastest, predicted, measured) if verbose else ():
                print(f"    {sweep} at {microseconds}: {' '.join(row[0]):20}{row[1]:8.2f}{row[2]:8.2f}")

    print(f"{'sweep, with its source left out':40}{'layouts':>8}{'fitted':>14}{''.join(f'{n:>16}' for n in TARGETS)}")
    left_out = []
    for sweep in scores:
        microseconds = best_fit(scores, [other for other in scores if source_of(other) != source_of(sweep)])
        left_out.append(scores[sweep][microseconds])
        print(f"{sweep:40}{counts[sweep]:8}{microseconds:14}{''.join(f'{score:16.1%}' for score in left_out[-1])}")
    means = list(map(statistics.mean, zip(*left_out)))
    print(f"{'mean':62}{''.join(f'{score:16.1%}' for score in means)}")
    print(f"{'target':62}{''.join(f'{score:16.0%}' for score in TARGETS.values() if score < 1)}")
    for microseconds in TRIED:
        own = map(statistics.mean, zip(*(each[microseconds] for each in scores.values())))
        title = f"all sweeps at {microseconds}{', which fits best' * (microseconds == best_fit(scores, scores))}"
        print(f"{title:62}{''.join(f'{score:16.1%}' for score in own)}", flush=True)
    return all(score <= target for score, target in zip(means, TARGETS.values()))


def memory(runs, verbose):
    """Context parallelism has no counterpart here. Nor has a run without sequence parallelism, but it is counted."""
    print(f"\n{'memory, predicted / measured':32}{'runs':>6}   least, median, most: the fastest sharding; the leanest")
    usable, ratios, labels = sp.Cluster.preset("a100-80gb").usable_memory_bytes, defaultdict(list), []
    for run in runs:
        source, is_labelled = source_of(run["sweep"]), run["sweep"].startswith(("aleph", "bloom"))
        if run["cp"] not in ("", "1") or not (run["peak_memory_gib"] or is_labelled):
            continue
        own = sorted(estimates(run, cluster_of(run), int(run["zero_stage"] or 1)), key=lambda e: e.step_seconds)
        peaks = [each.stages[0].memory.total if source == "nanotron" else each.peak_memory_bytes for each in own]
        labels += [(run["status"] == "oom", peaks[0] > usable)] if is_labelled else []
        if run["peak_memory_gib"]:
            tp = int(run["tp"])
            width = "over the heads" if tp > int(run["kv_heads"]) else "up to 8" if tp <= 8 else "over 8"
            pair = [peak / GIB / float(run["peak_memory_gib"]) for peak in (peaks[0], min(peaks))]
            ratios[f"{source}, tp {width}" if source == "nanotron" else source].append(pair)
        if verbose:
            predicted = f"{peaks[0] / GIB:.1f}, {min(peaks) / GIB:.1f}"
            print(
                f"    {run['sweep']} {' '.join(layout_of(run))} {run['status']} {run['peak_memory_gib']}: {predicted}"
            )
    for title, pairs in sorted(ratios.items()):
        spans = (f"{min(each):.2f}, {statistics.median(each):.2f}, {max(each):.2f}" for each in zip(*pairs))
        print(f"{title:32}{len(pairs):6}   {'; '.join(spans)}")
    right, missed = sum(was == would for was, would in labels), labels.count((True, False))
    print(
        f"{len(labels)} out-of-memory labels: {right} right; {missed} ran out but would fit; "
        f"{len(labels) - right - missed} ran but would not fit"
    )
    return all(least <= MOST_MEMORY for width in ("up to 8", "over 8") for _, least in ratios[f"nanotron, tp {width}"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=argparse.FileType(encoding="utf-8-sig"))
    parser.add_argument("--only", choices=["ranking", "memory"])
    parser.add_argument("--verbose", action="store_true", help="list every run")
    arguments = parser.parse_args()
    table = sorted(csv.DictReader(arguments.runs), key=lambda run: run["sweep"])
    holds = arguments.only == "memory" or rank(table, arguments.verbose)
    holds &= arguments.only == "ranking" or memory(table, arguments.verbose)
    sys.exit(not holds)
