"""What a head and its loss do on a rank, with whole logits or in chunks."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from stageplan.ir.work import Kernels, Site, Work
from stageplan.regions.head.tiles import tile_shape

_READING_PASSES = 5  # over the logits, in float32
_LAUNCHES_FOR_A_TILE, _FUSED_LAUNCHES = 20, 5  # besides its products


def flops(site: Site) -> int:
    """Of one product: that for the logits, or for either gradient."""
    return 2 * math.prod(site.shapes["input"]) * site.shapes["weight"][0]


def _products(site: Site, tokens: int, classes: int) -> dict[str, list[Kernels]]:
    """Those that give the logits and each factor's gradient, in tiles of this shape."""
    all_tokens, width = site.shapes["input"]
    tiles = all_tokens * site.shapes["weight"][0] / (tokens * classes)
    moved_bytes = tiles * site.operator.inputs[0].dtype.itemsize * (tokens * classes + (tokens + classes) * width)
    shapes = {"logits": (tokens, classes), "input": (tokens, width), "weight": (classes, width)}
    return {
        name: [Kernels(tiles, flops(site), moved_bytes, shape)] if name in ("logits", *site.trained) else []
        for name, shape in shapes.items()
    }


def whole(site: Site, to_logits: Sequence[tuple[str, Any]], dtype: torch.dtype, has_readings: bool) -> Work:
    tokens, classes = site.shapes["input"][0], site.shapes["weight"][0]
    products, logits = _products(site, tokens, classes), tokens * classes
    uses_statistics = has_readings or classes < site.sizes(site.operator.args["weight"].shape[0])

    # These are bytes for each logit. A pass has those that it moves in forward and in backward.
    first = last = site.operator.inputs[0].dtype.itemsize
    if site.is_compiled:
        passes, saved, temporary = [(first, 2 * first)], first, first
    else:
        passes, saved = [], dtype.itemsize
        for name, argument in to_logits:
            before, last = last, argument.itemsize if name == "to" else last
            passes.append((before + last, (before + last) * (2 if name == "tanh" else 1)))
            saved += last if name == "tanh" else 0
        passes.append((2 * last, 3 * last))
        temporary = last + (first if to_logits else 0) if uses_statistics else 2 * last
    if has_readings:
        passes.append((4 * _READING_PASSES, 0))
        temporary += 4

    temporary_bytes = logits * temporary
    if "weight" in site.trained and not uses_statistics:
        # The cost graph adds the weight's gradient, which is made only after torch's cross-entropy is done.
        temporary_bytes = max(temporary_bytes - first * math.prod(site.shapes["weight"]), 0)
    return Work(
        products["logits"] + [Kernels(moved_bytes=logits * forward) for forward, _ in passes],
        products["input"] + [Kernels(moved_bytes=logits * backward) for _, backward in passes],
        deferred=products["weight"],
        deferred_bytes=first * (logits + math.prod(site.shapes["input"])),
        saved_bytes=logits * saved,
        kept_bytes=logits * first,
        temporary_bytes=temporary_bytes,
    )


def chunked(site: Site, is_wide: bool, has_cap: bool, has_readings: bool) -> Work:
    (all_tokens, width), all_classes = site.shapes["input"], site.shapes["weight"][0]
    tokens, classes = tile_shape(all_tokens, all_classes, site.on_cpu, is_wide)
    products = _products(site, tokens, classes)
    tiles, pass_bytes = products["logits"][0].launches, 4 * all_tokens * all_classes  # in float32
    forward_passes, backward_passes = (12.0, 15.0) if has_cap else (6.0, 6.0)
    forward_passes += _READING_PASSES if has_readings else 0
    temporary_bytes = tokens * classes * (8 if has_cap or has_readings else 4)
    summing_bytes, itemsize, launches = 0.0, site.operator.inputs[0].dtype.itemsize, _LAUNCHES_FOR_A_TILE
    if itemsize < 4:  # each tile is cast, and the gradients are added up in float32
        forward_passes += 1.5
        backward_passes += 3
        summing_bytes = 10 * tiles * (tokens + classes) * width
        temporary_bytes += 4 * tokens * classes + width * (4 * (all_tokens + classes) + 2 * max(tokens, classes))
    if site.is_compiled:  # it reads a tile for its greatest logits and for their sum, and then to write the gradient
        forward_passes, backward_passes, launches = itemsize / 2, itemsize / 2, _FUSED_LAUNCHES
        temporary_bytes += 4 * tokens * classes * (itemsize == 4)
    forward = Kernels(launches * tiles, 0, forward_passes * pass_bytes)
    backward = Kernels(launches * tiles, 0, backward_passes * pass_bytes + summing_bytes)
    return Work(
        [*products["logits"], forward],
        [*products["logits"], *products["input"], *products["weight"], backward],
        saved_bytes=28 * all_tokens,
        kept_bytes=12 * all_tokens,  # three statistics
        temporary_bytes=temporary_bytes,
    )
