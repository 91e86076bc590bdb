"""Tensors that a forward pass finds outside the batch, and that are neither parameters nor buffers.

They keep their values in a trace. So Python can read them, and they may be on another device than the batch.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from stageplan.torch_internals import FakeTensor, is_within_vmap, pytree

_GIVE_VALUES = frozenset({"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"}) | {
    f"__{name}__" for name in ("bool", "int", "float", "complex", "index", "array", "contains", "format")
}
_TAKE_ANY_DEVICE = frozenset({"to", "type_as", "copy_", "cpu", "__setitem__"})


class PlainTensors:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._calls: Counter[torch.Tensor] = Counter()
        self._read: set[torch.Tensor] = set()
        self._has_read_values = False

    def on_device(self, name: str, arguments: Any) -> Any:
        """A call's arguments, with those on the CPU moved if others are on the device."""
        if self._device.type == "cpu" or name in _TAKE_ANY_DEVICE:
            return arguments
        tensors = list(_tensors_in(arguments))
        is_in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        if all(tensor.is_cpu for tensor in tensors) or (is_in_place and tensors[0].is_cpu):
            return arguments
        return pytree.tree_map_only(torch.Tensor, self._moved, arguments)

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        """One without dimensions may stand for a number, and is welcome on any device."""
        return tensor.to(self._device) if tensor.is_cpu and tensor.ndim else tensor

    def note_call(self, name: str, arguments: Any, result: Any) -> None:
        plain = {t for t in _tensors_in(arguments) if not isinstance(t, FakeTensor) and not is_within_vmap(t)}
        if name in _GIVE_VALUES and not isinstance(result, torch.SymInt | torch.SymFloat | torch.SymBool):
            self._read |= plain
            self._has_read_values = True
        elif plain and (result is None or list(_tensors_in(result))):
            self._calls.update(plain)

    def taken_as_numbers(self, operators: Mapping[torch.Tensor, int]) -> set[torch.Tensor]:
        """Those whose values may be written into the graph. `operators` counts each tensor's users in the graph.

        torch takes a tensor of one element wherever it wants a number, and follows its value through arithmetic.
        """
        single = (tensor for tensor in self._calls if tensor.numel() == 1)
        return self._read | {t for t in single if self._has_read_values or self._calls[t] > operators.get(t, 0)}


def _tensors_in(tree: Any) -> Iterator[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        yield tree
    elif isinstance(tree, slice):
        yield from _tensors_in((tree.start, tree.stop, tree.step))
    elif isinstance(tree, list | tuple | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from _tensors_in(item)
