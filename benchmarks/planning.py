"""The CPU time and memory that planning Llama 3 at length 8,192 takes. Each size runs in a process of its own.

make bench-planning
"""

import resource
import subprocess
import sys
import time

# H100s, rows in a batch, and the targets in CPU seconds and GiB.
CASES = {"8B": (64, 128, 18, 1.0), "70B": (512, 512, 40, None), "405B": (16_384, 2048, 60, None)}


def measure(size: str) -> bool:
    from llama3 import llama3, planner_for

    import stageplan as sp

    devices, rows, most_seconds, most_gib = CASES[size]
    model, started = llama3(size), time.process_time()
    planner, captured = planner_for(model, rows), time.process_time()
    plan, finished = planner.search(sp.Cluster.preset("h100-sxm", nodes=devices // 8)), time.process_time()
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    print(
        f"{size} on {devices:,} H100s: {finished:.1f} CPU s (target {most_seconds}) = imports and model {started:.1f} "
        f"+ capture {captured - started:.1f} + search {finished - captured:.1f}; {peak_gib:.2f} GiB"
    )
    print(*str(plan).splitlines()[1:3], sep="\n")
    return finished <= most_seconds and peak_gib <= (most_gib or peak_gib)


if sys.argv[1:]:
    sys.exit(not measure(sys.argv[1]))
sys.exit(max(subprocess.run([sys.executable, __file__, size]).returncode for size in CASES))
