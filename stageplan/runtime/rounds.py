"""Runs all microbatches through the stages in one direction. torch's schedules run only both passes together.

The n-th stage on the way runs microbatch t - n in round t. A round ends with one batch of sends and receives, so all
ranks agree on their order.
"""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from stageplan.lower.send_recv import Transfer
from stageplan.lower.stage import LoweredStage, Tensors
from stageplan.runtime.distributed.mesh import Mesh
from stageplan.runtime.microbatches import MicrobatchPasses
from stageplan.runtime.results import Reports


@torch.no_grad()
def run_forward_only(mesh: Mesh, passes: MicrobatchPasses) -> Reports:
    _in_rounds(
        mesh, passes, 1, lambda stage: stage.incoming, lambda stage, _, received: passes.forward(stage, received)
    )
    return passes.reports


class KeptPasses:
    """Forward passes that keep their autograd graphs, for a backward that comes later."""

    def __init__(self, mesh: Mesh, passes: MicrobatchPasses) -> None:
        self._mesh, self.passes = mesh, passes
        self._ends: dict[tuple[int, int], tuple[Tensors, Tensors]] = {}
        """By stage and microbatch: what has entered, and what has left."""

    @torch.enable_grad()
    def forward(self) -> Reports:
        _in_rounds(self._mesh, self.passes, 1, lambda stage: stage.incoming, self._forward)
        return self.passes.reports

    @torch.enable_grad()
    def backward(self) -> None:
        _in_rounds(self._mesh, self.passes, -1, lambda stage: _with_gradients(stage.outgoing), self._backward)

    def _forward(self, stage: int, number: int, arrived: Tensors) -> Tensors:
        incoming = self.passes.microbatches[number].stages[stage].incoming
        received = tuple(flat.requires_grad_(each.is_differentiable) for each, flat in zip(incoming, arrived))
        sent = self.passes.forward(stage, received)
        self._ends[stage, number] = received, sent
        return tuple(flat.detach() for flat in sent)

    def _backward(self, stage: int, number: int, gradients: Tensors) -> Tensors:
        lowered, (received, sent) = self.passes.microbatches[number].stages[stage], self._ends.pop((stage, number))
        if lowered.is_last:
            starts = [self.passes.objective(received, sent, number)]
            gradients = (torch.ones_like(starts[0]),)
        else:
            starts = [flat for each, flat in zip(lowered.outgoing, sent) if each.is_differentiable]
        del sent
        if any(start.requires_grad for start in starts):
            torch.autograd.backward(starts, gradients)
        self.passes.after_backward(stage)()
        trained = (flat for flat in received if flat.requires_grad)
        return tuple(torch.zeros_like(flat) if flat.grad is None else flat.grad.contiguous() for flat in trained)


def _with_gradients(transfers: Sequence[Transfer]) -> list[Transfer]:
    return [transfer for transfer in transfers if transfer.is_differentiable]


def _in_rounds(
    mesh: Mesh,
    passes: MicrobatchPasses,
    direction: int,
    arriving: Callable[[LoweredStage], Sequence[Transfer]],
    run: Callable[[int, int, Tensors], Tensors],
) -> None:
    """`run` takes a stage, a microbatch and what has arrived for those, and gives what goes on."""
    way, numbers, group = range(mesh.schedule.stages)[::direction], range(len(passes.microbatches)), mesh.pipeline_group
    own, arrived = {at: way.index(at) for at in mesh.stages[::direction]}, dict[int, Tensors]()
    for round_ in range(len(numbers) + max(own.values())):
        running = {stage: round_ - place for stage, place in own.items() if round_ - place in numbers}
        sent = {stage: run(stage, number, arrived.pop(stage, ())) for stage, number in running.items()}
        transfers = []
        for stage, place in own.items():
            before, after = stage - direction, stage + direction
            if before in sent:
                arrived[stage] = sent[before]
            elif before in way and round_ + 1 - place in numbers:
                expected = arriving(passes.microbatches[round_ + 1 - place].stages[stage])
                arrived[stage] = tuple(torch.empty_like(each.example(), device=mesh.job.device) for each in expected)
                transfers += [dist.P2POp(dist.irecv, flat, mesh.peer(before), group) for flat in arrived[stage]]
            if after not in own and after in way:
                transfers += [dist.P2POp(dist.isend, flat, mesh.peer(after), group) for flat in sent.get(stage, ())]
        for work in dist.batch_isend_irecv(transfers) if transfers else ():
            work.wait()
