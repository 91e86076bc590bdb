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
from stageplan.capture.state.reads import Reads, changed_paths, checksum
from stageplan.capture.state.variables import NoVariables, Source, compute_alike, evaluate, holds, is_number, paths_in
from stageplan.capture.state.writes import replay
from stageplan.capture.task import MethodLoss, Task
from stageplan.errors import StageplanError
from stageplan.ir import Sizes
from stageplan.limits import MOST_COMPARED_BYTES
from stageplan.torch_internals import version_of

_FORMS_OF_A_VARIABLE = 3
"""From its third value on, something is tried as a variable. A flag has only two."""
_FORMS_BEFORE_WARNING = 4

Capturer = Callable[..., Capture]
"""`capture`, with all but the task and its `reads` given."""


class Origin(NamedTuple):
    """How a graph was captured, so that it can be captured again."""

    capture: Capturer
    variables: tuple[str, ...]
    essence: object
    seconds: float


class ReadTracker:
    def __init__(self, task: Task) -> None:
        self.task, self.reads = task, Reads(task)
        self.origins = weakref.WeakKeyDictionary[Capture, Origin]()
        self._by_value: frozenset[str] = frozenset()
        """The tensors whose values have gone into a graph."""
        self._live: frozenset[str] = frozenset()
        """The tensors and numbers that graphs read at each call."""
        self._conditions: tuple[Source, ...] = ()
        self._history: dict[str, set[object]] = {}
        """For each path that has changed between captures: all the forms that it has had."""
        self.not_variables: set[str] = set()
        self._has_warned = False
        self._at_capture = self._forms()

    def for_model(self, model: nn.Module) -> "ReadTracker":
        """One that knows as much, for a copy of the model."""
        other = ReadTracker(dataclasses.replace(self.task, model=model, numbers=dict(self.task.numbers)))
        other._by_value, other._live, other._conditions = self._by_value, self._live, self._conditions
        other.origins = self.origins.copy()
        return other

    def has_changed(self) -> bool:
        """Look at the model again. Whether any object has been replaced, if only by an equal one."""
        if self.reads.are_unchanged():
            return False
        self.reads = Reads(self.task)
        return True

    def follow(self, output_fn: Callable[[Any, Any], Any] | None) -> None:
        """Count what this function reads too, in place of the one before."""
        if output_fn is not self.task.output_fn:
            self._list(dataclasses.replace(self.task, output_fn=output_fn))

    def _list(self, task: Task) -> None:
        self.task, self.reads = task, Reads(task)

    def _items(self, paths: Iterable[str]) -> dict[str, Any]:
        return {path: self.reads.entries[path].item for path in sorted(paths) if path in self.reads.entries}

    def _arrays(self) -> dict[str, object]:
        """The contents of those that are part of the state."""
        arrays = self._items(self._by_value.union(self.reads.arrays).difference(self.task.variables))
        return {path: _contents(item) for path, item in arrays.items() if isinstance(item, torch.Tensor | np.ndarray)}

    def _forms(self) -> dict[str, object]:
        return self.reads.forms | self._arrays()

    @property
    def state(self) -> int:
        """Equal whenever this rank's model would give the same graphs. Other ranks have other numbers."""
        truths = tuple(holds(condition, self.reads) for condition in self._conditions)
        return hash((self.reads.digest, truths, *self._arrays().values()))

    def checksums(self) -> dict[str, object]:
        """Of the live values that are quick to read. Ranks must agree on these."""
        items = self._items(self._live)
        live = {path: item for path, item in items.items() if path in self.task.variables or not is_number(item)}
        return {path: _contents(item) for path, item in live.items() if _is_quick_to_read(item)}

    def tensor(self, source: Source, dtype: torch.dtype) -> torch.Tensor:
        item = evaluate(source, self.reads)
        return item.detach() if isinstance(item, torch.Tensor) else torch.tensor(item, dtype=dtype, device="cpu")

    def after_call(self, captured: Capture, sizes: Sizes) -> None:
        """Change what the forward pass would have."""
        if captured.writes:
            replay(captured.writes, self.reads, sizes)

    def capture(self, capture: Capturer) -> Capture:
        """Capture in the present state. Afterwards, `state` may have another number for it."""
        changing, started = self._count_changes(), time.perf_counter()
        plain = self._capture_with(capture, ())
        loss = self.task.loss_fn
        if isinstance(loss, MethodLoss) and not loss.used <= loss.watched:
            loss.watched.update(loss.used)
            self._list(self.task)
            self._at_capture = self._forms()
            return self.capture(capture)
        found = self._with_variables(capture, plain, changing)
        self._warn_if_still_changing(path for path in changing if path not in self.task.variables)
        self._conditions = tuple(dict.fromkeys([*self._conditions, *found.conditions]))
        self._by_value |= found.fixed_tensors
        self._live |= {path for source in found.sources.values() for path in paths_in(source)}
        self._live |= {f"model.{name}" for name in found.buffers_read}
        self.has_changed()
        self._at_capture = self._forms()
        self.origins[found] = Origin(capture, self.task.variables, found.essence(), time.perf_counter() - started)
        return found

    def still_holds(self, known: Capture) -> bool:
        """Whether a capture in the present state gives the same graph as it did."""
        origin, started = self.origins[known], time.perf_counter()
        try:
            found = self._capture_again(origin.capture, origin.variables)
        except NoVariables:
            return False
        self.origins[known] = origin._replace(seconds=time.perf_counter() - started)
        return found.essence() == origin.essence

    def in_present_state(self, known: Capture) -> Capture:
        return self._capture_again(self.origins[known].capture, ())

    def _capture_with(self, capture: Capturer, variables: tuple[str, ...]) -> Capture:
        """Listing a deep model is slow, so the capture gets this tracker's listing if that serves."""
        serves = variables == self.task.variables and self.reads.are_unchanged()
        return capture(dataclasses.replace(self.task, variables=variables), reads=self.reads if serves else None)

    def _capture_again(self, capture: Capturer, variables: tuple[str, ...]) -> Capture:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the first capture has given them
            return self._capture_with(capture, variables)

    def _count_changes(self) -> list[str]:
        """The outermost paths that have changed since the last capture, and had done so before."""
        before, now = self._at_capture, self._forms()
        changed = changed_paths(before, now)
        for path in changed:
            self._history.setdefault(path, set()).update([before[path], now[path]])
        return self._outermost([path for path in changed if len(self._history[path]) >= _FORMS_OF_A_VARIABLE])

    def _outermost(self, paths: Collection[str]) -> list[str]:
        def is_within_another(path: str) -> bool:
            parent = self.reads.entries[path].parent
            return parent in self.reads.entries and (parent in paths or is_within_another(parent))

        return [path for path in paths if path in self.reads.entries and not is_within_another(path)]

    def _with_variables(self, capture: Capturer, plain: Capture, changing: Sequence[str]) -> Capture:
        """A graph that holds whatever the variables are. Those that it depends on are never tried again."""
        known = self.task.variables
        tried = dict.fromkeys([*known, *changing])
        while True:
            variables = tuple(self._outermost([path for path in tried if path not in self.not_variables]))
            try:
                found = self._generalised(capture, plain, variables) if variables else plain
            except NoVariables as error:
                self.not_variables |= error.paths.difference(known) or error.paths
            else:
                if variables != known:
                    self._list(dataclasses.replace(self.task, variables=variables))
                return found

    def _generalised(self, capture: Capturer, plain: Capture, variables: tuple[str, ...]) -> Capture:
        try:
            general = self._capture_again(capture, variables)
        except NoVariables:
            raise
        except StageplanError as error:
            raise NoVariables(variables) from error
        if fixed := general.fixed_tensors.intersection(variables):
            raise NoVariables(fixed)
        if not compute_alike(plain.graph, general.graph):
            raise NoVariables(variables)
        return general

    def _warn_if_still_changing(self, paths: Iterable[str]) -> None:
        for path in paths:
            if len(self._history[path]) >= _FORMS_BEFORE_WARNING and not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"{path} keeps changing, and the model is captured again for each new value, which is slow. Change "
                    "it less often. If it is a number, use it only in arithmetic and comparisons.",
                    stacklevel=2,
                )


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
