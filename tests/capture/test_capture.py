"""What export would get wrong in silence is kept right, or refused with the user's line."""

import copy
import functools
import inspect
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import stageplan as sp
from stageplan import Layout
from tests.support.compare import Pair, matches
from tests.support.graphs import captured, names
from tests.support.marks import long
from tests.support.models import Calling, Layer, fast_links, gpt2, llama, randn, tokens

X = randn(4, 6, 8)


def around(function):
    """A model with `function` between two layers."""
    return lambda: Calling(
        lambda m, x: m.second(function(m, m.first(x))).square().mean(), first=Layer(), second=Layer()
    )


def functions():
    """Made on each rank, as a user's module would be imported there."""

    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, strength):
            ctx.strength = strength
            return x.view_as(x)

        @staticmethod
        def backward(ctx, gradient):
            return -ctx.strength * gradient, None

    class RoundAndClip(torch.autograd.Function):
        """Its backward is not linear, so it must never be given a partial gradient."""

        @staticmethod
        def forward(x, scale=4):
            return (x * scale).round() / scale, x > 0

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.mark_non_differentiable(output[1])

        @staticmethod
        def backward(ctx, gradient, _):
            return gradient.clamp(-2e-3, 2e-3), None

    return Reverse.apply, RoundAndClip.apply


@pytest.mark.parametrize(
    "pins", [long({"pp": 2, "tp": 2}), {"dp": 2, "tp": 2, "zero": 3, "recompute": "full"}], ids=str
)
def test_custom_functions_keep_their_backward(ranks, pins):
    def case():
        reverse, round_and_clip = functions()
        build = around(lambda _, x: torch.where(*round_and_clip(reverse(x, 0.5))[::-1], x))
        matches(build, X, Layout(microbatches=2, split_weights=True, **pins), cluster=fast_links(4))

    ranks(4).run(case)


def test_a_function_whose_backward_mixes_rows_is_reported():
    class Normalise(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: gradient / gradient.norm())

    assert names(captured(around(lambda _, x: Normalise.apply(x))(), X).whole_batch.joined) == ["Normalise.apply"]


@pytest.mark.parametrize("region", [torch.no_grad, long(torch.enable_grad)])
def test_a_function_that_switches_gradients_leaves_them_on_after_it(region):
    class Squash(torch.autograd.Function):
        backward = staticmethod(lambda ctx, gradient: gradient)

        @staticmethod
        def forward(ctx, x):
            with region():
                return x.detach().tanh()

    assert "detach" not in names(captured(around(lambda _, x: Squash.apply(x))(), X).graph.operators)


def test_a_parametrization_for_one_call_leaves_the_parameter_trained():
    def forward(m, x):
        parametrize.register_parametrization(m.linear, "weight", nn.Tanh())
        loss = m.linear(x).sum()
        parametrize.remove_parametrizations(m.linear, "weight", leave_parametrized=False)
        return loss

    graph = captured(Calling(forward, linear=nn.Linear(8, 8)), X).graph
    assert names(graph.consumers[graph.parameters["linear.weight"]]) == ["tanh"]


def writes_to_views(_, x):
    x = x.clone()
    early = x[:, 1]
    x[:, :2] *= 2
    x.transpose(1, 2)[:, 0].add_(x[..., 3].sin().detach())
    x.view(x.shape[0], -1)[:, 5] = 0.5
    x.narrow(-1, 4, 4).copy_(x[..., :4].detach() * 3)
    return F.relu(x, inplace=True) + early[:, None]


def regions(model, x):
    with torch.no_grad():
        teacher = model.second(x)
        teacher.mul_(2)
    return x * teacher + x.data


def casts_to_its_own_dtype(model, x):
    with torch.no_grad():
        gate = x.float().contiguous().sigmoid()
    return model.first(x) * gate


def low_precision_region(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        signs = F.linear(x.detach().sign(), model.first.up.weight.detach().sign()) / 7
    return x + signs[..., :8]


def infers(model, x):
    with torch.inference_mode():
        teacher = model.second(x)
    return x + teacher


def freezes_for_a_while(model, x):
    model.second.requires_grad_(False)
    x = model.second(x)
    model.second.requires_grad_(True)
    return x


def fills_by_mask(_, x):
    x = x.clone()
    x[x[..., 0] > 0] = 0.5
    return x


def fills_a_blank(first_end, _, x):
    blank = x.new_zeros(x.shape)
    blank[..., 5:] = x[..., :1].sin()
    blank[..., :first_end].copy_(x[..., 8 - first_end :])
    return blank


@pytest.mark.parametrize("first_end", [4, 5, 6])
def test_parts_that_fill_a_blank_exactly_are_joined_without_it(first_end):
    found = names(captured(around(functools.partial(fills_a_blank, first_end))(), X).graph.operators)
    assert ("cat" in found, "slice_scatter" in found) == (first_end == 5, first_end != 5)


KEPT = {
    "a blank that is filled": functools.partial(fills_a_blank, 5),
    "inference mode": infers,
    "frozen for a while": freezes_for_a_while,
    "fill by mask": fills_by_mask,
    "in-place": writes_to_views,
    "no_grad and .data": regions,
    "a cast under no_grad that changes nothing": casts_to_its_own_dtype,
    "autocast": low_precision_region,
    "checkpoint": lambda model, x: checkpoint(model.first, x, use_reentrant=False),
    "layer drop of 0": lambda model, x: x if torch.rand([]) < 0.0 else model.first(x),
}


@pytest.mark.parametrize("name", KEPT)
def test_matches_one_process(ranks, name):
    def case():
        matches(around(KEPT[name]), X, Layout(tp=2, microbatches=2), cluster=fast_links(2))

    ranks(2).run(case)


def test_forward_hooks_are_traced_through(ranks):
    def build():
        model = around(lambda _, x: x)()
        model.first.register_forward_hook(lambda module, inputs, output: output.tanh())
        return model

    ranks(1).run(matches, build, X)


def hooks_a_tensor(_, x):
    x.register_hook(lambda gradient: -gradient)
    return x


def branches(_, x):
    return x if x.sum() > 0 else -x


def masks(_, x):
    return x * x[x > 0].median()


def counts_rows(_, x):
    return x / len(x)


def leaves_torch(_, x):
    return x * float(x.detach().numpy().sum())


def differentiates(_, x):
    return torch.autograd.grad(x.sum(), x, create_graph=True)[0]


def writes_a_parameter(model, x):
    model.first.up.bias.data.mul_(0.5)
    return x


def hides_a_write(_, x):
    x = x.clone()
    x.data.round_()
    return x


def assigns_data(_, x):
    x.data = x.data.sign()
    return x


@pytest.mark.parametrize("function", [hooks_a_tensor, branches, long(masks), long(counts_rows), long(leaves_torch)])
def test_what_cannot_be_traced_is_run(ranks, function):
    assert all(plan.eager for plan in ranks(2).run(matches, around(function), X, Layout(dp=2)))


LOOSE = torch.ones(8, requires_grad=True)
REFUSED = {
    assigns_data: ("behind autograd's back", False),
    (lambda model, x: model.second.requires_grad_(False)(x)): ("freezes or unfreezes", False),
    differentiates: ("backward pass inside", True),
    writes_a_parameter: ("changes first.up.bias in place", False),
    hides_a_write: ("behind autograd's back", False),
    (lambda model, x: checkpoint(model.first, x, use_reentrant=True)): ("use_reentrant=False", False),
    (lambda _, x: x * LOOSE): ("not one of the model's parameters", False),
}


@pytest.mark.parametrize("function", REFUSED, ids=lambda function: function.__name__)
def test_refusals_give_a_remedy_and_the_line(function):
    message, names_the_line = REFUSED[function]
    with pytest.raises(sp.CaptureError, match=f"(?s){message}") as caught:
        sp.Planner(around(function)(), X)
    if names_the_line:
        line = inspect.getsourcelines(function)[1] + 1
        assert f"test_capture.py:{line}" in str(caught.value)


@pytest.mark.parametrize(
    "hook",
    [
        lambda model: model.first.register_full_backward_hook(lambda *_: None),
        lambda model: model.first.register_full_backward_pre_hook(lambda *_: None),
        lambda model: model.first.up.weight.register_hook(lambda gradient: gradient),
    ],
)
def test_backward_hooks_are_refused(hook):
    model = around(lambda _, x: x)()
    hook(model)
    with pytest.raises(sp.CaptureError, match=r"'first.*backward hook.*autograd.Function"):
        sp.Planner(model, X)


def test_the_module_is_named():
    class Gate(nn.Module):
        def forward(self, x):
            return differentiates(self, x)

    with pytest.raises(sp.CaptureError, match=r"in module '1' \(Gate\)"):
        sp.Planner(nn.Sequential(Layer(), Gate()), X, loss_fn=lambda output, _: output.mean())


def test_a_missing_or_constant_loss_is_explained():
    with pytest.raises(sp.CaptureError, match="Pass its labels"):
        sp.Planner(llama(1), {"input_ids": tokens()["input_ids"]})
    with pytest.raises(sp.CaptureError, match="must return a scalar"):
        sp.Planner(Layer(), X, loss_fn=lambda output, _: output)
    with pytest.raises(sp.CaptureError, match="no trainable parameter"):
        sp.Planner(Layer(), X, loss_fn=lambda output, _: output.detach().mean())


@pytest.mark.own_captures
def test_capture_leaves_the_model_as_it_was():
    model = gpt2(1).eval()
    before, parameters = copy.deepcopy(model.state_dict()), list(model.parameters())
    sp.Planner(model, tokens())
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.config.use_cache
    assert not any(module.training for module in model.modules())


def test_a_function_on_a_weight_is_reported_only_if_its_backward_is_not_linear():
    reverse, round_and_clip = functions()

    def mixing(function):
        model = around(lambda model, x: x * function(model.first.norm.weight))()
        return names(captured(model, X).whole_batch.joined)

    assert mixing(lambda weight: reverse(weight, 2)) == []
    assert mixing(lambda weight: round_and_clip(weight)[0]) == ["RoundAndClip.apply"]


def test_state_that_the_model_carries_from_step_to_step(ranks):
    def centred(model, x):
        hidden = model.layer(x)
        loss = (hidden - model.centre).square().mean()
        model.centre = (model.centre + hidden.detach().mean((0, 1))) / 2
        return loss

    def with_buffer():
        return Calling(centred, layer=Layer(), centre=torch.zeros(8))

    def with_spectral_norm():
        return Calling(
            lambda m, x: m.layer(x).square().mean(), layer=nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        )

    def case():
        for build in (with_buffer, with_spectral_norm):
            pair = Pair(build, X, Layout(microbatches=1))
            for _ in range(3):
                pair.step(X)

    ranks(1).run(case)
    assert captured(with_buffer(), X).whole_batch.tallied == ("centre",)
    plain = Calling(centred, layer=Layer())
    plain.centre = torch.zeros(8)
    with pytest.raises(sp.CaptureError, match=r"^The forward pass uses and replaces model\.centre"):
        sp.Planner(plain, X)


def test_a_sparse_embedding_gets_its_gradient_dense(ranks):
    def case():
        model, ids = nn.Embedding(4, 2, sparse=True), torch.tensor([[1], [1]])
        parallel = sp.parallelize(model, ids, loss_fn=lambda output, _: output.sum(), layout=Layout(dp=2))
        parallel.step(ids)
        return next(parallel.parameters()).grad.full_tensor()[:, 0].tolist()

    assert ranks(2).run(case)[0] == [0, 2, 0, 0]


def test_a_function_that_is_defined_in_each_pass_is_refused():
    def reverse(_, x):
        class Reversed(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.clone())
            backward = staticmethod(lambda ctx, gradient: -gradient)

        return Reversed.apply(x)

    with pytest.raises(sp.CaptureError, match="Reversed is another class in each forward pass"):
        captured(around(reverse)(), X)


@pytest.mark.own_captures
def test_what_the_user_set_on_a_parameter_stays(ranks):
    def case():
        torch.manual_seed(0)
        model = around(lambda m, x: x * getattr(next(m.parameters()), "factor", 1.0))()
        next(model.parameters()).factor = 3.0
        expected = model(X).detach()
        parallel = sp.parallelize(model, X, layout=Layout(dp=2, zero=3))
        torch.testing.assert_close([parallel.step(X), parallel.evaluate(X)], [expected] * 2)
        assert next(parallel.parameters()).factor == 3

    ranks(2).run(case)


def l1_loss_hides_its_weight():
    """Some releases of torch do not show it to a trace."""

    class Spy(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return "weight" not in kwargs

    with Spy():
        return F.l1_loss(X, X, weight=X)


def test_the_weight_of_l1_loss_is_kept_also_where_a_trace_would_drop_it(ranks):
    options = {"target": X, "loss_fn": lambda output, x: F.l1_loss(output, x, weight=x.abs())}
    (plan,) = ranks(1).run(matches, Layer, X, **options)
    assert bool(plan.eager) == l1_loss_hides_its_weight()


def test_an_output_that_cannot_be_returned_is_named():
    with pytest.warns(UserWarning, match="holds a size"):
        captured(Calling(lambda m, x: (m.a(x), x.shape[0]), a=Layer()), X, mode="predict")
    with pytest.raises(sp.CaptureError, match="an instance of SimpleNamespace"):
        captured(Calling(lambda m, x: SimpleNamespace(logits=m.a(x)), a=Layer()), X, mode="predict")
