"""What a loop does to parameters and gradients matches one process, or is refused."""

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
from tests.support.models import Calling, fast_links, randn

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
            lambda: torch.mul(weight.grad[:4], 0, out=weight.grad[:4]),
            lambda: torch._foreach_zero_([weight.grad, weight.grad[:4]]),
            lambda: nn.init.zeros_(weight[:4]),
            lambda: nn.functional.relu(weight.grad[:4], inplace=True),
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
            torch.mul(each.grad, 2, out=each.grad)
            torch._foreach_mul_([each.grad[:, 2:4]], 0.5)
        pair.step(X, Y)

    ranks(count).run(case)


def test_a_number_from_one_shard_is_refused(ranks):
    def case():
        _, weight, theirs = trained(FSDP)
        with no_warnings():
            assert_near(weight.grad.norm().full_tensor(), theirs.grad.norm(), "the norm")
            assert weight.numel() == 128 and weight.grad.norm().isfinite()
        for read in (lambda w: w.norm().item(), lambda w: float(w.grad.abs().max()), lambda w: bool(w.isnan().sum())):
            with pytest.raises(sp.InputError, match=r"this rank's shard alone.*full_tensor"):
                read(weight)

    ranks(2).run(case)


def test_random_numbers_for_shards_are_refused_and_the_remedy_works(ranks):
    def case():
        pair, weight, theirs = trained(FSDP)
        draws = nn.init.normal_, nn.init.xavier_uniform_, nn.init.trunc_normal_, nn.init.orthogonal_, torch.randn_like
        for draw in (*draws, lambda w: w.grad.uniform_()):
            with pytest.raises(sp.InputError, match="the same random numbers"):
                draw(weight)
        weight.data.copy_(DTensor.from_local(randn(16, 8), weight.device_mesh))
        theirs.data.copy_(randn(16, 8))
        pair.step(X, Y)

    ranks(2).run(case)


@pytest.mark.parametrize(("count", "pins"), [(2, {}), long(4, {"dp": 2, "zero": 3})], ids=str)
def test_a_fused_projection_is_seen_in_the_models_order(ranks, count, pins):
    def forward(model, x):
        gate, up = model.fused(x).chunk(2, -1)
        return model.down(gate.sigmoid() * up).square().mean()

    def case():
        layout = Layout(tp=2, microbatches=1, split_weights=True, **pins)
        layers = lambda: Calling(forward, fused=nn.Linear(8, 16), down=nn.Linear(8, 4))  # noqa: E731
        pair = Pair(layers, X, layout, cluster=fast_links(count))
        pair.step(X)
        assert pair.parallel._runtime.parameters.held["fused.weight"].order
        weight, theirs = dict(pair.parallel.named_parameters())["fused.weight"], pair.reference.fused.weight
        reads = (
            lambda w: w,
            lambda w: w.grad,
            lambda w: w.detach().clone().lerp_(w.grad, 0.5).double(),
            lambda w: copy.deepcopy([w.grad.norm(dim=1), w])[1],
            lambda w: w[:8],
            lambda w: w.T,
            lambda w: w.norm(dim=1),
            lambda w: w.grad.norm(),
            lambda w: torch._foreach_mul([w.data], [w.grad])[0],
        )
        for at, read in enumerate(reads):
            assert_near(read(weight).full_tensor().detach(), read(theirs).detach(), f"read {at}")
        for write in (lambda: weight.grad[:8].zero_(), lambda: weight.grad.__setitem__(0, 0), weight.grad.tril_):
            with pytest.raises(sp.InputError, match=r"DTensor\.from_local"):
                write()
        mask = torch.arange(16)[:, None] >= 8
        weight.grad.mul_(DTensor.from_local(mask, weight.device_mesh))
        weight.data.copy_(DTensor.from_local(randn(16, 8), weight.device_mesh))
        theirs.grad.mul_(mask)
        theirs.data.copy_(randn(16, 8))
        pair.step(X)

    ranks(count).run(case)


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
