"""What a forward pass changes in Python's objects, such as a counter, a flag or a list of activations.

Its Python runs only when it is traced. So a trace's changes are undone, and each call of the graph makes them again.
The model is then in the state that one process would leave, and the next call runs the graph for that state.
"""

import collections
import copy
import enum
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from stageplan.capture.state.code import is_infrastructure
from stageplan.capture.state.reads import Address, Reads
from stageplan.capture.state.refs import ABSENT, Appended, items_ref, own_attributes
from stageplan.capture.state.variables import evaluate
from stageplan.ir import Size, Sizes


class Write(NamedTuple):
    address: Address
    item: Any
    """What is put there. It may hold a `Source` for what follows from the state before the call, or a `SizeOf`."""


@dataclass(frozen=True)
class SizeOf:
    """A number that follows from the whole batch's shapes."""

    size: Size


class Removed:
    """The item of a write that empties its `Ref`."""


def replay(writes: Iterable[Write], reads: Reads, sizes: Sizes) -> None:
    rebuilt = Rebuilder(lambda leaf: sizes(leaf.size) if type(leaf) is SizeOf else evaluate(leaf, reads))
    for address, item in [(write.address, rebuilt(write.item)) for write in writes]:
        if type(item) is Appended:
            reads.entries[address.path].item.extend(item)
        else:
            reads.ref(address).put(ABSENT if item is Removed else item)


class Rebuilder:
    """Copies containers and the user's objects, with `function` of all else in them. What they share stays shared."""

    def __init__(self, function: Callable[[Any], Any], is_leaf: Callable[[Any], bool] = lambda _: False) -> None:
        self._function, self._is_leaf = function, is_leaf
        self._copies: dict[int, Any] = {}
        self.path: list[Any] = []
        """The keys, positions and attributes' names on the way to the item at hand."""

    def _at(self, key: Any, item: Any) -> Any:
        self.path.append(key)
        try:
            return self(item)
        finally:
            self.path.pop()

    def __call__(self, item: Any) -> Any:
        kind = type(item)
        if id(item) in self._copies:
            return self._copies[id(item)]
        if self._is_leaf(item) or not _is_rebuilt(item):
            return self._function(item)
        if issubclass(kind, tuple | frozenset):
            return (tuple if kind is torch.Size else getattr(kind, "_make", kind))(
                [self._at(*each) for each in enumerate(item)]
            )
        new = self._copies[id(item)] = copy.copy(item)
        if issubclass(kind, dict):
            dict.update(new, {key: self._at(key, each) for key, each in item.items()})
        elif issubclass(kind, list | set | collections.deque):
            items_ref(new).put([self._at(*each) for each in enumerate(item)])
        for name, attribute in _attributes(item).items():
            object.__setattr__(new, name, self._at(name, attribute))
        return new


def _attributes(item: Any) -> dict[str, Any]:
    declared = (name for kind in type(item).__mro__ for name in vars(kind).get("__slots__", ()))
    own = dict(own_attributes(item) or {})
    return own | {name: getattr(item, name) for name in declared if not name.startswith("__") and hasattr(item, name)}


def _is_rebuilt(item: Any) -> bool:
    """torch's and Python's own objects keep their identity, as a hook's handle must, unless they hold tensors."""
    kind = type(item)
    if issubclass(kind, dict | list | tuple | set | frozenset | collections.deque | types.SimpleNamespace):
        return True
    if issubclass(kind, torch.Tensor | type | types.ModuleType | enum.Enum) or not (attributes := _attributes(item)):
        return False
    return not is_infrastructure(kind) or any(issubclass(type(each), torch.Tensor) for each in attributes.values())
