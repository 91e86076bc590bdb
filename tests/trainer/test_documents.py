"""A flattened batch is dealt out to rows only where that changes no result."""

import pytest
import torch
import transformers
from torch.nn.functional import pad
from transformers import DataCollatorWithFlattening, Trainer

from stageplan.api.trainer.documents import dealt_out, documents_of, keeps_documents_apart
from tests.support.marks import few_by_default, long
from tests.support.models import gpt2, llama, roughened
from tests.support.scans import scanning
from tests.support.sparse import sparse
from tests.support.trainers import documents, logs_match
from tests.trainer.runs import LAYOUTS, trained

pytestmark = pytest.mark.own_captures
SIZES = {"vocab_size": 96, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "use_cache": False}
GROUPED = SIZES | {"num_key_value_heads": 2, "intermediate_size": 24}


def causal(kind, **settings):
    config = transformers.AutoConfig.for_model(kind, **settings)
    return roughened(transformers.AutoModelForCausalLM.from_config(config))


def with_embeddings_plus(term):
    model = llama(1, use_cache=False)
    model.model.embed_tokens.register_forward_hook(lambda module, ids, output: output + term(module, ids[0], output))
    return model


MODELS = {
    "llama": lambda: llama(1, use_cache=False),
    "learned positions": lambda: gpt2(1),
    "a window and a soft cap": lambda: causal("gemma2", head_dim=8, sliding_window=4, **GROUPED),
    "experts": lambda: sparse("mixtral"),
    "a convolution": lambda: causal("lfm2", layer_types=["conv", "full_attention"], **GROUPED),
    "attention across documents": lambda: causal("bloom", **SIZES),
    "the place in the row": lambda: with_embeddings_plus(lambda _, ids, x: torch.arange(ids.shape[1])[:, None].cos()),
    "the token before": lambda: with_embeddings_plus(lambda m, ids, x: m.forward(pad(ids, (1, 0))[:, :-1])),
    "the row's mean": lambda: with_embeddings_plus(lambda _, ids, x: x.mean(1, keepdim=True)),
}
APART = {"llama", "learned positions", "a window and a soft cap", "experts"}


@pytest.mark.parametrize("name", few_by_default(MODELS, "llama"))
def test_the_graph_tells_what_moving_the_documents_shows(name):
    model, collate, rows = MODELS[name]().eval(), DataCollatorWithFlattening(), documents(3, longest=9)
    batches = (flat := collate(rows)), collate(rows[::-1]), dealt_out(flat, documents_of(flat), 2)
    loss, *others = (model(**batch, use_cache=False).loss.item() for batch in batches)
    assert (others == pytest.approx([loss, loss], rel=1e-6)) == (name in APART)
    assert keeps_documents_apart(model.to("meta"), collate(rows)) == (name in APART)


@pytest.mark.long
@pytest.mark.parametrize("mark", ["return_seq_idx", "return_flash_attn_kwargs"])
@pytest.mark.parametrize("family", ["qwen3_5_text", "jamba"])
def test_scans_that_know_the_borders_let_the_documents_move(family, mark):
    assert keeps_documents_apart(scanning(family), DataCollatorWithFlattening(**{mark: True})(documents(3, longest=9)))


@pytest.mark.parametrize("name", [long("a convolution"), "attention across documents", long("llama")])
def test_a_flattening_collator_gives_the_stock_logs(ranks, tmp_path, name):
    def script(wrap, folder):
        collator = DataCollatorWithFlattening()
        trainer = trained(wrap(Trainer), folder, MODELS[name](), {"max_steps": 2}, data_collator=collator)
        if torch.distributed.is_initialized():
            assert trainer.parallel.plan.subject.batch_rows == (2 if name in APART else 1)
        return trainer.state.log_history

    logs_match(ranks(2), script, tmp_path, layout=LAYOUTS["tp"][1])
