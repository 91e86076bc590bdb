"""A level of recomputation is one entry of one table."""

from collections import Counter
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import stageplan as sp
from stageplan.plan.recomputation import KEPT_TRAITS
from tests.support.compare import Pair
from tests.support.models import llama, tokens

LAYERS = 2
LEVELS = ("selective", "attention", "full")


def with_a_new_level():
    levels = {"selective": KEPT_TRAITS["selective"], "attention": {"ATTENTION"}, "full": KEPT_TRAITS["full"]}
    return mock.patch.dict("stageplan.plan.recomputation.KEPT_TRAITS", levels, clear=True)


def test_a_new_level_is_accepted_priced_searched_and_stored(tmp_path):
    with pytest.raises(sp.LayoutError, match=r"Layout\.recompute must be one of"):
        sp.Layout(recompute="attention")
    with torch.device("meta"):
        model = llama(8, hidden_size=1024, intermediate_size=4096, max_position_embeddings=2**16)
    planner, h100 = sp.Planner(model, tokens(1, 2**16)), sp.Cluster.preset("h100-sxm", 1, 1, memory_gib=1000)

    with with_a_new_level():
        more, new, less = (planner.search(h100, sp.Layout(recompute=level)) for level in LEVELS)
        assert more.step_seconds < new.step_seconds < less.step_seconds
        assert more.peak_memory_bytes > new.peak_memory_bytes > less.peak_memory_bytes

        tight = h100.resized(memory_gib=1.01 * new.peak_memory_bytes / h100.device.usable_share / 2**30)
        searched = planner.search(tight)
        assert "attention" in {block.level for block in searched.stages[0].blocks}
        searched.save(tmp_path / "plan.json")
        assert sp.Plan.load(tmp_path / "plan.json") == searched

    assert searched.step_seconds < planner.search(tight).step_seconds
    with pytest.raises(sp.InputError, match=r"blocks\.\d\.level"):
        sp.Plan.load(tmp_path / "plan.json")


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        self.counts[kernel.name()] += 1
        return kernel(*args, **(kwargs or {}))


def test_a_new_level_trains_and_repeats_only_what_it_does_not_keep(ranks):
    def kernels_of_a_step(level):
        pair = Pair(lambda: llama(LAYERS), tokens(), sp.Layout(tp=2, microbatches=1, recompute=level))
        pair.step(tokens())
        with Kernels() as kernels:
            pair.parallel.step(tokens())
        return kernels.counts["aten::_scaled_dot_product_flash_attention_for_cpu"], kernels.counts["aten::mm"]

    def case():
        with with_a_new_level():
            return [kernels_of_a_step(level) for level in LEVELS]

    attentions, products = zip(*ranks(2).run(case)[0])
    assert attentions == (LAYERS, LAYERS, 2 * LAYERS)
    assert products[0] < products[1] == products[2]
