"""What an eager region does only rarely, or cannot do rightly, gives one process's result or an error."""

import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import stageplan as sp
from tests.support.eager import Part, between_layers, mse, pair_of, rows
from tests.support.marks import few_by_default, long
from tests.support.models import Calling, Layer, fast_links, randn


class Centring(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(8))

    def forward(self, output, _):
        if output.isfinite().all():
            self.centre.lerp_(output.detach().mean(0), 0.5)
        return (output - self.centre).square().mean()


def test_a_loss_that_writes_its_own_buffer_is_refused_and_keeps_it():
    with pytest.raises(sp.CaptureError, match=r"changes loss_fn\.centre in place"):
        sp.Planner(Layer(), randn(4, 8), loss_fn=(loss := Centring()))
    assert not loss.centre.any()


def skipping(part, x):
    return x if x.abs().max() < 1e4 else part.linear(x)


def noting_in_a_dict(part, x):
    if x.abs().max() > 1e4:
        part.notes["scale"] = 1e-5
    return part.linear(x)


def flagging(part, x):
    if x.abs().max() > 1e4:
        part.flag = True
    return part.linear(x)


def recurring(m, x):
    return m.gru(x if x.isfinite().all() else -x)[0]


def with_part(forward, part):
    return lambda: Calling(lambda m, x: forward(m, m.first(x)), first=nn.Linear(8, 8), part=part())


ENTANGLED = {
    "an alias that is written": with_part(lambda m, x: m.part(x).relu_() + x, lambda: Part(skipping)),
    "a dict": with_part(
        lambda m, x: m.part(x) * m.part.notes["scale"], lambda: Part(noting_in_a_dict, notes={"scale": 1})
    ),
    "a flag": with_part(lambda m, x: m.part(x) * (1e-5 if hasattr(m.part, "flag") else 1), lambda: Part(flagging)),
    "a list of weights": lambda: Calling(recurring, gru=nn.GRU(8, 8, batch_first=True)),
}


@pytest.mark.parametrize("case", few_by_default(ENTANGLED, "an alias that is written"))
def test_a_rare_branch_reaches_the_code_around_it(ranks, case):
    def run():
        pair, (x, y) = pair_of(ENTANGLED[case], sp.Layout(microbatches=1)), rows()
        pair.step(x, y)
        pair.step(x * 1e5, y)

    ranks(1).run(run)


def counting_outliers(part, x):
    part.calls += 1
    if part.calls == 5:
        part.gain /= 2
    if count := int((x.abs().amax((1, 2)) > 1e4).sum()):
        part.outliers += count
    return part.linear(x) * part.gain


@pytest.mark.own_captures
def test_a_count_that_the_pieces_agree_on_by_chance_has_no_value(ranks):
    def run():
        pair = pair_of(lambda: Part(counting_outliers, calls=0, gain=1.0, outliers=0), sp.Layout(microbatches=2))
        (x, y), model = rows(), pair.model
        for _ in range(4):  # until one graph serves for every count of calls, and is not probed again
            pair.step(x, y)
        x[::4] *= 1e5
        pair.step(x, y)
        assert (model.calls, model.gain) == (5, 0.5)
        with pytest.raises(sp.CaptureError, match="outliers of an eager region has no value, since each piece"):
            model.outliers + 1

    ranks(1).run(run)


def with_own_generator(part, x):
    return part.linear(x) * part.generator.random() if x.isfinite().all() else x


def clamping_its_weight(part, x):
    if x.isfinite().all():
        part.linear.weight.data.clamp_(-0.1, 0.1)
    return part.linear(x)


def seeding(part, x):
    if x.isfinite().all():
        torch.manual_seed(3)
    return part.linear(x)


REFUSED = {
    "draws from": lambda: Part(with_own_generator, generator=random.Random(0)),
    "changes a parameter in place": lambda: Part(clamping_its_weight),
    "seeds torch's random numbers": lambda: Part(seeding),
    "use_reentrant=False": lambda: Part(lambda p, x: checkpoint(p.linear, x if x.sum() else -x, use_reentrant=True)),
    "on made-up weights it raises KeyError": lambda: Part(lambda part, x: {}[0] if x.isfinite().all() else x),
}


@pytest.mark.parametrize("why", REFUSED)
def test_what_cannot_be_kept_right_is_refused(why):
    with pytest.raises(sp.CaptureError, match=f"(?s)branches on a tensor's value.*Nor can Part run.*{why}"):
        sp.Planner(REFUSED[why](), randn(4, 8), loss_fn=lambda output, _: output.sum())


def halving_its_weight(part, x):
    if x.isnan().any():
        part.linear.weight.data.mul_(0.5)
    return part.linear(x)


SURPRISES = {
    "its result is None": lambda part, x: None if x.isnan().any() else part.linear(x),
    "it changes a parameter": halving_its_weight,
    "it writes to an argument": lambda part, x: part.linear(x.nan_to_num_() if x.isnan().any() else x),
}


@pytest.mark.parametrize("what", few_by_default(SURPRISES, "it changes a parameter"))
def test_a_rare_branch_that_cannot_be_kept_right_is_an_error(ranks, what):
    def run():
        model, (x, y) = nn.Sequential(nn.Linear(8, 8), Part(SURPRISES[what])), rows()
        parallel = sp.parallelize(model, x, target=y, loss_fn=mse)
        parallel.step(x, y)
        with pytest.raises(sp.RankFailure, match=f"1 runs as an eager region, and {what}"):
            parallel.step(x * torch.nan, y)

    ranks(1).run(run)


class Skips(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = between_layers(Layer())

    def forward(self, x, skips=None):
        return self.layers(x if skips is None else x + skips.pop())


class AroundSkips(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = Skips()


class TrunkPops(AroundSkips):
    def forward(self, x):
        skips = [x.sin(), x.cos() if x.isfinite().all() else x]
        y = self.trunk(x, skips)
        return y * skips.pop()


class LinePops(AroundSkips):
    def forward(self, x):
        gains = {"gain": 3.0 * x.sin() if x.isfinite().all() else x}
        y = gains.pop("gain", 1.0) * self.trunk(x)
        return y.tanh()


class Flagged(AroundSkips):
    def forward(self, x):
        is_large = bool(x.abs().min() > 5)
        y = self.trunk(x)
        return y.tanh() if is_large else y.sin()


@pytest.mark.long
@pytest.mark.parametrize("build", [TrunkPops, LinePops, Flagged])
def test_a_forward_that_cannot_be_resumed_safely_is_eager_as_a_whole(ranks, build):
    def run():
        pair, (x, y) = pair_of(build, sp.Layout(microbatches=1)), rows()
        pair.step(x, y)
        pair.step(x.abs() + 6, y)
        return [region.traced_child for region in pair.parallel.plan.eager]

    assert ranks(1).run(run) == [[None]]


def warming_up(part, x):
    return part.linear(x + part.factor * x.roll(1, 0) if x.isfinite().all() else x)


def centring_later(part, x):
    return part.linear(x - x.mean(0) if part.factor > 2 else x)


@pytest.mark.parametrize(("function", "start"), [(warming_up, 0.0), long(centring_later, 0)])
def test_rows_that_a_buffer_may_let_interact_later_are_kept_together(function, start):
    x, y = rows()
    planner = sp.Planner(between_layers(Part(function, factor=torch.tensor(start))), x, y, mse)
    with pytest.raises(sp.LayoutError, match="rows of a batch interact"):
        planner.search(fast_links(1), sp.Layout(microbatches=2))
