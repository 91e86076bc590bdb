"""The opening check of a call with a batch: the ranks agree on the batch, and on what the model reads besides."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from stageplan.capture.batch import Batch
from stageplan.capture.state.reads import checksum
from stageplan.errors import InputError
from stageplan.runtime.checks.opening import agree_on_call, digest
from stageplan.runtime.distributed.hosts import Hosts, first_other
from stageplan.runtime.distributed.job import Job
from stageplan.runtime.distributed.mesh import Mesh
from stageplan.runtime.feed import part_of
from stageplan.runtime.programs import ProgramCache

_REMEDY = (
    "Every rank must pass the same whole batch: seed the data loader alike on all of them. To load only each rank's "
    "rows, use parallel.data_rank and parallel.data_size, and pass local=True."
)
_LOCAL_REMEDY = "Ranks with the same data_rank must pass the same rows, and all ranks the same unsplit inputs."
_LOCAL_SHAPES = "With local=True the ranks' inputs may differ only in their sizes."


class Agreed(NamedTuple):
    batch: Batch
    part_rows: tuple[int, ...]
    """The rows in each part of the whole batch."""
    orders: Hashable
    """Each rank's order of keywords."""
    states: Hashable
    """Each rank's state of the model."""
    lengths: tuple[int, ...] = ()
    """A digest of each part's shapes, if they differ in more than their rows."""

    @property
    def key(self) -> Hashable:
        """Equal for batches that the same lowered code serves."""
        shapes = tuple(self.batch.shapes_with_rows(0).values())
        return self.batch.form, shapes, self.part_rows, self.orders, self.states, self.lengths


class _Summary(NamedTuple):
    """The numbers that a rank tells the others. After the exchange, each field is a list by rank."""

    rows: Any
    keyword_order: Any
    state: Any
    is_due_to_capture: Any
    form: Any
    """It is a digest, as are those that follow."""
    lengths: Any
    unsplit: Any
    contents: Any
    live: Any


def agree_on_batch(
    mesh: Mesh,
    read: Callable[[], tuple[str, Batch]],
    programs: ProgramCache,
    is_local: bool,
    with_device_contents: bool,
) -> Agreed:
    """`read` checks the arguments, and gives the call in words and its batch."""
    job, tracker, batches = mesh.job, programs.tracker, list[Batch]()
    checksums: dict[str, int] = {}
    live: dict[str, object] = {}

    def prepare(completed: Callable[[Batch], Batch] = lambda batch: batch) -> tuple[str, _Summary]:
        call, batch = read()
        batches[:] = [batch := completed(batch)]
        if job.ranks > 1:
            checksums.update({n: checksum(t) for n, t in batch.tensors.items() if t.is_cpu or with_device_contents})
            live.update(tracker.checksums())
        return call, _Summary(
            rows=batch.rows,
            keyword_order=batch.keyword_order,
            state=tracker.state,
            is_due_to_capture=programs.staleness.is_due,
            form=digest((batch.structure, is_local or batch.shapes)),
            lengths=digest(batch.shapes_with_rows(0)),
            unsplit=digest(
                {
                    n: (checksums.get(n), each)
                    for n, each in batch.shapes.items()
                    if batch.dims[n] is None and n not in batch.pictures
                }
            ),
            contents=digest((checksums, batch.shapes if batch.rows else 0)),
            live=digest(live),
        )

    by_rank = _Summary(*agree_on_call(job, prepare))
    if is_local and first_other(by_rank.form) and (completed := completing_pictures(job, batches[0])):
        by_rank = _Summary(*agree_on_call(job, lambda: prepare(completed)))
    rows, lengths, orders, states = by_rank.rows, by_rank.lengths, tuple(by_rank.keyword_order), tuple(by_rank.state)
    if any(by_rank.is_due_to_capture):
        programs.staleness.doubt_all()
    (batch,), ranks_per_part = batches, mesh.width // mesh.parts
    if other := first_other(by_rank.form):
        raise InputError(f"{_difference_of_form(job, batch, other, is_local)} {_LOCAL_SHAPES if is_local else _REMEDY}")
    leaders = [rank % mesh.width // ranks_per_part * ranks_per_part if is_local else 0 for rank in range(job.ranks)]
    if pair := _first_difference(by_rank.contents, leaders) or _first_difference(by_rank.unsplit, [0] * job.ranks):
        names, remedy = _differing(job, checksums, pair) or "the batch", _LOCAL_REMEDY if is_local else _REMEDY
        raise InputError(f"Ranks {pair[0]} and {pair[1]} pass different values for {names}. {remedy}")
    check_same_values(job, by_rank.live, live)
    if not any(rows):
        raise InputError("The batch is empty.")

    if not is_local:
        part_rows = [len(part_of(batch.rows, mesh.parts, part)) for part in range(mesh.parts)]
        return Agreed(batch, tuple(part_rows), orders, states)
    if not all(rows):  # a rank without rows needs one to fill its pieces with
        donor = rows.index(max(rows))
        filler = job.gather(batch.first_row().tensors if job.rank == donor else {})[donor]
        batch = batch if batch.rows else dataclasses.replace(batch, tensors=filler, rows=1)
        lengths = [lengths[rank if count else donor] for rank, count in enumerate(rows)]
    firsts = slice(0, mesh.width, ranks_per_part)
    return Agreed(batch, tuple(rows[firsts]), orders, states, tuple(lengths[firsts] if first_other(lengths) else ()))


def check_same_values(job: Hosts, digests: Sequence[int], live: Mapping[str, object]) -> None:
    """Of what graphs read at each call. `digests` are every rank's of its `live`."""
    if other := first_other(digests):
        raise InputError(
            f"Ranks 0 and {other} have different values in {', '.join(_differing(job, live, (0, other))[:3])}. "
            "Change it alike on every rank."
        )


def completing_pictures(job: Hosts, batch: Batch) -> Callable[[Batch], Batch] | None:
    """A collator leaves out the pictures if its rows have none. This gives them back, if any rank has some."""
    own = {name: batch.tensors[name][:0].to("cpu", copy=True) for name in batch.pictures}
    by_rank = job.gather((own, list(batch.inputs) if isinstance(batch.inputs, Mapping) else None))
    empty = {name: tensor for pictures, _ in by_rank for name, tensor in pictures.items()}
    if not empty or any(keywords is None for _, keywords in by_rank):
        return None
    _, keywords = max(by_rank, key=lambda each: len(each[0]))
    return lambda batch: batch.with_pictures(empty, keywords or ())


def check_has_values(inputs: Mapping[str, torch.Tensor]) -> None:
    for name, tensor in inputs.items():
        if tensor.is_meta:
            raise InputError(f"Input {name!r} is on the meta device, so it has no values to compute with.")


def _difference_of_form(job: Job, batch: Batch, other: int, is_local: bool) -> str:
    compared = batch.describe({name: (len(shape),) if is_local else shape for name, shape in batch.shapes.items()})
    by_rank = job.gather((compared, batch.describe(batch.shapes)))
    (ours, our_words), (theirs, their_words) = by_rank[0], by_rank[other]
    for name in {**ours, **theirs}:
        if ours.get(name) != theirs.get(name):
            first, second = (words.get(name, "nothing") for words in (our_words, their_words))
            return f"Rank 0 called with {first} for {name!r}, but rank {other} called with {second}."
    return f"Ranks 0 and {other} pass their inputs in different containers."


def _first_difference(digests: Sequence[int], leaders: Sequence[int]) -> tuple[int, int] | None:
    """The first rank whose digest is not its leader's, after that leader."""
    return next(((leader, rank) for rank, leader in enumerate(leaders) if digests[rank] != digests[leader]), None)


def _differing(job: Hosts, own: Mapping[str, object], pair: tuple[int, int]) -> list[str]:
    ours, theirs = map(job.gather(own).__getitem__, pair)
    return [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]
