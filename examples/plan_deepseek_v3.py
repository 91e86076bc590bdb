"""Plans DeepSeek-V3 for 256 H100s, from transformers' default config. It needs no GPU, no weights and no download.

python examples/plan_deepseek_v3.py
"""

import torch
from rich.console import Console
from torch.distributed.fsdp import MixedPrecisionPolicy
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

import stageplan as sp

with torch.device("meta"):
    model = DeepseekV3ForCausalLM(DeepseekV3Config())
    ids = torch.zeros(512, 4096, dtype=torch.long)

with Console(stderr=True).status("Capturing DeepSeek-V3 and searching for a plan"):
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    planner = sp.Planner(model, {"input_ids": ids, "labels": ids}, mp_policy=policy, compile=True)
    plan = planner.search(sp.Cluster.preset("h100-sxm", nodes=32))
print(plan)
