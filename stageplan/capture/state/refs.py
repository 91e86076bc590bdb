"""References to where Python keeps an object: a dict's key, an attribute, a closure's cell, or a whole list."""

import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

ABSENT: Any = object()
"""What an empty `Ref` holds. To put it there empties it."""


class Ref(NamedTuple):
    get: Callable[[], Any]
    put: Callable[[Any], object]
    table: dict[Any, Any] | None = None
    """The dict in which it is the `key`, if it is one."""
    key: Any = None


def own_attributes(item: object) -> dict[str, Any] | None:
    """Its `__dict__`, if it shows one. Its `__getattr__` is not asked, since that may raise anything."""
    try:
        return object.__getattribute__(item, "__dict__")
    except AttributeError:
        return None


def key_ref(table: dict[Any, Any], key: Any) -> Ref:
    return Ref(functools.partial(table.get, key, ABSENT), functools.partial(_put_key, table, key), table, key)


def index_ref(sequence: Any, index: int) -> Ref:
    return Ref(functools.partial(sequence.__getitem__, index), functools.partial(sequence.__setitem__, index))


def member_ref(kind: type, name: str) -> Ref:
    return Ref(functools.partial(vars(kind).get, name, ABSENT), functools.partial(_put_attribute, type, kind, name))


def attribute_ref(owner: object, name: str) -> Ref:
    """One of an object's `__slots__`."""
    return Ref(functools.partial(getattr, owner, name, ABSENT), functools.partial(_put_attribute, object, owner, name))


def cell_ref(cell: types.CellType) -> Ref:
    return Ref(functools.partial(_contents, cell), functools.partial(_put_attribute, object, cell, "cell_contents"))


class Items(list[Any]):
    """All that a list, a set or a deque holds at one moment."""


class Appended(list[Any]):
    """What has been added to the end of a list or a deque."""


def array_ref(array: np.ndarray[Any, Any]) -> Ref:
    return Ref(array.tobytes, lambda data: np.copyto(array, np.frombuffer(data, array.dtype).reshape(array.shape)))


def items_ref(container: Any) -> Ref:
    return Ref(functools.partial(Items, container), functools.partial(_put_items, container))


def _put_key(table: dict[Any, Any], key: Any, item: Any) -> None:
    if item is ABSENT:
        table.pop(key, None)
    else:
        table[key] = item


def _put_attribute(base: Any, owner: object, name: str, item: Any) -> None:
    if item is ABSENT:
        base.__delattr__(owner, name)
    else:
        base.__setattr__(owner, name, item)


def _put_items(container: Any, items: Items) -> None:
    container.clear()
    fill = container.update if isinstance(container, set) else container.extend
    fill(items)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has not been set yet
        return ABSENT
