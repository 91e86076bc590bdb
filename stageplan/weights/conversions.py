"""Between a model's own tensors and those in its published files, which transformers may rename, join or split.

The conversions are transformers' own, so they follow the installed release.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

Read = Callable[[str], torch.Tensor]


def converted_keys(model: nn.Module, keys: Iterable[str]) -> Iterator[tuple[str, Callable[[Read], torch.Tensor]]]:
    """Today's keys, each with a function that makes its tensor from the file's."""
    pretrained = next((module for module in model.modules() if hasattr(type(module), "base_model_prefix")), None)
    if pretrained is None:
        return
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    transforms = get_model_conversion_mapping(pretrained)
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    renamings = [transform for transform in transforms if transform not in converters]
    sources: dict[str, list[tuple[str, Any]]] = {}
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters)
        sources.setdefault(name, []).append((key, pattern))

    def convert(name: str, converter: Any, target: str, read: Read) -> torch.Tensor:
        converter = copy.deepcopy(converter)
        for key, pattern in sources[name]:
            converter.add_tensor(name, key, pattern, partial(read, key))
        result = converter.convert(name, model=pretrained, config=pretrained.config)[target]
        return result[0] if isinstance(result, list) else result

    for name, [(key, pattern), *_] in sources.items():
        if pattern is None:
            yield name, partial(_renamed, key)
            continue
        converter = next(converter for converter in converters if pattern in converter.source_patterns)
        for target_pattern in converter.target_patterns:
            target = name.replace(converter.target_patterns[0], target_pattern)
            yield target, partial(convert, name, converter, target)


def as_published(model: nn.Module, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Some of a model's state dict, as transformers' own `save_pretrained` writes it, and as other programs read it."""
    if not hasattr(type(model), "base_model_prefix"):
        return tensors
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, tensors)


def _renamed(key: str, read: Read) -> torch.Tensor:
    return read(key)
