"""Everything besides the batch and the weights that a forward pass and its loss may read.

A graph is right only while that stays the same. Python cannot say what a trace read, so this takes in more:

- every attribute of every module, with its hooks and its mode;
- what functions close over, and the globals that the user's own functions name;
- of any other object, the attributes that one of those functions names. That keeps a trainer's data and logs out;
- the object that a cached function without arguments returns, and the environment variables that the user's code names.

Each thing is filed under a path, such as `model.head.temperature` or `loss_fn → weights`.
"""

import collections
import enum
import functools
import inspect
import itertools
import numbers
import operator
import os
import pickle
import random
import sys
import types
import weakref
import zlib
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from stageplan.capture.state.code import arguments_of, is_infrastructure, is_users, names_in, package_of
from stageplan.capture.state.slots import (
    ABSENT,
    Slot,
    array_slot,
    attribute_slot,
    cell_slot,
    index_slot,
    items_slot,
    key_slot,
    member_slot,
)
from stageplan.capture.task import MethodLoss, Task
from stageplan.limits import MOST_COMPARED_BYTES, MOST_WATCHED_ITEMS
from stageplan.torch_internals import (
    MODULE_TABLES,
    FakeTensor,
    global_hooks,
    hook_tables,
    member_tables,
    own_tensors,
    storage_id,
    unobserved,
)

_ORDER = "'s order"
"""Ends the path under which a dict's keys are filed."""
_PLAIN = (type(None), str, bytes, numbers.Number, np.generic, enum.Enum, range, slice, torch.dtype, torch.device)
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
_CALLED_WITHOUT_NAME = ("forward", "__call__", "__getitem__", "__getattr__", "__getattribute__", "backward")
_READS_THE_ENVIRONMENT = frozenset({"environ", "getenv"})
_CACHED_FUNCTION = type(functools.cache(int))
_FORM = operator.attrgetter("shape", "dtype")
_IS_TRAINED = operator.attrgetter("requires_grad")


class Entry(NamedTuple):
    item: Any
    form: object
    """Equal for items that give the same graph, as long as what is filed below them is equal too."""
    parent: str
    slot: Slot | None
    """Where it is kept, if it can be replaced there."""


class Place(NamedTuple):
    """Names a slot, which may be empty, in every model that is in the same state."""

    path: str
    key: tuple[Any, ...] = ()
    """If the path is a table's, one of its keys."""


class _Table(NamedTuple):
    items: dict[Any, Any]
    watched: Container[Any] | None
    """The keys that count, unless all do."""


class Reads:
    def __init__(self, task: Task) -> None:
        """Nothing is filed below the task's variables."""
        self.entries: dict[str, Entry] = {}
        self._generators: dict[str, Callable[[], object]] = {}
        self._closed = set(task.variables)
        self._tables: dict[str, _Table] = {}
        self._slots: dict[str, Slot] = {}
        self._parents: dict[str, str] = {}
        """Of the tables and the slots."""
        self._paths: dict[int, str] = {}
        self._by_storage: dict[int, list[str]] = {}
        self._names: set[str] = set(_CALLED_WITHOUT_NAME)
        self._unnamed: dict[str, list[Callable[[], None]]] = {}
        """Files the attributes of each name, once a function turns out to have that name in it."""
        self._views: list[Collection[Any]] = []
        self._getters: list[Callable[[], Any]] = [torch.get_default_dtype]
        self._parameters: list[torch.Tensor] = []
        self._others: list[torch.Tensor] = []
        self._own_tables = {id(table) for module in task.model.modules() for table in own_tensors(module)}
        with unobserved():
            self._file("model", task.model, "")
            self._file("loss_fn", task.loss_fn, "")
            self._file("torch's default dtype", torch.get_default_dtype(), "")
            if isinstance(task.loss_fn, MethodLoss):
                self._file_method(task.loss_fn)
            self._views.append(task.numbers.keys())
            for name in task.numbers:
                self._file_slot(f"The input {name!r}", key_slot(task.numbers, name), "")
            self._file_hooks("torch", global_hooks())
            if task.output_fn is not None:  # by name, lest several functions count as one that keeps changing
                self._file(getattr(task.output_fn, "__qualname__", "fn"), task.output_fn, "")
            self._empty = [view for view in self._views if not view]
            self._views = [view for view in self._views if view]
            self._objects, self._sizes = list(self._current_objects()), self._current_sizes()

    def are_unchanged(self) -> bool:
        """Whether everything is the very object that it was. This runs at each call, so all its loops are C's."""
        with unobserved():
            if any(self._empty) or self._current_sizes() != self._sizes:
                return False
        return all(map(operator.is_, self._current_objects(), self._objects))

    def _current_objects(self) -> Iterator[Any]:
        return itertools.chain(itertools.chain.from_iterable(self._views), [get() for get in self._getters])

    def _current_sizes(self) -> tuple[list[Any], ...]:
        return list(map(len, self._views)), list(map(_IS_TRAINED, self._parameters)), list(map(_FORM, self._others))

    def generator_states(self) -> dict[str, object]:
        """Of the user's own counters and generators of random numbers, other than torch's."""
        return {path: state() for path, state in self._generators.items()}

    def contents(self) -> tuple[dict[str, Any], dict[str, dict[Any, Any]]]:
        """What is now in every slot that is watched, and a copy of every table that is, by their paths."""
        tables = {
            path: {key: item for key, item in items.items() if watched is None or key in watched}
            for path, (items, watched) in self._tables.items()
        }
        return {path: slot.get() for path, slot in self._slots.items()}, tables

    def slot(self, place: Place) -> Slot:
        return key_slot(self._tables[place.path].items, *place.key) if place.key else self._slots[place.path]

    def name_of(self, place: Place) -> str:
        parent = self._parents.get(place.path, "")
        if place.key and not (parent in self.entries and isinstance(self.entries[parent].item, dict)):
            return f"{parent}.{place.key[0]}"
        return f"{place.path}[{place.key[0]!r}]" if place.key else place.path

    def owner_of(self, place: Place) -> str:
        """The path of the module, object or function that holds it, if only within containers."""
        path = self._parents.get(place.path, place.path)
        while path and isinstance(self.entries[path].item, _CONTAINERS):
            path = self.entries[path].parent
        return path

    def is_a_weight(self, place: Place) -> bool:
        """Whether it is for one of the model's parameters or buffers."""
        return bool(place.key) and id(self._tables[place.path].items) in self._own_tables

    def path_to(self, item: object) -> str | None:
        """Of that very object, unless it is a plain value."""
        return self._paths.get(id(item))

    def path_of(self, tensor: torch.Tensor) -> str | None:
        """Export hands a parameter back as another tensor over the same elements."""
        twins = (path for path in self.sharing_memory(tensor) if _view_of(self.entries[path].item) == _view_of(tensor))
        return self._paths.get(id(tensor)) or next(twins, None)

    def sharing_memory(self, tensor: torch.Tensor) -> list[str]:
        """The paths of the plain tensors in the same storage."""
        return self._by_storage.get(storage_id(tensor), []) if tensor.layout == torch.strided else []

    def _file(self, path: str, item: Any, parent: str, slot: Slot | None = None, is_held: bool = False) -> None:
        """`is_held` says that a module holds the item, as it does its config. Its plain attributes then all count."""
        if isinstance(item, _PLAIN):
            self.entries[path] = Entry(item, repr(item), parent, slot)
        elif id(item) in self._paths and not isinstance(item, tuple | frozenset):
            self.entries[path] = Entry(item, ("as", self._paths[id(item)]), parent, slot)
        elif path in self._closed:
            self.entries[path] = Entry(item, id(type(item)), parent, slot)
        else:
            self._paths[id(item)] = path
            self.entries[path] = Entry(item, _form_of(item), parent, slot)
            self._file_below(path, item, is_held)

    def _file_below(self, path: str, item: Any, is_held: bool) -> None:
        if isinstance(item, FakeTensor) or package_of(type(item)) == "stageplan":  # left by a trace, or ours
            return
        elif isinstance(item, torch.Tensor):
            self._others.append(item)
            self._file_attributes(path, item)
            if type(item) in (torch.Tensor, nn.Parameter) and item.layout == torch.strided:
                self._by_storage.setdefault(storage_id(item), []).append(path)
        elif type(item) is np.ndarray:
            if item.flags.writeable and not item.dtype.hasobject and item.nbytes <= MOST_COMPARED_BYTES:
                self._slots[f"{path}[...]"], self._parents[f"{path}[...]"] = array_slot(item), path
        elif type(item) in (random.Random, np.random.Generator, np.random.RandomState):
            self._generators[path] = functools.partial(pickle.dumps, item)
        elif isinstance(item, Iterator) and package_of(type(item)) in ("builtins", "itertools"):
            self._generators[path] = lambda: (repr(item), operator.length_hint(item))
        elif isinstance(item, nn.Module):
            self._file_module(path, item)
        elif isinstance(item, _CONTAINERS):
            self._file_items(path, item, is_held)
            if type(item) not in _CONTAINERS:
                self._file_object(path, item, is_held)
        elif isinstance(item, types.FunctionType):
            self._file_function(path, item)
        elif isinstance(item, _CACHED_FUNCTION):
            self._file_cached_function(path, item)
        elif isinstance(item, weakref.ref):
            self._watch(f"{path}()", item, path)
        elif parts := _parts_of(item):
            self._file_attributes(path, item)
            for name in parts:
                self._file(f"{path}.{name}", getattr(item, name), path, is_held=is_held)
        elif isinstance(item, type):
            self._file_class(path, item)
        elif not isinstance(item, types.ModuleType) or is_users(vars(item).get("__file__")):
            self._file_object(path, item, is_held)

    def _file_method(self, loss: MethodLoss) -> None:
        for name in sorted(loss.watched):
            self._file_slot(f"{type(loss.owner).__name__}.{name}", key_slot(vars(loss.owner), name), "")
            for kind in (kind for kind in type(loss.owner).__mro__ if name in vars(kind)):
                self._file_slot(f"{_title(kind)}.{name}", member_slot(kind, name), "")

    def _file_module(self, path: str, module: nn.Module) -> None:
        attributes = vars(module)
        self._add_table(path, attributes, path)
        for name in [name for name in attributes if name not in MODULE_TABLES]:
            self._file(f"{path}.{name}", attributes[name], path, key_slot(attributes, name), is_held=True)
        for at, table in enumerate(member_tables(module)):
            self._add_table(f"{path}'s table {at}", table, path)
            for name, member in table.items():
                if id(table) in self._own_tables and member is not None:
                    self._file_weight(f"{path}.{name}", member, path)
                else:
                    self._file(f"{path}.{name}", member, path)
        self._file_hooks(path, hook_tables(module))
        self._file_kind(type(module))

    def _file_weight(self, path: str, tensor: torch.Tensor, parent: str) -> None:
        """A parameter or buffer of the model itself."""
        first = self._paths.setdefault(id(tensor), path)
        self.entries[path] = Entry(tensor, (first, *_FORM(tensor), tensor.requires_grad), parent, None)
        (self._parameters if isinstance(tensor, nn.Parameter) else self._others).append(tensor)
        self._file_attributes(path, tensor)

    def _file_hooks(self, path: str, tables: Mapping[str, dict[int, Any]]) -> None:
        for kind, table in tables.items():
            self._add_table(f"{path}'s {kind}s", table, path if path in self.entries else "")
            for at, hook in enumerate(table.values()):
                self._file(f"{path}'s {kind} {at}", hook, path)

    def _add_table(self, path: str, table: dict[Any, Any], parent: str) -> None:
        self._tables[path], self._parents[path] = _Table(table, None), parent
        self._views.append(table.values() if table else table)

    def _file_items(self, path: str, container: Any, is_held: bool) -> None:
        if len(container) > MOST_WATCHED_ITEMS:  # data, most likely
            return
        if isinstance(container, dict):
            self._add_table(path, container, path)
            self._views.append(container.keys())
            for at, (key, item) in enumerate(list(container.items())):
                name = f"{path}[{key!r}]" if isinstance(key, _PLAIN) else f"{path}[#{at}]"
                self._file(name, item, path, key_slot(container, key), is_held)
            if len(container) > 1:
                self.entries[path + _ORDER] = Entry(None, tuple(map(_name_of_key, container)), path, None)
            return
        self._views.append(container)
        if not isinstance(container, tuple | frozenset):
            self._slots[f"{path}[:]"], self._parents[f"{path}[:]"] = items_slot(container), path
        for at, item in enumerate(list(container)):
            slot = index_slot(container, at) if hasattr(container, "__setitem__") else None
            self._file(f"{path}[{at}]", item, path, slot, is_held)

    def _file_function(self, path: str, function: types.FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            if name != "__class__":
                self._file_slot(f"{path} → {name}", cell_slot(cell), path)
        self._file(f"{path}'s defaults", (function.__defaults__, function.__kwdefaults__), path)
        if is_users(code.co_filename):
            self._file_attributes(path, function)
            for name in arguments_of(code, "LOAD_GLOBAL", "STORE_GLOBAL"):
                self._file_slot(f"{path} → {name}", key_slot(function.__globals__, name)._replace(table=None), path)
            for name in arguments_of(code, "IMPORT_NAME"):
                self._watch(f"{path} → module {name}", functools.partial(sys.modules.get, name, ABSENT), path)
            if not _READS_THE_ENVIRONMENT.isdisjoint(names := names_in(code)):
                for name in filter(str.isidentifier, names):
                    self._watch(f"{path} → ${name}", functools.partial(_environment_variable, name), path)
        if not is_infrastructure(function):
            self._note_names(code)

    def _file_cached_function(self, path: str, function: Any) -> None:
        """One without arguments, as for a program's settings, gives the same object to everyone."""
        code = getattr(function.__wrapped__, "__code__", None)
        if code and is_users(code.co_filename) and not inspect.signature(function).parameters:
            self._watch(f"{path}()", lambda: function() if function.cache_info().currsize else ABSENT, path)
        self._file(f"{path}.__wrapped__", function.__wrapped__, path)

    def _note_names(self, code: types.CodeType) -> None:
        for name in names_in(code):
            self._names.add(name)
            for file in self._unnamed.pop(name, ()):
                file()

    def _file_class(self, path: str, kind: type) -> None:
        """Its attributes are its instances' too. Of torch's own, only getters count, as a scheduler's `get_last_lr`."""
        for name, member in vars(kind).items():
            if not is_infrastructure(kind):
                self._when_named(name, functools.partial(self._file_member, path, kind, name))
            elif name.startswith("get_") and isinstance(member, types.FunctionType) and not issubclass(kind, nn.Module):
                self._when_named(name, functools.partial(self._note_names, member.__code__))
        for base in kind.__bases__:
            self._file_kind(base)

    def _file_member(self, path: str, kind: type, name: str) -> None:
        self._file_slot(f"{path}.{name}", member_slot(kind, name), path)

    def _file_kind(self, kind: type) -> None:
        if id(kind) not in self._paths:
            self._file(_title(kind), kind, "")

    def _file_object(self, path: str, item: Any, is_held: bool) -> None:
        self._file_attributes(path, item, is_held)
        for name in (name for kind in type(item).__mro__ for name in vars(kind).get("__slots__", ())):
            self._when_named(
                name, functools.partial(self._file_slot, f"{path}.{name}", attribute_slot(item, name), path)
            )
        self._file_kind(type(item))

    def _file_attributes(self, path: str, item: Any, is_held: bool = False) -> None:
        if not type(item).__dictoffset__:  # a `__getattr__` may raise anything
            return
        attributes, title = vars(item), f"{path}'s attributes"
        self._tables[title], self._parents[title] = _Table(attributes, self._names), path
        self._views.append(attributes.keys())
        for name, attribute in list(attributes.items()):
            file = functools.partial(self._file_attribute, path, attributes, name)
            if is_held and isinstance(attribute, (*_PLAIN, *_CONTAINERS, torch.Tensor)):
                file()
            else:
                self._when_named(name, file)

    def _file_attribute(self, path: str, attributes: dict[str, Any], name: str) -> None:
        slot = key_slot(attributes, name)
        self._watch(f"{path}.{name}", slot.get, path, slot)

    def _when_named(self, name: str, file: Callable[[], None]) -> None:
        if name in self._names:
            file()
        else:
            self._unnamed.setdefault(name, []).append(file)

    def _file_slot(self, path: str, slot: Slot, parent: str) -> None:
        """One that is in no table."""
        self._slots[path], self._parents[path] = slot, parent
        self._watch(path, slot.get, parent, slot)

    def _watch(self, path: str, get: Callable[[], Any], parent: str, slot: Slot | None = None) -> None:
        self._getters.append(get)
        if (item := get()) is not ABSENT:
            self._file(path, item, parent, slot)


def checksum(tensor: torch.Tensor) -> int:
    flat = tensor.detach().cpu().reshape(-1)
    dense = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    return zlib.crc32(dense.view(torch.uint8).numpy().data)


def _form_of(item: Any) -> object:
    if isinstance(item, torch.Tensor | np.ndarray) and package_of(type(item)) != "stageplan":
        return None if isinstance(item, FakeTensor) else _FORM(item)
    if isinstance(item, types.FunctionType):
        return id(item.__code__)
    is_looked_into = (
        isinstance(item, (*_CONTAINERS, weakref.ref)) or hasattr(type(item), "__slots__") or hasattr(item, "__dict__")
    )
    if isinstance(item, type | types.ModuleType) or not (is_looked_into or _parts_of(item)):
        return id(item)
    return id(type(item))


def _view_of(tensor: torch.Tensor) -> object:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _parts_of(item: Any) -> tuple[str, ...]:
    """Of the things that only wrap a function."""
    if isinstance(item, functools.partial):
        return "func", "args", "keywords"
    if isinstance(item, types.MethodType):
        return "__func__", "__self__"
    if isinstance(item, property):
        return ("fget",)
    return ("__func__",) if isinstance(item, staticmethod | classmethod) else ()


def _name_of_key(key: object) -> object:
    return repr(key) if isinstance(key, _PLAIN) else id(key)


def _title(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _environment_variable(name: str) -> Any:
    """The same object for as long as it is the same text."""
    return sys.intern(os.environ[name]) if name in os.environ else ABSENT
