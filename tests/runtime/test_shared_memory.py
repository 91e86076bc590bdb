"""Autograd keeps a view of another gradient as a parameter's own. Adding to it must change nothing else."""

import pytest
import torch
from torch import nn

from stageplan import Layout
from tests.support.compare import Pair
from tests.support.marks import few_by_default
from tests.support.models import Calling, randn


def model_of(function, *tables):
    def build():
        layers = {name: nn.Linear(4, 4, bias=False) for name in "abc"}
        return Calling(function, **layers, **{name: nn.Parameter(torch.randn(shape)) for name, *shape in tables})

    return build


def before_a_cut(m, x):
    return m.c(m.b(m.a(x).tanh()) + m.p[None])


def across_a_cut(m, x):
    p, w = m.p[None], m.w.T
    return m.c(m.b(m.a(x)).tanh() + p) @ w


def positioned_layers():
    def layer():
        return Calling(lambda m, x: (m.a(x) + m.p[None]).tanh(), a=nn.Linear(4, 4), p=nn.Parameter(torch.randn(3, 4)))

    return nn.Sequential(nn.Linear(4, 4), *(layer() for _ in range(4)))


def two_of_each():
    def forward(m, x):
        return m.a(x) + m.b(x) + m.c(x) + m.d(x) + x * m.p + x * m.q

    scales = {name: nn.Parameter(torch.randn(4)) for name in "pq"}
    return Calling(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4), c=nn.LayerNorm(4), d=nn.LayerNorm(4), **scales)


two_tables = model_of(lambda m, x: m.b(m.a(x) + (m.p[None] + m.q[None])), ("p", 3, 4), ("q", 3, 4))
summed_weights = model_of(lambda m, x: m.a(x) @ (m.p + m.q), ("p", 4, 4), ("q", 4, 4))
CASES = {
    "a receive buffer": (model_of(before_a_cut, ("p", 3, 4)), 2, {"cuts": ["c"], "microbatches": 8}),
    "a view that is sent": (model_of(across_a_cut, ("p", 3, 4), ("w", 4, 4)), 2, {"cuts": ["b"], "microbatches": 2}),
    "a deferred product": (
        positioned_layers,
        2,
        {"pp": 2, "cuts": ["2", "3", "4"], "microbatches": 8, "schedule": "interleaved-zero-bubble"},
    ),
    "another table": (two_tables, 2, {"dp": 2, "zero": 0, "microbatches": 2}),
    "another table under FSDP": (two_tables, 2, {"dp": 2, "zero": 1, "microbatches": 2}),
    "equal gradients that are not copied": (two_of_each, 2, {"dp": 2, "zero": 0, "microbatches": 4}),
    "another weight": (summed_weights, 4, {"dp": 2, "tp": 2, "zero": 1, "microbatches": 2, "shard": {"*": None}}),
}


def accumulate(build, pins):
    batches = [randn(8, 3, 4, seed=seed) for seed in range(2)]
    layout = Layout(recompute="none", **pins)
    pair = Pair(build, batches[0], layout, loss_fn=lambda output, _: output.square().mean())
    for batch in batches:
        pair.step(batch)
        for parameter in pair.reference.parameters():  # in one process too, two tables would share a gradient
            parameter.grad = None if parameter.grad is None else parameter.grad.clone()


@pytest.mark.parametrize(
    "name", few_by_default(CASES, "a receive buffer", "a deferred product", "another table under FSDP")
)
def test_a_gradient_that_would_share_its_memory(ranks, name):
    build, count, pins = CASES[name]
    ranks(count).run(accumulate, build, pins)
