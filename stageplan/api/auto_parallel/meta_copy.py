"""A copy of the model without its weights, whose own initialisers can run on whole tensors."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
from torch import nn

from stageplan.api.auto_parallel.axes import Axes
from stageplan.errors import InputError
from stageplan.integrations.pretrained import enclosing_initialisers
from stageplan.modules import copy_attributes, named_tensors, on_meta
from stageplan.torch_internals import transient_buffers
from stageplan.weights.initialise import initial_values, own_initialiser


def copy_with(model: nn.Module, replacements: Mapping[torch.Tensor, torch.Tensor]) -> nn.Module:
    """A deep copy, with the replacements in place of the model's tensors."""
    copies: dict[int, torch.Tensor] = {}
    for module in model.modules():  # torch cannot copy a computed tensor, such as the one that `weight_norm` keeps
        computed = (item for item in vars(module).values() if isinstance(item, torch.Tensor) and item.grad_fn)
        copies |= {id(tensor): tensor.detach() for tensor in computed}
    for tensor, replacement in replacements.items():
        copy_attributes(tensor, replacement)
        copies[id(tensor)] = replacement
    try:
        return copy.deepcopy(model, copies)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            "The model is copied to shard it, and copy.deepcopy fails on it. Remove what it holds besides modules, "
            "tensors and plain values, such as an open file or an object that records its activations."
        ) from error


class MetaCopy:
    def __init__(self, model: nn.Module, axes: Axes) -> None:
        self._model, self._axes = copy_with(model, {p: on_meta(p) for p in model.parameters()}), axes

    def __deepcopy__(self, copies: dict[int, Any]) -> "MetaCopy":
        return self

    def transient_buffers(self) -> dict[str, torch.Tensor | None]:
        """Those that no state dict holds, such as rotary tables. None for a meta one that nothing sets."""
        model, names = self._model, transient_buffers(self._model)
        buffers: dict[str, Any] = {name: buffer for name, buffer in model.named_buffers() if name in names}
        unset = [name for name, buffer in buffers.items() if buffer.is_meta]
        return buffers | dict(initial_values(model, own_initialiser(model), unset, 0))

    def initial_values(self, *args: object, **kwargs: object) -> Iterator[tuple[str, torch.Tensor | None]]:
        """Each whole tensor, the same on every rank, from the model's `init_weights` or else its modules' resets."""
        model = self._model
        initialise = own_initialiser(model)
        if hasattr(model, "init_weights") and model not in enclosing_initialisers(model):

            def initialise(module: nn.Module) -> None:
                if module is model:
                    cast(Any, model).init_weights(*args, **kwargs)

        return initial_values(model, initialise, named_tensors(model), self._axes.draw_seed())
