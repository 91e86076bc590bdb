"""Times the training steps of `step.py` beside another commit's.

    make bench NAME=step BASELINE=9ba0bbc [ONLY=searched]

Each rank starts a process for either commit, and those of one commit form a job. The ranks tell them whose turn it is.
"""

import os
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch.distributed as dist
from baseline import NO_WORSE, ROOT, check_import, checked_out, started_with
from measuring import show, take_turns, trainer
from models import STEP_PINS, llama

import stageplan as sp

ROUNDS = 60


def serve(store: str, cluster: Path) -> None:
    """Answers each line, which names a plan, with the loss of a step."""
    check_import()
    dist.init_process_group("gloo", f"file://{store}", rank=int(os.environ["RANK"]), world_size=2)
    steps = {}
    for name in map(str.strip, sys.stdin):
        if name == "calibrate":
            measured = sp.Cluster.calibrate()
            if dist.get_rank() == 0:
                measured.save(cluster)
            print(0, flush=True)
            continue
        if name not in steps:
            model, batch = llama()
            layout = sp.Layout(**STEP_PINS[name])
            parallel = sp.parallelize(model, batch, layout=layout, cluster=sp.Cluster.load(cluster))
            steps[name] = trainer(parallel, partial(parallel.step, batch))
        print(float(steps[name]()), flush=True)
    dist.destroy_process_group()


def ask(process: subprocess.Popen[str], name: str) -> float:
    print(name, file=process.stdin, flush=True)
    return float(process.stdout.readline() or sys.exit(f"A process has ended in {name}."))


def compare(commit: str, folder: Path, names: list[str]) -> bool:
    dist.broadcast_object_list(shared := [folder])
    cluster = shared[0] / "cluster.toml"
    with (
        started_with(ROOT, __file__, "serve", shared[0] / "now", cluster) as now,
        started_with(folder, __file__, "serve", shared[0] / "then", cluster) as then,
    ):
        # Both calibrate, which may change how the allocator behaves. The older file stays, as both can read it.
        for process in (now, then):
            ask(process, "calibrate")
            dist.barrier()
        sides = {"now": now, "then": then}
        steps = {f"{name} {side}": partial(ask, each, name) for name in names for side, each in sides.items()}
        seconds, losses = take_turns(steps, ROUNDS), {name: step() for name, step in steps.items()}
    show(f"{'':10}{'now, ms':>9}{commit + ', ms':>14}{'last losses':>17}  median ratio within a round, and quartiles")
    ratios = []
    for name in names:
        ours, theirs = seconds[f"{name} now"], seconds[f"{name} then"]
        low, ratio, high = statistics.quantiles(own / other for own, other in zip(ours, theirs))
        times = f"{1e3 * statistics.median(ours):9.0f}{1e3 * statistics.median(theirs):14.0f}"
        both = f"{losses[f'{name} now']:9.4f}{losses[f'{name} then']:8.4f}"
        show(f"{name:10}{times}{both}  {ratio:.3f} (target {NO_WORSE}), {low:.2f} to {high:.2f}")
        ratios.append(ratio)
    dist.barrier()  # before the first rank's folder goes
    return max(ratios) <= NO_WORSE


if sys.argv[1:2] == ["serve"]:
    sys.exit(serve(sys.argv[2], Path(sys.argv[3])))
dist.init_process_group("gloo")
with checked_out(os.environ["BASELINE"]) as other:
    is_no_worse = compare(os.environ["BASELINE"], other, ["searched"] if sys.argv[1:] else list(STEP_PINS))
dist.destroy_process_group()
sys.exit(not is_no_worse)
