"""The parameters that one rank holds: DTensors at rest, and plain local tensors while a block runs.

Under ZeRO-1 and ZeRO-3 each block's parameters are one FSDP unit. Otherwise they are simply held, and their gradients
are summed once a step (`stageplan.runtime.gradients`).
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from stageplan.graph.fused import FusedOrder
from stageplan.graph.task import Task
from stageplan.lower.conversions import Axis, Conversion
from stageplan.lower.program import Program
from stageplan.lower.stage import Body, Tensors
from stageplan.runtime.mesh import Mesh
from stageplan.sharding.types import Move, Part, SplitDim
from stageplan.torch_internals import not_a_view, storage_id


@dataclasses.dataclass(frozen=True)
class Held:
    """One parameter on this rank."""

    parameter: Any
    """A DTensor with the whole shape."""
    window: tuple[slice, ...]
    """Which elements of the whole, in its held order, this rank has."""
    splits: tuple[tuple[Axis, SplitDim], ...]
    """How the whole was cut down to that, first along the model axis and then along the data axis."""
    order: FusedOrder | None
    compute_dtype: torch.dtype
    gradient_dtype: torch.dtype
    unit: "Unit | None"

    def shard_of(self, whole: torch.Tensor) -> torch.Tensor:
        """This rank's part of a tensor with the parameter's shape and the model's own order."""
        return (self.order.held(whole) if self.order else whole)[self.window]

    def whole(self, tensor: Any) -> torch.Tensor:
        """The parameter, or a tensor laid out like it, in the model's own order. All the stage's ranks call this."""
        whole = self.gathered(tensor)
        return self.order.original(whole) if self.order else whole

    def gathered(self, tensor: Any) -> torch.Tensor:
        whole = local(tensor).detach()
        for axis, cut in reversed(self.splits):
            whole = Conversion.of((Move.ALL_GATHER, Move.NOTHING), axis, cut, None)(whole)
        return whole

    def like(self, shard: torch.Tensor) -> DTensor:
        """A DTensor that is laid out like the parameter, on the parameter's device."""
        spec = self.parameter
        return DTensor.from_local(shard, spec.device_mesh, spec.placements, shape=spec.shape, stride=spec.stride())


def local(tensor: Any) -> torch.Tensor:
    """The memory of a DTensor's shard, outside autograd."""
    with torch.no_grad():
        return tensor.to_local()


class Unit(nn.Module):
    """Parameters that FSDP gathers together. It knows nothing of graphs, so all of a model's graphs share it."""

    def __init__(self, parameters: Mapping[str, nn.Parameter]) -> None:
        super().__init__()
        self.slots = {name: f"p{at}" for at, name in enumerate(parameters)}
        for name, slot in self.slots.items():
            self.register_parameter(slot, parameters[name])

    def forward(self, body: Body, *inputs: torch.Tensor) -> Tensors:
        slots = ((name, getattr(self, slot)) for name, slot in self.slots.items())
        gathered = {name: p.to_local() if isinstance(p, DTensor) else p for name, p in slots}
        outputs = body(gathered, *inputs)
        # FSDP frees the gathered parameters, and with them any output that is a view of one.
        freed = set(map(storage_id, gathered.values()))
        return tuple(output.clone() if storage_id(output) in freed else not_a_view(output) for output in outputs)


class StageModule(nn.Module):
    """The module that the pipelining engine calls, and the root of the stage's FSDP units."""

    run: Callable[..., Tensors]
    """Set for the length of a call."""

    def __init__(self, units: Sequence[Unit]) -> None:
        super().__init__()
        self.units = nn.ModuleList(units)

    def forward(self, *received: torch.Tensor) -> Tensors:
        return tuple(map(not_a_view, self.run(*received)))  # FSDP warns of views, lest they be written in place


class Parameters:
    """Allocates the rank's shards, without values."""

    def __init__(self, task: Task, program: Program, mesh: Mesh) -> None:
        self._task, self._mesh = task, mesh
        self._zero = mesh.plan.layout.zero if mesh.data.ranks > 1 else 0
        self._originals = {name: p for name, p in task.model.named_parameters() if name in mesh.stage.parameters}
        self.working: dict[str, torch.Tensor] = {}
        """During a call: the tensors that blocks get. A unit's are here only while it is gathered."""

        groups = self._groups(program)
        units = {key: Unit({name: self._on_model_axis(name) for name in names}) for key, names in groups.items()}
        self.module = StageModule(list(units.values()))
        for (block, _), unit in units.items():
            self._shard(unit, reshard_after_forward=self._zero == 3 and block is not None)
        if units:
            self._shard(self.module, reshard_after_forward=False)
            self.module.to_empty(device=mesh.job.device)
        # Under ZeRO-1 with mixed precision, FSDP's reduction fails on a unit that no block has ever asked for.
        self._never_gathered: list[Any] = list(units.values()) if self._zero == 1 else []
        unit_of = {name: unit for unit in units.values() for name in unit.slots}
        self.held = {name: self._hold(name, unit_of.get(name), program) for name in self._originals}

    def _groups(self, program: Program) -> dict[tuple[object, torch.dtype], list[str]]:
        """The FSDP units, by block and dtype. Parameters that several blocks use are one, under the block None."""
        groups: dict[tuple[object, torch.dtype], list[str]] = defaultdict(list)
        users: dict[Any, list[int]] = defaultdict(list)
        for at, placed in enumerate(program.stages[self._mesh.stage_number]):
            for value in placed.block.inputs:
                users[value].append(at)
        for name, original in self._originals.items():
            blocks = users[program.graph.parameters[name]] or [-1]
            if self._zero and original.ndim and original.is_floating_point():  # FSDP takes no others
                groups[blocks[0] if len(blocks) == 1 else None, original.dtype].append(name)
        return groups

    def _placement(self, name: str) -> Placement:
        dim = self._mesh.stage.parameters[name]
        return Replicate() if dim is None else Shard(dim)

    def _model_window(self, name: str) -> list[slice]:
        window, dim = [slice(0, size) for size in self._originals[name].shape], self._mesh.stage.parameters[name]
        if dim is not None:
            part = Part.of(window[dim].stop, self._mesh.model.ranks, self._mesh.model.rank)
            window[dim] = slice(part.start, part.stop)
        return window

    def _empty(self, name: str, device: torch.device | str, mesh: Any, placements: Sequence[Placement]) -> nn.Parameter:
        original = self._originals[name]
        shard = torch.empty([s.stop - s.start for s in self._model_window(name)], dtype=original.dtype, device=device)
        if mesh is not None:
            stride = torch.empty(original.shape, device="meta").stride()
            shard = DTensor.from_local(shard, mesh, placements, shape=original.shape, stride=stride)
        return nn.Parameter(shard, original.requires_grad)

    def _on_model_axis(self, name: str) -> nn.Parameter:
        mesh = self._mesh.submesh["model"] if self._mesh.model.ranks > 1 else None
        return self._empty(name, "meta", mesh, [self._placement(name)])

    def _shard(self, module: nn.Module, reshard_after_forward: bool) -> None:
        sample = next(module.parameters())
        dtypes = self._task.compute_dtype(sample), self._task.gradient_dtype(sample)
        policy = MixedPrecisionPolicy(*dtypes, cast_forward_inputs=False)  # the graph does its own casting
        mesh = self._mesh.submesh["data"]
        sharded: Any = fully_shard(module, mesh=mesh, reshard_after_forward=reshard_after_forward, mp_policy=policy)
        # The graph weighs each piece of the batch itself, so gradients are summed, not averaged.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)

    def _hold(self, name: str, unit: Unit | None, program: Program) -> Held:
        mesh, original, window = self._mesh, self._originals[name], self._model_window(name)
        dim = mesh.stage.parameters[name]
        splits = [] if dim is None else [(mesh.model, SplitDim(dim, 1, original.shape[dim]))]
        if unit:
            parameter = getattr(unit, unit.slots[name])
            splits.append((mesh.data, SplitDim(0, 1, window[0].stop - window[0].start)))
            part = Part.of(splits[-1][1].extent, mesh.data.ranks, mesh.data.rank)
            window[0] = slice(window[0].start + part.start, window[0].start + part.stop)
        else:
            placements = [Replicate(), self._placement(name)][: mesh.submesh.ndim]
            parameter = self._empty(name, mesh.job.device, mesh.submesh, placements)
        order = program.capture.fused_orders.get(name)
        return Held(
            parameter,
            tuple(window),
            tuple(splits),
            order,
            self._task.compute_dtype(original),
            self._task.gradient_dtype(original),
            unit,
        )

    def assign(self, name: str, whole: torch.Tensor) -> None:
        """Keep this rank's shard of a parameter's values, if it has one."""
        if held := self.held.get(name):
            local(held.parameter).copy_(held.shard_of(whole.detach()))

    def begin_call(self) -> None:
        plain = ((name, held) for name, held in self.held.items() if not held.unit)
        self.working = {name: local(held.parameter).detach().to(held.compute_dtype) for name, held in plain}

    def end_call(self) -> None:
        """Drop every gathered or cast copy, since the optimizer is about to outdate them."""
        self.working = {}
        units: Any = self.module.units
        for unit in units:
            unit.reshard()

    def lend(self, names: Sequence[str], body: Body, *inputs: torch.Tensor) -> Tensors:
        """Call `body(tensors by name, *inputs)` while the named parameters are gathered."""
        while self._never_gathered:
            unit = self._never_gathered.pop()
            unit.unshard()
            unit.reshard()
        # Another graph than the plan's may ask for a unit inside that unit's own call.
        closed = next((unit for name in names if (unit := self.held[name].unit) and name not in self.working), None)
        if closed is None:
            return body(self.working, *inputs)

        def while_gathered(gathered: Mapping[str, torch.Tensor], *inputs: torch.Tensor) -> Tensors:
            self.working.update(gathered)
            outputs = self.lend(names, body, *inputs)
            for name in gathered:
                del self.working[name]
            return outputs

        return closed(while_gathered, *inputs)
