"""Unmodified models of many families match one process. A few run by default, and all in `make test-models`.

Where rows interact, a split batch cannot match the whole one. Those families are compared with the whole batch under a
plan that keeps it whole, and under the others with what the manual promises: that term is taken over each piece.
"""

import math

import pytest

from stageplan import Layout
from tests.support.compare import Pair, assert_near, assert_same_gradients, pieces_of, row_warnings, step_in_pieces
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
QUICK = [("ResNet", "pp2-fsdp2"), ("U-Net", "pp2-tp2")]
ROUTED = {"Qwen3-MoE", "gpt-oss"}  # tokens are sorted by expert, which no rule can show to be harmless
NOT_DENSE_TRANSFORMERS = {"Mamba", "ResNet", "ConvNeXt", "U-Net", "nn.LSTM"}


def step_with_balancing_in_pieces(pair, batch):
    """The cross-entropy is the whole batch's, with its ignored labels. Only the balancing loss is a mean of pieces."""
    model, pieces = pair.reference, pieces_of(pair, batch)
    balancing = sum(model(**piece).aux_loss for piece in pieces) / len(pieces)
    expected = model(**batch, output_router_logits=False).loss + model.router_aux_loss_coef * balancing
    expected.backward()
    assert_near(pair.parallel.step(batch), expected.detach(), "the loss")
    assert_same_gradients(pair.parallel, model)


INTERACTING = {"ResNet": step_in_pieces, "Mixtral": step_with_balancing_in_pieces}


def compare(family, layout):
    build, make_batch = FAMILIES[family]
    batch, is_split = make_batch(), layout != WHOLE_BATCH
    with row_warnings() as warned:
        pair = Pair(build, batch, layout)
        (INTERACTING[family] if is_split and family in INTERACTING else Pair.step)(pair, batch)
    assert len(warned) == (is_split and family in {*INTERACTING, *ROUTED}), warned
    return pair.parallel.plan


def split_share(plan):
    """Of the bytes of the weights with two or more dimensions."""
    split = {name for stage in plan.stages for name, dim in stage.parameters.items() if dim is not None}
    sizes = {name: math.prod(shape) for name, shape in plan.subject.parameter_shapes.items() if len(shape) > 1}
    return sum(size for name, size in sizes.items() if name in split) / sum(sizes.values())


@pytest.mark.parametrize("family", ["T5", long("BLOOM"), "Mixtral"])
def test_matches_one_process_on_two_ranks(ranks, family):
    ranks(2).run(compare, family, ON_TWO_RANKS[family])


@pytest.mark.parametrize(("family", "layout"), matrix(FAMILIES, LAYOUTS, quick=QUICK))
def test_matches_one_process(ranks, family, layout):
    plan = ranks(4).run(compare, family, LAYOUTS[layout])[0]
    if layout == "pp2-tp2":
        print(f"{family}: {split_share(plan):.1%} of the matrix weights are split")
        assert family in NOT_DENSE_TRANSFORMERS or split_share(plan) >= 0.9


@pytest.mark.parametrize("family", [long("ResNet"), long("Mixtral")])
def test_rows_that_interact_match_one_process_if_the_batch_stays_whole(ranks, family):
    ranks(4).run(compare, family, WHOLE_BATCH)
