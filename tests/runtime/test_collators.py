"""Each rank may pad or flatten its own rows, and a compiled model takes any length."""

import pytest
import torch
from transformers import DataCollatorWithFlattening, MistralConfig, MistralForCausalLM

import stageplan as sp
from stageplan import Layout
from tests.support.compare import Pair, assert_near, assert_same_gradients
from tests.support.marks import long, matrix
from tests.support.models import Calling, Layer, fast_links, llama, randn, roughened, tokens


def mistral():
    """Its window is causal for some ranks' lengths, and not for others'."""
    config = MistralConfig(**llama(1).config.to_dict() | {"sliding_window": 8, "model_type": "mistral"})
    return roughened(MistralForCausalLM(config))


def documents(*lengths):
    return [{"input_ids": tokens(1, length, seed=length)["input_ids"][0].tolist()} for length in lengths]


def padded(rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], True, -100)
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long(), "labels": ids}


COLLATORS = {
    "padded": padded,
    "padded without a mask": lambda rows: {name: padded(rows)[name] for name in ("input_ids", "labels")},
    "flattened": DataCollatorWithFlattening(),
    "flattened for flash attention": DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True),
}
LAYOUTS = {
    "fsdp": (2, Layout(dp=2, zero=3, microbatches=1)),
    "pp": (4, Layout(pp=2, dp=2, zero=1, microbatches=2)),
    "tp": (8, Layout(dp=2, tp=4, zero=0, microbatches=1, split_weights=True)),
    "cp": (4, Layout(dp=2, cp=2, zero=2, microbatches=1)),
}
STEPS = [[(5, 7, 3), (2, 4)], [(13, 2), (3, 3, 4)], [(4,), (9, 12, 6)]]
QUICK = [("flattened for flash attention", "fsdp")]


@pytest.mark.parametrize(("collator", "layout"), matrix(COLLATORS, LAYOUTS, quick=QUICK))
def test_own_rows_of_any_length_match_the_same_documents_in_one_process(ranks, collator, layout):
    (count, layout), collate = LAYOUTS[layout], COLLATORS[collator]

    def case():
        example = collate(documents(6, 6) if "flat" in collator else documents(7, 7, 7, 7))
        pair = Pair(mistral, example, layout, cluster=fast_links(count))
        for parts in STEPS:
            loss = pair.parallel.step(collate(documents(*parts[pair.parallel.data_rank])), local=True)
            (expected := pair.reference(**padded(documents(*parts[0], *parts[1]))).loss).backward()
            assert_near(loss, expected.detach(), "the loss")
            assert_same_gradients(pair.parallel, pair.reference)

    ranks(count).run(case)


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda y, _: y.square().mean(), "takes a mean over all positions"),
        long(lambda y, _: y.mean(1).sum(), "takes a mean over all positions"),
        (lambda y, _: y.sum() / y.shape[0] / y.shape[1], "computes with their number"),
        long(lambda y, x: (y / x.abs().sum(0)).sum(), "has an entry for each position"),
    ],
)
def test_what_needs_one_length_is_refused_on_every_rank(ranks, loss_fn, message):
    def case():
        parallel = sp.parallelize(
            Layer(), randn(4, 5, 8), target=randn(4, 5, 8), loss_fn=loss_fn, layout=Layout(dp=2, microbatches=1)
        )
        with pytest.raises(sp.InputError, match=message):
            parallel.step(*[randn(2, 4 + parallel.data_rank, 8)] * 2, local=True)
        parallel.step(*[randn(2, 4, 8)] * 2, local=True)

    ranks(2).run(case)


def test_a_model_that_uses_the_flash_attention_keys_is_refused():
    def forward(model, x, position_ids, cu_seq_lens_q=None):
        return model.layer(x).mean() * (1 if cu_seq_lens_q is None else cu_seq_lens_q[1])

    batch = {"x": randn(1, 5, 8), "position_ids": torch.arange(5)[None], "cu_seq_lens_q": torch.tensor([0, 5])}
    with pytest.raises(sp.CaptureError, match="The model uses cu_seq_lens_q"):
        sp.Planner(Calling(forward, layer=Layer()), batch)


@pytest.mark.parametrize(
    ("count", "pins", "backend"),
    [
        long(1, {"recompute": "none"}, "aot_eager"),
        long(2, {"tp": 2, "split_weights": True, "recompute": "selective"}, "aot_eager"),
        long(2, {"cp": 2, "pp": 1, "recompute": "full"}, "aot_eager"),
        long(1, {"recompute": "selective"}, "inductor"),
    ],
)
def test_a_compiled_model_takes_new_lengths_as_they_come(ranks, count, pins, backend):
    def case():
        torch.compiler.reset()
        graphs, counts = torch._dynamo.utils.counters["stats"], []
        with torch.compiler.set_stance(force_backend=backend):
            layout = Layout(microbatches=1, **pins)
            pair = Pair(lambda: llama(1), padded(documents(40, 3)), layout, compile=True, cluster=fast_links(count))
            for length in (40, 36, 35, 34, 33, 16, 29, 22, 31):
                pair.step(padded(documents(length, 5)))
                counts.append(graphs["unique_graphs"])
        return counts

    for counts in ranks(count).run(case):
        assert counts[0] < counts[1] and counts[1 if count == 1 else 4] == counts[-1]
