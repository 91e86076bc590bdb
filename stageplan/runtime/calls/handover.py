"""Between the last stage and the ranks whose batches it has run: their outputs go one way, and the gradients back."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch

from stageplan.capture.batch import Batch
from stageplan.ir import Output, Role, Sizes
from stageplan.ir.outputs import Results
from stageplan.ir.values import BATCH_ROWS, sum_dtype
from stageplan.runtime.calls.part import Part
from stageplan.runtime.distributed.mesh import Mesh
from stageplan.runtime.feed import Feed
from stageplan.runtime.lowered import LoweredProgram
from stageplan.runtime.results import Reports, from_pieces, seed_of_piece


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


class Handover:
    """The microbatches are those of each caller in turn, and all callers have equally many."""

    def __init__(self, mesh: Mesh, part: Part, callers: Sequence[Caller]) -> None:
        self._mesh, self._part, self._callers, self._dp = mesh, part, callers, part.dps[-1]
        self.own = own = next(caller for caller in callers if caller.rank == mesh.job.rank)
        self._capture, self._count = own.lowered.program.capture, own.feed.count
        self._outputs = self._capture.graph.outputs_for(Role.PREDICTION)
        self._pieces = [
            (same, rows) for at, same in enumerate(part.last_stage) for rows in own.feed.pieces(self._dp, at)
        ]
        """Of this rank's batch: the ranks that have each one's outputs, and its rows."""

    def by_caller(self, reports: Reports) -> Iterator[tuple[Caller, Reports]]:
        return zip(self._callers, (reports[at : at + self._count] for at in itertools.count(0, self._count)))

    def _form(self, caller: Caller, name: Output) -> tuple[tuple[int, ...], torch.dtype]:
        """Of an output of one of its pieces."""
        value = self._outputs[name]
        return caller.sizes.with_rows(caller.feed.piece_rows(self._dp)).shape(value), value.dtype

    def own_outputs(self, reports: Reports, members: Collection[int]) -> Results:
        rank, own = self._mesh.job.rank, self.own
        sends = [
            (caller.rank, report[name].detach())
            for caller, reported in self.by_caller(reports)
            if caller.rank in members and any(_sender(same, caller) == rank for same in self._part.last_stage)
            for name in self._outputs
            for report in reported
        ]
        names = self._outputs if rank in members else {}
        expected = [(_sender(same, own), *self._form(own, name)) for name in names for same, _ in self._pieces]
        received = iter(self._part.exchange(sends, expected))
        return {name: self._joined(name, [(rows, next(received)) for _, rows in self._pieces]) for name in names}

    def _joined(self, name: Output, pieces: Sequence[tuple[range, torch.Tensor]]) -> torch.Tensor:
        value, own, whole_batch = self._outputs[name], self.own, self._capture.whole_batch
        if name in whole_batch.summed_outputs:
            return torch.stack([piece for _, piece in pieces]).sum(0, dtype=sum_dtype(value.dtype)).to(value.dtype)
        place = whole_batch.row_dims.get(value)
        output = from_pieces(place, own.sizes, own.feed.piece_rows(self._dp), pieces) if place else pieces[0][1]
        # The user may write to it, and a second pass must find the batch and the buffers as they were.
        return output.detach() if place and value in self._capture.graph.differentiable else output.clone()

    def without_rows(self, batch: Batch) -> Results:
        """The outputs for a batch that has none. A loss is zero."""
        sizes, device = self.own.sizes, self._mesh.job.device
        if batch.form == self.own.batch.form:
            sizes = self._capture.sizes_for(batch, sizes(BATCH_ROWS)) or sizes
        sizes = Sizes({**sizes.with_rows(0).numbers, BATCH_ROWS: 0})
        return {name: torch.zeros(sizes.shape(v), dtype=v.dtype, device=device) for name, v in self._outputs.items()}

    @torch.no_grad()
    def seeds(self, gradients: Results, used: Sequence[Output]) -> dict[int, Results]:
        """On the last stage, for each microbatch. They are those of the mean of the ranks' losses."""
        mesh, own, sends = self._mesh, self.own, []
        piece = own.feed.piece_rows(self._dp), len(self._pieces)
        for name in used:
            if name in gradients:
                gradient = gradients[name] / (mesh.job.ranks * mesh.context.ranks)
            else:
                value = self._outputs[name]
                gradient = torch.zeros(own.sizes.shape(value), dtype=value.dtype, device=mesh.job.device)
            for same, rows in self._pieces:
                seed = seed_of_piece(self._capture.whole_batch, own.sizes, name, gradient, rows, *piece)
                sends += [(rank, seed) for rank in same]
        microbatches = range(len(self._callers) * self._count if mesh.schedule.stages - 1 in mesh.stages else 0)
        places = [(self._callers[number // self._count], number, name) for name in used for number in microbatches]
        received = self._part.exchange(sends, [(caller.rank, *self._form(caller, name)) for caller, _, name in places])
        seeds: dict[int, Results] = {number: {} for number in microbatches}
        for (_, number, name), seed in zip(places, received):
            seeds[number][name] = seed
        return seeds

    def input_gradients(self) -> dict[str, torch.Tensor]:
        """They are those of the rank's own loss. Every rank of the model axis has the same part of them."""
        mesh, found = self._mesh, dict[str, torch.Tensor]()
        for caller in self._callers:
            for name, leaf in caller.batch.tensors.items():
                if name in self._capture.graph.gradient_inputs:
                    gradient, leaf.grad = leaf.grad, None
                    gradient = torch.zeros_like(leaf) if gradient is None or mesh.model.rank else gradient
                    gradient = gradient.to(mesh.job.device).contiguous() * mesh.job.ranks
                    self._part.sum_for(caller.rank, gradient)
                    found |= {name: gradient} if caller is self.own else {}
        return found


def _sender(same: Sequence[int], caller: Caller) -> int:
    """Among ranks with the same outputs. It is the caller itself, if that is one of them."""
    return same[caller.rank % len(same)]
