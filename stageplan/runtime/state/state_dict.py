"""The model's state under its own names, moved between whole tensors and the ranks' shards."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from stageplan.capture.task import named_tensors, on_meta, replace_tensors, restoring_tensors
from stageplan.errors import InputError
from stageplan.runtime.distributed.job import Job
from stageplan.runtime.distributed.mesh import Mesh
from stageplan.runtime.state.buffers import Buffers
from stageplan.runtime.state.parameters import Parameters
from stageplan.torch_internals import transient_buffers


def from_first_rank(job: Job, tensors: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    """Rank 0's value of each tensor, one at a time."""
    for name, tensor in tensors.items():
        if job.rank == 0 or job.is_fake:
            copy = tensor.detach().to(job.device).contiguous()
        else:
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=job.device)
        if copy.numel():
            dist.broadcast(copy.view(-1).view(torch.uint8), 0, group=job.world)
        yield name, copy


class ModelState:
    def __init__(self, model: nn.Module, mesh: Mesh, parameters: Parameters, buffers: Buffers) -> None:
        self.model, self.mesh, self.parameters, self.buffers = model, mesh, parameters, buffers
        self.tensors = {name: on_meta(tensor) for name, tensor in named_tensors(model).items()}
        """The model's, without values."""
        names = {id(tensor): name for name, tensor in self.tensors.items()}
        with self.holding(self.tensors):
            self._entries: dict[str, Any] = model.state_dict(keep_vars=True)
        self.keys = {key: names[id(entry)] for key, entry in self._entries.items() if id(entry) in names}
        """From each key of the model's `state_dict()` to its tensor's first name. Tied tensors have several keys."""
        aliases, transient = model.named_buffers(remove_duplicate=False), transient_buffers(model)
        lasting = {*model.parameters(), *(buffer for name, buffer in aliases if name not in transient)}
        self.lasting_names = [name for name, tensor in named_tensors(model).items() if tensor in lasting]
        """Every parameter and persistent buffer, whatever a hook makes of the model's `state_dict()`."""
        modules = model.named_modules(remove_duplicate=False)
        self._with_extra = {p: m for p, m in modules if type(m).get_extra_state is not nn.Module.get_extra_state}

    @contextlib.contextmanager
    def holding(self, tensors: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """For a while, the model has these in place of its own."""
        own = named_tensors(self.model)
        with restoring_tensors(self.model):
            replace_tensors(self.model, {own[name]: tensor for name, tensor in tensors.items() if name in own})
            yield

    def shape_of(self, name: str) -> tuple[int, ...]:
        """The user may have given a buffer another one."""
        return tuple((self.buffers[name] if name in self.buffers else self.tensors[name]).shape)

    def extra_states(self) -> dict[str, Any]:
        return {path: module.get_extra_state() for path, module in self._with_extra.items()}

    def set_extra_states(self, states: Mapping[str, Any]) -> None:
        for path in self._with_extra.keys() & states.keys():
            self._with_extra[path].set_extra_state(states[path])

    def check_keys(self) -> None:
        """A hook of `state_dict()` has run on the meta tensors, so what it computes has no values."""
        for key, entry in self._entries.items():
            if key not in self.keys and isinstance(entry, torch.Tensor) and entry.is_meta:
                raise InputError(
                    f"The model's state_dict() computes {key}, which cannot be done from shards. Remove that hook "
                    "before parallelize. save_checkpoint works with it, and keeps this run's weights."
                )

    def on_first_rank(self, names: Iterable[str]) -> Iterator[tuple[str, torch.Tensor]]:
        """Each tensor, whole and on the CPU, one at a time. Every rank runs through this; only rank 0 gets anything."""
        job = self.mesh.job
        for name in names:
            if name in self.buffers:
                whole, source = self.buffers[name].detach(), 0
            else:
                submesh = self.mesh.holders[name][0]
                source = submesh * self.mesh.width
                if submesh == self.mesh.submesh:
                    held = self.parameters.held[name]
                    whole = held.whole(held.parameter)
            if job.rank == source:
                whole = whole.to("cpu", copy=True, memory_format=torch.contiguous_format)
                if source:
                    dist.send(whole.view(-1).view(torch.uint8), 0, group=job.slow_group)
            elif job.rank == 0:
                whole = torch.empty(self.tensors[name].shape, dtype=self.tensors[name].dtype, device="cpu")
                dist.recv(whole.view(-1).view(torch.uint8), source, group=job.slow_group)
            if job.rank == 0:
                yield name, whole

    def full_state_dict(self) -> dict[str, Any]:
        self.check_keys()
        whole = dict(self.on_first_rank(dict.fromkeys(self.keys.values())))
        if self.mesh.job.rank > 0:
            return {}
        extras = {f"{path}._extra_state".lstrip("."): extra for path, extra in self.extra_states().items()}
        entries = {key: extras.get(key, entry) for key, entry in self._entries.items()}
        return {key: whole[self.keys[key]] if key in self.keys else entry for key, entry in entries.items()}
