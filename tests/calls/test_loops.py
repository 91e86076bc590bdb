"""What a loop may do around calls: several before one backward, gradients of inputs, scaling, and mistakes."""

import gc
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.utils.checkpoint import checkpoint

import stageplan as sp
from tests.support.calls import CalledPair
from tests.support.compare import assert_near, assert_same_gradients, counting_captures, whole_gradients
from tests.support.marks import few_by_default
from tests.support.models import Calling, Layer, fast_links, mlp, randn, roughened

LAYOUTS = {
    "again": sp.Layout(pp=2, schedule="1f1b", microbatches=4),
    "kept": sp.Layout(pp=2, schedule="gpipe", microbatches=2),
    "zero-0": sp.Layout(dp=2, zero=0, microbatches=1),
    "zero-1": sp.Layout(dp=2, zero=1, microbatches=1),
    "zero-3": sp.Layout(dp=2, zero=3, microbatches=1),
    "tp": sp.Layout(tp=2, split_weights=True),
}


def layouts(*quick):
    return pytest.mark.parametrize("name", few_by_default(LAYOUTS, *quick))


def own(rank, seed=0):
    return randn(3 + rank, 5 - rank, 8, seed=10 * seed + rank)


def pair_of(name, build=mlp, inputs=None, **options):
    return CalledPair(
        build, randn(8, 5, 8) if inputs is None else inputs, LAYOUTS[name], cluster=fast_links(2), **options
    )


@layouts("again")
def test_several_calls_before_one_backward_and_accumulation(ranks, name):
    def loss_of(model, rank):
        first, second = model(own(rank)), model(own(rank, 1))
        with torch.no_grad():
            target = model(own(rank, 2))
        first *= 2  # in place
        return (first * second - target).square().mean()

    def case():
        pair = pair_of(name)
        with pair.parallel.no_sync():
            loss_of(pair.parallel, dist.get_rank()).backward()
        pair.expected(loss_of)
        with counting_captures() as captures:
            pair.step(loss_of)
        assert captures.call_count == 0

    ranks(2).run(case)


@layouts("again")
def test_inputs_get_the_gradients_of_their_own_ranks_loss(ranks, name):
    def build():
        return Calling(lambda m, x, shift: (m.layers(x + shift) * shift, x), layers=mlp())

    def loss_of(model, rank, leaves):
        leaves[rank] = own(rank).requires_grad_(), randn(8, seed=rank).requires_grad_()
        output, passed_on = model(leaves[rank][0].tanh(), shift=leaves[rank][1])
        return (output * passed_on).sum()

    def case():
        rank, ours, theirs = dist.get_rank(), {}, {}
        pair = pair_of(name, build, {0: randn(8, 5, 8), "shift": randn(8)}, batch_dims={"shift": None})
        pair.step(lambda model, rank: loss_of(model, rank, ours if model is pair.parallel else theirs))
        for found, expected in zip(ours[rank], theirs[rank]):
            assert_near(found.grad, 2 * expected.grad, "an input's gradient")

        loss, parameters = loss_of(pair.parallel, rank, ours), dict(pair.parallel.named_parameters())
        of_input, *found = torch.autograd.grad(loss, [ours[rank][0], *parameters.values()])
        assert_near(of_input, 2 * theirs[rank][0].grad, "an input's gradient")
        for key, gradient in zip(parameters, found):
            assert_near(gradient.full_tensor(), pair.reference.get_parameter(key).grad, key)
        assert_same_gradients(pair.parallel, pair.reference)  # `.grad` is as it was

    ranks(2).run(case)


@layouts("again")
def test_what_only_an_unused_output_needs_gets_no_gradient(ranks, name):
    def forward(m, x):
        early = m.side(hidden := m.first(x))
        return {"early": early, "late": m.last(m.middle(hidden)), "top": hidden.argmax(-1), "given": x + 1}

    def case():
        pair = pair_of(name, lambda: Calling(forward, **{key: Layer() for key in ("first", "side", "middle", "last")}))
        for used in (["early", "early"], ["late", "late"], ["early", "late"]):
            pair.step(lambda model, rank, used=used: model(own(rank))[used[rank]].square().mean())
            pair.parallel.zero_grad()
            pair.reference.zero_grad()
        output = pair.parallel(own(dist.get_rank()))
        assert [each.requires_grad for each in output.values()] == [True, True, False, False]

    ranks(2).run(case)


@layouts("again")
def test_dropout_agrees_between_the_passes_and_follows_torchs_seed(ranks, name):
    def build():
        return roughened(nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8), nn.Dropout()))

    def case():
        parallel, x = pair_of(name, build).parallel, own(dist.get_rank())
        torch.manual_seed(1)
        output = parallel(x)
        output.sum().backward()
        kept = (output != 0).sum((0, 1)).float()
        dist.all_reduce(kept)
        gradients = whole_gradients(parallel)
        if "2.bias" in gradients:
            assert_near(gradients["2.bias"], kept, "the gradient")  # twice the mean of the ranks' counts
        assert not torch.equal(parallel(x), output)
        torch.manual_seed(1)
        with torch.no_grad():
            assert torch.equal(parallel(x), output)

        for is_reentrant in (True, False):
            parallel.zero_grad()
            torch.manual_seed(1)
            checkpoint(
                lambda x: parallel(x).exp().log(), x.requires_grad_(), use_reentrant=is_reentrant
            ).sum().backward()
            for key, gradient in whole_gradients(parallel).items():
                assert_near(gradient, gradients[key], key)
        assert parallel.eval()(x).all()

    ranks(2).run(case)


@layouts("again")
def test_each_rank_has_its_own_statistics_and_all_end_with_rank_0s_buffers(ranks, name):
    def forward(m, x):
        m.seen += x.detach().sum()
        return m.last(m.norm(m.first(x).transpose(1, 2)).transpose(1, 2) * m.gain)

    def build():
        modules = {"first": Layer(), "norm": nn.BatchNorm1d(8), "last": Layer()}
        return Calling(forward, **modules, seen=torch.zeros(()), gain=torch.ones(8))

    def loss_of(model, rank, plain):
        before = {key: buffer.clone() for key, buffer in plain.named_buffers()}
        loss = model(own(rank)).square().mean()
        if model is not plain:
            plain.gain.fill_(3)  # after the call, so its backward must not see that
        elif rank:
            plain.norm.running_mean, plain.norm.running_var = before["norm.running_mean"], before["norm.running_var"]
            plain.norm.num_batches_tracked, plain.seen = before["norm.num_batches_tracked"], before["seen"]
        return loss

    def case():
        layout = sp.Layout(pp=2, schedule="1f1b", microbatches=2) if name == "again" else LAYOUTS[name]
        pair = CalledPair(build, randn(8, 5, 8), layout)
        pair.step(lambda model, rank: loss_of(model, rank, pair.model if model is pair.parallel else model))
        pair.model.gain.fill_(1)
        for (key, found), expected in zip(pair.model.named_buffers(), pair.reference.buffers()):
            assert_near(found, expected, key)

    ranks(2).run(case)


@layouts("again")
def test_ranks_may_pass_no_rows_single_positions_and_other_arguments(ranks, name):
    def forward(m, x, times=1, mask=None):
        return m.layers(x if mask is None else x * mask) * times

    def case():
        pair, rank = pair_of(name, lambda: Calling(forward, layers=mlp(2))), dist.get_rank()
        pair.step(lambda model, rank: model(own(rank)[: 3 * rank]).square().sum())
        assert pair.parallel(own(rank)[: 3 * rank]).shape == (3 * rank, 5 - rank, 8)
        pair.step(lambda model, rank: model(own(rank)[:, : 1 + 2 * rank]).square().sum())
        pair.step(lambda model, rank: model(own(rank), times=2 + rank, mask=own(1, 1) if rank else None).square().sum())

    ranks(2).run(case)


@layouts("kept")
def test_mistakes_are_refused_on_every_rank_and_training_goes_on(ranks, name):
    def case():
        pair, rank = pair_of(name), dist.get_rank()
        parallel, x = pair.parallel, own(rank)
        first, second = parallel(x).sum(), parallel(x).sum()
        with pytest.raises(sp.InputError, match=r"Rank 0 called backward through call 1 .* through call 2"):
            (second if rank else first).backward()
        with pytest.raises(sp.InputError, match="rank 1 called the model"):
            parallel(x) if rank else second.backward()
        with pytest.raises(sp.InputError, match="the model under no_grad"), torch.set_grad_enabled(bool(rank)):
            parallel(x)
        with pytest.raises(sp.InputError, match="second derivatives"):
            torch.autograd.grad(parallel(x).sum(), list(parallel.parameters()), create_graph=True)
        first.backward()
        with pytest.raises(sp.InputError, match="has had its backward"):
            first.backward()
        parallel.zero_grad()
        with pytest.raises(sp.InputError, match="is a set"):
            parallel({1} if rank else x)
        for wrapped in (parallel, nn.Sequential(nn.Linear(8, 8), parallel)):
            with pytest.raises(sp.InputError, match="DistributedDataParallel cannot wrap a ParallelModel"):
                nn.parallel.DistributedDataParallel(wrapped)
        pair.step(lambda model, rank: model(own(rank)).square().mean())

        for options in ({"fused": True}, {"foreach": True}, {"foreach": False}):
            loss = parallel(x).sum()
            torch.optim.AdamW(parallel.parameters(), **options).step()
            with pytest.raises(sp.InputError, match="weights were changed"):
                loss.backward()

    ranks(2).run(case)


def test_an_update_before_the_gradients_are_summed_is_refused(ranks):
    def case():
        parallel = pair_of("zero-0").parallel
        with parallel.no_sync():
            parallel(own(dist.get_rank())).sum().backward()
        with pytest.raises(sp.InputError, match="under no_sync"):
            torch.optim.SGD(parallel.parameters()).step()

    ranks(2).run(case)


@layouts("kept")
def test_all_ranks_skip_an_update_if_a_scaled_gradient_overflows_on_one(ranks, name):
    def case():
        parallel = pair_of(name, mp_policy=MixedPrecisionPolicy(param_dtype=torch.float16)).parallel
        optimizer, scaler = (
            torch.optim.SGD(parallel.parameters(), lr=1e-6),
            torch.amp.GradScaler("cpu", 2.0**20, backoff_factor=2**-8),
        )
        scales = []
        for _ in range(3):
            scaler.scale(parallel(own(dist.get_rank())).float().square().sum() * dist.get_rank()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scales.append(scaler.get_scale())
        assert all(each.to_local().isfinite().all() for each in parallel.parameters())
        return scales

    assert ranks(2).run(case) == [[2**12] * 3] * 2


@layouts()
def test_a_graph_that_gets_no_backward_is_freed_with_its_outputs(ranks, name):
    def case():
        parallel, saved = pair_of(name).parallel, weakref.WeakSet()

        def pack(tensor):
            saved.add(kept := tensor.detach())
            return kept

        gc.disable()
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            output = parallel(own(dist.get_rank()))
        assert bool(saved) == parallel.plan.schedule.holds_all
        del output
        deadline = time.monotonic() + 5
        while saved and time.monotonic() < deadline:  # gloo's thread lets go of a collective's tensor a moment late
            time.sleep(0.001)
        left = len(saved)
        gc.enable()
        assert left == 0

    ranks(2).run(case)


def test_a_called_model_keeps_its_mode_and_a_module_that_holds_it_finds_its_parameters(ranks):
    def case():
        pair = pair_of("kept", lambda: mlp().eval())
        assert not pair.model.training and not pair.parallel.training
        holder = nn.ModuleDict({"inner": pair.parallel}).to("cpu", torch.float32).train()
        assert list(holder.parameters()) == list(pair.parallel.parameters())
        with pytest.raises(sp.StageplanError, match="mp_policy"):
            holder.half()
        with counting_captures() as captures:
            pair.step(lambda model, rank: model(own(rank)).square().mean())
        assert captures.call_count == 0

    ranks(2).run(case)


@pytest.mark.long
def test_trials_time_calls(ranks):
    def case():
        pair = CalledPair(mlp, randn(8, 5, 8), trials=2)
        assert all(trial.measured_seconds for trial in pair.parallel.plan.trials)
        pair.step(lambda model, rank: model(own(rank)).square().mean())

    ranks(2).run(case)
