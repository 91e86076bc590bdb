"""The parameters that one rank holds: DTensors at rest, and plain local tensors while a block runs.

Under ZeRO-1 and above each block's parameters are one FSDP unit. Under ZeRO-3, so are those of each layer
in an eager region. Otherwise they are simply held, and their gradients
are summed once a step (`stageplan.runtime.state.gradients`). They rest in `Task.stored_dtype`, so a master weight is
the only lasting copy of a 16-bit parameter, and is cast when it is gathered.
"""

import dataclasses
import itertools
import math
from collections import ChainMap, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, UnshardHandle, fully_shard
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from stageplan.capture.eager.layers.lending import Loan
from stageplan.capture.task import Task
from stageplan.errors import InputError
from stageplan.ir import Value
from stageplan.lower.program import Program
from stageplan.lower.stage import BlockFunction, Tensors
from stageplan.modules import copy_attributes, on_meta
from stageplan.runtime.distributed.mesh import Mesh
from stageplan.runtime.state.fsdp_units import FsdpRoot, FsdpUnit, fsdp
from stageplan.runtime.state.guard.guard import Guard
from stageplan.runtime.state.sharded import ShardedParameter
from stageplan.sharding.types import ShardRange, SplitDim
from stageplan.torch_internals import local

_BlockAt = tuple[int, int]
"""A stage, and a block within it."""
_UNUSED: _BlockAt = (-1, 0)


class _UnitKey(NamedTuple):
    block: _BlockAt | None
    """None for the parameters that several blocks use."""
    layer: float
    """Of an eager region in that block. It is infinite for the block's own, which its backward gathers first."""
    stored: torch.dtype
    computed: torch.dtype
    is_divided: bool


class Placeholder(nn.Parameter):
    """It is no part of the model."""


class Parameters:
    """Allocates the rank's shards, without values."""

    def __init__(self, task: Task, program: Program, mesh: Mesh) -> None:
        self._task, self._mesh, self.device = task, mesh, mesh.job.device
        self._originals = {name: on_meta(p) for name, p in task.model.named_parameters() if name in mesh.placements}
        self.working: dict[str, torch.Tensor] = {}
        """During a call: the tensors that blocks get. A unit's are here only while it is gathered."""
        self.whole: dict[str, torch.Tensor] = {}
        """During a call: in place of those, the parameters that are gathered over both axes for all of it."""
        self.defers_sums, self.unsummed = False, set[str]()
        """Whether a step leaves its sums over the data axis to a later one, and the gradients that still wait."""
        self.has_narrow_sums = any(
            task.gradient_dtype(p).itemsize < task.stored_dtype(p).itemsize for p in task.model.parameters()
        )
        """Those cannot wait. It is the same on every stage, since stages that share a weight must agree."""
        self.unloaded: set[str] = set()
        """The parameters of any stage that have no values until a checkpoint is loaded."""
        self._gathers: list[UnshardHandle | None] = []
        self._has_gathered = self._is_in_call = False

        self._zero = mesh.dense.zero
        self._stacks = {program.graph.parameter_names[value] for value in program.graph.divided}
        units = {
            key: FsdpUnit({name: self._on_split_axis(name) for name in names})
            for key, names in self._groups(program).items()
        }
        self._units = list(units.values())
        self.root = FsdpRoot(self._units)
        # Under 1F1B the last block's backward follows its forward at once, and would have to wait for its weights.
        last = (len(program.stages) - 1, len(program.stages[-1]) - 1) if mesh.schedule.name == "1f1b" else None
        self._of_layers = {unit for key, unit in units.items() if key.layer < math.inf}
        by_block: dict[tuple[int, int, float], list[FsdpUnit]] = defaultdict(list)
        for key, unit in units.items():
            reshards = unit in self._of_layers or (self._zero == 3 and key.block not in (None, last))
            self._shard(unit, unit.attributes, reshard_after_forward=reshards)
            by_block[(*(key.block or _UNUSED), key.layer)].append(unit)
        if units:
            self._shard(self.root, {}, reshard_after_forward=False)
            self.root.to_empty(device="cpu" if mesh.offloads_state else mesh.job.device)
            fsdp(self.root).set_reshard_after_backward(self._zero == 3)
        self._following: dict[FsdpUnit, list[FsdpUnit]] = {}
        """What to fetch during a unit's forward. FSDP counts on a host that runs ahead, and experts, offloading
        or an eager region make it wait."""
        # FSDP's own guess at the next unit, from the order of forward passes, is wrong when microbatches interleave.
        for earlier, later in itertools.pairwise(sorted(by_block)):
            if earlier[0] == later[0]:
                for unit in by_block[later]:
                    fsdp(unit).set_modules_to_backward_prefetch(list(map(fsdp, by_block[earlier])))
                if ((mesh.experts or mesh.offloads_state) and self._zero == 3) or later[2] < math.inf:
                    self._following |= dict.fromkeys(by_block[earlier], by_block[later])
        unit_of = {name: unit for unit in self._units for name in unit.attributes}
        self.held = {name: self._hold(name, unit_of.get(name), program) for name in self._originals}
        self.guard = Guard(self.held, mesh.job.ranks, is_pipeline=mesh.schedule.submeshes > 1)
        self.placeholder = None
        """For a rank that trains nothing, since torch's optimizers and its `GradScaler` want a parameter."""
        if not any(original.requires_grad for original in self._originals.values()):
            self.placeholder = Placeholder(torch.zeros(1, 1, device=mesh.job.device))

    def _groups(self, program: Program) -> dict[_UnitKey, list[str]]:
        """The parameters of each FSDP unit."""
        groups: dict[_UnitKey, list[str]] = defaultdict(list)
        users: dict[Value, list[_BlockAt]] = defaultdict(list)
        for stage in self._mesh.stages:
            for at, placed in enumerate(program.stages[stage]):
                for value in placed.block.inputs:
                    users[value].append((stage, at))
        for name, original in self._originals.items():
            places = users[program.graph.parameters[name]] or [_UNUSED]
            is_packed = name in self._mesh.plan.subject.quantised
            if self._mesh.of(name).zero and original.ndim and (original.is_floating_point() or is_packed):
                place = places[0] if len(places) == 1 else None
                stored, computed = self._task.stored_dtype(original), self._task.compute_dtype(original)
                lent = program.graph.lent.get(program.graph.parameters[name]) if self._zero == 3 else None
                groups[
                    _UnitKey(place, lent.layer if lent else math.inf, stored, computed, name in self._mesh.divided)
                ].append(name)
        return groups

    def _placement(self, name: str) -> Placement:
        dim = self._mesh.placements[name]
        return Replicate() if dim is None else Shard(dim)

    def _split_window(self, name: str) -> list[slice]:
        window, dim = [slice(0, size) for size in self._originals[name].shape], self._mesh.placements[name]
        if dim is not None:
            axis = self._mesh.of(name).split
            part = ShardRange.of(window[dim].stop, axis.ranks, axis.rank)
            window[dim] = slice(part.start, part.stop)
        return window

    def _empty(
        self, name: str, device: torch.device | str, mesh: DeviceMesh | None, placements: Sequence[Placement]
    ) -> nn.Parameter:
        original = self._originals[name]
        shape = [each.stop - each.start for each in self._split_window(name)]
        shard = torch.empty(shape, dtype=self._task.stored_dtype(original), device=device)
        if mesh is not None:
            stride = torch.empty(original.shape, device="meta").stride()
            shard = DTensor.from_local(shard, mesh, placements, shape=original.shape, stride=stride)
        return nn.Parameter(shard, original.requires_grad)

    def _on_split_axis(self, name: str) -> nn.Parameter:
        mesh = self._mesh.of(name).device_mesh
        axis = mesh[mesh.mesh_dim_names[1]] if mesh.mesh_dim_names and mesh.ndim > 1 else None
        return self._empty(name, "meta", axis, [self._placement(name)])

    def _shard_dim(self, name: str) -> int:
        """FSDP pads dimension 0 to a multiple of its ranks, which may be far more than there are experts."""
        if name not in self._stacks:
            return 0
        sizes = {dim: each.stop - each.start for dim, each in enumerate(self._split_window(name))}
        if name not in self._mesh.divided:  # that one may differ among the ranks of the model axis
            sizes.pop(self._mesh.placements[name] or -1, None)
        return next((dim for dim, size in sizes.items() if size % self._mesh.of(name).shards.ranks == 0), 0)

    def _shard(self, module: nn.Module, attributes: Mapping[str, str], reshard_after_forward: bool) -> None:
        sample = self._originals[next(iter(attributes or self._units[0].attributes))]
        policy = MixedPrecisionPolicy(
            param_dtype=self._task.compute_dtype(sample),
            reduce_dtype=self._task.gradient_dtype(sample),
            cast_forward_inputs=False,  # the graph does its own casting
        )
        dims = {getattr(module, attribute): Shard(self._shard_dim(name)) for name, attribute in attributes.items()}
        fully_shard(
            module,
            mesh=self._mesh.of(next(iter(attributes), "")).device_mesh["data"],
            reshard_after_forward=reshard_after_forward,
            shard_placement_fn=dims.get,
            mp_policy=policy,
            offload_policy=CPUOffloadPolicy(self.device.type == "cuda")
            if self._mesh.offloads_state
            else OffloadPolicy(),
        )
        # The graph weighs each piece of the batch itself, so gradients are summed, not averaged.
        fsdp(module).set_gradient_divide_factor(1.0)
        fsdp(module).set_force_sum_reduction_for_comms(True)

    def _hold(self, name: str, unit: FsdpUnit | None, program: Program) -> ShardedParameter:
        mesh, original, window = self._mesh.of(name), self._originals[name], self._split_window(name)
        dim = self._mesh.placements[name]
        splits = [] if dim is None else [(mesh.split, SplitDim(dim, 1, original.shape[dim]))]
        if unit:
            parameter, dim = getattr(unit, unit.attributes[name]), self._shard_dim(name)
            splits.append((mesh.shards, SplitDim(dim, 1, window[dim].stop - window[dim].start)))
            part = ShardRange.of(splits[-1][1].extent, mesh.shards.ranks, mesh.shards.rank)
            window[dim] = slice(window[dim].start + part.start, window[dim].start + part.stop)
        else:
            placements = [Replicate(), self._placement(name)][: mesh.device_mesh.ndim]
            parameter = self._empty(name, self._mesh.job.device, mesh.device_mesh, placements)
        copy_attributes(original, parameter)
        order = program.capture.fused_orders.get(name)
        return ShardedParameter(
            parameter,
            tuple(window),
            tuple(splits),
            order,
            self._task.compute_dtype(original),
            self._task.gradient_dtype(original),
            unit,
            self.device,
        )

    def assign(self, name: str, values: torch.Tensor) -> None:
        """Keep this rank's shard of a parameter's values, if it has one. They are all, or just its `rows`.

        A master weight starts from what the model's own dtype can hold.
        """
        if held := self.held.get(name):
            local(held.parameter).copy_(held.shard_of(values.detach()).to(self._originals[name].dtype))

    def copy_of(self, name: str) -> tuple[int, int]:
        """Which of its submesh's copies of a shard this rank has, and how many there are."""
        mesh = self._mesh.of(name)
        same = mesh.replicas if self.held[name].unit else mesh.summed
        if self._mesh.placements[name] is not None:
            return same.rank, same.ranks
        return same.rank * mesh.split.ranks + mesh.split.rank, same.ranks * mesh.split.ranks

    def has_first_copy(self, name: str) -> bool:
        """Of any stage's parameter. The ranks for which this holds have each of its elements once."""
        return self._mesh.holders[name][0] == self._mesh.submesh and self.copy_of(name)[0] == 0

    def gradient_shards(self) -> dict[str, torch.Tensor]:
        gradients = {name: held.parameter.grad for name, held in self.held.items()}
        return {name: local(gradient) for name, gradient in gradients.items() if gradient is not None}

    def check_loaded(self) -> None:
        if self.unloaded:
            raise InputError(
                f"{min(self.unloaded)} has no values, since the model gave up its weights in an earlier parallelize. "
                "Load a checkpoint that has them, or give parallelize weights=. To start anew, build the model again."
            )

    def gather_over(self, mesh: Mesh) -> None:
        """From now on, use the groups of an equal mesh to make parameters whole."""
        for name, held in self.held.items():
            old, new = self._mesh.of(name), mesh.of(name)
            splits = tuple((new.split if axis is old.split else new.shards, cut) for axis, cut in held.splits)
            self.held[name] = dataclasses.replace(held, splits=splits)
        self._mesh = mesh

    def free(self) -> None:
        """An optimizer may still hold the parameters."""
        for held in self.held.values():
            held.parameter.grad = None

    @property
    def named(self) -> dict[str, DTensor]:
        return {name: held.parameter for name, held in self.held.items()}

    def begin_call(self, whole: Sequence[str] = (), working: dict[str, torch.Tensor] | None = None) -> None:
        """A call that has kept its graph may not have ended. Its backward passes the `working` that it had."""
        if working is self.working:
            return
        self.end_call()
        held, self._is_in_call = self.held, True
        self.whole = {name: held[name].gathered(held[name].parameter, held[name].compute_dtype) for name in whole}
        plain = ((name, each) for name, each in held.items() if not each.unit)
        self.working = working or {name: local(each.parameter).detach().to(each.compute_dtype) for name, each in plain}
        if self._zero not in (1, 2):
            return
        # All gathers start now, and run while the first microbatch is on its way.
        self._gathers = [fsdp(unit).unshard(async_op=True) for unit in self._units]
        for unit in self._units:
            fsdp(unit).set_requires_gradient_sync(self._zero == 2)
        if not self._has_gathered:  # under mixed precision, FSDP's backward fails on a unit that it has never gathered
            self._finish_gathers()
            self._has_gathered = True

    def _finish_gathers(self) -> None:
        while self._gathers:
            if gather := self._gathers.pop():
                gather.wait()

    def end_call(self) -> None:
        """Drop every gathered or cast copy, since the optimizer is about to outdate them."""
        if not self._is_in_call:
            return
        self.working, self.whole, self._is_in_call = {}, {}, False
        self._finish_gathers()
        for unit in self._units:
            fsdp(unit).reshard()
        if self._mesh.offloads_state and self.device.type != "cpu":  # the host may now write what the copies read
            torch.get_device_module(self.device).current_stream().synchronize()

    def reduce_from_now(self, names: Collection[str]) -> None:
        """Under ZeRO-1, the units with only these parameters reduce their gradients when their next backward ends."""
        for unit in self._units:
            if all(name in names for name in unit.attributes):
                fsdp(unit).set_requires_gradient_sync(True)

    def collect_gradients(self) -> None:
        """Have FSDP widen or reduce the gradients of ZeRO-1, as it does at the end of any backward through its root."""
        if self._units and self._zero == 1:
            with torch.enable_grad():
                token = torch.zeros((), device=self._mesh.job.device, requires_grad=True)
                self.root(lambda: (token.clone(),))[0].backward()

    def is_lent(self, name: str) -> bool:
        """Whether an eager region gathers it, with one of its layers."""
        return self.held[name].unit in self._of_layers

    def loans(self, names: Sequence[str]) -> Mapping[str, Loan]:
        lent = ((name, self.held[name]) for name in names if name not in self.whole and self.is_lent(name))
        return {name: Loan(self, name, held.parameter, held.compute_dtype) for name, held in lent}

    def any_sharer(self, wants: bool) -> bool:
        """It waits for the device."""
        flag = torch.full((1,), int(wants), device=self._mesh.job.device)
        dist.all_reduce(flag, dist.ReduceOp.MAX, self._mesh.dense.shards.group)
        return bool(flag)

    def with_gathered(self, names: Sequence[str], body: BlockFunction, *inputs: torch.Tensor) -> Tensors:
        """Call `body(tensors by name, *inputs)` while the named parameters are gathered."""
        # Another graph than the plan's may ask for a unit inside that unit's own call.
        ready = ChainMap(self.whole, self.working) if self.whole else self.working
        closed = next((unit for name in names if (unit := self.held[name].unit) and name not in ready), None)
        if closed is None:
            return body(ready, *inputs)

        def while_gathered(gathered: Mapping[str, torch.Tensor], *inputs: torch.Tensor) -> Tensors:
            self.working.update(gathered)
            self._gathers += [fsdp(unit).unshard(async_op=True) for unit in self._following.get(closed, ())]
            outputs = self.with_gathered(names, body, *inputs)
            for name in gathered:
                del self.working[name]
            return outputs

        outputs = closed(while_gathered, *inputs)
        if closed in self._of_layers:
            fsdp(closed).reshard()  # FSDP does not while a block is being recomputed
        return outputs
