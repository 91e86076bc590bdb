"""The peak memory of mixtures of experts on four CPU ranks, beside the prediction, under even and the worst routing.

make bench NAME=experts-memory
"""

import itertools
import sys

import torch.distributed as dist
from support.measuring import peak_bytes, show
from support.models import mixture_of_experts

import stageplan as sp
from stageplan.report.summary import layout_line

MOST_OVER = 1.02
LAYOUTS = [
    sp.Layout(pp=1, dp=4, ep=4, zero=0, microbatches=1, recompute="none"),
    sp.Layout(pp=1, dp=4, ep=4, zero=3, microbatches=1, recompute="full"),
    sp.Layout(pp=1, dp=4, ep=2, zero=3, microbatches=2, recompute="selective"),
    sp.Layout(pp=1, dp=4, ep=2, zero=1, microbatches=2, recompute="none"),
    sp.Layout(pp=1, dp=2, tp=2, ep=4, zero=2, microbatches=1, recompute="none"),
    sp.Layout(pp=1, dp=2, cp=2, ep=4, zero=1, microbatches=1, recompute="none"),
    sp.Layout(pp=2, dp=2, ep=2, zero=1, microbatches=4, schedule="1f1b", recompute="none"),
    sp.Layout(pp=1, dp=4, ep=1, zero=3, microbatches=1, recompute="none"),
    sp.Layout(pp=1, tp=4, ep=1, microbatches=1, recompute="none", split_weights=True),
]

dist.init_process_group("gloo")
worst = 0.0
show(f"{'':84}{'routing':>12}{'predicted MiB':>15}{'measured':>10}")
for layout, is_even in itertools.product(LAYOUTS, (True, False)):
    model, batch = mixture_of_experts(rows=8, length=512, width=128)
    for name, bias in model.named_buffers():
        if name.endswith("score_correction_bias") and not is_even:
            bias[: model.config.num_experts_per_tok] = 10  # these are all on the first rank
    parallel = sp.parallelize(model, batch, layout=layout)
    peaks, plan = peak_bytes(parallel, batch), parallel.plan
    ratio, stage = max(
        ((max(peaks[r] for r in s.ranks) / s.peak_memory_bytes, s) for s in plan.stages), key=lambda e: e[0]
    )
    routing, worst = "even" if is_even else "one rank", max(worst, ratio)
    name = f"{layout_line(plan.layout)}, {layout.recompute}"
    show(f"{name:84}{routing:>12}{stage.peak_memory_bytes / 2**20:15.1f}{ratio - 1:+10.1%}")
    parallel.close()
dist.destroy_process_group()
sys.exit(worst > MOST_OVER)
