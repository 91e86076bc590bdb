"""A user's rule for an operator of their own."""

import pytest
import torch
from torch import nn

import stageplan as sp
from stageplan.sharding.strategies import strategies
from tests.support.compare import Pair
from tests.support.marks import long
from tests.support.models import Calling, fast_links, randn, roughened

PATTERN = "... k, n k, n -> ... n"


def project():
    """Defined in the process that asks for it."""
    if not hasattr(torch.ops.tests, "project"):
        library = torch.library.custom_op("tests::project", mutates_args=())

        @library
        def _project(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, scale: float) -> torch.Tensor:
            return scale * x @ weight.T + bias

        def keep(ctx, inputs, output):
            ctx.save_for_backward(*inputs[:2])
            ctx.scale = inputs[3]

        def backward(ctx, dy):
            (x, weight), flat = ctx.saved_tensors, dy.flatten(0, -2)
            return ctx.scale * dy @ weight, ctx.scale * flat.T @ x.flatten(0, -2), flat.sum(0), None

        _project.register_fake(lambda x, weight, bias, scale: x.new_empty(*x.shape[:-1], weight.shape[0]))
        _project.register_autograd(backward, setup_context=keep)
    return torch.ops.tests.project


def arguments():
    return *(randn(*shape).double().requires_grad_() for shape in [(4, 8), (6, 8), (6,)]), 0.5


def test_the_checker_passes_a_right_rule():
    splits = sp.Rule(project(), PATTERN, added="bias").check(*arguments())
    assert splits == ["S0 R R -> S0", "S1 S1 P -> P", "R S0 S0 -> S1"]


@pytest.mark.parametrize(
    ("pattern", "added", "message"),
    [
        (PATTERN, None, "Wrong value of tests::project as S1 S1 R -> P"),
        ("... _, n k, n -> ... n", "bias", "does not hold"),
        ("... k, nk, n -> ... n", "bias", "'nk' does not fit the 2 dimensions of its weight"),
        ("... k, n k -> ... n", "bias", "a pattern for each of x, weight, bias"),
        (PATTERN, "offset", "added must be one of x, weight, bias"),
    ],
)
def test_a_wrong_rule_is_caught(pattern, added, message):
    with pytest.raises(sp.InputError, match=message):
        sp.Rule(project(), pattern, added=added).check(*arguments())


def test_a_check_that_could_not_fail_is_refused():
    x, *rest = arguments()
    with pytest.raises(sp.InputError, match="Dimension 0 of x has the size 1"):
        sp.Rule(project(), PATTERN).check(x[:1], *rest)
    with pytest.raises(sp.InputError, match="Dimension 0 of self has the size 1"):
        sp.Rule(torch.ops.aten.cumsum, "n _ -> n _").check(x[:1], 0)
    with pytest.raises(sp.InputError, match="Dimension 1 of self has the size 7"):
        sp.Rule(torch.ops.aten.repeat, "_ n -> _ n").check(x[:, :7], [1, 2])
    with pytest.raises(sp.InputError, match="require gradients"):
        sp.Rule(torch.ops.aten.sin, "... -> ...").check(x.detach())
    with pytest.raises(sp.InputError, match="random numbers"):
        sp.Rule(torch.ops.aten.bernoulli, "... -> ...").check(x.sigmoid())
    with pytest.raises(sp.InputError, match="one torch"):
        sp.Rule(print, "a -> a")


def test_a_rule_lets_the_model_axis_split_the_operator(ranks):
    def case(has_rule):
        operator = project()

        def forward(m, x):
            return operator(operator(x, m.a.weight, m.a.bias, 0.5).tanh(), m.b.weight, m.b.bias, 2.0).square().mean()

        def build():
            return roughened(Calling(forward, a=nn.Linear(8, 6), b=nn.Linear(6, 8)))

        rules = [sp.Rule(operator, PATTERN, added="bias")] * has_rule
        pair = Pair(build, randn(4, 8), sp.Layout(tp=2, microbatches=2, split_weights=True), rules=rules)
        pair.step(randn(4, 8))
        (stage,) = pair.parallel.plan.stages
        return any("S" in name for each in stage.shardings for name in each.strategies[:1])

    assert ranks(2).run(lambda: [case(True), case(False)])[0] == [True, False]


def test_a_backward_that_is_not_linear_never_gets_a_partial_gradient(ranks):
    def case():
        clipped = torch.library.custom_op("tests::clipped", torch.clone, mutates_args=(), schema="(Tensor x) -> Tensor")
        clipped.register_fake(torch.empty_like)
        clipped.register_autograd(lambda ctx, gradient: gradient.clamp(-0.01, 0.01))

        def build():
            return Calling(lambda m, x: m.b(clipped(m.a(x))).square().sum(), a=nn.Linear(8, 8), b=nn.Linear(8, 8))

        layout = sp.Layout(tp=2, microbatches=1, shard={"a.*": None, "b.weight": 0})
        pair = Pair(build, randn(4, 8), layout, cluster=fast_links(2))
        pair.step(randn(4, 8))
        (operator,) = [op for op in pair.parallel._runtime.programs.first.graph.operators if "clipped" in op.name]
        assert [strategy.name for strategy in strategies(operator, 2, None)] == ["I -> I"]

    ranks(2).run(case)


def running_mean(x, keep, gain=None):
    """Over dimension 1. Also gives each channel's last state."""
    state, states = torch.zeros_like(x[:, 0]), []
    for token in x.unbind(1):
        states.append(state := keep.sigmoid() * state + token)
    return torch.stack(states, 1) * (1 if gain is None else gain), state


class Recurrence(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.keep = nn.Parameter(torch.randn(width))

    def forward(self, x):
        return running_mean(x, self.keep)[0]


def around(middle, **members):
    def forward(model, x):
        return model.down(middle(model, model.up(x))).square().mean()

    return lambda: Calling(forward, up=nn.Linear(6, 8), down=nn.Linear(8, 6), **members)


def with_a_rule(kind):
    scale = 0.5

    def scaled(x):
        return torch.stack([token.tanh() * scale for token in x.unbind(1)], 1)

    if kind == "module":
        return around(lambda model, x: model.part(x), part=Recurrence()), sp.Rule(Recurrence, "b _ c, c -> b _ c")
    if kind == "closure":
        return around(lambda _, x: scaled(x)), sp.Rule(scaled, "b l c -> b l c")
    members = {"keep": nn.Parameter(randn(8)), "gain": nn.Parameter(randn(1, 8))}
    build = around(lambda model, x: running_mean(gain=model.gain, keep=model.keep, x=x)[0], **members)
    return build, sp.Rule(running_mean, "b _ c, c, _ c -> b _ c, b c")


def two_lengths(kind, **pins):
    build, rule = with_a_rule(kind)
    pair = Pair(build, randn(4, 5, 6), sp.Layout(**pins), rules=[rule], cluster=fast_links(2))
    pair.step(randn(4, 5, 6))
    pair.step(randn(3, 9, 6))
    plan = pair.parallel.plan
    return [region.reason for region in plan.eager], {
        name for name, dim in plan.stages[0].parameters.items() if dim == 0
    }


@pytest.mark.parametrize(
    ("kind", "weight"), [("module", "part.keep"), long("function", "keep"), long("closure", "up.bias")]
)
def test_a_function_or_a_module_with_a_rule_runs_on_parts(ranks, kind, weight):
    reasons, split = ranks(2).run(two_lengths, kind, tp=2, shard={"up.weight": 0, "down.weight": 1})[0]
    assert reasons == ["It has a rule"] and weight in split


@pytest.mark.long
@pytest.mark.parametrize("pins", [{"dp": 2, "microbatches": 2}, {"cp": 2}])
@pytest.mark.parametrize("kind", ["module", "function", "closure"])
def test_it_goes_with_the_other_axes(ranks, kind, pins):
    ranks(2).run(two_lengths, kind, **pins)


def test_rules_for_python_are_checked():
    x, keep = randn(4, 6, 8).requires_grad_(), randn(8).requires_grad_()
    assert sp.Rule(Recurrence, "b _ c, c -> b _ c").check(Recurrence(), x) == ["S0 R -> S0", "S2 S0 -> S2"]
    assert sp.Rule(running_mean, "b _ _, _ -> b _ _, b _").check(x, keep=keep) == ["S0 R -> S0 S0"]
    with pytest.raises(sp.InputError, match="does not hold"):
        sp.Rule(Recurrence, "b l _ -> b l _").check(Recurrence(), x)
    with pytest.raises(sp.InputError, match="needs a pattern for each of x, keep"):
        sp.Rule(running_mean, "b _ c -> b _ c, b c").check(x, keep)
