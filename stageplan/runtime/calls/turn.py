"""The passes of one call for the ranks whose batches one program serves.

Each rank's batch is a whole one, with its own totals, and is cut into microbatches of its own size. The last stage
sends each rank its outputs, and gets their gradients back as the seeds of the backward, as a tail's.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from stageplan.capture.batch import Batch
from stageplan.ir import Output, Role, Sizes, Value
from stageplan.ir.outputs import Results
from stageplan.ir.values import sum_dtype
from stageplan.lower.codegen import Lookup
from stageplan.lower.rng import Rng
from stageplan.profiling import named_range
from stageplan.runtime.calls.moment import Moment
from stageplan.runtime.calls.part import Part
from stageplan.runtime.distributed.failure import FailureMonitor
from stageplan.runtime.executable import dealt_out
from stageplan.runtime.feed import Feed
from stageplan.runtime.lowered import LoweredProgram
from stageplan.runtime.microbatches import Microbatch, MicrobatchPasses
from stageplan.runtime.pipeline import Scheduler
from stageplan.runtime.results import Reports, combine, from_pieces, seed_of_piece
from stageplan.runtime.rounds import KeptPasses, run_forward_only
from stageplan.runtime.state.gradients import GradientSums
from stageplan.runtime.state.state_dict import ModelState
from stageplan.runtime.stats import StepSize
from stageplan.sharding.collectives import Axis


class Caller(NamedTuple):
    """One rank of the part, with a copy of its batch."""

    rank: int
    batch: Batch
    feed: Feed
    lowered: LoweredProgram
    key: tuple[int, ...]
    """Of its random numbers."""

    @property
    def sizes(self) -> Sizes:
        return self.lowered.whole_sizes


class Turn:
    def __init__(
        self,
        state: ModelState,
        monitor: FailureMonitor,
        part: Part,
        callers: Sequence[Caller],
        members: Collection[int],
        size: StepSize,
    ) -> None:
        """A rank that is not among the job's `members` lends its place to a copy of one's batch, without a gradient."""
        self._state, self._mesh, self._monitor, self._part = state, state.mesh, monitor, part
        self._callers, self.members, self.size = callers, members, size
        self.own = next(caller for caller in callers if caller.rank == state.mesh.job.rank)
        self.program = program = self.own.lowered.program
        self._graph, self._whole_batch = program.graph, program.capture.whole_batch
        self.outputs = self._graph.outputs_for(Role.PREDICTION)
        self._pieces = []
        for caller in callers:
            for name in self._graph.gradient_inputs:
                caller.batch.tensors[name] = caller.batch.tensors[name].detach().requires_grad_()  # type: ignore[index]
            totals = caller.lowered.totals(caller.batch.tensors)
            pieces = caller.feed.microbatches(caller.batch, 0, part.dp, part.data_rank, state.mesh.job.device)
            self._pieces.append(dealt_out(caller.lowered, caller.batch, pieces, totals))
        self._lookups = self._looked_up([caller.lowered for caller in callers])
        self.moment = Moment(self.own.lowered)
        self._kept: tuple[KeptPasses, dict[str, torch.Tensor]] | None = None
        self._statistics: Results = {}

    @property
    def is_split(self) -> bool:
        """Whether a rank's batch has several pieces."""
        return self.own.feed.count > 1 or max(self._part.dps) > 1

    def _looked_up(self, lowered: Sequence[LoweredProgram]) -> list[list[Lookup]]:
        """For each caller's microbatches."""
        return [
            [each.lookup(inputs, moved=pieces.unsplit) for inputs in pieces.inputs]
            for each, pieces in zip(lowered, self._pieces)
        ]

    @contextlib.contextmanager
    def _running(self) -> Iterator[Rng]:
        with self._monitor.out_of_step(), self.own.lowered.running(self._callers[0].key, ()) as rng:
            yield rng

    def _passes(self, rng: Rng, writer: int | None = None, probing: Sequence[LoweredProgram] = ()) -> MicrobatchPasses:
        """Only the `writer`'s batch writes buffers."""
        lowered, microbatches = probing or [caller.lowered for caller in self._callers], []
        for caller, own, lookups in zip(self._callers, lowered, self._looked_up(probing) or self._lookups):
            for number, lookup in enumerate(lookups):
                writes = caller.rank == writer and number == len(lookups) - 1
                drawn = dataclasses.replace(rng, call=caller.key, piece=(number, self._part.data_rank))
                given = functools.partial(_as_held, lookup, self.moment.held, self._written, writes)
                microbatches.append(Microbatch(own.stages, given, drawn))
        return MicrobatchPasses(self._state.parameters, self._monitor, microbatches, self.own.lowered.context.deferred)

    @functools.cached_property
    def _written(self) -> set[Value]:
        return {self._graph.buffers[name] for name in self._graph.updates}

    def probe(self) -> None:
        """A forward pass that changes nothing, and tries the operators that have no rule on these batches' values."""
        with contextlib.ExitStack() as stack:
            probing = [stack.enter_context(caller.lowered.probing(self._mesh.job)) for caller in self._callers]
            with self._running() as rng:
                self._state.parameters.begin_call()
                run_forward_only(self._mesh, self._passes(rng, probing=probing))
                self._state.parameters.end_call()

    def forward(self, writer: int | None, keeps_graph: bool) -> Results:
        """This rank's outputs. As under DDP, all ranks end with the buffers of one, the `writer`."""
        mesh, parameters = self._mesh, self._state.parameters
        with self._running() as rng:
            parameters.begin_call()
            passes = self._passes(rng, writer)
            if keeps_graph:
                for name in self._graph.trained.intersection(parameters.working):
                    parameters.working[name].requires_grad_()
                self._kept = KeptPasses(mesh, passes), parameters.working
                reports = self._kept[0].forward()
            else:
                reports = run_forward_only(mesh, passes)
                parameters.end_call()
            with torch.no_grad():
                self._combine_statistics(reports)
                if writer is not None and mesh.job.ranks > 1:
                    writes = writer in self._part.ranks and mesh.is_primary and self._part.data_rank == 0
                    self._share_buffers(
                        self._graph.updates, self.program.buffers_written(mesh.stages) if writes else ()
                    )
                return self._own_outputs(reports)

    def summarise(self, writer: int | None) -> None:
        """Makes the model's checks on what it has computed, and writes the buffers that it tallies."""
        job, tallied, buffers = self._mesh.job, self._whole_batch.tallied, self._state.buffers
        if not self._whole_batch.statistics:
            return
        before = {name: buffers[name].clone() for name in tallied if writer is None}
        try:
            job.together(lambda: self.own.lowered.summarise(self._statistics, job.has_true_values))
        finally:
            buffers.fill(before)
            if writer is not None:
                self._share_buffers(tallied, tallied if job.rank == writer else ())

    def _share_buffers(self, updated: Collection[str], own: Collection[str]) -> None:
        self._state.buffers.share_updates(updated, own, Axis(), [self._mesh.job.world])

    def _by_caller(self, reports: Reports) -> Iterator[tuple[Caller, Reports]]:
        count = self.own.feed.count
        return ((caller, reports[at * count : (at + 1) * count]) for at, caller in enumerate(self._callers))

    def _combine_statistics(self, reports: Reports) -> None:
        mesh, names = self._mesh, self._whole_batch.statistics
        for caller, own in self._by_caller(reports):
            found = combine(self._graph, caller.sizes, own, names, mesh.is_primary, self._part.groups, mesh.job.device)
            self._statistics = found if caller is self.own else self._statistics

    def _rows(self, caller: Caller, data_rank: int) -> list[range]:
        """Of each piece that a rank of the last stage has of the caller's batch."""
        return caller.feed.pieces(self._part.dps[-1], data_rank)

    def _piece_shape(self, caller: Caller, name: Output) -> tuple[int, ...]:
        return caller.sizes.with_rows(caller.feed.piece_rows(self._part.dps[-1])).shape(self.outputs[name])

    def _own_outputs(self, reports: Reports) -> Results:
        rank, own, last = self._mesh.job.rank, self.own, self._part.last_stage
        sends = [
            (caller.rank, report[name].detach())
            for caller, reported in self._by_caller(reports)
            if caller.rank in self.members and any(same[caller.rank % len(same)] == rank for same in last)
            for name in self.outputs
            for report in reported
        ]
        sources = [(same[rank % len(same)], rows) for at, same in enumerate(last) for rows in self._rows(own, at)]
        names = self.outputs if rank in self.members else {}
        expected = [
            (source, self._piece_shape(own, name), names[name].dtype) for name in names for source, _ in sources
        ]
        received = iter(self._part.exchange(sends, expected))
        return {name: self._joined(name, [(rows, next(received)) for _, rows in sources]) for name in names}

    def _joined(self, name: Output, pieces: Sequence[tuple[range, torch.Tensor]]) -> torch.Tensor:
        value, own = self.outputs[name], self.own
        if name in self._whole_batch.summed_outputs:
            return torch.stack([piece for _, piece in pieces]).sum(0, dtype=sum_dtype(value.dtype)).to(value.dtype)
        if place := self._whole_batch.row_dims.get(value):
            return from_pieces(place, own.sizes, own.feed.piece_rows(self._part.dps[-1]), pieces).detach()
        return pieces[0][1].clone()

    def drop_graph(self) -> None:
        self._kept = None

    def backward(self, gradients: Results, used: Sequence[Output], scheduler: Scheduler) -> dict[str, torch.Tensor]:
        """Adds the mean of the ranks' gradients to `.grad`, and returns those of this rank's inputs.

        `gradients` are those of its own outputs. Some rank has one for each output that is `used`.
        """
        mesh, parameters, (kept, self._kept) = self._mesh, self._state.parameters, (self._kept, None)
        with self._running() as rng:
            seeds = self._seeds(gradients, used)
            if kept:
                parameters.resume_call(kept[1])
            else:
                parameters.begin_call()
            passes = kept[0].passes if kept else self._passes(rng)
            passes.seeds = lambda _, number: seeds.pop(number)
            passes.sums = GradientSums(parameters, mesh, self._graph.trained, self.own.lowered.partial)
            if kept:
                kept[0].backward()
            elif dataclasses.replace(mesh.schedule, microbatches=len(passes.microbatches)).objection():
                again = KeptPasses(mesh, passes)
                again.forward()
                again.backward()
            else:
                scheduler.run(passes, [(self.program, each.sizes.numbers, each.feed) for each in self._callers])
            self._monitor.reached("the end of backward")
            with named_range("stageplan: gradient sums"):
                passes.sums.finish()
            parameters.end_call()
            return self._input_gradients()

    @torch.no_grad()
    def _seeds(self, gradients: Results, used: Sequence[Output]) -> dict[int, Results]:
        """On the last stage, for each microbatch."""
        mesh, part, own, sends = self._mesh, self._part, self.own, []
        size, pieces = own.feed.piece_rows(part.dps[-1]), own.feed.count * part.dps[-1]
        for name in used:
            if name in gradients:
                gradient = gradients[name] / (mesh.job.ranks * mesh.context.ranks)
            else:
                value = self.outputs[name]
                gradient = torch.zeros(own.sizes.shape(value), dtype=value.dtype, device=mesh.job.device)
            for at, same in enumerate(part.last_stage):
                for rows in self._rows(own, at):
                    seed = seed_of_piece(self._whole_batch, own.sizes, name, gradient, rows, size, pieces)
                    sends += [(rank, seed) for rank in same]
        callers = self._callers if mesh.schedule.stages - 1 in mesh.stages else ()
        count, places = own.feed.count, [(at, name) for at in range(len(callers)) for name in used]
        forms = [
            (callers[at].rank, self._piece_shape(callers[at], name), self.outputs[name].dtype) for at, name in places
        ]
        received = iter(part.exchange(sends, [form for form in forms for _ in range(count)]))
        seeds: dict[int, Results] = {number: {} for number in range(len(callers) * count)}
        for at, name in places:
            for number in range(at * count, (at + 1) * count):
                seeds[number][name] = next(received)
        return seeds

    def _input_gradients(self) -> dict[str, torch.Tensor]:
        """They are those of the rank's own loss. Every rank of the model axis has the same part of them."""
        mesh, found = self._mesh, {}
        for caller in self._callers:
            for name, leaf in caller.batch.tensors.items():
                if name in self._graph.gradient_inputs:
                    gradient, leaf.grad = leaf.grad, None
                    gradient = torch.zeros_like(leaf) if gradient is None or mesh.model.rank else gradient
                    gradient = gradient.to(mesh.job.device).contiguous() * mesh.job.ranks
                    self._part.sum_for(caller.rank, gradient)
                    found |= {name: gradient} if caller is self.own else {}
        return found


def _as_held(
    lookup: Lookup, held: Mapping[Value, torch.Tensor], written: Collection[Value], writes: bool, value: Value
) -> torch.Tensor:
    if value in written:
        return lookup(value) if writes else held[value].clone()
    return held[value] if value in held else lookup(value)
