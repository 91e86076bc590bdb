"""Finds out from rehearsals which weights a region needs only during one call of one layer."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from stageplan.capture.eager.layers.calls import Arguments
from stageplan.capture.eager.rehearsing.sparing import Sparing
from stageplan.capture.eager.weights import Slots
from stageplan.torch_internals import is_inside_a_transform


class Usage:
    """In one rehearsal."""

    def __init__(self, sparing: Sparing) -> None:
        self._sparing, self._outside = sparing, sparing.read
        self.calls: list[nn.Module] = []
        self._read: dict[nn.Module | None, set[int]] = {None: sparing.read}
        self.readers: dict[str, set[nn.Module | None]] = {}
        """After `finish`, for each weight that was used: the layers that did so. None stands for all else."""

    def around(self, layer: nn.Module, function: Callable[..., Any], arguments: Arguments) -> Any:
        self.calls.append(layer)
        before = self._sparing.read
        if before is self._outside and not is_inside_a_transform():  # or else its reads count as its caller's
            self._sparing.read = self._read.setdefault(layer, set())
        try:
            return function(*arguments[0], **arguments[1])
        finally:
            self._sparing.read = before

    def finish(self, storages: Mapping[str, int], given_out: Iterable[int]) -> None:
        """It takes the storages of the weights, and of the tensors that leave the region."""
        self._outside.update(given_out)
        readers = {name: {by for by, read in self._read.items() if at in read} for name, at in storages.items()}
        self.readers = {name: own for name, own in readers.items() if own}


def weights_by_layer(
    layers: Sequence[nn.Module], usages: Collection[Usage], weights: Mapping[str, Slots]
) -> dict[nn.Module, list[str]]:
    """In the order of the calls. A layer that none has called, as under layer drop, counts as like its siblings."""
    layers = [layer for layer in layers if all(usage.calls.count(layer) <= 1 for usage in usages)]
    orders = [[layer for layer in usage.calls if layer in layers] for usage in usages]
    if all(order == sorted(order, key=layers.index) for order in orders):
        called = {type(layer) for order in orders for layer in order}
        layers = [layer for layer in layers if type(layer) in called]
    else:
        layers = max(orders, key=len)

    found: dict[nn.Module, list[str]] = {layer: [] for layer in layers}
    layer_of = {module: layer for layer in layers for module in layer.modules()}
    for name, slots in weights.items():
        users = {layer_of.get(module) for module, _ in slots}.union(*(usage.readers.get(name, ()) for usage in usages))
        if len(users) == 1 and (layer := users.pop()) is not None:
            found[layer].append(name)
    return {layer: names for layer, names in found.items() if names}
