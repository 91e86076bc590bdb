"""Python that cannot be traced runs as an eager region, and gives what one process would."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import stageplan as sp
from tests.support import eager
from tests.support.compare import Pair, assert_near, counting_captures, whole_gradients
from tests.support.eager import Part, between_layers, mse, pair_of, rows
from tests.support.marks import few_by_default, long, matrix
from tests.support.models import Calling, Layer, fast_links

LAYOUTS = {
    "zero-3": sp.Layout(dp=2, zero=3, microbatches=2, recompute="full"),
    "pp": sp.Layout(pp=2, microbatches=4),
    "zero-0": sp.Layout(dp=2, zero=0, microbatches=1),
    "zero-1": sp.Layout(dp=2, zero=1, microbatches=2, recompute="selective"),
    "zero-bubble": sp.Layout(pp=2, schedule="zbv", microbatches=4, zero=0),
    "tp": sp.Layout(tp=2, microbatches=2, split_weights=True),
    "cp": sp.Layout(cp=2, microbatches=1),
}
MODELS = {
    "experts": (lambda: between_layers(eager.Experts(), eager.Experts()), ["1", "2"]),
    "numpy": (lambda: between_layers(Part(eager.in_numpy)), ["1"]),
    "front": (eager.Spliced, ["Spliced"]),
    "resumed": (eager.Resumed, ["Resumed"]),
    "written argument": (lambda: between_layers(Part(eager.writing_its_argument)), ["1"]),
    "stored tensor": (eager.KeepingAPenalty, ["part"]),
    "told by its parent": (lambda: between_layers(eager.Talking(is_speaker=True)), ["1"]),
    "telling its parent": (lambda: between_layers(eager.Talking(is_speaker=False)), ["1"]),
}
QUICK = [("experts", "zero-3"), ("resumed", "pp"), ("numpy", "cp")]


def names(pair):
    return [region.name for region in pair.parallel.plan.eager]


def two_batches(model, layout):
    pair = pair_of(MODELS[model][0], LAYOUTS[layout], cluster=fast_links(2))
    pair.step(*rows())
    pair.step(*rows(7, 5, seed=2))
    return names(pair)


@pytest.mark.parametrize(("model", "layout"), matrix(MODELS, LAYOUTS, quick=QUICK))
def test_gradients_match(ranks, model, layout):
    assert ranks(2).run(two_batches, model, layout) == [MODELS[model][1]] * 2


@pytest.mark.parametrize(
    "model", [long("written argument"), long("stored tensor"), "told by its parent", long("telling its parent")]
)
def test_what_a_region_and_the_traced_code_share_is_kept(ranks, model):
    def run():
        pair = pair_of(MODELS[model][0], sp.Layout(microbatches=2, recompute="full"))
        pair.step(*rows())
        return names(pair)

    assert ranks(1).run(run) == [MODELS[model][1]]


def rows_choose_heads(layout):
    (x, y), tasks = rows(4), torch.tensor([0, 0, 1, 0])
    pair = Pair(eager.ManyTasks, (x, tasks), LAYOUTS[layout], target=y, loss_fn=mse)
    pair.step((x, tasks), y)  # which compares who has a gradient too
    pair.step((x, 0 * tasks), y)  # the second head keeps its own
    for model in (pair.parallel, pair.reference):
        model.zero_grad()
    pair.step((x, 2 + 0 * tasks), y)


@pytest.mark.parametrize("layout", ["zero-3", *map(long, ["zero-0", "zero-1", "pp"])])
def test_what_no_row_uses_has_no_gradient(ranks, layout):
    ranks(2).run(rows_choose_heads, layout)


def counts_calls(layout):
    pair = pair_of(lambda: between_layers(Part(eager.counting, calls=0)), LAYOUTS[layout])
    for _ in range(3):
        pair.step(*rows())
    with counting_captures() as captures:
        pair.step(*rows())
    return pair.model[1].calls, captures.call_count


@pytest.mark.parametrize("layout", ["pp", long("zero-3")])
def test_state_changes_once_in_a_call_and_on_every_rank(ranks, layout):
    assert ranks(2).run(counts_calls, layout) == [(4, 0)] * 2


def counting_tokens(part, x):
    part.seen += int((x[..., 0] > -1e9).sum())
    return part.linear(x) * part.seen / 50


INTERACTING = {
    "buffer": lambda: Part(eager.averaging_in_a_buffer, average=torch.zeros(eager.WIDTH)),
    "mean": lambda: Part(eager.centred_over_rows),
    "branch on the largest": lambda: Part(eager.halved_if_any_is_large),
    "number of rows": lambda: Part(lambda part, x: part.linear(x) / len(x)),
    "count of tokens": lambda: Part(counting_tokens, seen=0),
    "batch norm": lambda: Calling(lambda m, x: m.norm(x) if x.isfinite().all() else x, norm=nn.BatchNorm1d(6)),
}


def with_interacting_rows(case):
    with pytest.raises(sp.LayoutError, match="the rows of a batch interact, or may, at `eager 1`"):
        pair_of(lambda: between_layers(INTERACTING[case]()), sp.Layout(microbatches=2))
    pair, (x, y) = pair_of(lambda: between_layers(INTERACTING[case]()), sp.Layout(dp=2, zero=3)), rows(7)
    x[5, 0, 0] = 30
    pair.step(x, y)
    pair.assert_same_buffers()


@pytest.mark.parametrize("case", few_by_default(INTERACTING, next(iter(INTERACTING))))
def test_rows_that_interact_are_brought_together(ranks, case):
    ranks(2).run(with_interacting_rows, case)


def draws(recompute):
    """The gradients, which `whole_gradients` checks to be the same on the ranks of the model axis."""
    layout = sp.Layout(tp=2, microbatches=2, recompute=recompute)
    pair = pair_of(lambda: between_layers(Part(eager.with_every_generator)), layout)
    random.seed(torch.distributed.get_rank())
    np.random.seed(torch.distributed.get_rank())
    before = random.getstate()
    losses = [float(pair.parallel.step(*rows())) for _ in range(2)]
    assert random.getstate() == before and losses[0] != losses[1]
    return losses, whole_gradients(pair.parallel)["0.up.weight"]


def test_ranks_and_recomputation_draw_alike(ranks):
    kept, again = (ranks(2).run(draws, recompute) for recompute in ("none", "full"))
    for losses, gradient in (kept[1], *again):
        assert losses == pytest.approx(kept[0][0])
        assert_near(gradient, kept[0][1], "the gradient")


def contrastive_loss(similarities):
    return functional.cross_entropy(similarities, torch.arange(len(similarities), device=similarities.device))


LOSSES = {
    "contrastive_loss": lambda output, target: contrastive_loss(output.mean(1) @ target.mean(1).T),
    "loss_fn": lambda output, target: sum(
        mse(row, own) * (at + 1) for at, (row, own) in enumerate(zip(output, target))
    ),
}


@pytest.mark.parametrize("name", ["contrastive_loss", long("loss_fn")])
def test_a_loss_that_cannot_be_traced_runs_on_the_whole_batch(ranks, name):
    def run():
        pair = pair_of(between_layers, sp.Layout(dp=2, microbatches=2), loss_fn=LOSSES[name])
        pair.step(*rows())
        pair.step(*rows(5, seed=3))
        return names(pair)

    assert ranks(2).run(run) == [[name]] * 2


def test_evaluation_has_its_own_modes(ranks):
    def run():
        model = nn.Sequential(Layer(), nn.Dropout(0.5))
        model.append(Part(lambda part, x: model[1](x) if x.isfinite().all() else x))
        parallel, (x, y) = sp.parallelize(model, rows()[0], target=rows()[1], loss_fn=mse), rows()
        assert parallel.evaluate(x, y) == parallel.evaluate(x, y) and model[1].training

    ranks(1).run(run)


@pytest.mark.long
@pytest.mark.own_captures
def test_a_compiled_model_keeps_a_regions_effects_when_it_is_captured_again(ranks):
    def run():
        with torch.compiler.set_stance(force_backend="aot_eager"):
            pair = pair_of(lambda: Part(eager.counting, calls=0), sp.Layout(microbatches=2), compile=True)
            for _ in range(3):
                pair.step(*rows())
                pair.parallel.zero_grad()
                pair.reference.zero_grad()

    ranks(1).run(run)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1e-3, 1e-3)


def clipping(part, x):
    return Clipped.apply(x if x.isfinite().all() else x.nan_to_num())


def with_a_backward_of_its_own():
    pair_of(lambda: between_layers(Part(clipping)), LAYOUTS["cp"]).step(*rows())


@pytest.mark.long
def test_a_backward_that_is_not_linear_gets_the_whole_gradient_under_cp(ranks):
    ranks(2).run(with_a_backward_of_its_own)
