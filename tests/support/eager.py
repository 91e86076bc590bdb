"""Small models with Python that cannot be traced."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from tests.support.compare import Pair
from tests.support.models import Layer, randn, roughened

WIDTH = 8


def mse(output, target):
    return functional.mse_loss(output, target)


def rows(count=8, length=6, seed=1):
    return randn(count, length, WIDTH, seed=seed), randn(count, length, WIDTH, seed=seed + 100)


def between_layers(*parts):
    """So that there is something to trace, cut and split on each side."""
    return roughened(nn.Sequential(Layer(), *parts, Layer(), Layer()))


class Experts(nn.Module):
    """A loop, in which the last expert never gets a token."""

    def __init__(self, count=4):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, count), nn.ModuleList(Layer() for _ in range(count))
        self.register_buffer("handicap", torch.tensor([0.0] * (count - 1) + [100.0]))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        weights, ids = (self.router(tokens) - self.handicap).softmax(-1).topk(2)
        mixed = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            at, choice = torch.where(ids == number)
            if len(at):
                mixed.index_add_(0, at, weights[at, choice, None] * expert(tokens[at]))
        return mixed.view_as(x)


class Heads(nn.Module):
    """Each row chooses its own."""

    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, tasks):
        return torch.stack([self.heads[task](row) for row, task in zip(x, tasks.tolist())])


class ManyTasks(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.heads = between_layers(), Heads()

    def forward(self, x, tasks):
        return self.heads(self.body(x), tasks)


class Part(nn.Module):
    """A layer whose `forward` is given as a function. That may keep things in it, and starts with `state`."""

    def __init__(self, function, **state):
        super().__init__()
        self.function, self.linear = function, nn.Linear(WIDTH, WIDTH)
        for name, item in state.items():
            self.register_buffer(name, item) if torch.is_tensor(item) else setattr(self, name, item)

    def forward(self, x):
        return self.function(self, x)


def in_numpy(part, x):
    order = np.argsort(x.detach().cpu().numpy()[..., 0], axis=1)
    return part.linear(x.gather(1, torch.from_numpy(order).to(x.device)[..., None].expand_as(x)))


def counting(part, x):
    part.calls += 1
    return part.linear(x) * (part.calls if x.isfinite().all() else 0)


def centred_over_rows(part, x):
    return part.linear(x - x.mean(0)) if x.isfinite().all() else x


def halved_if_any_is_large(part, x):
    return part.linear(x / 2 if x.abs().max() > 4 else x)


def averaging_in_a_buffer(part, x):
    if x.isfinite().all():
        part.average.lerp_(x.detach().mean((0, 1)), 0.5)
    return part.linear(x)


def writing_its_argument(part, x):
    if x.isfinite().all():
        x.mul_(2)
    return part.linear(x)


def with_every_generator(part, x):
    noise = random.random() + float(np.random.rand()) + float(torch.rand(()))
    return functional.dropout(part.linear(x), 0.5) * noise


class KeepingAPenalty(nn.Module):
    """Its part stores a tensor, which the traced code then uses."""

    def __init__(self):
        super().__init__()
        self.before, self.part, self.after = Layer(), Part(self.store, penalty=0.0), Layer()

    @staticmethod
    def store(part, x):
        y = part.linear(x if x.isfinite().all() else -x)
        part.penalty = y.square()
        return y

    def forward(self, x):
        return self.after(self.part(self.before(x))) + self.part.penalty


class Talking(nn.Module):
    """It sets a number for its part, or reads one that the part has set."""

    def __init__(self, is_speaker):
        super().__init__()
        self.is_speaker, self.layer, self.part = is_speaker, Layer(), Part(self.respond, said=1.0, heard=1.0)

    @staticmethod
    def respond(part, x):
        if not x.isfinite().all():
            return x
        part.heard = 3.0
        return part.linear(x) * part.said

    def forward(self, x):
        if self.is_speaker:
            self.part.said = 2.0
        x = self.part(x)
        return self.layer(x) * (1 if self.is_speaker else self.part.heard)


class Spliced(nn.Module):
    """Its own `forward` reads values, and then calls the stack that has most of its weights."""

    def __init__(self):
        super().__init__()
        self.patch, self.stack = nn.Linear(WIDTH, WIDTH), between_layers(Layer())

    def forward(self, x):
        x, is_marked = x.clone(), x[..., 0] > 0.5
        if is_marked.any():
            x[is_marked] = self.patch(x[is_marked])
        return self.stack(x)


class Resumed(Spliced):
    """It goes on to compute with its stack's result, and with what it had before."""

    def forward(self, x, scale=2):
        residual = x / x.abs().amax((1, 2), keepdim=True) if x.isfinite().all() else x.nan_to_num()
        hidden = self.stack(
            self.patch(residual),
        )
        return scale * (hidden + residual).tanh() + self.patch(x)


class Tower(nn.Module):
    """Nothing of it traces. Its layers read what it tells them, and draw from every generator if `noise` is set."""

    def __init__(self, layers=4, noise=0.0):
        super().__init__()
        self.layers = nn.ModuleList(Part(told_and_noisy, scale=None, noise=noise) for _ in range(layers))

    def forward(self, x):
        for number, layer in enumerate(self.layers):
            layer.scale = 1 + number / 4
            x = layer(x if x.isfinite().all() else x.nan_to_num())
            layer.scale = None
        return x


class Repeating(nn.Module):
    """Each row says how often it passes each layer."""

    def __init__(self):
        super().__init__()
        self.layers, self.scale = nn.ModuleList(Layer() for _ in range(3)), nn.Parameter(torch.ones(WIDTH))

    def forward(self, x, counts):
        for layer, own in zip(self.layers, counts.T):
            for done in range(own.max()):
                x = torch.where(own[:, None, None] > done, layer(x), x)
        return x * self.scale


def told_and_noisy(part, x):
    hidden = functional.dropout(part.linear(x).tanh().sin().cos(), part.noise)
    return x + hidden.tanh() * part.scale * (1 + part.noise * (random.random() + np.random.rand()))


def pair_of(build, layout, **options):
    x, y = rows()
    return Pair(build, x, layout, target=y, loss_fn=options.pop("loss_fn", mse), **options)
