"""Which of a model's tensors an export holds."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from stageplan.runtime.state.state_dict import ModelState
from stageplan.weights.conversions import as_published

_SAVES_AN_ADAPTER = ("get_base_model", "_hf_peft_config_loaded")  # peft's wrapper; transformers' add_adapter

Shapes = set[tuple[str, torch.Size]]


def has_adapter(model: nn.Module) -> bool:
    return any(getattr(model, sign, False) for sign in _SAVES_AN_ADAPTER)


def exported_keys(model: nn.Module, keys: Mapping[str, str]) -> dict[str, str]:
    """Of keys and their tensors' first names. A tied tensor stands once if the model's loader ties it again."""
    tied_again = getattr(model, "all_tied_weights_keys", ())
    unsaved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    kept = {key: name for key, name in keys.items() if not (key in tied_again and key != name and name in keys)}
    return {key: name for key, name in kept.items() if key not in unsaved}


def published_shapes(model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> Shapes:
    return {(key, tensor.shape) for key, tensor in as_published(model, dict(tensors)).items()}


def is_complete(model: nn.Module, some: Mapping[str, torch.Tensor], all_shapes: Shapes) -> bool:
    """Tensors that are published as one must be converted together."""
    try:
        return published_shapes(model, some) <= all_shapes
    except (RuntimeError, ValueError, KeyError, IndexError):
        return False


def adapter_names(state: ModelState) -> list[str]:
    """The tensors that belong to an adapter, and any other that is trained. peft picks from them."""
    names = dict.fromkeys(state.keys.values())
    return [name for name in names if _is_of_adapter(state.model, name) or state.tensors[name].requires_grad]


def trained_base(state: ModelState) -> dict[str, str]:
    """The trained weights of an adapter's base, by their keys in its file. peft loads them, but would not save them."""
    names = (name for name in adapter_names(state) if not _is_of_adapter(state.model, name))
    return {adapter_prefix(state.model) + name: name for name in names}


def adapter_prefix(model: nn.Module) -> str:
    """What transformers adds to the keys of an adapter that has no wrapper of peft's."""
    return "" if hasattr(model, "get_base_model") else "base_model.model."


def _is_of_adapter(model: Any, name: str) -> bool:
    return not model.peft_config.keys().isdisjoint(name.split("."))


def resized_embeddings(state: ModelState) -> list[str]:
    """An adapter is of no use without these, if the vocabulary is no longer that of its base's stored config."""
    model: Any = state.model
    try:
        stored = type(model.config).from_pretrained(model.config.name_or_path, local_files_only=True)
    except (AttributeError, OSError, ValueError):  # the base was never stored
        return []
    if len({getattr(config.get_text_config(), "vocab_size", None) for config in (stored, model.config)}) == 1:
        return []
    layers = filter(None, [model.get_input_embeddings(), model.get_output_embeddings()])
    return [state.names[parameter] for layer in layers for parameter in layer.parameters()]
