"""Three numbers for each token that give its cross-entropy, from a tile of the logits at a time.

They are those of `sharding/rules/vocabulary.py`. The backward computes each tile again: four products for three.
Four more can follow: the expected logit, which may have a gradient, the greatest, its class, and the logits' sum.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.nn import functional

from stageplan.ir.values import sum_dtype
from stageplan.regions.head.tiles import Tile, add_statistics, fused, gradient_of, tile_shape
from stageplan.regions.library import KernelCall, Tensors, as_operator


@dataclass
class _Head(KernelCall):
    input: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    ids: torch.Tensor
    """Each token's label. One that is none of the weight's rows picks nothing."""
    spread: torch.Tensor | None
    """The classes' weights in the sum of the logits, if that is needed."""
    scale: float
    cap: float
    """Both are as in a `Tile`."""
    first: int | None
    """The class of the weight's first row, if the numbers for metrics are wanted."""
    trains_expected: bool
    is_wide: bool
    is_compiled: bool

    def __post_init__(self) -> None:
        self._wide = sum_dtype(self.input.dtype)

    def _runs(self, side: int) -> Iterator[slice]:
        """Of the tokens, for side 0, or of the classes."""
        counts = len(self.input), len(self.weight)
        size = max(tile_shape(*counts, self.input.is_cpu, self.is_wide)[side], 1)
        return (slice(start, start + size) for start in range(0, counts[side], size))

    def _tile(self, tokens: slice, classes: slice) -> Tile:
        bias, spread = (None if each is None else each[classes] for each in (self.bias, self.spread))
        product = functional.linear(self.input[tokens], self.weight[classes], bias)
        return Tile(product, self.ids[tokens, None] - classes.start, spread, self.scale, self.cap)

    def new_results(self) -> Tensors:
        return [self.input.new_zeros(3 if self.first is None else 7, self.input.shape[0], dtype=self._wide)]

    def forward(self) -> Tensors:
        (statistics,) = self.new_results()
        statistics[0] = statistics[4:5] = -torch.inf  # the normaliser, and any greatest logit
        add = fused(add_statistics) if self.is_compiled else add_statistics
        for classes in self._runs(1):
            first = None if self.first is None else self.first + classes.start
            for tokens in self._runs(0):
                add(self._tile(tokens, classes), statistics[:, tokens, None], first)
        return [statistics]

    def new_gradients(self, wanted: Sequence[bool]) -> Tensors:
        """Of the input, the weight and the bias. One that is not wanted is empty."""
        tensors = self.input, self.weight, self.weight if self.bias is None else self.bias
        return [each.new_empty(each.shape if is_wanted else 0) for each, is_wanted in zip(tensors, wanted)]

    def backward(self, given: Tensors, results: Tensors, wanted: Sequence[bool]) -> Tensors:
        (gradient,), (trains_input, trains_weight, trains_bias) = given, wanted[:3]
        of_input, of_weight, of_bias = self.new_gradients(wanted)
        found = results[0].clone()
        found[0].masked_fill_(found[0].isneginf(), 0)  # a part whose classes are all masked out
        input_sum, differentiate = self._sum_for(of_input), fused(gradient_of) if self.is_compiled else gradient_of
        for classes in self._runs(1):
            weight_sum, bias_sum = self._sum_for(of_weight[classes]), self._sum_for(of_bias[classes])
            for tokens in self._runs(0):
                own = gradient[:, tokens, None], found[:, tokens, None]
                tile, by_class = differentiate(self._tile(tokens, classes), *own, self.trains_expected, trains_bias)
                if by_class is not None:
                    bias_sum += by_class
                if trains_input:
                    _add_product(input_sum[tokens], tile, self.weight[classes])
                if trains_weight:
                    _add_product(weight_sum, tile.T, self.input[tokens])
                del tile
            of_weight[classes], of_bias[classes] = weight_sum, bias_sum
        return [of_input.copy_(input_sum), of_weight, of_bias]

    def _sum_for(self, gradient: torch.Tensor) -> torch.Tensor:
        return gradient.zero_() if gradient.dtype == self._wide else torch.zeros_like(gradient, dtype=self._wide)


@torch.no_grad()
def readings_of(logits: torch.Tensor, normalisers: torch.Tensor, first: int) -> torch.Tensor:
    """The four numbers for metrics, from whole logits."""
    logits = logits.to(normalisers.dtype)
    greatest, classes = logits.max(1)
    expected = (logits - normalisers[:, None]).exp_().mul_(logits).sum(1)
    return torch.stack([expected, greatest, (classes + first).to(logits.dtype), logits.sum(1)])


def _add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right


statistics_in_tiles = as_operator("head_statistics", _Head)
