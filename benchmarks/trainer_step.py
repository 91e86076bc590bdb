"""Times a Trainer's update on two CPU ranks, beside the stock class under DDP.

make bench NAME=trainer-step
"""

import functools
import sys
import warnings

import torch
import torch.distributed as dist
import transformers
from support.measuring import show
from support.models import llama
from support.trainers import misses_target

import stageplan as sp

CASES = {  # rows for each rank, their length, that of a document, batches and updates in a turn, and the target
    "plain rows": (4, 128, None, 1, 8, 1.05),
    "plain rows, accumulated": (4, 128, None, 4, 3, 1.05),
    "packed rows": (1, 4096, 256, 1, 3, 0.7),
}


def examples(count, length, document):
    for ids in torch.randint(4096, (count, length), generator=torch.Generator().manual_seed(0)):
        positions = torch.arange(length) % (document or length)
        packing = {"position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}
        yield {"input_ids": ids, "labels": ids} | (packing if document else {})


dist.init_process_group("gloo")
warnings.filterwarnings("ignore", "Steps take")  # the other contender's updates lie between its own
classes = transformers.Trainer, sp.trainer(transformers.Trainer, cluster=sp.Cluster.calibrate())
show(f"torch {torch.__version__}, transformers {transformers.__version__}")
misses = 0
for name, (rows, length, document, accumulated, updates, target) in CASES.items():
    data = list(examples(2 * rows * accumulated * (updates + 1), length, document))
    builds = (functools.partial(cls, llama()[0], train_dataset=data) for cls in classes)
    misses += misses_target(name, target, *builds, rows, accumulated, updates)
dist.destroy_process_group()
sys.exit(bool(misses))
