"""Keeps the traced code and the eager regions from talking through Python's objects.

The traced code's writes are made only after a call, and a region's are undone until then. So within a call, neither
would see the other's. Where one might, this raises, and the call around them both becomes the region.
"""

import collections
import contextlib
import contextvars
import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from stageplan.capture.eager.callees import Callee, Unfit, Untraceable
from stageplan.capture.eager.state import OwnState
from stageplan.capture.state.code import arguments_of, is_infrastructure
from stageplan.capture.state.reads import Address, Reads, Snapshot
from stageplan.capture.state.refs import Ref, key_ref
from stageplan.capture.state.spies import spying
from stageplan.capture.state.valueless import Valueless
from stageplan.capture.state.variables import StandIns
from stageplan.torch_internals import (
    CALL_WITH_HOOKS,
    MODULE_TABLES,
    hook_tables,
    member_tables,
    own_tensors,
    untraced,
    version_of,
)

_CHANGING = (dict, list, set, collections.deque)


class Isolation(contextlib.AbstractContextManager["Isolation"]):
    """Around a traced forward pass."""

    def __init__(self, reads: Reads, stand_ins: StandIns) -> None:
        self._reads, self._stand_ins = reads, stand_ins
        with stand_ins.unnoticed():
            self._snapshot, self._context = Snapshot(reads), dict(contextvars.copy_context())
        self._hiding = contextlib.ExitStack()
        self._looked_up: list[Untraceable] = []
        self._watched: list[tuple[Callable[[], object], Untraceable]] = []
        """What must be false when the trace ends, each with the error if it is not."""

    def __exit__(self, kind: Any, *_: object) -> None:
        with self.unnoticed():
            self._hiding.close()
        if self._looked_up:  # any other error may only follow from that
            raise self._looked_up[0]
        for has_happened, error in self._watched if kind is None else ():
            if has_happened():
                raise error

    @contextlib.contextmanager
    def unnoticed(self) -> Iterator[None]:
        """Around stageplan's own looks at the model."""
        count = len(self._looked_up)
        with self._stand_ins.unnoticed():
            yield
        del self._looked_up[count:]

    def forbid(self, has_happened: Callable[[], object], what: str, around: Sequence[Callee]) -> None:
        """By the end of the trace. `around` are the calls around the region."""
        self._watched.append((has_happened, Untraceable(f"The forward pass {what}.", around)))

    def reach_of(self, state: OwnState, own: nn.Module | None) -> Reads:
        """All that a region may read, which the trace must not have changed, but for the hooks of its `own` module."""
        reads, stand_ins = self._reads, self._stand_ins
        with self.unnoticed():
            changed = [address for address in self._snapshot.changes() if address.key != (CALL_WITH_HOOKS,)]
            with stand_ins.lifted():
                reach = state.reads
        hooks = set(map(id, hook_tables(own).values())) if own is not None else ()
        changed = [each for each in changed if not each.key or id(reads.tables[each.path].items) not in hooks]
        tables = {id(table.items) for table in reach.tables.values()}
        for address in (*changed, *map(Address, stand_ins.appended)):
            owner = reads.entries.get(reads.owner_of(address))
            table = reads.ref(address).table if address in changed else None
            if id(table) in tables or (owner and reach.path_to(owner.item) is not None):
                raise Unfit(f"it may read {reads.name_of(address)}, which the same forward pass has changed.")
        for variable, value in contextvars.copy_context().items():
            if value is not self._context.get(variable) and (torch.is_tensor(value) or value):
                raise Unfit(f"it may read the context variable {variable.name}, which the same forward pass has set.")
        return reach

    def hide(self, state: OwnState, stored: Mapping[Address, Any], around: Sequence[Callee]) -> None:
        """After a region's call, the trace must not look at what that has written, or may write for other values.

        `stored` has what the rehearsals wrote: the marker's results, or else None.
        """
        with self.unnoticed(), self._stand_ins.lifted():
            reach = state.reads
        assigned, named = (_names_in_code(reach, kind) for kind in (("STORE_ATTR",), ("LOAD_ATTR", "LOAD_METHOD")))
        state.may_write_unseen = "data" in named
        called = {*named, *_names_in_code(reach, ("LOAD_GLOBAL", "LOAD_DEREF"))}
        state.checkpoints.are_expected |= not called.isdisjoint(("checkpoint", "checkpoint_sequential"))
        refs = {reach.name_of(address): (reach.ref(address), item) for address, item in stored.items()}
        with self.unnoticed(), untraced():
            for path, module in state.modules.items():
                attributes, buffers = vars(module), own_tensors(module)[1]
                for buffer in (each for each in buffers.values() if each is not None):
                    self.forbid(functools.partial(version_of, buffer), "writes a buffer of an eager region", around)
                containers = (name for name, item in attributes.items() if type(item) in _CHANGING and name in named)
                others = {"training", *MODULE_TABLES, *(name for table in member_tables(module) for name in table)}
                members = dict.fromkeys({*containers, *assigned}.difference(others, dir(type(module))), attributes)
                members |= {key: buffers for key in buffers if f"{path}.{key}".lstrip(".") in state.written_buffers}
                for name, table in members.items():
                    refs.setdefault(f"{reach.path_to(module)}.{name}", (key_ref(table, name), None))
            for name, (ref, item) in refs.items():
                self._hide(name, ref, item, around)
        state.hidden, state.rehearsed = set(refs), set(stored)

    def _hide(self, name: str, ref: Ref, item: Any, around: Sequence[Callee]) -> None:
        lost, what = Valueless.like(None, name), "reads what an eager region may write"
        if name.endswith("[...]"):
            raise Unfit(f"it changes the array {name} in place. Keep that in a buffer.")
        if item is None and ref.table is not None and isinstance(ref.key, str):
            note = functools.partial(
                self._looked_up.append, Untraceable(f"The forward pass {what}, {ref.key}.", around)
            )
            self._hiding.enter_context(spying(ref.table, ref.key, note, lost))
            return
        old, new = ref.get(), [lost] if name.endswith("[:]") else lost if item is None else item
        self._hiding.callback(lambda: (ref.table is None or ref.get() is new) and ref.put(old))
        ref.put(new)
        self.forbid(lambda: lost.was_used, what, around)


def _names_in_code(reach: Reads, instructions: Sequence[str]) -> set[str]:
    functions = (entry.item for entry in reach.entries.values() if isinstance(entry.item, types.FunctionType))
    codes = (each.__code__ for each in functions if each.__name__ != "__init__" and not is_infrastructure(each))
    return {name for code in codes for name in arguments_of(code, *instructions)}
