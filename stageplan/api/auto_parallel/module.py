"""The module that `auto_parallel` returns."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from stageplan.api.auto_parallel.axes import Axes, Placements
from stageplan.api.auto_parallel.calls import Calls
from stageplan.api.auto_parallel.meta_copy import MetaCopy, copy_with
from stageplan.errors import InputError
from stageplan.modules import named_tensors
from stageplan.runtime.distributed.hosts import is_fake
from stageplan.torch_internals import own_tensors, share_members


def distributed_copy(model: nn.Module, axes: Axes, placements: Mapping[str, Placements]) -> nn.Module:
    """A copy whose parameters are DTensors. Values are those of the mesh's first rank, and meta tensors stay so."""

    def distribute(tensor: torch.Tensor, placements: Placements) -> Any:
        first_rank = None if is_fake() else 0
        return distribute_tensor(tensor.detach().clone(), axes.mesh, placements, src_data_rank=first_rank)

    everywhere = axes.placements(Replicate(), Replicate())
    copies = {buffer: distribute(buffer, everywhere).to_local() for buffer in model.buffers()}
    for name, parameter in model.named_parameters():
        copies[parameter] = nn.Parameter(distribute(parameter, placements[name]), parameter.requires_grad)
    return copy_with(model, copies)


class ShardedModule(nn.Module):
    """Has the model's own submodules, parameters and attributes, and runs its plan in place of its `forward`."""

    def __init__(self, model: nn.Module, calls: Calls, meta_copy: MetaCopy) -> None:
        super().__init__()
        vars(self).update(_model=model, _calls=calls, _meta_copy=meta_copy)
        del vars(self)["training"]
        share_members(self, model)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_model"), name)

    def __setattr__(self, name: str, item: Any) -> None:
        if name in vars(self) or hasattr(type(self), name):
            super().__setattr__(name, item)
        else:
            setattr(self._model, name, item)

    def __getitem__(self, index: Any) -> Any:
        return self._model[index]

    def train(self, mode: bool = True) -> "ShardedModule":
        self._model.train(mode)
        return self

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if args and kwargs:
            raise InputError("Pass the inputs all by position or all by name, as the sample inputs were passed.")
        # Inference mode becomes `no_grad`: what a call lowers serves later ones, and DTensor fails in it on torch 2.11.
        has_gradients = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
            return self._calls(kwargs or args)

    def to_empty(self, *, device: Any, recurse: bool = True) -> "ShardedModule":
        """Buffers that no state dict will fill get their first values again, and shared ones stay shared."""
        firsts = {buffer: name for name, buffer in self.named_buffers()}
        first_names = {name: firsts[buffer] for name, buffer in self.named_buffers(remove_duplicate=False)}
        super().to_empty(device=device, recurse=recurse)
        buffers = dict(self.named_buffers(remove_duplicate=False))
        for name, value in self._meta_copy.transient_buffers().items():
            if value is None:
                warnings.warn(f"The buffer {name} is empty, and is in no state dict. Set it yourself.", stacklevel=2)
                if buffers[name].is_floating_point():  # or leftover memory could pass for values
                    buffers[name].fill_(torch.nan)
            else:
                buffers[name] = value.to(device, copy=True)
        for name, first in first_names.items():
            path, _, own = name.rpartition(".")
            own_tensors(self._model.get_submodule(path))[1][own] = buffers[first]
        return self

    @torch.no_grad()
    def init_weights(self, *args: Any, **kwargs: Any) -> None:
        """Run the model's own initialiser on whole tensors. On the shards it could draw the same numbers for each."""
        tensors = named_tensors(self._model)
        for name, whole in self._meta_copy.initial_values(*args, **kwargs):
            if whole is None:
                warnings.warn(f"The model's initialiser does not set all of {name}. Set it yourself.", stacklevel=3)
            elif isinstance(tensor := tensors[name], DTensor):
                tensor.copy_(distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None))
            else:
                tensor.copy_(whole)
