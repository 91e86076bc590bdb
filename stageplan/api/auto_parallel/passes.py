"""The passes of a sharded module's call. They always keep their graph, since its plan has one stage."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch.autograd.graph import get_gradient_edge
from torch.distributed.tensor import DTensor, Replicate, Shard

from stageplan.api.auto_parallel.axes import Placements
from stageplan.api.auto_parallel.outputs import placed, wanted_placements
from stageplan.api.auto_parallel.parameters import DTensorParameters
from stageplan.api.auto_parallel.signature import Signature
from stageplan.capture.batch import Batch
from stageplan.errors import InputError
from stageplan.ir import Output, Sizes
from stageplan.ir.custom_functions import may_draw
from stageplan.ir.outputs import Results
from stageplan.lower.codegen import Lookup, LoweringContext
from stageplan.lower.program import Program
from stageplan.modules import in_place_of, on_meta
from stageplan.passes.batch.pieces import REAL_ROWS
from stageplan.runtime.calls.moment import Moment
from stageplan.runtime.lowered import LoweredProgram, NamedTensors
from stageplan.runtime.programs import ProgramCache
from stageplan.runtime.read_tracker import ReadTracker
from stageplan.runtime.results import combine
from stageplan.runtime.state.buffers import Buffers
from stageplan.sharding.types import ShardType
from stageplan.torch_internals import is_graph_retained


class Lowered(NamedTuple):
    """For inputs of one shape."""

    signature: Signature
    batch: Batch
    """The whole one, on the meta device."""
    program: Program
    sizes: Sizes
    code: LoweredProgram
    wanted: Mapping[Output, Placements]
    parameter_types: Mapping[str, ShardType]
    may_draw: bool

    @classmethod
    def of(cls, signature: Signature, batch: Batch, program: Program, sizes: Sizes, tracker: ReadTracker) -> "Lowered":
        axes, graph = signature.axes, program.graph
        rows = axes.rows_at(batch.rows, axes.own)
        context = LoweringContext(graph, sizes.with_rows(rows), axes.hosts.device, axes.model)
        if program.capture.whole_batch.joined:
            context = dataclasses.replace(context, own_rows=axes.own_rows(batch.rows))
        code = LoweredProgram(program, context, [0], rows, Buffers(tracker.task.model, axes.hosts.device), tracker)
        ports = (port for block in program.stages[0] for port in block.port_types())
        types = {graph.parameter_names[v]: shard_type for v, shard_type in ports if v in graph.parameter_names}
        wanted = wanted_placements(program.capture, axes, signature.outputs)
        return cls(signature, batch, program, sizes, code, wanted, types, may_draw(graph))


class ShardedPasses:
    def __init__(self, lowered: Lowered, tensors: Mapping[str, torch.Tensor], programs: ProgramCache) -> None:
        self.program, self.sizes, self._lowered, self._programs = lowered.program, lowered.sizes, lowered, programs
        self._axes, self._code, task = lowered.signature.axes, lowered.code, programs.tracker.task
        axes, code, parameters = self._axes, self._code, dict(task.model.named_parameters())
        self.members: Collection[int] = range(axes.hosts.ranks)
        self.is_split = axes.data.ranks > 1 and not self.program.capture.whole_batch.joined
        _check_tensors(parameters, code.buffers.tensors)
        code.buffers.move_to_device()
        # The user's backward gives the parameters their gradients, and runs their hooks.
        self._stand_ins = {each: in_place_of(each, each.detach()) for each in parameters.values()}
        held = {name: self._stand_ins[each] for name, each in parameters.items()}
        self._held = DTensorParameters(task, axes, held, lowered.parameter_types)
        self._leaves = {name: each.detach().requires_grad_(each.requires_grad) for name, each in tensors.items()}
        self._given = self._with_totals({name: self._input(name, leaf) for name, leaf in self._leaves.items()})
        programs.probe_once(self.program.capture, self._probe)
        self.moment = Moment(code)

    def _input(self, name: str, local: torch.Tensor) -> torch.Tensor:
        """Whole on the model axis, with this rank's rows if it has any."""
        axes, batch, placements = self._axes, self._lowered.batch, self._lowered.signature.inputs[name]
        local, has_rows = local.to(axes.hosts.device), batch.dims[name] is not None
        is_in_place = placements == axes.placements(Shard(0) if has_rows else Replicate(), Replicate())
        if is_in_place and (has_rows or not local.requires_grad):
            return local
        return axes.for_block(axes.spread(local, placements, batch.shapes[name]), has_rows)

    def _with_totals(self, inputs: NamedTensors) -> NamedTensors:
        axes, code, device = self._axes, self._code, self._axes.hosts.device
        parts = code.totals(inputs, are_first=axes.data.rank == 0)
        totals = {name: axes.sum_over_data(part) for name, part in parts.items()}
        if code.has_indices and device.type == "cpu":
            axes.hosts.together(lambda: code.check_indices(inputs, totals))
        return {**inputs, REAL_ROWS: torch.ones(code.given_rows, dtype=torch.bool, device=device), **totals}

    def _run(self, code: LoweredProgram, lookup: Lookup, seed: int) -> Results:
        with code.running((seed,), tuple(self._axes.own[dim] for dim in self._axes.data_dims)) as rng:
            return code.stages[0](self._held, lookup, rng, ())[1]

    def _probe(self) -> None:
        with torch.no_grad(), self._code.probing(self._axes.hosts) as code:
            self._run(code, code.lookup(self._given, writes=False), seed=0)

    def forward(self, writes: bool, with_gradients: bool) -> Results:
        axes, code, captured, given = self._axes, self._code, self.program.capture, vars(self).pop("_given")
        # The seed comes from torch's own stream, so that `manual_seed` and `checkpoint` work as they do elsewhere.
        outputs = self._run(code, code.lookup(given), axes.draw_seed() if self._lowered.may_draw else 0)
        if axes.data.ranks > 1:
            code.buffers.share_updates(captured.graph.updates, captured.graph.updates, axes.data, axes.data_groups)
        if names := captured.whole_batch.statistics:
            combined = combine(captured.graph, self.sizes, [outputs], names, True, axes.data_groups, axes.hosts.device)
            code.summarise(combined, axes.hosts.has_true_values)
        outputs = {n: placed(outputs[n], n, captured, self.sizes, axes, to) for n, to in self._lowered.wanted.items()}
        self._ends = {n: (get_gradient_edge(each), on_meta(each)) for n, each in outputs.items() if each.requires_grad}
        self._leaves = {name: leaf for name, leaf in self._leaves.items() if leaf.requires_grad}
        return {name: output.detach() for name, output in outputs.items()}

    def backward(self, gradients: Results, used: Sequence[Output]) -> Mapping[str, torch.Tensor]:
        ends, device = {name: self._ends[name] for name in used if name in self._ends}, self._axes.hosts.device
        seeds = [gradients[n] if n in gradients else torch.zeros_like(end[1], device=device) for n, end in ends.items()]
        torch.autograd.backward([edge for edge, _ in ends.values()], seeds, retain_graph=is_graph_retained())
        found = {name: leaf.grad for name, leaf in self._leaves.items() if leaf.grad is not None}
        for parameter, stand_in in self._stand_ins.items():
            if stand_in.grad is not None:
                parameter.grad = stand_in.grad
        for leaf in (*self._leaves.values(), *self._stand_ins.values()):
            leaf.grad = None
        return found


def _check_tensors(parameters: Mapping[str, torch.Tensor], buffers: Mapping[str, torch.Tensor]) -> None:
    for name, tensor in {**parameters, **buffers}.items():
        if tensor.is_meta:
            raise InputError(f"{name} is on the meta device. Call to_empty(device=...), and load or set the weights.")
        if name in parameters and not isinstance(tensor, DTensor):
            raise InputError(f"{name} was replaced by a plain tensor. Set its values with set_model_state_dict.")
