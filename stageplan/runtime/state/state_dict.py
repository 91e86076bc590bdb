"""The model's state under its own names, moved between whole tensors and the ranks' shards."""

import contextlib
import functools
import re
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

ALL_ROWS = slice(None)


def _kept_in_float32(model: nn.Module, dtype: torch.dtype) -> list[str]:
    """Patterns of the keys that transformers loads in float32, when it is asked for `dtype`."""
    lists = {
        torch.bfloat16: ["_keep_in_fp32_modules_strict"],
        torch.float16: ["_keep_in_fp32_modules_strict", "_keep_in_fp32_modules"],
    }
    parts = [module for module in model.modules() if hasattr(type(module), "base_model_prefix")]
    globs = {glob for part in parts for name in lists[dtype] for glob in getattr(part, name, None) or ()}
    return [glob.replace("*", ".*") for glob in globs]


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
        self._in_float32 = {dtype: _kept_in_float32(model, dtype) for dtype in (torch.bfloat16, torch.float16)}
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

    def dtype_of(self, name: str, dtype: torch.dtype | None) -> torch.dtype:
        """In an export in `dtype`. Without one it is the model's own, also where the ranks hold a master weight."""
        return self.cast_dtype(name, self.buffers[name] if name in self.buffers else self.tensors[name], dtype)

    def cast_dtype(self, key: str, tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.dtype:
        """What an export in `dtype` makes of a tensor. Rounding a router's bias, for one, would reroute tokens."""
        if dtype is None or not tensor.is_floating_point():
            return tensor.dtype
        return torch.float32 if any(re.search(each, key) for each in self._in_float32.get(dtype, ())) else dtype

    @functools.cached_property
    def names(self) -> dict[torch.Tensor, str]:
        """The first name of each parameter that the model has in place of its own."""
        return {parameter: name for name, parameter in self.model.named_parameters()}

    def copy_of(self, name: str) -> tuple[int, int]:
        """Which of its submesh's copies of a shard this rank has, and how many there are."""
        mesh, held = self.mesh.of(name), self.parameters.held[name]
        same = mesh.replicas if held.unit else mesh.summed
        if self.mesh.placements[name] is not None:
            return same.rank, same.ranks
        return same.rank * mesh.split.ranks + mesh.split.rank, same.ranks * mesh.split.ranks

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

    def on_first_rank(
        self, names: Iterable[str], dtype: torch.dtype | None = None
    ) -> Iterator[tuple[str, torch.Tensor]]:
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
            kind = self.dtype_of(name, dtype)
            if job.rank == source:
                whole = whole.to("cpu", kind, copy=True, memory_format=torch.contiguous_format)
                if source:
                    dist.send(whole.view(-1).view(torch.uint8), 0, group=job.slow_group)
            elif job.rank == 0:
                whole = torch.empty(self.tensors[name].shape, dtype=kind, device="cpu")
                dist.recv(whole.view(-1).view(torch.uint8), source, group=job.slow_group)
            if job.rank == 0:
                yield name, whole

    def on_every_rank(self, name: str, dtype: torch.dtype | None = None, rows: slice = ALL_ROWS) -> torch.Tensor:
        """A copy of the whole tensor, or of some of its rows, on the rank's device. Every rank calls this.

        One holder of each shard writes it among zeros, and the ranks add up the bytes. That is exact, is one collective
        under any plan, and unlike a gather needs no memory beside the result.
        """
        job, shape = self.mesh.job, self.shape_of(name)
        own = self.buffers[name].detach() if name in self.buffers else self.tensors[name]
        taken = range(shape[0] if shape else 0)[rows]
        whole = torch.zeros(shape and (len(taken), *shape[1:]), dtype=self.dtype_of(name, dtype), device=job.device)
        if name in self.buffers:
            if job.rank == 0:
                whole.copy_(own[rows] if shape else own)
        elif self.mesh.holders[name][0] == self.mesh.submesh and self.copy_of(name)[0] == 0:
            self.parameters.held[name].place(whole, taken.start)
        if whole.numel():
            dist.all_reduce(whole.view(-1).view(torch.uint8 if whole.nbytes % 4 else torch.int32), group=job.world)
        return whole

    def full_state_dict(self) -> dict[str, Any]:
        self.check_keys()
        whole = dict(self.on_first_rank(dict.fromkeys(self.keys.values())))
        if self.mesh.job.rank > 0:
            return {}
        extras = {f"{path}._extra_state".lstrip("."): extra for path, extra in self.extra_states().items()}
        entries = {key: extras.get(key, entry) for key, entry in self._entries.items()}
        return {key: whole[self.keys[key]] if key in self.keys else entry for key, entry in entries.items()}
