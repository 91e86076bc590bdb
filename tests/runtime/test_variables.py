"""One graph serves all values of what changes at every step, but only where that is sound."""

import enum
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from stageplan import Layout
from tests.support.compare import Pair, counting_captures, no_warnings
from tests.support.marks import few_by_default
from tests.support.models import Calling, Layer, randn

pytestmark = pytest.mark.own_captures
X = randn(4, 8)


class Phase(enum.Enum):
    WARM, MAIN, LATE, LAST = range(4)


class Level(enum.IntEnum):
    LOW, MIDDLE, HIGH, TOP = range(4)


def follow(use, values, layout=None):
    """Steps with each value in turn, beside one process. Returns the number of captures."""

    def build():
        model = Calling(lambda m, x: use(m, m.last(m.first(x))).square().mean(), first=Layer(), last=Layer())
        model.value, model.other = values[0], 1.0
        return model

    pair = Pair(build, X, layout)
    with counting_captures() as captures:
        for at, value in enumerate(values):
            pair.change(lambda model, value=value, at=at: vars(model).update(value=value, note=f"step {at}"))
            pair.step(X)
    return captures.call_count


def in_place(m, y):
    alias = y = y.clone()
    y *= m.value
    return alias


def swallowing(m, y):
    try:
        return y * {4: 3.0}[m.value]
    except Exception:
        return y


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * {1.0: 3.0}.get(ctx.factor, ctx.factor), None


ARITHMETIC = {
    "formulas": lambda m, y: (1 - 0.9**m.value) * y / (m.value // 2 + 1) + (-m.value % 3) - abs(m.value) ** 0.5,
    "in place": in_place,
    "bounds": lambda m, y: torch.where(y > m.value / 10, y.clamp(max=m.value / 5), m.value / 2),
    "a scalar loss": lambda m, y: y.mean() * m.value + torch.tensor(m.value) / 2,
    "asked for its type": lambda m, y: y * m.value if isinstance(m.value, int) else y,
    "inside a function of torch's": lambda m, y: y + functional.gumbel_softmax(0 * y[:, :1], tau=m.value),
    "for a Function": lambda m, y: Reversed.apply(y, m.value / 4),
    "integers": lambda m, y: y * (torch.arange(8) < m.value) + torch.arange(8) / m.value,
}
BRANCHES = {
    "a set": (lambda m, y: 2 * y if m.value in {4, 5} else y, range(7)),
    "a power of integers": (lambda m, y: y * 2 ** -(m.value // 4), range(6)),
    "an enum": (lambda m, y: 2 * y if m.value is Phase.LAST else y, list(Phase)),
    "an enum of integers": (lambda m, y: 2 * y if m.value is Level.TOP else y, list(Level)),
    "a dict": (lambda m, y: y * {4: 0.5}.get(m.value, 1), range(6)),
    "an error that is caught": (swallowing, range(6)),
    "a type and a set": (lambda m, y: 2 * y if isinstance(m.value, int) and m.value in {4} else y, range(6)),
    "a default": (lambda m, y: 2 * y if getattr(m, "value", None) is str else y, [int, float, bool, bytes, str]),
    "a size": (lambda m, y: y[:, : m.value], range(1, 6)),
    "a long sum": (lambda m, y: y * sum([m.value / 600] * 600), range(1, 6)),
    "NumPy": (lambda m, y: y * np.cos(m.value), [0.1, 0.2, 0.3, 0.4]),
}


@pytest.mark.parametrize("name", few_by_default(ARITHMETIC, "formulas"))
def test_a_number_that_only_arithmetic_uses_needs_no_more_captures(ranks, name):
    def case():
        with no_warnings():
            assert follow(ARITHMETIC[name], range(1, 8), Layout(cuts=["last"], microbatches=2)) == 3

    ranks(2).run(case)


@pytest.mark.parametrize("name", few_by_default(BRANCHES, "a set"))
def test_any_other_use_gets_a_graph_for_each_value(ranks, name):
    def case():
        use, values = BRANCHES[name]
        with pytest.warns(UserWarning, match=r"model\.value keeps changing") as caught:
            assert follow(use, values) == len(values)
        assert len(caught) == 1

    ranks(1).run(case)


def test_a_branch_on_one_variable_leaves_the_others_free(ranks):
    def case():
        state = types.SimpleNamespace(epoch=0, beta=np.float64(1), log=[])

        def loss_fn(output, _):
            return output.square().mean() * state.beta * (2 if state.epoch in {2} else 1)

        pair = Pair(lambda: nn.Linear(8, 8), X, loss_fn=loss_fn)
        with counting_captures() as captures:
            for step in range(8):
                state.epoch, state.beta = min(step, 3), np.float64(1 + step)
                pair.step(X)
        assert captures.call_count == 3

    ranks(1).run(case)


def test_a_number_that_is_compared_gets_a_graph_for_each_outcome(ranks):
    def warming_up(m, y):
        return y * min(1, m.value / 6) * (2 if m.value % 4 == 0 else 1)

    def case():
        assert follow(warming_up, range(1, 20)) == 3 + 3

    ranks(1).run(case)


@pytest.mark.long
def test_a_number_that_one_rank_prints_is_a_variable_on_none(ranks):
    def printing(m, y):
        return y * m.value if dist.get_rank() or f"{m.value:.1f}" else None

    ranks(2).run(follow, printing, [0.1, 0.2, 0.3, 0.4], Layout(dp=2))
