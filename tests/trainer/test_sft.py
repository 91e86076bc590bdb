"""`sp.trainer(SFTTrainer)` logs what the stock class does in one process, with its entropy, accuracy and tokens."""

import itertools

import peft
import pytest
import torch
from safetensors.torch import load_file

from stageplan import Layout
from tests.support.models import llama
from tests.support.sparse import sparse
from tests.support.trainers import assert_same_logs, documents, logs_match, on_ranks, settings, word_tokenizer

pytestmark = [pytest.mark.own_captures, pytest.mark.long]
TEXTS = [" ".join(f"w{number}" for number in each["input_ids"]) for each in documents(41)]
LAYOUTS = {
    "pp": Layout(pp=2, microbatches=2),
    "zero 3": Layout(pp=1, dp=2, zero=3, microbatches=1),
    "tp": Layout(pp=1, tp=2, split_weights=True, microbatches=1),
    "cp": Layout(pp=1, cp=2, microbatches=1),
}
ARGUMENTS = {
    "padded": {"gradient_accumulation_steps": 2},
    "packed": {"packing": True, "max_length": 24},
    "wrapped": {"packing": True, "packing_strategy": "wrapped", "max_length": 16},
    "padding-free": {"padding_free": True, "max_length": None},
    "dft": {"loss_type": "dft"},
    "smoothed": {"label_smoothing_factor": 0.1},
    "completions": {},
    "experts": {"router_aux_loss_coef": 0.1, "gradient_accumulation_steps": 2},
    "lora": {"save_strategy": "steps", "save_steps": 4},
    "prompt tuning": {},
}


@pytest.mark.parametrize(("case", "layout"), list(itertools.product(ARGUMENTS, LAYOUTS)))
def test_logs_match(ranks, tmp_path, case, layout):
    arguments = ARGUMENTS[case]
    if layout == "cp" and case in ("smoothed", "prompt tuning"):
        pytest.skip("These slice or join positions, which rules cp out.")

    def script(wrap, folder):
        import datasets
        import trl

        datasets.disable_progress_bars()
        columns = {"prompt": [f"{text} " for text in TEXTS[::-1]], "completion": TEXTS}
        data = datasets.Dataset.from_dict(columns if case == "completions" else {"text": TEXTS})
        adapters = {
            "lora": peft.LoraConfig(r=2, task_type="CAUSAL_LM"),
            "prompt tuning": peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"),
        }
        trainer = wrap(trl.SFTTrainer)(
            sparse("mixtral") if case == "experts" else llama(2),
            trl.SFTConfig(**settings(folder, eval_strategy="steps", eval_steps=4, **arguments)),
            train_dataset=data,
            eval_dataset=data.select(range(11)),
            processing_class=word_tokenizer(),
            peft_config=adapters.get(case),
        )
        trainer.train()
        return trainer.state.log_history

    logs = logs_match(ranks(2), script, tmp_path, layout=LAYOUTS[layout])
    assert {"entropy", "mean_token_accuracy", "num_tokens"} < logs[0].keys()
    if case == "lora":
        saved = (load_file(tmp_path / n / "checkpoint-4" / "adapter_model.safetensors") for n in ("ranks", "alone"))
        torch.testing.assert_close(*saved, rtol=1e-3, atol=1e-5)


def test_an_adapter_on_a_meta_model_resumes_from_a_checkpoint_without_the_base(ranks, tmp_path):
    llama(2, vocab_size=4096).save_pretrained(tmp_path / "base")

    def init_fn(module):
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.reset_lora_parameters("default", True)

    def script(wrap, resumed):
        import datasets
        import trl

        with torch.device("meta"):
            model = llama(2, vocab_size=4096)
        trainer = wrap(trl.SFTTrainer)(
            model,
            trl.SFTConfig(**settings(tmp_path / "run", save_strategy="steps", save_steps=2)),
            train_dataset=datasets.Dataset.from_dict({"text": TEXTS}),
            processing_class=word_tokenizer(),
            peft_config=peft.LoraConfig(r=2, task_type="CAUSAL_LM"),
        )
        trainer.train(resumed)
        return [{name: entry[name] for name in ("loss", "grad_norm")} for entry in trainer.state.log_history[:4]]

    options, checkpoint = {"weights": tmp_path / "base", "init_fn": init_fn}, tmp_path / "run" / "checkpoint-2"
    expected = on_ranks(ranks(2), script, None, layout=LAYOUTS["pp"], **options)[0]
    assert_same_logs(on_ranks(ranks(2), script, str(checkpoint), layout=LAYOUTS["tp"], **options)[0], expected)
    stored_bytes = sum(path.stat().st_size for path in checkpoint.rglob("*") if path.is_file())
    assert stored_bytes < (tmp_path / "base" / "model.safetensors").stat().st_size / 4
