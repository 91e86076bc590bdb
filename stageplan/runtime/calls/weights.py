"""A called model's parameters on one rank, between a call and its backward."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from stageplan.runtime.state.parameters import Parameters
from stageplan.torch_internals import local, version_of


class Weights:
    adds_in_place = False
    """Whether a backward adds to `.grad` itself. That saves a copy of the gradients, but runs none of their hooks."""

    def __init__(self, named: Callable[[], Mapping[str, torch.Tensor]]) -> None:
        """They are DTensors."""
        self.named, self._updates, own = named, 0, weakref.proxy(self)
        hook = register_optimizer_step_post_hook(lambda optimizer, *_: own._after_update(optimizer))
        weakref.finalize(self, hook.remove)

    def _after_update(self, optimizer: Optimizer) -> None:
        """Fused and foreach kernels leave no trace in a DTensor's version."""
        if getattr(optimizer, "updates_weights", True):
            given = (parameter for group in optimizer.param_groups for parameter in group["params"])
            self._updates += not set(self.named().values()).isdisjoint(given)

    @property
    def version(self) -> int:
        """It grows with each write."""
        return self._updates + sum(version_of(each) + version_of(local(each)) for each in self.named().values())

    @property
    def defers_sums(self) -> bool:
        return False

    @contextlib.contextmanager
    def apart(self, trained: Sequence[torch.Tensor]) -> Iterator[list[Any]]:
        """Around a backward. Afterwards, what it yields has the new gradients, and `.grad` is as it was."""
        earlier, found = [each.grad for each in trained], list[Any]()
        for parameter in trained:
            parameter.grad = None
        yield found
        for parameter, gradient in zip(trained, earlier):
            found.append(parameter.grad)
            parameter.grad = gradient


class PlannedWeights(Weights):
    """Those of a `ParallelModel`."""

    adds_in_place = True

    def __init__(self, parameters: Parameters) -> None:
        super().__init__(lambda: parameters.named)
        self._parameters = parameters

    @property
    def defers_sums(self) -> bool:
        return self._parameters.defers_sums

    @contextlib.contextmanager
    def apart(self, trained: Sequence[Any]) -> Iterator[list[Any]]:
        parameters = self._parameters
        sums = parameters.defers_sums, parameters.unsummed
        parameters.defers_sums, parameters.unsummed = False, set()
        with super().apart(trained) as found:
            yield found
        parameters.defers_sums, parameters.unsummed = sums
        for parameter, gradient in zip(trained, found):
            if gradient is not None:
                parameters.guard.watch(gradient, parameter)
