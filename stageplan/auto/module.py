"""The module that `auto_parallel` returns."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import Replicate, distribute_tensor

from stageplan.auto.axes import Axes, Placements
from stageplan.auto.calls import Calls
from stageplan.errors import InputError
from stageplan.runtime.team import is_fake
from stageplan.torch_internals import own_tensors, share_members, transient_buffers
from stageplan.weights.initialise import initial_values, own_initialiser


def distributed_copy(model: nn.Module, axes: Axes, placements: Mapping[str, Placements]) -> nn.Module:
    """A copy whose parameters are DTensors. Values are those of the mesh's first rank, and meta tensors stay so."""

    def distribute(tensor: torch.Tensor, placements: Placements) -> Any:
        first_rank = None if is_fake() else 0
        return distribute_tensor(tensor.detach().clone(), axes.mesh, placements, src_data_rank=first_rank)

    everywhere = axes.placements(Replicate(), Replicate())
    copies = {id(buffer): distribute(buffer, everywhere).to_local() for buffer in model.buffers()}
    for name, parameter in model.named_parameters():
        copies[id(parameter)] = nn.Parameter(distribute(parameter, placements[name]), parameter.requires_grad)
    return copy.deepcopy(model, copies)


def first_values(model: nn.Module) -> dict[str, torch.Tensor | None]:
    """Of the buffers that no state dict holds, such as rotary tables. None for a meta one that nothing sets."""
    names = {f"{path}.{name}".lstrip(".") for path, own in model.named_modules() for name in transient_buffers(own)}
    buffers: dict[str, Any] = {name: buffer for name, buffer in model.named_buffers() if name in names}
    on_meta = [name for name, buffer in buffers.items() if buffer.is_meta]
    return buffers | dict(initial_values(model, own_initialiser(model), on_meta, 0))


class ShardedModule(nn.Module):
    """Has the model's own submodules, parameters and attributes, and runs its plan in place of its `forward`."""

    def __init__(self, model: nn.Module, calls: Calls, first_values: Mapping[str, torch.Tensor | None]) -> None:
        super().__init__()
        vars(self).update(_model=model, _calls=calls, _first_values=first_values, training=model.training)
        share_members(self, model)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_model"), name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if args and kwargs:
            raise InputError("Pass the inputs all by position or all by name, as the sample inputs were passed.")
        self._model.training = self.training
        return self._calls(kwargs or args)

    def to_empty(self, *, device: Any, recurse: bool = True) -> "ShardedModule":
        """Buffers that no state dict will fill get their first values again."""
        super().to_empty(device=device, recurse=recurse)
        for name, value in self._first_values.items():
            if value is None:
                warnings.warn(f"The buffer {name} is empty, and is in no state dict. Set it yourself.", stacklevel=2)
            else:
                path, _, own = name.rpartition(".")
                own_tensors(self._model.get_submodule(path))[1][own] = value.to(device, copy=True)
        return self
