"""Times the capture and the search for models that scan along the row or take pictures, at their real sizes.

make bench NAME=hybrid-planning [ONLY=part-of-a-name]
"""

import multiprocessing
import resource
import sys
import time

import torch
import transformers
from support.large_models import on_meta, planner_for
from torch.distributed.fsdp import MixedPrecisionPolicy

import stageplan as sp
from stageplan.report.summary import layout_line

MOST_CPU_SECONDS, MOST_GIB = 45, 2
NODES = {"Qwen3.5-9B": 2, "Nemotron-H-8B": 2, "Jamba-52B": 8, "Qwen3-Next-80B-A3B": 8}
PICTURES = "Qwen3-VL-8B"
JOBS = [(name, nodes, length) for name, nodes in NODES.items() for length in (4096, 131_072)] + [(PICTURES, 2, 4096)]
TOKENS_FOR_A_NODE = 2**18


def planner_with_pictures(rows, length):
    """Each row has a picture of 768 × 1,024 pixels."""
    text = {"hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config={"out_hidden_size": 4096})
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(config)
    ids = torch.randint(1000, (rows, length))
    ids[:, 9], ids[:, 10 : 10 + 768] = config.vision_start_token_id, config.image_token_id
    batch = {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}
    batch["mm_token_type_ids"] = (ids == config.image_token_id).long()
    batch["image_grid_thw"] = torch.tensor([[1, 48, 64]] * rows)
    batch["pixel_values"] = torch.ones(1, 1).expand(rows * 48 * 64, 3 * 2 * config.vision_config.patch_size**2)
    return sp.Planner(model, batch, mp_policy=MixedPrecisionPolicy(torch.bfloat16))


def meets_targets(name, nodes, length):
    """In a process of its own, so that its memory is this job's."""
    torch.set_num_threads(1)
    start, rows = time.process_time(), nodes * TOKENS_FOR_A_NODE // length
    planner = planner_with_pictures(rows, length) if name == PICTURES else planner_for(on_meta(name), rows, length)
    captured = time.process_time()
    plan = planner.search(sp.Cluster.preset("h100-sxm", nodes=nodes))
    seconds, gib = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    figures = f"{8 * nodes:5}{length:8}{captured - start:9.0f}{seconds:7.0f}{gib:6.2f}"
    print(f"{name:20}{figures}   {layout_line(plan.layout)}", flush=True)
    return seconds <= MOST_CPU_SECONDS and gib <= MOST_GIB


if __name__ == "__main__":
    print(f"{'':20}{'GPUs':>5}{'tokens':>8}{'capture':>9}{'CPU s':>7}{'GiB':>6}", flush=True)
    jobs = [job for job in JOBS if not sys.argv[1:] or any(part in job[0] for part in sys.argv[1:])]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        sys.exit(not all(pool.starmap(meets_targets, jobs, chunksize=1)))
