"""Runs a lowered stage under one of torch's pipeline schedules."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.nn import functional

from stageplan.lower.stage import LoweredStage, Tensors
from stageplan.runtime.mesh import Mesh
from stageplan.runtime.parameters import StageModule
from stageplan.torch_internals import ENGINE_WANTS_EVERY_GRADIENT

_SCHEDULES: dict[Any, Any] = {"gpipe": ScheduleGPipe, "1f1b": Schedule1F1B}


class _Plain(nn.Module):
    """Hides an FSDP module from the engine, which would keep it gathered and reduce its gradients once a step."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *received: torch.Tensor) -> Tensors:
        return self.module(*received)


class _Disguise:
    """Lets a tensor without a gradient through an engine that wants one for each: its bytes travel as floats."""

    def __init__(self, example: torch.Tensor, training: bool) -> None:
        self._real = example
        self._is_needed = ENGINE_WANTS_EVERY_GRADIENT and training and not example.requires_grad
        self.example = self.put_on(example)

    def put_on(self, flat: torch.Tensor) -> torch.Tensor:
        if not self._is_needed:
            return flat
        return functional.pad(flat.view(torch.uint8), [0, -flat.nbytes % 4]).view(torch.float32)

    def take_off(self, received: torch.Tensor) -> torch.Tensor:
        if not self._is_needed:
            return received
        if received.requires_grad:
            received.grad = torch.zeros_like(received)
        return received.detach().view(torch.uint8)[: self._real.nbytes].view(self._real.dtype)


class Pipeline:
    """The engine's objects for one microbatch shape. They hold the receive buffers, and are quick to rebuild."""

    def __init__(self, module: StageModule, lowered: LoweredStage, mesh: Mesh, training: bool) -> None:
        plan, device = mesh.plan, mesh.job.device
        self._module, self._training, self._microbatches = module, training, plan.microbatches
        self._is_first, self._is_last = mesh.stage_number == 0, mesh.stage_number == len(plan.stages) - 1
        # The engine wants a tensor at each end of a stage, and a target. The real inputs bypass it.
        self._token = torch.zeros(1, device=device)
        self._tokens = torch.zeros(plan.microbatches, device=device)
        self._incoming, self._outgoing = (
            [_Disguise(example, training) for example in [wire.example() for wire in wires] or [self._token]]
            for wires in (lowered.incoming, lowered.outgoing)
        )
        stage = PipelineStage(
            module if training and plan.layout.zero == 1 else _Plain(module),
            mesh.stage_number,
            len(plan.stages),
            device,
            input_args=tuple(end.example for end in self._incoming),
            output_args=tuple(end.example for end in self._outgoing),
            group=mesh.pipeline_group,
        )
        schedule = _SCHEDULES[plan.layout.schedule] if training else ScheduleGPipe
        loss_fn = self._scaled_loss if training else None
        self._schedule = schedule(stage, plan.microbatches, loss_fn=loss_fn, scale_grads=False)
        self._scale: Any = 1.0
        self._has_run = False

    def _scaled_loss(self, outputs: Tensors, _: torch.Tensor) -> torch.Tensor:
        return outputs[0].sum() * self._scale

    def run(self, run_microbatch: Callable[[int, Tensors], Tensors], scale: Any = 1.0) -> None:
        """Run every microbatch, and if training, the backward of `scale` times each one's loss."""
        numbers = iter(range(self._microbatches))  # every schedule runs a stage's forwards in order
        # On its first run, the engine clears the gradients of every FSDP module. They are put back before it goes on.
        gradients = [] if self._has_run else [(parameter, parameter.grad) for parameter in self._module.parameters()]
        self._has_run = True

        def forward(*received: torch.Tensor) -> Tensors:
            while gradients:
                parameter, gradient = gradients.pop()
                parameter.grad = gradient
            sent = run_microbatch(next(numbers), tuple(map(_Disguise.take_off, self._incoming, received)))
            return tuple(map(_Disguise.put_on, self._outgoing, sent or (self._token,)))

        self._module.run, self._scale = forward, scale
        inputs = (self._tokens,) if self._is_first else ()
        try:
            with torch.set_grad_enabled(self._training):
                self._schedule.step(*inputs, target=self._tokens if self._is_last else None, return_outputs=False)
        finally:
            del self._module.run
