"""The operators that bring a batch's rows together, over the data axis. They need the whole batch in one microbatch.

A value of the whole batch is the same on every rank, and its gradient is a partial sum on each, as a parameter's is.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from stageplan.ir import Operator, Region, Trait
from stageplan.ir.work import Exchange, Kernels, Site, Work, WorkItem
from stageplan.sharding.collectives import Axis, Conversion
from stageplan.sharding.relation import Relation, apart_but_for, relate
from stageplan.sharding.types import Move


@dataclass(frozen=True)
class OwnRows:
    """A rank's piece of a batch. It begins with its real rows, and the rest is filler."""

    start: int = 0
    real: int = 1
    piece: int = 1
    batch: int = 1
    axes: tuple[Axis, ...] = ()
    """A sum over the data axis is one over each of these in turn."""

    def converted(self, tensor: torch.Tensor, forward: Move, backward: Move) -> torch.Tensor:
        for axis in self.axes:
            tensor = Conversion.of((forward, backward), axis, None, None)(tensor)
        return tensor

    def summed(self, part: torch.Tensor) -> torch.Tensor:
        return self.converted(part, Move.ALL_REDUCE, Move.ALL_REDUCE)

    def real_rows(self, piece: torch.Tensor, dim: int, outer: int) -> torch.Tensor:
        """A view, in which the rows are dimension `dim + 1`."""
        return piece.unflatten(dim, (outer, self.piece, -1)).narrow(dim + 1, 0, self.real)


class OverRows(Region):
    """Its argument `rows` is an `OwnRows`. Where it has `dim` and `outer`, they say where a tensor has its rows."""

    traits = (Trait.COLLECTIVE,)

    def relations(self, operator: Operator) -> Relation:
        return apart_but_for(operator, operator.args["dim"])

    def work(self, site: Site) -> Work:
        """Of one all-reduce of the result in each pass, and the copies around it."""
        source, result = site.operator.inputs[0], site.operator.output
        share = math.prod(site.shapes["input"]) / math.prod(site.sizes.shape(source))
        source_bytes, result_bytes = (round(share * site.sizes.bytes(value)) for value in (source, result))
        each_pass: list[WorkItem] = [
            Kernels(2, 0, source_bytes + 3 * result_bytes),
            Exchange("all-reduce", result_bytes, "data"),
        ]
        return Work(each_pass, each_pass if site.trained else (), temporary_bytes=result_bytes)


@dataclass(frozen=True)
class GatherRows(OverRows):
    """The ranks may have unequal numbers of rows, so each puts its own among zeros, and those are added up."""

    __name__ = "gather_rows"

    def __call__(self, **args: Any) -> torch.Tensor:
        piece, dim, rows = args["input"], args["dim"], args["rows"]
        real = rows.real_rows(piece.to(torch.uint8) if piece.dtype == torch.bool else piece, dim, args["outer"])
        around = [0, 0] * (real.ndim - dim - 2) + [rows.start, rows.batch - rows.start - rows.real]
        return rows.summed(functional.pad(real, around).flatten(dim, dim + 2)).to(piece.dtype)


@dataclass(frozen=True)
class TakeRows(OverRows):
    __name__ = "take_rows"

    def __call__(self, **args: Any) -> torch.Tensor:
        whole, dim, rows = args["input"], args["dim"], args["rows"]
        numbers = torch.arange(rows.start, rows.start + rows.piece, device=whole.device).clamp(max=rows.batch - 1)
        unfolded = whole.unflatten(dim, (args["outer"], rows.batch, -1))
        return unfolded.index_select(dim + 1, numbers).flatten(dim, dim + 2)

    def work(self, site: Site) -> Work:
        whole_bytes = math.prod(site.shapes["input"]) * site.operator.output.dtype.itemsize
        return Work([Kernels(3, 0, whole_bytes)], [Kernels(2, 0, 2 * whole_bytes)] if site.trained else ())


@dataclass(frozen=True)
class SumOverRows(OverRows):
    """Over the dimensions `summed`, which stay with size 1. The rows' is among them."""

    __name__ = "sum_over_rows"

    def __call__(self, **args: Any) -> torch.Tensor:
        dim, rows = args["dim"], args["rows"]
        summed = [dim, dim + 1, *(each + 2 * (each >= dim) for each in args["summed"])]
        part = rows.real_rows(args["input"], dim, args["outer"]).sum(summed, keepdim=True, dtype=args["dtype"])
        return rows.summed(part.flatten(dim, dim + 2))

    def relations(self, operator: Operator) -> Relation:
        return apart_but_for(operator, *operator.args["summed"])


@dataclass(frozen=True)
class AroundBackward(OverRows):
    """Around a custom backward that is not linear, and so must get the whole gradient and not a rank's part of it."""

    is_result: bool
    """A result's gradient is added up. An operand's is whole on every rank, and only the first keeps it."""

    __name__ = "around_backward"

    def __call__(self, **args: Any) -> torch.Tensor:
        backward = Move.ALL_REDUCE if self.is_result else Move.KEEP_ON_ONE_RANK
        return args["rows"].converted(args["input"].clone(), Move.NOTHING, backward)

    def relations(self, operator: Operator) -> Relation:
        return relate(operator, input="...", out="...")

    def work(self, site: Site) -> Work:
        own_bytes = math.prod(site.shapes["input"]) * site.operator.output.dtype.itemsize
        copy = Kernels(1, 0, 2 * own_bytes)
        return Work([copy], [copy, Exchange("all-reduce", own_bytes, "data")] if self.is_result else [copy])
