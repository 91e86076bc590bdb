"""The plan that trials choose, beside the fastest of prediction.py's, on two CPU ranks that were not calibrated.

make bench NAME=trials
"""

import functools
import statistics
import sys

import torch.distributed as dist
from support.measuring import median_ratio, show, take_turns, trainer
from support.models import MODELS
from support.pins import LAYOUTS

import stageplan as sp

MOST_REGRET, ROUNDS = 0.05, 12

dist.init_process_group("gloo")
preset = sp.Cluster.preset("cpu", devices_per_node=2)
links = preset.intra_node
faster = {"gbytes_per_second": 10 * links.gbytes_per_second, "latency_microseconds": links.latency_microseconds / 10}
clusters = {"preset": preset, "fast links": preset.model_copy(update={"intra_node": links.model_copy(update=faster)})}
regrets = []
for name, make in MODELS.items():
    steps, plans, calibrated = {}, {}, sp.Cluster.calibrate()
    options = {label: {"cluster": cluster, "trials": 4} for label, cluster in clusters.items()}
    options |= {str(pins): {"cluster": calibrated, "layout": sp.Layout(**pins)} for pins in LAYOUTS}
    for label, own in options.items():
        model, batch = make()
        parallel = sp.parallelize(model, batch, **own)
        steps[label], plans[label] = trainer(parallel, functools.partial(parallel.step, batch)), parallel.plan
    seconds = take_turns(steps, ROUNDS)
    best = min(map(str, LAYOUTS), key=lambda label: statistics.median(seconds[label]))
    for label in clusters:
        regrets.append(median_ratio(seconds, label, best) - 1)
        place = [trial.layout for trial in plans[label].trials].index(plans[label].layout) + 1
        show(
            f"{name}, {label}: {regrets[-1]:+.1%} (target {MOST_REGRET:.0%}) with trial {place}, {plans[label].layout}"
        )
    show(f"    the fastest of the {len(LAYOUTS)} is {plans[best].layout}")
dist.destroy_process_group()
sys.exit(max(regrets) > MOST_REGRET)
