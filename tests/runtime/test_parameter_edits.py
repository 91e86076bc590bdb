"""What a loop does to parameters and gradients matches one process, is refused, or gets a warning."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import stageplan as sp
from stageplan import Layout
from tests.support.compare import Pair, assert_near, assert_same_gradients, no_warnings
from tests.support.marks import long
from tests.support.models import randn

X, Y = randn(8, 8), randn(8, 4, seed=1)
FSDP = Layout(dp=2, zero=3, microbatches=1)
BOTH = Layout(dp=2, tp=2, zero=3, microbatches=1, shard={"0.weight": 0})


def trained(layout):
    def build():
        return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))

    pair = Pair(build, X, layout, target=Y, loss_fn=nn.MSELoss())
    pair.step(X, Y)
    return pair, dict(pair.parallel.named_parameters())["0.weight"], pair.reference[0].weight


@pytest.mark.parametrize(("count", "layout"), [(2, FSDP), long(4, BOTH)])
def test_writes_that_a_dtensor_would_drop_are_refused_and_the_remedy_works(ranks, count, layout):
    def case():
        pair, weight, theirs = trained(layout)
        for tensor in (weight.grad, weight.detach().clone(), copy.deepcopy(weight)):
            with pytest.raises(sp.InputError, match=r"Assigning to \.data"):
                tensor.data = tensor.data * 0.5
        for write in (
            lambda: weight.grad[:4].zero_(),
            lambda: weight.grad[:4].T.mul_(0),
            lambda: weight.data[0].zero_(),
            lambda: weight.grad.__setitem__(0, 0),
            lambda: weight.data.__setitem__(weight.abs() < 0.1, 0),
        ):
            with pytest.raises(sp.InputError, match="A slice across the shards"):
                write()

        mask = torch.arange(16)[:, None] >= 4
        weight.grad.mul_(DTensor.from_local(mask, weight.device_mesh))
        theirs.grad.mul_(mask)
        for each in (weight, theirs):
            each.data -= 0.1 * each.grad
            each.grad[:, :2].zero_()  # within every shard
            each.grad[:4].clone().zero_()
        pair.step(X, Y)

    ranks(count).run(case)


def test_a_number_from_one_shard_gets_one_warning(ranks):
    def case():
        for read in (lambda w: w.norm().item(), lambda w: float(w.grad.abs().max()), lambda w: bool(w.isnan().sum())):
            _, weight, theirs = trained(FSDP)
            with no_warnings():
                assert_near(weight.grad.norm().full_tensor(), theirs.grad.norm(), "the norm")
                assert weight.numel() == 128 and weight.grad.norm().isfinite()
            with pytest.warns(UserWarning, match="this rank's shard alone") as caught:
                read(weight), read(weight)
            assert sum("shard alone" in str(each.message) for each in caught) == 1

    ranks(2).run(case)


def test_foreach_clipping_and_a_penalty_of_ones_own_match(ranks):
    def case():
        pair, *weights = trained(FSDP)
        for model, weight in zip((pair.parallel, pair.reference), weights):
            weight.square().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True)
            torch.optim.AdamW(model.parameters(), foreach=True).step()
        assert_same_gradients(pair.parallel, pair.reference)
        pair.step(X, Y)

    ranks(2).run(case)


@pytest.mark.long
def test_the_weights_can_be_saved_after_one_rank_has_stalled_in_its_own_collective(ranks):
    def case():
        pair = Pair(lambda: nn.Linear(8, 4), X, FSDP, target=Y, loss_fn=nn.MSELoss(), timeout=3)
        with pytest.raises((RuntimeError, sp.RankFailure)):
            if dist.get_rank() == 0:
                next(pair.parallel.parameters()).full_tensor().sum().item()
            pair.parallel.step(X, Y)
        return pair.parallel.full_state_dict(), dict(pair.reference.state_dict())

    torch.testing.assert_close(*ranks(2).run(case)[0], rtol=0, atol=0)
    ranks(2).close()
