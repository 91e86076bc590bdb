"""What a forward pass may read besides its tensors' values, and how to tell that it has changed.

Within one listing, objects are compared by identity: at each call, and around a trace to find what that wrote. Between
two listings they are compared by their forms, so that an equal object in the place of another is no change.
"""

import contextlib
import functools
import itertools
import operator
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from stageplan.capture.state.listing import CONTAINERS, SHAPE_AND_DTYPE, Listing
from stageplan.capture.state.refs import ABSENT, Items, Ref, key_ref
from stageplan.capture.task import Task
from stageplan.torch_internals import storage_id, unobserved

_IS_TRAINED = operator.attrgetter("requires_grad")


class Address(NamedTuple):
    """Names a `Ref`, which may be empty, in every model that is in the same state."""

    path: str
    key: tuple[Any, ...] = ()
    """If the path is a table's, one of its keys."""


class Reads(Listing):
    def __init__(self, task: Task) -> None:
        with unobserved():
            super().__init__(task)
            self._empty = [view for view in self._views if not view]  # most tables of hooks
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
        are_trained = list(map(_IS_TRAINED, self._parameters))
        return list(map(len, self._views)), are_trained, list(map(SHAPE_AND_DTYPE, self._other_tensors))

    @functools.cached_property
    def digest(self) -> int:
        """Equal, within a process, for listings that have the same forms."""
        return hash(tuple((path, entry.form) for path, entry in self.entries.items()))

    @functools.cached_property
    def forms(self) -> dict[str, object]:
        """By path. Here a form also tells which paths lie right below, so that a list's changes when it grows."""
        children = defaultdict[str, list[str]](list)
        for path, entry in self.entries.items():
            children[entry.parent].append(path)
        forms = {path: entry.form for path, entry in self.entries.items()}
        return forms | {
            path: (forms[path], hash(frozenset(below))) for path, below in children.items() if path in forms
        }

    def ref(self, address: Address) -> Ref:
        return key_ref(self.tables[address.path].items, *address.key) if address.key else self.refs[address.path]

    def name_of(self, address: Address) -> str:
        if not address.key:
            return address.path
        parent = self._parents.get(address.path, "")
        is_of_a_dict = parent in self.entries and isinstance(self.entries[parent].item, dict)
        return f"{address.path}[{address.key[0]!r}]" if is_of_a_dict else f"{parent}.{address.key[0]}"

    def owner_of(self, address: Address) -> str:
        """The path of the module, object or function that holds it, if only within containers."""
        path = self._parents.get(address.path, address.path)
        while path and isinstance(self.entries[path].item, CONTAINERS):
            path = self.entries[path].parent
        return path

    def is_a_weight(self, address: Address) -> bool:
        """Whether it is for one of the model's parameters or buffers."""
        return bool(address.key) and id(self.tables[address.path].items) in self._weight_tables

    def plain_tensors(self) -> dict[str, torch.Tensor]:
        """Those that are neither parameters nor buffers, and that can be written."""
        tensors = ((path, self.entries[path].item) for paths in self._by_storage.values() for path in paths)
        return {
            path: tensor
            for path, tensor in tensors
            if not isinstance(tensor, torch.nn.Parameter) and not tensor.is_inference()
        }

    def path_to(self, item: object) -> str | None:
        """Of that very object, unless it is a plain value."""
        return self._paths.get(id(item))

    def path_of(self, tensor: torch.Tensor) -> str | None:
        """Export hands a parameter back as another tensor over the same elements."""
        same = (path for path in self.sharing_memory(tensor) if _view_of(self.entries[path].item) == _view_of(tensor))
        return self.path_to(tensor) or next(same, None)

    def sharing_memory(self, tensor: torch.Tensor) -> list[str]:
        """The paths of the plain tensors in the same storage."""
        return self._by_storage.get(storage_id(tensor), []) if tensor.layout == torch.strided else []


def changed_paths(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    """Between two listings' `forms`. What is in only one of them shows as a change of its parent."""
    return sorted(path for path, form in after.items() if path in before and before[path] != form)


class Snapshot:
    """What every watched `Ref` holds now."""

    def __init__(self, reads: Reads) -> None:
        self._reads = reads
        self._held = {path: ref.get() for path, ref in reads.refs.items()}
        self._tables = {path: dict(table.items.items()) for path, table in reads.tables.items()}

    def changes(self) -> dict[Address, tuple[Any, Any]]:
        """Since then: the old item and the new."""
        held = ((path, old, self._reads.refs[path].get()) for path, old in self._held.items())
        pairs = {Address(path): (old, new) for path, old, new in held if old is not new}
        for path, old in self._tables.items():
            new, watched = self._reads.tables[path]
            if (old or new) and not (_are_same(old, new) and _are_same(old.values(), new.values())):
                keys = (key for key in {**old, **new} if watched is None or key in watched)
                pairs |= {Address(path, (key,)): (old.get(key, ABSENT), new.get(key, ABSENT)) for key in keys}
        return {address: pair for address, pair in pairs.items() if not _is_same(*pair)}

    def restore(self) -> None:
        for address, (old, _) in self.changes().items():
            self._reads.ref(address).put(old)

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """For a while, all is as it was then."""
        with contextlib.ExitStack() as stack:
            for address, (old, new) in self.changes().items():
                stack.callback(self._reads.ref(address).put, new)
                self._reads.ref(address).put(old)
            yield


@contextlib.contextmanager
def restoring(reads: Reads) -> Iterator[Snapshot]:
    snapshot = Snapshot(reads)
    try:
        yield snapshot
    finally:
        snapshot.restore()


def _are_same(old: Collection[Any], new: Collection[Any]) -> bool:
    return len(old) == len(new) and all(map(operator.is_, old, new))


def _is_same(old: Any, new: Any) -> bool:
    if type(old) is Items:
        return _are_same(old, new)
    return old is new or (type(old) is type(new) and type(old) in (int, float, str, bytes) and old == new)


def checksum(tensor: torch.Tensor) -> int:
    flat = tensor.detach().cpu().reshape(-1)
    dense = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    return zlib.crc32(dense.view(torch.uint8).numpy().data)


def _view_of(tensor: torch.Tensor) -> object:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
