"""Trainers whose loss cannot be captured call the model, and log what the stock class does under DDP."""

import datasets
import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from transformers import Trainer
from trl.models.utils import _ForwardRedirection

import stageplan as sp
from tests.support.marks import few_by_default
from tests.support.models import llama
from tests.support.trainers import beside_ddp, documents, launched, on_ranks, padded, settings, word_tokenizer
from tests.trainer.runs import DATA, trained

pytestmark = pytest.mark.own_captures
PIPELINE = sp.Layout(pp=2)


class Reading(Trainer):
    """It branches on a value, logs, and keeps what it has seen. It saves in a way of its own."""

    def compute_loss(self, model, inputs, **keywords):
        loss = super().compute_loss(model, inputs, **keywords)
        loss, *outputs = loss if isinstance(loss, tuple) else (loss,)
        self.log({"own": self.accelerator.gather(loss.detach()).max().item()})
        return (loss, *outputs) if outputs else loss if loss > 1 else 2 * loss

    def _save(self, output_dir=None, state_dict=None):
        if self.args.should_save:
            self.model.save_pretrained(output_dir or self.args.output_dir)


class Stepping(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        self.accelerator.backward(loss := (output := model(**inputs)).loss)
        assert output.logits.dtype == torch.float32
        return loss.detach()


class UsingParts(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        own = self.accelerator.unwrap_model(model)

        def loss_of(input_ids, attention_mask, labels):
            embedded = own.model.embed_tokens(input_ids)
            logits = own.lm_head(own.model(inputs_embeds=embedded * float(embedded.abs().max() > 0)).last_hidden_state)
            return torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels)

        loss = _ForwardRedirection()(model, own, loss_of, **inputs)
        return (loss, {}) if return_outputs else loss


class Sampling(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        ids = model.generate(torch.tensor([[2 + dist.get_rank(), 5]], device=model.device), max_new_tokens=4)
        state.log_history.append({f"sampled {at}": number for at, number in enumerate(ids[0].tolist())})


CLASSES = {"reading": Reading, "stepping": Stepping, "using parts": UsingParts}


@pytest.mark.parametrize("name", few_by_default(CLASSES, "reading"))
def test_a_subclass_that_cannot_be_captured(ranks, tmp_path, name):
    def script(wrap, folder):
        arguments = {"gradient_accumulation_steps": 2, "max_steps": 3}
        trainer = trained(wrap(CLASSES[name]), folder, arguments=arguments, callbacks=[Sampling()])
        trainer.evaluate(DATA[:7])
        trainer.save_model()
        return trainer

    ranks(2).run(lambda: beside_ddp(script, tmp_path, layout=PIPELINE) and None)
    ours, theirs = (type(llama(1)).from_pretrained(tmp_path / side).state_dict() for side in ("planned", "stock"))
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-3)


@pytest.mark.long
def test_with_a_captured_loss_a_callback_samples_and_an_override_runs_the_model(ranks, tmp_path):
    class Predicting(Trainer):
        def prediction_step(self, model, inputs, *arguments, **keywords):
            with torch.no_grad():
                return self.model(**inputs).logits[:, 0].mean(), None, None

    def script(wrap, folder):
        trainer = trained(wrap(Predicting), folder, train_dataset=DATA[:16], callbacks=[Sampling()])
        del trainer.state.log_history[-1]["total_flos"]  # a whole batch has more padding
        trainer.evaluate(DATA[:8])
        return trainer

    assert ranks(2).run(lambda: beside_ddp(script, tmp_path, layout=PIPELINE)._why_calls) == [None, None]


@pytest.mark.long
def test_an_overridden_step_gets_float32_from_a_model_that_computes_in_16_bits(ranks, tmp_path):
    def script(wrap):
        return trained(wrap(Stepping), tmp_path, arguments={"bf16": True}).parallel.plan.subject.precision.param_dtype

    assert on_ranks(ranks(2), script, layout=PIPELINE) == ["bfloat16"] * 2


@pytest.mark.long
def test_a_subclass_of_the_sft_trainer(ranks, tmp_path):
    class Doubling(trl.SFTTrainer):
        def compute_loss(self, *arguments, **keywords):
            loss = super().compute_loss(*arguments, **keywords)
            return loss if loss > 1 else 2 * loss

    def script(wrap, folder):
        arguments, data = trl.SFTConfig(**settings(folder)), datasets.Dataset.from_list(documents(16))
        trainer = wrap(Doubling)(llama(2), arguments, train_dataset=data, processing_class=word_tokenizer())
        trainer.train()
        return trainer

    ranks(2).run(lambda: beside_ddp(script, tmp_path, layout=PIPELINE) and None)


@pytest.mark.long
@pytest.mark.parametrize("layout", [PIPELINE, sp.Layout(dp=2, zero=3)])
def test_predict_with_generate(ranks, tmp_path, layout):
    def script(wrap, folder):
        sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
        config = transformers.T5Config(vocab_size=96, decoder_start_token_id=0, **sizes)
        arguments = transformers.Seq2SeqTrainingArguments(**settings(folder), predict_with_generate=True)
        trainer = wrap(transformers.Seq2SeqTrainer)(
            transformers.T5ForConditionalGeneration(config),
            arguments,
            padded,
            DATA,
            compute_metrics=lambda found: {"sampled": float(found.predictions.sum())},
        )
        trainer.train()
        assert "eval_sampled" in trainer.evaluate(DATA[:7], max_length=6)
        return trainer

    ranks(2).run(lambda: beside_ddp(script, tmp_path, layout=layout) and None)


@pytest.mark.long
@pytest.mark.parametrize(
    "loss", ["MultipleNegativesRankingLoss", "CachedMultipleNegativesRankingLoss", "MatryoshkaLoss"]
)
def test_sentence_transformers_with_in_batch_negatives(ranks, tmp_path, loss):
    st = pytest.importorskip("sentence_transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=96, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path / "base")
    word_tokenizer().save_pretrained(tmp_path / "base")

    def script(wrap, folder):
        import sentence_transformers as st
        from sentence_transformers.sentence_transformer import evaluation, losses

        texts = [[" ".join(f"w{n}" for n in each["input_ids"]) for each in documents(16, seed=at)] for at in range(2)]
        model, data = st.SentenceTransformer(str(tmp_path / "base")), datasets.Dataset.from_dict(dict(zip("ab", texts)))
        options = {"mini_batch_size": 1} if "Cached" in loss else {}
        if loss == "MatryoshkaLoss":
            options = {"loss": losses.MultipleNegativesRankingLoss(model), "matryoshka_dims": [16, 8]}
        arguments = st.SentenceTransformerTrainingArguments(**settings(folder, save_strategy="steps", save_steps=2))
        trainer = wrap(st.SentenceTransformerTrainer)(
            model,
            arguments,
            data,
            data,
            getattr(losses, loss)(model, **options),
            evaluation.TranslationEvaluator(*texts),
        )
        trainer.train()
        trainer.evaluate()
        trainer.save_model()
        return trainer

    ranks(2).run(lambda: beside_ddp(script, tmp_path, layout=PIPELINE) and None)
    ours, theirs = (st.SentenceTransformer(str(tmp_path / side)).encode("w3 w4") for side in ("planned", "stock"))
    assert ours == pytest.approx(theirs, abs=1e-3)


@pytest.mark.long
def test_on_other_ranks_a_run_keeps_the_rows_of_an_update_or_says_how_to(ranks, tmp_path):
    def run(rows, checkpoint=None):
        arguments = settings(tmp_path, per_device_train_batch_size=rows, save_strategy="steps", save_steps=2)
        with launched():
            trainer = sp.trainer(Stepping)(llama(2), transformers.TrainingArguments(**arguments), padded, DATA)
            trainer.train(checkpoint)
        return trainer._batching.accumulation_steps

    def resume():
        with pytest.raises(sp.InputError, match="updates have 4 rows"):
            run(3, str(tmp_path / "checkpoint-2"))
        return run(2, str(tmp_path / "checkpoint-2"))

    ranks(2).run(run, 2)
    assert ranks(1).run(resume) == [2]
