"""Dropout and buffers that the model writes."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import stageplan as sp
from stageplan import Layout
from stageplan.torch_internals import local
from tests.support.compare import Pair, step_in_pieces
from tests.support.marks import long
from tests.support.models import Calling, fast_links, randn

WIDTH = 256


def dropped(model, x):
    """Row r is 2**r everywhere, so the weight's gradient spells out each row's mask in binary."""
    return functional.dropout(x * model.weight, 0.5).sum() / 2


def masks(dim, recompute, steps=2):
    """For each step: the loss, and this rank's part of each row's mask."""
    x = 2.0 ** torch.arange(4)[:, None].expand(4, WIDTH)
    layout = Layout(dp=2, tp=2, zero=0, microbatches=2, recompute=recompute, shard={"weight": dim})
    cluster = fast_links(4) if dim == 0 else None
    parallel = sp.parallelize(
        Calling(dropped, weight=nn.Parameter(torch.ones(WIDTH))), x, layout=layout, cluster=cluster
    )
    assert ("S1 -> S1" in parallel.plan.stages[0].shardings[0].strategies) == (dim == 0)
    before, found = torch.get_rng_state(), []
    for _ in range(steps):
        loss = parallel.step(x)
        (weight,) = parallel.parameters()
        assert loss == weight.grad.full_tensor().sum()  # backward used the forward's masks
        found.append(torch.stack([local(weight.grad).long() >> row & 1 for row in range(4)]))
        parallel.zero_grad()
    assert torch.equal(torch.get_rng_state(), before)
    return torch.stack(found)


@pytest.mark.parametrize("dim", [None, 0], ids=["replicated", "split"])
def test_dropout_is_equal_on_replicas_and_differs_everywhere_else(ranks, dim):
    plain, recomputed = (ranks(4).run(masks, dim, recompute) for recompute in ("none", "full"))
    assert all(map(torch.equal, plain, recomputed))
    assert torch.equal(plain[0], plain[1]) == (dim is None)
    every = torch.cat(plain[: 1 if dim is None else 2]).flatten(0, 1)  # over shards, steps, microbatches and data ranks
    assert len(every.unique(dim=0)) == len(every)
    assert 0.4 < every.float().mean() < 0.6


def test_a_draw_without_rows_is_made_once_for_the_whole_batch(ranks):
    def forward(model, x):
        return (x * model.weight * (torch.rand(WIDTH) > 0.5)).sum()

    def case():
        model = Calling(forward, weight=nn.Parameter(torch.ones(WIDTH)))
        parallel = sp.parallelize(model, torch.ones(4, WIDTH), layout=Layout(dp=2, microbatches=2, zero=0))
        parallel.step(torch.ones(4, WIDTH))
        return set(local(next(parallel.parameters()).grad).tolist())

    assert ranks(2).run(case)[0] == {0, 4}


class Counted(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.norm(self.linear(x)).tanh() * (self.calls + 1)


@pytest.mark.parametrize("recompute", [long("none"), "full"])
def test_neither_set_up_nor_recomputation_changes_a_buffer(ranks, recompute):
    def case():
        x, y = randn(8, 8), randn(8, 8, seed=2)
        layout = Layout(pp=2, microbatches=2, recompute=recompute)
        pair = Pair(
            lambda: nn.Sequential(Counted(), Counted()),
            x,
            layout,
            target=y,
            loss_fn=functional.mse_loss,
            exact_loss=False,
        )
        states = [(pair.parallel.full_state_dict(), {k: v.clone() for k, v in pair.reference.state_dict().items()})]
        for _ in range(2):
            step_in_pieces(pair, x, y)
        return [*states, (pair.parallel.full_state_dict(), dict(pair.reference.state_dict()))]

    for ours, theirs in ranks(2).run(case)[0]:
        torch.testing.assert_close(ours, theirs)


def test_each_prediction_draws_anew_and_leaves_the_steps_alone(ranks):
    def case(predictions):
        model = Calling(lambda m, x: x * m.weight + torch.randn_like(x), weight=nn.Parameter(torch.ones(8)))
        x = randn(4, 8)
        parallel = sp.parallelize(model, x, target=x, loss_fn=functional.mse_loss, layout=Layout(dp=2))
        return [parallel.predict(x) for _ in range(predictions)], parallel.step(x, x)

    (predicted, loss), (_, undisturbed) = (ranks(2).run(case, count)[0] for count in (2, 0))
    assert not torch.equal(*predicted)
    assert loss == undisturbed
