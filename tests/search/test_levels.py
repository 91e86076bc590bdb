"""Each level of recomputation is priced, searched and run by its entry in one table."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import stageplan as sp
from tests.support.compare import Pair
from tests.support.models import llama, tokens

LAYERS = 2
LEVELS = ("selective", "keep-attention", "full")


def test_keeping_attention_lies_between_the_other_levels(tmp_path):
    with torch.device("meta"):
        model = llama(8, hidden_size=1024, intermediate_size=4096, max_position_embeddings=2**16)
    planner, h100 = sp.Planner(model, tokens(1, 2**16)), sp.Cluster.preset("h100-sxm", 1, 1, memory_gib=1000)

    more, kept, less = (planner.search(h100, sp.Layout(recompute=level)) for level in LEVELS)
    assert more.step_seconds < kept.step_seconds < less.step_seconds
    assert more.peak_memory_bytes > kept.peak_memory_bytes > less.peak_memory_bytes

    tight = h100.resized(memory_gib=1.01 * kept.peak_memory_bytes / h100.device.usable_share / 2**30)
    searched = planner.search(tight)
    assert "keep-attention" in {block.level for block in searched.stages[0].blocks}
    searched.save(tmp_path / "plan.json")
    assert sp.Plan.load(tmp_path / "plan.json") == searched


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        self.counts[kernel.name()] += 1
        return kernel(*args, **(kwargs or {}))


def test_each_level_trains_and_repeats_only_what_it_does_not_keep(ranks):
    def kernels_of_a_step(level):
        pair = Pair(lambda: llama(LAYERS), tokens(), sp.Layout(tp=2, microbatches=1, recompute=level))
        pair.step(tokens())
        with Kernels() as kernels:
            pair.parallel.step(tokens())
        return kernels.counts["aten::_scaled_dot_product_flash_attention_for_cpu"], kernels.counts["aten::mm"]

    attentions, products = zip(*ranks(2).run(lambda: [kernels_of_a_step(level) for level in LEVELS])[0])
    assert attentions == (LAYERS, LAYERS, 2 * LAYERS)
    assert products[0] < products[1] == products[2]
