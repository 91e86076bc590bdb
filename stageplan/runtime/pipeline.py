"""Runs a rank's stages under torch's pipelining, which calls their passes and issues their transfers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import Schedule1F1B, ScheduleGPipe

from stageplan.caching import cached_method
from stageplan.lower.send_recv import Transfer
from stageplan.lower.stage import Tensors
from stageplan.plan.table import Action, gradients_taken, with_transfers
from stageplan.plan.timeline import Timeline
from stageplan.runtime.distributed.mesh import Mesh
from stageplan.runtime.microbatches import MicrobatchPasses
from stageplan.torch_internals import ConnectedStage, schedule_for_table

_TORCHS_OWN: dict[str, Any] = {"1f1b": Schedule1F1B, "gpipe": ScheduleGPipe}
"""These run from a loop, in which 1F1B issues each send together with a receive."""


class _Cut:
    """What crosses one way at one of a stage's ends, by microbatch. A buffer lasts only while it is in use."""

    def __init__(self, mesh: Mesh, other_stage: int) -> None:
        self._exists = 0 <= other_stage < mesh.schedule.stages
        self._peer, self._group, self._device = mesh.peer(other_stage), mesh.pipeline_group, mesh.job.device
        self.tensors: dict[int, Tensors] = {}

    def receives(self, number: int, expected: Sequence[Transfer]) -> list[dist.P2POp]:
        self.tensors[number] = tuple(each.new_buffer() for each in expected) if self._exists else ()
        return self._transfers(dist.irecv, self.tensors[number])

    def sends(self, number: int) -> list[dist.P2POp]:
        self.tensors[number] = tuple(flat.data for flat in self.tensors[number])
        return self._transfers(dist.isend, self.tensors[number])

    def free_sent(self, number: int) -> None:
        """Once it is known to have arrived. torch holds on to a send until the step ends, so its alias is emptied."""
        for alias in self.tensors.pop(number, ()):
            alias.data = alias.new_empty(0)

    def _transfers(self, kind: Callable[..., Any], tensors: Tensors) -> list[dist.P2POp]:
        """Something always crosses, since each transfer also tells that earlier ones have arrived."""
        if not self._exists:
            return []
        tensors = tensors or (torch.zeros(1, dtype=torch.float32, device=self._device),)
        return [dist.P2POp(kind, flat, self._peer, self._group) for flat in tensors]


class _Stage(ConnectedStage):
    """torch is told of no parameters, and of one number at each end. The passes and the buffers are ours.

    Its own stage needs fixed shapes, allocates all microbatches' buffers at once, and has a split backward that loses
    or refuses the gradients of frozen, tied and FSDP-held weights.
    """

    passes: MicrobatchPasses
    """Set for the length of a step."""

    def __init__(self, number: int, mesh: Mesh, order: Sequence[Action]) -> None:
        ends = (torch.empty(1, dtype=torch.float32, device="meta", requires_grad=True),)
        super().__init__(
            nn.Identity(), number, mesh.schedule.stages, mesh.job.device, ends, ends, group=mesh.pipeline_group
        )
        self._inputs, self._input_gradients = _Cut(mesh, number - 1), _Cut(mesh, number - 1)
        self._outputs, self._output_gradients = _Cut(mesh, number + 1), _Cut(mesh, number + 1)
        self._taken, self._hands_on = list(gradients_taken(order, number - 1)), number + 1 in mesh.stages
        self._weights_halves: dict[int, Callable[[], None]] = {}

    def end_step(self) -> None:
        del self.passes
        for cut in (self._inputs, self._input_gradients, self._outputs, self._output_gradients):
            cut.tensors.clear()
        self._weights_halves.clear()

    def get_fwd_recv_ops(self, number: int) -> list[dist.P2POp]:
        return self._inputs.receives(number, self.passes.microbatches[number].stages[self.stage_index].incoming)

    def set_local_fwd_input(self, outputs: Tensors, number: int) -> None:
        self._inputs.tensors[number] = outputs

    def forward_one_chunk(self, number: int, *_: Any, **__: Any) -> Tensors:  # type: ignore[override]
        for taken in self._taken[number] if self._taken else ():
            self._input_gradients.free_sent(taken)
        outputs = self.passes.forward(self.stage_index, number, self._inputs.tensors.pop(number, ()))
        if not self._hands_on:
            self._outputs.tensors[number] = outputs
        return outputs

    def get_fwd_send_ops(self, number: int) -> list[dist.P2POp]:
        return self._outputs.sends(number)

    def get_bwd_recv_ops(self, number: int) -> list[dist.P2POp]:
        lowered = self.passes.microbatches[number].stages[self.stage_index]
        return self._output_gradients.receives(number, lowered.returning)

    def set_local_bwd_input(self, gradients: Any, number: int) -> None:
        self._output_gradients.tensors[number] = gradients

    def backward_one_chunk(self, number: int, full_backward: bool = True, **_: Any) -> None:  # type: ignore[override]
        self._outputs.free_sent(number)
        gradients = self.passes.backward(self.stage_index, number, self._output_gradients.tensors.pop(number, ()))
        self._input_gradients.tensors[number] = gradients
        self._weights_halves[number] = self.passes.weights_half(self.stage_index, number)
        if full_backward:
            self.backward_weight_one_chunk(number)

    def backward_weight_one_chunk(self, number: int, **_: Any) -> None:  # type: ignore[override]
        self._weights_halves.pop(number)()

    def get_bwd_send_ops(self, number: int) -> list[dist.P2POp]:
        return self._input_gradients.sends(number)

    def get_local_bwd_output(self, number: int) -> Tensors:
        return self._input_gradients.tensors.pop(number)


class Scheduler:
    """Runs the plan's schedule. A call may have another count of microbatches than the plan."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh

    @cached_method
    def can_run(self, microbatches: int) -> bool:
        return not self._mesh.schedule.with_microbatches(microbatches).objection()

    @cached_method
    def _built(self, microbatches: int) -> tuple[Any, list[_Stage]]:
        timeline = Timeline(self._mesh.schedule.with_microbatches(microbatches))
        stages = [_Stage(number, self._mesh, timeline.order) for number in self._mesh.stages]
        options: dict[str, Any] = {"loss_fn": lambda _, token: token, "scale_grads": False}
        if own := _TORCHS_OWN.get(timeline.schedule.name):
            return own(stages[0], microbatches, **options), stages
        table = with_transfers(timeline.order, timeline.homes)
        return schedule_for_table(table, stages, microbatches, **options), stages

    def run(self, passes: MicrobatchPasses) -> None:
        """Every microbatch's forward and backward."""
        count = len(passes.microbatches)
        schedule, stages = self._built(count)
        tokens = torch.zeros(count, device=self._mesh.job.device)  # the batch bypasses the schedule
        for stage in stages:
            stage.passes = passes
        try:
            with torch.enable_grad():
                inputs = (tokens,) if stages[0].is_first else ()
                schedule.step(*inputs, target=tokens if stages[-1].is_last else None, return_outputs=False)
        finally:
            for stage in stages:
                stage.end_step()
