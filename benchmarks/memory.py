"""Predicted peak memory against the measured bytes of tensors, on four CPU ranks.

make bench NAME=memory
"""

import functools
import sys

import torch
import torch.distributed as dist
from support.measuring import peak_bytes, show
from support.models import gpt2, llama, tokens, vit
from torch.distributed.fsdp import MixedPrecisionPolicy

import stageplan as sp
from stageplan.plan.schedule import SCHEDULES

MOST_OVER, MOST_UNDER = 0.10, 0.02
wide = functools.partial(llama, rows=16)


def padded(layers=4):
    """Rows so long that the masks count. One is shorter than the others."""
    model, _ = llama(vocabulary=512, layers=layers)
    batch = tokens(512, 4, 512) | {"attention_mask": torch.ones(4, 512, dtype=torch.long)}
    batch["attention_mask"][0, 400:] = 0
    return model, batch


BFLOAT16 = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)}
CASES = [
    *((wide, {"dp": 4, "zero": zero, "microbatches": 2}, {}) for zero in range(4)),
    *((wide, {"dp": 4, "zero": zero, "microbatches": 2}, BFLOAT16) for zero in range(4)),
    *((wide, {"pp": 2, "dp": 2, "zero": 1, "microbatches": 4, "schedule": name}, {}) for name in SCHEDULES),
    *(
        (wide, {"dp": 4, "zero": 3, "microbatches": 1, "recompute": level}, {})
        for level in ("none", "selective", "full")
    ),
    (wide, {"dp": 4, "zero": 3, "shard_group": 2, "microbatches": 2}, {}),
    (llama, {"tp": 4, "microbatches": 1, "split_weights": True}, {}),
    (llama, {"dp": 2, "tp": 2, "zero": 3, "microbatches": 1, "split_weights": True, "recompute": "full"}, {}),
    (llama, {"pp": 2, "tp": 2, "microbatches": 2, "schedule": "1f1b"}, {}),
    (llama, {"pp": 4, "microbatches": 8, "schedule": "1f1b", "recompute": "selective"}, {}),
    (gpt2, {"pp": 2, "tp": 2, "microbatches": 2, "schedule": "1f1b", "split_weights": True}, {}),
    (gpt2, {"pp": 2, "dp": 2, "zero": 3, "microbatches": 2, "schedule": "gpipe"}, {}),
    (vit, {"dp": 2, "tp": 2, "zero": 2, "microbatches": 2}, {}),
    (vit, {"pp": 4, "microbatches": 8, "schedule": "interleaved-1f1b", "chunks": 2, "recompute": "full"}, {}),
    (padded, {"dp": 4, "zero": 3, "microbatches": 1}, {}),
    (padded, {"tp": 4, "microbatches": 2, "split_weights": True}, {}),
    (padded, {"dp": 2, "tp": 2, "zero": 1, "microbatches": 1, "recompute": "selective"}, {}),
    (padded, {"pp": 2, "tp": 2, "microbatches": 4, "schedule": "1f1b", "recompute": "full"}, {}),
]

dist.init_process_group("gloo")
show(f"{'predicted MiB':>14}{'measured':>10}{'error':>8}  on the fullest rank")
errors = []
for make, pins, options in [CASES[int(at)] for at in sys.argv[1:]] or CASES:
    model, batch = make()
    parallel = sp.parallelize(model, batch, layout=sp.Layout(**pins), **options)
    predicted, measured = parallel.plan.peak_memory_bytes, max(peak_bytes(parallel, batch))
    errors.append(predicted / measured - 1)
    name = f"{type(model).__name__}{' in bfloat16' * bool(options)}{' with a mask' * (make is padded)}"
    show(f"{predicted / 2**20:14.1f}{measured / 2**20:10.1f}{errors[-1]:+8.1%}  {name}, {sp.Layout(**pins)}")
show(
    f"{len(errors)} plans: from {min(errors):+.1%} to {max(errors):+.1%} (target -{MOST_UNDER:.0%} to +{MOST_OVER:.0%})"
)
dist.destroy_process_group()
sys.exit(min(errors) < -MOST_UNDER or max(errors) > MOST_OVER)
