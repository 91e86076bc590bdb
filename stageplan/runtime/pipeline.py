"""Runs a rank's stages under one of torch's pipeline schedules, or forward only."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage
from torch.nn import functional

from stageplan.lower.stage import LoweredStage, Tensors
from stageplan.plan.schedule import SINGLE
from stageplan.profiling import named_range
from stageplan.runtime.distributed.mesh import Mesh
from stageplan.runtime.microbatches import MicrobatchPasses
from stageplan.runtime.results import Reports
from stageplan.torch_internals import PIPELINING_WANTS_EVERY_GRADIENT, TORCH_SCHEDULES, skip_warm_up_sends_to_self


class _AsFloats:
    """Lets a tensor without a gradient through torch 2.11, which wants one for each: its bytes travel as floats."""

    def __init__(self, example: torch.Tensor) -> None:
        self._real = example
        self._is_needed = PIPELINING_WANTS_EVERY_GRADIENT and not example.requires_grad
        self.example = self.encode(example)

    def encode(self, flat: torch.Tensor) -> torch.Tensor:
        if not self._is_needed:
            return flat
        return functional.pad(flat.view(torch.uint8), [0, -flat.nbytes % 4]).view(torch.float32)

    def decode(self, received: torch.Tensor) -> torch.Tensor:
        if not self._is_needed:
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

    def __init__(self, number: int, lowered: LoweredStage, device: torch.device) -> None:
        super().__init__()
        self._number = number
        self._token = torch.zeros(1, device=device)  # torch wants a tensor at each end of a stage
        self.incoming, self.outgoing = (
            [_AsFloats(example) for example in [transfer.example() for transfer in transfers] or [self._token]]
            for transfers in (lowered.incoming, lowered.outgoing)
        )

    def forward(self, *received: torch.Tensor) -> Tensors:
        sent = self.passes.forward(self._number, tuple(map(_AsFloats.decode, self.incoming, received)))
        return tuple(map(_AsFloats.encode, self.outgoing, sent or (self._token,)))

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
    """torch's stages and schedule for one microbatch shape. They hold the receive buffers, and are quick to build."""

    def __init__(self, lowered: Mapping[int, LoweredStage], mesh: Mesh) -> None:
        schedule, device = mesh.schedule, mesh.job.device
        self._modules = [_StageModule(number, stage, device) for number, stage in lowered.items()]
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
            for number, module in zip(lowered, self._modules)
        ]
        for stage in stages:
            skip_warm_up_sends_to_self(stage)
        self._schedule = TORCH_SCHEDULES[schedule.name](
            stages[0] if schedule.name in SINGLE else stages,
            schedule.microbatches,
            loss_fn=self._scaled_loss,
            scale_grads=False,
        )
        # The batch bypasses the schedule. FSDP would move a microbatch's number to the GPU, where reading it stalls.
        tokens = torch.zeros(schedule.microbatches, device=device)
        self._inputs = (tokens,) if 0 in lowered else ()
        self._target = tokens if schedule.stages - 1 in lowered else None
        self._scale: float | torch.Tensor = 1.0

    def _scaled_loss(self, outputs: Tensors, _: torch.Tensor) -> torch.Tensor:
        return self._modules[-1].passes.objective(outputs) * self._scale

    def run(self, passes: MicrobatchPasses, scale: float | torch.Tensor) -> None:
        """Run every microbatch, and the backward of `scale` times each one's loss."""
        self._scale = scale
        for module in self._modules:
            module.passes = passes
        try:
            with torch.enable_grad():
                self._schedule.step(*self._inputs, target=self._target, return_outputs=False)
        finally:
            for module in self._modules:
                del module.passes


@torch.no_grad()
def run_forward_only(mesh: Mesh, passes: MicrobatchPasses) -> Reports:
    """torch cannot do this under every schedule. Here stage s runs microbatch t - s in round t.

    A round ends with one batch of sends and receives, so all ranks agree on their order.
    """
    lowered, microbatches, group = passes.stages, range(mesh.schedule.microbatches), mesh.pipeline_group
    arrived: dict[int, Tensors] = {}
    for round_ in range(len(microbatches) + max(lowered)):
        running = [number for number in lowered if round_ - number in microbatches]
        sent = {number: passes.forward(number, arrived.pop(number, ())) for number in running}
        transfers = []
        for number, stage in lowered.items():
            if number - 1 in sent:
                arrived[number] = sent[number - 1]
            elif round_ + 1 - number in microbatches:
                arrived[number] = tuple(torch.empty_like(w.example(), device=mesh.job.device) for w in stage.incoming)
                transfers += [dist.P2POp(dist.irecv, flat, mesh.peer(number - 1), group) for flat in arrived[number]]
            if number + 1 not in lowered and number + 1 < mesh.schedule.stages:
                peer = mesh.peer(number + 1)
                transfers += [dist.P2POp(dist.isend, flat, peer, group) for flat in sent.get(number, ())]
        for work in dist.batch_isend_irecv(transfers) if transfers else ():
            work.wait()
    return passes.reports
