"""Finds out from rehearsals which weights a region needs only during one call of one layer."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from stageplan.capture.eager.layers.calls import Arguments
from stageplan.capture.eager.rehearsing.sparing import Sparing
from stageplan.capture.eager.state import OwnState
from stageplan.capture.eager.weights import Slots, in_their_slots
from stageplan.torch_internals import is_inside_a_transform, storage_id, untraced


class Usage:
    """In one rehearsal. During its call a layer holds aliases, which tells its weights from those fetched earlier."""

    def __init__(self, sparing: Sparing, state: OwnState, weights: Mapping[str, tuple[Slots, torch.Tensor]]) -> None:
        self._sparing, self._state, self._weights = sparing, state, weights
        self._outside = sparing.read
        self._read: dict[nn.Module | None, set[int]] = {None: sparing.read}
        self.calls: list[nn.Module] = []
        self.readers: dict[str, set[nn.Module | None]] = {}
        """After `finish`, for each weight that was used: the layers that did so. None stands for all else."""

    def around(self, layer: nn.Module, function: Callable[..., Any], arguments: Arguments) -> Any:
        self.calls.append(layer)
        if self._sparing.read is not self._outside or is_inside_a_transform():  # its reads then count as its caller's
            return function(*arguments[0], **arguments[1])
        modules = set(layer.modules())
        own = {weight: slots for slots, weight in self._weights.values() if slots[0][0] in modules}
        with untraced(), torch.inference_mode(False):
            aliases = [(slots, weight.view_as(weight)) for weight, slots in own.items()]
        self._sparing.read = self._read.setdefault(layer, set())
        try:
            with self._state.using([alias for _, alias in aliases]), in_their_slots(aliases, own.__contains__):
                return function(*arguments[0], **arguments[1])
        finally:
            self._sparing.read = self._outside

    def finish(self, results: Iterable[torch.Tensor]) -> None:
        """Those of the region."""
        self._outside.update(map(storage_id, results), self._state.stored_weights)
        for name, (_, weight) in self._weights.items():
            if readers := {layer for layer, read in self._read.items() if storage_id(weight) in read}:
                self.readers[name] = readers | {None} if id(weight) in self._sparing.operands else readers
        del self._sparing, self._weights


def weights_by_layer(
    layers: Sequence[nn.Module], usages: Collection[Usage], weights: Mapping[str, Slots]
) -> dict[nn.Module, list[str]]:
    """In the order of the calls."""
    found: dict[nn.Module, list[str]] = {layer: [] for layer in _one_lap(layers, usages)}
    layer_of = {module: layer for layer in found for module in layer.modules()}
    for name, slots in weights.items():
        users = {layer_of.get(module) for module, _ in slots}.union(*(usage.readers.get(name, ()) for usage in usages))
        if len(users) == 1 and (layer := users.pop()) is not None:
            found[layer].append(name)
    return {layer: names for layer, names in found.items() if names}


def _one_lap(layers: Sequence[nn.Module], usages: Collection[Usage]) -> list[nn.Module]:
    """Those that are called once at most, in their order.

    If that is the model's own, a layer that no rehearsal has called, as under layer drop, counts as like its siblings.
    If not, its place is unknown.
    """
    once = [layer for layer in layers if all(usage.calls.count(layer) <= 1 for usage in usages)]
    orders = [[layer for layer in usage.calls if layer in once] for usage in usages]
    if any(order != sorted(order, key=once.index) for order in orders):
        return max(orders, key=len)
    called = {type(layer) for order in orders for layer in order}
    return [layer for layer in once if type(layer) in called]
