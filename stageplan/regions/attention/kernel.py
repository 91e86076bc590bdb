"""The region's two passes. A query runs in a band if its span is exact and nothing else changes its scores.

The others run in slabs.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from stageplan.ir.values import sum_dtype
from stageplan.regions.attention import fused, slabs
from stageplan.regions.attention.bands import Division, divide
from stageplan.regions.attention.slabs import Inputs, Recipe
from stageplan.regions.library import Gradients, KernelCall, Tensors, as_operator
from stageplan.regions.positions import in_order_of_stacked, own_part, stacked_by_rank
from stageplan.sharding.collectives import Axis, Pending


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
    waves: int
    """In which those come, by head. One travels while the one before is attended to."""
    key_count: int
    scale: float
    dropout: float
    routine: str
    is_written_out: bool
    is_plain: bool
    is_safe: bool
    avoids_efficient: bool

    def __post_init__(self) -> None:
        self._recipe = Recipe(*(getattr(self, name) for name in Recipe._fields))

    @cached_property
    def _axis(self) -> Axis:
        return Axis.named(self.group)

    def _in_waves(self) -> Iterator[tuple[int, Inputs]]:
        """For each wave's heads, with the keys and values of all positions."""
        inputs = Inputs(self.query, self.key, self.value, self.sinks, self.operands)
        if not self.group:
            yield 0, inputs
            return

        def gathering(wave: int) -> list[Pending]:
            parts = _by_position(*inputs.heads(wave, self.waves)[1:3]) if wave < self.waves else []
            return [Pending.all_gather(self._axis, part) for part in parts]

        coming = gathering(0)
        for wave in range(self.waves):
            come, coming = coming, gathering(wave + 1)
            key, value = _by_position(*(in_order_of_stacked(each.wait(), self.key_count) for each in come))
            yield wave, inputs.heads(wave, self.waves)._replace(key=key, value=value)
            del key, value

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
        (outs, all_normalisers), (spans, (bands, rest)) = self.new_results(), self._divided()
        for wave, inputs in self._in_waves():
            out, normalisers = outs.chunk(self.waves, 1)[wave], all_normalisers.chunk(self.waves, 2)[wave]
            if bands:
                fused.forward(bands, self.scale, _by_position(*inputs[:3]), out.transpose(1, 2), normalisers)
            if bands and inputs.sinks is not None:  # a sink only takes its share of the weights
                out.mul_((normalisers - inputs.sinks.flatten()).sigmoid().transpose(1, 2).unsqueeze(-1))
                normalisers.copy_(torch.logaddexp(normalisers, inputs.sinks.flatten().to(normalisers.dtype)))
            if rest.any():
                slabs.forward(self._recipe, inputs, spans, rest, int(self.seed or 0) + wave, out)
            del inputs
        return [outs, all_normalisers]

    def new_gradients(self, wanted: Sequence[bool]) -> Gradients:
        inputs = Inputs(self.query, self.key, self.value, self.sinks, self.operands)
        query, key, value, sinks, operands = _sums(inputs, wanted)
        return [query, key, value, sinks, *operands]

    def backward(self, given: Tensors, results: Tensors, wanted: Sequence[bool]) -> Gradients:
        totals, division = (
            _sums(Inputs(self.query, self.key, self.value, self.sinks, self.operands), wanted),
            self._divided(),
        )
        leaving = deque[tuple[torch.Tensor, Pending]]()
        for wave, inputs in self._in_waves():
            sums = totals.heads(wave, self.waves)
            whole = sums._replace(key=_zeros(inputs.key), value=_zeros(inputs.value)) if self.group else sums
            own = (each.chunk(self.waves, dim)[wave] for each, dim in zip([*given, *results], (1, 1, 2)))
            self._add_gradients(wave, inputs, division, whole, *own)
            del inputs
            _collect(leaving)
            if self.group:
                partial_sums = _by_position(whole.key, whole.value)
                del whole
                for part in _by_position(
                    sums.key, sums.value
                ):  # one at a time, so that each whole one is freed at once
                    leaving.append(
                        (
                            part,
                            Pending.reduce_scatter(self._axis, stacked_by_rank(partial_sums.pop(0), self._axis.ranks)),
                        )
                    )
        _collect(leaving)
        return [*totals[:4], *totals.operands]

    def _add_gradients(
        self, wave: int, inputs: Inputs, division: tuple[np.ndarray, Division], sums: Inputs, *tensors: torch.Tensor
    ) -> None:
        (gradient, out, normalisers), (spans, (bands, rest)) = tensors, division
        if bands:
            given = _by_position(gradient, *inputs[:3], out)
            fused.backward(bands, self.scale, given, normalisers, _by_position(*sums[:3]))
        if bands and inputs.sinks is not None and sums.sinks is not None and sums.sinks.numel():
            along = (gradient * out).sum(-1, dtype=normalisers.dtype).transpose(1, 2)  # (rows, positions, heads)
            sums.sinks.sub_(((inputs.sinks.flatten() - normalisers).exp() * along).sum((0, 1)).view_as(inputs.sinks))
        if rest.any():
            slabs.backward(self._recipe, inputs, spans, rest, int(self.seed or 0) + wave, gradient, sums)


def _collect(leaving: deque[tuple[torch.Tensor, Pending]]) -> None:
    while leaving:
        part, pending = leaving.popleft()
        part.copy_(pending.wait())


def _by_position(*tensors: torch.Tensor) -> Tensors:
    """From (rows, heads, positions, size) to (rows, positions, heads, size), or back."""
    return [tensor.transpose(1, 2) for tensor in tensors]


def _zeros(like: torch.Tensor, size: int | None = None) -> torch.Tensor:
    """The heads of one position lie together, as the projections before and after want them."""
    return like.new_zeros(like.shape[0], like.shape[2], like.shape[1], size or like.shape[3]).transpose(1, 2)


def _sums(inputs: Inputs, wanted: Sequence[bool]) -> Inputs:
    """For the gradients. Those of the sinks and the operands are empty unless they are wanted."""
    query, key, value = map(_zeros, inputs[:3])
    sinks, *operands = (
        None if each is None else each.new_zeros(each.shape if is_wanted else 0)
        for each, is_wanted in zip([inputs.sinks, *inputs.operands], wanted[3:])
    )
    return Inputs(query, key, value, sinks, [each for each in operands if each is not None])


attend = as_operator("attention", _Attend)
