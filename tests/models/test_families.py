"""Unmodified models of many families match one process. A few run by default, and all in `make test-models`."""

import math

import pytest

from stageplan import Layout
from tests.support.compare import Pair, row_warnings, step_in_pieces
from tests.support.families import FAMILIES

LAYOUTS = {
    "pp2-tp2": Layout(pp=2, tp=2, microbatches=2, split_weights=True),
    "pp2-fsdp2": Layout(pp=2, dp=2, microbatches=2, zero=3),
}
QUICK = {("T5", "pp2-tp2"), ("BLOOM", "pp2-tp2"), ("ResNet", "pp2-fsdp2"), ("U-Net", "pp2-tp2"), ("Mixtral", "pp2-tp2")}
INTERACTING = {"ResNet", "Mixtral"}
ROUTED = {"Qwen3-MoE"}  # tokens are sorted by expert, which no rule can show to be harmless
NOT_DENSE_TRANSFORMERS = {"Mamba", "ResNet", "ConvNeXt", "U-Net", "nn.LSTM"}


def compare(family, layout):
    build, make_batch = FAMILIES[family]
    batch = make_batch()
    if family == "Mixtral":  # so that the mean over pieces is the mean over labels too
        batch["labels"] = batch["labels"].clamp(min=0)
    with row_warnings() as warned:
        pair = Pair(build, batch, layout)
        step_in_pieces(pair, batch) if family in INTERACTING else pair.step(batch)
    assert len(warned) == (family in INTERACTING | ROUTED), warned
    return pair.parallel.plan


def split_share(plan):
    """Of the bytes of the weights with two or more dimensions."""
    split = {name for stage in plan.stages for name, dim in stage.parameters.items() if dim is not None}
    sizes = {name: math.prod(shape) for name, shape in plan.subject.parameter_shapes.items() if len(shape) > 1}
    return sum(size for name, size in sizes.items() if name in split) / sum(sizes.values())


@pytest.mark.parametrize(
    ("family", "layout"),
    [pytest.param(f, name, marks=[] if (f, name) in QUICK else pytest.mark.long) for f in FAMILIES for name in LAYOUTS],
)
def test_matches_one_process(ranks, family, layout):
    plan = ranks(4).run(compare, family, LAYOUTS[layout])[0]
    if layout == "pp2-tp2":
        print(f"{family}: {split_share(plan):.1%} of the matrix weights are split")
        assert family in NOT_DENSE_TRANSFORMERS or split_share(plan) >= 0.9
