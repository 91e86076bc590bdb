"""Keeps the traced code and the eager regions from talking through Python's objects.

The traced code's writes are made only after a call, and a region's are undone until then. So within a call, neither
would see the other's. Where one might, this raises, and the call around them both becomes the region.
"""

import contextlib
import contextvars
import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from stageplan.capture.eager.callees import Callee, Untraceable
from stageplan.capture.eager.state import OwnState, Unfit
from stageplan.capture.state.code import arguments_of
from stageplan.capture.state.reads import Address, Reads, Snapshot
from stageplan.capture.state.refs import Ref, key_ref
from stageplan.capture.state.valueless import Valueless
from stageplan.capture.state.variables import StandIns
from stageplan.torch_internals import CALL_WITH_HOOKS, hook_tables, own_tensors, untraced, version_of

_SCALARS = (type(None), bool, int, float, torch.Tensor)


class Isolation(contextlib.AbstractContextManager["Isolation"]):
    """Around a traced forward pass."""

    def __init__(self, reads: Reads, stand_ins: StandIns) -> None:
        self._reads, self._stand_ins = reads, stand_ins
        with stand_ins.unnoticed():
            self._snapshot, self._context = Snapshot(reads), dict(contextvars.copy_context())
        self._hidden: list[tuple[Ref, Any, Any]] = []
        """Each with what it held, and what it was given."""
        self._buffers: list[tuple[torch.Tensor, Sequence[Callee]]] = []
        """The regions' own, with the calls around each region."""

    def __exit__(self, kind: Any, *_: object) -> None:
        with self._stand_ins.unnoticed():
            for ref, old, hidden in reversed(self._hidden):
                if ref.table is None or ref.get() is hidden:
                    ref.put(old)
        for buffer, around in self._buffers if kind is None else ():
            if version_of(buffer):
                raise Untraceable("The forward pass writes a buffer of a module that cannot be traced.", around)

    def check_unchanged(self, state: OwnState, own: nn.Module | None) -> None:
        """Before a region's call. The hooks of its `own` module are traced, and so may change."""
        reads, stand_ins = self._reads, self._stand_ins
        with stand_ins.unnoticed():
            changed = [address for address in self._snapshot.changes() if address.key != (CALL_WITH_HOOKS,)]
        hooks = set(map(id, hook_tables(own).values())) if own is not None else ()
        changed = [each for each in changed if not each.key or id(reads.tables[each.path].items) not in hooks]
        with stand_ins.lifted():
            reach = state.reads
        tables = {id(table.items) for table in reach.tables.values()}
        for address in (*changed, *map(Address, stand_ins.appended)):
            owner = reads.entries.get(reads.owner_of(address))
            table = reads.ref(address).table if address in changed else None
            if id(table) in tables or (owner and reach.path_to(owner.item) is not None):
                raise Unfit(f"it may read {reads.name_of(address)}, which the same forward pass has changed.")
        for variable, value in contextvars.copy_context().items():
            if value is not self._context.get(variable) and (torch.is_tensor(value) or value):
                raise Unfit(f"it may read the context variable {variable.name}, which the same forward pass has set.")

    def hide(self, state: OwnState, stored: Mapping[Address, Any], around: Sequence[Callee]) -> None:
        """After a region's call: what it has written, or may write for other values, has none for the trace.

        `stored` has what the rehearsals wrote, with the marker's results in the place of tensors that have a form.
        """
        with self._stand_ins.lifted():
            reach = state.reads
        functions = (entry.item for entry in reach.entries.values() if isinstance(entry.item, types.FunctionType))
        codes = (function.__code__ for function in functions if function.__name__ != "__init__")
        assigned = {name for code in codes for name in arguments_of(code, "STORE_ATTR")} - {"training"}
        with self._stand_ins.unnoticed(), untraced():
            for path, module in state.modules.items():
                attributes, buffers = vars(module), own_tensors(module)[1]
                self._buffers += [(buffer, around) for buffer in buffers.values() if buffer is not None]
                for name in assigned.intersection(attributes):
                    if isinstance(attributes[name], _SCALARS):
                        self._put(key_ref(attributes, name), Valueless.like(None, f"{path}.{name}"))
                for name in (name for name in buffers if f"{path}.{name}".lstrip(".") in state.written_buffers):
                    self._put(key_ref(buffers, name), Valueless.like(None, f"{path}.{name}"))
            for address, item in stored.items():
                ref, lost = reach.ref(address), Valueless.like(None, reach.name_of(address))
                if address.path.endswith("[...]"):
                    raise Unfit(f"it changes the array {address.path} in place. Keep that in a buffer.")
                if address.path.endswith("[:]"):
                    self._put(ref, [lost])
                else:
                    self._put(ref, lost if item is None else item)

    def _put(self, ref: Ref, item: Any) -> None:
        self._hidden.append((ref, ref.get(), item))
        ref.put(item)
