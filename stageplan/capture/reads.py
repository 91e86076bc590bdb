"""Everything besides the batch and the weights that a forward pass and its loss may read.

A graph is right only while that stays the same. Python cannot say what a trace read, so this takes in more:

- every attribute of every module, with its hooks and its mode;
- what functions close over, and the globals that the user's own functions name;
- of any other object, the attributes that one of those functions names. That keeps a trainer's data and logs out.

Each thing is filed under a path, such as `model.head.temperature` or `loss_fn → weights`.
"""

import collections
import dis
import enum
import functools
import itertools
import numbers
import operator
import pickle
import random
import sys
import sysconfig
import types
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from stageplan.capture.task import MethodLoss, Task
from stageplan.limits import MOST_WATCHED_ITEMS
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

ORDER = "'s order"
"""Ends the path under which a dict's keys are filed."""
_PLAIN = (type(None), str, bytes, numbers.Number, np.generic, enum.Enum, range, slice, torch.dtype, torch.device)
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
_CALLED_WITHOUT_NAME = ("forward", "__call__", "__getitem__", "__getattr__", "__getattribute__", "backward")
_INSTALLED = (*(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")), "<frozen")
_ABSENT = object()
_FORM = operator.attrgetter("shape", "dtype")
_IS_TRAINED = operator.attrgetter("requires_grad")


class Entry(NamedTuple):
    item: Any
    form: object
    """Equal for items that give the same graph, as long as what is filed below them is equal too."""
    parent: str
    put: Callable[[Any], object] | None
    """Replaces the item where it is kept, if that can be done."""


class Reads:
    def __init__(self, task: Task, closed: Collection[str] = ()) -> None:
        """Nothing is filed below the paths in `closed`, nor below the task's variables."""
        self.entries: dict[str, Entry] = {}
        self._generators: dict[str, Any] = {}
        self._closed = {*closed, *task.variables}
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
                self._file_key(f"The input {name!r}", task.numbers, name, "")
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

    def generator_states(self) -> dict[str, bytes]:
        """Of the user's own generators of random numbers, other than torch's."""
        return {path: pickle.dumps(generator) for path, generator in self._generators.items()}

    def path_of(self, tensor: torch.Tensor) -> str | None:
        """Export hands a parameter back as another tensor over the same elements."""
        twins = (path for path in self.sharing_memory(tensor) if _view_of(self.entries[path].item) == _view_of(tensor))
        return self._paths.get(id(tensor)) or next(twins, None)

    def sharing_memory(self, tensor: torch.Tensor) -> list[str]:
        """The paths of the plain tensors in the same storage."""
        return self._by_storage.get(storage_id(tensor), []) if tensor.layout == torch.strided else []

    def _file(
        self, path: str, item: Any, parent: str, put: Callable[[Any], object] | None = None, is_held: bool = False
    ) -> None:
        """`is_held` says that a module holds the item, as it does its config. Its plain attributes then all count."""
        if isinstance(item, _PLAIN):
            self.entries[path] = Entry(item, repr(item), parent, put)
        elif id(item) in self._paths and not isinstance(item, tuple | frozenset):
            self.entries[path] = Entry(item, ("as", self._paths[id(item)]), parent, put)
        elif path in self._closed:
            self.entries[path] = Entry(item, id(type(item)), parent, put)
        else:
            self._paths[id(item)] = path
            self.entries[path] = Entry(item, _form_of(item), parent, put)
            self._file_below(path, item, is_held)

    def _file_below(self, path: str, item: Any, is_held: bool) -> None:
        if isinstance(item, FakeTensor):  # a trace has left it behind
            return
        elif isinstance(item, torch.Tensor):
            self._others.append(item)
            if type(item) in (torch.Tensor, nn.Parameter) and item.layout == torch.strided:
                self._by_storage.setdefault(storage_id(item), []).append(path)
        elif _package_of(type(item)) == "stageplan":
            return
        elif type(item) in (random.Random, np.random.Generator, np.random.RandomState):
            self._generators[path] = item
        elif isinstance(item, nn.Module):
            self._file_module(path, item)
        elif isinstance(item, _CONTAINERS):
            self._file_items(path, item, is_held)
        elif isinstance(item, types.FunctionType):
            self._file_function(path, item)
        elif parts := _parts_of(item):
            for name in parts:
                self._file(f"{path}.{name}", getattr(item, name), path, is_held=is_held)
        elif isinstance(item, type):
            self._file_class(path, item)
        elif not isinstance(item, types.ModuleType) or _is_users(vars(item).get("__file__")):
            self._file_object(path, item, is_held)

    def _file_method(self, loss: MethodLoss) -> None:
        for name in sorted(loss.watched):
            self._file_key(f"{type(loss.owner).__name__}.{name}", vars(loss.owner), name, "")
            for kind in (kind for kind in type(loss.owner).__mro__ if name in vars(kind)):
                self._file_member(_title(kind), kind, name, "")

    def _file_member(self, path: str, kind: type, name: str, parent: str) -> None:
        get, put = functools.partial(vars(kind).get, name, _ABSENT), functools.partial(setattr, kind, name)
        self._file_variable(f"{path}.{name}", get, parent, put)

    def _file_module(self, path: str, module: nn.Module) -> None:
        attributes = vars(module)
        self._views.append(attributes.values())
        for name in [name for name in attributes if name not in MODULE_TABLES]:
            put = functools.partial(attributes.__setitem__, name)
            self._file(f"{path}.{name}", attributes[name], path, put, is_held=True)
        for table in member_tables(module):
            self._views.append(table.values())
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

    def _file_hooks(self, path: str, tables: Mapping[str, dict[int, Any]]) -> None:
        for kind, table in tables.items():
            self._views.append(table.values() if table else table)
            for at, hook in enumerate(table.values()):
                self._file(f"{path}'s {kind} {at}", hook, path)

    def _file_items(self, path: str, container: Any, is_held: bool) -> None:
        if len(container) > MOST_WATCHED_ITEMS:  # data, most likely
            return
        is_mapping, can_put = isinstance(container, dict), hasattr(container, "__setitem__")
        self._views += [container.keys(), container.values()] if is_mapping else [container]
        for at, (key, item) in enumerate(list(container.items() if is_mapping else enumerate(container))):
            put = functools.partial(container.__setitem__, key) if can_put else None
            self._file(f"{path}[{key!r}]" if isinstance(key, _PLAIN) else f"{path}[#{at}]", item, path, put, is_held)
        if is_mapping and len(container) > 1:
            self.entries[path + ORDER] = Entry(None, tuple(map(_name_of_key, container)), path, None)

    def _file_function(self, path: str, function: types.FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            if name != "__class__":
                put = functools.partial(setattr, cell, "cell_contents")
                self._file_variable(f"{path} → {name}", functools.partial(_contents, cell), path, put)
        self._file(f"{path}'s defaults", (function.__defaults__, function.__kwdefaults__), path)
        if _is_users(code.co_filename):
            for name in _arguments_of(code, "LOAD_GLOBAL"):
                self._file_key(f"{path} → {name}", function.__globals__, name, path)
            for name in _arguments_of(code, "IMPORT_NAME"):
                self._file_key(f"{path} → module {name}", sys.modules, name, path)
        if not _is_infrastructure(function):
            self._note_names(code)

    def _note_names(self, code: types.CodeType) -> None:
        for name in _names_in(code):
            self._names.add(name)
            for file in self._unnamed.pop(name, ()):
                file()

    def _file_class(self, path: str, kind: type) -> None:
        """Its attributes are its instances' too. Of torch's own, only getters count, as a scheduler's `get_last_lr`."""
        for name, member in vars(kind).items():
            if not _is_infrastructure(kind):
                self._when_named(name, functools.partial(self._file_member, path, kind, name, path))
            elif name.startswith("get_") and isinstance(member, types.FunctionType) and not issubclass(kind, nn.Module):
                self._when_named(name, functools.partial(self._note_names, member.__code__))
        for base in kind.__bases__:
            self._file_kind(base)

    def _file_kind(self, kind: type) -> None:
        if id(kind) not in self._paths:
            self._file(_title(kind), kind, "")

    def _file_object(self, path: str, item: Any, is_held: bool) -> None:
        attributes = vars(item) if type(item).__dictoffset__ else {}  # a `__getattr__` may raise anything
        self._views.append(attributes.keys())
        for name, attribute in list(attributes.items()):
            file = functools.partial(self._file_key, f"{path}.{name}", attributes, name, path)
            if is_held and isinstance(attribute, (*_PLAIN, *_CONTAINERS, torch.Tensor)):
                file()
            else:
                self._when_named(name, file)
        for name in (name for kind in type(item).__mro__ for name in vars(kind).get("__slots__", ())):
            get, put = (
                functools.partial(getattr, item, name, _ABSENT),
                functools.partial(object.__setattr__, item, name),
            )
            self._when_named(name, functools.partial(self._file_variable, f"{path}.{name}", get, path, put))
        self._file_kind(type(item))

    def _when_named(self, name: str, file: Callable[[], None]) -> None:
        if name in self._names:
            file()
        else:
            self._unnamed.setdefault(name, []).append(file)

    def _file_key(self, path: str, table: dict[str, Any], key: str, parent: str) -> None:
        get, put = functools.partial(table.get, key, _ABSENT), functools.partial(table.__setitem__, key)
        self._file_variable(path, get, parent, put)

    def _file_variable(self, path: str, get: Callable[[], Any], parent: str, put: Callable[[Any], object]) -> None:
        self._getters.append(get)
        if (item := get()) is not _ABSENT:
            self._file(path, item, parent, put)


def checksum(tensor: torch.Tensor) -> int:
    flat = tensor.detach().cpu().reshape(-1)
    dense = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    return zlib.crc32(dense.view(torch.uint8).numpy().data)


def _form_of(item: Any) -> object:
    if isinstance(item, torch.Tensor | np.ndarray):
        return None if isinstance(item, FakeTensor) else _FORM(item)
    if isinstance(item, types.FunctionType):
        return id(item.__code__)
    is_looked_into = isinstance(item, _CONTAINERS) or hasattr(type(item), "__slots__") or hasattr(item, "__dict__")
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


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has not been set yet
        return _ABSENT


def _package_of(definition: Any) -> str:
    return str(definition.__module__).partition(".")[0]


def _is_infrastructure(definition: Any) -> bool:
    """torch's and Python's own code names no attribute of the user's."""
    return (package := _package_of(definition)) in ("torch", "stageplan") or package in sys.stdlib_module_names


def _is_users(filename: str | None) -> bool:
    return filename is not None and not filename.startswith(_INSTALLED)


def with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from with_inner(constant)


def _names_in(code: types.CodeType) -> list[str]:
    """Strings count too, for `getattr`."""
    return [name for each in with_inner(code) for name in (*each.co_names, *each.co_consts) if isinstance(name, str)]


@functools.lru_cache(4096)
def _arguments_of(code: types.CodeType, instruction_name: str) -> tuple[str, ...]:
    instructions = (instruction for each in with_inner(code) for instruction in dis.get_instructions(each))
    return tuple(dict.fromkeys(each.argval for each in instructions if each.opname == instruction_name))
