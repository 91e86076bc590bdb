"""Runs a rank's stages under one of torch's pipeline schedules."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.pipelining import PipelineStage
from torch.nn import functional

from stageplan.lower.send_recv import Transfer
from stageplan.lower.stage import LoweredStage, Tensors
from stageplan.plan.schedule import SINGLE
from stageplan.profiling import named_range
from stageplan.runtime.distributed.mesh import Mesh
from stageplan.runtime.microbatches import Microbatch, MicrobatchPasses
from stageplan.torch_internals import PIPELINING_WANTS_EVERY_GRADIENT, TORCH_SCHEDULES, skip_warm_up_sends_to_self


class _Wire:
    """What torch's pipelining is told will cross a cut. It has one size, so a smaller microbatch's tensor is padded.

    torch 2.11 wants a gradient for each tensor. There, the bytes of one without a gradient travel as floats.
    """

    def __init__(self, example: torch.Tensor) -> None:
        self._real = example
        self._is_as_floats = PIPELINING_WANTS_EVERY_GRADIENT and not example.requires_grad
        self.example = self.encode(example)

    def encode(self, flat: torch.Tensor) -> torch.Tensor:
        if lacking := len(self._real) - len(flat):
            flat = functional.pad(flat, [0, lacking])
        if not self._is_as_floats:
            return flat
        return functional.pad(flat.view(torch.uint8), [0, -flat.nbytes % 4]).view(torch.float32)

    def decode(self, received: torch.Tensor) -> torch.Tensor:
        if not self._is_as_floats:
            return received
        if received.requires_grad:
            received.grad = torch.zeros_like(received)
        return received.detach().view(torch.uint8)[: self._real.nbytes].view(self._real.dtype)


class _StageModule(nn.Module):
    """What torch's pipelining sees of a stage. It has no parameters, so torch leaves FSDP and the gradients alone.

    torch's split backward would lose or refuse the gradients of frozen, tied and FSDP-held weights.
    """

    passes: MicrobatchPasses
    """Set for the length of a step."""

    def __init__(self, number: int, lowered: Collection[LoweredStage], device: torch.device) -> None:
        """It is `lowered` once for each size of microbatch."""
        super().__init__()
        self._number, self._is_last = number, any(each.is_last for each in lowered)
        self._token = torch.zeros(1, device=device)  # torch wants a tensor at each end of a stage
        objective = torch.empty(1, dtype=torch.float32, device="meta", requires_grad=True)
        self.incoming = self._wires([each.incoming for each in lowered])
        self.outgoing = [_Wire(objective)] if self._is_last else self._wires([each.outgoing for each in lowered])

    def _wires(self, by_size: Sequence[Sequence[Transfer]]) -> list[_Wire]:
        largest = [max((transfer.example() for transfer in same), key=len) for same in zip(*by_size)]
        return list(map(_Wire, largest or [self._token]))

    def forward(self, *arrived: torch.Tensor) -> Tensors:
        received = tuple(map(_Wire.decode, self.incoming, arrived))
        sent = self.passes.forward(self._number, received)
        if self._is_last:
            return (self.passes.objective(received, sent),)
        return tuple(map(_Wire.encode, self.outgoing, sent or (self._token,)))

    def after_backward(self) -> Callable[[], None]:
        return self.passes.after_backward(self._number)


class _NamedStage(PipelineStage):
    """Its backward passes are ranges in a profile."""

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        with named_range(f"stageplan: stage {self.stage_index}, microbatch {bwd_chunk_id}, backward"):
            return super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)

    def backward_weight_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        with named_range(f"stageplan: stage {self.stage_index}, microbatch {bwd_chunk_id}, weights' gradients"):
            return super().backward_weight_one_chunk(bwd_chunk_id, *args, **kwargs)


class TorchSchedule:
    """torch's stages and schedule for microbatches of some sizes. They hold the receive buffers."""

    def __init__(self, microbatches: Sequence[Microbatch], mesh: Mesh) -> None:
        schedule, device = mesh.schedule, mesh.job.device
        self._modules = [_StageModule(at, {each.stages[at] for each in microbatches}, device) for at in mesh.stages]
        stages = [
            _NamedStage(
                module,
                number,
                schedule.stages,
                device,
                input_args=tuple(end.example for end in module.incoming),
                output_args=tuple(end.example for end in module.outgoing),
                group=mesh.pipeline_group,
                dw_builder=module.after_backward,
            )
            for number, module in zip(mesh.stages, self._modules)
        ]
        for stage in stages:
            skip_warm_up_sends_to_self(stage)
        self._schedule = TORCH_SCHEDULES[schedule.name](
            stages[0] if schedule.name in SINGLE else stages,
            len(microbatches),
            loss_fn=lambda outputs, _: outputs[0].sum(),
            scale_grads=False,
        )
        # The batch bypasses the schedule. FSDP would move a microbatch's number to the GPU, where reading it stalls.
        tokens = torch.zeros(len(microbatches), device=device)
        self._inputs = (tokens,) if 0 in mesh.stages else ()
        self._target = tokens if schedule.stages - 1 in mesh.stages else None

    def run(self, passes: MicrobatchPasses) -> None:
        for module in self._modules:
            module.passes = passes
        try:
            with torch.enable_grad():
                self._schedule.step(*self._inputs, target=self._target, return_outputs=False)
        finally:
            for module in self._modules:
                del module.passes


class Scheduler:
    """torch's pipelining needs fixed shapes, so this makes another schedule whenever they change."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._latest: tuple[object, TorchSchedule] | None = None

    def run(self, passes: MicrobatchPasses, sizes: object) -> None:
        """Every microbatch's forward and backward. `sizes` are equal for passes with the same lowered code."""
        if not self._latest or self._latest[0] != sizes:
            self._latest = None  # free the old receive buffers first
            self._latest = sizes, TorchSchedule(passes.microbatches, self._mesh)
        self._latest[1].run(passes)
