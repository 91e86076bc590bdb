"""TRL's trainers that call the model, beside the stock class under DDP on the same ranks."""

import copy
import functools
import types
from unittest import mock

import datasets
import peft
import pytest
import torch
import torch.distributed as dist
import trl
from safetensors.torch import load_file
from transformers import LlamaForCausalLM, LlamaForSequenceClassification
from trl.generation.vllm_generation import VLLMGeneration

import stageplan as sp
from stageplan.api.trainer.calls.sampling import feed_vllm
from stageplan.regions.head.region import HeadAndLoss
from stageplan.runtime.state.released import ReleasedParameter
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
    return llama(2, tie_word_embeddings=True, pad_token_id=0, eos_token_id=1, bos_token_id=None, **changes)


def scorer():
    return roughened(LlamaForSequenceClassification(model(num_labels=1).config))


def low_numbers(completion_ids, **_):
    return [-sum(ids) / 96 / len(ids) for ids in completion_ids]


def trainer_of(kind, wrap, folder, changes=(), **given):
    prompts, answers, others = texts(0), [f" {text}" for text in texts(1)], [f" {text}" for text in texts(2)]
    columns, arguments, policy = (
        {"prompt": prompts},
        {},
        scorer() if kind == "Reward" else model(),
    )
    if kind in ("DPO", "Reward"):
        columns |= {"chosen": answers, "rejected": others}
    if kind == "KTO":
        columns |= {"completion": answers, "label": [at % 3 > 0 for at in range(len(answers))]}
    if kind in ("DPO", "KTO") and "peft_config" not in given:
        given = {"ref_model": model()} | given
    if kind in ("GRPO", "RLOO"):
        has_reference = "peft_config" in given and "use_vllm" not in dict(changes)  # which needs no other model
        arguments = SAMPLING | {"num_generations": 2, "beta": 0.1 * has_reference}
        given = {"reward_funcs": [low_numbers, scorer()], "reward_processing_classes": [None, word_tokenizer()]} | given
    if kind == "Distillation":
        arguments, given = SAMPLING, {"teacher_model": model()} | given
    data = datasets.Dataset.from_dict(columns)
    if "precompute_ref_log_probs" in dict(changes):  # rank 0 caches those beside the data
        if dist.get_rank() == 0:
            data.save_to_disk(folder / "data")
        dist.barrier()
        data = datasets.load_from_disk(folder / "data")
    if "use_vllm" in dict(changes):
        if dist.get_rank() == 0:
            policy.save_pretrained(folder / "base")
        dist.barrier()
        policy.name_or_path = str(folder / "base")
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
    ("kind", "name"), [long("GRPO", "pp"), *(long(kind, "zero-3") for kind in KINDS), long("DPO", "pp")]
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
        with mock.patch("stageplan.api.trainer.calls.calling._MOST_SHARE_KEPT_WHOLE", 0):
            trainer = beside_ddp(script, tmp_path, kind, layout=LAYOUTS["pp"])
        (other,) = trainer._others
        assert all(isinstance(parameter, ReleasedParameter) for parameter in other.parameters())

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


class Vllm:
    """What TRL uses of `vllm.LLM` before release 0.36, on the same device. It starts with wrong weights."""

    def __init__(self, model, **_):
        self.model = LlamaForCausalLM.from_pretrained(model)
        for parameter in self.model.parameters():
            parameter.data.fill_(torch.nan)
        self.llm_engine = self.model_executor = self.driver_worker = self.model_runner = self
        self.reset_prefix_cache = self.reset_encoder_cache = lambda: None

    def reload_weights(self, weights_iterator, is_checkpoint_format):
        assert is_checkpoint_format
        for name, tensor in weights_iterator:
            self.model.get_parameter(name).data.copy_(tensor)

    def generate(self, prompts, sampling_params, use_tqdm):
        return [self.complete(prompt["prompt_token_ids"], sampling_params) for prompt in prompts]

    @torch.no_grad()
    def complete(self, prompt, options):
        ids, scores = [], []
        for _ in range(options.max_tokens):
            logits = self.model(torch.tensor([prompt + ids])).logits[0, -1] / options.temperature
            ids.append(int(logits.softmax(0).multinomial(1)))
            scores.append({ids[-1]: types.SimpleNamespace(rank=1, logprob=float(logits.log_softmax(0)[ids[-1]]))})
        return types.SimpleNamespace(
            prompt_token_ids=prompt, outputs=[types.SimpleNamespace(token_ids=ids, logprobs=scores)]
        )


@pytest.mark.parametrize("given", [long({}), LORA], ids=["whole", "merged"])
def test_vllm_samples_with_the_plans_weights(ranks, tmp_path, given):
    def case():
        package = {
            "LLM": Vllm,
            "SamplingParams": types.SimpleNamespace,
            "is_vllm_available": lambda min_version=None: not min_version,
        }
        changes = {"use_vllm": True, "vllm_mode": "colocate"}
        with mock.patch.multiple("trl.generation.vllm_generation", create=True, **package):
            beside_ddp(functools.partial(script, **given), tmp_path, "GRPO", changes, layout=LAYOUTS["pp"])

    ranks(2).run(case)


@pytest.mark.long
def test_a_vllm_server_with_adapters_finds_the_trained_one_in_a_folder(ranks, tmp_path):
    def case():
        with launched():
            trainer = trainer_of("GRPO", lambda cls: sp.trainer(cls, layout=LAYOUTS["pp"]), tmp_path, **LORA)
            trainer.train()
            sampler = object.__new__(VLLMGeneration)
            vars(sampler).update(model=trainer.model, accelerator=trainer.accelerator, mode="server", lora_sync=True)
            vars(sampler).update(_lora_version=0, _lora_dir=str(tmp_path), _adapter_name="default")
            sampler.vllm_client, sampler._dist = mock.Mock(), trainer._dist
            feed_vllm(sampler, trainer._served)
            sampler.sync_weights()
            trainer.save_model()

    ranks(2).run(case)
    sent, saved = (load_file(folder / "adapter_model.safetensors") for folder in (tmp_path / "trl-policy-v1", tmp_path))
    torch.testing.assert_close(sent, saved, rtol=0, atol=0)
