"""A program for inputs of one shape, on one rank of the mesh."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from stageplan.api.auto_parallel.outputs import placed, wanted_placements
from stageplan.api.auto_parallel.parameters import DTensorParameters
from stageplan.api.auto_parallel.signature import Signature
from stageplan.capture.batch import Batch
from stageplan.capture.task import Task
from stageplan.errors import InputError
from stageplan.ir.custom_functions import has_own_backward
from stageplan.ir.graph import Sizes
from stageplan.ir.indices import check_indices, index_limits
from stageplan.lower.codegen import LoweringContext, lower_whole
from stageplan.lower.program import Program
from stageplan.lower.rng import Rng, seeded_generator
from stageplan.lower.stage import LoweredStage
from stageplan.passes.whole_batch import REAL_ROWS


class Forward:
    def __init__(self, task: Task, signature: Signature, batch: Batch, program: Program, sizes: Sizes) -> None:
        self._task, self._signature, self._batch, self._capture, self._sizes = (
            task,
            signature,
            batch,
            program.capture,
            sizes,
        )
        axes, graph, totals = signature.axes, program.graph, program.capture.whole_batch.totals
        self._rows = axes.rows_at(batch.rows, axes.own)
        context = LoweringContext(graph, sizes.with_rows(self._rows), axes.hosts.device, axes.model)
        self._stage = LoweredStage(program, 0, context, (), {})
        self._totals = lower_whole(LoweringContext(totals, context.sizes, context.device), totals.outputs)
        self._wanted = wanted_placements(program.capture, axes, signature.outputs)
        self._constants = {value: tensor.to(context.device) for value, tensor in graph.constants.items()}
        ports = (port for block in program.stages[0] for port in block.port_types())
        self._types = {graph.parameter_names[v]: shard_type for v, shard_type in ports if v in graph.parameter_names}
        self._indices = lower_whole(LoweringContext(graph, context.sizes, context.device), index_limits(graph))
        self._checks_indices = context.device.type == "cpu" and bool(index_limits(graph))  # a GPU would have to wait
        self._is_random = any(operator.is_random or has_own_backward(operator) for operator in graph.operators)

    def __call__(self, tensors: Mapping[str, torch.Tensor]) -> Any:
        axes, graph, model = self._signature.axes, self._capture.graph, self._task.model
        parameters, buffers = dict(model.named_parameters()), dict(model.named_buffers())
        _check_tensors(parameters, buffers)
        known = {value: buffers[name] for name, value in graph.buffers.items()} | self._constants
        known |= {graph.inputs[name]: self._input(name, tensor) for name, tensor in tensors.items()}
        known[graph.inputs[REAL_ROWS]] = torch.ones(self._rows, dtype=torch.bool, device=axes.hosts.device)
        with torch.no_grad():
            for name, total in self._totals(known.__getitem__).items():
                known[graph.inputs[name]] = axes.sum_over_data(total)
            if self._checks_indices:
                axes.hosts.together(lambda: check_indices(self._indices(known.__getitem__)))
        # The seed comes from torch's own stream, so that `manual_seed` and `checkpoint` work as they do elsewhere.
        seed = axes.greatest(int(torch.randint(2**62, (), device="cpu"))) if self._is_random else 0
        no_autocast = torch.autocast(axes.hosts.device.type, enabled=False, cache_enabled=False)
        with seeded_generator(axes.hosts.device) as generator, no_autocast:
            rng = Rng(generator, (seed,), tuple(axes.own[dim] for dim in axes.data_dims))
            rng.seed(0, True, 0)  # for draws that no block announces
            _, outputs = self._stage(
                DTensorParameters(self._task, axes, parameters, self._types), known.__getitem__, rng, ()
            )
        for name in graph.updates if axes.dp > 1 else ():
            self._share(buffers[name].detach())
        outputs = {n: placed(t, n, self._capture, self._sizes, axes, self._wanted[n]) for n, t in outputs.items()}
        for output in outputs.values():
            if output.grad_fn:
                output.register_hook(_refuse_second_derivatives)
        assert self._capture.output_form
        return self._capture.output_form.fill(outputs)

    def _share(self, buffer: torch.Tensor) -> None:
        """As under `parallelize`: the data axis's mean for floats, else its first rank's."""
        axes = self._signature.axes
        if buffer.is_floating_point():
            buffer.copy_(axes.sum_over_data(buffer) / axes.dp)
        else:
            buffer.copy_(axes.sum_over_data(buffer.long() * (not any(axes.own[dim] for dim in axes.data_dims))))

    def _input(self, name: str, local: torch.Tensor) -> torch.Tensor:
        axes, placements = self._signature.axes, self._signature.inputs[name]
        local = local.to(axes.hosts.device)
        has_rows = self._batch.dims[name] is not None
        if placements == axes.placements(Shard(0) if has_rows else Replicate(), Replicate()) and (
            has_rows or not local.requires_grad
        ):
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
