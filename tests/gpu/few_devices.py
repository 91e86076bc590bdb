"""Offloading, QLoRA and float8 beside plain PyTorch. Each fails on other losses, or on more memory than planned."""

import contextlib
import dataclasses
import importlib.util

import torch
from transformers import BitsAndBytesConfig, LlamaForCausalLM

import stageplan as sp
from tests.gpu.checks import (
    MAIN_JOB,
    Row,
    beside_plain_pytorch,
    in_plain_pytorch,
    loaded,
    saved,
    text_batches,
    train_plain,
)
from tests.gpu.device import BFLOAT16, DEVICE, IS_GPU, in_a_new_process
from tests.support.apart import APART, torchao


def _offloading():
    (config, shape), rows = MAIN_JOB, []
    with saved(config) as folder:
        plain = in_plain_pytorch(folder, batches := text_batches(*shape))
        for kind in ("activations", "all"):
            with torch.device("meta"):
                model = LlamaForCausalLM(config)
            layout = sp.Layout(microbatches=1, recompute="none", offload=kind)
            with contextlib.closing(
                sp.parallelize(model, batches[0], weights=folder, mp_policy=BFLOAT16, layout=layout)
            ) as parallel:
                rows.append(beside_plain_pytorch(f"offload {kind}", parallel, batches, plain))
    return rows


def offloading(seconds):
    return in_a_new_process(_offloading, seconds=seconds)


def _with_lora(folder):
    import peft

    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    model = loaded(folder, quantization_config=config)
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()


def _qlora():
    config, shape = MAIN_JOB
    with saved(config) as folder:
        plain = train_plain(_with_lora(folder), batches := text_batches(*shape))
        layout = sp.Layout(microbatches=1, recompute="none")
        parallel = sp.parallelize(_with_lora(folder), batches[0], mp_policy=BFLOAT16, layout=layout)
        return [beside_plain_pytorch("QLoRA", parallel, batches, plain)]


def qlora(seconds):
    if not importlib.util.find_spec("bitsandbytes"):
        return [Row("QLoRA", "unavailable", "bitsandbytes is not installed")]
    return in_a_new_process(_qlora, seconds=seconds)


def _in_float8(folder, recipe):
    float8 = torchao("float8")
    config = dataclasses.replace(float8.Float8LinearConfig.from_recipe_name(recipe), emulate=not IS_GPU)
    model = loaded(folder).to(DEVICE).train()
    float8.convert_to_float8_training(model.model, config=config)
    return model


def _float8():
    (config, shape), rows = MAIN_JOB, []
    with saved(config) as folder:
        for recipe, compile in (("tensorwise", False), ("tensorwise", True), ("rowwise", True)):
            plain = train_plain(_in_float8(folder, recipe), batches := text_batches(*shape), compile)
            options = {"mp_policy": BFLOAT16, "compile": compile, "layout": sp.Layout(microbatches=1, recompute="none")}
            with contextlib.closing(sp.parallelize(_in_float8(folder, recipe), batches[0], **options)) as parallel:
                rows.append(beside_plain_pytorch(f"float8, {recipe}{compile * ', compiled'}", parallel, batches, plain))
            del parallel
    return rows


def float8(seconds):
    if not (importlib.util.find_spec("torchao") or APART.exists()):
        return [Row("float8", "unavailable", "torchao is not installed")]
    return in_a_new_process(_float8, seconds=seconds)
