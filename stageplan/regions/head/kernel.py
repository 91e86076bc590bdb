"""Three numbers for each token that give its cross-entropy, from a tile of the logits at a time.

They are those of `sharding/rules/vocabulary.py`. The backward computes each tile again: four products for three.
For metrics, three more can follow, which have no gradient: the expected logit, the greatest, and its class.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import functional

_ARGUMENTS = "Tensor input, Tensor weight, Tensor? bias, Tensor ids, Tensor? spread, float scale, float cap, int? first"


def tile_shape(tokens: int, classes: int, on_cpu: bool) -> tuple[int, int]:
    """A CPU's stays in its cache. A GPU's is large enough to hide the sums of the gradients."""
    most_tokens, most_classes = (512, 1024) if on_cpu else (8192, 8192)
    return min(tokens, most_tokens), min(classes, most_classes)


class _Head(NamedTuple):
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

    @property
    def wide(self) -> torch.dtype:
        return torch.promote_types(self.input.dtype, torch.float32)

    def pieces(self, side: int) -> Iterator[slice]:
        """Of the tokens, for side 0, or of the classes."""
        counts = len(self.input), len(self.weight)
        size = max(tile_shape(*counts, self.input.is_cpu)[side], 1)
        return (slice(start, start + size) for start in range(0, counts[side], size))

    def logits(self, tokens: slice, classes: slice) -> torch.Tensor:
        bias = None if self.bias is None else self.bias[classes]
        logits = functional.linear(self.input[tokens], self.weight[classes], bias).to(self.wide)
        logits = logits if self.scale == 1 else logits.mul_(self.scale)
        return logits.tanh_().mul_(self.cap) if self.cap else logits

    def labels(self, tokens: slice, classes: slice, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """A place in the tile for each token, and whether its label is there."""
        ids = self.ids[tokens, None] - classes.start
        places = ids.clamp(0, count - 1)
        return places, places == ids


@torch.no_grad()
def readings_of(logits: torch.Tensor, normalisers: torch.Tensor, first: int) -> torch.Tensor:
    """The three numbers for metrics, from whole logits."""
    logits = logits.to(normalisers.dtype)
    greatest, classes = logits.max(1)
    expected = (logits - normalisers[:, None]).exp_().mul_(logits).sum(1)
    return torch.stack([expected, greatest, (classes + first).to(logits.dtype)])


def _new_statistics(*arguments: Any) -> torch.Tensor:
    head = _Head(*arguments)
    return head.input.new_zeros(3 if head.first is None else 6, head.input.shape[0], dtype=head.wide)


def _forward(*arguments: Any) -> torch.Tensor:
    head, statistics = _Head(*arguments), _new_statistics(*arguments)
    statistics[0] = statistics[4:5] = -torch.inf
    for classes in head.pieces(1):
        for tokens in head.pieces(0):
            logits, (normaliser, picked, total, *readings) = head.logits(tokens, classes), statistics[:, tokens, None]
            places, is_here = head.labels(tokens, classes, logits.shape[1])
            picked += logits.gather(1, places).where(is_here, 0)
            if head.spread is not None:
                total += logits @ head.spread[classes, None]
            greatest = logits.amax(1, keepdim=True).clamp_(min=torch.finfo(head.wide).min)
            if head.first is not None:
                own = _add_readings(logits, greatest, normaliser, head.first + classes.start, *readings)
            else:
                own = logits.sub_(greatest).exp_().sum(1, keepdim=True).log_().add_(greatest)
            torch.logaddexp(normaliser, own, out=normaliser)
            del logits
    return statistics


def _add_readings(
    logits: torch.Tensor, greatest: torch.Tensor, normaliser: torch.Tensor, first: int, *readings: torch.Tensor
) -> torch.Tensor:
    """Takes a tile's into those of the tiles before it. Returns the tile's own normaliser."""
    expected, greatest_so_far, top = readings
    top.copy_(torch.where(greatest > greatest_so_far, logits.argmax(1, keepdim=True) + first, top))
    torch.maximum(greatest_so_far, greatest, out=greatest_so_far)
    weights = (logits - greatest).exp_()
    total = weights.sum(1, keepdim=True)
    own = total.log().add_(greatest)
    expected.lerp_(weights.mul_(logits).sum(1, keepdim=True).div_(total), (own - normaliser).sigmoid_())
    return own


def _new_gradients(given: torch.Tensor, normalisers: torch.Tensor, are_trained: list[bool], *arguments: Any) -> Any:
    """Of the input, the weight and the bias. One that is not wanted is empty."""
    return [t.new_empty(t.shape) if wanted else given.new_empty(0) for t, wanted in zip(arguments, are_trained)]


def _backward(given: torch.Tensor, normalisers: torch.Tensor, are_trained: list[bool], *arguments: Any) -> Any:
    head, gradients = _Head(*arguments), _new_gradients(given, normalisers, are_trained, *arguments)
    normalisers = normalisers.masked_fill(normalisers.isneginf(), 0)  # a part whose classes are all masked out
    of_input = _sum_for(gradients[0], head.wide)
    for classes in head.pieces(1):
        of_weight, of_bias = (_sum_for(each[classes], head.wide) for each in gradients[1:])
        for tokens in head.pieces(0):
            tile = _tile_gradient(head, tokens, classes, given[:, tokens, None], normalisers[tokens, None])
            if are_trained[2]:
                of_bias += tile.sum(0)
            tile = tile.to(head.input.dtype)
            if are_trained[0]:
                _add_product(of_input[tokens], tile, head.weight[classes])
            if are_trained[1]:
                _add_product(of_weight, tile.T, head.input[tokens])
            del tile
        gradients[1][classes], gradients[2][classes] = of_weight, of_bias
    gradients[0].copy_(of_input)
    return gradients


def _tile_gradient(head: _Head, tokens: slice, classes: slice, given: Any, normalisers: torch.Tensor) -> torch.Tensor:
    logits = head.logits(tokens, classes)
    slope: Any = logits.square().mul_(-head.scale / head.cap).add_(head.scale * head.cap) if head.cap else head.scale
    places, is_here = head.labels(tokens, classes, logits.shape[1])
    gradient = logits.sub_(normalisers).exp_().mul_(given[0]).scatter_add_(1, places, given[1].where(is_here, 0))
    if head.spread is not None:
        gradient.addcmul_(given[2], head.spread[classes])
    return gradient.mul_(slope) if head.cap or head.scale != 1 else gradient


def _sum_for(gradient: torch.Tensor, wide: torch.dtype) -> torch.Tensor:
    return gradient.zero_() if gradient.dtype == wide else torch.zeros_like(gradient, dtype=wide)


def _add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right


def _keep(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    *tensors, ctx.scale, ctx.cap, _ = inputs
    ctx.save_for_backward(output, *tensors)


def _differentiate(ctx: Any, given: torch.Tensor) -> tuple[Any, ...]:
    (statistics, *tensors), are_trained = ctx.saved_tensors, list(ctx.needs_input_grad[:3])
    found = _statistics_backward(given, statistics[0], are_trained, *tensors, ctx.scale, ctx.cap, None)
    return *(gradient if wanted else None for gradient, wanted in zip(found, are_trained)), *[None] * 5


statistics_in_tiles = torch.library.custom_op(
    "stageplan::head_statistics", _forward, mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor"
)
_statistics_backward = torch.library.custom_op(
    "stageplan::head_statistics_backward",
    _backward,
    mutates_args=(),
    schema=f"(Tensor given, Tensor normalisers, bool[] are_trained, {_ARGUMENTS}) -> Tensor[]",
)
statistics_in_tiles.register_fake(_new_statistics)
statistics_in_tiles.register_autograd(_differentiate, setup_context=_keep)
_statistics_backward.register_fake(_new_gradients)
