"""Runs the part of a loss in which rows interact, for the whole batch on the last submesh (`batch/tail.py`)."""

import torch
import torch.distributed as dist

from stageplan.ir import Output, Role
from stageplan.ir.outputs import LOSS, Results
from stageplan.ir.values import BATCH_ROWS, sum_dtype
from stageplan.lower.rng import Rng
from stageplan.profiling import named_range
from stageplan.runtime.distributed.mesh import Mesh
from stageplan.runtime.feed import Feed
from stageplan.runtime.lowered import LoweredProgram
from stageplan.runtime.results import Reports, combine, seed_of_piece


class Tail:
    """Of one call. It runs once: after a first pass, before the first backward, or at the end."""

    def __init__(self, lowered: LoweredProgram, feed: Feed, mesh: Mesh, rng: Rng, scale: float | torch.Tensor) -> None:
        self._lowered, self._mesh, self._rng, self._scale = lowered, mesh, rng, scale
        self._whole_batch, self._sizes = lowered.program.capture.whole_batch, lowered.whole_sizes
        assert self._whole_batch.tail
        self._graph, self._given = self._whole_batch.tail, lowered.program.graph.outputs_for(Role.TO_TAIL)
        self._inputs = {name: self._graph.inputs[name] for name in self._given}
        self._pieces, self._piece_rows = feed.pieces(mesh.data.ranks, mesh.data.rank), feed.piece_rows(mesh.data.ranks)
        self._outputs: Results = {}
        self._gradients: Results = {}
        """Of its inputs. Like the outputs, they are only on the last submesh."""

    def run(self, reports: Reports) -> None:
        if self._outputs or self._mesh.schedule.stages - 1 not in self._mesh.stages:
            return
        graph, held = self._graph, self._lowered.held_on_device
        with named_range("stageplan: the loss on the whole batch"), torch.enable_grad():
            inputs = {value: self._whole(name, reports) for name, value in self._inputs.items()}
            trained = {n: inputs[v].requires_grad_() for n, v in self._inputs.items() if v in graph.differentiable}
            self._rng.within(-1).seed(0, False, 0)
            outputs = self._lowered.tail(lambda value: inputs[value] if value in inputs else held(value))
            if trained:
                self._gradients = dict(zip(trained, _gradients(outputs[LOSS], [*trained.values()], self._scale)))
        self._outputs = {name: output.detach() for name, output in outputs.items()}

    def seeds(self, reports: Reports, microbatch: int) -> Results:
        """The gradients of a microbatch's outputs, for an unscaled loss."""
        self.run(reports)
        piece = self._pieces[microbatch], self._piece_rows, len(self._pieces) * self._mesh.data.ranks
        return {
            name: seed_of_piece(self._whole_batch, self._sizes, name, gradient, *piece)
            for name, gradient in self._gradients.items()
        }

    def shared_outputs(self) -> Results:
        """On every rank."""
        mesh, names = self._mesh, list(self._graph.outputs)
        is_primary = mesh.is_primary and mesh.data.rank == 0
        return combine(self._graph, self._sizes, [self._outputs], names, is_primary, [mesh.job.world], mesh.job.device)

    def _by_row(self, name: Output, tensor: torch.Tensor, rows: int) -> torch.Tensor:
        """A view with the rows first."""
        return self._whole_batch.row_dims[self._inputs[name]].entries_first(tensor, self._sizes, rows)

    @torch.no_grad()
    def _whole(self, name: Output, reports: Reports) -> torch.Tensor:
        value, pieces, mesh = self._inputs[name], [report[name] for report in reports], self._mesh
        if name in self._whole_batch.summed_outputs:
            whole = torch.stack(pieces).sum(0, dtype=sum_dtype(value.dtype))
        elif value in self._whole_batch.row_dims:
            whole = pieces[0].new_zeros(
                self._sizes.shape(value), dtype=torch.uint8 if value.dtype == torch.bool else None
            )
            by_row = self._by_row(name, whole, self._sizes(BATCH_ROWS))
            for piece, rows in zip(pieces, self._pieces):
                by_row[rows.start : rows.start + len(rows)] = self._by_row(name, piece, self._piece_rows)[: len(rows)]
        else:
            return pieces[0].clone()
        whole = whole.zero_() if mesh.context.rank else whole  # the ranks that share rows have the same
        if mesh.tokens.ranks > 1:
            dist.all_reduce(whole, group=mesh.tokens.group)
        return whole.to(value.dtype)


def _gradients(loss: torch.Tensor, inputs: list[torch.Tensor], scale: float | torch.Tensor) -> list[torch.Tensor]:
    """They are found under the step's scale, lest they underflow in float16, and kept without it, in float32."""
    scale = scale + (scale == 0)
    found = torch.autograd.grad(loss * scale, inputs, materialize_grads=True)
    return [each.to(sum_dtype(each.dtype)) / scale for each in found]
