"""The CPU time that planning Llama 3 at length 8,192 takes, beside another commit's.

    make bench NAME=planning [BASELINE=commit] [ONLY=8B]

A shared machine's cores can differ in speed by a quarter for many seconds. So each commit has a process of its own,
and the two of a pair take turns on one core.
"""

import json
import resource
import statistics
import sys
import time
from pathlib import Path

from support.baseline import COMMIT, CORES, NO_WORSE, ROOT, check_import, checked_out, started_with

PAIRS, PAIRS_AT_ONCE = 4, 2
CASES = {"8B": (64, 128), "70B": (512, 512), "405B": (16_384, 2048)}
"""H100s, and rows in a batch."""


def measure(size: str) -> None:
    from support.large_models import on_meta, planner_for

    import stageplan as sp

    check_import()
    devices, rows = CASES[size]
    model = on_meta(size)
    started = time.process_time()
    planner = planner_for(model, rows)
    captured = time.process_time()
    plan = planner.search(sp.Cluster.preset("h100-sxm", nodes=devices // 8))
    finished = time.process_time()
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    parts = f"imports and model {started:.1f} + capture {captured - started:.1f} + search {finished - captured:.1f}"
    print(json.dumps([finished, f"{finished:.1f} CPU s = {parts}; {peak_gib:.2f} GiB;{str(plan).splitlines()[1]}"]))


def compare(size: str, other: Path) -> bool:
    pairs = []
    while len(pairs) < PAIRS:
        running = [
            [started_with(folder, __file__, "measure", size, core=core) for folder in (ROOT, other)]
            for core in CORES[:PAIRS_AT_ONCE]
        ]
        pairs += [[json.loads(process.communicate()[0]) for process in pair] for pair in running]
    ratios = [ours[0] / theirs[0] for ours, theirs in pairs]
    ratio, devices = statistics.median(ratios), CASES[size][0]
    ours, theirs = pairs[ratios.index(statistics.median_low(ratios))]
    print(f"{size} on {devices:,} H100s: {ratio:.3f} (limit {NO_WORSE}), from {min(ratios):.3f} to {max(ratios):.3f}")
    print(f"  now: {ours[1]}\n  {COMMIT}: {theirs[1]}", flush=True)
    return ratio <= NO_WORSE


if sys.argv[1:2] == ["measure"]:
    sys.exit(measure(sys.argv[2]))
with checked_out() as folder:
    sys.exit(sum(not compare(size, folder) for size in sys.argv[1:] or CASES) > 0)
