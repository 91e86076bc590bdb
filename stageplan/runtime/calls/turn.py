"""The passes of one call for the ranks whose batches one program serves.

Each rank's batch is a whole one, with its own totals, and is cut into microbatches of its own size. The gradients of
its outputs seed the backward, as a tail's do. That runs the forward pass again, unless the graph has been kept.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from stageplan.capture.batch import Batch
from stageplan.ir import Output, Value
from stageplan.ir.outputs import Results
from stageplan.lower.codegen import Lookup
from stageplan.lower.rng import Rng
from stageplan.profiling import named_range
from stageplan.runtime.calls.handover import Caller, Handover
from stageplan.runtime.calls.moment import Moment
from stageplan.runtime.calls.part import Part
from stageplan.runtime.distributed.failure import FailureMonitor
from stageplan.runtime.executable import dealt_out
from stageplan.runtime.lowered import LoweredProgram
from stageplan.runtime.microbatches import Microbatch, MicrobatchPasses
from stageplan.runtime.pipeline import Scheduler
from stageplan.runtime.results import Reports, combine
from stageplan.runtime.rounds import run_backward, run_forward, run_forward_only
from stageplan.runtime.state.gradient_norms import share_overflow
from stageplan.runtime.state.gradients import GradientSums
from stageplan.runtime.state.state_dict import ModelState
from stageplan.runtime.stats import StepSize
from stageplan.sharding.collectives import Axis
from stageplan.torch_internals import is_inside_a_checkpoint


class _Kept(NamedTuple):
    passes: MicrobatchPasses
    working: dict[str, torch.Tensor]
    """The parameters that they have used, outside FSDP."""


class KeptGraph:
    """A plan has room for one. It is dropped before other activations are kept, and its backward then recomputes."""

    turn: "Callable[[], Turn | None]" = staticmethod(lambda: None)

    def drop(self) -> None:
        if turn := self.turn():
            turn.kept = None


@dataclasses.dataclass(eq=False)
class Turn:
    state: ModelState
    monitor: FailureMonitor
    scheduler: Scheduler
    kept_graph: KeptGraph
    part: Part
    callers: Sequence[Caller]
    members: Collection[int]
    """Of the job's ranks. Each other one lends its place to a copy of a member's batch, which gets no gradient."""
    size: StepSize
    empty: Batch | None
    """This rank's batch, if that has no rows."""

    def __post_init__(self) -> None:
        part, self._mesh = self.part, self.state.mesh
        self._handover = Handover(self._mesh, part, self.callers)
        self._lowered, self.sizes = self._handover.own.lowered, self.size.sizes
        self.program, self._graph = self._lowered.program, self._lowered.program.graph
        self.is_split = self._handover.own.feed.count > 1 or max(part.dps) > 1
        self._pieces = []
        for _, batch, feed, lowered, _ in self.callers:
            leaves = batch.tensors.keys() & self._graph.gradient_inputs
            batch.tensors.update({name: batch.tensors[name].detach().requires_grad_() for name in leaves})
            pieces = feed.microbatches(batch, 0, part.dp, part.data_rank, self._mesh.job.device)
            self._pieces.append(dealt_out(lowered, batch, pieces, lowered.totals(batch.tensors)))
        self._lookups = self._looked_up([caller.lowered for caller in self.callers])
        self.moment = Moment(self._lowered)
        self.kept: _Kept | None = None

    def _looked_up(self, lowered: Sequence[LoweredProgram]) -> list[list[Lookup]]:
        """For each caller's microbatches."""
        return [
            [each.lookup(inputs, moved=pieces.unsplit) for inputs in pieces.inputs]
            for each, pieces in zip(lowered, self._pieces)
        ]

    @contextlib.contextmanager
    def _running(self) -> Iterator[Rng]:
        with self.monitor.out_of_step(), self._lowered.running(self.callers[0].key, ()) as rng:
            yield rng

    def _passes(self, rng: Rng, writer: int | None = None, probing: Sequence[LoweredProgram] = ()) -> MicrobatchPasses:
        """Only the `writer`'s batch writes buffers."""
        lowered, microbatches = probing or [caller.lowered for caller in self.callers], []
        written = {self._graph.buffers[name] for name in self._graph.updates}
        for caller, own, lookups in zip(self.callers, lowered, self._looked_up(probing) or self._lookups):
            for number, lookup in enumerate(lookups):
                writes = caller.rank == writer and number == len(lookups) - 1
                given = functools.partial(_as_held, lookup, self.moment.held, written, writes)
                drawn = dataclasses.replace(rng, call=caller.key, piece=(number, self.part.data_rank))
                microbatches.append(Microbatch(own.stages, given, drawn))
        return MicrobatchPasses(self.state.parameters, self.monitor, microbatches, self._lowered.context.deferred)

    def probe(self) -> None:
        """A forward pass that changes nothing, and tries the operators that have no rule on these batches' values."""
        with contextlib.ExitStack() as stack:
            probing = [stack.enter_context(caller.lowered.probing(self._mesh.job)) for caller in self.callers]
            with self._running() as rng:
                self.state.parameters.begin_call()
                run_forward_only(self._mesh, self._passes(rng, probing=probing))
                self.state.parameters.end_call()

    def forward(self, writes: bool, with_gradients: bool) -> Results:
        """As under DDP, all ranks end with the buffers of the first."""
        mesh, parameters, writer = self._mesh, self.state.parameters, min(self.members) if writes else None
        with self._running() as rng:
            parameters.begin_call()
            passes = self._passes(rng, writer)
            may_keep = writes and mesh.schedule.holds_all and not is_inside_a_checkpoint()
            if may_keep and with_gradients and self._graph.differentiable:
                for name in self._graph.trained.intersection(parameters.working):
                    parameters.working[name].requires_grad_()
                self.kept, self.kept_graph.turn = _Kept(passes, parameters.working), weakref.ref(self)
                reports = run_forward(mesh, passes)
            else:
                reports = run_forward_only(mesh, passes)
                parameters.end_call()
            with torch.no_grad():
                if writes and mesh.job.ranks > 1:
                    has_them = writer in self.part.ranks and mesh.is_primary and self.part.data_rank == 0
                    self._share(self._graph.updates, self.program.buffers_written(mesh.stages) if has_them else ())
                outputs, statistics = self._handover.own_outputs(reports, self.members), self._statistics(reports)
        if statistics:
            self._summarise(statistics, writer)
        return self._handover.without_rows(self.empty) if self.empty and writes else outputs

    def _share(self, buffers: Collection[str], own: Collection[str]) -> None:
        self.state.buffers.share_updates(buffers, own, Axis(), [self._mesh.job.world])

    def _statistics(self, reports: Reports) -> Results:
        """Of this rank's batch."""
        mesh, names = self._mesh, self.program.capture.whole_batch.statistics
        by_rank = {
            caller.rank: combine(
                self._graph, caller.sizes, own, names, mesh.is_primary, self.part.groups, mesh.job.device
            )
            for caller, own in self._handover.by_caller(reports)
        }
        return by_rank[mesh.job.rank]

    def _summarise(self, statistics: Results, writer: int | None) -> None:
        """Makes the model's checks on what it has computed, and writes the buffers that it tallies."""
        job, tallied, buffers = self._mesh.job, self.program.capture.whole_batch.tallied, self.state.buffers
        before = {name: buffers[name].clone() for name in tallied if writer is None}
        try:
            job.together(lambda: self._lowered.summarise(statistics, job.has_true_values))
        finally:
            buffers.fill(before)
            if writer is not None:
                self._share(tallied, tallied if job.rank == writer else ())

    def backward(self, gradients: Results, used: Sequence[Output]) -> Mapping[str, torch.Tensor]:
        mesh, parameters, kept = self._mesh, self.state.parameters, self.kept
        with self._running() as rng:
            seeds = self._handover.seeds(gradients, used)
            self.kept_graph.drop()
            parameters.begin_call(working=kept.working if kept else None)
            passes = kept.passes if kept else self._passes(rng)
            passes.seeds = lambda _, number: seeds.pop(number)
            passes.sums = GradientSums(parameters, mesh, self._graph.trained, self._lowered.partial)
            if kept:
                run_backward(mesh, passes)
            elif self.scheduler.can_run(len(passes.microbatches)):
                self.scheduler.run(passes)
            else:  # they are too few for the schedule, and so fit all at once
                run_forward(mesh, passes)
                run_backward(mesh, passes)
            self.monitor.reached("the end of backward")
            with named_range("stageplan: gradient sums"):
                passes.sums.finish()
            parameters.end_call()
            share_overflow(self.state)  # the user's loss may be scaled
            return self._handover.input_gradients()


def _as_held(
    lookup: Lookup, held: Mapping[Value, torch.Tensor], written: Collection[Value], writes: bool, value: Value
) -> torch.Tensor:
    if value in written:
        return lookup(value) if writes else held[value].clone()
    return held[value] if value in held else lookup(value)
