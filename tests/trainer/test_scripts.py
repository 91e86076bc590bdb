"""`sp.trainer(Trainer)` logs what the stock class does in one process. The gradient norms are among the logs."""

import math
import tempfile

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_model
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from transformers import Trainer, TrainerCallback, TrainingArguments

import stageplan as sp
from stageplan.capture.task import MethodLoss
from tests.models.test_quantised import in_4_bits
from tests.support.compare import counting_captures, no_warnings
from tests.support.marks import long, matrix
from tests.support.models import llama, roughened
from tests.support.sparse import sparse
from tests.support.trainers import (
    alone,
    assert_same_logs,
    documents,
    logs_match,
    on_ranks,
    padded,
    settings,
    word_tokenizer,
)
from tests.trainer.runs import DATA, LAYOUTS, Stopping, trained

pytestmark = pytest.mark.own_captures


def accuracy(prediction):
    return {"accuracy": (prediction.predictions[:, :-1] == prediction.label_ids[:, 1:]).mean()}


@pytest.mark.parametrize("layout", [name if name == "ddp" else long(name) for name in LAYOUTS])
def test_accumulation_clipping_a_short_last_batch_and_evaluation(ranks, tmp_path, layout):
    def script(wrap, folder):
        arguments = {"gradient_accumulation_steps": 2, "max_steps": 5, "warmup_steps": 2, "lr_scheduler_type": "cosine"}
        arguments |= {"eval_strategy": "steps", "eval_steps": 3, "include_num_input_tokens_seen": "non_padding"}
        given = {"eval_dataset": DATA[:6], "compute_metrics": accuracy}
        given |= {"preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1)}
        with no_warnings(), counting_captures() as captures:
            trainer = trained(wrap(Trainer), folder, llama(2, tie_word_embeddings=True), arguments, **given)
        assert captures.call_count <= 2
        return trainer.state.log_history

    count, pins = LAYOUTS[layout]
    logs = logs_match(ranks(count), script, tmp_path, layout=pins)
    assert logs[2]["tokens_per_second"] > 0 < logs[2]["mfu"]


def classifier(labels=3):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(vocab_size=96, num_labels=labels, **sizes, **no_dropout)
    return roughened(transformers.BertForSequenceClassification(config))


def classified(rows):
    return padded(rows) | {"labels": torch.tensor([row["input_ids"][0] % 3 for row in rows])}


class Weighted(Trainer):
    """Its weight changes at every step, in two ways."""

    smoothing = 0.1

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        weights = torch.tensor([1.0, 2.0, 0.5], device=model.device)
        loss = F.cross_entropy(outputs.logits, labels, weights, label_smoothing=self.smoothing) * self.factor()
        return (loss, outputs) if return_outputs else loss

    def factor(self):
        return self.boost + 0.1 * self.state.global_step

    def training_step(self, *arguments, **keywords):
        self.boost += 0.25
        return super().training_step(*arguments, **keywords)

    boost = 1.0


class Grouped(Trainer):
    def create_optimizer(self, model=None):
        if self.optimizer is None:
            groups = [{"params": [p], "lr": 1e-3 * (1 + at % 3)} for at, p in enumerate(self.model.parameters())]
            self.optimizer = torch.optim.AdamW(groups)
        return self.optimizer

    def get_train_dataloader(self):
        return self.accelerator.prepare(DataLoader(DATA[::-1], self._train_batch_size, collate_fn=padded))


class Unprepared(Trainer):
    def get_train_dataloader(self):
        sampler = DistributedSampler(DATA[:20], self.args.world_size, self.args.process_index)
        return DataLoader(DATA[:20], self._train_batch_size, sampler=sampler, collate_fn=padded)


class Stream(IterableDataset):
    def __init__(self, count=12):
        self.count = count

    def __iter__(self):
        return iter(DATA[: self.count])


def masked(rows):
    batch = padded(rows)
    return batch | {"labels": batch["labels"].masked_fill(torch.rand(batch["labels"].shape) < 0.3, -100)}


def with_own_optimizer(wrap, folder):
    optimizer = torch.optim.SGD((model := llama(2)).parameters(), 0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    return trained(wrap(Trainer), folder, model, optimizers=(optimizer, scheduler), callbacks=[Stopping()])


def squared_loss(outputs, labels, num_items_in_batch):
    losses = F.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten(), reduction="none")
    return losses.square().sum() / num_items_in_batch


def with_lora(wrap, folder):
    model = peft.get_peft_model(llama(2), peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False))
    model.enable_input_require_grads()
    return trained(wrap(Trainer), folder, model, {"gradient_checkpointing": True, "max_grad_norm": 0})


def with_qlora(wrap, folder):
    with tempfile.TemporaryDirectory() as base:
        (model := llama(2, hidden_size=64)).config.to_json_file(f"{base}/config.json")  # on every rank
        save_model(model, f"{base}/model.safetensors")
        model = in_4_bits(base)
    return trained(wrap(Trainer), folder, model)


def twice_after_an_evaluation(wrap, folder):
    trainer = wrap(Trainer)(llama(2), TrainingArguments(**settings(folder)), padded, DATA, DATA[:7])
    first = trainer.evaluate()
    trainer.train()
    trainer.train()
    trainer.state.log_history.append(first)
    return trainer


def subclassed_afterwards(wrap, folder):
    class Doubled(wrap(Trainer)):
        def compute_loss(self, *arguments, **keywords):
            return 2 * super().compute_loss(*arguments, **keywords)

    return trained(Doubled, folder)


def with_model_init(wrap, folder):
    arguments = TrainingArguments(**settings(folder))
    trainer = wrap(Trainer)(None, arguments, padded, DATA, model_init=lambda: llama(2))
    trainer.train()
    trainer.train()
    return trainer


def seq2seq(wrap, folder):
    config = transformers.T5Config(
        vocab_size=96, d_model=16, d_kv=4, d_ff=24, num_layers=2, num_heads=2, dropout_rate=0.0
    )
    config.decoder_start_token_id = 0
    arguments = transformers.Seq2SeqTrainingArguments(**settings(folder, eval_strategy="epoch"))
    model = transformers.T5ForConditionalGeneration(config)
    (trainer := wrap(transformers.Seq2SeqTrainer)(model, arguments, padded, DATA, DATA[:5])).train()
    return trainer


class Distilling(Trainer):
    """Its teacher is not frozen."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        with torch.no_grad():
            wanted = self.teacher(**inputs).logits.softmax(-1)
        own, is_real = model(**inputs).logits.log_softmax(-1), inputs["attention_mask"].bool()
        return F.kl_div(own[is_real], wanted[is_real], reduction="sum") / is_real.sum()


def distilled(wrap, folder):
    (model := llama(2)).activation_checkpointing_enable({"use_reentrant": True})
    trainer = wrap(Distilling)(model, TrainingArguments(**settings(folder)), padded, DATA)
    trainer.teacher = trainer.accelerator.prepare(llama(1).eval())
    trainer.train()
    return trainer


def ramp(trainer):
    return (
        {4: 0.5}.get(trainer.state.global_step, 1)
        + trainer.state.global_step
        + 100 * trainer.lr_scheduler.get_last_lr()[0]
    )


def through_a_helper(wrap, folder):
    class Ramped(Trainer):
        boost = 1.0

        def compute_loss(self, model, inputs, **keywords):
            return super().compute_loss(model, inputs, **keywords) * ramp(self) * self.boost

    class Boosting(TrainerCallback):
        def on_step_end(self, *arguments, **keywords):
            Ramped.boost += 0.5

    return trained(wrap(Ramped), folder, arguments={"max_steps": 6}, callbacks=[Boosting()])


class Preparing(Trainer):
    def _prepare_inputs(self, inputs):
        return super()._prepare_inputs(inputs | {"input_ids": (inputs["input_ids"] + 1) % 96})


def plain(cls=Trainer, build=lambda: None, arguments=None, **given):
    return lambda wrap, folder: trained(wrap(cls), folder, build(), arguments, **given)


EVALUATED = {"gradient_accumulation_steps": 2, "max_steps": 7, "eval_strategy": "epoch"}
SCRIPTS = {
    "own loss": plain(Weighted, classifier, EVALUATED, data_collator=classified, eval_dataset=DATA[:7]),
    "own groups and loader": plain(Grouped),
    "own sampler": plain(Unprepared),
    "own optimizer": with_own_optimizer,
    "adafactor": plain(arguments={"optim": "adafactor"}),
    "adamw_8bit": plain(arguments={"optim": "adamw_8bit"}),
    "a stream": plain(train_dataset=Stream(), arguments={"max_steps": 5}),
    "flattened": plain(data_collator=transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)),
    "an evaluated stream": plain(arguments=EVALUATED, eval_dataset=Stream(5)),
    "random masks": plain(data_collator=masked, arguments=EVALUATED, eval_dataset=DATA[:5]),
    "seeded masks": lambda *given: plain(
        data_collator=transformers.DataCollatorForLanguageModeling(word_tokenizer("w2"), seed=7, mlm_probability=0.6)
    )(*given),
    "grouped by length": plain(train_dataset=documents(90), arguments={"train_sampling_strategy": "group_by_length"}),
    "smoothed": plain(arguments={"label_smoothing_factor": 0.1}),
    "loss function": plain(compute_loss_func=squared_loss, arguments={"gradient_accumulation_steps": 2}),
    "epochs": plain(arguments={"max_steps": -1, "num_train_epochs": 2, "dataloader_drop_last": True}),
    "lora": with_lora,
    "qlora": with_qlora,
    "twice": twice_after_an_evaluation,
    "subclassed afterwards": subclassed_afterwards,
    "model_init": with_model_init,
    "seq2seq": seq2seq,
    "through a helper": through_a_helper,
    "own preparation": plain(Preparing, arguments=EVALUATED, eval_dataset=DATA[:5]),
    "flattened experts": plain(
        build=lambda: sparse("mixtral", output_router_logits=True),
        data_collator=transformers.DataCollatorWithFlattening(),
    ),
    "distilled": distilled,
}


@pytest.mark.parametrize(("script", "layout"), matrix(SCRIPTS, ["pp", "zero 3"], quick=[]))
def test_scripts(ranks, tmp_path, script, layout):
    run, (count, pins) = SCRIPTS[script], LAYOUTS[layout]
    logs_match(ranks(count), lambda *given: run(*given).state.log_history, tmp_path, layout=pins)


@pytest.mark.long
@pytest.mark.parametrize("arguments", [{"bf16": True}, {"torch_compile": True}], ids=["bf16", "compiled"])
def test_the_plan_takes_the_precision_and_compilation(ranks, tmp_path, arguments):
    def script(wrap, folder, arguments):
        trainer = trained(wrap(Trainer), folder, arguments=arguments)
        return trainer.state.log_history, getattr(trainer, "parallel", None) and trainer.parallel.plan.subject

    expected, _ = alone(script, tmp_path, {"bf16": "bf16" in arguments})
    found, subject = on_ranks(ranks(2), script, tmp_path, arguments, layout=LAYOUTS["zero 3"][1])[0]
    assert subject.compile == ("torch_compile" in arguments)
    assert (subject.precision and subject.precision.param_dtype) == ("bfloat16" if "bf16" in arguments else None)
    assert_same_logs(found, expected, 2 * torch.finfo(torch.bfloat16).eps if "bf16" in arguments else 1e-4)


@pytest.mark.long
def test_a_loss_scale_that_overflows_skips_the_update_on_every_stage(ranks, tmp_path):
    def script(wrap, folder):
        trainer = wrap(Trainer)(llama(2), TrainingArguments(**settings(folder, max_steps=5)), padded, DATA)
        accelerator = trainer.accelerator  # which makes a scaler only for a GPU
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=math.inf)
        accelerator.unscale_gradients = lambda *_: accelerator.scaler.unscale_(trainer.optimizer.optimizer)

        class Settling(TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                accelerator.scaler.update(1024.0)

        trainer.add_callback(Settling())
        trainer.train()
        assert not math.isfinite(trainer.state.log_history[0]["grad_norm"])
        return trainer.state.log_history[1:]

    logs_match(ranks(2), script, tmp_path, layout=LAYOUTS["pp"][1])


@pytest.mark.long
@pytest.mark.parametrize("preprocess", [None, lambda logits, _: torch.tensor(logits.tolist())], ids=["whole", "python"])
def test_a_trainer_without_training_data_predicts(ranks, tmp_path, preprocess):
    def script(wrap, folder):
        arguments = TrainingArguments(**settings(folder))
        trainer = wrap(Trainer)(classifier(), arguments, classified, preprocess_logits_for_metrics=preprocess)
        return trainer.predict(DATA[:7])

    expected = alone(script, tmp_path)
    for found in on_ranks(ranks(2), script, tmp_path, layout=LAYOUTS["pp"][1]):
        assert found.predictions == pytest.approx(expected.predictions, abs=1e-5)
        assert found.label_ids.tolist() == expected.label_ids.tolist()
        assert found.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-5)


@pytest.mark.long
def test_neftune_adds_noise_to_training_alone(ranks, tmp_path):
    def script(wrap, folder, alpha):
        arguments = {"neftune_noise_alpha": alpha, "learning_rate": 0.0, "max_steps": 2}
        trainer = trained(wrap(Trainer), folder, arguments=arguments)
        return trainer.state.log_history[0]["loss"], trainer.evaluate(DATA[:4])["eval_loss"]

    quiet, (loss, evaluated) = alone(script, tmp_path, None), on_ranks(ranks(2), script, tmp_path, 5.0)[0]
    assert abs(loss - quiet[0]) > 1e-3 and evaluated == pytest.approx(quiet[1], rel=1e-5)


@pytest.mark.long
def test_accumulated_steps_share_the_cost_of_their_sums_and_update():
    def seconds(steps):
        loss_fn = MethodLoss(lambda model, inputs, *_: model(**inputs).loss, None, set(), set(), steps)
        plan = sp.Planner(llama(1), padded(DATA[:4]), loss_fn=loss_fn).search(
            sp.Cluster.preset("cpu", 1, 2), LAYOUTS["ddp"][1]
        )
        return plan.stages[0].time.optimizer, plan.stages[0].time.data_axis

    (update, sums), (shared_update, shared_sums) = seconds(1), seconds(8)
    assert shared_update == pytest.approx(update / 8) and shared_sums < sums / 4
