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
    _in_rounds(mesh, passes, 1, lambda stage: stage.incoming, passes.forward)
    return passes.reports


@torch.enable_grad()
def run_forward(mesh: Mesh, passes: MicrobatchPasses) -> Reports:
    """The passes keep their graphs, for `run_backward`."""
    _in_rounds(mesh, passes, 1, lambda stage: stage.incoming, passes.forward)
    return passes.reports


@torch.enable_grad()
def run_backward(mesh: Mesh, passes: MicrobatchPasses) -> None:
    def whole(stage: int, number: int, gradients: Tensors) -> Tensors:
        found = passes.backward(stage, number, gradients)
        passes.weights_half(stage, number)()
        return found

    _in_rounds(mesh, passes, -1, lambda stage: stage.returning, whole)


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
                arrived[stage] = tuple(each.new_buffer() for each in expected)
                transfers += [dist.P2POp(dist.irecv, flat, mesh.peer(before), group) for flat in arrived[stage]]
            if after not in own and after in way:
                transfers += [dist.P2POp(dist.isend, flat, mesh.peer(after), group) for flat in sent.get(stage, ())]
        for work in dist.batch_isend_irecv(transfers) if transfers else ():
            work.wait()
