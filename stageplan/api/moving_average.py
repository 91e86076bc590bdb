"""`MovingAverage`: an exponential moving average of the weights, as the state of an optimizer."""

import contextlib
from collections.abc import Iterator
from numbers import Real
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from stageplan.errors import InputError
from stageplan.torch_internals import laid_out_as, local


class MovingAverage(Optimizer):
    """It starts from the weights, and `step` moves it toward them by `1 - decay`. It is sharded as they are."""

    updates_weights = False
    _is_applied = False

    def __init__(self, parameters: Any, decay: float) -> None:
        if not isinstance(decay, Real) or not 0 <= decay <= 1:
            raise InputError(f"decay must be a number from 0 to 1, not {decay!r}.")
        super().__init__(parameters, {"decay": decay})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        for parameter in self.param_groups[-1]["params"]:
            if parameter.requires_grad and parameter.dtype.itemsize < 4:
                raise InputError(
                    f"In {parameter.dtype} an average's small moves would round away. Keep master weights."
                )
            if parameter.requires_grad:
                average = _shard(parameter).clone()
                self.state[parameter]["average"] = (
                    laid_out_as(parameter, average) if isinstance(parameter, DTensor) else average
                )

    def _pairs(self) -> Iterator[tuple[float, torch.Tensor, torch.Tensor]]:
        """Each decay, with this rank's shards of a weight and of its average."""
        for group in self.param_groups:
            for parameter in group["params"]:
                if (average := self.state.get(parameter, {}).get("average")) is not None:
                    yield group["decay"], _shard(parameter), _shard(average)

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        self._refuse_if_applied("step")
        for decay, weight, average in self._pairs():
            average.lerp_(weight, 1 - decay)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """It uses no gradients, and leaves them to the optimizer that does."""

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """For a while, the model has the average as its weights. Its own wait on the host."""
        self._refuse_if_applied("applied")
        own = [(weight, weight.to("cpu", copy=True), average) for _, weight, average in self._pairs()]
        self._is_applied = True
        try:
            for weight, _, average in own:
                weight.copy_(average)
            yield
        finally:
            self._is_applied = False
            for weight, before, _ in own:
                weight.copy_(before)

    def _refuse_if_applied(self, name: str) -> None:
        if self._is_applied:
            raise InputError(f"{name}() was called while the average is applied. Call it outside that block.")


def _shard(tensor: torch.Tensor) -> torch.Tensor:
    return (local(tensor) if isinstance(tensor, DTensor) else tensor).detach()
