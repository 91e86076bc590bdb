"""Follows what a model reads besides its batch, so that each call runs a graph that was captured in that *state*.

Plain tensors are no part of the state, since a graph reads them again at each call. The exception is one whose values
were written into the graph.
"""

import dataclasses
import time
import warnings
import weakref
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from stageplan.capture.capture import Capture
from stageplan.capture.state.likeness import compute_alike
from stageplan.capture.state.reads import Reads, checksum
from stageplan.capture.state.variables import NoVariables, Source, evaluate, holds, is_number, paths_in
from stageplan.capture.state.writes import replay
from stageplan.capture.task import MethodLoss, Task
from stageplan.errors import StageplanError
from stageplan.ir.values import Sizes
from stageplan.limits import MOST_COMPARED_BYTES
from stageplan.torch_internals import version_of

_FORMS_OF_A_VARIABLE = 3
"""A flag has two."""
_FORMS_BEFORE_WARNING = 4


class _Seen(NamedTuple):
    form: object
    parent: str


class Origin(NamedTuple):
    """How a graph was captured, so that it can be captured again."""

    capture: Callable[[Task], Capture]
    variables: tuple[str, ...]
    essence: object
    seconds: float


class ReadTracker:
    def __init__(self, task: Task) -> None:
        self.task, self.origins = task, weakref.WeakKeyDictionary[Capture, Origin]()
        self._by_value: set[str] = set()
        self._live: set[str] = set()
        """The tensors and numbers that graphs read at each call."""
        self._forms: dict[str, set[object]] = {}
        """For each path that has changed between captures: all that it has been."""
        self.not_variables: set[str] = set()
        self._conditions: dict[Source, None] = {}
        self._has_warned = False
        self._look()
        self._at_capture = self._seen()

    def for_model(self, model: nn.Module) -> "ReadTracker":
        """One that knows as much, for a copy of the model."""
        twin = ReadTracker(dataclasses.replace(self.task, model=model))
        twin._by_value, twin._live = set(self._by_value), set(self._live)
        twin._conditions = dict(self._conditions)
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
        self.reads = Reads(self.task)
        counted = dict(self.reads.entries)
        self._arrays = {
            path: entry.item
            for path, entry in counted.items()
            if isinstance(entry.item, torch.Tensor if path in self._by_value else np.ndarray)
        }
        for path in counted.keys() & self.task.variables:
            counted[path] = counted[path]._replace(form=("any", id(type(counted[path].item))))
            self._arrays.pop(path, None)
        self._counted, self._state = counted, hash(tuple((path, entry.form) for path, entry in counted.items()))

    def _seen(self) -> dict[str, _Seen]:
        seen = {path: _Seen(entry.form, entry.parent) for path, entry in self._counted.items()}
        return seen | {path: seen[path]._replace(form=_contents(array)) for path, array in self._arrays.items()}

    @property
    def state(self) -> int:
        """Equal whenever this rank's model would give the same graphs. Other ranks have other numbers."""
        truths = tuple(holds(condition, self.reads) for condition in self._conditions)
        return hash((self._state, truths, *map(_contents, self._arrays.values())))

    def checksums(self) -> dict[str, object]:
        """Of the live values that are quick to read. Ranks must agree on these."""
        items = {path: self._counted[path].item for path in sorted(self._live) if path in self._counted}
        live = {path: item for path, item in items.items() if path in self.task.variables or not is_number(item)}
        return {path: _contents(item) for path, item in live.items() if _is_quick_to_read(item)}

    def tensor(self, source: Source, dtype: torch.dtype) -> torch.Tensor:
        item = evaluate(source, self.reads)
        return item.detach() if isinstance(item, torch.Tensor) else torch.tensor(item, dtype=dtype, device="cpu")

    def after_call(self, captured: Capture, sizes: Sizes) -> None:
        """Change what the forward pass would have."""
        if captured.writes:
            replay(captured.writes, self.reads, sizes)

    def capture(self, capture: Callable[[Task], Capture]) -> Capture:
        """Capture in the present state. Afterwards, `state` may have another number for it."""
        restless, started = self._count_changes(), time.perf_counter()
        found = capture(dataclasses.replace(self.task, variables=()))
        if isinstance(loss := self.task.loss_fn, MethodLoss) and not loss.used <= loss.watched:
            loss.watched.update(loss.used)
            self._look()
            self._at_capture = self._seen()
            return self.capture(capture)
        found = self._with_variables(capture, found, [path for path in restless if path not in self.not_variables])
        self._warn_if_restless(path for path in restless if path not in self.task.variables)
        self._conditions |= dict.fromkeys(found.conditions)
        self._by_value |= found.fixed_tensors
        self._live.update(path for source in found.sources.values() for path in paths_in(source))
        self._live.update(f"model.{name}" for name in found.buffers_read)
        self._look()
        self._at_capture = self._seen()
        self.origins[found] = Origin(capture, self.task.variables, found.essence(), time.perf_counter() - started)
        return found

    def still_holds(self, origin: Origin) -> bool:
        """Whether a capture in the present state gives the same graph as it did."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the first capture has given them
                found = origin.capture(dataclasses.replace(self.task, variables=origin.variables))
        except NoVariables:
            return False
        return found.essence() == origin.essence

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
            return parent in self.reads.entries and (parent in paths or is_within_another(parent))

        return [path for path in paths if path in self._counted and not is_within_another(path)]

    def _with_variables(self, capture: Callable[[Task], Capture], plain: Capture, new: Sequence[str]) -> Capture:
        """A graph that holds whatever the variables are. Those that it depends on are never tried again."""
        known = self.task.variables
        tried = dict.fromkeys([*known, *new])
        while True:
            variables = tuple(self._outermost([path for path in tried if path not in self.not_variables]))
            try:
                found = self._generalised(capture, plain, variables)
            except NoVariables as error:
                self.not_variables |= error.paths.difference(known) or error.paths
            else:
                self.task = dataclasses.replace(self.task, variables=variables)
                return found

    def _generalised(self, capture: Callable[[Task], Capture], plain: Capture, variables: tuple[str, ...]) -> Capture:
        if not variables:
            return plain
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the plain capture has given them
                general = capture(dataclasses.replace(self.task, variables=variables))
        except NoVariables:
            raise
        except StageplanError as error:
            raise NoVariables(variables) from error
        if fixed := general.fixed_tensors.intersection(variables):
            raise NoVariables(fixed)
        if not compute_alike(plain.graph, general.graph):
            raise NoVariables(variables)
        return general

    def _warn_if_restless(self, paths: Iterable[str]) -> None:
        for path in paths:
            if len(self._forms[path]) >= _FORMS_BEFORE_WARNING and not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"{path} keeps changing, and the model is captured again for each new value, which is slow. Change "
                    "it less often. If it is a number, use it only in arithmetic and comparisons.",
                    stacklevel=2,
                )


def _children(seen: dict[str, _Seen], parent: str) -> int:
    return hash(frozenset(path for path, each in seen.items() if each.parent == parent))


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
