"""How a value crosses a cut. Rank i of one submesh sends to rank i of the next, as one flat, contiguous tensor.

Between submeshes of one shape, each rank sends its part in the type that the plan gives. Between different shapes,
rank i sends the i-th chunk of the value flattened batch-first. On both sides that is a chunk of the rank's own rows,
so the sender slices along its model axis and the receiver gathers along its own.
"""

import math

import torch
from torch.nn import functional

from stageplan.ir import ROWS, Value
from stageplan.lower.codegen import LoweringContext
from stageplan.sharding.collectives import Conversion
from stageplan.sharding.types import Move, ShardType, SplitDim, local_shape


class Transfer:
    """One rank's end of one value's crossing."""

    def __init__(self, context: LoweringContext, value: Value, shard_type: ShardType, other_tp: int) -> None:
        axis = context.axis
        self.value, self.shard_type, self._device = value, shard_type, context.device
        self.is_differentiable = value in context.graph.differentiable
        self._shape = local_shape(value, shard_type, context.sizes, axis.ranks, axis.rank)
        self._elements = math.prod(self._shape)
        self._chunks: tuple[Conversion, Conversion] | None = None
        if other_tp != axis.ranks and axis.ranks > 1:
            # Rows are padded so that the chunks come out equal under both shapes.
            self._rows = context.sizes(ROWS)
            self._row_elements = self._elements // self._rows
            self._padding = -self._row_elements % math.gcd(axis.ranks, other_tp)
            flat = SplitDim(0, 1, self._rows * (self._row_elements + self._padding))
            self._elements = flat.extent // axis.ranks
            self._chunks = (
                Conversion.of((Move.SLICE, Move.ALL_GATHER), axis, None, flat),
                Conversion.of((Move.ALL_GATHER, Move.SLICE), axis, flat, None),
            )

    def new_buffer(self) -> torch.Tensor:
        """For what travels, or for its gradient."""
        return torch.empty(self._elements, dtype=self.value.dtype, device=self._device)

    def pack(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor if self.is_differentiable else tensor.detach()
        if self._chunks:
            rows = tensor.reshape(self._rows, self._row_elements)
            tensor = self._chunks[0]((functional.pad(rows, [0, self._padding]) if self._padding else rows).reshape(-1))
        return tensor.contiguous().view(-1)

    def unpack(self, flat: torch.Tensor) -> torch.Tensor:
        flat = flat if self.is_differentiable else flat.detach()
        if self._chunks:
            flat = self._chunks[1](flat).view(self._rows, -1)[:, : self._row_elements]
        return flat.reshape(self._shape)
