"""Divides the ranks of a call into turns, each of which one program serves. Mostly there is only one.

The rank with the longest rows leads a turn, and all for whose batches its program holds join it.
"""

import dataclasses
import functools
from collections.abc import Hashable
from typing import NamedTuple

import torch

from stageplan.caching import RecentResults
from stageplan.capture.batch import Batch
from stageplan.capture.capture import Capture, capture
from stageplan.capture.task import Task
from stageplan.errors import LayoutError
from stageplan.ir import Sizes
from stageplan.ir.custom_functions import may_draw
from stageplan.ir.values import BATCH_ROWS
from stageplan.lower.program import Program
from stageplan.lower.zero_bubble import DeferredGradients
from stageplan.report.progress import announced_if_slow
from stageplan.runtime.calls.handover import Caller
from stageplan.runtime.calls.opening import OwnBatches, kind_of_call
from stageplan.runtime.calls.part import Part, Shapes
from stageplan.runtime.calls.turn import KeptGraph, Turn
from stageplan.runtime.checks.opening import agree_on_call
from stageplan.runtime.distributed.failure import FailureMonitor
from stageplan.runtime.distributed.hosts import first_other
from stageplan.runtime.executable import defers_weights, lowering_context
from stageplan.runtime.feed import Feed
from stageplan.runtime.lowered import LoweredProgram
from stageplan.runtime.pipeline import Scheduler
from stageplan.runtime.programs import MOST_SHAPES_KEPT, ProgramCache
from stageplan.runtime.state.state_dict import ModelState
from stageplan.runtime.stats import StepSize
from stageplan.sharding.types import REPLICATED


def capture_call(task: Task, entry: str, is_under_no_grad: bool, **given: object) -> Capture:
    task = dataclasses.replace(task, entry=entry, is_under_no_grad=is_under_no_grad)
    return capture(task, mode="call", **given)  # type: ignore[arg-type]


class _Found(NamedTuple):
    program: Program
    size: StepSize
    """If all ranks' rows were as long as the leader's."""
    may_draw: bool


class Turns:
    def __init__(
        self,
        state: ModelState,
        programs: ProgramCache,
        monitor: FailureMonitor,
        scheduler: Scheduler,
        kept_graph: KeptGraph,
    ) -> None:
        self._state, self._mesh, self._job = state, state.mesh, state.mesh.job
        self._programs, self._tracker, self._monitor = programs, programs.tracker, monitor
        self._part, self._deferred = Part(state.mesh), DeferredGradients()
        self._new_turn = functools.partial(Turn, state, monitor, scheduler, kept_graph, self._part)
        self._lowered = RecentResults(MOST_SHAPES_KEPT + len(self._part.ranks))
        """Only on this rank, by the shapes of a batch."""

    def of(self, batches: OwnBatches, entry: str, is_under_no_grad: bool) -> list[Turn]:
        """The lowest rank with rows is in the last."""
        turns, waiting = [], [rank for rank, rows in enumerate(batches.rows) if rows]
        while waiting:
            turns.append(self._turn(batches, waiting, entry, is_under_no_grad))
            waiting = [rank for rank in waiting if rank not in turns[-1].members]
        return sorted(turns, key=lambda turn: -min(turn.members))

    def _turn(self, batches: OwnBatches, waiting: list[int], entry: str, is_under_no_grad: bool) -> Turn:
        leader = max(waiting, key=batches.size_of)
        job, own, states = self._job, batches.own, batches.states
        may_join = job.rank in waiting and batches.structures[job.rank] == batches.structures[leader]
        of_leader = functools.cache(lambda: self._copy_of(own, leader))
        like = own
        if first_other(batches.structures) or not all(batches.rows):
            like = own if of_leader() and may_join else of_leader()
            self._tracker.task.numbers.update(like.numbers)
            self._tracker.has_changed()
            states = tuple(job.gather(self._tracker.state))
        found = self._found(batches, like, leader, states, entry, is_under_no_grad)
        program, count = found.program, self._pieces(found.program, max(batches.rows))

        def join() -> tuple[str, list[int]]:
            lowered = self._lower(program, own, count) if may_join else None
            if lowered and all(tensor.is_cpu for tensor in own.tensors.values()):
                lowered.check_whole_batch(own.tensors)
                lowered.check_indices(own.tensors, lowered.totals(own.tensors) if lowered.has_indices else {})
            # From torch's own stream, so that `manual_seed` and `checkpoint` work as they do elsewhere.
            return "the model", [bool(lowered), int(torch.randint(2**62, (), device="cpu")) if found.may_draw else 0]

        has_joined, seeds = agree_on_call(job, join)
        if not all(has_joined):
            own = own if of_leader() and has_joined[job.rank] else of_leader()
        sources = [rank if has_joined[rank] else leader for rank in self._part.ranks]
        with self._monitor.out_of_step():
            copies = self._part.gather(own.tensors, [batches.shapes[rank] for rank in sources], batches.are_on_hosts)
            callers = []
            for rank, source, tensors in zip(self._part.ranks, sources, copies):
                batch = dataclasses.replace(own, tensors=tensors, rows=batches.rows[source])
                lowered, key = self._lower(program, batch, count), (self._state.random.seed, seeds[rank], rank)
                assert lowered
                callers.append(Caller(rank, batch, self._feed(batch, count), lowered, key))
            members = [rank for rank in range(job.ranks) if has_joined[rank]]
            empty = None if batches.own.rows else batches.own
            turn = self._new_turn(callers, members, found.size, empty)
        if turn.is_split:
            self._programs.probe_once(program.capture, turn.probe)
        return turn

    def _copy_of(self, own: Batch, rank: int) -> Batch:
        """Of that rank's batch. Every rank calls this."""
        tensors = own.tensors.items() if self._job.rank == rank or self._job.is_fake else ()
        copies = {name: t.detach().to("cpu", copy=True).requires_grad_(t.requires_grad) for name, t in tensors}
        return self._job.gather(dataclasses.replace(own, tensors=copies))[rank]

    def _found(
        self, batches: OwnBatches, like: Batch, leader: int, states: Hashable, entry: str, is_under_no_grad: bool
    ) -> _Found:
        shapes, rows = batches.shapes[leader], batches.rows[leader]

        def find(is_under_no_grad: bool) -> _Found:
            kind = kind_of_call(entry, is_under_no_grad, like, batches.orders)
            key = kind, states, tuple(like.of_shapes(shapes).shapes.values()), sum(batches.rows)
            anew = functools.partial(capture_call, entry=entry, is_under_no_grad=is_under_no_grad)
            return self._programs.lowered(
                key, lambda: self._find(kind, states, like, shapes, rows, sum(batches.rows), anew)
            )

        found = find(is_under_no_grad)
        # A loss that caches gradients repeats a call's dropout with them, and other shardings would draw other numbers.
        is_sharded = any(stage.tp > 1 for stage in self._mesh.plan.stages) and self._programs.first.graph.trainable
        if is_under_no_grad and found.may_draw and is_sharded and self._state.model.training:
            pair = found, find(False)
            if len({tuple(op.name for op in each.program.graph.operators) for each in pair}) == 1:
                return pair[1]
        return found

    def _find(
        self,
        kind: Hashable,
        states: Hashable,
        like: Batch,
        shapes: Shapes,
        rows: int,
        all_rows: int,
        anew: "functools.partial[Capture]",
    ) -> _Found:
        orders = self._programs.first.capture.fused_orders
        anew = functools.partial(anew, rows=rows, device=self._job.device, fused_orders=orders)
        batch = dataclasses.replace(like.of_shapes(shapes), sample=like.sampled())
        with announced_if_slow("capturing the model again, for this call", self._job.rank == 0):
            program, sizes = self._programs.find(kind, states, batch, rows, anew)
        if (mixing := program.capture.whole_batch.mixing) and max(self._part.dps) > 1:
            raise LayoutError(f"The rows interact at {mixing[0].describe()}, so a call needs one dp in all stages.")
        size = StepSize(program, Sizes({**sizes.with_rows(all_rows).numbers, BATCH_ROWS: all_rows}))
        return _Found(program, size, may_draw(program.graph))

    def _pieces(self, program: Program, most_rows: int) -> int:
        """Of each rank's batch. With those of the part's other ranks, they are at least the plan's microbatches."""
        planned = -(-self._mesh.plan.microbatches // len(self._part.ranks))
        return 1 if program.capture.whole_batch.mixing else min(planned, most_rows)

    def _feed(self, batch: Batch, count: int) -> Feed:
        return Feed((batch.rows,), count, self._part.dps)

    def _lower(self, program: Program, batch: Batch, count: int) -> LoweredProgram | None:
        """None if the program does not hold for that batch."""

        def lower() -> LoweredProgram | None:
            mesh, sizes = self._mesh, program.capture.sizes_for(batch, batch.rows)
            if not (sizes and program.holds_at(sizes)):
                return None
            sizes = sizes.with_rows(self._feed(batch, count).piece_rows(self._part.dp))
            context = lowering_context(mesh, program, sizes, self._deferred if defers_weights(mesh, program) else None)
            partial = set(program.parameters_of_type(REPLICATED, mesh.stages))
            return LoweredProgram(
                program, context, mesh.stages, batch.rows, self._state.buffers, self._tracker, partial
            )

        return self._lowered.get((program, tuple(batch.shapes.values()), count), lower)
