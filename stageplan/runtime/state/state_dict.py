"""All that a rank holds of a model, under the model's own names, and the way from its shards to whole tensors."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from stageplan.capture.task import Task
from stageplan.errors import InputError
from stageplan.integrations.names import kept_in_float32
from stageplan.integrations.quantised import packings_of
from stageplan.lower.program import Program
from stageplan.modules import holding, named_tensors, on_meta
from stageplan.runtime.distributed.hosts import first_other
from stageplan.runtime.distributed.mesh import Mesh
from stageplan.runtime.state.buffers import Buffers
from stageplan.runtime.state.parameters import Parameters
from stageplan.runtime.state.updates import Updates
from stageplan.torch_internals import EXTRA_STATE_KEY, transient_buffers

ALL_ROWS = slice(None)
Bundle = tuple[str, Callable[[], dict[str, torch.Tensor]]]
"""A few tensors of an export: the first one's key, and what makes them whole. Every rank calls that."""


@dataclass
class RandomState:
    """All that a step's random numbers depend on, and so all of them that a checkpoint needs."""

    seed: int
    steps: int = 0
    calls_since: int = 0
    """Of `evaluate` and `predict`, since the last step. They draw anew each time, and leave the steps' draws alone."""

    def next_call(self, is_step: bool) -> tuple[int, ...]:
        if is_step:
            self.steps, self.calls_since = self.steps + 1, 0
            return self.seed, self.steps - 1, 1
        self.calls_since += 1
        return self.seed, self.steps, 2 * (self.calls_since - 1)


class ModelState:
    def __init__(self, task: Task, program: Program, mesh: Mesh, seed: int) -> None:
        """For a model without released parameters. The shards have no values yet."""
        self.model = model = task.model
        self.mesh, self.random = mesh, RandomState(seed)
        self.parameters, self.buffers = Parameters(task, program, mesh), Buffers(model, mesh.job.device)
        self.updates = Updates(self.parameters.held, model)
        self.tensors = {name: on_meta(tensor) for name, tensor in named_tensors(model).items()}
        """The model's, without values."""
        names = {id(tensor): name for name, tensor in self.tensors.items()}
        with holding(model, {tensor: self.tensors[name] for name, tensor in named_tensors(model).items()}):
            self._entries: dict[str, Any] = model.state_dict(keep_vars=True)
        self.keys = {key: names[id(entry)] for key, entry in self._entries.items() if id(entry) in names}
        """From each key of the model's `state_dict()` to its tensor's first name. Tied tensors have several keys."""
        aliases, transient = model.named_buffers(remove_duplicate=False), transient_buffers(model)
        lasting = {*model.parameters(), *(buffer for name, buffer in aliases if name not in transient)}
        self.lasting_names = [name for name, tensor in named_tensors(model).items() if tensor in lasting]
        """Every parameter and persistent buffer, whatever a hook makes of the model's `state_dict()`."""
        self.packings = packings_of(model)
        self._in_float32 = kept_in_float32(model)
        modules = model.named_modules(remove_duplicate=False)
        self._with_extra = {p: m for p, m in modules if type(m).get_extra_state is not nn.Module.get_extra_state}

    @contextlib.contextmanager
    def holding(self, whole: Mapping[str, torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
        """For a while, the model has these tensors, and meta ones for the rest. Yields its state dict."""
        own, tensors = named_tensors(self.model), self.tensors | dict(whole)
        with holding(self.model, {own[name]: tensor for name, tensor in tensors.items() if name in own}):
            yield {key: tensors[name] for key, name in self.keys.items()}

    def own(self, name: str) -> torch.Tensor:
        """A buffer as it is now, or a meta tensor with a parameter's dtype in the model, not its master weight's."""
        return (self.buffers[name] if name in self.buffers else self.tensors[name]).detach()

    def as_exported(self, name: str) -> torch.Tensor:
        """A meta tensor like what `on_every_rank` gives."""
        packing, own = self.packings.get(name), self.own(name)
        shape, dtype = (packing.unpacked_shape, packing.dtype) if packing else (own.shape, own.dtype)
        return torch.empty(shape, dtype=dtype, device="meta")

    def cast_dtype(self, key: str, tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.dtype:
        """What an export in `dtype` makes of a tensor. Rounding a router's bias, for one, would reroute tokens."""
        if dtype is None or not tensor.is_floating_point():
            return tensor.dtype
        return torch.float32 if any(re.search(each, key) for each in self._in_float32.get(dtype, ())) else dtype

    @functools.cached_property
    def names(self) -> dict[torch.Tensor, str]:
        """The first name of each parameter that the model has in place of its own."""
        return {parameter: name for name, parameter in self.model.named_parameters()}

    def extra_states(self) -> dict[str, Any]:
        return {path: module.get_extra_state() for path, module in self._with_extra.items()}

    def set_extra_states(self, states: Mapping[str, Any]) -> None:
        for path in self._with_extra.keys() & states.keys():
            self._with_extra[path].set_extra_state(states[path])

    def check_can_export(self) -> None:
        """Every rank calls this. The user may have assigned a buffer on some of them."""
        buffers = (name for name in self.lasting_names if name in self.buffers)
        by_rank = self.mesh.job.gather({n: (tuple(self.buffers[n].shape), self.buffers[n].dtype) for n in buffers})
        if other := first_other(by_rank):
            name = next(name for name, form in by_rank[0].items() if form != by_rank[other][name])
            raise InputError(
                f"The buffer {name} is {by_rank[0][name]} on rank 0, and {by_rank[other][name]} on rank {other}. "
                "Change it alike on every rank."
            )
        for key, entry in self._entries.items():  # a hook has run on the meta tensors, so its results have no values
            if key not in self.keys and isinstance(entry, torch.Tensor) and entry.is_meta:
                raise InputError(
                    f"The model's state_dict() computes {key}, which cannot be done from shards. Remove that hook "
                    "before parallelize. save_checkpoint works with it, and keeps this run's weights."
                )

    def on_first_rank(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        """Each tensor, whole and on the CPU. Every rank calls this, and the others get meta tensors."""
        device = "cpu" if self.mesh.job.rank == 0 else "meta"
        return {name: self.on_every_rank(name).to(device) for name in names}

    def on_every_rank(self, name: str, dtype: torch.dtype | None = None, rows: slice = ALL_ROWS) -> torch.Tensor:
        """A copy of the whole tensor, or of some of its rows, on the rank's device. Every rank calls this.

        A quantised weight comes dequantised.
        """
        if not (packing := self.packings.get(name)):
            return self._as_it_rests(name, dtype, rows)
        return packing.unpacked(self._as_it_rests(name, None, ALL_ROWS))[rows].to(dtype)

    def _as_it_rests(self, name: str, dtype: torch.dtype | None, rows: slice) -> torch.Tensor:
        """One holder of each shard writes it among zeros, and the ranks add up the bytes.

        That is exact, is one collective under any plan, and unlike a gather needs no memory beside the result.
        """
        job, own = self.mesh.job, self.own(name)
        first_row = rows.indices(len(own))[0] if own.ndim else 0
        own = own[rows] if own.ndim else own
        whole = torch.zeros(own.shape, dtype=self.cast_dtype(name, own, dtype), device=job.device)
        if name in self.buffers:
            if job.rank == 0:
                whole.copy_(own)
        elif self.parameters.has_first_copy(name):
            self.parameters.held[name].place(whole, first_row)
        if whole.numel():
            dist.all_reduce(whole.view(-1).view(torch.uint8 if whole.nbytes % 4 else torch.int32), group=job.world)
        return whole

    def to_compute_with(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        """A whole parameter on every rank, by the quickest way. It may be the very memory in which that rests."""
        mesh, first = self.mesh, self.mesh.holders[name][0]
        if mesh.submesh == first:
            held = self.parameters.held[name]
            whole = held.whole(held.parameter, dtype).contiguous()
        else:
            whole = torch.empty(self.tensors[name].shape, dtype=dtype, device=mesh.job.device)
        if mesh.schedule.submeshes > 1:
            dist.broadcast(whole, mesh.peer(first), mesh.pipeline_group)
        return whole

    def full_state_dict(self) -> dict[str, Any]:
        self.check_can_export()
        whole = self.on_first_rank(dict.fromkeys(self.keys.values()))
        if self.mesh.job.rank > 0:
            return {}
        extras = {f"{path}.{EXTRA_STATE_KEY}".lstrip("."): extra for path, extra in self.extra_states().items()}
        entries = {key: extras.get(key, entry) for key, entry in self._entries.items()}
        return {key: whole[self.keys[key]] if key in self.keys else entry for key, entry in entries.items()}
