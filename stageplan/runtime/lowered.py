"""Runs a program on batches of one shape."""

from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist

from stageplan.capture.batch import Batch
from stageplan.ir.graph import Sizes, Value
from stageplan.ir.indices import check_indices, index_limits
from stageplan.lower.codegen import LoweringContext, lower_whole
from stageplan.lower.program import Program
from stageplan.lower.rng import Rng, seeded_generator
from stageplan.lower.stage import BlockFunctions, LoweredStage
from stageplan.lower.zero_bubble import DeferredGradients
from stageplan.passes.whole_batch import REAL_ROWS
from stageplan.runtime.dist.failure import FailureMonitor
from stageplan.runtime.dist.mesh import Mesh
from stageplan.runtime.feed import Feed
from stageplan.runtime.microbatches import MicrobatchPasses
from stageplan.runtime.pipeline import TorchSchedule, run_forward_only
from stageplan.runtime.results import Reports, combine
from stageplan.runtime.state.buffers import Buffers
from stageplan.runtime.state.gradients import GradientSums
from stageplan.runtime.state.parameters import Parameters

_CPU = torch.device("cpu")


class ShapedStep:
    def __init__(
        self,
        program: Program,
        sizes: Sizes,
        feed: Feed,
        given_rows: int,
        mesh: Mesh,
        parameters: Parameters,
        buffers: Buffers,
    ) -> None:
        """`given_rows` are the rows that this rank is given: all of the batch's, or its own part's."""
        self.program, self.sizes, self.feed = program, sizes, feed
        self._mesh, self._parameters, self._buffers = mesh, parameters, buffers
        graph, whole_batch, device = program.graph, program.capture.whole_batch, mesh.job.device
        defers = graph.differentiable and mesh.schedule.defers_weights(mesh.zero, mesh.plan.subject.compile)
        self._deferred = DeferredGradients() if defers else None
        piece = LoweringContext(
            graph, sizes.with_rows(feed.piece_rows(mesh.data.ranks)), device, mesh.model, self._deferred
        )
        self._partial = program.partial_gradients(mesh.stages)
        bodies: BlockFunctions = {}
        self.stages = {at: LoweredStage(program, at, piece, self._partial, bodies) for at in mesh.stages}
        self._trained = {name for name, value in graph.parameters.items() if value in graph.differentiable}

        given_sizes, totals, summary = sizes.with_rows(given_rows), whole_batch.totals, whole_batch.summary
        self._totals = {
            on: lower_whole(LoweringContext(totals, given_sizes, on), totals.outputs) for on in {_CPU, device}
        }
        self._indices = lower_whole(LoweringContext(graph, given_sizes, _CPU), index_limits(graph))
        self._summary = lower_whole(LoweringContext(summary, sizes, device), summary.outputs)
        self._input_names = {value: name for name, value in graph.inputs.items()}
        self._buffer_names = {value: name for name, value in graph.buffers.items()}
        self._constants: dict[torch.device, dict[Value, torch.Tensor]] = {device: {}, _CPU: dict(graph.constants)}

    def _lookup(self, inputs: Mapping[str, torch.Tensor], device: torch.device) -> Callable[[Value], torch.Tensor]:
        def given(value: Value) -> torch.Tensor:
            if value in self._input_names:
                return inputs[self._input_names[value]].to(device)
            if value in self._buffer_names:
                return self._buffers.on(device, self._buffer_names[value])
            if value not in self._constants[device]:
                self._constants[device][value] = self._constants[_CPU][value].to(device)
            return self._constants[device][value]

        return given

    def totals(self, batch: Batch, is_local: bool) -> dict[str, torch.Tensor]:
        """The whole batch's totals, such as its count of labels, computed where the batch is."""
        mesh, job = self._mesh, self._mesh.job
        device = _CPU if all(tensor.is_cpu for tensor in batch.tensors.values()) else job.device
        is_real = not is_local or self.feed.part_rows[mesh.part] > 0
        inputs = {**batch.tensors, REAL_ROWS: torch.full([batch.rows], is_real, device=device)}
        with torch.no_grad():
            totals = self._totals[device](self._lookup(inputs, device))
        totals = {name: total.to(job.device, non_blocking=device != job.device) for name, total in totals.items()}
        if is_local and mesh.parts > 1:
            ranks_per_part = mesh.data.ranks // mesh.parts
            for name, total in totals.items():
                totals[name] = total.clone() if mesh.data.rank % ranks_per_part == 0 else torch.zeros_like(total)
                dist.all_reduce(totals[name], group=mesh.data.group)
        return totals

    def check_indices(self, batch: Batch, totals: Mapping[str, torch.Tensor]) -> None:
        """Only for a batch on the CPU: looking at one on the device would stall it."""
        if all(tensor.is_cpu for tensor in batch.tensors.values()):
            with torch.no_grad():
                check_indices(self._indices(self._lookup({**batch.tensors, **totals}, _CPU)))

    def run(
        self,
        pipeline: TorchSchedule | None,
        batch: Batch,
        first_row: int,
        totals: Mapping[str, torch.Tensor],
        call: tuple[int, ...],
        scale: float | torch.Tensor,
        monitor: FailureMonitor,
    ) -> Reports:
        """Run the microbatches, and with a pipeline their backward. `call` sets this call's random numbers apart."""
        mesh, device = self._mesh, self._mesh.job.device
        pieces = self.feed.microbatches(batch, first_row, mesh.data.ranks, mesh.data.rank, device)
        self._parameters.begin_call()
        with seeded_generator(device) as generator:
            Rng(generator, call, (mesh.submesh, mesh.data.rank)).seed(0, True, 0)  # for draws that no block announces
            microbatches = [
                (self._lookup({**piece, **totals}, device), Rng(generator, call, (number, mesh.data.rank)))
                for number, piece in enumerate(pieces)
            ]
            sums = GradientSums(self._parameters, mesh, self._trained, self._partial) if pipeline else None
            passes = MicrobatchPasses(self.stages, self._parameters, monitor, microbatches, self._deferred, sums)
            if pipeline:
                pipeline.run(passes, scale)
            else:
                run_forward_only(self.stages, mesh, passes)
            monitor.reached(f"the end of microbatch {len(pieces) - 1}, the last")
            if sums:
                sums.finish()
        self._parameters.end_call()
        return passes.reports

    def scores(self, reports: Reports) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """The whole batch's loss and metrics."""
        combined = combine(self.program, self._mesh, self.sizes, reports, list(self.program.graph.outputs))
        names = {value: name for name, value in self.program.capture.whole_batch.summary.inputs.items()}
        return combined["loss"], self._summary(lambda value: combined[names[value]])
