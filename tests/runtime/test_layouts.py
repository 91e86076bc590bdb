"""Unmodified Llama and GPT-2 match one process under every kind of layout."""

import functools
import math
from collections import Counter

import pytest
import torch

from stageplan import Layout
from stageplan.torch_internals import local
from tests.support.compare import Pair
from tests.support.marks import matrix
from tests.support.models import gpt2, llama, tokens

LAYOUTS = {
    "searched": (4, None),
    "fsdp4": (4, Layout(dp=4, zero=3, microbatches=2)),
    "tp4": (4, Layout(tp=4, split_weights=True)),
    "pp4": (4, Layout(pp=4, microbatches=4)),
    "pp2-fsdp2": (4, Layout(pp=2, dp=2, zero=3, microbatches=2)),
    "pp2-zero1": (4, Layout(pp=2, dp=2, zero=1, microbatches=4, schedule="gpipe")),
    "pp2-tp2": (4, Layout(pp=2, tp=2, microbatches=2, split_weights=True)),
    "fsdp2-tp2": (4, Layout(dp=2, tp=2, zero=3, split_weights=True, recompute="full")),
    "pp2-tp[1,2]": (4, Layout(pp=2, tp=[1, 2], zero=3, microbatches=2, split_weights=True)),
    "pp2-fsdp2-tp2": (8, Layout(pp=2, dp=2, tp=2, zero=3, microbatches=2, split_weights=True)),
    "one-device": (1, None),
}


def train(build, layout):
    pair = Pair(build, tokens(), layout)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (pair.parallel, pair.reference)]
    for seed in (1, 2):
        pair.step(tokens(seed=seed))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    held = {name: local(parameter).numel() for name, parameter in pair.parallel.named_parameters()}
    return pair.parallel.plan, held


QUICK = [(llama, "pp2-fsdp2-tp2"), (llama, "pp2-tp[1,2]")]


@pytest.mark.parametrize(("build", "name"), matrix([llama, gpt2], LAYOUTS, quick=QUICK))
def test_matches_one_process_and_holds_its_share(ranks, build, name):
    count, layout = LAYOUTS[name]
    if build is gpt2 and name == "pp2-tp[1,2]":
        build = functools.partial(gpt2, tie_word_embeddings=False)
    results = ranks(count).run(train, functools.partial(build, layers=4 if name == "pp4" else 2), layout)

    plan = results[0][0]
    for pinned, value in (layout or Layout()).pins().items():
        assert getattr(plan.layout, pinned) == value
    shapes = plan.subject.parameter_shapes
    for stage in plan.stages:
        for rank in stage.ranks:
            held = results[rank][1]
            assert held.keys() == {name for own in plan.stages if rank in own.ranks for name in own.parameters}
            for parameter, dim in stage.parameters.items():
                ways = (stage.tp if dim is not None else 1) * (stage.dp if plan.layout.zero else 1)
                assert held[parameter] == math.prod(shapes[parameter]) // ways, parameter
        if plan.layout.split_weights and stage.tp > 1:
            assert all(dim is not None for parameter, dim in stage.parameters.items() if len(shapes[parameter]) == 2)
    copies = Counter(parameter for stage in plan.stages for parameter in stage.parameters)
    assert {parameter for parameter, number in copies.items() if number > 1} <= {"transformer.wte.weight"}
