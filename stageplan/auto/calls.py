"""Runs a model's forward pass on one mesh, for the user's own backward to follow."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard

from stageplan.auto.axes import Axes, Placements
from stageplan.auto.lender import Lender
from stageplan.auto.outputs import placed, split_on_model_axis, wanted_placements
from stageplan.capture import Capture, capture
from stageplan.errors import InputError
from stageplan.graph.batch import Batch, take_tensors
from stageplan.graph.ir import Sizes
from stageplan.graph.task import Task
from stageplan.lower.block import Site, lower_whole
from stageplan.lower.draws import Draws, seeded_generator
from stageplan.lower.program import Program
from stageplan.lower.stage import LoweredStage
from stageplan.plan.plan import Plan
from stageplan.planner import Example
from stageplan.runtime.programs import agree_on_graph
from stageplan.runtime.team import is_fake
from stageplan.search.adapt import adapt
from stageplan.sharding.whole_batch import REAL_ROWS

_MOST_SHAPES_KEPT = 64


@dataclass(frozen=True)
class Ends:
    """What the user fixed: how inputs arrive and how outputs leave."""

    axes: Axes
    inputs: Mapping[str, Placements]
    outputs: Any

    def batch(self, inputs: Any, shapes: Mapping[str, Sequence[int]]) -> Batch:
        """The whole batch, on the meta device. An input has rows if it is `Shard(0)` on some mesh dimension."""
        dims = {name: 0 if Shard(0) in placements else None for name, placements in self.inputs.items()}
        tensors, slots, _ = take_tensors(inputs)
        whole = {
            name: torch.empty(tuple(shapes[name]), dtype=t.dtype, device="meta", requires_grad=t.requires_grad)
            for name, t in tensors.items()
        }
        batch = Batch.of(Batch(whole, dims, 0, slots, None).rebuild(whole)[0], None, dims, needs_rows=False)
        if not self.axes.rows_at(batch.rows, self.axes.last):
            raise InputError(f"A batch of {batch.rows} rows leaves a rank of the data axis without any.")
        return batch

    def capture(self, task: Task, batch: Batch) -> Capture:
        """Fused projections keep their order, since the user reads and loads the parameters as they are held."""
        team = self.axes.team
        found = team.together(lambda: capture(task, batch, batch.rows, "call", team.device, fused_orders={}))
        wanted = wanted_placements(found, self.axes, self.outputs)
        found = found.with_split_outputs(split_on_model_axis(found, self.axes, wanted))
        agree_on_graph(team, found)
        if (mixing := found.whole_batch.mixing) and self.axes.dp > 1:
            warnings.warn(
                f"The rows of a batch interact, or may, at {mixing[0].describe()}. Such statistics are taken over each "
                "rank's rows, so results can differ from one process. Replicated inputs keep the batch whole.",
                stacklevel=1,  # so that it shows once, whichever call leads here
            )
        return found


def kind_of_call(model: torch.nn.Module, inputs: Any) -> str:
    """Equal for calls that one graph can serve, if it holds for their sizes."""
    tensors, slots, _ = take_tensors(inputs)
    flags = [module.training for module in model.modules()], [p.requires_grad for p in model.parameters()]
    return repr((slots, flags, [(tensor.ndim, tensor.dtype, tensor.requires_grad) for tensor in tensors.values()]))


class Calls:
    def __init__(self, task: Task, ends: Ends, example: Example, kind: str, plan: Plan) -> None:
        """`kind` is that of the call which `example` is for."""
        self._task, self._ends, self._storage, self._plan = task, ends, example.storage, plan
        self._sample = example.subject.input_shapes
        self._programs: dict[object, list[Program]] = {kind: [Program(example.capture, plan)]}
        self._lowered: dict[object, _Lowered] = {}
        self._last: tuple[object, _Lowered] | None = None
        self._seed, self._count = ends.axes.team.from_first_rank(torch.initial_seed), 0

    def __call__(self, inputs: Any) -> Any:
        axes, kind, tensors = self._ends.axes, kind_of_call(self._task.model, inputs), take_tensors(inputs)[0]
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        has_changed = torch.tensor(int(not self._last or self._last[0] != (kind, shapes)))
        dist.all_reduce(has_changed, group=axes.team.patient)
        if has_changed or not self._last:
            self._last = (kind, shapes), self._find(inputs, kind, self._whole_shapes(kind, shapes))
        self._count += 1
        with seeded_generator(axes.team.device) as generator, torch.autocast(axes.team.device.type, enabled=False):
            return self._last[1](
                tensors, Draws(generator, (self._seed, self._count), tuple(axes.own[dim] for dim in axes.data_dims))
            )

    def _whole_shapes(self, kind: str, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        axes, placements = self._ends.axes, self._ends.inputs
        kinds, every = zip(*axes.team.gather((kind, shapes)))
        if len(set(kinds)) > 1:
            raise InputError("The ranks differ in their inputs' structure or dtypes, or in what trains.")
        sample = self._sample
        if {name: len(shape) for name, shape in shapes.items()} != {name: len(shape) for name, shape in sample.items()}:
            raise InputError(f"The inputs are {shapes}. Pass them as the sample inputs were passed: {sample}.")
        whole = {name: axes.whole_shape([each[name] for each in every], placements[name]) for name in shapes}
        for name, shape in whole.items() if not is_fake() else ():
            if any(
                each[name] != axes.local_shape(shape, placements[name], at) for each, at in zip(every, axes.coordinates)
            ):
                raise InputError(
                    f"The ranks pass the shapes {[each[name] for each in every]} for input {name!r}, which are not "
                    f"the shards of one tensor placed as {placements[name]}. Cut it as torch.chunk does."
                )
        return whole

    def _find(self, inputs: Any, kind: str, shapes: Mapping[str, tuple[int, ...]]) -> "_Lowered":
        key = kind, tuple(shapes.values())
        if key not in self._lowered:
            if len(self._lowered) == _MOST_SHAPES_KEPT:
                del self._lowered[next(iter(self._lowered))]
            batch = self._ends.batch(inputs, shapes)
            self._lowered[key] = _Lowered(self._task, self._ends, batch, *self._program(batch, kind))
        return self._lowered[key]

    def _program(self, batch: Batch, kind: str) -> tuple[Program, Sizes]:
        programs, axes = self._programs.setdefault(kind, []), self._ends.axes
        for program in programs:
            if (sizes := program.capture.sizes_for(batch, batch.rows)) and program.holds_at(sizes):
                return program, sizes
        new = self._ends.capture(self._task, batch)
        if not (program := Program(new, self._plan)).holds_at(new.sizes):
            program = Program(new, axes.team.from_first_rank(lambda: adapt(self._plan, new, self._storage)))
        programs.append(program)
        return program, new.sizes


class _Lowered:
    """A program for inputs of one shape."""

    def __init__(self, task: Task, ends: Ends, batch: Batch, program: Program, sizes: Sizes) -> None:
        self._task, self._ends, self._batch, self._capture, self._sizes = task, ends, batch, program.capture, sizes
        axes, graph, totals = ends.axes, program.graph, program.capture.whole_batch.totals
        self._rows = axes.rows_at(batch.rows, axes.own)
        site = Site(graph, sizes.with_rows(self._rows), axes.team.device, axes.model)
        self._stage = LoweredStage(program, 0, site, (), {})
        self._totals = lower_whole(Site(totals, site.sizes, site.device), totals.outputs)
        self._wanted = wanted_placements(program.capture, axes, ends.outputs)
        self._constants = {value: tensor.to(site.device) for value, tensor in graph.constants.items()}
        ports = (port for block in program.stages[0] for port in block.port_types())
        self._types = {graph.parameter_names[v]: shard_type for v, shard_type in ports if v in graph.parameter_names}

    def __call__(self, tensors: Mapping[str, torch.Tensor], draws: Draws) -> Any:
        axes, graph, model = self._ends.axes, self._capture.graph, self._task.model
        parameters, buffers = dict(model.named_parameters()), dict(model.named_buffers())
        if name := next((name for name, tensor in (parameters | buffers).items() if tensor.is_meta), None):
            raise InputError(f"{name} is on the meta device. Call to_empty(device=...), and load or set the weights.")
        known = {value: buffers[name] for name, value in graph.buffers.items()} | self._constants
        known |= {graph.inputs[name]: self._input(name, tensor) for name, tensor in tensors.items()}
        known[graph.inputs[REAL_ROWS]] = torch.ones(self._rows, dtype=torch.bool, device=axes.team.device)
        with torch.no_grad():
            known |= {
                graph.inputs[n]: axes.sum_over_data(total) for n, total in self._totals(known.__getitem__).items()
            }
        _, outputs = self._stage(Lender(self._task, axes, parameters, self._types), known.__getitem__, draws, ())
        for name in graph.updates if axes.dp > 1 else ():
            if buffers[name].is_floating_point():
                buffers[name].detach().copy_(axes.sum_over_data(buffers[name].detach()) / axes.dp)
        assert self._capture.output_form
        return self._capture.output_form.fill(
            {n: placed(t, n, self._capture, self._sizes, axes, self._wanted[n]) for n, t in outputs.items()}
        )

    def _input(self, name: str, local: torch.Tensor) -> torch.Tensor:
        axes, placements, local = self._ends.axes, self._ends.inputs[name], local.to(self._ends.axes.team.device)
        has_rows = self._batch.dims[name] is not None
        if placements == axes.placements(Shard(0) if has_rows else Replicate(), Replicate()) and (
            has_rows or not local.requires_grad
        ):
            return local
        return axes.for_block(axes.spread(local, placements, self._batch.shapes[name]), has_rows)
