"""The CPU time that planning Llama 3 at length 8,192 takes, beside an earlier commit's. Each has a process of its own.

make bench-planning [BASELINE=5fe66a5]
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 3
CASES = {"8B": (64, 128), "70B": (512, 512), "405B": (16_384, 2048)}
"""H100s, and rows in a batch."""
TARGETS = {
    "6a7c203": {"8B": 0.9, "70B": 0.75, "405B": 0.65},
    "5fe66a5": dict.fromkeys(CASES, 1.15),
    "c47fd12": dict.fromkeys(CASES, 1.0),
}
"""As shares of a commit's time. The second is the last without regions and a context axis."""
ROOT = Path(__file__).resolve().parents[1]


def measure(size: str) -> None:
    from llama3 import llama3, planner_for

    import stageplan as sp

    assert Path(sp.__file__).is_relative_to(os.environ["PYTHONPATH"])
    devices, rows = CASES[size]
    model, started = llama3(size), time.process_time()
    planner, captured = planner_for(model, rows), time.process_time()
    plan, finished = planner.search(sp.Cluster.preset("h100-sxm", nodes=devices // 8)), time.process_time()
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    parts = f"imports and model {started:.1f} + capture {captured - started:.1f} + search {finished - captured:.1f}"
    print(json.dumps([finished, f"{finished:.1f} CPU s = {parts}; {peak_gib:.2f} GiB;{str(plan).splitlines()[1]}"]))


def compare(size: str, baseline: str) -> bool:
    """The two start together, so that they meet the same machine."""
    rounds = []
    for _ in range(ROUNDS):
        command, environments = (
            [sys.executable, __file__, size],
            (os.environ | {"PYTHONPATH": str(p)} for p in (ROOT, baseline)),
        )
        running = [subprocess.Popen(command, env=each, stdout=subprocess.PIPE) for each in environments]
        rounds.append([json.loads(process.communicate()[0]) for process in running])
    ratios = [ours[0] / theirs[0] for ours, theirs in rounds]
    ratio, devices, target = statistics.median_low(ratios), CASES[size][0], TARGETS[BASELINE][size]
    ours, theirs = rounds[ratios.index(ratio)]
    print(f"{size} on {devices:,} H100s: {ratio:.2f} (target {target}), from {min(ratios):.2f} to {max(ratios):.2f}")
    print(f"  now:     {ours[1]}\n  {BASELINE}: {theirs[1]}", flush=True)
    return ratio <= target


if set(sys.argv) & CASES.keys():
    sys.exit(measure(sys.argv[1]))
BASELINE = sys.argv[1] if sys.argv[1:] else "6a7c203"
with tempfile.TemporaryDirectory() as folder:
    archive = subprocess.run(["git", "archive", BASELINE, "stageplan"], cwd=ROOT, check=True, stdout=subprocess.PIPE)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder, ROOT / "stageplan"], check=True)
    sys.exit(sum(not compare(size, folder) for size in CASES) > 0)
