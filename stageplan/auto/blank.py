"""A copy of the model without its weights, whose own initialisers can run on whole tensors."""

import copy
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import nn

from stageplan.auto.axes import Axes
from stageplan.graph.task import named_tensors
from stageplan.torch_internals import transient_buffers
from stageplan.weights.initialise import initial_values, own_initialiser


class Blank:
    def __init__(self, model: nn.Module, axes: Axes) -> None:
        empty = {id(p): nn.Parameter(p.detach().to("meta"), p.requires_grad) for p in model.parameters()}
        self._model, self._axes = copy.deepcopy(model, empty), axes

    def __deepcopy__(self, copies: dict[int, Any]) -> "Blank":
        return self

    def transient_buffers(self) -> dict[str, torch.Tensor | None]:
        """Those that no state dict holds, such as rotary tables. None for a meta one that nothing sets."""
        model = self._model
        names = {f"{path}.{name}".lstrip(".") for path, own in model.named_modules() for name in transient_buffers(own)}
        buffers: dict[str, Any] = {name: buffer for name, buffer in model.named_buffers() if name in names}
        on_meta = [name for name, buffer in buffers.items() if buffer.is_meta]
        return buffers | dict(initial_values(model, own_initialiser(model), on_meta, 0))

    def initial_values(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.Tensor | None]]:
        """Each whole tensor, the same on every rank, from the model's `init_weights` or else its modules' resets."""
        model = self._model
        initialise = own_initialiser(model)
        if hasattr(model, "init_weights") and not hasattr(model, "_init_weights"):

            def initialise(module: nn.Module) -> None:
                if module is model:
                    cast(Any, model).init_weights(*args, **kwargs)

        seed = self._axes.greatest(int(torch.randint(2**62, (), device="cpu")))
        return initial_values(model, initialise, named_tensors(model), seed)
