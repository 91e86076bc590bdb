"""Packed documents stay apart wherever one process's kernels would keep them so, or the batch is refused."""

import copy

import pytest
import torch
from torch import nn
from transformers import DataCollatorWithFlattening

import stageplan as sp
from stageplan import Layout
from tests.support.compare import assert_near, assert_same_gradients
from tests.support.families import FAMILIES, padded_tokens
from tests.support.marks import long
from tests.support.models import Calling, llama, tokens

pytestmark = pytest.mark.own_captures
DOCUMENTS = [{"input_ids": tokens(1, length, seed=length)["input_ids"][0].tolist()} for length in (5, 7, 3)]
PACKED = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(DOCUMENTS)


def with_flash(build):
    """The model, and its twin with written-out attention. The package itself needs a GPU."""
    torch.manual_seed(0)
    reference = copy.deepcopy(model := build().train())
    model.config._attn_implementation, reference.config._attn_implementation = "flash_attention_2", "eager"
    return model, reference


@pytest.mark.parametrize("family", ["Llama", long("Gemma 2")])
def test_a_model_that_asks_for_flash_attention_matches(ranks, family):
    def case():
        model, reference = with_flash(FAMILIES[family][0])
        parallel = sp.parallelize(model, padded_tokens(), layout=Layout(dp=2))
        for batch in (padded_tokens(), PACKED):
            (expected := reference(**batch, use_cache=False).loss).backward()
            assert_near(parallel.step(batch), expected.detach(), "the loss")
        assert_same_gradients(parallel, reference)
        assert model.config._attn_implementation == "flash_attention_2"

    ranks(2).run(case)


def test_documents_that_only_flash_attention_would_keep_apart_are_refused(ranks):
    def case():
        model, _ = with_flash(lambda: llama(1))
        batch = {name: PACKED[name] for name in ("input_ids", "labels", "position_ids")}
        batch["attention_mask"] = torch.ones_like(batch["labels"])
        parallel = sp.parallelize(model, batch)
        with pytest.raises(sp.InputError, match="Leave out attention_mask"):
            parallel.step(batch)
        assert all(parameter.grad is None for parameter in parallel.parameters())
        parallel.step(batch | {"position_ids": torch.arange(15)[None]})
        with pytest.raises(sp.CaptureError, match="with seq_idx alone"):
            parallel.step({name: PACKED[name] for name in ("input_ids", "labels", "seq_idx")})

    ranks(1).run(case)


@pytest.mark.parametrize("key", ["seq_idx", "cu_seq_lens_q"])
def test_borders_that_the_graph_does_not_use_are_refused_if_more_than_attention_mixes_positions(key):
    def forward(model, input_ids, position_ids, **borders):
        hidden = model.embedding(input_ids)
        if not torch.compiler.is_exporting():  # where the kernel would run
            hidden = hidden * borders[key].max()
        return model.convolution(hidden.transpose(1, 2)).square().mean()

    model = Calling(forward, embedding=nn.Embedding(128, 8), convolution=nn.Conv1d(8, 8, 3))
    with pytest.raises(sp.CaptureError, match=f"packed documents with {key}.*`conv1d` in convolution mixes"):
        sp.Planner(model, {name: PACKED[name] for name in ("input_ids", "position_ids", key)})


def test_borders_that_the_model_uses_are_welcome():
    def forward(model, input_ids, seq_idx):
        hidden, is_same = model.embedding(input_ids), seq_idx[:, 1:] == seq_idx[:, :-1]
        return model.convolution((hidden[:, 1:] + hidden[:, :-1] * is_same[..., None]).transpose(1, 2)).mean()

    model = Calling(forward, embedding=nn.Embedding(128, 8), convolution=nn.Conv1d(8, 8, 1))
    assert sp.Planner(model, {name: PACKED[name] for name in ("input_ids", "seq_idx")})
