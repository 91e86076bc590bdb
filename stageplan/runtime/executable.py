"""A rank's work in a step, an evaluation or a prediction, on batches of one shape."""

import contextlib
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from stageplan.capture.batch import Batch, own_pictures
from stageplan.ir import Output, Role, Sizes
from stageplan.ir.outputs import LOSS, Results
from stageplan.ir.values import sum_dtype
from stageplan.lower.codegen import LoweringContext
from stageplan.lower.program import Program
from stageplan.lower.rng import Rng
from stageplan.lower.zero_bubble import DeferredGradients
from stageplan.profiling import named_range
from stageplan.regions.rows import OwnRows
from stageplan.runtime.distributed.failure import FailureMonitor
from stageplan.runtime.distributed.mesh import Mesh
from stageplan.runtime.eager import EagerEffects
from stageplan.runtime.feed import Feed
from stageplan.runtime.lowered import LoweredProgram, NamedTensors
from stageplan.runtime.microbatches import Microbatch, MicrobatchPasses
from stageplan.runtime.pipeline import Scheduler
from stageplan.runtime.read_tracker import ReadTracker
from stageplan.runtime.results import Reports, assemble, combine
from stageplan.runtime.rounds import run_forward_only
from stageplan.runtime.state.gradient_norms import share_overflow
from stageplan.runtime.state.gradients import GradientSums
from stageplan.runtime.state.state_dict import ModelState
from stageplan.runtime.stats import StepSize
from stageplan.runtime.tail import Tail
from stageplan.sharding.types import REPLICATED, WHOLE_FOR_A_STEP


class Pieces(NamedTuple):
    inputs: list[NamedTensors]
    """For each microbatch, this rank's rows and the whole batch's totals."""
    unsplit: NamedTensors
    """The inputs without rows, which all pieces share, already on the device."""


def defers_weights(mesh: Mesh, program: Program) -> bool:
    defers = mesh.schedule.defers_weights(mesh.dense.zero, mesh.plan.subject.compile)
    return defers and bool(program.graph.differentiable)


def lowering_context(mesh: Mesh, program: Program, sizes: Sizes, deferred: DeferredGradients | None) -> LoweringContext:
    return LoweringContext(
        program.graph,
        sizes,
        mesh.job.device,
        mesh.model,
        deferred,
        context_axis=mesh.context,
        expert_axis=mesh.expert_axis,
        routing_tally=mesh.routing_tally,
    )


def dealt_out(
    lowered: LoweredProgram, batch: Batch, pieces: Sequence[dict[str, torch.Tensor]], totals: Results
) -> Pieces:
    """Each piece gets its own pictures, and the batch's totals."""
    dealt = batch.pictures if lowered.program.capture.deals_pictures else ()
    unsplit = {name: pieces[0][name] for name, dim in batch.dims.items() if dim is None and name not in dealt}
    return Pieces([{**piece, **own_pictures(piece, dealt), **totals} for piece in pieces], lowered.on_device(unsplit))


@dataclass(eq=False)
class Executable:
    state: ModelState
    tracker: ReadTracker
    monitor: FailureMonitor
    program: Program
    sizes: Sizes
    feed: Feed
    is_local: bool
    """Whether a call gives this rank only its own part of the batch."""

    def __post_init__(self) -> None:
        program, sizes, feed, mesh = self.program, self.sizes, self.feed, self.state.mesh
        graph, whole_batch = program.graph, program.capture.whole_batch
        self._mesh, self.size = mesh, StepSize(program, sizes)
        self._deferred = DeferredGradients() if defers_weights(mesh, program) else None
        piece_rows = feed.piece_rows(mesh.data.ranks)
        context = lowering_context(mesh, program, sizes.with_rows(piece_rows), self._deferred)
        if whole_batch.joined:
            (own,) = feed.pieces(mesh.data.ranks, mesh.data.rank)
            axes = (mesh.data,) if mesh.data.ranks > 1 else ()
            context = replace(context, own_rows=OwnRows(own.start, len(own), piece_rows, feed.batch_rows, axes))
        self._partial = set(program.parameters_of_type(REPLICATED, mesh.stages))
        self._whole = program.parameters_of_type(WHOLE_FOR_A_STEP, mesh.stages)
        own_rows = max(feed.part_rows[mesh.part], 1)  # an empty part gets filler
        given_rows = own_rows if self.is_local else feed.batch_rows
        self.lowered = LoweredProgram(
            program, context, mesh.stages, given_rows, self.state.buffers, self.tracker, self._partial
        )
        self._has_float16 = any(value.dtype == torch.float16 for value in graph.differentiable)
        self._written = program.buffers_written(mesh.stages) if mesh.is_primary else []
        """The buffers whose new values this rank contributes."""

    def checked_pieces(self, batch: Batch) -> Pieces:
        """Once the batch's ids and labels have been checked."""
        mesh, totals = self._mesh, self._checked_totals(batch)
        first_row = sum(self.feed.part_rows[: mesh.part]) if self.is_local else 0
        pieces = self.feed.microbatches(batch, first_row, mesh.data.ranks, mesh.data.rank, mesh.job.device)
        return dealt_out(self.lowered, batch, pieces, totals)

    def _checked_totals(self, batch: Batch) -> Results:
        mesh, lowered = self._mesh, self.lowered
        if not self.is_local or mesh.parts == 1:
            lowered.check_whole_batch(batch.tensors)
            totals = lowered.totals(batch.tensors)
            lowered.check_indices(batch.tensors, totals)
            return totals
        rows = self.feed.part_rows
        totals = lowered.totals(batch.tensors, are_real=rows[mesh.part] > 0, are_first=not any(rows[: mesh.part]))
        is_first_of_part = mesh.tokens.rank % (mesh.tokens.ranks // mesh.parts) == 0
        for name, total in totals.items():
            totals[name] = total.clone() if is_first_of_part else torch.zeros_like(total)
            dist.all_reduce(totals[name], group=mesh.tokens.group)
        mesh.job.together(lambda: lowered.check_indices(batch.tensors, totals))
        return totals

    @contextlib.contextmanager
    def _running(self, key: tuple[int, ...]) -> Iterator[Rng]:
        with self.lowered.running(key, (self._mesh.submesh, self._mesh.data.rank)) as rng:
            self.state.parameters.begin_call(self._whole)
            yield rng
            self.state.parameters.end_call()

    def _passes(
        self, lowered: LoweredProgram, pieces: Pieces, rng: Rng, writers: Container[int] = ()
    ) -> MicrobatchPasses:
        """Only the microbatches in `writers` write buffers."""
        microbatches = [
            Microbatch(
                lowered.stages,
                lowered.lookup(inputs, number in writers, pieces.unsplit),
                rng.for_piece(number, self._mesh.data.rank),
            )
            for number, inputs in enumerate(pieces.inputs)
        ]
        return MicrobatchPasses(self.state.parameters, self.monitor, microbatches, self._deferred)

    def probe(self, pieces: Pieces) -> None:
        """A forward pass that changes nothing, and tries the operators that have no rule on this batch's values."""
        mesh = self._mesh
        with self.lowered.probing(mesh.job) as lowered, self.monitor.out_of_step(), self._running((0,)) as rng:
            run_forward_only(mesh, self._passes(lowered, pieces, rng))

    def run(self, pieces: Pieces, schedule: Scheduler | None, scale: float | torch.Tensor) -> Any:
        """The whole batch's prediction, or its loss and metrics. With a schedule, backward runs too."""
        mesh, captured = self._mesh, self.program.capture
        with self.monitor.out_of_step():
            effects = self._eager_effects() if captured.eager_calls else None
            reports, of_tail = self._run_microbatches(pieces, schedule, scale)
            if effects:
                effects.finish(self.program.graph.ends if schedule else None, keeps_writes=mesh.job.has_true_values)
            self.tracker.after_call(captured, self.sizes)
        may_be_scaled = self._has_float16 or isinstance(scale, torch.Tensor) or scale > 1
        if schedule and may_be_scaled:
            share_overflow(self.state)
        if captured.output_form:
            return captured.output_form.fill(self._predictions(reports, of_tail))
        return self._scores(reports, of_tail)

    def _eager_effects(self) -> EagerEffects:
        plan, captured = self._mesh.plan, self.program.capture
        is_split = (
            plan.microbatches > 1 or any(stage.dp > 1 for stage in plan.stages)
        ) and not captured.whole_batch.joined
        return EagerEffects(captured, self.state.parameters.named, self._mesh.job, self.tracker, is_split)

    def _run_microbatches(
        self, pieces: Pieces, schedule: Scheduler | None, scale: float | torch.Tensor
    ) -> tuple[Reports, Results]:
        """What they report, and the outputs in which rows interact, for the whole batch."""
        mesh, lowered, whole_batch = self._mesh, self.lowered, self.program.capture.whole_batch
        numbers = range(len(pieces.inputs))
        with self._running(self.state.random.next_call(is_step=schedule is not None)) as rng:
            tail = Tail(lowered, self.feed, mesh, rng, scale) if whole_batch.tail else None
            if tail and whole_batch.seeds_from_tail and not mesh.schedule.holds_all:  # it comes before any backward
                tail.run(run_forward_only(mesh, self._passes(lowered, pieces, rng)))
            passes = self._passes(lowered, pieces, rng, numbers if whole_batch.writes_in_turn else numbers[-1:])
            if schedule:
                seeds = tail.seeds if tail and whole_batch.seeds_from_tail else self._seed_of_loss
                share = scale / mesh.context.ranks  # each has the whole loss of its rows
                passes.seeds = lambda *given: {name: seed * share for name, seed in seeds(*given).items()}
                passes.sums = GradientSums(self.state.parameters, mesh, self.program.graph.trained, self._partial)
                schedule.run(passes)
            else:
                run_forward_only(mesh, passes)
            if tail:
                tail.run(passes.reports)
            self.monitor.reached(f"the end of microbatch {numbers[-1]}, the last")
            if passes.sums:
                with named_range("stageplan: gradient sums"):
                    passes.sums.finish()
        if mesh.job.ranks > 1:
            self.state.buffers.share_updates(self.program.graph.updates, self._written, mesh.data, [mesh.job.world])
        return passes.reports, tail.shared_outputs() if tail else {}

    def _seed_of_loss(self, *_: object) -> Results:
        dtype = sum_dtype(self.program.graph.outputs[LOSS].dtype)
        return {LOSS: torch.ones((), dtype=dtype, device=self._mesh.job.device)}

    def _scores(self, reports: Reports, of_tail: Results) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        outputs = [output for output in self.program.graph.outputs if output.role is not Role.TO_TAIL]
        combined = self._combined(reports, outputs)
        loss = of_tail.pop(LOSS) if LOSS in of_tail else combined[LOSS]
        metrics = self.lowered.summarise(combined, self._mesh.job.has_true_values, of_tail)
        return loss, {str(metric.name): metrics[metric] for metric in self.program.capture.metrics}

    def _predictions(self, reports: Reports, of_tail: Results) -> Results:
        combined = self._combined(reports, self.program.capture.whole_batch.statistics)
        of_tail = self.lowered.summarise(combined, self._mesh.job.has_true_values, of_tail)
        return assemble(self.program, self._mesh, self.sizes, reports, self.feed, self.is_local) | of_tail

    def _combined(self, reports: Reports, outputs: Sequence[Output]) -> Results:
        job = self._mesh.job
        return combine(self.program.graph, self.sizes, reports, outputs, self._mesh.is_primary, [job.world], job.device)
