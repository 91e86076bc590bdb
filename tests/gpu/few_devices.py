"""Offloading and QLoRA beside plain PyTorch. Each fails on other losses, or if it takes more memory than planned."""

import contextlib
import importlib.util

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaForCausalLM

import stageplan as sp
from tests.gpu.checks import MAIN_JOB, Row, beside_plain_pytorch, in_plain_pytorch, saved, text_batches, train_plain
from tests.gpu.device import BFLOAT16, in_a_new_process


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
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, use_cache=False)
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
