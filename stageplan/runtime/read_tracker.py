"""Follows what a model reads besides its batch, so that each call runs a graph that was captured in that *state*.

Plain tensors are no part of the state, since a graph reads them again at each call. The exception is one whose values
were written into the graph.
"""

import dataclasses
import inspect
import warnings
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from stageplan.capture.capture import Capture
from stageplan.capture.guards import SYMBOLIC
from stageplan.capture.likeness import compute_alike
from stageplan.capture.reads import ORDER, Entry, Reads, checksum
from stageplan.capture.task import MethodLoss, Task
from stageplan.capture.variables import as_tensor, is_number
from stageplan.errors import CaptureError, StageplanError
from stageplan.limits import MOST_COMPARED_BYTES
from stageplan.torch_internals import FakeTensor, version_of

_FORMS_OF_A_VARIABLE = 3
"""A flag has two."""
_FORMS_BEFORE_WARNING = 4


class _Seen(NamedTuple):
    form: object
    parent: str


class ReadTracker:
    def __init__(self, task: Task) -> None:
        self.task = task
        self._written: set[str] = set()
        """What a trace has changed. That is the forward pass's own record, and nothing that it depends on."""
        self._by_value: set[str] = set()
        self._live: set[str] = set()
        """The tensors and numbers that graphs read at each call."""
        self._forms: dict[str, set[object]] = {}
        """For each path that has changed between captures: all that it has been."""
        self._not_variables: set[str] = set()
        self._has_warned = False
        self._look()
        self._at_capture = self._seen()

    def for_model(self, model: nn.Module) -> "ReadTracker":
        """One that knows as much, for a copy of the model."""
        twin = ReadTracker(dataclasses.replace(self.task, model=model))
        twin._written, twin._by_value, twin._live = set(self._written), set(self._by_value), set(self._live)
        twin._look()
        return twin

    def has_changed(self) -> bool:
        """Look at the model again. Whether any object has been replaced, if only by an equal one."""
        if self.reads.are_unchanged():
            return False
        self._look()
        return True

    def follow(self, output_fn: Callable[[Any, Any], Any] | None) -> None:
        """Count what this function reads too, in place of the one before."""
        if output_fn is not self.task.output_fn:
            self.task = dataclasses.replace(self.task, output_fn=output_fn)
            self._look()

    def _look(self) -> None:
        self.reads = Reads(self.task, closed=self._written)
        counted = {path: entry for path, entry in self.reads.entries.items() if path not in self._written}
        self._arrays = {
            path: entry.item
            for path, entry in counted.items()
            if isinstance(entry.item, torch.Tensor if path in self._by_value else np.ndarray)
        }
        for path in counted.keys() & self.task.variables:
            counted[path] = counted[path]._replace(form=id(type(counted[path].item)))
            self._arrays.pop(path, None)
        self._counted, self._state = counted, hash(tuple((path, entry.form) for path, entry in counted.items()))

    def _seen(self) -> dict[str, _Seen]:
        seen = {path: _Seen(entry.form, entry.parent) for path, entry in self._counted.items()}
        return seen | {path: seen[path]._replace(form=_contents(array)) for path, array in self._arrays.items()}

    @property
    def state(self) -> int:
        """Equal whenever this rank's model would give the same graphs. Other ranks have other numbers."""
        return hash((self._state, *map(_contents, self._arrays.values())))

    def checksums(self) -> dict[str, object]:
        """Of the live values that are quick to read. Ranks must agree on these."""
        items = {path: self._counted[path].item for path in sorted(self._live) if path in self._counted}
        return {path: _contents(item) for path, item in items.items() if _is_quick_to_read(item)}

    def tensor(self, path: str) -> torch.Tensor:
        item = self.reads.entries[path].item
        return as_tensor(item) if is_number(item) else item.detach()

    def capture(self, capture: Callable[[Task], Capture]) -> Capture:
        """Capture in the present state. Afterwards, `state` may have another number for it."""
        restless = self._count_changes()
        generators = self.reads.generator_states()
        found = capture(dataclasses.replace(self.task, variables=()))
        if drawn := [path for path, state in self.reads.generator_states().items() if state != generators[path]]:
            raise CaptureError(
                f"The forward pass draws from {drawn[0]}, which a graph would freeze at its first number. Draw with "
                "torch, or outside the model."
            )
        self._note_writes()
        if isinstance(loss := self.task.loss_fn, MethodLoss) and not loss.used <= loss.watched:
            loss.watched.update(loss.used)
            self._look()
            self._at_capture = self._seen()
            return self.capture(capture)
        found = self._with_variables(capture, found, [path for path in restless if path not in self._not_variables])
        self._warn_if_restless(path for path in restless if path not in self.task.variables)
        self._by_value |= found.fixed_tensors
        self._live |= {*found.sources.values(), *(f"model.{name}" for name in found.buffers_read)}
        self._look()
        self._at_capture = self._seen()
        return found

    def _count_changes(self) -> list[str]:
        """The outermost paths that have changed since the last capture, and had done so before."""
        before, now = self._at_capture, self._seen()
        changes = {p: (before[p].form, now[p].form) for p in before.keys() & now.keys() if before[p] != now[p]}
        for parent in {(now.get(path) or before[path]).parent for path in before.keys() ^ now.keys()}:
            if parent in before and parent in now:  # it has gained or lost an item
                changes[parent] = _children(before, parent), _children(now, parent)
        for path, forms in changes.items():
            self._forms.setdefault(path, set()).update(forms)
        return self._outermost(sorted(path for path in changes if len(self._forms[path]) >= _FORMS_OF_A_VARIABLE))

    def _outermost(self, paths: Collection[str]) -> list[str]:
        def is_within_another(path: str) -> bool:
            parent = self.reads.entries[path].parent
            return bool(parent) and (parent in paths or is_within_another(parent))

        return [path for path in paths if path in self._counted and not is_within_another(path)]

    def _with_variables(self, capture: Callable[[Task], Capture], plain: Capture, new: Sequence[str]) -> Capture:
        """A graph that holds whatever the variables are. Those for which there is none are never tried again."""
        known = self.task.variables
        records = [path for path in self._outermost(new) if not isinstance(self._counted[path].item, float)]
        attempts = (tuple(self._outermost(dict.fromkeys([*known, *added]))) for added in (new, records, ()))
        found, variables = plain, tuple[str, ...]()
        for attempt in filter(None, dict.fromkeys(attempts)):
            if general := self._try(capture, plain, attempt):
                found, variables = general, attempt
                break
        self._not_variables |= {*known, *new} - {*variables}
        self.task = dataclasses.replace(self.task, variables=variables)
        return found

    def _try(self, capture: Callable[[Task], Capture], plain: Capture, variables: tuple[str, ...]) -> Capture | None:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the plain capture has given them
                general = capture(dataclasses.replace(self.task, variables=variables))
        except StageplanError:
            return None
        finally:
            self._note_writes()
        holds = general.fixed_tensors.isdisjoint(variables) and compute_alike(plain, general, variables)
        return general if holds else None

    def _note_writes(self) -> None:
        before = self.reads.entries
        if not self.has_changed():
            return
        imported = tuple(p for p, new in self._counted.items() if p not in before and inspect.ismodule(new.item))
        for path, entry in self._counted.items():
            is_changed = path not in before or before[path].form != self.reads.entries[path].form
            if is_changed and (entry.put or path.endswith(ORDER)) and not path.startswith(imported):
                self._refuse_owners_record(path, entry)
                self._written.add(path)
                _warn_of_write(path, entry, before)
        self._look()

    def _refuse_owners_record(self, path: str, entry: Entry) -> None:
        """A trainer's counter, or its list of values to log, would stay as this trace has left it."""
        loss = self.task.loss_fn
        is_owners = isinstance(loss, MethodLoss) and path.startswith(f"{type(loss.owner).__name__}.")
        if is_owners and (is_number(entry.item) or isinstance(entry.item, (FakeTensor, *SYMBOLIC))):
            raise CaptureError(
                f"It changes {path}, but its Python runs only when it is captured. Count in a callback, and keep a "
                "statistic in a buffer of the model."
            )

    def _warn_if_restless(self, paths: Iterable[str]) -> None:
        for path in paths:
            if len(self._forms[path]) >= _FORMS_BEFORE_WARNING and not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"{path} keeps changing, and the model is captured again for each new value, which is slow. Change "
                    "it less often, or keep it in a buffer that the model computes with and does not branch on.",
                    stacklevel=2,
                )


def _children(seen: dict[str, _Seen], parent: str) -> int:
    return hash(frozenset(path for path, each in seen.items() if each.parent == parent))


def _warn_of_write(path: str, entry: Entry, before: dict[str, Entry]) -> None:
    if isinstance(entry.item, FakeTensor):
        warnings.warn(
            f"The forward pass stores a tensor in {path}. Its Python runs only when it is captured, so that tensor has "
            "no values. Return it from loss_fn as a metric, or from the model for predict(), or copy it to a buffer.",
            stacklevel=2,
        )
    elif is_number(entry.item) and (path in before or _has_class_default(path, entry, before)):
        warnings.warn(
            f"The forward pass changes {path}. Its Python runs only when it is captured, so steps neither change that "
            "number nor see it change. If the loss depends on it, change it in your loop, or keep it in a buffer.",
            stacklevel=2,
        )


def _has_class_default(path: str, entry: Entry, before: dict[str, Entry]) -> bool:
    owner = before[entry.parent].item if entry.parent in before else None
    return is_number(default := getattr(type(owner), path.rpartition(".")[2], None)) and default != entry.item


def _is_quick_to_read(item: Any) -> bool:
    if isinstance(item, torch.Tensor):
        return item.is_cpu and item.layout == torch.strided and item.nbytes <= MOST_COMPARED_BYTES
    return is_number(item) or (isinstance(item, np.ndarray) and item.nbytes <= MOST_COMPARED_BYTES)


def _contents(array: Any) -> object:
    """A checksum. Where that would be slow or would wait for the device, the count of writes stands in for it."""
    if is_number(array):
        return repr(array)
    if _is_quick_to_read(array):
        return checksum(array) if isinstance(array, torch.Tensor) else zlib.crc32(np.asarray(array).tobytes())
    return id(array), isinstance(array, torch.Tensor) and not array.is_inference() and version_of(array)
