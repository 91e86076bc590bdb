"""Three numbers for each token that give its cross-entropy, from a tile of the logits at a time.

They are those of `sharding/rules/vocabulary.py`. The backward computes each tile again: four products for three.
Four more can follow: the expected logit, which may have a gradient, the greatest, its class, and the logits' sum.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from stageplan.ir.values import sum_dtype
from stageplan.regions.library import KernelCall, Tensors, as_operator


def tile_shape(tokens: int, classes: int, on_cpu: bool) -> tuple[int, int]:
    """A CPU's stays in its cache. A GPU's is large enough to hide the sums of the gradients."""
    most_tokens, most_classes = (512, 1024) if on_cpu else (8192, 8192)
    return min(tokens, most_tokens), min(classes, most_classes)


@dataclass
class _Head(KernelCall):
    """Its logits are `scale × z`, or `cap × tanh(scale × z)` if there is a cap."""

    input: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    ids: torch.Tensor
    """Each token's label. One that is none of the weight's rows picks nothing."""
    spread: torch.Tensor | None
    """The classes' weights in the sum of the logits, if that is needed."""
    scale: float
    cap: float
    first: int | None
    """The class of the weight's first row, if the numbers for metrics are wanted."""
    trains_expected: bool

    def __post_init__(self) -> None:
        self._wide = sum_dtype(self.input.dtype)

    def _runs(self, side: int) -> Iterator[slice]:
        """Of the tokens, for side 0, or of the classes."""
        counts = len(self.input), len(self.weight)
        size = max(tile_shape(*counts, self.input.is_cpu)[side], 1)
        return (slice(start, start + size) for start in range(0, counts[side], size))

    def _logits(self, tokens: slice, classes: slice) -> torch.Tensor:
        bias = None if self.bias is None else self.bias[classes]
        logits = functional.linear(self.input[tokens], self.weight[classes], bias).to(self._wide)
        logits = logits if self.scale == 1 else logits.mul_(self.scale)
        return logits.tanh_().mul_(self.cap) if self.cap else logits

    def _labels(self, tokens: slice, classes: slice, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """A place in the tile for each token, and whether its label is there."""
        ids = self.ids[tokens, None] - classes.start
        places = ids.clamp(0, count - 1)
        return places, places == ids

    def new_results(self) -> Tensors:
        return [self.input.new_zeros(3 if self.first is None else 7, self.input.shape[0], dtype=self._wide)]

    def forward(self) -> Tensors:
        (statistics,) = self.new_results()
        statistics[0] = statistics[4:5] = -torch.inf  # the normaliser, and any greatest logit
        for classes in self._runs(1):
            for tokens in self._runs(0):
                self._add_tile(tokens, classes, statistics[:, tokens, None])
        return [statistics]

    def _add_tile(self, tokens: slice, classes: slice, statistics: torch.Tensor) -> None:
        normaliser, picked, total, *readings = statistics
        logits = self._logits(tokens, classes)
        places, is_here = self._labels(tokens, classes, logits.shape[1])
        picked += logits.gather(1, places).where(is_here, 0)
        if self.spread is not None:
            total += logits @ self.spread[classes, None]
        greatest = logits.amax(1, keepdim=True).clamp_(min=torch.finfo(self._wide).min)
        if self.first is not None:
            own = _add_readings(logits, greatest, normaliser, self.first + classes.start, *readings)
        else:
            own = logits.sub_(greatest).exp_().sum(1, keepdim=True).log_().add_(greatest)
        torch.logaddexp(normaliser, own, out=normaliser)

    def new_gradients(self, wanted: Sequence[bool]) -> Tensors:
        """Of the input, the weight and the bias. One that is not wanted is empty."""
        tensors = self.input, self.weight, self.weight if self.bias is None else self.bias
        return [each.new_empty(each.shape if is_wanted else 0) for each, is_wanted in zip(tensors, wanted)]

    def backward(self, gradient: torch.Tensor, results: Tensors, wanted: Sequence[bool]) -> Tensors:
        trains_input, trains_weight, trains_bias = wanted[:3]
        of_input, of_weight, of_bias = self.new_gradients(wanted)
        found = results[0].clone()
        found[0].masked_fill_(found[0].isneginf(), 0)  # a part whose classes are all masked out
        input_sum = self._sum_for(of_input)
        for classes in self._runs(1):
            weight_sum, bias_sum = self._sum_for(of_weight[classes]), self._sum_for(of_bias[classes])
            for tokens in self._runs(0):
                tile = self._tile_gradient(tokens, classes, gradient[:, tokens, None], found[:, tokens, None])
                if trains_bias:
                    bias_sum += tile.sum(0)
                tile = tile.to(self.input.dtype)
                if trains_input:
                    _add_product(input_sum[tokens], tile, self.weight[classes])
                if trains_weight:
                    _add_product(weight_sum, tile.T, self.input[tokens])
                del tile
            of_weight[classes], of_bias[classes] = weight_sum, bias_sum
        return [of_input.copy_(input_sum), of_weight, of_bias]

    def _tile_gradient(self, tokens: slice, classes: slice, given: Any, found: Any) -> torch.Tensor:
        """`given` has the gradients of the statistics that were `found`."""
        logits, scale, cap = self._logits(tokens, classes), self.scale, self.cap
        slope: Any = logits.square().mul_(-scale / cap).add_(scale * cap) if cap else scale
        places, is_here = self._labels(tokens, classes, logits.shape[1])
        # The expected logit E changes with a logit z by its probability times 1 + z - E.
        factor = (
            torch.addcmul(given[0] + given[3] * (1 - found[3]), given[3], logits) if self.trains_expected else given[0]
        )
        gradient = logits.sub_(found[0]).exp_().mul_(factor).scatter_add_(1, places, given[1].where(is_here, 0))
        if self.spread is not None:
            gradient.addcmul_(given[2], self.spread[classes])
        return gradient.mul_(slope) if cap or scale != 1 else gradient

    def _sum_for(self, gradient: torch.Tensor) -> torch.Tensor:
        return gradient.zero_() if gradient.dtype == self._wide else torch.zeros_like(gradient, dtype=self._wide)


@torch.no_grad()
def readings_of(logits: torch.Tensor, normalisers: torch.Tensor, first: int) -> torch.Tensor:
    """The four numbers for metrics, from whole logits."""
    logits = logits.to(normalisers.dtype)
    greatest, classes = logits.max(1)
    expected = (logits - normalisers[:, None]).exp_().mul_(logits).sum(1)
    return torch.stack([expected, greatest, (classes + first).to(logits.dtype), logits.sum(1)])


def _add_readings(
    logits: torch.Tensor, greatest: torch.Tensor, normaliser: torch.Tensor, first: int, *readings: torch.Tensor
) -> torch.Tensor:
    """Takes a tile's into those of the tiles before it. Returns the tile's own normaliser."""
    expected, greatest_so_far, top, summed = readings
    summed += logits.sum(1, keepdim=True)
    top.copy_(torch.where(greatest > greatest_so_far, logits.argmax(1, keepdim=True) + first, top))
    torch.maximum(greatest_so_far, greatest, out=greatest_so_far)
    weights = (logits - greatest).exp_()
    total = weights.sum(1, keepdim=True)
    own = total.log().add_(greatest)
    expected.lerp_(weights.mul_(logits).sum(1, keepdim=True).div_(total), (own - normaliser).sigmoid_())
    return own


def _add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right


statistics_in_tiles = as_operator("head_statistics", _Head)
