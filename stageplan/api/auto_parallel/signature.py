"""What the user fixed: how inputs arrive and how outputs leave."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch.distributed.tensor import DTensor, Shard

from stageplan.api.auto_parallel.axes import Axes, Placements
from stageplan.api.auto_parallel.outputs import split_on_model_axis, wanted_placements
from stageplan.capture.batch import Batch, take_tensors
from stageplan.capture.capture import Capture, capture
from stageplan.capture.guards import UndeclaredRows
from stageplan.capture.state.reads import Reads
from stageplan.capture.task import Task
from stageplan.errors import InputError, LayoutError
from stageplan.runtime.read_tracker import ReadTracker


@dataclass(frozen=True)
class Signature:
    axes: Axes
    inputs: Mapping[str, Placements]
    outputs: object
    with_rows: frozenset[str]
    """The inputs whose first dimension the data axis splits."""

    @classmethod
    def settle(
        cls, tracker: ReadTracker, axes: Axes, placements: Mapping[str, Placements], outputs: object, inputs: object
    ) -> tuple["Signature", Batch, Capture]:
        """A replicated input has rows too if the model matches it with them, as it does labels. Each rank slices it."""
        shapes = {name: tensor.shape for name, tensor in take_tensors(inputs)[0].items()}
        split = frozenset(name for name in shapes if Shard(0) in placements[name])
        if len({shapes[name][0] for name in split}) > 1:
            raise LayoutError(f"The inputs that are Shard(0) differ in their rows: {shapes}. Replicate the others.")
        signature = cls(axes, placements, outputs, split)
        while True:
            try:
                batch = signature.batch(inputs, shapes)
                anew = functools.partial(signature.capture, batch=batch)
                return signature, batch, axes.hosts.together(functools.partial(tracker.capture, anew))
            except UndeclaredRows as error:
                if error.name in signature.with_rows or shapes[error.name][0] != batch.rows:
                    raise LayoutError(
                        f"Input {error.name!r} must have the batch's rows first, and only there."
                    ) from error
                signature = replace(signature, with_rows=signature.with_rows | {error.name})

    def check_placements(self, inputs: object) -> None:
        for name, tensor in take_tensors(inputs)[0].items():
            if isinstance(tensor, DTensor) and name in self.inputs:
                wanted = tuple(self.inputs[name])
                if (tensor.device_mesh, tensor.placements) != (self.axes.mesh, wanted):
                    raise InputError(
                        f"Input {name!r} must be placed as {wanted} on the module's mesh. Redistribute it."
                    )

    def batch(self, inputs: object, shapes: Mapping[str, Sequence[int]]) -> Batch:
        """The whole batch, on the meta device."""
        dims = {name: 0 if name in self.with_rows else None for name in self.inputs}
        tensors, skeleton, _ = take_tensors(inputs)
        whole = {
            name: torch.empty(tuple(shapes[name]), dtype=t.dtype, device="meta", requires_grad=t.requires_grad)
            for name, t in tensors.items()
        }
        batch = Batch.of(Batch(whole, dims, 0, skeleton, None).rebuild(whole)[0], None, dims, needs_rows=False)
        if not self.axes.rows_at(batch.rows, self.axes.last):
            raise InputError(f"A batch of {batch.rows} rows leaves a rank of the data axis without any.")
        return batch

    def capture(self, task: Task, batch: Batch, reads: Reads | None, is_under_no_grad: bool = False) -> Capture:
        """Fused projections keep their order, since the user reads and loads the parameters as they are held."""
        task = replace(task, is_under_no_grad=is_under_no_grad)
        found = capture(task, batch, batch.rows, "call", self.axes.hosts.device, fused_orders={}, reads=reads)
        wanted = wanted_placements(found, self.axes, self.outputs)
        return found.with_split_outputs(split_on_model_axis(found, self.axes, wanted))
