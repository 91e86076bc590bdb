"""Lists everything besides the batch and the weights that a forward pass and its loss may read.

A graph is right only while that stays the same. Python cannot say what a trace read, so this takes in more:

- every attribute of every module, with its hooks and its mode;
- what functions close over, and the globals that the user's own functions name;
- of any other object, the attributes that one of those functions names. That keeps a trainer's data and logs out;
- the object that a cached function without arguments returns, and the environment variables that the user's code names.

It misses an installed package's globals, files, the clock, and the inside of objects that are written in C. For those
there is a backstop (`runtime/checks/staleness.py`).

Each thing is filed under a path, such as `model.head.temperature` or `loss_fn → weights`.
"""

import collections
import enum
import functools
import inspect
import numbers
import operator
import os
import pickle
import random
import sys
import types
import weakref
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from stageplan.capture.state.code import arguments_of, is_infrastructure, is_users, names_in
from stageplan.capture.state.refs import (
    ABSENT,
    Ref,
    array_ref,
    attribute_ref,
    cell_ref,
    index_ref,
    items_ref,
    key_ref,
    member_ref,
    own_attributes,
)
from stageplan.capture.task import MethodLoss, Task
from stageplan.limits import MOST_COMPARED_BYTES, MOST_WATCHED_ITEMS
from stageplan.modules import package_of
from stageplan.torch_internals import (
    MODULE_TABLES,
    FakeTensor,
    global_hooks,
    hook_tables,
    member_tables,
    own_tensors,
    storage_id,
)

_PLAIN = (type(None), str, bytes, numbers.Number, np.generic, enum.Enum, range, slice, torch.dtype, torch.device)
CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
_CALLED_WITHOUT_NAME = ("forward", "__call__", "__getitem__", "__getattr__", "__getattribute__", "backward")
_MOST_DEPTH = 48
"""What lies deeper is filed afterwards, or a long chain of objects or functions would overflow Python's stack."""
_READS_THE_ENVIRONMENT = frozenset({"environ", "getenv"})
_CACHED_FUNCTION = type(functools.cache(int))
SHAPE_AND_DTYPE = operator.attrgetter("shape", "dtype")


class Entry(NamedTuple):
    item: Any
    form: object
    """Equal for items that give the same graph, as long as what is filed below them is equal too."""
    parent: str
    ref: Ref | None
    """Where it is kept, if it can be replaced there."""


class Table(NamedTuple):
    items: dict[Any, Any]
    watched: Container[Any] | None
    """The keys that count, unless all do."""


class Listing:
    def __init__(self, task: Task) -> None:
        """Nothing is filed below the task's variables."""
        self.entries: dict[str, Entry] = {}
        self.tables: dict[str, Table] = {}
        self.refs: dict[str, Ref] = {}
        """Those that are in no table."""
        self.arrays: list[str] = []
        """The paths of NumPy's."""
        self._generators: dict[str, Callable[[], object]] = {"Python's or NumPy's random numbers": global_random_state}
        self._variables = set(task.variables)
        self._parents: dict[str, str] = {}
        """Of the tables and the refs."""
        self._paths: dict[int, str] = {}
        self._by_storage: dict[int, list[str]] = {}
        self._names: set[str] = set(_CALLED_WITHOUT_NAME)
        self._unnamed: dict[str, list[Callable[[], None]]] = {}
        """Files the attributes of each name, once a function turns out to have that name in it."""
        self._weight_tables = {id(table) for module in task.model.modules() for table in own_tensors(module)}
        # The quickest way to all that is filed, for the comparison at each call.
        self._views: list[Collection[Any]] = [task.numbers.keys()]
        self._getters: list[Callable[[], Any]] = []
        self._parameters: list[torch.Tensor] = []
        self._other_tensors: list[torch.Tensor] = []
        self._depth, self._too_deep = 0, collections.deque[tuple[str, Any, bool]]()

        self._file("model", task.model, "")
        self._file("loss_fn", task.loss_fn, "")
        self._watch("torch's default dtype", torch.get_default_dtype, "")
        if isinstance(task.loss_fn, MethodLoss):
            self._file_method(task.loss_fn)
        for name in task.numbers:
            self._file_ref(f"The input {name!r}", key_ref(task.numbers, name), "")
        self._file_hooks("torch", global_hooks())
        if task.output_fn is not None:  # by name, lest several functions count as one that keeps changing
            self._file(getattr(task.output_fn, "__qualname__", "fn"), task.output_fn, "")
        while self._too_deep:
            self._file_below(*self._too_deep.popleft())

    def generator_states(self) -> dict[str, object]:
        """Of iterators, and of generators of random numbers other than torch's."""
        return {path: state() for path, state in self._generators.items()}

    def _file(self, path: str, item: Any, parent: str, ref: Ref | None = None, is_held: bool = False) -> None:
        """`is_held` says that a module holds the item, as it does its config. Its plain attributes then all count."""
        if path in self._variables:
            self.entries[path] = Entry(item, ("any", id(type(item))), parent, ref)
        elif isinstance(item, _PLAIN):
            self.entries[path] = Entry(item, repr(item), parent, ref)
        elif id(item) in self._paths and not isinstance(item, tuple | frozenset):
            self.entries[path] = Entry(item, ("as", self._paths[id(item)]), parent, ref)
        else:
            self._paths[id(item)] = path
            self.entries[path] = Entry(item, _form_of(item), parent, ref)
            if self._depth == _MOST_DEPTH:
                self._too_deep.append((path, item, is_held))
                return
            self._depth += 1
            self._file_below(path, item, is_held)
            self._depth -= 1

    def _file_below(self, path: str, item: Any, is_held: bool) -> None:
        is_ours = package_of(type(item)) == "stageplan" and path != "model"  # which may be ours around the user's
        if is_ours or isinstance(item, FakeTensor):  # left by a trace
            return
        elif isinstance(item, torch.Tensor):
            self._other_tensors.append(item)
            self._file_attributes(path, item)
            if type(item) in (torch.Tensor, nn.Parameter) and item.layout == torch.strided:
                self._by_storage.setdefault(storage_id(item), []).append(path)
        elif isinstance(item, np.ndarray):
            self.arrays.append(path)
            if type(item) is not np.ndarray:
                self._file_object(path, item, is_held)
            elif item.flags.writeable and not item.dtype.hasobject and item.nbytes <= MOST_COMPARED_BYTES:
                self.refs[f"{path}[...]"], self._parents[f"{path}[...]"] = array_ref(item), path
        elif type(item) in (random.Random, np.random.Generator, np.random.RandomState):
            self._generators[path] = functools.partial(pickle.dumps, item)
        elif isinstance(item, Iterator) and package_of(type(item)) in ("builtins", "itertools"):
            self._generators[path] = lambda: (repr(item), operator.length_hint(item))
        elif isinstance(item, nn.Module):
            self._file_module(path, item)
        elif isinstance(item, CONTAINERS):
            self._file_items(path, item, is_held)
            if type(item) not in CONTAINERS:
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
            self._file_ref(f"{type(loss.owner).__name__}.{name}", key_ref(vars(loss.owner), name), "")
            for kind in (kind for kind in type(loss.owner).__mro__ if name in vars(kind)):
                self._file_ref(f"{_title(kind)}.{name}", member_ref(kind, name), "")

    def _file_module(self, path: str, module: nn.Module) -> None:
        attributes = vars(module)
        self._add_table(path, attributes, path)
        for name in [name for name in attributes if name not in MODULE_TABLES]:
            self._file(f"{path}.{name}", attributes[name], path, key_ref(attributes, name), is_held=True)
        for at, table in enumerate(member_tables(module)):
            self._add_table(f"{path}'s table {at}", table, path)
            for name, member in table.items():
                if id(table) in self._weight_tables and member is not None:
                    self._file_weight(f"{path}.{name}", member, path)
                else:
                    self._file(f"{path}.{name}", member, path)
        self._file_hooks(path, hook_tables(module))
        self._file_kind(type(module))

    def _file_weight(self, path: str, tensor: torch.Tensor, parent: str) -> None:
        """A parameter or buffer of the model itself."""
        first = self._paths.setdefault(id(tensor), path)
        self.entries[path] = Entry(tensor, (first, *SHAPE_AND_DTYPE(tensor), tensor.requires_grad), parent, None)
        compared = self._parameters if isinstance(tensor, nn.Parameter) else self._other_tensors
        compared.append(tensor)
        self._file_attributes(path, tensor)

    def _file_hooks(self, path: str, tables: Mapping[str, dict[int, Any]]) -> None:
        for kind, table in tables.items():
            self._add_table(f"{path}'s {kind}s", table, path if path in self.entries else "")
            for at, hook in enumerate(table.values()):
                self._file(f"{path}'s {kind} {at}", hook, path)

    def _add_table(self, path: str, table: dict[Any, Any], parent: str) -> None:
        self.tables[path], self._parents[path] = Table(table, None), parent
        self._views.append(table.values() if table else table)

    def _file_items(self, path: str, container: Any, is_held: bool) -> None:
        if len(container) > MOST_WATCHED_ITEMS:  # data, most likely
            self._getters.append(lambda: len(container) > MOST_WATCHED_ITEMS)
            return
        if isinstance(container, dict):
            self._add_table(path, container, path)
            self._views.append(container.keys())
            for at, (key, item) in enumerate(list(container.items())):
                name = f"{path}[{key!r}]" if isinstance(key, _PLAIN) else f"{path}[#{at}]"
                self._file(name, item, path, key_ref(container, key), is_held)
            if len(container) > 1:
                self.entries[f"{path}'s order"] = Entry(None, tuple(map(_name_of_key, container)), path, None)
            return
        self._views.append(container)
        if not isinstance(container, tuple | frozenset):
            self.refs[f"{path}[:]"], self._parents[f"{path}[:]"] = items_ref(container), path
        for at, item in enumerate(list(container)):
            ref = index_ref(container, at) if hasattr(container, "__setitem__") else None
            self._file(f"{path}[{at}]", item, path, ref, is_held)

    def _file_function(self, path: str, function: types.FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            if name != "__class__":
                self._file_ref(f"{path} → {name}", cell_ref(cell), path)
        self._file(f"{path}'s defaults", (function.__defaults__, function.__kwdefaults__), path)
        if is_users(code.co_filename):
            self._file_attributes(path, function)
            for name in arguments_of(code, "LOAD_GLOBAL", "STORE_GLOBAL"):
                self._file_ref(f"{path} → {name}", key_ref(function.__globals__, name)._replace(table=None), path)
            for name in arguments_of(code, "IMPORT_NAME"):
                self._watch(f"{path} → module {name}", functools.partial(sys.modules.get, name, ABSENT), path)
            if not _READS_THE_ENVIRONMENT.isdisjoint(names := names_in(code)):
                for name in filter(str.isidentifier, names):
                    self._watch(f"{path} → ${name}", functools.partial(_environment_variable, name), path)
        if not is_infrastructure(function):
            self._note_names(code)

    def _file_cached_function(self, path: str, function: Any) -> None:
        """One without arguments, as for a script's settings, gives the same object to everyone."""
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
        if not is_infrastructure(kind):
            self._views.append(vars(kind).keys())
        for name, member in vars(kind).items():
            if not is_infrastructure(kind):
                self._when_named(
                    name, functools.partial(self._file_ref, f"{path}.{name}", member_ref(kind, name), path)
                )
            elif name.startswith("get_") and isinstance(member, types.FunctionType) and not issubclass(kind, nn.Module):
                self._when_named(name, functools.partial(self._note_names, member.__code__))
        for base in kind.__bases__:
            self._file_kind(base)

    def _file_kind(self, kind: type) -> None:
        if id(kind) not in self._paths:
            self._file(_title(kind), kind, "")

    def _file_object(self, path: str, item: Any, is_held: bool) -> None:
        self._file_attributes(path, item, is_held)
        for name in (name for kind in type(item).__mro__ for name in vars(kind).get("__slots__", ())):
            file = functools.partial(self._file_ref, f"{path}.{name}", attribute_ref(item, name), path)
            self._when_named(name, file)
        self._file_kind(type(item))

    def _file_attributes(self, path: str, item: Any, is_held: bool = False) -> None:
        if (attributes := own_attributes(item)) is None:
            return
        title = f"{path}'s attributes"
        self.tables[title], self._parents[title] = Table(attributes, self._names), path
        self._views.append(attributes.keys())
        for name, attribute in list(attributes.items()):
            file = functools.partial(self._file_attribute, path, attributes, name)
            if is_held and isinstance(attribute, (*_PLAIN, *CONTAINERS, torch.Tensor)):
                file()
            else:
                self._when_named(name, file)

    def _file_attribute(self, path: str, attributes: dict[str, Any], name: str) -> None:
        ref = key_ref(attributes, name)
        self._watch(f"{path}.{name}", ref.get, path, ref)

    def _when_named(self, name: str, file: Callable[[], None]) -> None:
        if name in self._names:
            file()
        else:
            self._unnamed.setdefault(name, []).append(file)

    def _file_ref(self, path: str, ref: Ref, parent: str) -> None:
        """One that is in no table."""
        self.refs[path], self._parents[path] = ref, parent
        self._watch(path, ref.get, parent, ref)

    def _watch(self, path: str, get: Callable[[], Any], parent: str, ref: Ref | None = None) -> None:
        self._getters.append(get)
        if (item := get()) is not ABSENT:
            self._file(path, item, parent, ref)


def global_random_state() -> object:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]


def _form_of(item: Any) -> object:
    if isinstance(item, torch.Tensor | np.ndarray) and package_of(type(item)) != "stageplan":
        return None if isinstance(item, FakeTensor) else SHAPE_AND_DTYPE(item)
    if isinstance(item, types.FunctionType):
        return id(item.__code__)
    is_looked_into = (
        isinstance(item, (*CONTAINERS, weakref.ref)) or hasattr(type(item), "__slots__") or hasattr(item, "__dict__")
    )
    if isinstance(item, type | types.ModuleType) or not (is_looked_into or _parts_of(item)):
        return id(item)
    return id(type(item))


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
