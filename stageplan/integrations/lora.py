"""A LoRA model's base weights with the adapter added in, one at a time, and without changing the model."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from stageplan.errors import InputError
from stageplan.integrations.quantised import Packing
from stageplan.modules import named_tensors
from stageplan.runtime.state.state_dict import ModelState
from stageplan.torch_internals import member_tables, own_tensors

_SLABS = 16
"""A product is added in this many parts, so that it is never held whole."""


@dataclass(frozen=True)
class Ingredients:
    """What one exported tensor is made of."""

    name: str
    layers: tuple[Any, ...] = ()
    """peft's layers that change it, outermost first."""
    attribute: str = field(default="", compare=False)
    """Its name in the module that they wrap."""


def can_merge(model: nn.Module) -> bool:
    return hasattr(model, "peft_config")


def merged_base(state: ModelState) -> tuple[nn.Module, dict[str, Ingredients]]:
    """The base model, and the keys that it would have after peft's `merge_and_unload`."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

    model: Any = state.model
    for name, config in model.peft_config.items():
        if (kind := getattr(config.peft_type, "value", config.peft_type)) != "LORA":
            raise InputError(f"merged=True is for LoRA, and the adapter {name!r} is {kind}. Stream it without merged.")
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    lasting = set(state.lasting_names)
    names = {id(tensor): name for name, tensor in named_tensors(state.model).items() if name in lasting}

    def walk(module: Any, prefix: str, layers: tuple[Any, ...]) -> Iterator[tuple[str, Ingredients]]:
        if isinstance(module, ModulesToSaveWrapper):
            copies = [module.modules_to_save[each] for each in module.active_adapters if each in module.modules_to_save]
            yield from walk(copies[0] if copies else module.original_module, prefix, layers)
        elif isinstance(module, TrainableTokensWrapper):
            yield from walk(module.token_adapter, prefix, layers)
        elif isinstance(module, BaseTunerLayer):
            yield from walk(module.base_layer, prefix, (*layers, module))
        else:
            for attribute, tensor in (item for table in own_tensors(module) for item in table.items()):
                if id(tensor) in names:
                    changing = tuple(each for each in layers if getattr(each, "parameter_name", attribute) == attribute)
                    yield prefix + attribute, Ingredients(names[id(tensor)], changing, attribute)
            for name, child in member_tables(module)[2].items():  # `named_children` skips a shared one
                yield from () if child is None else walk(child, f"{prefix}{name}.", ())

    by_key = dict(walk(base, "", ()))
    for key, ingredients in by_key.items():
        for layer in ingredients.layers:
            if isinstance(layer.get_base_layer(), nn.MultiheadAttention):
                raise InputError(f"LoRA on a MultiheadAttention, as at {key}, cannot be merged from shards.")
    return base, by_key


def read_merged(state: ModelState, ingredients: Ingredients, dtype: torch.dtype | None, rows: slice) -> torch.Tensor:
    """Every rank calls this. The sum is taken in the weight's own dtype, as by peft, and then cast."""
    if not ingredients.layers:
        return state.on_every_rank(ingredients.name, dtype, rows)
    with torch.autocast(state.mesh.job.device.type, enabled=False):
        merged = _merged(state, ingredients, rows)
    return merged.to(state.cast_dtype(ingredients.name, merged, dtype))


def _merged(state: ModelState, ingredients: Ingredients, rows: slice) -> torch.Tensor:
    if not all(map(_is_a_product, ingredients.layers)):
        return _merged_by_peft(state, ingredients)[rows]
    merged = state.on_every_rank(ingredients.name, None, rows)
    for layer in ingredients.layers:
        if ingredients.attribute == getattr(layer, "parameter_name", "weight"):
            for adapter in _adapters(layer):
                left, right = _factors(state, layer, adapter, rows)
                _add_product(merged, left, right, layer.scaling[adapter])
    return merged


def _adapters(layer: Any) -> list[str]:
    return [name for name in layer.active_adapters if name in layer.r and name not in layer.merged_adapters]


def _is_a_product(layer: Any) -> bool:
    """Whether all that the layer does to its weight is to add B times A. DoRA, for one, does more."""
    from peft.tuners.lora import layer as kinds

    is_known = type(layer) in (kinds.Linear, kinds.Embedding) or hasattr(layer, "get_delta_factors")
    is_known |= type(layer).__name__ == "Linear4bit"  # peft defines it only where bitsandbytes is installed
    return is_known and not any(name in layer.lora_variant or layer.lora_bias[name] for name in _adapters(layer))


def _factors(state: ModelState, layer: Any, adapter: str, rows: slice) -> tuple[torch.Tensor, torch.Tensor]:
    """Two tensors whose product is shaped like those rows of the weight."""
    is_embedding = adapter in layer.lora_embedding_A
    if is_embedding:
        pair = layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]
    else:
        pair = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
    a, b = (state.on_every_rank(state.names[each]) for each in pair)
    a, b = (each.to(torch.promote_types(each.dtype, torch.float32)) for each in (a, b))
    if hasattr(layer, "parameter_name") and layer.get_param().ndim == 3:
        # peft knows how the experts lie in A and B. It would round them to the dtype of the weight that it finds.
        weight = torch.empty_like(state.tensors[state.names[layer.get_param()]], dtype=a.dtype)
        stand_in = _copy_with(state, layer, {id(pair[0]): a, id(pair[1]): b, id(layer.get_param()): weight})
        left, right, _ = stand_in.get_delta_factors(adapter)
        return left[rows].detach(), right[rows].detach()
    packing = getattr(layer.get_base_layer(), "packing", None)
    is_transposed = packing.is_transposed if isinstance(packing, Packing) else is_embedding or layer.fan_in_fan_out
    left, right = (a.T, b.T) if is_transposed else (b, a)
    return left[rows], right


def _add_product(weight: torch.Tensor, left: torch.Tensor, right: torch.Tensor, scaling: float) -> None:
    size = -(-len(weight) // _SLABS)
    for slab in (slice(start, start + size) for start in range(0, len(weight), size)):
        product = (left[slab] @ (right[slab] if right.ndim == 3 else right)).mul_(scaling)
        weight[slab] += product.to(weight.dtype) if right.ndim == 3 else product


def _merged_by_peft(state: ModelState, ingredients: Ingredients) -> torch.Tensor:
    outermost = ingredients.layers[0]
    whole = {id(each): state.on_every_rank(state.names[each]) for each in outermost.parameters()}

    def merge() -> torch.Tensor:
        layer = _copy_with(state, outermost, whole)
        try:
            while hasattr(layer, "base_layer"):
                layer.merge()
                layer = layer.base_layer
        except (NotImplementedError, ValueError, RuntimeError) as error:
            raise InputError(f"peft cannot merge the adapter into {ingredients.name}: {error}") from error
        return getattr(layer, ingredients.attribute).detach()

    return state.mesh.job.together(merge)


def _copy_with(state: ModelState, layer: nn.Module, values: dict[int, torch.Tensor]) -> Any:
    """A copy of the layer with these values for its parameters, by their ids, and none for the others."""
    others = {id(parameter): state.tensors[name] for parameter, name in state.names.items()}
    return copy.deepcopy(layer, others | {key: nn.Parameter(tensor, False) for key, tensor in values.items()})
