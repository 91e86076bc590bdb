"""The two passes. What one gathers in forward it reduce-scatters in backward, and the other way round."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.nn import functional

from stageplan.regions.library import Gradients, KernelCall, Tensors, as_operator
from stageplan.sharding.collectives import Axis, Pending, window
from stageplan.sharding.types import ShardRange, SplitDim


@dataclass
class _Products(KernelCall):
    input: torch.Tensor
    weights: Tensors
    """Each is features × inputs."""
    biases: Tensors
    """Empty for a layer without one."""
    group: str
    ranks: int
    rank: int
    dim: int
    outer: int
    extent: int
    """These three are those of the `SplitDim`."""
    chunks: int
    trains_weights: bool

    saves_outputs = False

    def __post_init__(self) -> None:
        self._cut = SplitDim(self.dim, self.outer, self.extent)

    @functools.cached_property
    def _axis(self) -> Axis:
        return Axis.named(self.group)

    @functools.cached_property
    def _part(self) -> int:
        """Of the extent, on the fullest rank. The others' are padded to it."""
        return ShardRange.of(self.extent, self.ranks, 0).size

    def _shape(self, extent: int, width: int) -> list[int]:
        return [*self.input.shape[: self.dim], self.outer * extent, *self.input.shape[self.dim + 1 : -1], width]

    def _by_rank(self, tensor: torch.Tensor, ranks: int) -> torch.Tensor:
        """A whole tensor, or with one rank a shard, as (rank, dims before, position, dims after, width)."""
        padded = window(tensor, self._cut, 0, ranks * self._part)
        before = math.prod(tensor.shape[: self.dim]) * self.outer
        return padded.reshape(before, ranks, self._part, -1, tensor.shape[-1]).transpose(0, 1)

    def _new(self, ranks: int, width: int) -> tuple[torch.Tensor, torch.Tensor]:
        """A padded tensor, and its view by rank."""
        padded = self.input.new_empty(self._shape(ranks * self._part, width))
        return padded, self._by_rank(padded, ranks)

    def _trimmed(self, padded: torch.Tensor, is_whole: bool) -> torch.Tensor:
        size = self.extent if is_whole else ShardRange.of(self.extent, self.ranks, self.rank).size
        return window(padded, self._cut, 0, size).contiguous()

    def _slices(self) -> list[slice]:
        bounds = sorted({self._part * at // self.chunks for at in range(self.chunks + 1)})
        return list(itertools.starmap(slice, itertools.pairwise(bounds)))

    def _gathered(self, shard: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
        """Each chunk of all ranks. The later ones travel while the caller works on the earlier."""
        own = self._by_rank(shard, 1)[0]
        pending = [(chunk, Pending.all_gather(self._axis, own[:, chunk])) for chunk in self._slices()]
        return ((chunk, each.wait()) for chunk, each in pending)

    def _scattering(self, partial_sums: Iterable[torch.Tensor]) -> list[Pending]:
        return [Pending.reduce_scatter(self._axis, each) for each in partial_sums]

    def _scattered(self, pending: Sequence[Pending]) -> torch.Tensor:
        own = torch.cat([each.wait() for each in pending], 1)
        return self._trimmed(own.view(self._shape(self._part, own.shape[-1])), is_whole=False)

    def _linear(self, rows: torch.Tensor, at: int) -> torch.Tensor:
        bias = self.biases[at] if self.biases[at].numel() else None
        return functional.linear(rows.flatten(0, -2), self.weights[at], bias).unflatten(0, rows.shape[:-1])

    def new_gradients(self, wanted: Sequence[bool]) -> Gradients:
        return [self.input.new_empty(self.input.shape), *map(torch.empty_like, [*self.weights, *self.biases])]

    def _of_parameters(self, given: Tensors, whole: torch.Tensor | None, wanted: Sequence[bool]) -> Gradients:
        """From the gradients of the whole results, and the whole input."""
        count, rows = len(self.weights), [each.flatten(0, -2) for each in given]

        def of_weights(are_wanted: Iterable[bool]) -> Gradients:
            pairs = zip(rows, self.weights, are_wanted)
            return [_weight_gradient(each, whole, weight) if is_wanted else None for each, weight, is_wanted in pairs]

        if self.defer:
            self.defer(functools.partial(of_weights, [True] * count))
        of_biases = [each.sum(0) if is_wanted else None for each, is_wanted in zip(rows, wanted[1 + count :])]
        return [*of_weights(wanted[1:]), *of_biases]


def _weight_gradient(
    given: torch.Tensor, data: torch.Tensor | None, weight: torch.Tensor, total: torch.Tensor | None = None
) -> torch.Tensor:
    """It is laid out like the weight, which may be a transposed parameter."""
    assert data is not None
    if not weight.is_contiguous():
        return _weight_gradient(data, given, weight.T, None if total is None else total.T).T
    left, right = given.flatten(0, -2).T, data.flatten(0, -2)
    return left @ right if total is None else total.addmm_(left, right)


@dataclass
class GatheredProducts(_Products):
    """Takes a shard, and gives each layer's result for all positions. For backward it may give the whole input too."""

    keeps_whole: bool
    """Otherwise a backward that needs it gathers it again."""

    @property
    def saves_first_input(self) -> bool:
        return self.trains_weights and not self.keeps_whole

    @property
    def outputs(self) -> int:
        return len(self.weights)

    def _widths(self) -> list[int]:
        return [*(weight.shape[0] for weight in self.weights), *[self.input.shape[-1]] * self.keeps_whole]

    def new_results(self) -> Tensors:
        return [self.input.new_empty(self._shape(self.extent, width)) for width in self._widths()]

    def forward(self) -> Tensors:
        gathered, results = self._gathered(self.input), [self._new(self.ranks, width) for width in self._widths()]
        for chunk, rows in gathered:
            for at, (_, by_rank) in enumerate(results):
                by_rank[:, :, chunk] = self._linear(rows, at) if at < self.outputs else rows
        return [self._trimmed(padded, is_whole=True) for padded, _ in results]

    def backward(self, given: Tensors, results: Tensors, wanted: Sequence[bool]) -> Gradients:
        """The gather runs beside the input's gradient, and the last of that travels beside the weights' gradients."""
        whole, gathered = next(iter(results), None), self._gathered(self.input) if self.saves_first_input else None
        by_rank = [self._by_rank(each, self.ranks) for each in given] if wanted[0] else []
        pending = self._scattering(self._of_input(by_rank, chunk) for chunk in self._slices() if wanted[0])
        if gathered:
            padded, into = self._new(self.ranks, self.input.shape[-1])
            for chunk, rows in gathered:
                into[:, :, chunk] = rows
            whole = self._trimmed(padded, is_whole=True)
        of_parameters = self._of_parameters(given, whole, wanted)
        return [self._scattered(pending) if pending else None, *of_parameters]

    def _of_input(self, given: Tensors, chunk: slice) -> torch.Tensor:
        first, *others = (each[:, :, chunk] for each in given)
        total = first.flatten(0, -2) @ self.weights[0]
        for each, weight in zip(others, self.weights[1:]):
            total.addmm_(each.flatten(0, -2), weight)
        return total.unflatten(0, first.shape[:-1])


@dataclass
class ScatteredProduct(_Products):
    """Takes all positions, and gives the rank's shard of the sum of all ranks' results."""

    @property
    def saves_first_input(self) -> bool:
        return self.trains_weights

    def new_results(self) -> Tensors:
        size = ShardRange.of(self.extent, self.ranks, self.rank).size
        return [self.input.new_empty(self._shape(size, self.weights[0].shape[0]))]

    def forward(self) -> Tensors:
        by_rank = self._by_rank(self.input, self.ranks)
        return [self._scattered(self._scattering(self._linear(by_rank[:, :, chunk], 0) for chunk in self._slices()))]

    def backward(self, given: Tensors, results: Tensors, wanted: Sequence[bool]) -> Gradients:
        (weight,), data = self.weights, self._by_rank(self.input, self.ranks) if self.trains_weights else self.input
        gathered, (padded, of_input) = self._gathered(given[0]), self._new(self.ranks, weight.shape[1])
        of_weight, of_bias, deferred = None, None, []

        def add_chunk(total: torch.Tensor | None, come: tuple[slice, torch.Tensor]) -> torch.Tensor:
            return _weight_gradient(come[1], data[:, :, come[0]], weight, total)

        for chunk, rows in gathered:
            if wanted[0]:
                of_input[:, :, chunk] = rows @ weight
            if wanted[1]:
                of_weight = add_chunk(of_weight, (chunk, rows))
            if wanted[2]:
                of_bias = rows.flatten(0, -2).sum(0) + (0 if of_bias is None else of_bias)
            deferred += [(chunk, rows)] if self.defer else []
        if self.defer:
            self.defer(lambda: [functools.reduce(add_chunk, deferred, None)])
        return [self._trimmed(padded, is_whole=True), of_weight, of_bias]


gathered_products = as_operator("gathered_products", GatheredProducts)
scattered_product = as_operator("scattered_product", ScatteredProduct)
