"""Times the training steps of `step.py` beside another commit's, on two CPU ranks.

    make bench NAME=step BASELINE=commit [ONLY=searched]

Each commit has a process for each rank, which times its own steps. A shared machine's speed differs between cores and
from second to second. So a rank has the same core under both commits, and a ratio is of two steps that follow each
other at once, in either order by turns. The plan whose ratio is least certain gets the next turns.
"""

import contextlib
import gc
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from support.baseline import (
    COMMIT,
    CORES,
    NO_WORSE,
    ROOT,
    answer_of,
    check_import,
    checked_out,
    median_interval,
    started_with,
)
from support.pins import STEP_PINS

SECONDS_A_PLAN, LEAST_PAIRS, WARM_UP = 45, 16, 3
# glibc returns freed memory to the system by thresholds that move with a process's history. So each step faults
# thousands of pages in again, and more in one process than in another with the same code. With these, hardly any do.
STEADY_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}

Job = Sequence[subprocess.Popen[str]]


def serve(store: str, rank: str, *names: str) -> None:
    """Answers each line, which names a plan, with the seconds and the loss of a step."""
    import torch.distributed as dist
    from support.measuring import trainer
    from support.models import llama

    import stageplan as sp

    check_import()
    warnings.filterwarnings("ignore", "Steps take")  # other plans' steps lie between its own
    dist.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=2)
    steps = {}
    for name in names:
        model, batch = llama()
        layout, cluster = sp.Layout(**STEP_PINS[name]), sp.Cluster.preset("cpu", devices_per_node=2)
        parallel = sp.parallelize(model, batch, layout=layout, cluster=cluster)
        steps[name] = trainer(parallel, partial(parallel.step, batch))
    gc.collect()
    gc.freeze()  # or every full collection would walk all the plans' graphs, in whichever step it fell
    for name in map(str.strip, sys.stdin):
        dist.barrier()
        start = time.perf_counter()
        loss = float(steps[name]())
        print(time.perf_counter() - start, loss, flush=True)
    dist.destroy_process_group()


def step(job: Job, name: str) -> tuple[float, float]:
    """The slower rank's seconds, and the loss."""
    for process in job:
        print(name, file=process.stdin, flush=True)
    return max(tuple(map(float, answer_of(process).split())) for process in job)


def compare(now: Job, then: Job, names: Sequence[str]) -> bool:
    pairs = {name: [] for name in names}

    def time_a_pair(name: str) -> None:
        order = 1 if len(pairs[name]) % 2 else -1
        pairs[name].append([step(job, name)[0] for job in (now, then)[::order]][::order])

    def ratios(name: str) -> list[float]:
        return [ours / theirs for ours, theirs in pairs[name][WARM_UP:]]

    def uncertainty(name: str) -> float:
        low, high = median_interval(ratios(name))
        return high / low

    time_a_pair(names[0])  # which waits until both jobs are ready
    deadline = time.monotonic() + SECONDS_A_PLAN * len(names)
    for name in names:
        while len(pairs[name]) < WARM_UP + LEAST_PAIRS:
            time_a_pair(name)
    while time.monotonic() < deadline:
        name = max(names, key=uncertainty)
        for _ in range(4):
            time_a_pair(name)

    print(f"{'':10}{'now, ms':>9}{'then, ms':>10}{'last losses':>17}{'pairs':>7}  median ratio to {COMMIT}")
    for name in names:
        ours, theirs = (1e3 * statistics.median(side) for side in zip(*pairs[name][WARM_UP:]))
        low, high = median_interval(ratios(name))
        losses = f"{step(now, name)[1]:9.4f}{step(then, name)[1]:8.4f}"
        print(
            f"{name:10}{ours:9.0f}{theirs:10.0f}{losses}{len(ratios(name)):7}  "
            f"{statistics.median(ratios(name)):.3f} (95% interval {low:.3f} to {high:.3f}, limit {NO_WORSE})"
        )
    return all(statistics.median(ratios(name)) <= NO_WORSE for name in names)


def main(names: Sequence[str]) -> bool:
    with checked_out() as other, contextlib.ExitStack() as running:

        def start(folder: Path, store: Path, rank: int) -> subprocess.Popen[str]:
            arguments = __file__, "serve", store, rank, *names
            core = CORES[rank % len(CORES)]
            return running.enter_context(
                started_with(folder, *arguments, core=core, OMP_NUM_THREADS="1", **STEADY_HEAP)
            )

        now = [start(ROOT, other / "now", rank) for rank in range(2)]
        then = [start(other, other / "then", rank) for rank in range(2)]
        try:
            return compare(now, then, names)
        finally:
            for process in (*now, *then):  # all at once, since a rank waits for its peer before it ends
                process.stdin.close()


if sys.argv[1:2] == ["serve"]:
    sys.exit(serve(*sys.argv[2:]))
sys.exit(not main(sys.argv[1:] or list(STEP_PINS)))
