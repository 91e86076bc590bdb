"""torch's Muon gives one process's updates under every plan."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor

import stageplan as sp
from stageplan import Layout
from tests.support.compare import Pair, assert_near, whole_gradients, whole_parameters
from tests.support.marks import long
from tests.support.models import Calling, Tagger, fast_links, mlp, randn, token_loss, tokens

SPLIT = {"microbatches": 1, "split_weights": True}


def build():
    """With a tied weight, a fused projection, and sizes that no number of ranks divides."""

    def forward(model, ids):
        gate, up = model.fused(model.tagger.embedding(ids)).chunk(2, -1)
        hidden = model.down(model.up(model.back(gate.sigmoid() * up)).tanh())
        return model.tagger.head(model.tagger.layers(hidden))

    layers = {"fused": nn.Linear(13, 24), "back": nn.Linear(12, 13), "up": nn.Linear(13, 31), "down": nn.Linear(31, 13)}
    return Calling(forward, tagger=Tagger(17, layers=2, width=13, tied=True), **layers)


def batch(seed=1):
    return tuple(tokens(vocabulary=17, seed=seed).values())


def paired(layout):
    cluster = fast_links(torch.distributed.get_world_size())
    return Pair(build, batch()[0], layout, target=batch()[1], loss_fn=token_loss, cluster=cluster)


def muon(model, **settings):
    return torch.optim.Muon([p for p in model.parameters() if p.ndim == 2], lr=0.02, **settings)


def share_gradients(pair):
    """The iteration magnifies a last bit that rounds the other way in bfloat16, so both start from the same bits."""
    by_rank = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(by_rank, whole_gradients(pair.parallel))
    for name, gradient in (item for gradients in by_rank for item in gradients.items()):
        pair.reference.get_parameter(name).grad = None if gradient is None else gradient.cpu().contiguous()


def update(pair, ours, theirs, seed):
    before = {name: parameter.detach().clone() for name, parameter in pair.reference.named_parameters()}
    pair.step(*batch(seed))
    share_gradients(pair)
    ours.step()
    theirs.step()
    for name, found in whole_parameters(pair.parallel).items():
        expected = pair.reference.get_parameter(name).detach()
        assert_near(found.cpu() - before[name], expected - before[name], f"the update of {name}")
    pair.parallel.zero_grad()
    pair.reference.zero_grad()


@pytest.mark.parametrize(
    ("count", "pins"),
    [
        (2, {"dp": 2, "zero": 3, "microbatches": 1}),
        *(long(2, {"dp": 2, "zero": zero, "microbatches": 1}) for zero in (0, 1, 2)),
        long(2, {"tp": 2, **SPLIT}),
        long(2, {"pp": 2, "microbatches": 2}),
        long(3, {"tp": 3, **SPLIT}),
        long(4, {"dp": 4, "zero": 3, "shard_group": 2, "microbatches": 1}),
        long(4, {"dp": 2, "tp": 2, "zero": 3, **SPLIT}),
        long(4, {"pp": 2, "dp": 2, "zero": 2, "microbatches": 2}),
    ],
    ids=str,
)
def test_updates_are_those_of_one_process(ranks, count, pins):
    def case():
        pair = paired(Layout(**pins))
        for nesterov in (True, False):
            both = muon(pair.parallel, nesterov=nesterov), muon(pair.reference, nesterov=nesterov)
            for seed in range(2):
                update(pair, *both, seed)
            assert {isinstance(entry["momentum_buffer"], DTensor) for entry in both[0].state.values()} == {True}
        held = pair.parallel._runtime.parameters.held
        return pair.parallel.plan, any(each.order for each in held.values())

    plan, is_reordered = ranks(count).run(case)[0]
    assert "tp" not in pins or (is_reordered and {0, 1} <= set(plan.stages[0].parameters.values()))


@pytest.mark.long
def test_a_run_resumes_under_other_plans(ranks, tmp_path):
    def case():
        first = paired(Layout(dp=2, zero=3, microbatches=1))
        ours, theirs = muon(first.parallel), muon(first.reference)
        update(first, ours, theirs, 0)
        for seed, layout in enumerate([Layout(tp=2, **SPLIT), Layout(pp=2, microbatches=2)], 1):
            first.parallel.save_checkpoint(tmp_path, ours)
            first.parallel = paired(layout).parallel
            first.parallel.load_checkpoint(tmp_path, ours := muon(first.parallel, momentum=0.1))
            update(first, ours, theirs, seed)

    ranks(2).run(case)


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_closure_a_subclass_and_weights_in_bfloat16(ranks, dtype):
    class Mine(torch.optim.Muon):
        def step(self, closure):
            return super().step(closure)

    def loss_fn(output, _):
        return output.square().mean()

    def case():
        x, layout = randn(4, 16).to(dtype), Layout(dp=2, zero=3, microbatches=1)
        pair = Pair(lambda: mlp(1, 16).to(dtype), x, layout, loss_fn=loss_fn, master_weights=False)
        ours = Mine([p for p in pair.parallel.parameters() if p.ndim == 2], lr=0.02, nesterov=False)
        theirs = muon(pair.reference, nesterov=False)
        for _ in range(3):
            ours.zero_grad()
            ours.step(lambda: pair.parallel.step(x))
            share_gradients(pair)
            theirs.step()
            pair.assert_same_weights()
        with pytest.raises(sp.InputError, match=r"Assigning to \.data"):  # the guard is back
            ours.param_groups[0]["params"][0].grad.data = torch.zeros(32, 16)

    ranks(2).run(case)


@pytest.mark.long
def test_a_rank_with_only_the_placeholder(ranks, tmp_path):
    def frozen_at_first():
        model = mlp(2)
        model[0].requires_grad_(False)
        return model

    def case():
        x, layout = randn(4, 8), Layout(cuts=["1"], microbatches=2)
        pair = Pair(frozen_at_first, x, layout, loss_fn=lambda output, _: output.square().mean())
        trained = [p for p in pair.parallel.parameters() if p.ndim == 2 and p.requires_grad]
        ours, theirs = torch.optim.Muon(trained, lr=0.02), muon(pair.reference)
        pair.step(x, scale=2.0)  # a scale gives the placeholder a gradient
        share_gradients(pair)
        ours.step()
        theirs.step()
        pair.parallel.save_checkpoint(tmp_path, ours)
        pair.parallel.load_checkpoint(tmp_path, ours)
        pair.assert_same_weights()
        return [type(parameter).__name__ for parameter in trained]

    assert ranks(2).run(case)[0] == ["Placeholder"]
