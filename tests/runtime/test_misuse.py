"""What a loop may do to parameters, gradients and optimizers either works as in one process, or is refused."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

import stageplan as sp
from stageplan import Layout
from tests.support.compare import Pair, no_warnings, whole_parameters
from tests.support.marks import long
from tests.support.models import Calling, Layer, llama, mlp, randn, tokens

X, Y = randn(4, 8), randn(4, 8, seed=2)
DATA, PIPELINE = Layout(dp=2, microbatches=1, zero=3), Layout(cuts=["1"], microbatches=2, schedule="1f1b")
RELEASED = r"no longer holds its weights.*parallel\.parameters\(\)"


def regression(layout, build=lambda: mlp(2), **options):
    return Pair(build, X, layout, target=Y, loss_fn=nn.MSELoss(), **options)


def use_the_released_model(folder):
    torch.manual_seed(0)
    model = llama(1)
    count, before = sum(p.numel() for p in model.parameters()), torch.optim.AdamW(model.parameters())
    parallel = sp.parallelize(model, tokens(), layout=DATA)
    parallel.step(tokens())
    for mistake in (
        before.step,
        lambda: torch.optim.SGD(model.parameters(), 0.1).step(),
        model.zero_grad,
        lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0),
        lambda: torch.save(model.state_dict(), io.BytesIO()),
        lambda: torch.save(model, io.BytesIO()),
        lambda: model.save_pretrained(folder / str(dist.get_rank())),
        lambda: model.load_state_dict({}),
        lambda: copy.deepcopy(model),
        lambda: model(**tokens()),
    ):
        with pytest.raises(sp.StageplanError, match=RELEASED):
            mistake()
    assert model.num_parameters() == count == sum(p.numel() for p in model.parameters() if p.requires_grad)
    assert model.config.vocab_size == 96 and "q_proj" in repr(model)
    assert parallel.step(tokens()).isfinite()


def test_the_models_own_parameters_refuse_to_be_trained_saved_or_run(ranks, tmp_path):
    ranks(2).run(use_the_released_model, tmp_path)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_torchs_own_clipping_is_refused_under_a_pipeline_and_matches_without_one(ranks):
    def case():
        pair = regression(PIPELINE)
        pair.step(X, Y)
        with no_warnings():
            pair.parallel.clip_grad_norm_(1.0)
            assert all(p.grad.norm() > 0 for p in pair.parallel.parameters())
        pair = regression(PIPELINE)
        pair.step(X, Y)
        for foreach in (False, True):
            with pytest.raises(sp.InputError, match=r"only this rank's pipeline stage\. parallel\.clip_grad_norm_"):
                nn.utils.clip_grad_norm_(pair.parallel.parameters(), 0.01, foreach=foreach)
        pair.step(X, Y)

        pair = regression(DATA)
        pair.step(X, Y)
        with no_warnings():
            for model in (pair.parallel, pair.reference):
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        pair.step(X, Y)

    ranks(2).run(case)


def test_a_total_by_hand_under_a_pipeline_gets_a_warning_and_in_an_optimizer_is_refused(ranks):
    class Normalised(torch.optim.Optimizer):
        def step(self):
            torch.stack([p.grad.norm() for p in self.param_groups[0]["params"]]).norm()

    def case():
        for read in (lambda norm: norm, lambda norm: norm.item(), lambda norm: norm.full_tensor()):
            parallel = regression(PIPELINE).parallel
            parallel.step(X, Y)
            with pytest.warns(UserWarning, match="covers only this rank's pipeline stage"):
                sum(read(p.grad.norm()) ** 2 for p in parallel.parameters())
        with pytest.raises(sp.InputError, match=r"a number from several parameters.*pp=1"):
            Normalised(parallel.parameters(), {}).step()

    ranks(2).run(case)


def test_optimizers_that_cannot_work_on_shards_are_refused_by_name(ranks):
    def case():
        split = Layout(tp=2, microbatches=1, split_weights=True)
        for layout, kind in ((PIPELINE, torch.optim.LBFGS), (DATA, torch.optim.LBFGS), (split, torch.optim.Rprop)):
            pair = regression(layout)
            pair.step(X, Y)
            with pytest.raises(sp.InputError, match=rf"{kind.__name__} .*AdamW"):
                kind(pair.parallel.parameters()).step(lambda pair=pair: pair.parallel.step(X, Y))
            pair.assert_same_weights()

    ranks(2).run(case)


def test_hooks_assignments_and_replaced_parameters_are_refused_until_they_are_undone(ranks):
    def case():
        pair = regression(PIPELINE)
        parameter = next(pair.parallel.parameters())
        for register in (parameter.register_hook, parameter.register_post_accumulate_grad_hook):
            handle = register(lambda _: None) if dist.get_rank() == 1 else None
            with pytest.raises(sp.InputError, match=r"1\.norm\.weight has a gradient hook"):
                pair.parallel.step(X, Y)
            if handle:
                handle.remove()

        with pytest.raises(sp.InputError, match=r"Assigning to \.data.*copy_"):
            parameter.data = parameter.data * 2
        with torch.no_grad():
            for each in (*pair.parallel.parameters(), *pair.reference.parameters()):
                each.copy_(each * 0.5)
        pair.step(X, Y)

        head, pair.model[1].down = pair.model[1].down, nn.Linear(16, 8)
        with pytest.raises(sp.InputError, match=r"1\.down\.weight was added to the model, removed or replaced"):
            pair.parallel.step(X, Y)
        pair.model[1].down = head.requires_grad_(False)
        with pytest.raises(sp.InputError, match=r"requires_grad of 1\.down\.weight has changed"):
            pair.parallel.step(X, Y)
        head.requires_grad_(True)
        pair.step(X, Y)

    ranks(2).run(case)


def test_gradients_that_would_be_lost_are_refused(ranks):
    def sharing():
        model = mlp(2)
        model[1].up.weight = nn.Parameter(model[0].down.weight.data.T)
        return model

    def case():
        pair, encoder = regression(DATA), nn.Linear(8, 8)
        nn.init.eye_(encoder.weight), nn.init.zeros_(encoder.bias)
        with pytest.raises(sp.InputError, match=r"requires a gradient.*detach"):
            pair.parallel.step(encoder(X), Y)
        pair.step(encoder(X).detach(), Y)
        with pytest.raises(
            sp.InputError, match=r"0\.down\.weight and 1\.up\.weight are two tensors in the same memory"
        ):
            regression(DATA, sharing)

    ranks(2).run(case)


def test_weights_that_lie_side_by_side_in_one_buffer_are_not_shared(ranks):
    def flattened():
        model = mlp(2)
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()).detach(), model.parameters())
        return model

    ranks(2).run(lambda: regression(DATA, flattened).step(X, Y))


@pytest.mark.parametrize("frozen", [long(False), True])
def test_all_stages_skip_an_update_when_one_overflows(ranks, frozen):
    def build():
        """The last stage's gradient overflows at a large scale. What it sends back stays small."""
        first, last = Layer().requires_grad_(not frozen), nn.Linear(8, 8)
        gain = nn.Parameter(torch.tensor(1e-3))
        return Calling(lambda m, x: m.last(m.first(x)).mean() * 1e-2 + m.gain * 30, first=first, last=last, gain=gain)

    def case():
        layout, policy = Layout(cuts=["last"], microbatches=2, schedule="1f1b"), MixedPrecisionPolicy(torch.float16)
        parallel = Pair(build, X, layout, mp_policy=policy).parallel
        optimizer, scaler = torch.optim.SGD(parallel.parameters(), 0.1), torch.amp.GradScaler("cpu", 2.0**14)
        history = []
        for _ in range(4):
            before = [p.detach().clone() for p in whole_parameters(parallel).values()]
            parallel.step(X, scale=scaler.scale(torch.ones(())))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            after = list(whole_parameters(parallel).values())
            assert all(p.isfinite().all() for p in after)
            history.append((scaler.get_scale(), not all(map(torch.equal, before, after))))
        return history

    first, last = ranks(2).run(case)
    assert last == [(2.0**13, False), (2.0**12, False), (2.0**12, True), (2.0**12, True)]
    assert first == [(scale, updates and not frozen) for scale, updates in last]


def test_a_stage_without_weights_can_have_an_optimizer(ranks, tmp_path):
    def case():
        pair = regression(PIPELINE, lambda: nn.Sequential(Layer(), nn.Sequential(nn.Tanh(), nn.Softplus())))
        optimizers = [torch.optim.AdamW(model.parameters(), eps=1e-3) for model in (pair.parallel, pair.reference)]
        for _ in range(2):
            pair.step(X, Y)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            pair.parallel.save_checkpoint(tmp_path, optimizers[0])
            pair.parallel.load_checkpoint(tmp_path, optimizers[0])
        pair.assert_same_weights()

    ranks(2).run(case)


def test_copies_on_the_model_axis_get_the_same_gradient_even_if_kernels_round_differently(ranks):
    class Rounding(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * (1 + 1e-6 * dist.get_rank())

    def build():
        return Calling(lambda m, x: Rounding.apply(m.layer(x)), layer=Layer())

    def case():
        pair = regression(Layout(tp=2, microbatches=1), build)
        assert set(pair.parallel.plan.stages[0].parameters.values()) == {None}
        pair.step(X, Y)
        return [parameter.grad.to_local() for parameter in pair.parallel.parameters()]

    torch.testing.assert_close(*ranks(2).run(case), rtol=0, atol=0)
