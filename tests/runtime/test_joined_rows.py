"""Where rows interact inside a model, the search offers only plans that give one process's results."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import stageplan as sp
from stageplan import Layout
from tests.support.compare import Pair, assert_near, assert_same_gradients, no_warnings, step_in_pieces
from tests.support.marks import few_by_default, matrix
from tests.support.models import Calling, Layer, randn

X = randn(7, 4, 8)


class Capped(nn.Module):
    """A router that drops the tokens for which their expert has no room, as in GShard (arXiv 2006.16668)."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(8, 4), nn.Parameter(torch.randn(4, 8, 8) / 3)

    def forward(self, x):
        tokens = x.flatten(0, 1)
        gate, choice = self.router(tokens).softmax(-1).max(-1)
        chosen = functional.one_hot(choice, 4)
        kept = chosen * (chosen.cumsum(0) <= tokens.shape[0] // 6)
        return x + torch.einsum("te,td,edf->tf", kept * gate[:, None], tokens, self.experts).view_as(x)


class Dispatching(Capped):
    """With a buffer for each expert, whose size follows from the batch's."""

    def forward(self, x):
        tokens, room = x.flatten(0, 1), x.shape[0] * x.shape[1] // 3
        gate, choice = self.router(tokens).softmax(-1).max(-1)
        chosen = functional.one_hot(choice, 4)
        slots = ((chosen.cumsum(0) * chosen - 1)[..., None] == torch.arange(room)).float()
        results = torch.einsum("tec,td->ecd", slots, tokens) @ self.experts
        return x + torch.einsum("tec,ecd->td", slots * gate[:, None, None], results.tanh()).view_as(x)


def sinkhorn(_, x):
    scores = x.transpose(0, 1).flatten(0, 1).exp()
    for _ in range(3):
        scores = scores / scores.sum(0, keepdim=True)
        scores = scores / scores.sum(1, keepdim=True)
    return x * scores.view(x.shape[1], -1, 8).transpose(0, 1)


def queueing(m, x):
    y = x + m.queue.clone().mean(0)
    m.queue.copy_(torch.cat([x.detach()[:, 0], m.queue])[:16])
    return y


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient / (gradient.norm() + 1e-3))


def batch_norm(**options):
    norm = nn.BatchNorm1d(4, **options)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    return norm


MIDDLES = {
    "batch norm": batch_norm,
    "batch norm without statistics": lambda: batch_norm(affine=False, track_running_stats=False),
    "batch norm of tokens": lambda: Calling(lambda m, x: m.norm(x.flatten(0, 1)).view_as(x), norm=nn.BatchNorm1d(8)),
    "batch norm, called twice": lambda: Calling(lambda m, x: m.norm(m.norm(x).tanh()), norm=batch_norm()),
    "instance norm that tracks": lambda: nn.InstanceNorm1d(4, track_running_stats=True),
    "a capacity": Capped,
    "buffers for the experts": Dispatching,
    "Sinkhorn steps": lambda: Calling(sinkhorn),
    "a spread": lambda: Calling(lambda _, x: (x - x.mean(0)) / x.std(0) / x.abs().max()),
    "a sort": lambda: Calling(lambda _, x: x + x[x[:, 0, 0].argsort()]),
    "attention among the rows": lambda: Calling(lambda _, x: ((x[:, 0] @ x[:, 1].T).softmax(1) @ x[:, 2])[:, None] + x),
    "a row's number": lambda: Calling(lambda _, x: x * (1 + torch.arange(x.shape[0]))[:, None, None]),
    "a queue": lambda: Calling(queueing, queue=torch.zeros(16, 8)),
    "a backward that sees all rows": lambda: Calling(lambda _, x: Clipped.apply(x)),
    "a backward that sees a whole gradient": lambda: Calling(
        lambda m, x: x * Clipped.apply(m.gain), gain=nn.Parameter(randn(8))
    ),
}
LAYOUTS = {
    "data": (2, Layout(dp=2, zero=3, recompute="full")),
    "three ranks": (3, Layout(dp=3)),
    "data and model": (4, Layout(dp=2, tp=2, split_weights=True)),
    "pipeline": (4, Layout(dp=2, cuts=["middle"], recompute="selective")),
    "unequal stages": (4, Layout(dp=[1, 2], cuts=["middle"])),
}


def around(middle):
    def build():
        forward = lambda m, x: m.last(m.middle(m.first(x))).square().mean()  # noqa: E731
        return Calling(forward, first=Layer(), middle=MIDDLES[middle](), last=Layer())

    return build


QUICK = [(name, "data") for name in ("instance norm that tracks", "a capacity", "Sinkhorn steps")]
QUICK += [("attention among the rows", "data"), ("a backward that sees all rows", "data")]
QUICK += [("batch norm", "data and model")]


@pytest.mark.parametrize(("middle", "layout"), matrix(MIDDLES, LAYOUTS, quick=QUICK))
def test_it_matches_also_where_ranks_have_filler_or_no_rows(ranks, middle, layout):
    def case():
        with no_warnings():
            pair = Pair(around(middle), X, LAYOUTS[layout][1])
        assert pair.parallel.plan.microbatches == 1
        for batch in (X, randn(2, 4, 8, seed=2)):
            pair.step(batch)
            pair.assert_same_buffers()

    ranks(LAYOUTS[layout][0]).run(case)


def test_ranks_may_load_their_own_rows_but_not_of_other_lengths(ranks):
    def case():
        pair = Pair(around("batch norm of tokens"), X, Layout(dp=2))
        for count in (5, 7):
            (expected := pair.reference(X)).backward()
            own = X.tensor_split([count])[pair.parallel.data_rank]
            assert_near(pair.parallel.step(own, local=True), expected.detach(), "the loss")
            assert_same_gradients(pair.parallel, pair.reference)
        pair.evaluate(X)
        with pytest.raises(sp.InputError, match=r"differ in length, and meet at `.*` in middle\.norm"):
            pair.parallel.step(X[:, : 2 + pair.parallel.data_rank], local=True)

    ranks(2).run(case)


@pytest.mark.parametrize("kind", few_by_default(["labels", "compiled", "context"], "labels"))
def test_labels_that_are_mixed_too_compiled_blocks_and_a_context_axis(ranks, kind):
    def forward(m, x, labels):
        hidden = m.first(x + 0.3 * x.roll(1, 0))
        logits = m.last(hidden - hidden.mean(0) / 2)
        labels = labels if kind == "context" else labels.roll(1, 0)  # their count would need all positions
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    def case():
        batch = X, (torch.arange(28).view(7, 4) % 8).where(X[..., 0] > -0.5, -100)
        layout = Layout(dp=2, cp=2 if kind == "context" else 1)
        pair = Pair(lambda: Calling(forward, first=Layer(), last=Layer()), batch, layout, compile=kind == "compiled")
        pair.step(batch)
        pair.step(tuple(each[:5] for each in batch))

    ranks(4 if kind == "context" else 2).run(case)


def test_pins_and_memory_that_leave_no_exact_plan_name_the_operator():
    planner, cluster = sp.Planner(around("batch norm")(), X), sp.Cluster.preset("cpu", 1, 2)
    with pytest.raises(sp.LayoutError, match=r"interact, or may, at `.*` in middle.*microbatches=1.*exact_loss=False"):
        planner.search(cluster, Layout(microbatches=2))
    small = cluster.model_copy(update={"device": cluster.device.model_copy(update={"memory_gib": 1e-6})})
    with pytest.raises(sp.NoPlanFits, match=r"in middle.*exact_loss=False"):
        planner.search(small)
    shardings = planner.search(cluster, Layout(dp=2)).stages[0].shardings
    assert any(each.kind == "all-reduce on the data axis" for sharding in shardings for each in sharding.collectives)


def test_a_batch_norm_that_is_unfrozen_later_is_refused_unless_pieces_may_stand_for_the_batch(ranks):
    def build():
        model = around("batch norm")()
        model.middle.eval()
        return model

    def case():
        batch, layout = randn(8, 4, 8), Layout(dp=2, microbatches=2)
        pair = Pair(build, batch, layout)
        pair.model.train()
        with pytest.raises(sp.LayoutError, match=r"plan has dp=2 and microbatches=2, but the rows.*in middle"):
            pair.parallel.step(batch)
        pair.model.middle.eval()
        pair.step(batch)
        with no_warnings():
            step_in_pieces(Pair(around("batch norm"), batch, layout, exact_loss=False), batch)

    ranks(2).run(case)
