"""Plans Llama-3-70B at 4,096 tokens for machines that it does not fit as it is. Steps are predictions.

make bench NAME=few-devices
"""

import sys
import time

import peft
import torch
from support.large_models import on_meta
from torch.distributed.fsdp import MixedPrecisionPolicy

import stageplan as sp
from stageplan.report.summary import layout_line
from stageplan.report.units import format_bytes, format_seconds

MOST_CPU_SECONDS = 45


def with_lora(model):
    return peft.get_peft_model(model.bfloat16(), peft.LoraConfig(r=16, target_modules="all-linear"))


JOBS = {
    "full fine-tuning on 8 H100s": ("h100-sxm", lambda model: model, {}),
    "QLoRA on two RTX 4090s": ("rtx-4090", with_lora, {"quantize": "nf4"}),
}
is_met = True
for name, (preset, prepare, options) in JOBS.items():
    model, ids, start = prepare(on_meta("70B")), torch.zeros(8, 4096, dtype=torch.long), time.process_time()
    policy = MixedPrecisionPolicy(torch.bfloat16)
    planner = sp.Planner(model, {"input_ids": ids, "labels": ids}, mp_policy=policy, **options)
    plan, seconds = planner.search(sp.Cluster.preset(preset)), time.process_time() - start
    print(f"{name}, 8 rows: {seconds:.0f} CPU s (target {MOST_CPU_SECONDS})\n  {layout_line(plan.layout)}")
    print(f"  {format_seconds(plan.step_seconds)} a step, {format_bytes(plan.host_bytes)} on the host", flush=True)
    is_met &= seconds <= MOST_CPU_SECONDS
sys.exit(not is_met)
