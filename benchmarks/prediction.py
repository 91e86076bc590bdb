"""Predicted step times against measured ones, on two calibrated CPU ranks.

make bench NAME=prediction
"""

import functools
import statistics
import sys

import torch.distributed as dist
from support.measuring import medians, show, take_turns, trainer
from support.models import MODELS
from support.pins import LAYOUTS

import stageplan as sp

MOST_MEDIAN_ERROR, MOST_REGRET, ROUNDS = 0.15, 0.10, 10

dist.init_process_group("gloo")
show(f"{'predicted ms':>13}{'measured':>10}{'error':>8}")
errors, regrets = [], {}
for name, make in MODELS.items():
    steps, plans, cluster = {}, {}, sp.Cluster.calibrate()
    for layout in (sp.Layout(**pins) for pins in LAYOUTS):
        model, batch = make()
        parallel = sp.parallelize(model, batch, layout=layout, cluster=cluster)
        label = f"{name}, {layout if layout.pins() else f'searched: {parallel.plan.layout}'}"
        steps[label], plans[label] = trainer(parallel, functools.partial(parallel.step, batch)), parallel.plan
    measured = medians(take_turns(steps, ROUNDS))
    for label, seconds in measured.items():
        errors.append(plans[label].step_seconds / seconds - 1)
        show(f"{plans[label].step_seconds * 1e3:13.0f}{seconds * 1e3:10.0f}{errors[-1]:+8.0%}  {label}")
    regrets[name] = next(iter(measured.values())) / min(measured.values()) - 1
error = statistics.median(map(abs, errors))
show(f"{len(errors)} plans: median error {error:.1%} (target {MOST_MEDIAN_ERROR:.0%})")
show(f"the searched plan over the fastest (target {MOST_REGRET:.0%}):", *(f"{n} {r:.1%}" for n, r in regrets.items()))
dist.destroy_process_group()
sys.exit(error > MOST_MEDIAN_ERROR or max(regrets.values()) > MOST_REGRET)
