"""FlexAttention becomes the attention region. torch has no backward for it on a CPU, so the twin maps over scores."""

import math

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import BlockMask, and_masks, create_block_mask, create_mask, flex_attention

import stageplan as sp
from stageplan import Layout
from tests.support.compare import Pair, assert_near, counting_captures
from tests.support.families import left_padded_tokens
from tests.support.graphs import captured, squares_in
from tests.support.marks import long, matrix
from tests.support.models import fast_links, llama, randn

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse is deprecated")
HEADS = 4
compiled = torch.compile(flex_attention)


def score_by_score(query, key, value, score_mod=None, block_mask=None, return_lse=False, **_):
    key, value = (each.repeat_interleave(HEADS // each.shape[1], 1) for each in (key, value))
    scores = query @ key.mT / math.sqrt(query.shape[-1])
    if score_mod:
        for at in range(4, 0, -1):
            score_mod = torch.vmap(score_mod, (0, *(0 if dim == at else None for dim in range(1, 5))))
        with torch._dynamo._trace_wrapped_higher_order_op.TransformGetItemToIndex():
            scores = score_mod(scores, *map(torch.arange, scores.shape))
    if block_mask:
        scores = scores.masked_fill(~create_mask(block_mask.mask_mod, *scores.shape, "cpu"), -math.inf)
    result = torch._safe_softmax(scores, -1) @ value
    return (result, scores.logsumexp(-1)) if return_lse else result


def causal(b, h, q, k):
    return q >= k


def blocks(mask_mod, x):
    return create_block_mask(mask_mod, x.shape[0], None, x.shape[1], x.shape[1], device=x.device)


OPTIONS = {
    "nothing": lambda layer, x, documents: {},
    "a mask that the model keeps": lambda layer, x, documents: {"block_mask": layer.kept},
    "documents": lambda layer, x, documents: {
        "block_mask": blocks(and_masks(causal, lambda b, h, q, k: documents[b, q] == documents[b][k]), x)
    },
    "slopes, a cap and blind queries": lambda layer, x, documents: {
        "block_mask": blocks(lambda b, h, q, k: (q >= k) & (q - k < 5) & (documents[b, k] > 0), x),
        "score_mod": lambda s, b, h, q, k: 3 * torch.tanh(s / 3) + layer.slopes[h] * (k - q),
    },
    "a table of distances": lambda layer, x, documents: {"score_mod": lambda s, b, h, q, k: s + layer.table[h, q - k]},
    "a sink": lambda layer, x, documents: {"block_mask": blocks(causal, x), "return_lse": True},
}


class Layer(nn.Module):
    def __init__(self, options, attend):
        super().__init__()
        self.options, self.attend, self.kept = options, attend, create_block_mask(causal, None, None, 12, 12, "cpu")
        self.query, self.key, self.value = (nn.Linear(16, width) for width in (64, 32, 32))
        self.out = nn.Linear(64, 16)
        self.slopes, self.table = nn.Parameter(torch.rand(HEADS)), nn.Parameter(torch.randn(HEADS, 40))

    def forward(self, x, documents):
        heads = [part(x).unflatten(-1, (-1, 16)).transpose(1, 2) for part in (self.query, self.key, self.value)]
        found = self.attend(*heads, enable_gqa=True, **self.options(self, x, documents))
        found = found[0] * (found[1] - self.slopes[:, None]).sigmoid()[..., None] if type(found) is tuple else found
        return x + self.out(found.transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self, options, attend=flex_attention):
        super().__init__()
        self.layers = nn.ModuleList(Layer(options, attend) for _ in range(2))

    def forward(self, x, documents):
        for layer in self.layers:
            x = layer(x, documents)
        return x.square().mean()


def batch(rows=4, length=12):
    return randn(rows, length, 16), (randn(rows, length, seed=length) > 0.6).cumsum(1)


LAYOUTS = {
    "dp": Layout(dp=2, zero=3),
    "pp": Layout(pp=2, microbatches=2, recompute="full"),
    "tp": Layout(tp=2, split_weights=True),
    "cp": Layout(pp=1, cp=2),
}
CASES = matrix(OPTIONS, LAYOUTS, quick=[("slopes, a cap and blind queries", "tp")])
CASES.remove(long("a sink", "cp"))  # it takes the log-sum-exp of whole rows of scores


def two_batches(name, layout):
    attend = compiled if layout == "pp" else flex_attention
    pair = Pair(lambda: Model(OPTIONS[name], attend), batch(), LAYOUTS[layout], cluster=fast_links(2))
    for layer in pair.reference.layers:
        layer.attend = score_by_score
    with counting_captures() as captures:
        pair.step(batch())
        pair.step(batch(3, 12 if "keeps" in name else 9))
    return pair.parallel.plan.eager, captures.call_count


@pytest.mark.parametrize(("name", "layout"), CASES)
def test_gradients_match(ranks, name, layout):
    assert ranks(2).run(two_batches, name, layout)[0] == ([], 0)


@pytest.mark.long
@pytest.mark.parametrize("name", OPTIONS)
def test_the_twin_is_torchs_own_and_no_square_is_held(name):
    model = Model(OPTIONS[name])
    assert bool(squares_in(captured(model, batch()).graph)) == (name == "a sink")
    with torch.no_grad():
        expected = model(*batch())
        for layer in model.layers:
            layer.attend = score_by_score
        assert_near(model(*batch()), expected, "the loss")


@pytest.mark.long
def test_blocks_without_a_function_are_refused():
    kept = BlockMask.from_kv_blocks(torch.ones(1, 1, 1).int(), torch.zeros(1, 1, 1, 1).int(), seq_lengths=(12, 12))
    with pytest.raises(sp.CaptureError, match="BlockMask without a mask_mod"):
        sp.Planner(Model(lambda *_: {"block_mask": kept}), batch())


@pytest.mark.long
def test_a_model_of_transformers_that_asks_for_it_matches(ranks):
    def run():
        pair = Pair(lambda: llama(2, attn_implementation="flex_attention"), left_padded_tokens(), LAYOUTS["dp"])
        pair.reference.config._attn_implementation = "sdpa"
        pair.step(left_padded_tokens())

    ranks(2).run(run)


class Caching(Layer):
    def forward(self, x, documents):
        if x.shape[1] not in self.masks:  # which no trace can look up
            self.masks[x.shape[1]] = create_block_mask(causal, None, None, x.shape[1], x.shape[1], "cpu")
        return super().forward(x, documents)


def with_cached_masks():
    model = Model(None)
    model.layers = nn.ModuleList([Caching(lambda layer, x, _: {"block_mask": layer.masks[x.shape[1]]}, flex_attention)])
    model.layers[0].masks = {}
    return model


def in_an_eager_region():
    pair = Pair(with_cached_masks, batch(), Layout(microbatches=2))
    pair.reference.layers[0].attend = score_by_score
    pair.step(batch())
    pair.step(batch(3, 9))
    return len(pair.parallel.plan.eager)


@pytest.mark.long
def test_it_also_trains_inside_an_eager_region(ranks):
    assert ranks(1).run(in_an_eager_region) == [1]
