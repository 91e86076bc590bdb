"""Layers that scan or convolve along the row match one process, and keep packed documents apart."""

import copy
import functools

import pytest
import torch

import stageplan as sp
from stageplan import Layout
from tests.support.compare import Pair, assert_near, assert_same_gradients, counting_captures
from tests.support.families import padded_tokens
from tests.support.graphs import captured
from tests.support.kernels import installed
from tests.support.marks import long
from tests.support.models import fast_links, tokens
from tests.support.scans import SCANNING, loss_of_each_document_alone, packed, scanning

LAYOUTS = {
    "dp": Layout(dp=2, zero=3, microbatches=1, recompute="selective"),
    "pp": Layout(pp=2, microbatches=2, recompute="full"),
    "tp": Layout(tp=2, microbatches=1, split_weights=True),
    "cp": Layout(pp=1, cp=2, microbatches=1),
}
QUICK = [("qwen3_5_text", "tp"), ("mamba2", "cp")]
CASES = [(f, name) if (f, name) in QUICK else long(f, name) for f in SCANNING for name in LAYOUTS]


def step_on_documents(pair, batch):
    (expected := loss_of_each_document_alone(pair.reference, batch)).backward()
    assert_near(pair.parallel.step(batch), expected.detach(), "the loss")
    assert_same_gradients(pair.parallel, pair.reference)


def on_packed_rows(family, layout, mark="seq_idx", ranks=2, **options):
    first, second = (packed(*rows, marks=[mark]) for rows in ([[5, 7, 3], [15]], [[9, 2], [1, 10], [4, 7]]))
    pair = Pair(functools.partial(scanning, family), first, layout, cluster=fast_links(ranks), **options)
    with counting_captures() as captures:
        step_on_documents(pair, first)
        step_on_documents(pair, second)
    assert not captures.call_count
    return pair


@pytest.mark.parametrize(("family", "layout"), CASES)
def test_packed_documents_get_what_each_would_alone(ranks, family, layout):
    mark = "seq_idx" if layout in ("dp", "cp") else "cu_seq_lens_q"
    names = ranks(2).run(
        lambda: [each.name for each in on_packed_rows(family, LAYOUTS[layout], mark).parallel.plan.eager]
    )
    assert "causal_conv1d_fn" in names[0]


@pytest.mark.long
@pytest.mark.parametrize("family", SCANNING)
@pytest.mark.parametrize("layout", ["tp", "cp"])
def test_padded_rows_match_in_training_and_evaluation(ranks, family, layout):
    def run():
        pair = Pair(functools.partial(scanning, family), padded_tokens(), LAYOUTS[layout], cluster=fast_links(2))
        pair.step(padded_tokens())
        pair.step(tokens(3, 71))  # more than one chunk
        pair.evaluate(padded_tokens())

    ranks(2).run(run)


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "pins"),
    [
        ("qwen3_5_text", {"cp": 4}),  # a key head serves two ranks
        ("qwen3_5_text", {"cp": 2, "tp": 2, "split_weights": True}),
        ("mamba2", {"cp": 2, "tp": 2, "split_weights": True}),
        ("mamba2", {"cp": 3}),  # the heads do not divide
        ("jamba", {"tp": 3, "split_weights": True}),
    ],
)
def test_on_more_ranks(ranks, family, pins):
    count = pins.get("cp", 1) * pins.get("tp", 1)
    ranks(count).run(lambda: bool(on_packed_rows(family, Layout(pp=1, microbatches=1, **pins), ranks=count)))


@pytest.mark.long
def test_compiled_and_recomputed(ranks):
    ranks(2).run(lambda: bool(on_packed_rows("mamba2", LAYOUTS["dp"], compile=True)))


@pytest.mark.long
@pytest.mark.parametrize("mark", ["seq_idx", "cu_seq_lens_q"])
def test_a_model_without_attention_needs_no_positions(ranks, mark):
    def run():
        batch = packed([5, 7, 3], [9, 6], marks=[mark])
        given = {name: each for name, each in batch.items() if name != "position_ids"}
        pair = Pair(lambda: scanning("mamba2"), given, LAYOUTS["dp"])
        loss_of_each_document_alone(pair.reference, batch).backward()
        pair.parallel.step(given)
        assert_same_gradients(pair.parallel, pair.reference)

    ranks(2).run(run)


@pytest.mark.long
def test_positions_alone_do_not_stop_a_scan_as_in_one_process(ranks):
    batch = packed([5, 7, 3], [9, 6], marks=[])
    ranks(2).run(lambda: Pair(lambda: scanning("qwen3_5_text"), batch, LAYOUTS["dp"]).step(batch))


@pytest.mark.long
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next", "jamba", "nemotron_h"])
def test_the_graph_does_not_grow_with_the_length(family):
    short, longer = (captured(scanning(family), tokens(2, length)) for length in (24, 4096))
    assert short.fingerprint == longer.fingerprint


@pytest.mark.long
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next", "nemotron_h"])
def test_the_heads_stay_split_from_the_first_projection_to_the_last(family):
    planner = sp.Planner(scanning(family), tokens(4, 512))
    (stage,) = planner.search(fast_links(2), LAYOUTS["tp"]).stages
    first_layer = next(block for block in stage.blocks if block.name.endswith("layers.0"))
    collectives = stage.shardings[first_layer.sharding].collectives
    large = [each for each in collectives if each.phase == "forward" and each.bytes >= 4 * 512 * 8 * 4]
    assert len(large) == (2 if family == "nemotron_h" else 4)  # as in Megatron: two for a mixer, and two for an MLP


@pytest.mark.own_captures
@pytest.mark.parametrize(
    ("family", "layout"), [long(f, name) for f in ("qwen3_5_text", "lfm2", "nemotron_h") for name in ("dp", "tp", "cp")]
)
def test_installed_kernels_run_and_are_told_the_borders(ranks, family, layout):
    def run():
        batch = packed([5, 7, 3], [15], [1, 14], [8, 7], marks=["seq_idx", "cu_seq_lens_q"])
        torch.manual_seed(0)
        reference = copy.deepcopy(model := scanning(family))
        (expected := loss_of_each_document_alone(reference, batch)).backward()
        with installed(model) as calls:
            parallel = sp.parallelize(model, batch, layout=LAYOUTS[layout], cluster=fast_links(2))
            assert_near(parallel.step(batch), expected.detach(), "the loss")
        assert_same_gradients(parallel, reference)
        return {name for name, is_told in calls if is_told}, {each.name for each in parallel.plan.eager}

    told, listed = ranks(2).run(run)[0]
    assert told == listed


@pytest.mark.long
def test_documents_that_attention_would_let_see_each_other_are_refused(ranks):
    def run():
        batch = packed([5, 7, 3], [15]) | {"attention_mask": torch.ones(2, 15, dtype=torch.long)}
        pair = Pair(lambda: scanning("qwen3_5_text"), batch)
        with pytest.raises(sp.InputError, match="leave out attention_mask"):
            pair.parallel.step(batch)
        step_on_documents(pair, batch | packed([15], [15]))

    ranks(1).run(run)
