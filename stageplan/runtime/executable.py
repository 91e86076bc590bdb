"""A rank's work in a step, an evaluation or a prediction, on batches of one shape."""

import contextlib
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.distributed as dist

from stageplan.capture.batch import Batch
from stageplan.ir import Output, Role, Sizes
from stageplan.ir.outputs import LOSS, Results
from stageplan.lower.codegen import LoweringContext
from stageplan.lower.program import Program
from stageplan.lower.rng import Rng
from stageplan.lower.zero_bubble import DeferredGradients
from stageplan.profiling import named_range
from stageplan.regions.rows import OwnRows
from stageplan.runtime.distributed.failure import FailureMonitor
from stageplan.runtime.feed import Feed
from stageplan.runtime.lowered import LoweredProgram, NamedTensors
from stageplan.runtime.microbatches import MicrobatchPasses
from stageplan.runtime.pipeline import TorchSchedule, run_forward_only
from stageplan.runtime.read_tracker import ReadTracker
from stageplan.runtime.results import Reports, assemble, combine
from stageplan.runtime.state.gradients import GradientSums
from stageplan.runtime.state.state_dict import ModelState
from stageplan.runtime.stats import StepSize
from stageplan.runtime.tail import Tail
from stageplan.sharding.collectives import Axis
from stageplan.sharding.types import REPLICATED, WHOLE_FOR_A_STEP


class Rank(NamedTuple):
    """What all of a rank's executables share."""

    state: ModelState
    tracker: ReadTracker
    monitor: FailureMonitor


class Pieces(NamedTuple):
    inputs: list[NamedTensors]
    """For each microbatch, this rank's rows and the whole batch's totals."""
    unsplit: NamedTensors
    """The inputs without rows, which all pieces share, already on the device."""


class Outcome(NamedTuple):
    reports: Reports
    of_tail: Results
    """The outputs in which rows interact, for the whole batch."""


class Executable:
    def __init__(self, rank: Rank, program: Program, sizes: Sizes, feed: Feed, is_local: bool) -> None:
        """If it `is_local`, a call gives this rank only its own part of the batch."""
        self.program, self.sizes, self.feed, self.size = program, sizes, feed, StepSize(program, sizes)
        self._state, self._monitor, self._mesh, self._is_local = rank.state, rank.monitor, rank.state.mesh, is_local
        graph, mesh, whole_batch = program.graph, self._mesh, program.capture.whole_batch
        defers = graph.differentiable and mesh.schedule.defers_weights(mesh.dense.zero, mesh.plan.subject.compile)
        self._deferred = DeferredGradients() if defers else None
        piece_rows = feed.piece_rows(mesh.data.ranks)
        context = LoweringContext(
            graph,
            sizes.with_rows(piece_rows),
            mesh.job.device,
            mesh.model,
            self._deferred,
            context_axis=mesh.context,
            expert_axis=mesh.experts.split if mesh.experts else Axis(),
            routing_tally=mesh.routing_tally,
        )
        if whole_batch.joined:
            (own,) = feed.pieces(mesh.data.ranks, mesh.data.rank)
            axes = (mesh.data,) if mesh.data.ranks > 1 else ()
            context = replace(context, own_rows=OwnRows(own.start, len(own), piece_rows, feed.batch_rows, axes))
        self._partial = set(program.parameters_of_type(REPLICATED, mesh.stages))
        self._whole = program.parameters_of_type(WHOLE_FOR_A_STEP, mesh.stages)
        given_rows = max(feed.part_rows[mesh.part], 1) if is_local else feed.batch_rows  # an empty part gets filler
        self.lowered = LoweredProgram(
            program, context, mesh.stages, given_rows, rank.state.buffers, rank.tracker, self._partial
        )
        self.has_float16 = any(value.dtype == torch.float16 for value in graph.differentiable)
        self._trained = {name for name, value in graph.parameters.items() if value in graph.differentiable}
        made = {value for at in mesh.stages for placed in program.stages[at] for value in placed.block.outputs}
        self._written = [name for name, value in graph.updates.items() if value in made and mesh.is_primary]
        """The buffers whose new values this rank contributes."""

    def checked_pieces(self, batch: Batch) -> Pieces:
        """Once the batch's ids and labels have been checked."""
        mesh, totals = self._mesh, self._checked_totals(batch)
        first_row = sum(self.feed.part_rows[: mesh.part]) if self._is_local else 0
        pieces = self.feed.microbatches(batch, first_row, mesh.data.ranks, mesh.data.rank, mesh.job.device)
        unsplit = self.lowered.on_device({name: pieces[0][name] for name, dim in batch.dims.items() if dim is None})
        return Pieces([{**piece, **totals} for piece in pieces], unsplit)

    def _checked_totals(self, batch: Batch) -> Results:
        mesh, lowered = self._mesh, self.lowered
        if not self._is_local or mesh.parts == 1:
            lowered.check_whole_batch(batch.tensors)
        if not self._is_local:
            totals = lowered.totals(batch.tensors)
            lowered.check_indices(batch.tensors, totals)
            return totals
        rows = self.feed.part_rows
        totals = lowered.totals(batch.tensors, are_real=rows[mesh.part] > 0, are_first=not any(rows[: mesh.part]))
        if mesh.parts > 1:
            is_first_of_part = mesh.tokens.rank % (mesh.tokens.ranks // mesh.parts) == 0
            for name, total in totals.items():
                totals[name] = total.clone() if is_first_of_part else torch.zeros_like(total)
                dist.all_reduce(totals[name], group=mesh.tokens.group)
        mesh.job.together(lambda: lowered.check_indices(batch.tensors, totals))
        return totals

    @contextlib.contextmanager
    def _running(self, key: tuple[int, ...]) -> Iterator[Rng]:
        with self.lowered.running(key, (self._mesh.submesh, self._mesh.data.rank)) as rng:
            self._state.parameters.begin_call(self._whole)
            yield rng
            self._state.parameters.end_call()

    def _passes(
        self, lowered: LoweredProgram, pieces: Pieces, rng: Rng, writers: Container[int] = ()
    ) -> MicrobatchPasses:
        """Only the microbatches in `writers` write buffers."""
        microbatches = [
            (lowered.lookup(inputs, number in writers, pieces.unsplit), rng.for_piece(number, self._mesh.data.rank))
            for number, inputs in enumerate(pieces.inputs)
        ]
        return MicrobatchPasses(lowered.stages, self._state.parameters, self._monitor, microbatches, self._deferred)

    def probe(self, pieces: Pieces) -> None:
        """A forward pass that changes nothing, and tries the operators that have no rule on this batch's values."""
        mesh = self._mesh
        with self.lowered.probing(mesh.job) as lowered, self._monitor.out_of_step(), self._running((0,)) as rng:
            run_forward_only(mesh, self._passes(lowered, pieces, rng))

    def run(
        self, pieces: Pieces, schedule: TorchSchedule | None, key: tuple[int, ...], scale: float | torch.Tensor
    ) -> Outcome:
        """Run the microbatches, and with a schedule their backward. `key` sets this call's random numbers apart."""
        mesh, lowered, whole_batch = self._mesh, self.lowered, self.program.capture.whole_batch
        numbers = range(len(pieces.inputs))
        with self._running(key) as rng:
            tail = Tail(lowered, self.feed, mesh, rng, scale) if whole_batch.tail else None
            if tail and whole_batch.seeds_from_tail and len(numbers) > 1:  # no backward can begin before the tail
                tail.run(run_forward_only(mesh, self._passes(lowered, pieces, rng)))
            passes = self._passes(lowered, pieces, rng, numbers if whole_batch.writes_in_turn else numbers[-1:])
            if tail and whole_batch.seeds_from_tail:
                passes.seeds = tail.seeds
            if schedule:
                passes.sums = GradientSums(self._state.parameters, mesh, self._trained, self._partial)
                schedule.run(passes, scale / mesh.context.ranks)  # each has the whole loss of its rows
            else:
                run_forward_only(mesh, passes)
            if tail:
                tail.run(passes.reports)
            self._monitor.reached(f"the end of microbatch {numbers[-1]}, the last")
            if passes.sums:
                with named_range("stageplan: gradient sums"):
                    passes.sums.finish()
        if mesh.job.ranks > 1:
            self._state.buffers.share_updates(self.program.graph.updates, self._written, mesh.data, [mesh.job.world])
        return Outcome(passes.reports, tail.shared_outputs() if tail else {})

    def scores(self, outcome: Outcome) -> tuple[torch.Tensor, Results]:
        """The whole batch's loss and metrics."""
        outputs = [output for output in self.program.graph.outputs if output.role is not Role.TO_TAIL]
        combined, of_tail = self._combined(outcome.reports, outputs), dict(outcome.of_tail)
        loss = of_tail.pop(LOSS) if LOSS in of_tail else combined[LOSS]
        return loss, self.lowered.summarise(combined, self._mesh.job.has_true_values, of_tail)

    def predictions(self, outcome: Outcome) -> Results:
        mesh = self._mesh
        combined = self._combined(outcome.reports, self.program.capture.whole_batch.statistics)
        of_tail = self.lowered.summarise(combined, mesh.job.has_true_values, outcome.of_tail)
        return assemble(self.program, mesh, self.sizes, outcome.reports, self.feed, self._is_local) | of_tail

    def _combined(self, reports: Reports, outputs: Sequence[Output]) -> Results:
        job = self._mesh.job
        return combine(self.program.graph, self.sizes, reports, outputs, self._mesh.is_primary, [job.world], job.device)
