"""Times the default plan beside a grid of pinned ones, on two hosts that a slow link joins. It needs root and iproute2.

make bench NAME=slow-links [ONLY="50 500 none"]
"""

import os
import statistics
import sys
import time
import warnings

import torch
import torch.distributed as dist
from support.measuring import show, take_turns, trainer

import stageplan as sp
from tests.support.hosts import run_on_both, two_hosts
from tests.support.models import gpt2, llama, mlp, randn, tokens
from tests.support.processes import numbers

MOST_RATIO, RATE_RANGE, MOST_SECONDS = 1.1, (0.8, 1.2), 10
PINS = [{"dp": 2, "zero": zero, "microbatches": 1} for zero in (0, 3)] + [{"tp": 2, "microbatches": 1}]
PINS += [{"pp": 2, "microbatches": count, "schedule": "1f1b"} for count in (2, 4, 8)]
SIZES = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 8, "num_key_value_heads": 4}
MODELS = {
    "Llama": (lambda: llama(4, **SIZES), tokens(8, 128), {}),
    "GPT-2": (lambda: gpt2(4, n_embd=64, n_positions=256), tokens(16, 256), {}),
    "MLP": (lambda: mlp(4, 256), randn(1024, 256), {"loss_fn": lambda output, _: output.square().mean()}),
}


def compare(name, build, batch, options):
    """A pinned plan whose first steps are far slower than the best's is not timed further."""
    default = sp.parallelize(build(), batch, **options)
    cluster, plans = default.plan.cluster, {"default": default}
    for pins in PINS:
        plans[str(pins)] = sp.parallelize(build(), batch, layout=sp.Layout(**pins), cluster=cluster, **options)
    steps = {key: trainer(each, lambda each=each: each.step(batch)) for key, each in plans.items()}
    first = [{key: min(times) for key, times in take_turns(steps, 2).items()}]
    dist.broadcast_object_list(first)
    near = {key: step for key, step in steps.items() if first[0][key] < 1.5 * first[0]["default"]}
    seconds = {key: statistics.median(times) for key, times in take_turns(near, 10).items()}
    best = min(first[0].keys() - {"default"}, key=(first[0] | seconds).get)
    ratio = seconds["default"] / (first[0] | seconds)[best]
    show(f"{name}: ratio {ratio:.2f} of {default.plan.layout} to {best}")
    for key, each in plans.items():
        show(f"    {key}: predicted {each.plan.step_seconds:.3f}, took {(first[0] | seconds)[key]:.3f}")
        each.close()


def on_a_rank():
    dist.init_process_group("gloo")
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    build, batch, options = MODELS["MLP"]
    seconds = []
    for given in [sp.Cluster.detect()] * 2 + [None]:  # the first also imports
        start = time.perf_counter()
        parallel = sp.parallelize(build(), batch, cluster=given, **options)
        seconds.append(time.perf_counter() - start)
        parallel.close()
    show(f"gbit {parallel.plan.cluster.inter_node.gbit_per_node} measuring {seconds[2] - seconds[1]:.1f} s")
    for name, model in MODELS.items():
        compare(name, *model)


def meets_targets(mbit):
    with two_hosts(mbit) as hosts:
        text = run_on_both(hosts, 1, __file__, environment={"PYTHONPATH": os.environ["PYTHONPATH"]})[0]
    share = numbers("gbit", text)[0] * 1e3 / mbit if mbit else 1
    print(f"{f'{mbit} Mbit/s, measured as {share:.2f} of that' if mbit else 'no limit'}\n{text}", flush=True)
    is_measured_well = RATE_RANGE[0] <= share <= RATE_RANGE[1] and numbers("measuring", text)[0] <= MOST_SECONDS
    return is_measured_well and max(numbers("ratio", text)) <= MOST_RATIO


if "RANK" in os.environ:
    on_a_rank()
else:
    rates = [None if rate == "none" else int(rate) for rate in sys.argv[1:] or ("50", "500", "none")]
    sys.exit(not all([*map(meets_targets, rates)]))
