"""The region's two passes. A query runs in a band if its span is exact and nothing else changes its scores.

The others run in slabs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from stageplan.ir.values import sum_dtype
from stageplan.regions.attention import fused, slabs
from stageplan.regions.attention.bands import Division, divide
from stageplan.regions.attention.slabs import Inputs, Recipe
from stageplan.regions.library import Gradients, KernelCall, Tensors, as_operator
from stageplan.regions.positions import gather_positions, own_part, scatter_gradient
from stageplan.sharding.collectives import Axis


@dataclass
class _Attend(KernelCall):
    """Gives the result, and for each row, position and head the log of the softmax's denominator."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    sinks: torch.Tensor | None
    operands: Tensors
    spans: torch.Tensor
    seed: torch.Tensor | None
    group: str
    """Of the context axis, if the rank has a part of the positions. It gathers the keys and values in each pass."""
    key_count: int
    scale: float
    dropout: float
    routine: str
    is_written_out: bool
    is_plain: bool
    is_safe: bool

    def __post_init__(self) -> None:
        self._recipe = Recipe(*(getattr(self, name) for name in Recipe._fields))

    @cached_property
    def _axis(self) -> Axis:
        return Axis.named(self.group)

    def _inputs(self) -> Inputs:
        """With the keys and values of all positions."""
        key, value = self.key, self.value
        if self.group:
            parts = _by_position(key, value)
            key, value = _by_position(*(gather_positions(part, 1, self.key_count, self._axis) for part in parts))
        return Inputs(self.query, key, value, self.sinks, self.operands)

    def _divided(self) -> tuple[np.ndarray, Division]:
        """The spans of the rank's queries, and which of those run in bands."""
        spans = (own_part(self.spans, 1, self._axis) if self.group else self.spans).numpy()
        if self.is_plain and not self.dropout and fused.runs_on(self.query, self.value):
            return spans, divide(np.broadcast_to(spans, (len(self.query), *spans.shape[1:])), self.key_count)
        return spans, Division([], np.ones(spans.shape[1], bool))

    def new_results(self) -> Tensors:
        rows, heads, positions, _ = self.query.shape
        normalisers = self.query.new_full((rows, positions, heads), torch.inf, dtype=sum_dtype(self.query.dtype))
        return [_zeros(self.query, self.value.shape[-1]), normalisers]

    def forward(self) -> Tensors:
        inputs, (out, normalisers), (spans, (bands, rest)) = self._inputs(), self.new_results(), self._divided()
        if bands:
            fused.forward(bands, self.scale, _by_position(*inputs[:3]), out.transpose(1, 2), normalisers)
        if bands and self.sinks is not None:  # a sink only takes its share of the weights
            out.mul_((normalisers - self.sinks.flatten()).sigmoid().transpose(1, 2).unsqueeze(-1))
            normalisers = torch.logaddexp(normalisers, self.sinks.flatten().to(normalisers.dtype))
        if rest.any():
            slabs.forward(self._recipe, inputs, spans, rest, int(self.seed or 0), out)
        return [out, normalisers]

    def new_gradients(self, wanted: Sequence[bool]) -> Gradients:
        inputs = Inputs(self.query, self.key, self.value, self.sinks, self.operands)
        query, key, value, sinks, operands = _sums(inputs, wanted)
        return [query, key, value, sinks, *operands]

    def backward(self, gradient: torch.Tensor, results: Tensors, wanted: Sequence[bool]) -> Gradients:
        out, normalisers = results
        query, key, value, sinks, operands = self._gradients_of_whole_rows(gradient, out, normalisers, wanted)
        if self.group:  # one at a time, so that each whole tensor is freed at once
            key = scatter_gradient(key.transpose(1, 2), 1, self._axis).transpose(1, 2)
            value = scatter_gradient(value.transpose(1, 2), 1, self._axis).transpose(1, 2)
        return [query, key, value, sinks, *operands]

    def _gradients_of_whole_rows(
        self, gradient: torch.Tensor, out: torch.Tensor, normalisers: torch.Tensor, wanted: Sequence[bool]
    ) -> Inputs:
        inputs, (spans, (bands, rest)) = self._inputs(), self._divided()
        sums = _sums(inputs, wanted)
        if bands:
            tensors = _by_position(gradient, *inputs[:3], out)
            fused.backward(bands, self.scale, tensors, normalisers, _by_position(*sums[:3]))
        if bands and self.sinks is not None and sums.sinks is not None and sums.sinks.numel():
            along = (gradient * out).sum(-1, dtype=normalisers.dtype).transpose(1, 2)  # (rows, positions, heads)
            sums.sinks.sub_(((self.sinks.flatten() - normalisers).exp() * along).sum((0, 1)).view_as(self.sinks))
        if rest.any():
            slabs.backward(self._recipe, inputs, spans, rest, int(self.seed or 0), gradient, sums)
        return sums


def _by_position(*tensors: torch.Tensor) -> Tensors:
    """From (rows, heads, positions, size) to (rows, positions, heads, size), or back."""
    return [tensor.transpose(1, 2) for tensor in tensors]


def _zeros(like: torch.Tensor, size: int) -> torch.Tensor:
    """The heads of one position lie together, as the projections before and after want them."""
    return like.new_zeros(like.shape[0], like.shape[2], like.shape[1], size).transpose(1, 2)


def _sums(inputs: Inputs, wanted: Sequence[bool]) -> Inputs:
    """For the gradients. Those of the sinks and the operands are empty unless they are wanted."""
    query, key, value = (_zeros(each, each.shape[-1]) for each in inputs[:3])
    sinks, *operands = (
        None if each is None else each.new_zeros(each.shape if is_wanted else 0)
        for each, is_wanted in zip([inputs.sinks, *inputs.operands], wanted[3:])
    )
    return Inputs(query, key, value, sinks, [each for each in operands if each is not None])


attend = as_operator("attention", _Attend)
