"""What the loop changes between steps has the effect that it has in one process."""

import functools
import gc
import os
import random
import sys
import types
import typing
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
from stageplan.capture.state.code import is_users
from stageplan.runtime.checks import staleness
from tests.support.compare import Pair, assert_near, counting_captures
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


def test_an_autocast_around_a_step_gets_a_warning(ranks):
    def case():
        pair = Pair(Tunable, X, DATA)
        pair.change(CHANGES[0])  # so that it is captured under the autocast too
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


def test_a_container_stays_the_very_object_that_the_user_holds(ranks):
    def build(gains):
        def forward(m, x):
            return (m.last(m.first(x) * m.first.gains["in"]) * m.last.gains["out"] * m.sizes[0]).square().mean()

        model = Calling(forward, first=Layer(), last=Layer())
        model.first.gains = model.last.gains = gains
        model.sizes = gains.setdefault("sizes", [1])
        return model

    def case():
        gains = {"in": 1, "out": 1}
        sp.Planner(model := build(gains), X)
        assert model.first.gains is model.last.gains is gains
        pair = Pair(lambda: model, X, PIPELINE)
        for change in (lambda each: each.update(out=2), lambda each: each["sizes"].insert(0, 3)):
            change(gains), change(pair.reference.last.gains)
            pair.step(X)

    ranks(2).run(case)


class Options(dict):
    gain = 1.0


def test_attributes_of_functions_dicts_and_parameters_cached_settings_and_the_environment(ranks):
    def case():
        options = Options()

        @functools.cache
        def settings():
            return types.SimpleNamespace(gain=1.0)

        def loss_fn(output, _):
            return output * loss_fn.beta * options.gain * settings().gain * float(os.environ.get("TEST_GAIN", "1"))

        def build():
            return Calling(lambda m, x: m.layer(x).square().mean() * getattr(m.layer.up.bias, "gain", 1), layer=Layer())

        loss_fn.beta = 1
        pair = Pair(build, X, loss_fn=loss_fn)
        losses = [pair.step(X)]
        with mock.patch.dict(os.environ):
            for change in (
                lambda _: setattr(loss_fn, "beta", 2),
                lambda _: setattr(options, "gain", 2),
                lambda _: setattr(settings(), "gain", 2),
                lambda _: os.environ.update(TEST_GAIN="2"),
                lambda model: setattr(model.layer.up.bias, "gain", 2),
            ):
                pair.change(change)
                losses.append(pair.step(X))
        assert [float(loss / losses[0]) for loss in losses] == pytest.approx([1, 2, 4, 8, 16, 32])

    ranks(1).run(case)


def test_an_attribute_that_a_class_gains_and_a_long_list_that_shrinks(ranks):
    def case():
        class Settings:
            pass

        history = [1.0] * 20_000

        def loss_fn(output, _):
            return output.square().mean() * getattr(Settings, "gain", 1) * history[-1]

        pair = Pair(Layer, X, loss_fn=loss_fn)
        first = pair.step(X)
        Settings.gain = 2
        assert pair.step(X) == pytest.approx(2 * first)
        history[:] = [3.0]
        assert pair.step(X) == pytest.approx(6 * first)

    ranks(1).run(case)


def test_the_end_of_a_long_chain_of_objects_is_followed(ranks):
    def last(link):
        while link.following:
            link = link.following
        return link

    def build():
        model = Calling(lambda m, x: m.layer(x).square().mean() * last(m).gain, layer=Layer())
        model.following = None
        for _ in range(180):
            model.following = types.SimpleNamespace(following=model.following, gain=1.0)
        return model

    def case():
        pair = Pair(build, X)
        first = pair.step(X)
        pair.change(lambda model: setattr(last(model), "gain", 3.0))
        assert pair.step(X) == pytest.approx(3 * first)

    ranks(1).run(case)


def test_an_object_that_hides_its_attributes_may_be_named(ranks):
    """Since Python 3.12, a `TypeVar` is one."""

    def case():
        class Hiding:
            @property
            def __dict__(self):
                raise AttributeError

        named = Hiding(), typing.TypeVar("T")
        Pair(lambda: Calling(lambda m, x: m.layer(x).mean() * len(named), layer=Layer()), X).step(X)

    ranks(1).run(case)


def test_packages_of_another_environment_are_not_the_users_code():
    assert is_users("/home/project/model.py")
    assert not is_users("/base/lib/python3.11/site-packages/transformers/trainer.py")


def test_what_is_not_watched_is_found_by_capturing_again_and_the_job_can_go_on(ranks, tmp_path):
    (gain := tmp_path / "gain").write_text("1")

    def case():
        pair = Pair(Layer, X, DATA, loss_fn=lambda output, _: output.square().mean() * float(gain.read_text()))
        with mock.patch.object(staleness, "PATIENCE", 1e-9 if dist.get_rank() else 1e9):
            first = pair.step(X)
            dist.barrier(), gain.write_text("3") if dist.get_rank() else None, dist.barrier()
            with pytest.raises(sp.CaptureError, match="no longer gives the graph"):
                pair.parallel.step(X)
            assert pair.step(X) == pytest.approx(3 * first)

    ranks(2).run(case)


def with_dropouts():
    forward = lambda m, x: m.head(m.last(m.norm(m.body(x)) + 1) + 1).square().mean()  # noqa: E731
    return Calling(forward, body=Layer(), norm=nn.BatchNorm1d(8), last=nn.Dropout(1.0), head=nn.BatchNorm1d(8))


def test_modes_are_the_users_unless_the_model_arrives_wholly_in_eval_mode(ranks):
    def build():
        model = with_dropouts().eval()
        model.head.train()
        return model

    def case():
        whole = Layout(cuts=["norm"], microbatches=1)
        assert all(each.training for each in Pair(lambda: with_dropouts().eval(), X, whole).model.modules())
        pair = Pair(build, X, whole)
        assert [name for name, each in pair.model.named_modules() if each.training] == ["head"]
        pair.step(X)
        pair.assert_same_buffers()
        pair.change(lambda model: model.eval())
        with pytest.warns(UserWarning, match="step runs the model in eval mode") as caught:
            pair.step(X), pair.step(X)
        assert len(caught) == 1
        assert pair.parallel.train() is pair.parallel and all(each.training for each in pair.model.modules())

    ranks(2).run(case)


def test_a_model_that_the_collector_no_longer_lists_still_takes_its_room(ranks):
    def case():
        cluster = sp.Cluster.detect()
        frozen = sp.parallelize(Layer(256).requires_grad_(False), randn(4, 256))
        memory_gib = 1.01 * frozen.plan.peak_memory_bytes / cluster.device.usable_share / 2**30
        small = cluster.model_copy(update={"device": cluster.device.model_copy(update={"memory_gib": memory_gib})})
        gc.freeze()
        with pytest.raises(sp.NoPlanFits, match="Other models take"):
            sp.parallelize(Layer(64).requires_grad_(False), randn(4, 64), cluster=small)
        frozen.close()
        sp.parallelize(Layer(64).requires_grad_(False), randn(4, 64), cluster=small)

    ranks(1).run(case)
