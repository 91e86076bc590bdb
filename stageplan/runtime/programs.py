"""Finds the program for a call, capturing another graph or asking for other shardings where the known ones do not hold.

Every rank makes the same choices here, since they depend only on what the ranks have checked to be equal.
"""

import copy
import warnings
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from stageplan.capture.batch import Batch
from stageplan.capture.capture import Capture
from stageplan.errors import CaptureError
from stageplan.ir.graph import Sizes
from stageplan.lower.program import Program
from stageplan.plan.plan import Plan
from stageplan.runtime.distributed.hosts import Hosts

T = TypeVar("T")

Adapt = Callable[[Plan, Capture], Plan]
"""Gives a plan's shardings for another capture. The runtime itself knows no solver."""

_MOST_SHAPES_KEPT = 64


class ProgramCache:
    """Calls of one *kind* can share a graph, if it holds for their sizes."""

    def __init__(
        self, hosts: Hosts, plan: Plan, adapt: Adapt, first: Capture, kind: Hashable, keeping_rows_whole: str
    ) -> None:
        """`first` is the example's capture. `keeping_rows_whole` tells the user how to, if rows interact."""
        self._hosts, self._plan, self._adapt, self._remedy = hosts, plan, adapt, keeping_rows_whole
        self._captures = {kind: [first]}
        self._programs: dict[Capture, list[Program]] = {}
        self._has_warned = False
        self._admit(first)
        self.first = self._program(first, first.sizes)

    def find(self, kind: Hashable, batch: Batch, rows: int, capture: Callable[[], Capture]) -> tuple[Program, Sizes]:
        """For a whole batch of `rows` rows like `batch`'s. `capture` is called if no known graph holds for it."""
        captures = self._captures.setdefault(kind, [])
        for known in captures:
            if sizes := known.sizes_for(batch, rows):
                return self._program(known, sizes), sizes
        new = self._hosts.together(capture)
        self._admit(new)
        captures.append(new)
        return self._program(new, new.sizes), new.sizes

    def fork(self) -> "ProgramCache":
        """One that knows the same programs, and captures later ones for itself."""
        twin = copy.copy(self)
        twin._captures = {kind: list(captures) for kind, captures in self._captures.items()}
        return twin

    def _admit(self, new: Capture) -> None:
        _agree_on_graph(self._hosts, new)
        splits_rows = self._plan.microbatches > 1 or any(stage.dp > 1 for stage in self._plan.stages)
        if (mixing := new.whole_batch.mixing) and splits_rows and not self._has_warned:
            self._has_warned = True
            more = f" (and at {len(mixing) - 1} more operators)" if len(mixing) > 1 else ""
            warnings.warn(
                f"The rows of a batch interact, or may, at {mixing[0].describe()}{more}. The plan splits the batch, so "
                "such statistics are taken over the rows that a rank runs at once, and results can differ from one "
                f"process on the whole batch. {self._remedy}",
                stacklevel=2,
            )

    def _program(self, known: Capture, sizes: Sizes) -> Program:
        programs = self._programs.setdefault(known, [])
        if not programs and known.fingerprint == self._plan.subject.graph_fingerprint:
            programs.append(Program(known, self._plan))
        for program in programs:
            if program.holds_at(sizes):
                return program
        programs.append(Program(known, self._hosts.from_first_rank(lambda: self._adapt(self._plan, known.at(sizes)))))
        return programs[-1]


def _agree_on_graph(hosts: Hosts, new: Capture) -> None:
    fingerprints = hosts.gather(new.fingerprint)
    if len(set(fingerprints)) > 1:
        other = next(rank for rank, theirs in enumerate(fingerprints) if theirs != fingerprints[0])
        raise CaptureError(
            f"Ranks 0 and {other} traced different graphs. They must build the same model and loss, give an "
            "example batch of the same shapes, and use no Python random numbers in `forward`."
        )
    constants = new.graph.constants
    if constants:  # a plain tensor attribute may have been drawn differently on each rank
        shared = hosts.from_first_rank(lambda: [tensor.cpu() for tensor in constants.values()])
        constants.update(zip(list(constants), shared))


class ShapeCache(Generic[T]):
    """What was lowered for the batch shapes used last. Keys are the same on every rank, so all keep the same ones."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, T] = {}

    def get(self, key: Hashable, lower: Callable[[], T]) -> T:
        self._entries[key] = entry = self._entries.pop(key) if key in self._entries else lower()
        if len(self._entries) > _MOST_SHAPES_KEPT:
            del self._entries[next(iter(self._entries))]
        return entry
