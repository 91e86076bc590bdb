"""Attention lowered as for a GPU, and run on the CPU's fused kernel."""

import contextlib
from unittest import mock

import pytest
import torch

import stageplan as sp
from stageplan.sharding.rules.attention import attention_kernel
from tests.support.compare import Pair
from tests.support.marks import long
from tests.support.models import fast_links, llama, tokens

KERNEL = "aten::_scaled_dot_product_flash_attention_for_cpu"


def heads_of_each_kernel(tp, key_heads, recompute, compile):
    """The query's, key's and value's, in a step whose gradients match one process's."""
    as_on_a_gpu = mock.patch("stageplan.lower.attention.attention_kernel", lambda *a: attention_kernel(*a[:2], False))
    layout = sp.Layout(tp=tp, microbatches=1, recompute=recompute, split_weights=True)
    with as_on_a_gpu, torch.compiler.set_stance(force_backend="aot_eager") if compile else contextlib.nullcontext():
        options = {"cluster": fast_links(tp), "compile": compile}
        pair = Pair(lambda: llama(1, num_key_value_heads=key_heads), tokens(), layout, **options)
        pair.step(tokens())
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
            pair.parallel.step(tokens())
    # A dispatch mode passes a call on, and that shows as a second one within the first.
    kernels = [event for event in profile.events() if event.name == KERNEL]
    runs = [event for event in kernels if any(child.name == "aten::empty" for child in event.cpu_children)]
    return [[shape[1] for shape in event.input_shapes[:3]] for event in runs]


@pytest.mark.parametrize(
    ("tp", "key_heads", "recompute", "compile"),
    [
        long(1, 4, "selective", False),
        (2, 1, "selective", False),  # the ranks share the one key head
        long(2, 4, "none", False),
        long(1, 4, "full", False),
        long(1, 4, "selective", True),
        long(2, 1, "selective", True),
    ],
)
def test_heads_are_repeated_and_only_full_recomputation_runs_the_kernel_again(ranks, tp, key_heads, recompute, compile):
    for found in ranks(tp).run(heads_of_each_kernel, tp, key_heads, recompute, compile):
        assert found == [[8 // tp] * 3] * (2 if recompute == "full" else 1)
