"""The CPU time that planning Llama 3 at length 8,192 takes, beside another commit's. Each has a process of its own.

make bench NAME=planning [BASELINE=9ba0bbc] [ONLY=8B]
"""

import json
import os
import resource
import statistics
import sys
import time
from pathlib import Path

from baseline import NO_WORSE, ROOT, check_import, checked_out, started_with

ROUNDS = 3
CASES = {"8B": (64, 128), "70B": (512, 512), "405B": (16_384, 2048)}
"""H100s, and rows in a batch."""


def measure(size: str) -> None:
    from llama3 import llama3, planner_for

    import stageplan as sp

    check_import()
    devices, rows = CASES[size]
    model, started = llama3(size), time.process_time()
    planner, captured = planner_for(model, rows), time.process_time()
    plan, finished = planner.search(sp.Cluster.preset("h100-sxm", nodes=devices // 8)), time.process_time()
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    parts = f"imports and model {started:.1f} + capture {captured - started:.1f} + search {finished - captured:.1f}"
    print(json.dumps([finished, f"{finished:.1f} CPU s = {parts}; {peak_gib:.2f} GiB;{str(plan).splitlines()[1]}"]))


def compare(size: str, commit: str, folder: Path) -> bool:
    """The two start together, so that they meet the same machine."""
    rounds = []
    for _ in range(ROUNDS):
        running = [started_with(each, __file__, "measure", size) for each in (ROOT, folder)]
        rounds.append([json.loads(process.communicate()[0]) for process in running])
    ratios = [ours[0] / theirs[0] for ours, theirs in rounds]
    ratio, devices = statistics.median_low(ratios), CASES[size][0]
    ours, theirs = rounds[ratios.index(ratio)]
    print(f"{size} on {devices:,} H100s: {ratio:.2f} (target {NO_WORSE}), from {min(ratios):.2f} to {max(ratios):.2f}")
    print(f"  now:     {ours[1]}\n  {commit}: {theirs[1]}", flush=True)
    return ratio <= NO_WORSE


if sys.argv[1:2] == ["measure"]:
    sys.exit(measure(sys.argv[2]))
baseline = os.environ.get("BASELINE") or "HEAD"
with checked_out(baseline) as other:
    sys.exit(sum(not compare(size, baseline, other) for size in sys.argv[1:] or CASES) > 0)
