"""The opening check of a call: the ranks agree on the model's state, and learn the form of each other's batches."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from stageplan.capture.batch import Batch
from stageplan.errors import InputError
from stageplan.runtime.calls.part import Shapes
from stageplan.runtime.checks.batch import check_same_values, completing_pictures
from stageplan.runtime.checks.opening import agree_on_call, digest
from stageplan.runtime.distributed.hosts import Hosts, first_other
from stageplan.runtime.programs import ProgramCache


def kind_of_call(entry: str, is_under_no_grad: bool, batch: Batch, orders: Hashable) -> Hashable:
    """Equal for calls that one graph can serve. `orders` has each rank's of its keywords."""
    return entry, is_under_no_grad, batch.form, _with_gradients(batch), orders


def _with_gradients(batch: Batch) -> tuple[str, ...]:
    return tuple(name for name, tensor in batch.tensors.items() if tensor.requires_grad)


class _Summary(NamedTuple):
    """The numbers that a rank tells the others. After the exchange, each field is a list by rank."""

    rows: Any
    keyword_order: Any
    state: Any
    is_due_to_capture: Any
    is_on_host: Any
    structure: Any
    """It is a digest, as are those that follow."""
    shapes: Any
    live: Any


@dataclasses.dataclass(frozen=True)
class OwnBatches:
    """This rank's, and what it knows of every rank's."""

    own: Batch
    rows: Sequence[int]
    shapes: Sequence[Shapes]
    structures: Sequence[int]
    orders: Hashable
    states: Hashable
    are_on_hosts: bool

    def size_of(self, rank: int) -> tuple[int, ...]:
        """Of its rows, and then their number. A graph for longer rows mostly holds for shorter ones."""
        return sum(map(math.prod, self.shapes[rank].values())) // self.rows[rank], self.rows[rank]


def shapes_of(batch: Batch) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in batch.tensors.items()}


def open_call(
    job: Hosts, read: Callable[[], tuple[str, Batch]], programs: ProgramCache, compares_values: bool = True
) -> OwnBatches:
    """`read` checks the arguments, and gives the call in words and its batch.

    If it `compares_values`, the ranks must have equal buffers, since they run each other's batches.
    """
    tracker, batches, live = programs.tracker, list[Batch](), dict[str, object]()

    def prepare(completed: Callable[[Batch], Batch] = lambda batch: batch) -> tuple[str, _Summary]:
        call, batch = read()
        batches[:] = [batch := completed(batch)]
        live.update(tracker.checksums() if job.ranks > 1 and compares_values else {})
        return call, _Summary(
            rows=batch.rows,
            keyword_order=batch.keyword_order,
            state=tracker.state,
            is_due_to_capture=programs.staleness.is_due,
            is_on_host=all(tensor.is_cpu for tensor in batch.tensors.values()),
            structure=digest((batch.structure, _with_gradients(batch))),
            shapes=digest(shapes_of(batch)),
            live=digest(live),
        )

    by_rank = _Summary(*agree_on_call(job, prepare))
    if first_other(by_rank.structure) and (completed := completing_pictures(job, batches[0])):
        by_rank = _Summary(*agree_on_call(job, lambda: prepare(completed)))
    if any(by_rank.is_due_to_capture):
        programs.staleness.doubt_all()
    if not first_other(by_rank.structure):  # numbers among the inputs count as live
        check_same_values(job, by_rank.live, live)
    if not any(by_rank.rows):
        raise InputError("No rank has passed any rows.")
    own = shapes_of(batches[0])
    shapes = job.gather(own, job.host) if first_other(by_rank.shapes) else [own] * job.ranks
    orders, states = tuple(by_rank.keyword_order), tuple(by_rank.state)
    return OwnBatches(batches[0], by_rank.rows, shapes, by_rank.structure, orders, states, all(by_rank.is_on_host))
