"""Under which names transformers and peft keep a model's tensors in files, and which of them they treat apart."""

import re
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import nn

T = TypeVar("T")

_PEFT_PARTS = re.compile(r"^base_model\.model\.|(?<=\.)(base_layer|original_module|modules_to_save\.\w+)\.")
_TEXT_PART = re.compile(r"(?<![^.])language_model\.")
_KEPT_IN_FLOAT32 = {
    torch.bfloat16: ["_keep_in_fp32_modules_strict"],
    torch.float16: ["_keep_in_fp32_modules_strict", "_keep_in_fp32_modules"],
}


def is_pretrained(module: nn.Module) -> bool:
    """Whether it is a `PreTrainedModel`, without importing transformers."""
    return hasattr(type(module), "base_model_prefix")


def spellings(model: nn.Module, name: str) -> list[str]:
    """As it is; without a peft wrapper's parts; and as a base model, or one with a head, would save it."""
    prefix, unwrapped = getattr(model, "base_model_prefix", ""), _PEFT_PARTS.sub("", name)
    return [name, unwrapped, unwrapped.removeprefix(f"{prefix}."), f"{prefix}.{unwrapped}"]


def as_language_model(stored: Mapping[str, T]) -> dict[str, T]:
    """The files of a model that also takes pictures or sound, under the keys that its language model has alone."""
    of_text = {_TEXT_PART.sub("", key, 1): each for key, each in stored.items() if _TEXT_PART.search(key)}
    return {key: each for key, each in stored.items() if not _TEXT_PART.search(key)} | of_text


def may_be_missing(model: nn.Module, key: str) -> bool:
    """torch and transformers count these as harmless to leave out of the files."""
    patterns = ["num_batches_tracked$", *(getattr(model, "_keys_to_ignore_on_load_missing", None) or ())]
    return any(re.search(pattern, key) for pattern in patterns)


def exported_keys(model: nn.Module, keys: Mapping[str, str]) -> dict[str, str]:
    """Of keys and their tensors' first names. A tied tensor stands once if the model's loader ties it again."""
    tied_again = getattr(model, "all_tied_weights_keys", ())
    unsaved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    kept = {key: name for key, name in keys.items() if not (key in tied_again and key != name and name in keys)}
    return {key: name for key, name in kept.items() if key not in unsaved}


def kept_in_float32(model: nn.Module) -> dict[torch.dtype, set[str]]:
    """For a dtype, patterns of the keys that transformers loads in float32 when it is asked for that."""
    parts = list(filter(is_pretrained, model.modules()))
    return {
        dtype: {glob.replace("*", ".*") for part in parts for name in lists for glob in getattr(part, name, None) or ()}
        for dtype, lists in _KEPT_IN_FLOAT32.items()
    }
