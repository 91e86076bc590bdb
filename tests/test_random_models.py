"""Draws small random models, layouts and batch shapes, and compares gradients with one process.

A draw follows from its seed alone. `make test-fuzz` runs the long form.
"""

import bisect
import dataclasses
import functools
import itertools
import random
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import stageplan as sp
from stageplan.cost import operator as operator_costs
from stageplan.cost import pricing
from stageplan.plan.offload import OFFLOADS
from stageplan.plan.recomputation import recompute_levels
from stageplan.plan.schedule import SCHEDULES
from stageplan.regions.experts.dispatch.kinds import VARIANTS
from tests.support import forcing
from tests.support.compare import Pair, assert_near, reference_loss
from tests.support.models import fast_links, roughened, token_loss
from tests.support.scans import scanning
from tests.support.sparse import Mixture, sum_by_adding, sum_by_scattering, sum_by_unsorting

QUICK, LONG, WITH_MASKS, WITH_EXPERTS, WITH_EAGER, WITH_KERNELS = 1, 320, 160, 120, 60, 40
MOST_LAYOUTS = 20


class Attention(nn.Module):
    def __init__(self, draw, width):
        super().__init__()
        self.heads = draw.choice([2, 3, 4, 6])
        self.shared = draw.choice([count for count in (1, 2, 3, 4, 6) if self.heads % count == 0])
        self.kind = draw.choice(["causal", "full", "by hand"])
        self.qkv = nn.Linear(width, 2 * (self.heads + 2 * self.shared), bias=draw.random() < 0.5)
        self.out = nn.Linear(2 * self.heads, width, bias=draw.random() < 0.5)

    def forward(self, x):
        parts = self.qkv(x).split([2 * self.heads, 2 * self.shared, 2 * self.shared], -1)
        q, k, v = (part.unflatten(-1, (-1, 2)).transpose(1, 2) for part in parts)
        if self.kind == "by hand":
            k, v = (heads.repeat_interleave(self.heads // self.shared, 1) for heads in (k, v))
            mixed = (q @ k.mT).softmax(-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=self.kind == "causal", enable_gqa=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Masked(Attention):
    """Id 0 is padding, and id 1 begins a document."""

    def __init__(self, draw, width):
        super().__init__(draw, width)
        self.terms = [term for term in ("causal", "window", "padding", "documents") if draw.random() < 0.6] or [
            "causal"
        ]
        self.kind = draw.choice(["call", "call", "by hand", "capped"])

    def forward(self, x, ids):
        parts = self.qkv(x).split([2 * self.heads, 2 * self.shared, 2 * self.shared], -1)
        q, k, v = (part.unflatten(-1, (-1, 2)).transpose(1, 2) for part in parts)
        keys, documents = torch.arange(ids.shape[1]), (ids == 1).cumsum(1)[:, None, None]
        terms = {
            "causal": keys <= keys[:, None],
            "window": keys[:, None] - keys < 3,
            "padding": ids[:, None, None] != 0,
            "documents": documents == documents.mT,
        }
        mask = functools.reduce(torch.logical_and, map(terms.get, self.terms))
        if self.kind == "call":
            mixed = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        else:
            k, v = (heads.repeat_interleave(self.heads // self.shared, 1) for heads in (k, v))
            scores = (q @ k.mT).tanh() if self.kind == "capped" else q @ k.mT
            mixed = scores.masked_fill(~mask, -1e9).softmax(-1) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


class Flex(Masked):
    """The twin runs the same functions on all positions at once, since FlexAttention has no backward on a CPU."""

    def __init__(self, draw, width):
        super().__init__(draw, width)
        self.slopes = nn.Parameter(torch.rand(self.heads), requires_grad=draw.random() < 0.5)

    def forward(self, x, ids):
        parts = self.qkv(x).split([2 * self.heads, 2 * self.shared, 2 * self.shared], -1)
        q, k, v = (part.unflatten(-1, (-1, 2)).transpose(1, 2) for part in parts)
        documents, (rows, length) = (ids == 1).cumsum(1), ids.shape

        def sees(b, h, query, key):
            terms = {
                "causal": key <= query,
                "window": query - key < 3,
                "padding": ids[b, key] != 0,
                "documents": documents[b, query] == documents[b, key],
            }
            return functools.reduce(torch.logical_and, map(terms.get, self.terms))

        def changed(score, b, h, query, key):
            return score.tanh() + self.slopes[h] * (key - query) if self.kind == "capped" else score

        if torch.compiler.is_exporting():
            mixed = flex_attention(
                q, k, v, changed, create_block_mask(sees, rows, None, length, length, "cpu"), 1, True
            )
        else:
            places = torch.meshgrid(*map(torch.arange, (rows, self.heads, length, length)), indexing="ij")
            k, v = (heads.repeat_interleave(self.heads // self.shared, 1) for heads in (k, v))
            mixed = torch._safe_softmax(changed(q @ k.mT, *places).masked_fill(~sees(*places), -torch.inf), -1) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


class Scanning(nn.Module):
    """A layer of transformers' that scans or convolves along the row."""

    def __init__(self, draw, width):
        super().__init__()
        family, path = draw.choice(
            [
                ("qwen3_5_text", "model.layers.0.linear_attn"),
                ("mamba2", "backbone.layers.0.mixer"),
                ("mamba", "backbone.layers.0.mixer"),
                ("lfm2", "model.layers.0.conv"),
            ]
        )
        self.mixer = scanning(family).get_submodule(path)
        self.up, self.down = nn.Linear(width, 32), nn.Linear(32, width)

    def forward(self, x):
        return self.down(self.mixer(self.up(x)))


class Gated(nn.Module):
    def __init__(self, draw, width):
        super().__init__()
        inner = draw.choice([5, 8, 12])
        self.both, self.down, self.flat = nn.Linear(width, 2 * inner), nn.Linear(inner, width), draw.random() < 0.5

    def forward(self, x):
        gate, up = self.both(x.flatten(0, 1) if self.flat else x).chunk(2, -1)
        return self.down(F.silu(gate) * up).view(x.shape)


class Convolution(nn.Module):
    def __init__(self, draw, width):
        super().__init__()
        self.convolution = nn.Conv1d(width, width, 3, padding=1, groups=draw.choice([1, width]))

    def forward(self, x):
        return self.convolution(x.mT).tanh_().mT


class Scaled(nn.Module):
    def __init__(self, draw, width):
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.ones(width)), nn.Parameter(torch.tensor(0.1))
        self.kind = draw.randrange(4)

    def forward(self, x):
        x = [
            lambda: x * x.square().mean(-1, keepdim=True).add(0.1).rsqrt(),
            lambda: x.cumsum(1) / x.shape[1] - x.mean(1, keepdim=True),
            lambda: torch.cat([x[..., 2:], -x[..., :2].detach()], -1),
            lambda: x.transpose(0, 1).reshape(-1, x.shape[2]).sin().view(x.shape[1], -1, x.shape[2]).transpose(0, 1),
        ][self.kind]()
        return x * self.gain + self.shift


class Offset(nn.Module):
    """Parameters that get another tensor's gradient as it is, or a view of it."""

    def __init__(self, draw, width):
        super().__init__()
        self.table, self.first = nn.Parameter(torch.zeros(9, width)), nn.Parameter(torch.zeros(width))
        self.left, self.right = nn.Parameter(torch.eye(width)), nn.Parameter(torch.eye(width))
        self.kind = draw.randrange(4)

    def forward(self, x):
        return [
            lambda: x + self.table[None, : x.shape[1]],
            lambda: torch.cat([self.first.expand(x.shape[0], 1, -1), x], 1)[:, :-1],
            lambda: x @ self.left.T + self.first.view(1, 1, -1),
            lambda: x @ (self.left + self.right),
        ][self.kind]()


class Experts(Mixture):
    def __init__(self, draw, width):
        add_up = draw.choice([sum_by_adding, sum_by_scattering, sum_by_unsorting])
        super().__init__(width, draw.choice([4, 12]), 12, draw.choice([1, 2, 3]), add_up)
        self.favour[: draw.choice([0, 0, 1, 3])] = 10
        for parameter in self.parameters():
            parameter.requires_grad_(draw.random() < 0.8)


class Untraceable(nn.Module):
    """Some of its weights may go unused on a rank, or on all."""

    def __init__(self, draw, width):
        super().__init__()
        self.choices, self.kind = nn.ModuleList(nn.Linear(width, width) for _ in range(3)), draw.randrange(3)
        self.choices[0].requires_grad_(draw.random() < 0.7)

    def forward(self, x):
        if self.kind == 0:
            return torch.stack([self.choices[int(row[0, 0] > 0) + int(row[0, 0] > 1)](row.cumsum(0)) for row in x])
        mixed = torch.zeros_like(x) if self.kind == 1 else x.clone()
        for number, choice in enumerate(self.choices):
            if (is_chosen := x[..., :5].argmax(-1) == number).any():
                mixed[is_chosen] = choice(x[is_chosen])
        return mixed


class Layer(nn.Sequential):
    def forward(self, x, ids):
        for part in self:
            x = part(x, ids) if isinstance(part, Masked) else part(x)
        return x


class RandomModel(nn.Module):
    def __init__(self, draw, with_masks, with_experts, with_eager, with_kernels):
        super().__init__()
        self.vocabulary, width = draw.choice([11, 16, 23]), draw.choice([6, 8, 12])
        self.embedding = nn.Embedding(self.vocabulary, width, padding_idx=draw.choice([None, 3]))
        kinds, seed = draw.sample([Attention, Gated, Convolution, Scaled, Offset], draw.choice([1, 2])), draw.random()
        kinds = [Masked, *[kind for kind in kinds if kind is not Convolution][:1]] if with_masks else kinds
        if with_experts:  # torch's own grouped product wants rows of 16 bytes
            self.embedding, width, kinds = nn.Embedding(self.vocabulary, 8), 8, [*kinds[:1], Experts]
        kinds = [*kinds[:1], Untraceable] if with_eager else kinds
        kinds = draw.choice([[Flex], [Scanning], [Scanning, Flex]]) if with_kernels else kinds
        self.layers = nn.ModuleList(
            Layer(nn.LayerNorm(width), *(kind(random.Random(seed), width) for kind in kinds))
            for _ in range(draw.choice([2, 3]))
        )
        self.head = nn.Linear(width, self.vocabulary, bias=draw.random() < 0.5)
        if draw.random() < 0.4:
            self.head.weight = self.embedding.weight
        self.skips, self.repeats, self.regularises = (draw.random() < 0.3 for _ in range(3))
        for module in (self.embedding, self.layers[0], self.layers[1][0]):
            if draw.random() < 0.2:
                module.requires_grad_(False)

    def forward(self, ids):
        first = x = self.embedding(ids)
        extra = 0
        for layer in [*self.layers, *self.layers[: self.repeats]]:
            x = x + layer(x, ids)
            extra = extra + x.square().mean() * 0.1 if self.regularises else 0
        return self.head(x + first if self.skips else x), extra


def draw_layout(draw, ranks):
    pp = draw.choice([count for count in (1, 2, 2, 3, 4) if ranks % count == 0])
    widths = [width for width in (1, 2, 2, 3, 4) if ranks // pp % width == 0]
    zero = draw.choice([0, 1, 2, 3])
    return sp.Layout(
        pp=pp,
        tp=[draw.choice(widths) for _ in range(pp)] if draw.random() < 0.3 else draw.choice(widths),
        microbatches=draw.choice([1, 2, 3, 4, 4]),
        schedule=draw.choice([*SCHEDULES, None]),
        zero=zero,
        shard_group=2 if zero and draw.random() < 0.3 else None,
        recompute=draw.choice([*recompute_levels(), None]),
        split_weights=draw.random() < 0.4,
        offload=draw.choice([*OFFLOADS, None, None, None, None]),
    )


def with_a_context_axis(draw, layout, ranks):
    tp = draw.choice([1, min(layout.tp) if isinstance(layout.tp, list) else layout.tp])
    return dataclasses.replace(
        layout, tp=tp, cp=draw.choice([cp for cp in (1, 2, 2, 3, 4) if ranks // layout.pp // tp % cp == 0])
    )


def why_it_may_be_refused(layout, model, ranks):
    """What the error must then say. These follow from the manual, so that refusing any other layout fails the test."""
    tps = layout.tp if isinstance(layout.tp, list) else [layout.tp]
    stages = layout.pp * (1 if layout.schedule in (None, "gpipe", "1f1b", "custom") else 2)
    is_tied = model.head.weight is model.embedding.weight
    reasons = {
        "needs a microbatch for each": layout.schedule in ("1f1b", "dualpipe-v") and layout.microbatches < stages,
        "shard_group must divide": layout.shard_group and any(ranks // layout.pp // tp % 2 for tp in tps),
        "divides into at most": stages > len(model.layers) + 2,
        "cannot be met: `": layout.cp
        and any(type(each) in (Scaled, Offset) and each.kind == 1 for each in model.modules()),
        "no cut allows that": len(set(tps)) > 1 and (is_tied or model.repeats or model.regularises),
    }
    return [reason for reason, applies in reasons.items() if applies]


def compare(seed, ranks):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    part = bisect.bisect([*itertools.accumulate([LONG, WITH_MASKS, WITH_EXPERTS, WITH_EAGER])], seed)
    with_experts, with_eager, with_kernels = part == 2, part == 3, part == 4
    with_masks = seed % 2 == 1 if with_eager else part > 0
    model = roughened(RandomModel(draw, with_masks, with_experts, with_eager, with_kernels))
    settings = {"reduction": draw.choice(["mean", "sum"]), "label_smoothing": draw.choice([0.0, 0.1])}

    interacts = with_experts and draw.random() < 0.5

    def loss_fn(output, labels):
        loss = token_loss(output[0], labels, **settings) + output[1]
        return loss + output[0].softmax(-1).mean((0, 1)).square().sum() if interacts else loss

    def draw_batch(fewest_rows):
        ids, labels = torch.randint(
            model.vocabulary,
            (2, draw.randint(fewest_rows, 9), draw.randint(2 if with_masks and fewest_rows > 1 else 1, 9)),
        )
        labels[1:].masked_fill_(torch.rand(labels[1:].shape) < 0.3, -100)
        return ids, labels

    # Noise on the costs makes the ILP choose strategies and conversions that it otherwise never would.
    noise, seconds = random.Random(seed), operator_costs.kernel_seconds
    noisy = [
        mock.patch.object(costs, "kernel_seconds", lambda *args: seconds(*args) * 10 ** noise.uniform(-2, 2))
        for costs in (operator_costs, pricing)
    ]
    batches = [draw_batch(4), draw_batch(1), draw_batch(1)]
    cluster = draw.choice([fast_links(ranks), forcing.hidden_links(ranks)])
    if with_experts and ranks % 2 == 0 and draw.random() < 0.5:
        cluster = forcing.in_nodes(2, ranks)
    variants = draw.choice([*VARIANTS][1:]), *draw.choice([(), ("gathered keys in waves",)])
    with noisy[0], noisy[1], forcing.taking(*variants[draw.randrange(2) :]):
        options = {"target": batches[0][1], "loss_fn": loss_fn, "cluster": cluster}
        for layout in (draw_layout(draw, ranks) for _ in range(MOST_LAYOUTS)):
            layout = with_a_context_axis(draw, layout, ranks) if with_masks else layout
            if with_experts:
                layout = dataclasses.replace(
                    layout, ep=draw.choice([ranks // layout.pp, None, 2 - ranks // layout.pp % 2])
                )
            try:
                pair = Pair(lambda: model, batches[0][0], layout, **options)
                break
            except sp.LayoutError as error:
                if not any(reason in str(error) for reason in why_it_may_be_refused(layout, model, ranks)):
                    raise
        else:
            pytest.fail(f"{MOST_LAYOUTS} layouts in a row were refused.")
        # A scalar's gradient is one long sum. Where it cancels, a float32 twin's own rounding exceeds the tolerance.
        if any(parameter.ndim == 0 for parameter in pair.reference.parameters()):
            pair.reference.double()
        for batch in batches:
            pair.step(*batch, scale=draw.choice([1.0, 0.5]))
        if seed % 7 == 6:  # the backstop's capture must give the same graph
            pair.parallel._runtime.programs.staleness.doubt_all()
            pair.step(*batches[0])
        if draw.random() < 0.25:
            expected = reference_loss(pair.reference, *batches[1], loss_fn).detach()
            assert_near(pair.parallel.evaluate(*batches[1]), expected, "the loss")


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(seed, marks=pytest.mark.long if seed >= QUICK else ())
        for seed in range(LONG + WITH_MASKS + WITH_EXPERTS + WITH_EAGER + WITH_KERNELS)
    ],
)
def test_a_random_model_matches_one_process(ranks, seed):
    count = (4, 2, 4, 3, 2)[seed % 5]
    ranks(count).run(compare, seed, count)
