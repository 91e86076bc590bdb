"""Divides an export into bundles: the few tensors that are made whole at a time, on every rank.

A loop over them holds one tensor while the next is made, so it adds about twice the largest to each rank's memory.
"""

import functools
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import nn

from stageplan.integrations.adapters import Adapter, has_adapter
from stageplan.integrations.conversions import as_published, converted_keys
from stageplan.integrations.lora import Ingredients, can_merge, merged_base, read_merged
from stageplan.integrations.names import exported_keys
from stageplan.runtime.state.state_dict import ALL_ROWS, Bundle, ModelState

Tensors = dict[str, torch.Tensor]

_PARTS_OF_A_STACK = 4
"""A stack of experts is made whole in parts, since taking it apart may copy it."""


def bundles(state: ModelState, dtype: torch.dtype | None, merged: bool) -> list[Bundle]:
    """Every rank calls this."""
    job, merges = state.mesh.job, merged and can_merge(state.model)
    if has_adapter(state.model) and not merges:
        return job.together(functools.partial(Adapter(state).bundles, dtype))

    def of_weights() -> list[Bundle]:
        if merges:
            model, by_key = merged_base(state)
            firsts = {ingredients: key for key, ingredients in reversed(by_key.items())}
            keys = exported_keys(model, {key: firsts[ingredients] for key, ingredients in by_key.items()})
        else:
            model, keys = state.model, exported_keys(state.model, state.keys)
            by_key = {key: Ingredients(name) for key, name in keys.items()}
        empty = {key: state.as_exported(by_key[key].name) for key in keys}
        return list(of_model(model, empty, lambda key, rows: read_merged(state, by_key[key], dtype, rows)))

    return job.together(of_weights)


def one_by_one(made: Iterable[Tensors]) -> Iterator[tuple[str, torch.Tensor]]:
    """Each with memory of its own, so that one which is kept does not keep its bundle."""
    for tensors in made:
        for key in list(tensors):
            yield key, _alone(tensors.pop(key))


def _alone(tensor: torch.Tensor) -> torch.Tensor:
    is_alone = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
    return tensor if is_alone else tensor.clone(memory_format=torch.contiguous_format)


def of_model(model: nn.Module, empty: Tensors, read: Callable[[str, slice], torch.Tensor]) -> Iterator[Bundle]:
    """`empty` has a meta tensor of its own for each key, and `read` gives some rows of its values."""
    published = as_published(model, dict(empty))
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

    def is_complete(some: Tensors) -> bool:
        """Tensors that are published as one must be converted together."""
        try:
            return all(each.shape == published[key].shape for key, each in as_published(model, dict(some)).items())
        except (RuntimeError, ValueError, KeyError, IndexError):
            return False

    waiting: Tensors = {}
    for key, tensor in empty.items():
        if id(tensor) in renamed:
            yield key, functools.partial(as_it_is, key)
        elif key in stacks and all(len(names) == len(tensor) for names in stacks[key].values()):
            size = -(-len(tensor) // _PARTS_OF_A_STACK)
            for start in range(0, len(tensor), size):
                yield key, functools.partial(experts, key, slice(start, start + size))
        else:
            waiting[key] = tensor
            if is_complete(waiting):
                yield key, functools.partial(converted, list(waiting))
                waiting.clear()
    if waiting:
        yield next(iter(waiting)), functools.partial(converted, list(waiting))
