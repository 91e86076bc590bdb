"""The module that `auto_parallel` returns."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from stageplan.api.auto_parallel.axes import Axes, Placements
from stageplan.api.auto_parallel.calls import Calls
from stageplan.errors import InputError
from stageplan.integrations.pretrained import enclosing_initialisers
from stageplan.modules import copy_attributes, named_tensors, on_meta
from stageplan.runtime.distributed.hosts import is_fake
from stageplan.torch_internals import own_tensors, share_members, transient_buffers
from stageplan.weights.initialise import initial_values, own_initialiser


def _copy_with(model: nn.Module, replacements: Mapping[torch.Tensor, torch.Tensor]) -> nn.Module:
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


def distributed_copy(model: nn.Module, axes: Axes, placements: Mapping[str, Placements]) -> nn.Module:
    """A copy whose parameters are DTensors. Values are those of the mesh's first rank, and meta tensors stay so."""

    def distribute(tensor: torch.Tensor, placements: Placements) -> Any:
        first_rank = None if is_fake() else 0
        return distribute_tensor(tensor.detach().clone(), axes.mesh, placements, src_data_rank=first_rank)

    everywhere = axes.placements(Replicate(), Replicate())
    copies = {buffer: distribute(buffer, everywhere).to_local() for buffer in model.buffers()}
    for name, parameter in model.named_parameters():
        copies[parameter] = nn.Parameter(distribute(parameter, placements[name]), parameter.requires_grad)
    return _copy_with(model, copies)


class ShardedModule(nn.Module):
    """Has the model's own submodules, parameters and attributes, and runs its plan in place of its `forward`."""

    def __init__(self, model: nn.Module, calls: Calls, original: nn.Module) -> None:
        super().__init__()
        # The model's own initialisers run on this one, whose tensors are whole.
        meta_copy = _copy_with(original, {parameter: on_meta(parameter) for parameter in original.parameters()})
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
        meta_copy, transient = self._meta_copy, transient_buffers(self._meta_copy)
        values = {name: buffer for name, buffer in meta_copy.named_buffers() if name in transient}
        unset = [name for name, buffer in values.items() if buffer.is_meta]
        values.update(initial_values(meta_copy, own_initialiser(meta_copy), unset, 0))
        for name, value in values.items():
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
        meta_copy, tensors = self._meta_copy, named_tensors(self._model)

        def from_the_top(module: nn.Module) -> None:
            if module is meta_copy:
                self._meta_copy.init_weights(*args, **kwargs)

        has_own = hasattr(meta_copy, "init_weights") and meta_copy not in enclosing_initialisers(meta_copy)
        initialise = from_the_top if has_own else own_initialiser(meta_copy)
        seed = self._calls.signature.axes.draw_seed()
        for name, whole in initial_values(meta_copy, initialise, named_tensors(meta_copy), seed):
            if whole is None:
                warnings.warn(f"The model's initialiser does not set all of {name}. Set it yourself.", stacklevel=3)
            elif isinstance(tensor := tensors[name], DTensor):
                tensor.copy_(distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None))
            else:
                tensor.copy_(whole)
