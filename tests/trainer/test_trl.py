"""TRL's trainers that call the model, beside the stock class under DDP on the same ranks."""

import copy
from unittest import mock

import datasets
import peft
import pytest
import torch
import trl
from transformers import LlamaForSequenceClassification

import stageplan as sp
from stageplan.api.parallel_model import OPEN_MODELS
from stageplan.regions.head.region import HeadAndLoss
from tests.support.marks import long, matrix
from tests.support.models import llama, roughened
from tests.support.trainers import beside_ddp, documents, launched, settings, word_tokenizer

pytestmark = pytest.mark.own_captures

LAYOUTS = {
    "pp": sp.Layout(pp=2, schedule="1f1b"),
    "zero-3": sp.Layout(dp=2, zero=3),
    "tp": sp.Layout(tp=2, split_weights=True),
    "searched": None,
}
LORA = {"peft_config": peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)}
SAMPLING = {"max_completion_length": 6, "temperature": 0.7}


def texts(seed):
    return [" ".join(f"w{number}" for number in each["input_ids"]) for each in documents(16, 9, seed)]


def model(**changes):
    return llama(2, pad_token_id=0, eos_token_id=1, bos_token_id=None, **changes)


def scorer():
    return roughened(LlamaForSequenceClassification(model(num_labels=1).config))


def low_numbers(completion_ids, **_):
    return [-sum(ids) / 96 / len(ids) for ids in completion_ids]


def trainer_of(kind, wrap, folder, changes=(), **given):
    prompts, answers, others = texts(0), [f" {text}" for text in texts(1)], [f" {text}" for text in texts(2)]
    columns, arguments, policy = (
        {"prompt": prompts},
        {},
        scorer() if kind == "Reward" else model(tie_word_embeddings=True),
    )
    if kind in ("DPO", "Reward"):
        columns |= {"chosen": answers, "rejected": others}
    if kind == "KTO":
        columns |= {"completion": answers, "label": [at % 3 > 0 for at in range(len(answers))]}
    if kind in ("DPO", "KTO") and "peft_config" not in given:
        given = {"ref_model": model()} | given
    if kind in ("GRPO", "RLOO"):
        arguments = SAMPLING | {"num_generations": 2, "beta": 0.1 if "peft_config" in given else 0.0}
        given = {"reward_funcs": [low_numbers, scorer()], "reward_processing_classes": [None, word_tokenizer()]} | given
    if kind == "Distillation":
        arguments, given = SAMPLING, {"teacher_model": model()} | given
    data = datasets.Dataset.from_dict(columns)
    args = getattr(trl, f"{kind}Config")(**settings(folder, **{"max_steps": 3} | arguments | dict(changes)))
    return wrap(getattr(trl, f"{kind}Trainer"))(
        policy,
        args=args,
        train_dataset=data,
        eval_dataset=data.select(range(6)),
        processing_class=word_tokenizer(),
        **copy.deepcopy(given),
    )


def script(wrap, folder, kind, changes=(), **given):
    trainer = trainer_of(kind, wrap, folder, changes, **given)
    trainer.train()
    trainer.evaluate()
    return trainer


KINDS = ["DPO", "KTO", "Reward", "Distillation", "GRPO", "RLOO"]


@pytest.mark.parametrize(("kind", "name"), matrix(KINDS, LAYOUTS, quick=[("DPO", "tp"), ("Distillation", "pp")]))
def test_each_trainer_logs_what_the_stock_class_does(ranks, tmp_path, kind, name):
    def case():
        trainer = beside_ddp(script, tmp_path, kind, {"gradient_accumulation_steps": 2}, layout=LAYOUTS[name])
        heads = [
            op for op in trainer.parallel._runtime.programs.first.graph.operators if isinstance(op.target, HeadAndLoss)
        ]
        assert len(heads) == (kind not in ("Reward", "Distillation")) and not trainer.parallel.plan.eager

    ranks(2).run(case)


@pytest.mark.parametrize(
    ("kind", "name"), [("GRPO", "pp"), *(long(kind, "zero-3") for kind in KINDS), long("DPO", "pp")]
)
def test_with_an_adapter(ranks, tmp_path, kind, name):
    ranks(2).run(
        lambda: beside_ddp(lambda *given: script(*given, **LORA), tmp_path, kind, layout=LAYOUTS[name]) and None
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("DPO", {"use_weighting": True, "loss_type": ["sigmoid", "sft"]}),
        ("DPO", {"precompute_ref_log_probs": True}),
        ("DPO", {"sync_ref_model": True, "ref_model_sync_steps": 1}),
        ("GRPO", {"entropy_coef": 0.5, "num_iterations": 2, "top_entropy_quantile": 0.5}),
    ],
)
def test_options_that_use_the_model_in_other_ways(ranks, tmp_path, kind, changes):
    ranks(2).run(lambda: beside_ddp(script, tmp_path, kind, changes, layout=LAYOUTS["tp"]) and None)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["DPO", "Distillation", "GRPO"])
def test_another_model_that_is_large_gets_a_plan_of_its_own(ranks, tmp_path, kind):
    def case():
        with mock.patch("stageplan.api.trainer.calling._MOST_SHARE_KEPT_WHOLE", 0):
            before = set(OPEN_MODELS)
            trainer = beside_ddp(script, tmp_path, kind, layout=LAYOUTS["pp"])
        assert len(set(OPEN_MODELS) - before - {trainer.parallel}) == 1

    ranks(2).run(case)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["DPO", "Distillation", "GRPO"])
def test_in_bfloat16(ranks, tmp_path, kind):
    def case():
        with launched():
            logs = script(
                lambda cls: sp.trainer(cls, layout=LAYOUTS["pp"]), tmp_path, kind, {"bf16": True}
            ).state.log_history
        assert all(0 < entry["grad_norm"] < 100 for entry in logs if "grad_norm" in entry)

    ranks(2).run(case)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["DPO", "GRPO"])
def test_a_run_resumes_under_another_plan_and_saves_what_the_stock_class_does(ranks, tmp_path, kind):
    def resumed(wrap, folder):
        saving = {"save_strategy": "steps", "save_steps": 2}
        trainer_of(kind, wrap, folder, saving).train()
        torch.manual_seed(0)
        planned = wrap(trl.DPOTrainer) is not trl.DPOTrainer
        trainer = trainer_of(
            kind, (lambda cls: sp.trainer(cls, layout=LAYOUTS["tp"])) if planned else wrap, folder, saving
        )
        trainer.train(resume_from_checkpoint=str(folder / "checkpoint-2"))
        trainer.save_model()
        return trainer

    ranks(2).run(lambda: beside_ddp(resumed, tmp_path, layout=LAYOUTS["pp"]) and None)
    ours, theirs = (type(model()).from_pretrained(tmp_path / side).state_dict() for side in ("planned", "stock"))
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-3)
