"""Which rows of a batch each rank gets in each microbatch.

A batch is cut into as many contiguous parts as the greatest common divisor of the stages' `dp`. Each part is cut into
microbatches, and each of those among the ranks of a stage that serve the part. Where rows run out, copies of a real row
fill up the piece, and are marked as filler.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from stageplan.capture.batch import Batch
from stageplan.passes.batch.pieces import REAL_ROWS
from stageplan.plan.plan import microbatch_rows


def part_of(batch_rows: int, parts: int, part: int) -> range:
    size, larger = divmod(batch_rows, parts)
    return range(part * size + min(part, larger), (part + 1) * size + min(part + 1, larger))


@dataclass(frozen=True)
class Feed:
    part_rows: tuple[int, ...]
    """The number of rows in each part."""
    count: int
    """Of microbatches."""
    dps: Sequence[int]
    """Of each stage."""

    @property
    def batch_rows(self) -> int:
        return sum(self.part_rows)

    def piece_rows(self, dp: int) -> int:
        return microbatch_rows(max(self.part_rows) * len(self.part_rows), self.count, list(self.dps)) // dp

    def pieces(self, dp: int, data_rank: int) -> list[range]:
        """For each microbatch, the real rows that a rank gets, numbered within the whole batch."""
        ranks_per_part, size = dp // len(self.part_rows), self.piece_rows(dp)
        part, place = divmod(data_rank, ranks_per_part)
        rows = range(sum(self.part_rows[:part]), sum(self.part_rows[: part + 1]))
        starts = ((microbatch * ranks_per_part + place) * size for microbatch in range(self.count))
        return [rows[start : start + size] for start in starts]

    def microbatches(
        self, batch: Batch, first_row: int, dp: int, data_rank: int, device: torch.device
    ) -> list[dict[str, torch.Tensor]]:
        """The rank's pieces of `batch`, which begins at row `first_row` of the whole. They stay where the batch is."""
        size = self.piece_rows(dp)
        unsplit = {name: _own(tensor) for name, tensor in batch.tensors.items() if batch.dims[name] is None}
        positions, pieces = torch.arange(size, device=device), []
        for rows in self.pieces(dp, data_rank):
            piece = {REAL_ROWS: positions < len(rows), **unsplit}
            for name, dim in batch.dims.items():
                if dim is not None:
                    piece[name] = _own(_take(batch.tensors[name], dim, rows.start - first_row, len(rows), size))
            pieces.append(piece)
        return pieces


def _take(tensor: torch.Tensor, dim: int, start: int, count: int, size: int) -> torch.Tensor:
    if count == size:
        return tensor.narrow(dim, start, count)
    filler = torch.cat([tensor.narrow(dim, 0, 1)] * (size - count), dim)
    return torch.cat([tensor.narrow(dim, start, count), filler], dim) if count else filler


def _own(tensor: torch.Tensor) -> torch.Tensor:
    """Autograd cannot keep a tensor that was made in inference mode, so that is copied."""
    return tensor.clone() if tensor.is_inference() else tensor
