"""Puts weights in the model for a run of a region's Python, and checks that it leaves them alone."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import nn

from stageplan.capture.eager.callees import Unfit
from stageplan.modules import restoring_dicts
from stageplan.torch_internals import has_gradient_hooks, own_tensors, version_of

Slots = Sequence[tuple[nn.Module, str]]
"""The places in which the model holds one parameter."""
Weights = Sequence[tuple[Slots, torch.Tensor]]
CHANGES_A_PARAMETER = "it changes a parameter in place. Do that outside the forward pass."
HOOKS_A_GRADIENT = "it puts a hook on the gradient of an argument or a weight, and would see only a part of that."


@contextlib.contextmanager
def in_their_slots(weights: Weights, replaces: Callable[[torch.Tensor], bool] = lambda _: True) -> Iterator[None]:
    """`replaces` is asked of what a slot holds. The user may have put something there, as `functional_call` does."""
    tables = {module: own_tensors(module)[0] for slots, _ in weights for module, _ in slots}
    with restoring_dicts(tables.values()):
        for slots, weight in weights:
            for module, key in slots:
                if replaces(tables[module][key]):
                    tables[module][key] = weight
        yield


@contextlib.contextmanager
def left_alone(weights: Sequence[torch.Tensor], compares_values: bool) -> Iterator[None]:
    """To compare values finds a write through `.data` too, and waits for the device."""

    @torch.no_grad()
    def marks() -> object:
        sums = [weight.abs().sum(dtype=torch.float64) for weight in weights if compares_values]
        return list(map(version_of, weights)), sums and torch.stack(sums).nan_to_num().tolist()

    before = marks()
    yield
    if marks() != before:
        raise Unfit(CHANGES_A_PARAMETER)
    if any(map(has_gradient_hooks, weights)):
        raise Unfit(HOOKS_A_GRADIENT)
