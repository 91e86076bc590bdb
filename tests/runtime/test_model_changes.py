"""What the loop changes between steps has the effect that it has in one process."""

import random
import sys
import types
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import stageplan as sp
from stageplan import Layout
from tests.support.compare import Pair, assert_near, counting_captures, no_warnings
from tests.support.models import Calling, Layer, llama, randn, roughened, tokens

pytestmark = pytest.mark.own_captures
X, CLASSES = randn(4, 8), torch.tensor([0, 3, 7, 3])
DATA, PIPELINE = Layout(dp=2, microbatches=2, zero=3), Layout(cuts=["last"], microbatches=2, schedule="1f1b")


class Tunable(nn.Module):
    offset = 0.0

    def __init__(self):
        super().__init__()
        self.first, self.dropout, self.act, self.last = nn.Linear(8, 8), nn.Dropout(0.0), nn.Tanh(), nn.Linear(8, 8)
        self.temperature, self.gains, self.options = 1.0, [1.0], {"squared": False}
        self.config, self.plain, self.array = types.SimpleNamespace(power=2), torch.ones(8), np.ones(8, np.float32)
        self.register_buffer("scale", torch.ones(8))

    def forward(self, x):
        x = self.first(x)
        x = self.act(x + self.dropout(x) + self.offset) * self.scale * self.plain * torch.from_numpy(self.array)
        for gain in self.gains:
            x = x * gain
        x = self.last(x * x if self.options["squared"] else x) / self.temperature
        return x.pow(self.config.power).mean()


def add_hook(model):
    model.handles = [model.first.register_forward_hook(lambda _, __, output: output.sin())]


CHANGES = [
    lambda model: setattr(model, "temperature", 3.0),
    lambda model: setattr(model.dropout, "p", 1.0),
    lambda model: model.dropout.eval(),
    lambda model: model.gains.append(2.0),
    lambda model: model.options.update(squared=True),
    lambda model: setattr(model.config, "power", 4),
    lambda model: setattr(model, "act", nn.Sigmoid()),
    lambda model: setattr(model, "offset", 0.5),
    lambda model: model.array.fill(0.5),
    add_hook,
    lambda model: model.handles.pop().remove(),
]


def test_attributes_containers_modes_and_hooks(ranks):
    def case():
        pair, losses = Pair(Tunable, X, PIPELINE), set()
        for change in CHANGES:
            pair.change(change)
            losses.add(float(pair.step(X)))
        assert len(losses) == len(CHANGES) - 2  # stopping the dropout and removing the hook lead back to earlier losses

    ranks(2).run(case)


def test_tensors_are_read_again_without_another_capture(ranks):
    def case():
        weights, teacher = torch.ones(8), nn.Linear(8, 8).requires_grad_(False)
        nn.init.eye_(teacher.weight), nn.init.zeros_(teacher.bias)

        def loss_fn(output, target):
            classes, x = target
            return functional.cross_entropy(output, classes, weights) + functional.mse_loss(output, teacher(x))

        def build():
            model = Calling(lambda m, x: m.layer(x) * m.scale * m.plain, layer=Layer(), scale=torch.ones(8))
            model.plain = torch.ones(8)
            return model

        pair = Pair(build, X, DATA, target=(CLASSES, X), loss_fn=loss_fn)
        with counting_captures() as captures:
            for change in (
                lambda model: model.scale.fill_(2),
                lambda model: model.plain.fill_(0.5),
                lambda model: setattr(model, "scale", randn(8)),
                lambda model: setattr(model, "plain", randn(8, seed=2)),
                lambda _: weights[3].add_(2),
                lambda _: teacher.weight.mul_(0.5),
            ):
                pair.change(change)
                pair.step(X, (CLASSES, X))
        assert captures.call_count == 0

    ranks(2).run(case)


def test_a_tensor_whose_value_python_has_read_is_followed_too(ranks):
    def build():
        model = Calling(lambda m, x: (m.layer(x)[:, : int(m.width)] * m.gain.item()).square().mean(), layer=Layer())
        model.width, model.gain = torch.tensor(8), torch.tensor(1.0)
        return model

    def case():
        pair = Pair(build, X, DATA)
        for change in (lambda model: model.width.fill_(3), lambda model: model.gain.mul_(2)):
            pair.change(change)
            pair.step(X)

    ranks(2).run(case)


@pytest.mark.long
def test_switching_an_adapter_off_and_on_captures_each_state_once(ranks):
    def build():
        return roughened(peft.get_peft_model(llama(1), peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"])))

    def case():
        pair = Pair(build, tokens(), Layout(dp=2, microbatches=1, zero=3))
        with counting_captures() as captures:
            for _ in range(3):
                with pair.model.disable_adapter(), pair.reference.disable_adapter():
                    without = pair.evaluate(tokens())
                assert abs(pair.step(tokens()) - without) > 1e-5
        assert captures.call_count <= 2  # peft's flags are not quite what they were at first

    ranks(2).run(case)


def test_a_number_that_changes_at_every_step_becomes_an_input_of_the_graph(ranks):
    def case():
        state = types.SimpleNamespace(beta=0.0)
        pair = Pair(Tunable, X, PIPELINE, loss_fn=lambda loss, _: loss + state.beta * loss)
        with counting_captures() as captures, no_warnings():
            for step in range(8):
                pair.change(lambda model, step=step: vars(model).update(temperature=1 + step / 4, note=f"step {step}"))
                state.beta = step / 10
                pair.step(X)
        assert captures.call_count <= 3

    ranks(2).run(case)


def test_a_number_that_keeps_changing_the_graph_gets_one_warning(ranks):
    def case():
        pair = Pair(Tunable, X, DATA)
        with pytest.warns(UserWarning, match=r"model\.gains keeps changing") as caught:
            for _ in range(5):
                pair.change(lambda model: model.gains.append(1.1))
                pair.step(X)
        assert len(caught) == 1

    ranks(2).run(case)


def test_ranks_that_change_the_model_differently_are_refused_and_can_go_on(ranks):
    def case():
        pair = Pair(Tunable, X, DATA)
        pair.model.temperature = 1.0 + dist.get_rank()
        with pytest.raises(sp.CaptureError, match="change them alike"):
            pair.parallel.step(X)
        pair.model.temperature = 1.0
        pair.model.scale.fill_(dist.get_rank())
        with pytest.raises(sp.InputError, match=r"different values in model\.scale"):
            pair.parallel.step(X)
        pair.change(lambda model: model.scale.fill_(3))
        pair.step(X)

    ranks(2).run(case)


def test_keywords_arrive_in_the_order_in_which_they_were_given(ranks):
    def build():
        return Calling(
            lambda m, **features: m.layer(torch.cat([*features.values()], 1)).square().mean(), layer=Layer(16)
        )

    def case():
        batch = {"user": X, "item": randn(4, 8, seed=2)}
        pair = Pair(build, batch, DATA)
        assert pair.step(batch) != pair.step(dict(reversed(batch.items())))

    ranks(2).run(case)


def test_a_forward_pass_that_keeps_its_own_records_gets_a_warning(ranks):
    def case():
        model, seen = Calling(lambda m, x: m.layer(x).mean(), layer=Layer()), []
        model.layer.register_forward_hook(lambda _, __, output: seen.append(output))
        with pytest.warns(UserWarning, match="stores a tensor in .*seen"):
            pair = Pair(lambda: model, X, DATA)
        with counting_captures() as captures:
            pair.parallel.step(X)
        assert captures.call_count == 0

    ranks(2).run(case)


def test_an_autocast_around_a_step_gets_a_warning(ranks):
    def case():
        pair = Pair(Tunable, X, DATA)
        with pytest.warns(UserWarning, match="autocast around step"), torch.autocast("cpu"):
            loss = pair.parallel.step(X)
        assert_near(loss, pair.reference(X).detach(), "the loss")

    ranks(2).run(case)


@pytest.mark.parametrize("kind", [random.Random, np.random.default_rng, np.random.RandomState])
def test_a_draw_from_a_generator_of_ones_own_is_refused(kind):
    model, generator = Layer(), kind(0)
    with pytest.raises(sp.CaptureError, match="draws from loss_fn → generator"):
        sp.Planner(model, X, loss_fn=lambda output, _: output.mean() * generator.random())
    model.unused = generator
    assert sp.Planner(model, X, loss_fn=lambda output, _: output.mean())


@pytest.mark.own_captures
def test_a_counter_that_starts_from_its_classs_default_gets_a_warning():
    class WarmUp:
        calls = 0

        def __call__(self, output, _):
            self.calls += 1
            return output.mean() * self.calls

    with pytest.warns(UserWarning, match=r"changes loss_fn\.calls"):
        sp.Planner(Layer(), X, loss_fn=WarmUp())


@pytest.mark.own_captures
def test_a_schedulers_rate_and_a_module_that_the_loss_imports_are_followed(ranks, tmp_path):
    (tmp_path / "own_settings.py").write_text("SCALE = 1.0")

    def case():
        scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1)], 1.0), 1, 0.5)

        def loss_fn(output, _):
            import own_settings

            return output.square().mean() * scheduler.get_last_lr()[0] * own_settings.SCALE

        with mock.patch.object(sys, "path", [str(tmp_path), *sys.path]):
            pair = Pair(Layer, X, loss_fn=loss_fn)
        first = pair.step(X)
        sys.modules["own_settings"].SCALE = 4.0
        assert pair.step(X) == pytest.approx(4 * first)
        scheduler.optimizer.step(), scheduler.step()
        assert pair.step(X) == pytest.approx(2 * first)

    ranks(1).run(case)
