"""Operators that hide what they do: custom Functions, library operators, recurrent cells and autocast's casts."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import stageplan as sp
from stageplan import Layout
from stageplan.torch_internals import local
from tests.support.compare import Pair, assert_near, matches, whole_gradients
from tests.support.marks import few_by_default, long
from tests.support.models import Calling, fast_links, randn

X, Y = randn(8, 8), randn(8, 8, seed=2)
MSE = {"target": Y, "loss_fn": functional.mse_loss}


def scaling_the_gradient(factor):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return x.clone()

        @staticmethod
        def backward(_, gradient):
            return factor * gradient

    return Scaled.apply


def test_functions_of_one_name_are_told_apart(ranks):
    def layer(factor):
        apply = scaling_the_gradient(factor)
        return Calling(lambda m, x: apply(m.linear(x)).tanh(), linear=nn.Linear(8, 8))

    ranks(2).run(lambda: matches(lambda: nn.Sequential(*map(layer, (8, 4, 2, 1, 8))), X, Layout(dp=2), **MSE))


@pytest.mark.parametrize(
    "write", [lambda s: s.mul_(2), long(lambda s: s.data.add_(1)), long(lambda s: s.__setitem__(0, 3))]
)
def test_a_function_that_writes_an_input_runs_eagerly(ranks, write):
    class Tracking(torch.autograd.Function):
        @staticmethod
        def forward(_, x, scale):
            write(scale)
            return x * scale

        @staticmethod
        def backward(_, gradient):
            return gradient, None

    def build():
        return Calling(lambda m, x: Tracking.apply(m.linear(x), m.scale), linear=nn.Linear(8, 8), scale=torch.ones(8))

    def case():
        pair = Pair(build, X, Layout(dp=2, microbatches=2, recompute="full"), **MSE)
        for _ in range(2):
            pair.step(X, Y)
            pair.assert_same_buffers()

    ranks(2).run(case)


class Affine(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, bias):
        context.save_for_backward(x, weight)
        return (x @ weight).add_(bias)

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient @ weight.T, x.flatten(0, 1).T @ gradient.flatten(0, 1), gradient.sum((0, 1))


def masked_attention(model, x):
    heads = model.linear(x).view(-1, 1, 4, 2)
    return functional.scaled_dot_product_attention(heads, heads, heads, model.bias).flatten(1).sin()


@pytest.mark.parametrize(
    "build",
    [
        lambda: Calling(lambda m, x: m.cell(-x, m.cell(x)), cell=nn.GRUCell(8, 8)),
        long(lambda: Calling(lambda m, x: m.cell(-x, m.cell(x))[0], cell=nn.LSTMCell(8, 8))),
        lambda: Calling(
            lambda m, x: Affine.apply(torch.stack([x, -x], 1), m.a.weight, m.a.bias).sin().mean(1), a=nn.Linear(8, 8)
        ),
        long(lambda: Calling(masked_attention, linear=nn.Linear(8, 8), bias=nn.Parameter(randn(4, 4)))),
    ],
    ids=["GRU", "LSTM", "Function", "attention"],
)
def test_selective_recomputation_keeps_no_product_that_is_overwritten(ranks, build):
    ranks(2).run(lambda: matches(build, X, Layout(tp=2, microbatches=1, recompute="selective"), **MSE))


def test_selective_recomputation_repeats_no_product(ranks):
    def products(recompute):
        model = Calling(lambda m, x: (m.a(x).sin() @ x.T).sin().sum(), a=nn.Linear(8, 8, bias=False))
        parallel = sp.parallelize(model, X, layout=Layout(microbatches=1, recompute=recompute))
        with torch.profiler.profile() as profile:
            parallel.step(X)
        return sum(event.name == "aten::resolve_conj" for event in profile.events())  # a product's kernel calls it

    plain, selective, full = (ranks(1).run(products, level)[0] for level in ("none", "selective", "full"))
    assert plain == selective < full


class Dropout(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(mask := torch.rand_like(x) > 0.5)
        return x * mask

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0]


def library_mask(x):
    """An operator cannot be sent to a rank, so each defines it."""
    if not hasattr(torch.ops.tests, "mask"):
        mask = torch.library.custom_op("tests::mask", mutates_args=(), schema="(Tensor x) -> Tensor")(
            lambda x: (torch.rand_like(x) > 0.5).to(x.dtype)
        )
        mask.register_fake(lambda x: torch.empty_like(x))
    return torch.ops.tests.mask(x.detach())


DROPS = {
    "Function": lambda x: Dropout.apply(x),
    "library": lambda x: x * library_mask(x),
    "randint_like": lambda x: x * torch.randint_like(x, 2),
}


@pytest.mark.parametrize("recompute", [long("none"), "full"])
@pytest.mark.parametrize("kind", few_by_default(DROPS, "Function", "library"))
def test_hidden_draws_are_seeded(ranks, kind, recompute):
    def case():
        torch.manual_seed(dist.get_rank())
        library_mask(torch.ones(1))
        model = Calling(lambda m, x: DROPS[kind](x * m.weight).sum(), weight=nn.Parameter(torch.ones(64)))
        layout, x = Layout(tp=2, microbatches=1, recompute=recompute, shard={"weight": None}), torch.ones(4, 64)
        parallel, gradients = sp.parallelize(model, x, layout=layout), []
        for _ in range(2):
            loss = parallel.step(x)
            gradients.append(local(next(parallel.parameters()).grad))
            assert loss == gradients[-1].sum()  # backward used the forward's mask
            parallel.zero_grad()
        return torch.stack(gradients)

    first, second = ranks(2).run(case)
    assert torch.equal(first, second)
    assert not torch.equal(*first)


class NoisyGradient(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return gradient + torch.rand_like(gradient).sort().values


def test_a_backward_that_draws_is_equal_on_replicas_after_a_split_draw(ranks):
    def forward(model, x):
        return functional.dropout(x * NoisyGradient.apply(model.whole) * model.split, 0.5).sum()

    def case():
        model = Calling(forward, whole=nn.Parameter(torch.ones(256)), split=nn.Parameter(torch.ones(256)))
        layout, x = Layout(tp=2, microbatches=1, shard={"whole": None, "split": 0}), torch.ones(64, 256)
        parallel = sp.parallelize(model, x, layout=layout, cluster=fast_links(2))
        parallel.step(x)
        return local(dict(parallel.named_parameters())["whole"].grad)

    assert torch.equal(*ranks(2).run(case))


def halved(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return model.linear(x).float().tanh()


@pytest.mark.parametrize("zero", [long(1), long(2), 3])
def test_autocast_keeps_no_cast_of_a_weight(ranks, zero):
    """The reference runs the same pieces, so it rounds alike."""

    def build():
        return nn.Sequential(*(Calling(halved, linear=nn.Linear(8, 8, bias=False)) for _ in range(3)))

    def case():
        pair = Pair(build, X, Layout(dp=2, zero=zero, microbatches=2), **MSE)
        optimizers = [torch.optim.SGD(each.parameters(), lr=1) for each in (pair.parallel, pair.reference)]
        with torch.autocast("cpu", torch.bfloat16):  # its cache lasts as long as it does
            found = []
            for _ in range(2):
                pair.parallel.step(X, Y)
                found.append(whole_gradients(pair.parallel))
                optimizers[0].step()
                optimizers[0].zero_grad()
        for gradients in found:
            for x, y in zip(X.chunk(4), Y.chunk(4)):
                (functional.mse_loss(pair.reference(x), y) / 4).backward()
            for name, parameter in pair.reference.named_parameters():
                assert_near(gradients[name], parameter.grad, name)
            optimizers[1].step()
            optimizers[1].zero_grad()

    ranks(2).run(case)


class DoubledInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone().mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


@pytest.mark.parametrize("recompute", ["none", pytest.param("selective", marks=pytest.mark.long)])
def test_a_compiled_function_that_ends_in_place_keeps_its_gradient(ranks, recompute):
    def build():
        return Calling(
            lambda m, x: m.b(DoubledInPlace.apply(m.a(x))).square().mean(), a=nn.Linear(8, 8), b=nn.Linear(8, 8)
        )

    def case():
        with torch.compiler.set_stance(force_backend="aot_eager"):
            Pair(build, x := randn(4, 8), sp.Layout(microbatches=1, recompute=recompute), compile=True).step(x)

    ranks(1).run(case)
