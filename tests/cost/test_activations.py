"""What a plan keeps for backward, against figures worked out by hand."""

import pytest
import torch
from torch import nn

import stageplan as sp
from tests.support.models import randn

ROWS, LENGTH, WIDTH = 4, 6, 16
TENSOR_BYTES = 4 * ROWS * LENGTH * WIDTH


def memory(model, inputs, recompute="none"):
    plan = sp.Planner(model, inputs).search(
        sp.Cluster.preset("cpu", devices_per_node=1), sp.Layout(microbatches=1, recompute=recompute)
    )
    return plan.stages[0].memory


class Rearranged(nn.Module):
    """`tanh` keeps its result and `sin` its input, which is one tensor if `rearrange` gives a view."""

    def __init__(self, rearrange):
        super().__init__()
        self.rearrange, self.scale = rearrange, nn.Parameter(randn(WIDTH))

    def forward(self, x):
        return self.rearrange((x * self.scale).tanh()).sin().sum()


@pytest.mark.parametrize(
    ("rearrange", "copies"),
    [
        (lambda x: x.flatten(1), 0),
        (lambda x: x.contiguous(), 0),
        (lambda x: x.transpose(1, 2), 0),
        (lambda x: (x.transpose(1, 2).exp()).transpose(1, 2).flatten(1), 1),  # that of `exp`, whose strides follow
        (lambda x: x.transpose(1, 2).flatten(1), 1),
        (lambda x: x.transpose(1, 2).contiguous(), 1),
        (lambda x: x[:, :, None].expand(-1, -1, 3, -1).flatten(1, 2), 3),
    ],
)
def test_a_reshape_is_kept_apart_only_where_it_copies(rearrange, copies):
    x = randn(ROWS, LENGTH, WIDTH)
    plain, found = (memory(Rearranged(each), x).activations for each in (lambda x: x, rearrange))
    assert found - plain == copies * TENSOR_BYTES


class Wide(nn.Module):
    """The middle layer needs far more than the others, so the peak is in its backward."""

    def __init__(self, is_tied):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3)))
        self.layers[1].register_forward_hook(lambda _, __, x: x.repeat(1, 1, 64).sin().unflatten(2, (64, -1)).sum(2))
        if is_tied:
            self.layers[2].weight = self.layers[0].weight

    def forward(self, x):
        return torch.sum(self.layers(x))


def test_a_tied_weights_gradient_waits_for_its_first_user():
    apart, tied = (memory(Wide(is_tied), randn(ROWS, LENGTH, WIDTH)) for is_tied in (False, True))
    assert tied.workspace - apart.workspace == 4 * WIDTH * WIDTH
