"""Recomputes the repeated layers of a region one at a time, so that backward holds the activations of only one.

A layer then runs again long after the region's call has ended, and its writes have been undone. So it is given all that
its Python could read the first time, with the weights that were in its place.
"""

import contextlib
import contextvars
import functools
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from stageplan.capture.eager.callees import Callee
from stageplan.capture.eager.state import OwnState
from stageplan.capture.state.reads import Reads, Snapshot, restoring
from stageplan.capture.state.trees import filled, leaves_of
from stageplan.errors import CaptureError
from stageplan.modules import layers_of, restoring_dicts
from stageplan.torch_internals import CALL_WITH_HOOKS, storage_id, version_of

Around = Callable[[Reads, Callable[..., Any], tuple[Any, Any]], Any]
"""Makes a layer's call. It is given what the layer reads, its own function, and the arguments."""


class Layers:
    def __init__(self, callee: Callee, modules: Mapping[str, nn.Module]) -> None:
        """Those among the region's `modules`."""
        found = layers_of(callee.module) if callee.module is not None else {}
        own = (Callee.of_module(path, layer) for path, layer in found.items() if layer in modules.values())
        self._states = {layer.target: OwnState(layer, {}) for layer in own}

    def called_through(self, around: Around | None) -> contextlib.AbstractContextManager[None]:
        """To be made before a run changes anything, and entered within it."""
        return _calling_through(around, {layer: state.reads for layer, state in self._states.items() if around})


@contextlib.contextmanager
def _calling_through(around: Any, reads: Mapping[nn.Module, Reads]) -> Iterator[None]:
    def call(layer: nn.Module, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return around(reads[layer], own, (args, kwargs))

    with restoring_dicts(map(vars, reads)):
        for layer in reads:
            vars(layer)[CALL_WITH_HOOKS] = functools.partial(call, layer, getattr(layer, CALL_WITH_HOOKS))
        yield


def recomputed(reads: Reads, function: Callable[..., Any], arguments: tuple[Any, Any]) -> Any:
    """An `Around`."""
    if not torch.is_grad_enabled():
        return function(*arguments[0], **arguments[1])
    snapshot, context, drawn = Snapshot(reads), contextvars.copy_context(), (random.getstate(), np.random.get_state())
    before, versions, pending = filled(arguments, {}), _versions(arguments), [arguments]

    def run(*tensors: torch.Tensor) -> Any:
        if pending:
            args, kwargs = pending.pop()
            return function(*args, **kwargs)
        if _versions(before) != versions:
            raise CaptureError("An eager region has written to a layer's argument, so that layer cannot be recomputed.")
        with restoring(reads), contextlib.ExitStack() as stack:
            stack.callback(_set_host_generators, random.getstate(), np.random.get_state())
            snapshot.restore()
            _set_host_generators(*drawn)
            args, kwargs = filled(before, {})
            return context.copy().run(function, *args, **kwargs)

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

    def save(self, tensor: torch.Tensor) -> torch.Tensor:
        self._current[storage_id(tensor)] = max(tensor.nbytes, self._current.get(storage_id(tensor), 0))
        return tensor.detach()

    def around(self, _: Reads, function: Callable[..., Any], arguments: tuple[Any, Any]) -> Any:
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
        if not self._arguments or any(_versions(given) != versions for given, versions in self._arguments):
            return None
        kept = self._by_call[0] | {storage_id(t): t.nbytes for given, _ in self._arguments for t in _tensors(given)}
        added = (sum(n for at, n in each.items() if at not in kept and at not in without) for each in self._by_call[1:])
        return sum(size for storage, size in kept.items() if storage not in without), max(added)
