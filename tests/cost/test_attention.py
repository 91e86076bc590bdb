"""Which kernel runs attention, and what that costs."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import stageplan as sp
from stageplan.ir.operator import Operator, aten
from stageplan.ir.values import ROWS, Sizes, Value
from stageplan.sharding.rules.attention import AttentionKernel, attention_kernel
from tests.support.models import Calling

FUSED, REPEATED, QUADRATIC = AttentionKernel
HALF, SINGLE, DOUBLE = torch.bfloat16, torch.float32, torch.float64


def arguments(dtype=HALF, heads=2, size=64, value_size=None, keys=6, mask=None, batch=(2,), **options):
    """Four query heads of six positions."""
    return {
        "query": torch.zeros(*batch, 4, 6, size, dtype=dtype),
        "key": torch.zeros(*batch, heads, keys, size, dtype=dtype),
        "value": torch.zeros(*batch, heads, keys, value_size or size, dtype=dtype),
        "attn_mask": mask and torch.ones(mask, dtype=torch.bool),
    } | {"dropout_p": 0.0, "is_causal": False, "enable_gqa": True, **options}


CASES = {
    "grouped": ({}, FUSED),
    "float32": ({"dtype": SINGLE}, REPEATED),
    "float32, not grouped": ({"dtype": SINGLE, "heads": 4}, FUSED),
    "heads of 256": ({"size": 256}, FUSED),
    "heads over 256": ({"size": 264}, REPEATED),
    "unequal sizes": ({"value_size": 32}, REPEATED),
    "mask": ({"mask": (2, 1, 6, 6)}, REPEATED),
    "causal with more keys": ({"is_causal": True, "keys": 8}, REPEATED),
    "dropout": ({"dropout_p": 0.1}, FUSED),
    "float64": ({"dtype": DOUBLE}, QUADRATIC),
    "unaligned, which flash pads": ({"size": 20}, FUSED),
    "unaligned with a mask": ({"size": 20, "mask": (6, 6)}, QUADRATIC),
    "unaligned in float32": ({"dtype": SINGLE, "size": 6}, QUADRATIC),
    "broadcast heads": ({"heads": 1, "enable_gqa": False}, QUADRATIC),
    "five dimensions": ({"batch": (2, 2)}, QUADRATIC),
    "three dimensions": ({"batch": ()}, QUADRATIC),
    "mask of three dimensions": ({"mask": (1, 6, 6)}, REPEATED),
}


def kernel_for(given, on_cpu):
    args = {name: Value(tuple(a.shape), a.dtype) if torch.is_tensor(a) else a for name, a in given.items()}
    output = Value((*given["query"].shape[:-1], given["value"].shape[-1]), given["query"].dtype)
    return attention_kernel(
        Operator(aten.scaled_dot_product_attention.default, args, (output,)), Sizes({ROWS: 2}), on_cpu
    )


@pytest.mark.parametrize("case", CASES)
def test_the_kernel_on_a_gpu(case):
    settings, expected = CASES[case]
    assert kernel_for(arguments(**settings), on_cpu=False) == expected


@pytest.mark.parametrize("case", CASES)
def test_the_kernel_on_a_cpu_is_the_one_that_torch_runs(case):
    given = arguments(**CASES[case][0])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        functional.scaled_dot_product_attention(**given)
    is_fused = any("flash_attention" in event.name for event in profile.events())
    assert kernel_for(given, on_cpu=True) == (FUSED if is_fused else QUADRATIC)


def planned(dtype):
    """Eight query heads and two key heads, over one row of 4,096 positions."""

    def attend(model, *inputs):
        query, key, value = (x * model.scale for x in inputs)
        return functional.scaled_dot_product_attention(query, key, value, enable_gqa=True).sum()

    with torch.device("meta"):
        model = Calling(attend, scale=nn.Parameter(torch.empty((), dtype=dtype)))
        planner = sp.Planner(model, tuple(torch.empty(1, heads, 4096, 64, dtype=dtype) for heads in (8, 2, 2)))
    return planner.search(sp.Cluster.preset("h100-sxm", 1, 1), sp.Layout(recompute="none")).stages[0]


def test_repeated_heads_are_kept_in_place_of_the_grouped_ones_and_the_quadratic_kernel_keeps_its_scores():
    head, sums = 4096 * 64, 4 * 8 * 4096
    flash, repeated, quadratic = (planned(dtype).memory.activations for dtype in (HALF, SINGLE, DOUBLE))
    assert flash == pytest.approx(2 * (8 + 2 + 2 + 8) * head + sums, abs=64)
    assert repeated == pytest.approx(4 * (8 + 8 + 8 + 8) * head + sums, abs=64)
    assert quadratic > 8 * 8 * 4096**2


def test_plain_and_masked_attention_each_go_by_their_own_rate():
    def attend(model, x, is_real):
        mask = None if is_real is None else is_real[:, None, None] & torch.ones(8192, 8192, dtype=torch.bool).tril()
        x = x * model.scale
        return functional.scaled_dot_product_attention(x, x, x, mask, is_causal=mask is None).sum()

    def speed_ups(is_real):
        model = Calling(attend, scale=nn.Parameter(torch.ones((), dtype=HALF)))
        planner = sp.Planner(model, (torch.empty(1, 32, 8192, 128, dtype=HALF, device="meta"), is_real))
        slow = sp.Cluster.preset("h100-sxm", 1, 1).with_device(attention_share=0.1, masked_attention_share=0.1)
        clusters = slow, slow.with_device(attention_share=0.2), slow.with_device(masked_attention_share=0.2)
        first, *others = (planner.search(each).step_seconds for each in clusters)
        return [first / seconds for seconds in others]

    assert speed_ups(None) == [pytest.approx(2, rel=0.15), 1]
    assert speed_ups(torch.ones(1, 8192, dtype=torch.bool)) == [1, pytest.approx(2, rel=0.15)]
