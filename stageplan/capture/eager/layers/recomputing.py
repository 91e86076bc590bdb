"""Recomputes the repeated layers of a region one at a time, so that backward holds the activations of only one.

A layer then runs again long after the region's call has ended, and its writes have been undone. So it is given all that
its Python could read the first time, with the weights that were in its place.
"""

import contextlib
import contextvars
import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from stageplan.capture.eager.layers.calls import Arguments, Around
from stageplan.capture.eager.layers.checkpoints import Checkpoints
from stageplan.capture.eager.state import OwnState
from stageplan.capture.state.reads import Reads, Snapshot, restoring
from stageplan.capture.state.trees import filled, leaves_of
from stageplan.errors import CaptureError
from stageplan.torch_internals import is_inside_a_transform, storage_id, version_of


def recomputing(layers: Mapping[nn.Module, OwnState], checkpoints: Checkpoints) -> Around:
    """To be made before a run changes anything."""
    reads = {layer: state.reads for layer, state in layers.items()}
    return lambda layer, function, arguments: _recomputed(reads[layer], checkpoints, function, arguments)


def _recomputed(reads: Reads, checkpoints: Checkpoints, function: Callable[..., Any], arguments: Arguments) -> Any:
    if not torch.is_grad_enabled():
        return function(*arguments[0], **arguments[1])
    snapshot, context, drawn = Snapshot(reads), contextvars.copy_context(), (random.getstate(), np.random.get_state())
    before, versions, pending = filled(arguments, {}), _versions(arguments), [arguments]

    def call(args: Any, kwargs: Any) -> Any:
        with checkpoints.ignoring() if checkpoints.are_expected else contextlib.nullcontext():
            return function(*args, **kwargs)

    def run(*tensors: torch.Tensor) -> Any:
        if pending:
            return call(*pending.pop())
        if _versions(before) != versions:
            raise CaptureError("An eager region has written to a layer's argument, so that layer cannot be recomputed.")
        with restoring(reads), contextlib.ExitStack() as stack:
            stack.callback(_set_host_generators, random.getstate(), np.random.get_state())
            snapshot.restore()
            _set_host_generators(*drawn)
            return context.copy().run(call, *filled(before, {}))

    return checkpoint(run, *_tensors(arguments), use_reentrant=False)  # which finds the device's generator by those


def _set_host_generators(of_python: Any, of_numpy: Any) -> None:
    random.setstate(of_python)
    np.random.set_state(of_numpy)


def _tensors(arguments: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves_of(arguments).values() if type(leaf) is torch.Tensor]


def _versions(arguments: Any) -> list[int]:
    return list(map(version_of, _tensors(arguments)))


class SavedBytes:
    """Counts what a rehearsal saves for backward, and how much of that each call of a layer does."""

    def __init__(self) -> None:
        self._by_call: list[dict[int, int]] = [{}]
        """By storage. The first is for all that is outside the layers."""
        self._current = self._by_call[0]
        self._arguments: list[tuple[Any, list[int]]] = []
        self._is_transformed = False

    def save(self, tensor: torch.Tensor) -> torch.Tensor:
        self._current[storage_id(tensor)] = max(tensor.nbytes, self._current.get(storage_id(tensor), 0))
        return tensor.detach()

    def around(self, _: nn.Module, function: Callable[..., Any], arguments: Arguments) -> Any:
        self._is_transformed |= is_inside_a_transform()
        self._arguments.append((filled(arguments, {}), _versions(arguments)))
        outside, self._current = self._current, {}
        self._by_call.append(self._current)
        try:
            return function(*arguments[0], **arguments[1])
        finally:
            self._current = outside

    def sizes(self, without: set[int]) -> list[int]:
        """Of all that is saved, but for these storages."""
        merged = {storage: size for each in self._by_call for storage, size in each.items()}
        return [size for storage, size in merged.items() if storage not in without]

    def if_recomputed(self, without: set[int]) -> tuple[int, int] | None:
        """What would still be saved, and the most that one layer would add. None if the layers cannot run again."""
        # A branch that no backward has freed holds this object as its hook, in a cycle that Python cannot see.
        arguments, self._arguments = self._arguments, []
        is_written = any(_versions(given) != versions for given, versions in arguments)
        if not arguments or is_written or self._is_transformed:
            return None
        kept = self._by_call[0] | {storage_id(t): t.nbytes for given, _ in arguments for t in _tensors(given)}
        added = (sum(n for at, n in each.items() if at not in kept and at not in without) for each in self._by_call[1:])
        return sum(size for storage, size in kept.items() if storage not in without), max(added)
