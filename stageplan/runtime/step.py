"""A rank's work in a step, an evaluation or a prediction, on batches of one shape."""

from collections.abc import Container, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.distributed as dist

from stageplan.capture.batch import Batch
from stageplan.ir.outputs import LOSS, Output, Results, Role
from stageplan.ir.values import Sizes
from stageplan.lower.codegen import LoweringContext
from stageplan.lower.program import Program
from stageplan.lower.zero_bubble import DeferredGradients
from stageplan.profiling import named_range
from stageplan.regions.rows import OwnRows
from stageplan.runtime.checks.real_probe import RealProbe
from stageplan.runtime.distributed.failure import FailureMonitor
from stageplan.runtime.distributed.mesh import Mesh
from stageplan.runtime.feed import Feed
from stageplan.runtime.lowered import LoweredProgram
from stageplan.runtime.microbatches import MicrobatchPasses
from stageplan.runtime.pipeline import TorchSchedule, run_forward_only
from stageplan.runtime.read_tracker import ReadTracker
from stageplan.runtime.results import Reports, combine
from stageplan.runtime.state.buffers import Buffers
from stageplan.runtime.state.gradients import GradientSums
from stageplan.runtime.state.parameters import Parameters
from stageplan.runtime.stats import StepSize
from stageplan.runtime.tail import LoweredTail, TailCall
from stageplan.sharding.collectives import Axis
from stageplan.sharding.types import REPLICATED, WHOLE_FOR_A_STEP


class Outcome(NamedTuple):
    reports: Reports
    of_tail: Results
    """The outputs in which rows interact, for the whole batch."""


class Step:
    def __init__(
        self,
        program: Program,
        sizes: Sizes,
        feed: Feed,
        given_rows: int,
        mesh: Mesh,
        parameters: Parameters,
        buffers: Buffers,
        tracker: ReadTracker,
    ) -> None:
        """`given_rows` are the rows that this rank is given: all of the batch's, or its own part's."""
        self.program, self.sizes, self.feed = program, sizes, feed
        self.size = StepSize(program, sizes)
        self._mesh, self._parameters, self._buffers = mesh, parameters, buffers
        graph, device = program.graph, mesh.job.device
        defers = graph.differentiable and mesh.schedule.defers_weights(mesh.dense.zero, mesh.plan.subject.compile)
        self._deferred = DeferredGradients() if defers else None
        piece_sizes = sizes.with_rows(feed.piece_rows(mesh.data.ranks))
        context = LoweringContext(graph, piece_sizes, device, mesh.model, self._deferred, context_axis=mesh.context)
        context = replace(
            context, expert_axis=mesh.experts.split if mesh.experts else Axis(), routing_tally=mesh.routing_tally
        )
        if program.capture.whole_batch.joined:
            (own,), axes = feed.pieces(mesh.data.ranks, mesh.data.rank), (mesh.data,) * (mesh.data.ranks > 1)
            own_rows = OwnRows(own.start, len(own), feed.piece_rows(mesh.data.ranks), feed.batch_rows, axes)
            context = replace(context, own_rows=own_rows)
        self._partial = set(program.parameters_of_type(REPLICATED, mesh.stages))
        self._whole = program.parameters_of_type(WHOLE_FOR_A_STEP, mesh.stages)
        self._context, given = context, (mesh.stages, given_rows, buffers, tracker, self._partial)
        self._lower = lambda context: LoweredProgram(program, context, *given)
        self.lowered = self._lower(context)
        self._tail = LoweredTail(program, sizes, feed, mesh) if program.capture.whole_batch.tail else None
        self.has_float16 = any(value.dtype == torch.float16 for value in graph.differentiable)
        self._trained = {name for name, value in graph.parameters.items() if value in graph.differentiable}
        made = {value for at in mesh.stages for placed in program.stages[at] for value in placed.block.outputs}
        self._written = [name for name, value in graph.updates.items() if value in made and mesh.speaks]
        """The buffers for which this rank speaks."""

    def checked_totals(self, batch: Batch, is_local: bool) -> Results:
        """The whole batch's totals, once its ids and labels have been checked."""
        mesh, lowered = self._mesh, self.lowered
        if not is_local or mesh.parts == 1:
            lowered.check_whole_batch(batch.tensors)
        if not is_local:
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

    def probe(self, batch: Batch, first_row: int, totals: Results, monitor: FailureMonitor) -> None:
        """A forward pass that changes nothing, and tries the operators that have no rule on this batch's values."""
        mesh, probe = self._mesh, RealProbe(self.program.capture.whole_batch, self._context)
        lowered = self._lower(replace(self._context, probe=probe, routing_tally=torch.zeros_like(mesh.routing_tally)))
        pieces = self.feed.microbatches(batch, first_row, mesh.data.ranks, mesh.data.rank, mesh.job.device)
        with monitor.out_of_step(), lowered.running((0,), (mesh.submesh, mesh.data.rank)) as rng:
            self._parameters.begin_call(self._whole)
            microbatches = [(lowered.lookup({**piece, **totals}, writes=False), rng) for piece in pieces]
            passes = MicrobatchPasses(lowered.stages, self._parameters, monitor, microbatches, None, None)
            run_forward_only(lowered.stages, mesh, passes)
            self._parameters.end_call()
        mesh.job.together(probe.check)

    def run(
        self,
        schedule: TorchSchedule | None,
        batch: Batch,
        first_row: int,
        totals: Results,
        call: tuple[int, ...],
        scale: float | torch.Tensor,
        monitor: FailureMonitor,
    ) -> Outcome:
        """Run the microbatches, and with a schedule their backward. `call` sets this call's random numbers apart."""
        mesh, device, lowered = self._mesh, self._mesh.job.device, self.lowered
        whole_batch = self.program.capture.whole_batch
        pieces = self.feed.microbatches(batch, first_row, mesh.data.ranks, mesh.data.rank, device)
        with lowered.running(call, (mesh.submesh, mesh.data.rank)) as rng:
            self._parameters.begin_call(self._whole)
            unsplit = lowered.on_device({name: pieces[0][name] for name, dim in batch.dims.items() if dim is None})

            def new_passes(writers: Container[int], sums: GradientSums | None) -> MicrobatchPasses:
                microbatches = [
                    (
                        lowered.lookup({**piece, **totals}, number in writers, unsplit),
                        rng.for_piece(number, mesh.data.rank),
                    )
                    for number, piece in enumerate(pieces)
                ]
                return MicrobatchPasses(lowered.stages, self._parameters, monitor, microbatches, self._deferred, sums)

            tail = self._tail and TailCall(self._tail, lowered.held_on_device, rng, scale)
            if tail and whole_batch.seeds_from_tail and len(pieces) > 1:
                run_forward_only(lowered.stages, mesh, first := new_passes((), None))
                tail.run(first.reports)
                del first
            sums = GradientSums(self._parameters, mesh, self._trained, self._partial) if schedule else None
            passes = new_passes(range(len(pieces))[0 if whole_batch.writes_in_turn else -1 :], sums)
            if tail and whole_batch.seeds_from_tail:
                passes.seeds = tail.seeds
            if schedule:
                schedule.run(passes, scale / mesh.context.ranks)  # each has the whole loss of its rows
            else:
                run_forward_only(lowered.stages, mesh, passes)
            if tail:
                tail.run(passes.reports)
            monitor.reached(f"the end of microbatch {len(pieces) - 1}, the last")
            if sums:
                with named_range("stageplan: gradient sums"):
                    sums.finish()
            self._parameters.end_call()
        if mesh.job.ranks > 1:
            self._buffers.share_updates(self.program.graph.updates, self._written, mesh.data, [mesh.job.world])
        return Outcome(passes.reports, tail.shared_outputs() if tail else {})

    def scores(self, outcome: Outcome) -> tuple[torch.Tensor, Results]:
        """The whole batch's loss and metrics."""
        outputs = [output for output in self.program.graph.outputs if output.role is not Role.TO_TAIL]
        combined, of_tail = self._combined(outcome.reports, outputs), dict(outcome.of_tail)
        loss = of_tail.pop(LOSS) if LOSS in of_tail else combined[LOSS]
        return loss, self.lowered.summarise(combined, self._mesh.job.has_true_values, of_tail)

    def summarise(self, outcome: Outcome) -> Results:
        """For a call without a loss. Returns the tail's outputs."""
        combined = self._combined(outcome.reports, self.program.capture.whole_batch.statistics)
        return self.lowered.summarise(combined, self._mesh.job.has_true_values, outcome.of_tail)

    def _combined(self, reports: Reports, outputs: Sequence[Output]) -> Results:
        job = self._mesh.job
        return combine(self.program.graph, self.sizes, reports, outputs, self._mesh.speaks, [job.world], job.device)
