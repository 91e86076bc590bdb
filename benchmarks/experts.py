"""Holds the plans for mixtures of experts against other people's measurements on H100 clusters. Ours are predictions.

make bench NAME=experts RUNS=experts-and-long.csv MODELS=models.json [ONLY=part-of-a-sweep's-name]
"""

import math
import multiprocessing
import resource
import sys
import time

from support import published_jobs as jobs

import stageplan as sp
from stageplan.report.summary import layout_line

MOST_GIB, MOST_REGRET = 1.5, 0.1
DEGREES = ("pp", "dp", "cp", "tp")


def is_sayable(run):
    """A `Layout` divides experts or splits their matrices over the model axis, and never both."""
    return run["expert_tp"] in ("", "1") or (run["ep"], run["expert_tp"]) == ("1", run["tp"])


def layout_of(run):
    """The sources' selective recomputation is another than ours, so that is left to the search."""
    pins = {name: int(run[name]) for name in DEGREES}
    experts = next(count for name, count in run["config"].items() if name.endswith("experts") and count > 1)
    pins["ep"] = int(run["ep"]) if is_sayable(run) else math.gcd(int(run["ep"]) * int(run["expert_tp"]), experts)
    pins["zero"] = int(run["zero_stage"]) if run["zero_stage"] else None
    pins["recompute"] = run["recompute"] if run["recompute"] in ("none", "full") else None
    if run["micro_batch"]:
        pins["microbatches"] = int(run["global_batch"]) // pins["dp"] // int(run["micro_batch"])
    if pins["pp"] > 1 and run["virtual_stages"]:
        pins["chunks"] = min(int(run["virtual_stages"]), run["config"]["num_hidden_layers"] // pins["pp"])
    return sp.Layout(**pins, split_weights=True)


def compare(runs):
    """In a process of its own, so that its memory is this job's."""
    best, start = runs[0], time.process_time()
    planner, cluster = jobs.planner_of(best), jobs.cluster_of(best)
    free, cpu_seconds = planner.search(cluster), time.process_time() - start
    gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    pinned, remark = jobs.pinned_plan(planner, cluster, layout_of(best))
    ratios = [pinned.step_seconds / each for each in jobs.measured_seconds(best)]
    print(
        f"{best['sweep']:44}{float(best['step_seconds']):8.2f}{pinned.step_seconds:8.2f} "
        f"{'/'.join(f'{r:.2f}' for r in ratios):>10}{free.step_seconds:8.2f}{cpu_seconds:7.0f}{gib:6.2f}   "
        f"{layout_line(free.layout)}{remark}",
        flush=True,
    )
    is_near = any(jobs.LEAST <= ratio <= jobs.MOST for ratio in ratios)
    is_met = (
        is_near
        and free.step_seconds <= pinned.step_seconds
        and cpu_seconds <= jobs.MOST_CPU_SECONDS
        and gib <= MOST_GIB
    )

    fastest = {repr(layout_of(run)): run for run in reversed(runs) if is_sayable(run)}
    if len({repr(layout_of(run)) for run in runs}) < 3 or len(fastest) < 2:
        return is_met
    plans = [
        pinned if run is best else jobs.pinned_plan(planner, cluster, layout_of(run))[0] for run in fastest.values()
    ]
    pairs = [(plan.step_seconds, float(run["step_seconds"])) for plan, run in zip(plans, fastest.values())]
    regret, _, scaled, _ = jobs.scores_of(*zip(*pairs))
    listed = ", ".join(f"{predicted:.1f} for {measured:.1f}" for predicted, measured in sorted(pairs))
    print(f"    of {len(pairs)} layouts: regret {regret:.1%}, scaled error {scaled:.1%} ({listed})", flush=True)
    return is_met and regret <= MOST_REGRET


if __name__ == "__main__":
    table, models, *only = sys.argv[1:]
    sweeps = [
        runs
        for name, runs in jobs.sweeps(table, models).items()
        if "H100" in runs[0]["gpu"] and int(runs[0]["ep"] or 1) > 1 and (not only or any(part in name for part in only))
    ]
    print(
        f"{'seconds a step':44}{'measured':>8}{'pinned':>8}{'ratio':>11}{'free':>8}{'CPU s':>7}{'GiB':>6}", flush=True
    )
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        sys.exit(not all(pool.map(compare, sweeps, chunksize=1)))
