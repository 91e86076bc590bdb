"""Unmodified models of many families match one process. A few run by default, and all in `make test-models`.

Under batch norm, a split batch cannot match the whole one. Such a family is compared with the whole batch under a
plan that keeps it whole, and under the others with what the manual promises: that term is taken over each piece.
"""

import dataclasses
import math

import pytest

from stageplan import Layout
from tests.support.compare import Pair
from tests.support.families import FAMILIES
from tests.support.marks import long, matrix

LAYOUTS = {
    "pp2-tp2": Layout(pp=2, tp=2, microbatches=2, split_weights=True),
    "pp2-fsdp2": Layout(pp=2, dp=2, microbatches=2, zero=3),
}
WHOLE_BATCH = Layout(pp=2, tp=2, microbatches=1, split_weights=True)
ON_TWO_RANKS = {
    "T5": Layout(pp=2, microbatches=2, schedule="1f1b"),
    "BLOOM": Layout(tp=2, microbatches=2, split_weights=True),
    "Mixtral": Layout(tp=2, microbatches=2, split_weights=True),
}
NOT_DENSE_TRANSFORMERS = {"Mamba", "ResNet", "ConvNeXt", "U-Net", "nn.LSTM"}


WITH_BATCH_NORM = {"ResNet"}


def compare(family, layout):
    build, make_batch = FAMILIES[family]
    layout = dataclasses.replace(layout, microbatches=1) if family in WITH_BATCH_NORM else layout
    pair = Pair(build, batch := make_batch(), layout)
    pair.step(batch)
    pair.assert_same_buffers()
    return pair.parallel.plan


def split_share(plan):
    """Of the bytes of the weights with two or more dimensions."""
    split = {name for stage in plan.stages for name, dim in stage.parameters.items() if dim is not None}
    sizes = {name: math.prod(shape) for name, shape in plan.subject.parameter_shapes.items() if len(shape) > 1}
    return sum(size for name, size in sizes.items() if name in split) / sum(sizes.values())


@pytest.mark.parametrize("family", ["T5", long("BLOOM"), "Mixtral"])
def test_matches_one_process_on_two_ranks(ranks, family):
    ranks(2).run(compare, family, ON_TWO_RANKS[family])


@pytest.mark.parametrize(("family", "layout"), matrix(FAMILIES, LAYOUTS, quick=[("ResNet", "pp2-fsdp2")]))
def test_matches_one_process(ranks, family, layout):
    plan = ranks(4).run(compare, family, LAYOUTS[layout])[0]
    if layout == "pp2-tp2":
        print(f"{family}: {split_share(plan):.1%} of the matrix weights are split")
        assert family in NOT_DENSE_TRANSFORMERS or split_share(plan) >= 0.9


@pytest.mark.parametrize("family", [long("ResNet")])
def test_rows_that_interact_match_one_process_if_the_batch_stays_whole(ranks, family):
    ranks(4).run(compare, family, WHOLE_BATCH)
