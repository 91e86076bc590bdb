"""Holds the plans for long rows against other people's measurements on GPU clusters. Ours are predictions.

make bench NAME=long-context RUNS=experts-and-long.csv MODELS=models.json
"""

import sys
import time

from support import published_jobs as jobs

import stageplan as sp
from stageplan.report.summary import layout_line


def compare(run):
    """`run` is the fastest of its sweep."""
    cluster, start = jobs.cluster_of(run), time.process_time()
    planner = jobs.planner_of(run)
    free, cpu_seconds = planner.search(cluster), time.process_time() - start

    pins = {name: int(run[name]) for name in ("pp", "dp", "cp", "tp")} | {"recompute": run["recompute"] or None}
    layout = sp.Layout(**pins, zero=int(run["zero_stage"]) if run["zero_stage"] else None, split_weights=True)
    (pinned, remark), measured = jobs.pinned_plan(planner, cluster, layout), jobs.measured_seconds(run)
    ratios = [pinned.step_seconds / each for each in measured]
    print(
        f"{run['sweep']:38}{measured[0]:8.2f}{pinned.step_seconds:8.2f} {'/'.join(f'{r:.2f}' for r in ratios):>10}"
        f"{free.step_seconds:8.2f}{cpu_seconds:7.0f}   {layout_line(free.layout)}{remark}",
        flush=True,
    )
    is_near = any(jobs.LEAST <= ratio <= jobs.MOST for ratio in ratios)
    return is_near and free.step_seconds <= pinned.step_seconds and cpu_seconds <= jobs.MOST_CPU_SECONDS


print(f"{'seconds a step':38}{'measured':>8}{'pinned':>8}{'ratio':>11}{'free':>8}{'CPU s':>7}")
sweeps = jobs.sweeps(*sys.argv[1:3]).items()
sys.exit(sum(not compare(runs[0]) for name, runs in sweeps if name.startswith(("usp-", "loong-", "llama3-"))) > 0)
