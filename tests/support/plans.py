import torch
from torch import nn

import stageplan as sp
from tests.support.models import Layer, randn

NAMES = ["<script>", "<img src=x onerror=alert(1)>", "\"'></svg>&amp;"]


def plan_with_odd_names():
    model = nn.Sequential()
    for name in ["first", *NAMES]:
        model.add_module(name, Layer(64))
    model.__class__ = type("<script>alert(1)</script>", (nn.Sequential,), {})
    planner = sp.Planner(model, randn(8, 16, 64), loss_fn=lambda output, _: torch.mean(output))
    layout = sp.Layout(pp=2, tp=2, schedule="zbv", microbatches=4, cuts=NAMES, split_weights=True)
    return planner.search(sp.Cluster.preset("cpu"), layout)
