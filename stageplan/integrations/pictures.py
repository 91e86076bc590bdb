"""Finds the row that each picture, video or sound of a transformers batch belongs to. "Pictures" stands for all three.

A processor lists those of all rows in order, and puts placeholder tokens in the text where their features will go. So
running sums of the placeholders say where one row's end. Were that ever wrong, some piece of the batch would have fewer
features than placeholders, and the model would raise.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from stageplan.integrations.pretrained import is_of_diffusers
from stageplan.torch_internals import pytree

_NAMES = {
    "video": re.compile("video|^second_per_grid"),
    "image": re.compile("^pixel_|^image"),
    "audio": re.compile("^audio_|^input_features|^input_values|^feature_attention_mask"),
}
"""Of the inputs of each kind. The first that matches counts."""


def shared_positions(model: nn.Module, inputs: Mapping[str, Any]) -> list[str]:
    """A diffusers model takes the positions of its patches and tokens as matrices that serve all rows."""
    if not is_of_diffusers(model):
        return []
    names = [name for name in inputs if re.search("^(img|txt)_ids$|rotary_emb$", str(name))]
    return [name for name in names if all(getattr(each, "ndim", 0) == 2 for each in pytree.tree_leaves(inputs[name]))]


def spans_of_pictures(model: nn.Module, inputs: Mapping[str, Any]) -> dict[str, torch.Tensor | None]:
    """For each input that has no rows: where each row's entries start and stop, or None if that cannot be told."""
    ids, groups = inputs.get("input_ids"), dict[str, dict[str, torch.Tensor]]()
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2:
        return {}
    for name, tensor in inputs.items():
        kind = next((kind for kind, pattern in _NAMES.items() if pattern.search(str(name))), None)
        if kind and isinstance(tensor, torch.Tensor) and tensor.ndim:
            groups.setdefault(kind, {})[name] = tensor

    found: dict[str, torch.Tensor | None] = {}
    for kind, group in groups.items():
        if (token := _placeholder(model, kind)) is None:
            continue
        spans = None if ids.is_meta else _spans(ids.cpu() == token, group)
        if spans or any(len(tensor) != len(ids) for tensor in group.values()):
            found |= spans or dict.fromkeys(group)
    return found


def as_argument(entries: torch.Tensor) -> torch.Tensor | None:
    """For a piece of a batch that has pictures, if the piece may have none.

    Without pixels the encoder is not run. A table of sizes is given even if it is empty, since with that Qwen numbers
    the positions as it does for the whole batch.
    """
    return entries if len(entries) or (not entries.is_floating_point() and entries.ndim <= 2) else None


def defaults_to_zeros(argument: object) -> bool:
    """Whether Qwen leaves out this argument of its language model where there are no pictures."""
    return argument in ("visual_pos_masks", "deepstack_visual_embeds")


def _placeholder(model: nn.Module, kind: str) -> int | None:
    tokens = (getattr(getattr(module, "config", None), f"{kind}_token_id", None) for module in model.modules())
    return next((token for token in tokens if isinstance(token, int)), None)


def _spans(is_placeholder: torch.Tensor, group: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor] | None:
    """Some inputs have an entry for each picture. Others have one for each patch, which a table of sizes counts."""
    pictures = min(map(len, group.values()))
    tables = (t for t in group.values() if len(t) == pictures and t.ndim <= 2 and t.dtype in (torch.int32, torch.int64))
    sizes = [(table.cpu()[:, None] if table.ndim == 1 else table.cpu()).prod(1) for table in tables]
    sizes.append(torch.ones(pictures, dtype=torch.long, device="cpu"))

    has_rows = "image_sizes" not in group and "pixel_values" in group and group["pixel_values"].ndim > 4
    if has_rows and pictures == len(is_placeholder):
        of_rows = _spans_of_padded(is_placeholder, group["pixel_values"])
        return {name: of_rows.clone() for name in group}
    if (bounds := next(_pictures_before_rows(is_placeholder, sizes), None)) is None:
        return None

    spans = {}
    for name, tensor in group.items():
        if (entries := next((each for each in sizes[::-1] if each.sum() == len(tensor)), None)) is None:
            return None
        spans[name] = _running_sums(entries)[bounds].unfold(0, 2, 1).contiguous()
    return spans


def _spans_of_padded(is_placeholder: torch.Tensor, pixels: torch.Tensor) -> torch.Tensor:
    """Each row is padded with zeros to as many pictures. Idefics3 raises if it gets padding alone, so a row that has
    nothing else has no entry. Mllama's pixels have tiles too, and it attends to them row by row.
    """
    has_entry = [pixels.ndim > 5 or bool(text.any() or own.any()) for text, own in zip(is_placeholder, pixels)]
    return torch.tensor([[row, row + kept] for row, kept in enumerate(has_entry)], device="cpu")


def _pictures_before_rows(is_placeholder: torch.Tensor, sizes: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    """And then the number of them all. Each is one run of placeholders, or has them in proportion to its size."""
    begins_run = is_placeholder & ~nn.functional.pad(is_placeholder, [1, 0])[:, :-1]
    if begins_run.sum() == len(sizes[0]):
        yield _running_sums(begins_run.sum(1))
    tokens = _running_sums(is_placeholder.sum(1))
    for size in map(_running_sums, sizes if tokens[-1] else ()):
        of_rows, of_pictures = tokens * size[-1], size * tokens[-1]
        if torch.isin(of_rows, of_pictures).all():
            yield torch.searchsorted(of_pictures, of_rows)


def _running_sums(counts: torch.Tensor) -> torch.Tensor:
    """From 0 to the total."""
    return nn.functional.pad(counts.cumsum(0), [1, 0])
