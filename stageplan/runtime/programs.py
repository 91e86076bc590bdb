"""Finds the program for a call, capturing another graph or asking for other shardings where the known ones do not hold.

Every rank makes the same choices here, since they depend only on what the ranks have checked to be equal.
"""

import copy
import dataclasses
import functools
import itertools
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

from torch import nn

from stageplan.caching import RecentResults
from stageplan.capture.batch import Batch
from stageplan.capture.capture import Capture
from stageplan.capture.state.reads import checksum
from stageplan.errors import CaptureError, InputError, LayoutError
from stageplan.ir import ROWS, Sizes
from stageplan.ir.values import BATCH_ROWS
from stageplan.lower.program import Program
from stageplan.passes.batch.whole_batch import WholeBatch
from stageplan.plan.plan import Plan
from stageplan.regions.experts.division import objection_to_plan
from stageplan.runtime.checks.ragged import PAD_ALIKE, check_lengths_may_differ
from stageplan.runtime.checks.staleness import Staleness
from stageplan.runtime.distributed.hosts import Hosts, first_other, is_fake
from stageplan.runtime.read_tracker import Capturer, ReadTracker

T = TypeVar("T")

Adapt = Callable[[Plan, Capture], Plan]
"""Gives a plan's shardings for another capture. The runtime itself knows no solver."""

MOST_SHAPES_KEPT = 64
_MOST_STATES_KEPT = 32
"""Switching back to one of these, as from a disabled adapter, needs no capture."""


class ProgramCache:
    """Calls of one *kind* can share a graph, if the model is in the same state and the graph holds for their sizes."""

    def __init__(
        self, hosts: Hosts, plan: Plan, adapt: Adapt, tracker: ReadTracker, first: Capture, kind: Hashable
    ) -> None:
        """`tracker` has captured `first`, in the present state."""
        self._hosts, self._plan, self._adapt = hosts, plan, adapt
        self._dp = max(stage.dp for stage in plan.stages)
        self._probed = weakref.WeakSet[Capture]()
        self.tracker = tracker
        self._captures: dict[Hashable, list[Capture]] = {}
        self._programs: dict[Capture, list[Program]] = {}
        self._lowered = RecentResults(MOST_SHAPES_KEPT)
        self._has_warned = False
        self.staleness = Staleness(hosts, tracker)
        self._first_kind = kind
        first = self._admit(first, kind)
        self.first = self._program(first, first.sizes, lambda own: [own])

    def find(
        self, kind: Hashable, states: Hashable, batch: Batch, rows: int, capture: Capturer, is_ragged: bool = False
    ) -> tuple[Program, Sizes]:
        """For a whole batch of `rows` rows like `batch`'s. If no known graph holds, `capture` is given a `batch`.

        `states` has each rank's state of the model. If it `is_ragged`, the ranks' lengths differ, and the one program
        holds for them all.
        """

        def of_all(own: T) -> list[T]:
            return self._hosts.gather(own) if is_ragged else [own]

        def new_captures() -> Iterator[Capture]:
            shapes, bare = of_all(batch.shapes_with_rows(1)), self._with_common_sample(batch.on_meta())
            longest = {name: tuple(map(max, zip(*(each[name] for each in shapes)))) for name in batch.tensors}
            for like in [bare.of_shapes(longest), bare.of_shapes(shapes[0])] if is_ragged else [bare]:
                yield self._admit(self._captured(functools.partial(capture, batch=like)), kind)

        for known in itertools.chain(list(self._captures.get((kind, states), ())), new_captures()):
            sizes = known.sizes_for(batch, rows)
            by_rank = of_all(sizes.numbers if sizes else {})
            if sizes and all(by_rank):
                if is_ragged:
                    check_lengths_may_differ(known.unsplit.whole_batch, list(map(Sizes, by_rank)))
                return self._program(known, sizes, of_all), sizes
        raise InputError(f"The ranks' rows differ in length, and the model takes another path for some. {PAD_ALIKE}")

    def _with_common_sample(self, batch: Batch) -> Batch:
        """That of the rank with most pictures, so that all ranks rehearse alike."""
        assert batch.sample
        counts = self._hosts.gather(sum(len(batch.sample.tensors[name]) for name in batch.pictures))
        donor = counts.index(max(counts))
        own = (batch.sample.tensors, batch.sample.rows) if self._hosts.rank == donor or self._hosts.is_fake else ({}, 0)
        tensors, rows = self._hosts.gather(own)[donor]
        return dataclasses.replace(batch, sample=dataclasses.replace(batch.sample, tensors=tensors, rows=rows))

    def _captured(self, capture: Capturer) -> Capture:
        """A number that only one rank prints, say, is a variable on the others. Then it is one on none."""
        hosts, tracker = self._hosts, self.tracker
        new = hosts.together(lambda: tracker.capture(capture))
        fingerprints, excluded = zip(*hosts.gather((new.fingerprint, tracker.not_variables)))
        if first_other(fingerprints) and first_other(excluded):
            tracker.not_variables = set().union(*excluded)
            return hosts.together(lambda: tracker.capture(capture))
        return new

    def lowered(self, key: Hashable, lower: Callable[[], T]) -> T:
        """What a call with this key runs, which has a `program`. Keys are the same on every rank.

        If its graph no longer holds, this raises. Every graph is then captured anew, so the job can go on.
        """
        entry: Any = self._lowered.get(key, lower)
        self.staleness.check_caches(entry.program.capture)
        if not self.staleness.holds(entry.program.capture):
            self._captures, self._programs, self._lowered = {}, {}, RecentResults(MOST_SHAPES_KEPT)
            raise CaptureError(
                "The model no longer gives the graph that was captured from it, though nothing that stageplan watches "
                "has changed. So recent calls may have used an old value of something that it reads, such as a file, "
                "the clock or a package's setting. Pass that in the batch, or keep it in an attribute of the model."
            )
        return entry

    def probe_once(self, known: Capture, probe: Callable[[], None]) -> None:
        """Before a graph's first call, if the plan relies on a probe of some operator's rows."""
        if known not in self._probed and self._splits_batch and known.whole_batch.probed and not is_fake():
            probe()
        self._probed.add(known)

    def keep_first_for_present_state(self) -> None:
        """For when stageplan itself has changed the model, in ways that change no graph."""
        self.tracker.has_changed()
        self._captures = {(self._first_kind, tuple(self._hosts.gather(self.tracker.state))): [self.first.capture]}

    def for_model(self, model: nn.Module) -> "ProgramCache":
        """One that knows the same programs, and captures later ones from a copy of the model."""
        other = copy.copy(self)
        other.tracker, other._programs = self.tracker.for_model(model), dict(self._programs)
        other._lowered = RecentResults(MOST_SHAPES_KEPT)
        other._captures = {key: list(captures) for key, captures in self._captures.items()}
        other.staleness = Staleness(self._hosts, other.tracker)
        for known in itertools.chain.from_iterable(other._captures.values()):
            other.staleness.trust(known)
        return other

    def _admit(self, new: Capture, kind: Hashable) -> Capture:
        """Returns it as the plan runs it."""
        _agree_on_graph(self._hosts, new)
        cp, ep = self._plan.stages[0].cp, self._plan.stages[0].ep
        if ep > 1 and (objection := objection_to_plan(new.graph, self._plan.divided)):
            raise LayoutError(f"The plan has ep={ep}, but now {objection}. Plan again, with ep=1.")
        origin = self.tracker.origins[new]
        new = new.with_ranks(cp, ep)
        self.tracker.origins[new] = origin
        if cp > 1 and new.graph.differentiable and (objection := new.unsplit.split_positions.obstacle):
            raise LayoutError(f"The plan has cp={cp}, but now {objection}. Plan again, with cp=1.")
        if self._splits_batch:
            self._check_rows(new.whole_batch)
        self.staleness.trust(new)
        self._captures.setdefault((kind, tuple(self._hosts.gather(self.tracker.state))), []).append(new)
        if len(self._captures) > _MOST_STATES_KEPT:
            for dropped in self._captures.pop(next(iter(self._captures))):
                self._programs.pop(dropped, None)
        return new

    @property
    def _splits_batch(self) -> bool:
        return self._plan.microbatches > 1 or self._dp > 1

    def _check_rows(self, whole_batch: WholeBatch) -> None:
        if objection := whole_batch.objection(self._plan.microbatches, self._dp):
            raise LayoutError(
                f"The plan has dp={self._dp} and microbatches={self._plan.microbatches}, but {objection}."
            )
        if whole_batch.mixing and not self._has_warned and self.tracker.task.averages_inside:
            self._has_warned = True
            warnings.warn(
                f"The rows of a batch interact, or may, at {whole_batch.mixing[0].describe()}. This plan was made by "
                "an earlier release, and takes such statistics over the rows that a rank runs at once, so results can "
                "differ from one process on the whole batch. Search again for an exact plan.",
                stacklevel=2,
            )

    def _program(self, known: Capture, sizes: Sizes, of_all: Callable[[Any], list[Any]]) -> Program:
        """`of_all` gives every rank's item, if their sizes differ."""
        programs = self._programs.setdefault(known, [])
        if not programs:  # another state's equal graph has shardings and compiled blocks
            equal = (own for other, own in self._programs.items() if own and other.fingerprint == known.fingerprint)
            shares_blocks = not known.eager_calls  # whose effects each capture keeps for itself
            programs += [
                Program(known, each.plan, each.compiled if shares_blocks else None) for each in next(equal, ())
            ]
        if not programs and known.fingerprint == self._plan.subject.graph_fingerprint:
            programs.append(Program(known, self._plan))
        for program in programs:
            if all(of_all(program.holds_at(sizes))):
                return program
        # The shortest rows leave the fewest ways to split them.
        tried = sorted(of_all(sizes.numbers), key=lambda numbers: sum(numbers.values()))
        if known.whole_batch.is_per_rank:
            tried = self._of_all_ranks(known, sizes, is_first=not programs)
        for numbers in tried:
            adapted = functools.partial(self._adapt, self._plan, known.at(Sizes(numbers)))
            programs.append(Program(known, self._hosts.from_first_rank(adapted)))
            if all(of_all(programs[-1].holds_at(sizes))):
                return programs[-1]
        raise InputError(
            f"The ranks' rows differ in length, and are too short for one sharding of them all. {PAD_ALIKE}"
        )

    def _of_all_ranks(self, known: Capture, sizes: Sizes, is_first: bool) -> list[Any]:
        """The sizes to adapt a call to. Its first recomputation must also do for the largest batch that may come."""
        subject, rows = self._plan.subject, sizes(ROWS) * self._hosts.ranks
        own = sizes.numbers | dict.fromkeys([ROWS, BATCH_ROWS], rows)
        largest = own | dict.fromkeys([ROWS, BATCH_ROWS], max(rows, subject.batch_rows))
        for name, shape in known.domain.shapes.items():
            planned = zip(shape, subject.input_shapes.get(name, ()))
            largest |= {size: max(largest[size], number) for size, number in planned if size in largest}
        holds = all(map(Sizes(largest), known.domain.guards))
        return [largest, own] if is_first and holds else [own]


def _agree_on_graph(hosts: Hosts, new: Capture) -> None:
    if other := first_other(hosts.gather(new.fingerprint)):
        calls = hosts.gather([f"{op.describe()}{f' ({op.rule})' if op.rule else ''}" for op in new.graph.operators])
        place = next((f" One has {a}; the other {b}." for a, b in zip(calls[0], calls[other]) if a != b), "")
        raise CaptureError(
            f"Ranks 0 and {other} traced different graphs. They must build the same model and loss, change them alike, "
            "give an example batch of the same shapes, and use no Python random numbers in `forward`. If the result "
            f"depends on the order of a set, which differs between processes, use sorted() on it.{place}"
        )
    # A plain tensor may have been drawn differently on each rank. Rank 0's counts, as it does for the weights.
    constants = list(new.graph.constants.values()) if hosts.ranks > 1 else []
    by_rank = hosts.gather(list(map(checksum, constants)))
    for tensor, checksums in zip(constants, zip(*by_rank)):
        if first_other(checksums):
            tensor.copy_(hosts.from_first_rank(tensor.cpu))
