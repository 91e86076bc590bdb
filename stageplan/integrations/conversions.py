"""Between a model's own tensors and those in its published files, which transformers may rename, join or split.

The conversions are transformers' own, so they follow the installed release.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from stageplan.integrations.names import is_pretrained

Read = Callable[[str], torch.Tensor]


@dataclass(frozen=True)
class FromStored:
    """Makes one of the model's tensors from the file's."""

    join: Callable[[Mapping[Any, Sequence[str]], Read], torch.Tensor]
    sources: Mapping[Any, Sequence[str]]
    """The stored keys that each of the conversion's patterns matches, in their order."""
    is_stack: bool = False
    """Whether index `n` of dimension 0 is made from each pattern's key `n` alone."""

    def __call__(self, read: Read) -> torch.Tensor:
        return self.join(self.sources, read)

    def only(self, rows: slice) -> "FromStored | None":
        """One that makes just these rows, from fewer keys. None if it takes all keys to make them."""
        sources = {pattern: keys[rows] for pattern, keys in self.sources.items()}
        return replace(self, sources=sources) if self.is_stack and all(sources.values()) else None


def converted_keys(model: nn.Module, keys: Iterable[str]) -> Iterator[tuple[str, FromStored]]:
    """Today's keys, each with what makes its tensor."""
    pretrained = next(filter(is_pretrained, model.modules()), None)
    if pretrained is None:
        return
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    transforms = get_model_conversion_mapping(pretrained)
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    renamings = [transform for transform in transforms if transform not in converters]
    sources: dict[str, dict[Any, list[str]]] = {}
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters)
        sources.setdefault(name, {}).setdefault(pattern, []).append(key)

    def convert(
        name: str, converter: Any, target: str, stored: Mapping[Any, Sequence[str]], read: Read
    ) -> torch.Tensor:
        converter = copy.deepcopy(converter)
        for pattern, matches in stored.items():
            for key in matches:
                converter.add_tensor(name, key, pattern, partial(read, key))
        result = converter.convert(name, model=pretrained, config=pretrained.config)[target]
        return result[0] if isinstance(result, list) else result

    for name, stored in sources.items():
        if (pattern := next(iter(stored))) is None:
            yield name, FromStored(_renamed, stored)
            continue
        converter = next(converter for converter in converters if pattern in converter.source_patterns)
        is_stack = _stacks(converter.operations) and len(set(map(len, stored.values()))) == 1
        for target_pattern in converter.target_patterns:
            target = name.replace(converter.target_patterns[0], target_pattern)
            yield target, FromStored(partial(convert, name, converter, target), stored, is_stack)


def as_published(model: nn.Module, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Some of a model's state dict, as transformers' own `save_pretrained` writes it, and as other programs read it."""
    if not is_pretrained(model):
        return tensors
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, tensors)


def _renamed(stored: Mapping[Any, Sequence[str]], read: Read) -> torch.Tensor:
    return read(stored[None][0])


def _stacks(operations: Sequence[Any]) -> bool:
    """Whether they stack their tensors along dimension 0, and then leave that dimension alone.

    Shapes cannot tell: an operation may reorder the stack, or swap it with a dimension of the same size.
    """
    from transformers.core_model_loading import Chunk, Concatenate, MergeModulelist, Transpose

    def keeps_stack(operation: Any) -> bool:
        if type(operation) is Transpose:  # with `check_dims`, what it does depends on the stack's size
            return min(operation.dim0, operation.dim1) > 0 and not getattr(operation, "check_dims", False)
        return type(operation) in (Chunk, Concatenate) and operation.dim > 0

    first, *others = operations
    return type(first) is MergeModulelist and first.dim == 0 and all(map(keeps_stack, others))
