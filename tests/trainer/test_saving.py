"""A trainer's checkpoints resume under other plans and on other ranks, as the stock class goes on in one process."""

import functools
from unittest import mock

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from transformers import Trainer, TrainingArguments

import stageplan as sp
from stageplan import Layout
from tests.support.marks import long
from tests.support.models import llama
from tests.support.trainers import (
    alone,
    assert_same_logs,
    documents,
    on_ranks,
    padded,
    settings,
)
from tests.trainer.runs import DATA, LAYOUTS, Stopping

pytestmark = pytest.mark.own_captures


@pytest.mark.parametrize("is_meta", [long(False), long(True)])
def test_a_run_resumes_under_another_plan_and_keeps_its_best_model(ranks, tmp_path, is_meta):
    torch.manual_seed(0)
    llama(2).save_pretrained(tmp_path / "base")

    def script(wrap, folder, resumes=False, stops=False):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        if is_meta and torch.distributed.is_initialized():
            model.to("meta")
        arguments = {"max_steps": 8, "save_strategy": "steps", "eval_strategy": "steps", "save_total_limit": 2}
        arguments |= {"save_steps": 1, "eval_steps": 1, "load_best_model_at_end": not stops, "learning_rate": 0.02}
        arguments = TrainingArguments(**settings(folder, metric_for_best_model="loss", **arguments))
        trainer = wrap(Trainer)(model, arguments, padded, DATA, documents(4, seed=1), callbacks=[Stopping()][:stops])
        trainer.train(resume_from_checkpoint=resumes)
        trainer.save_model()
        return trainer.state.log_history[:-1]

    expected, options = alone(script, tmp_path / "alone"), {"weights": tmp_path / "base"} if is_meta else {}
    on_ranks(ranks(2), script, tmp_path / "run", False, True, layout=LAYOUTS["zero 3"][1], **options)
    found = on_ranks(ranks(4), script, tmp_path / "run", True, layout=Layout(pp=2, tp=2), **options)[0]
    assert_same_logs(found, expected)
    kept = [sorted(path.name for path in (tmp_path / name).glob("checkpoint-*")) for name in ("run", "alone")]
    assert kept[0] == kept[1] and len(kept[0]) == 2
    for saved in ("", kept[0][0]):
        models = [transformers.AutoModelForCausalLM.from_pretrained(tmp_path / n / saved) for n in ("run", "alone")]
        torch.testing.assert_close(*(model(**padded(DATA)).loss for model in models), rtol=1e-4, atol=0)


@pytest.mark.long
def test_an_adapter_keeps_embeddings_that_were_resized(ranks, tmp_path):
    llama(2, vocab_size=90).save_pretrained(tmp_path / "base")

    def script(wrap, folder, seed, resumed=None):
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        model.resize_token_embeddings(96, mean_resizing=False)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
        arguments = TrainingArguments(**settings(folder, save_strategy="steps", save_steps=2))
        (trainer := wrap(Trainer)(model, arguments, padded, DATA)).train(resumed)
        return trainer.state.log_history[:4]

    expected, run = alone(script, tmp_path / "alone", 0), tmp_path / "run"
    on_ranks(ranks(2), script, run, 0, layout=LAYOUTS["pp"][1])
    assert_same_logs(on_ranks(ranks(2), script, run, 1, str(run / "checkpoint-2"))[0], expected)
    saved = (load_file(tmp_path / name / "checkpoint-4" / "adapter_model.safetensors") for name in ("run", "alone"))
    torch.testing.assert_close(*saved, rtol=1e-3, atol=1e-5)


class OwnSampler(Trainer):
    def get_train_dataloader(self):
        sampler = DistributedSampler(DATA[:20], self.args.world_size, self.args.process_index)
        return DataLoader(DATA[:20], self._train_batch_size, sampler=sampler, collate_fn=padded)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DATA)


def resumable(wrap, folder, rows, resumed=None, cls=Trainer, data=DATA, **changes):
    """The logs of each update, and what was announced."""
    arguments = {"per_device_train_batch_size": rows, "max_steps": 6, "save_strategy": "steps", "save_steps": 2}
    trainer = wrap(cls)(llama(1), TrainingArguments(**settings(folder, **arguments | changes)), padded, data)
    with mock.patch("stageplan.api.trainer.resuming.announce") as announce:
        trainer.train(resumed and str(resumed))
    assert trainer.args.gradient_accumulation_steps == changes.get("gradient_accumulation_steps", 1)
    return trainer.state.log_history[:6], " ".join(call.args[0] for call in announce.call_args_list)


RESUMED = {
    "shuffled": {},
    "stream": {"data": Stream()},
    "grouped": {"data": documents(90), "train_sampling_strategy": "group_by_length"},
    "dropping": {"data": DATA[:11], "dataloader_drop_last": True},
}
ON_TWO = LAYOUTS["ddp"][1]


@pytest.mark.parametrize("kind", [kind if kind == "shuffled" else long(kind) for kind in RESUMED])
def test_other_ranks_keep_the_checkpoints_rows_though_they_do_not_divide_them(ranks, tmp_path, kind):
    script = functools.partial(resumable, **RESUMED[kind])
    accumulating = functools.partial(script, gradient_accumulation_steps=2)
    expected, _ = alone(accumulating, tmp_path / "alone", 3)
    on_ranks(ranks(1), accumulating, tmp_path / "first", 3)
    logs, said = on_ranks(ranks(2), script, tmp_path / "second", 2, tmp_path / "first/checkpoint-2", layout=ON_TWO)[0]
    assert_same_logs(logs, expected)
    assert "checkpoint's 6 rows for an update, in place of the 4" in said
    if kind == "grouped":  # the same command once more, from a checkpoint of its own
        again = on_ranks(ranks(2), script, tmp_path / "third", 2, tmp_path / "second/checkpoint-4", layout=ON_TWO)
        assert_same_logs(again[0][0], expected)


@pytest.mark.long
@pytest.mark.parametrize("is_released", [False, True], ids=["on as many ranks", "from an earlier release"])
def test_a_new_batch_size_is_taken_as_the_stock_class_takes_it(ranks, tmp_path, is_released):
    alone(resumable, tmp_path / "alone", 4)
    expected, _ = alone(resumable, tmp_path / "alone", 6, tmp_path / "alone/checkpoint-2")
    on_ranks(ranks(1 if is_released else 2), resumable, tmp_path / "run", 4 if is_released else 2)
    if is_released:
        (tmp_path / "run/checkpoint-2/batching.json").unlink()
    logs, said = on_ranks(ranks(2), resumable, tmp_path / "run", 3, tmp_path / "run/checkpoint-2", layout=ON_TWO)[0]
    assert_same_logs(logs, expected)
    assert not said


@pytest.mark.long
def test_a_loader_that_shares_out_rows_itself_must_keep_them(ranks, tmp_path):
    script = functools.partial(resumable, cls=OwnSampler)
    expected, _ = on_ranks(ranks(1), script, tmp_path, 4)[0]

    def resume(wrap):
        with pytest.raises(sp.InputError, match=r"have 4 rows.* have 8 on this many ranks. Change its batch size"):
            script(wrap, tmp_path, 4, tmp_path / "checkpoint-2")
        return script(wrap, tmp_path, 2, tmp_path / "checkpoint-2")[0]

    assert_same_logs(on_ranks(ranks(2), resume, layout=ON_TWO)[0], expected)
