"""A sharded module's forward pass, on inputs of one shape. The user's own `backward()` follows."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from stageplan.api.auto_parallel.outputs import placed, wanted_placements
from stageplan.api.auto_parallel.parameters import DTensorParameters
from stageplan.api.auto_parallel.signature import Signature
from stageplan.capture.batch import Batch
from stageplan.errors import InputError
from stageplan.ir import Sizes
from stageplan.ir.custom_functions import has_own_backward
from stageplan.ir.outputs import Results
from stageplan.lower.codegen import Lookup, LoweringContext
from stageplan.lower.program import Program
from stageplan.passes.batch.pieces import REAL_ROWS
from stageplan.runtime.lowered import LoweredProgram, NamedTensors
from stageplan.runtime.programs import ProgramCache
from stageplan.runtime.read_tracker import ReadTracker
from stageplan.runtime.results import combine
from stageplan.runtime.state.buffers import Buffers


class Forward:
    def __init__(
        self, signature: Signature, batch: Batch, program: Program, sizes: Sizes, tracker: ReadTracker
    ) -> None:
        self.program, self._capture, self._sizes = program, program.capture, sizes
        self._signature, self._batch, self._task = signature, batch, tracker.task
        axes, graph = signature.axes, program.graph
        self._rows = axes.rows_at(batch.rows, axes.own)
        context = LoweringContext(graph, sizes.with_rows(self._rows), axes.hosts.device, axes.model)
        if self._capture.whole_batch.joined:
            context = dataclasses.replace(context, own_rows=axes.own_rows(batch.rows))
        buffers = Buffers(self._task.model, axes.hosts.device)
        self._lowered = LoweredProgram(program, context, [0], self._rows, buffers, tracker)
        self._wanted = wanted_placements(program.capture, axes, signature.outputs)
        ports = (port for block in program.stages[0] for port in block.port_types())
        self._types = {graph.parameter_names[v]: shard_type for v, shard_type in ports if v in graph.parameter_names}
        self._is_random = any(operator.is_random or has_own_backward(operator) for operator in graph.operators)

    def __call__(self, tensors: Mapping[str, torch.Tensor], programs: ProgramCache) -> object:
        axes, lowered, device = self._signature.axes, self._lowered, self._signature.axes.hosts.device
        buffers, parameters = lowered.buffers, dict(self._task.model.named_parameters())
        _check_tensors(parameters, buffers.tensors)
        buffers.move_to_device()
        inputs = {name: self._input(name, tensor) for name, tensor in tensors.items()}
        parts = lowered.totals(inputs, are_first=axes.data.rank == 0)
        totals = {name: axes.sum_over_data(part) for name, part in parts.items()}
        if lowered.has_indices and device.type == "cpu":
            axes.hosts.together(lambda: lowered.check_indices(inputs, totals))

        given: dict[Any, torch.Tensor] = {**inputs, REAL_ROWS: torch.ones(self._rows, dtype=torch.bool, device=device)}
        given |= totals
        held = DTensorParameters(self._task, axes, parameters, self._types)
        programs.probe_once(self._capture, lambda: self._probe(held, given))
        # The seed comes from torch's own stream, so that `manual_seed` and `checkpoint` work as they do elsewhere.
        outputs = self._run(lowered, held, lowered.lookup(given), axes.draw_seed() if self._is_random else 0)
        if axes.data.ranks > 1:
            updates = self._capture.graph.updates
            buffers.share_updates(updates, updates, axes.data, axes.data_groups)
        if statistics := self._capture.whole_batch.statistics:
            graph = self._capture.graph
            combined = combine(graph, self._sizes, [outputs], statistics, True, axes.data_groups, device)
            lowered.summarise(combined, has_true_values=not axes.hosts.is_fake)

        outputs = {n: placed(outputs[n], n, self._capture, self._sizes, axes, to) for n, to in self._wanted.items()}
        for output in outputs.values():
            if output.grad_fn:
                output.register_hook(_refuse_second_derivatives)
        programs.tracker.after_call(self._capture, self._sizes)
        assert self._capture.output_form
        return self._capture.output_form.fill(outputs)

    def _run(self, lowered: LoweredProgram, held: DTensorParameters, lookup: Lookup, seed: int) -> Results:
        axes = self._signature.axes
        with lowered.running((seed,), tuple(axes.own[dim] for dim in axes.data_dims)) as rng:
            return lowered.stages[0](held, lookup, rng, ())[1]

    def _probe(self, held: DTensorParameters, given: NamedTensors) -> None:
        with torch.no_grad(), self._lowered.probing(self._signature.axes.hosts) as lowered:
            self._run(lowered, held, lowered.lookup(given, writes=False), seed=0)

    def _input(self, name: str, local: torch.Tensor) -> torch.Tensor:
        """Whole on the model axis, with this rank's rows if it has any."""
        axes, placements = self._signature.axes, self._signature.inputs[name]
        local = local.to(axes.hosts.device)
        has_rows = self._batch.dims[name] is not None
        is_in_place = placements == axes.placements(Shard(0) if has_rows else Replicate(), Replicate())
        if is_in_place and (has_rows or not local.requires_grad):
            return local
        return axes.for_block(axes.spread(local, placements, self._batch.shapes[name]), has_rows)


def _check_tensors(parameters: Mapping[str, torch.Tensor], buffers: Mapping[str, torch.Tensor]) -> None:
    for name, tensor in {**parameters, **buffers}.items():
        if tensor.is_meta:
            raise InputError(f"{name} is on the meta device. Call to_empty(device=...), and load or set the weights.")
        if name in parameters and not isinstance(tensor, DTensor):
            raise InputError(f"{name} was replaced by a plain tensor. Set its values with set_model_state_dict.")


def _refuse_second_derivatives(gradient: torch.Tensor) -> None:
    if torch.is_grad_enabled():
        raise InputError("A sharded module has no second derivatives. Leave out create_graph=True.")
