"""How much traffic a step hides, and how often a token crosses between two hosts. It needs root and iproute2.

    make bench NAME=overlap [ONLY="tp ep cp bytes"]

For each axis, the link is slowed until the step's bytes take as long as the step does over a link without a limit.
The ratios are to that shorter step, with overlap or without, whichever is quicker. A step that hides nothing has 2.
"""

import copy
import functools
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import torch.distributed as dist
from support.measuring import median_ratio, medians, show, take_turns, trainer
from support.models import llama, mixture_of_experts
from support.peers import with_dtensor, with_transformers

import stageplan as sp
from stageplan.report.summary import kernels
from tests.support import forcing
from tests.support.hosts import run_on_both, slowing, two_hosts
from tests.support.models import randn
from tests.support.processes import numbers
from tests.support.sparse import Mixtures

MOST_RATIO, MOST_COPIES, NO_LIMIT = 1.4, 1.25, 100_000
ROUNDS = {"tp": 12, "ep": 3, "cp": 3}
CASES = {
    "tp": (functools.partial(llama, 1024, 4, length=256), {"tp": 2, "split_weights": True}),
    "ep": (functools.partial(mixture_of_experts, 32, 128, choices=8, layers=2), {"dp": 2, "ep": 2}),
    "cp": (functools.partial(llama, 1024, 1, 1, 8192, num_key_value_heads=8), {"cp": 2}),
}


def sent_bytes(step):
    """By both hosts, as their network cards count them."""

    def so_far():
        dist.barrier()
        counts = re.search(r"wire:(.*)", Path("/proc/net/dev").read_text())[1].split()
        return int(counts[0]) + int(counts[8])

    before, _ = so_far(), step()
    return so_far() - before


def step_of(build, **options):
    model, batch = build()
    parallel = sp.parallelize(model, batch, **options)
    return parallel.plan, trainer(parallel, functools.partial(parallel.step, batch))


def balanced_mbit(step):
    seconds = medians(take_turns({"": step}, 2, {"": limited(NO_LIMIT)}))[""]
    dist.broadcast_object_list(found := [round(sent_bytes(step) / 2 * 8e-6 / seconds)])
    return found[0]


def limited(mbit):
    return lambda: subprocess.run(slowing(mbit).split(), check=True)


def compare(axis):
    build, pins = CASES[axis]
    layout = sp.Layout(pp=1, microbatches=1, zero=0, recompute="none", **pins)
    limited(balanced_mbit(step_of(build, layout=layout, cluster=sp.Cluster.detect())[1]))()
    plan, ours = step_of(build, layout=layout)  # it measures the slow link, and chooses for it
    (model, batch), rank = build(), dist.get_rank()
    steps = {"stageplan": ours, "without overlap": step_of(build, plan=without_overlap(plan))[1]}
    mbit = balanced_mbit(ours)
    if axis == "tp":
        steps["DTensor"] = with_dtensor(model, batch["input_ids"])
    elif axis == "ep":
        steps["transformers"] = with_transformers(
            model, {n: t.chunk(2)[rank] for n, t in batch.items()}, fsdp_size=2, ep_size=2
        )
    unhindered = {f"{name}, alone": steps[name] for name in ("stageplan", "without overlap")}
    links = dict.fromkeys(steps, limited(mbit)) | dict.fromkeys(unhindered, limited(NO_LIMIT))
    seconds = take_turns(steps | unhindered, ROUNDS[axis], links)
    alone = min(unhindered, key=medians(seconds).get)
    show(f"{axis} 2 at {mbit} Mbit/s, where computation alone takes {medians(seconds)[alone]:.2f} s: {kernels(plan)}")
    show(*(f"    {name} {median_ratio(seconds, name, alone):.2f}" for name in steps), sep="\n")


def without_overlap(plan):
    text = re.sub(r" in \d* ?waves|, (overlapped dispatch|dispatch in 4 waves)", "", plan.model_dump_json())
    return sp.Plan.model_validate_json(re.sub(r'"overlapped":\[.*?\]', '"overlapped":[]', text))


def count_copies():
    """Of a token's four crossings: there and back, in each pass. Only experts train, so no gradient sums cross."""
    x, layers = randn(16, 256, 128), 2
    model = Mixtures(layers, 128, hidden=128, experts=16, choices=8)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.ndim == 3 or name == "first.bias")
    layout = sp.Layout(pp=1, dp=4, ep=4, zero=0, microbatches=1, recompute="none")
    by_slot = forcing.variant("", sp.Planner(model, x), sp.Cluster.detect(), **layout.pins())
    for name, options in {"searched": {"layout": layout}, "by slot": {"plan": by_slot}}.items():
        parallel = sp.parallelize(copy.deepcopy(model), x, **options)
        parallel.step(x)
        copies = sent_bytes(functools.partial(parallel.step, x)) / (4 * layers * x.nbytes)
        show(f"bytes over one copy of each token, {name} {copies:.2f} {kernels(parallel.plan)}")


def meets_target(name):
    with two_hosts(200 if name == "bytes" else None) as hosts:
        text = run_on_both(
            hosts, 2 if name == "bytes" else 1, __file__, name, environment={"PYTHONPATH": os.environ["PYTHONPATH"]}
        )[0]
    print(*re.findall(r"^(?:.. 2 at|bytes|    \w).*", text, re.MULTILINE), sep="\n", flush=True)
    return (
        numbers("searched", text)[0] <= MOST_COPIES if name == "bytes" else numbers("stageplan", text)[0] <= MOST_RATIO
    )


if "RANK" in os.environ:
    # With small packets under BBR, slowing the link took a third more time from the ranks' own computation.
    subprocess.run(["ip", "link", "set", "wire", "mtu", "9000"], check=True)
    Path("/proc/sys/net/ipv4/tcp_congestion_control").write_text("reno")
    dist.init_process_group("gloo")
    warnings.simplefilter("ignore")
    count_copies() if sys.argv[1] == "bytes" else compare(sys.argv[1])
else:
    sys.exit(not all([*map(meets_target, sys.argv[1:] or [*CASES, "bytes"])]))
