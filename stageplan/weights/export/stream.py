"""Divides an export into bundles: the few tensors that are made whole at a time, on every rank."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from stageplan.errors import InputError
from stageplan.runtime.state.state_dict import ALL_ROWS, ModelState
from stageplan.weights.conversions import as_published, converted_keys
from stageplan.weights.export.contents import (
    adapter_names,
    adapter_prefix,
    exported_keys,
    has_adapter,
    is_complete,
    resized_embeddings,
    trained_base,
)
from stageplan.weights.export.lora import Source, base_of, merged_sources, read_merged

Tensors = dict[str, torch.Tensor]
Bundle = tuple[str, Callable[[], Tensors]]
"""Its first key, and what makes its tensors. Every rank calls that."""
Read = Callable[[str, slice], torch.Tensor]

_PARTS_OF_A_STACK = 4
"""A stack of experts is made whole in parts, since taking it apart may copy it."""


def bundles(state: ModelState, dtype: torch.dtype | None, merged: bool) -> list[Bundle]:
    """Every rank calls this."""
    job = state.mesh.job
    resized = job.from_first_rank(lambda: resized_embeddings(state)) if has_adapter(state.model) else []
    return job.together(lambda: _bundles(state, dtype, merged, resized))


def _bundles(state: ModelState, dtype: torch.dtype | None, merged: bool, resized: list[str]) -> list[Bundle]:
    model = state.model
    if merged and hasattr(model, "peft_config"):
        sources = merged_sources(state, model := base_of(model))
        firsts = {source: key for key, source in reversed(sources.items())}
        keys = exported_keys(model, {key: firsts[source] for key, source in sources.items()})
    elif has_adapter(model):
        return _of_adapter(state, dtype, resized)
    else:
        keys = exported_keys(model, state.keys)
        sources = {key: Source(name) for key, name in keys.items()}
    empty = {key: _empty(state, sources[key].name) for key in keys}
    return list(of_model(model, empty, lambda key, rows: read_merged(state, sources[key], dtype, rows)))


def one_by_one(made: Iterable[Tensors]) -> Iterator[tuple[str, torch.Tensor]]:
    """Each with memory of its own, so that one which is kept does not keep its bundle."""
    for tensors in made:
        for key in list(tensors):
            yield key, _alone(tensors.pop(key))


def _alone(tensor: torch.Tensor) -> torch.Tensor:
    is_alone = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
    return tensor if is_alone else tensor.clone(memory_format=torch.contiguous_format)


def _empty(state: ModelState, name: str) -> torch.Tensor:
    return torch.empty(state.shape_of(name), dtype=state.tensors[name].dtype, device="meta")


def of_model(model: nn.Module, empty: Tensors, read: Read) -> Iterator[Bundle]:
    """`empty` has a meta tensor of its own for each key, and `read` gives some rows of its values."""
    published = as_published(model, dict(empty))
    all_shapes = {(key, tensor.shape) for key, tensor in published.items()}
    renamed = {id(tensor): key for key, tensor in published.items()}
    is_converted = any(id(tensor) not in renamed for tensor in empty.values())
    stacks = {key: way.sources for key, way in converted_keys(model, published) if way.is_stack} if is_converted else {}

    def as_it_is(key: str) -> Tensors:
        return {renamed[id(empty[key])]: read(key, ALL_ROWS)}

    def converted(keys: list[str]) -> Tensors:
        return as_published(model, {key: read(key, ALL_ROWS) for key in keys})

    def experts(key: str, rows: slice) -> Tensors:
        made = as_published(model, {key: read(key, rows)})  # it numbers them from 0
        return {right: made[found] for names in stacks[key].values() for found, right in zip(names, names[rows])}

    waiting: Tensors = {}
    for key, tensor in empty.items():
        if id(tensor) in renamed:
            yield key, functools.partial(as_it_is, key)
        elif key in stacks and all(len(names) == len(tensor) for names in stacks[key].values()):
            size = -(-len(tensor) // _PARTS_OF_A_STACK)
            for start in range(0, len(tensor), size):
                yield key, functools.partial(experts, key, slice(start, start + size))
        elif is_complete(model, waiting := waiting | {key: tensor}, all_shapes):
            yield key, functools.partial(converted, list(waiting))
            waiting = {}
    if waiting:
        yield next(iter(waiting)), functools.partial(converted, list(waiting))


def _of_adapter(state: ModelState, dtype: torch.dtype | None, resized: list[str]) -> list[Bundle]:
    model: Any = state.model
    names = dict.fromkeys([*adapter_names(state), *resized])
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(active) != 1:
        raise InputError(f"The model has the active adapters {active}, and one is streamed. Or pass merged=True.")

    def as_saved(whole: Mapping[str, torch.Tensor]) -> Tensors:
        from peft import get_peft_model_state_dict

        tensors = {key: whole.get(name, state.tensors[name]) for key, name in state.keys.items()}
        with state.holding(state.tensors | dict(whole)), torch.no_grad():
            saved = get_peft_model_state_dict(model, tensors, active[0], save_embedding_layers=bool(resized))
        base = {key: whole.get(name, state.tensors[name]) for key, name in trained_base(state).items()}
        return base | {adapter_prefix(model) + key: tensor for key, tensor in saved.items()}

    def as_it_is(key: str, name: str) -> Tensors:
        return {key: state.on_every_rank(name, dtype)}

    def all_at_once() -> Tensors:
        saved = as_saved({name: state.on_every_rank(name) for name in names})
        device = state.mesh.job.device
        return {key: each.to(device, state.cast_dtype(key, each, dtype), copy=True) for key, each in saved.items()}

    if not model.peft_config[active[0]].is_prompt_learning:  # peft runs a prompt encoder, to save what it gives
        known, saved = {id(tensor): name for name, tensor in state.tensors.items()}, as_saved({})
        if all(id(tensor) in known for tensor in saved.values()):
            return [(key, functools.partial(as_it_is, key, known[id(tensor)])) for key, tensor in saved.items()]
    return [(active[0], all_at_once)]
