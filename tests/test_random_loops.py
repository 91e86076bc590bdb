"""Draws loops of steps, calls, evaluations, changes to the model, saves and loads, and runs them in one process too.

A draw follows from its seed alone. `make test-fuzz` runs the long form.
"""

import copy
import enum
import random
import types

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

import stageplan as sp
from stageplan.plan.schedule import SCHEDULES, SINGLE
from tests.support.compare import Pair, assert_near, assert_same_gradients, evaluating
from tests.support.models import Layer, fast_links, roughened

pytestmark = pytest.mark.own_captures
QUICK, LONG = 1, 300
ACTIONS, CLASSES, WIDTH = 14, 11, 8


class Phase(enum.Enum):
    EARLY, MIDDLE, LATE, LAST = range(4)


class Model(nn.Module):
    """It reads a little of everything, and counts in a buffer."""

    def __init__(self, is_tied):
        super().__init__()
        self.embedding, self.head = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.layers, self.dropout, self.act = nn.ModuleList(Layer() for _ in range(3)), nn.Dropout(0.0), nn.Tanh()
        self.head.weight = self.embedding.weight if is_tied else self.head.weight
        self.temperature, self.gains, self.options = 2.0, [1.0], {"skips": False}
        self.shift, self.handles = torch.zeros(WIDTH), []
        self.epoch, self.phase = 0, Phase.EARLY
        self.shared = self.layers[0].shared = self.layers[2].shared = {"gain": 1.0}
        self.register_buffer("scale", torch.ones(WIDTH))
        self.register_buffer("tokens", torch.tensor(0))

    def forward(self, ids, halves=False):
        first = x = self.embedding(ids) * self.scale + self.shift
        self.tokens += (ids > 2).sum()
        for layer in self.layers:
            x = layer(x) * getattr(layer, "shared", {}).get("gain", 1) * (1 if layer.training else 0.9)
        x = x * (0.8 if self.epoch % 5 in {3, 4} else 1) + (0.1 * self.epoch if self.phase is Phase.LAST else 0)
        x = self.act(x + self.dropout(x) + (first if self.options["skips"] else 0))
        for gain in self.gains:
            x = x * gain
        return self.head(x / 2 if halves else x) / self.temperature


def draw_change(draw):
    number, values = draw.choice([0.5, 1.5, 3.0, draw.uniform(1, 2)]), torch.rand(WIDTH) + 0.5
    flag, layer = draw.random() < 0.5, draw.randrange(3)

    def toggle_hook(model):
        if model.handles:
            model.handles.pop().remove()
        else:
            model.handles.append(model.layers[layer].up.register_forward_hook(lambda _, __, output: output * number))

    return draw.choice(
        [
            lambda model: setattr(model, "temperature", number),
            lambda model: setattr(model, "temperature", model.temperature * 1.1),
            lambda model: setattr(model.dropout, "p", 1.0 - model.dropout.p),
            lambda model: model.dropout.train(flag),
            lambda model: model.gains.append(number) if len(model.gains) < 2 else model.gains.pop(),
            lambda model: model.options.update(skips=not model.options["skips"]),
            lambda model: setattr(model, "act", nn.Softsign() if flag else nn.Tanh()),
            lambda model: setattr(model.layers[layer].norm, "eps", number),
            lambda model: model.scale.copy_(values),
            lambda model: setattr(model, "scale", values.clone()),
            lambda model: model.shift.add_(values / 4),
            lambda model: setattr(model, "shift", values.clone()),
            lambda model: model.tokens.zero_(),
            toggle_hook,
            lambda model: model.shared.update(gain=number / 2),
            lambda model: model.layers[layer].train(flag),
            lambda model: model.eval().layers[layer].train() if flag else model.train(),
        ]
    )


def draw_layout(draw, ranks):
    pp = draw.choice([count for count in (1, 2, 3) if ranks % count == 0])
    tp = draw.choice([width for width in (1, 2) if ranks // pp % width == 0])
    schedule = draw.choice(list(SCHEDULES if pp == 2 else SINGLE))
    return sp.Layout(
        pp=pp,
        tp=tp,
        schedule=schedule,
        microbatches=draw.choice([pp, 4]) if schedule in SINGLE else 4,
        zero=draw.randrange(4),
        recompute=draw.choice(["none", "none", "selective", "full"]),
        split_weights=draw.random() < 0.5,
    )


class Loop:
    """Each action is done to a parallel model and to its twin in one process."""

    def __init__(self, seed, folder):
        self.draw, self.folder, self.saved = random.Random(seed), folder, None
        self.is_tied, self.is_frozen, self.uses_adam = (self.draw.random() < 0.3 for _ in range(3))
        self.settings = types.SimpleNamespace(smoothing=0.0, weights=torch.ones(CLASSES))
        self.start()

    def start(self):
        def build():
            model = roughened(Model(self.is_tied))
            model.layers[0].requires_grad_(not self.is_frozen)
            return model

        def loss_fn(logits, labels):
            flat = logits.flatten(0, 1), labels.flatten()
            loss = functional.cross_entropy(*flat, settings.weights) + settings.smoothing * logits.square().mean()
            return loss, {"mean": logits.mean()}

        ranks, ids, settings = dist.get_world_size(), torch.zeros(8, 6, dtype=torch.long), self.settings
        options = {"target": ids, "loss_fn": loss_fn, "cluster": fast_links(ranks)}
        self.pair = Pair(build, {"ids": ids}, draw_layout(self.draw, ranks), **options)
        self.models = self.pair.parallel, self.pair.reference
        self.averages = [{name: p.detach().clone() for name, p in model.named_parameters()} for model in self.models]
        self.optimizers = [
            # A large epsilon keeps Adam from magnifying rounding errors in tiny gradients.
            torch.optim.AdamW(each, 0.02, eps=1e-2) if self.uses_adam else torch.optim.SGD(each, 0.1, momentum=0.9)
            for each in (model.parameters() for model in self.models)
        ]

    def batch(self):
        ids, labels = torch.randint(CLASSES, (2, self.draw.choice([8, 8, 5, 1]), self.draw.choice([6, 6, 3])))
        labels[1:].masked_fill_(torch.rand(labels[1:].shape) < 0.3, -100)
        return {"ids": ids, "halves": True} if self.draw.random() < 0.1 else {"ids": ids}, labels

    def step(self):
        self.pair.step(*self.batch(), scale=self.draw.choice([1.0, 0.5]))

    def step_on_own_rows(self):
        (inputs, labels), parallel = self.batch(), self.pair.parallel
        rows = list(parallel.rows(len(labels)))
        loss = parallel.step(inputs | {"ids": inputs["ids"][rows]}, labels[rows], local=True)
        expected, metrics = self.pair.loss_fn(self.pair.reference(**inputs), labels)
        expected.backward()
        assert_near(loss, expected.detach(), "the loss")
        assert_near(parallel.metrics["mean"], metrics["mean"].detach(), "the metric", floor=0.1)
        assert_same_gradients(*self.models)

    def call(self):
        """Rank 0's batch comes last in one process, and only it counts in the buffer."""
        parallel, reference, ranks = *self.models, dist.get_world_size()
        batches, change = [self.batch() for _ in range(ranks)], draw_change(self.draw)
        losses = []
        for inputs, labels in reversed(batches):
            before = reference.tokens.clone()
            losses.insert(0, self.pair.loss_fn(reference(**inputs), labels)[0])
            reference.tokens.copy_(before if len(losses) < ranks else reference.tokens)
        (sum(losses) / ranks).backward()
        inputs, labels = batches[dist.get_rank()]
        loss, _ = self.pair.loss_fn(parallel(**inputs), labels)
        self.pair.change(change)
        loss.backward()
        assert_near(loss.detach(), losses[dist.get_rank()].detach(), "the loss")
        assert_same_gradients(*self.models)

    def update(self):
        self.step()
        if self.draw.random() < 0.5:
            expected = nn.utils.clip_grad_norm_(self.pair.reference.parameters(), 0.5)
            assert_near(self.pair.parallel.clip_grad_norm_(0.5), expected, "the norm")
        factor, to_none = self.draw.choice([1.0, 0.8]), self.draw.random() < 0.7
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad(to_none)
            optimizer.param_groups[0]["lr"] *= factor

    def evaluate(self):
        self.pair.evaluate(*self.batch())

    @torch.no_grad()
    def predict(self):
        inputs, _ = self.batch()
        with evaluating(self.pair.reference):
            assert_near(self.pair.parallel.predict(inputs), self.pair.reference(**inputs), "the output")

    def change_model(self):
        self.pair.change(draw_change(self.draw))

    def end_epoch(self):
        """Often enough in a row for a graph to be tried for all values."""
        for _ in range(self.draw.choice([1, 4])):
            phase = self.draw.choice(list(Phase))
            self.pair.change(lambda model, phase=phase: vars(model).update(epoch=model.epoch + 1, phase=phase))
            self.step()

    @torch.no_grad()
    def average_weights(self):
        for averages, model in zip(self.averages, self.models):
            for name, parameter in model.named_parameters():
                averages[name].lerp_(parameter, 0.3)

    def assert_same_averages(self):
        for name, held in self.pair.parallel._runtime.parameters.held.items():
            assert_near(held.whole(self.averages[0][name]), self.averages[1][name], f"the average of {name}")

    def change_loss(self):
        if self.draw.random() < 0.5:
            self.settings.smoothing += 0.05
        else:
            self.settings.weights[self.draw.randrange(CLASSES)] += 1

    @torch.no_grad()
    def shrink_weights(self):
        for parameter in (parameter for model in self.models for parameter in model.parameters()):
            parameter.mul_(0.9)

    def make_a_mistake(self):
        (inputs, labels), parallel = self.batch(), self.pair.parallel
        mistakes = [
            lambda: parallel.step(inputs | {"ids": inputs["ids"] + CLASSES}, labels),
            lambda: parallel.step(inputs, labels, scale=None if dist.get_rank() == 1 else 1.0),
            lambda: parallel.evaluate(inputs, labels + dist.get_rank()),
            lambda: parallel.clip_grad_norm_(None),
            lambda: parallel.load_checkpoint(self.folder / "absent"),
            self.pair.model.zero_grad,
        ]
        with pytest.raises(sp.StageplanError):
            self.draw.choice(mistakes)()

    def save(self):
        self.pair.parallel.save_checkpoint(
            self.folder / "checkpoint", self.optimizers[0], extra={"averages": self.averages[0]}
        )
        self.saved = copy.deepcopy(
            (self.pair.reference.state_dict(), self.optimizers[1].state_dict(), self.averages[1])
        )

    def load(self):
        if not self.saved:
            return self.save()
        extra = self.pair.parallel.load_checkpoint(self.folder / "checkpoint", self.optimizers[0])
        self.averages = [extra["averages"], copy.deepcopy(self.saved[2])]
        self.pair.reference.load_state_dict(self.saved[0])
        self.optimizers[1].load_state_dict(copy.deepcopy(self.saved[1]))

    def resume_under_another_plan(self):
        self.save()
        self.pair.parallel.close()
        self.start()
        self.load()

    def export(self):
        self.pair.parallel.save_pretrained(self.folder / "export")
        exported = load_file(self.folder / "export" / "model.safetensors")
        for state in filter(None, (exported, self.pair.parallel.full_state_dict())):
            for name, expected in self.pair.reference.state_dict().items():
                assert_near(state[name], expected, name)


WEIGHTS = {
    **{Loop.step: 3, Loop.step_on_own_rows: 1, Loop.update: 4, Loop.evaluate: 2, Loop.predict: 1},
    **{Loop.change_model: 7, Loop.change_loss: 2, Loop.shrink_weights: 1, Loop.make_a_mistake: 1},
    **{Loop.end_epoch: 1, Loop.average_weights: 2, Loop.call: 4},
    **{Loop.save: 1, Loop.load: 2, Loop.resume_under_another_plan: 0.5, Loop.export: 0.5},
}


def compare(seed, folder):
    loop = Loop(seed, folder)
    for action in [*loop.draw.choices(list(WEIGHTS), WEIGHTS.values(), k=ACTIONS), Loop.update]:
        action(loop)
        loop.pair.assert_same_buffers()
        loop.pair.assert_same_weights()
        loop.assert_same_averages()


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=pytest.mark.long if seed >= QUICK else ()) for seed in range(LONG)]
)
def test_a_random_loop_matches_one_process(ranks, seed, tmp_path):
    ranks((2, 4, 2, 2, 3, 2)[seed % 6]).run(compare, seed, tmp_path)
