"""What happens to one tile of the logits between the products. In a compiled block, each pass is fused."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from stageplan.ir.values import sum_dtype

CLASSES, WIDE_CLASSES = 8192, 32_768


def tile_shape(tokens: int, classes: int, on_cpu: bool, is_wide: bool) -> tuple[int, int]:
    """A CPU's stays in its cache. A GPU's hides the sums of the gradients, and a wide one takes fewer launches."""
    most_tokens, most_classes = (512, 1024) if on_cpu else (8192, WIDE_CLASSES if is_wide else CLASSES)
    return min(tokens, most_tokens), min(classes, most_classes)


class Tile(NamedTuple):
    """Its logits are `scale × z`, or `cap × tanh(scale × z)` if there is a cap."""

    product: torch.Tensor
    """It may be overwritten."""
    ids: torch.Tensor
    """Each token's label, counted from the tile's first class."""
    spread: torch.Tensor | None
    scale: float
    cap: float


def _logits(tile: Tile) -> torch.Tensor:
    logits = tile.product.to(sum_dtype(tile.product.dtype), copy=torch.compiler.is_compiling())
    logits = logits if tile.scale == 1 else logits.mul_(tile.scale)
    return logits.tanh_().mul_(tile.cap) if tile.cap else logits


def _labels(tile: Tile) -> tuple[torch.Tensor, torch.Tensor]:
    """A place in the tile for each token, and whether its label is there."""
    places = tile.ids.clamp(0, tile.product.shape[1] - 1)
    return places, places == tile.ids


def add_statistics(tile: Tile, statistics: torch.Tensor, first: int | None) -> None:
    """With the class of its `first` column, also the numbers for metrics."""
    (normaliser, picked, total, *readings), logits, (places, is_here) = statistics, _logits(tile), _labels(tile)
    picked += logits.gather(1, places).where(is_here, 0)
    if tile.spread is not None:
        total += logits @ tile.spread[:, None]
    greatest = logits.amax(1, keepdim=True).clamp_(min=torch.finfo(logits.dtype).min)
    if first is not None:
        own = _add_readings(logits, greatest, normaliser, first, *readings)
    else:
        own = logits.sub_(greatest).exp_().sum(1, keepdim=True).log_().add_(greatest)
    normaliser.copy_(torch.logaddexp(normaliser, own))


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


def gradient_of(
    tile: Tile, given: torch.Tensor, found: torch.Tensor, trains_expected: bool, trains_bias: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Of the product, and of any bias. `given` has the gradients of the statistics that were `found`."""
    logits, scale, cap = _logits(tile), tile.scale, tile.cap
    slope: Any = logits.square().mul_(-scale / cap).add_(scale * cap) if cap else scale
    # The expected logit E changes with a logit z by its probability times 1 + z - E.
    factor = torch.addcmul(given[0] + given[3] * (1 - found[3]), given[3], logits) if trains_expected else given[0]
    gradient = logits.sub_(found[0]).exp_().mul_(factor)
    if torch.compiler.is_compiling():  # a scatter would end the fusion
        gradient += given[1].where(torch.arange(gradient.shape[1], device=gradient.device) == tile.ids, 0)
    else:
        places, is_here = _labels(tile)
        gradient.scatter_add_(1, places, given[1].where(is_here, 0))
    if tile.spread is not None:
        gradient.addcmul_(given[2], tile.spread)
    gradient = gradient.mul_(slope) if cap or scale != 1 else gradient
    return gradient.to(tile.product.dtype), gradient.sum(0) if trains_bias else None


@functools.cache
def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)
