"""What operators compute and keep, against figures worked out by hand."""

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import stageplan as sp
from stageplan.cost.kernels.profiles import profiler
from stageplan.ir.custom_functions import FunctionCall
from stageplan.ir.traits import SDPA, Trait, names_with
from tests.support.graphs import captured
from tests.support.models import llama, randn, tokens
from tests.support.sparse import Mixtures

GPU, CPU = (sp.Cluster.preset(name).device for name in ("a100-80gb", "cpu"))


class Summed(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.compute, self.weight = compute, nn.Parameter(randn(16, 16))

    def forward(self, x):
        return self.compute(x @ self.weight, self.weight).sum()


def first(capture, *names):
    return next(operator for operator in capture.graph.operators if operator.name in names)


def test_arithmetic_and_saved_tensors_come_from_torch_but_attention_is_fused():
    capture = captured(llama(1), tokens())
    linear = first(capture, "linear")
    trained, frozen = (profiler(linear, [True, weight], capture.sizes, GPU)(1) for weight in (True, False))
    assert (trained.forward_flops, trained.backward_flops) == (2 * 12 * 32 * 32, 4 * 12 * 32 * 32)
    assert (trained.saved, frozen.saved, frozen.backward_flops) == ({0, 1}, {1}, trained.forward_flops)
    attention = profiler(first(capture, SDPA), [True] * 3, capture.sizes, GPU)(1)
    heads = randn(1, 8, 12, 4)
    with FlopCounterMode(display=False) as written_out:
        (heads @ heads.mT).softmax(-1) @ heads
    _, normalisers = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(heads, heads, heads)
    assert attention.forward_flops == written_out.get_total_flops() / 2  # it is causal
    assert attention.own_saved_bytes == normalisers.nbytes


def test_attention_with_dropout_keeps_its_scores_on_a_cpu_only():
    model = Summed(lambda x, _: nn.functional.scaled_dot_product_attention(x, x * 2, x * 3, dropout_p=0.1))
    capture = captured(model, randn(8, 2, 64, 16))
    fused, plain = (profiler(first(capture, SDPA), [True] * 3, capture.sizes, on)(1) for on in (GPU, CPU))
    assert fused.own_saved_bytes == 4 * 2 * 64
    assert plain.own_saved_bytes >= 2 * 4 * 2 * 64 * 64  # the scores before and after dropout


def test_grouped_products_outside_a_region_cost_their_arithmetic():
    capture = captured(Mixtures(1, between=lambda hidden: hidden.cumsum(0)), torch.ones(4, 12, 8))
    profile = profiler(first(capture, *names_with(Trait.GROUPED_PRODUCT)), [True, True, False], capture.sizes, GPU)(1)
    flops = 2 * (4 * 12 * 2) * 8 * 16  # each token meets two experts, and the running sum needs all four rows
    assert (profile.forward_flops, profile.backward_flops) == (flops, 2 * flops)


def test_a_kept_copy_of_a_weight_does_not_grow_with_the_rows():
    def halved(x, weight):
        with torch.autocast("cpu", torch.bfloat16):
            return nn.functional.linear(x, weight).float()

    capture = captured(Summed(halved), randn(8, 16))
    at = profiler(first(capture, "linear"), [True, True], capture.sizes, CPU)
    assert [at(rows).own_saved_bytes for rows in (1, 8)] == [2 * 16 * 16 + 2 * 16, 2 * 16 * 16 + 8 * 2 * 16]


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x * x

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        return gradient * (3 * (x * x))


def test_a_function_costs_all_its_kernels_and_temporaries():
    capture = captured(Summed(lambda x, _: Cube.apply(x)), randn(8, 16))
    cube = next(operator for operator in capture.graph.operators if isinstance(operator.target, FunctionCall))
    profile, tensor = profiler(cube, [True], capture.sizes, GPU)(8), 8 * 16 * 4
    assert (profile.forward_bytes, profile.backward_bytes) == (6 * tensor, 8 * tensor)
    assert profile.temporary_bytes == tensor
