"""The forward and backward passes of one call, as a schedule asks for them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from stageplan.ir.outputs import Results
from stageplan.lower.codegen import Lookup
from stageplan.lower.rng import Rng
from stageplan.lower.stage import LoweredStage, Tensors
from stageplan.lower.zero_bubble import DeferredGradients
from stageplan.profiling import named_range
from stageplan.runtime.distributed.failure import FailureMonitor
from stageplan.runtime.results import Reports
from stageplan.runtime.state.gradients import GradientSums
from stageplan.runtime.state.parameters import Parameters


class Microbatch(NamedTuple):
    stages: Mapping[int, LoweredStage]
    """The rank's own, lowered for its sizes."""
    lookup: Lookup
    rng: Rng


@dataclass
class MicrobatchPasses:
    parameters: Parameters
    monitor: FailureMonitor
    microbatches: Sequence[Microbatch]
    deferred: DeferredGradients | None
    sums: GradientSums | None = None
    seeds: Callable[[Reports, int], Results] = lambda *_: {}
    """Gives the gradients of a microbatch's outputs, once the passes have reported what they depend on."""
    reports: list[Results] = field(default_factory=list)
    _ends: dict[tuple[int, int], tuple[Tensors, Tensors]] = field(default_factory=dict)
    """By stage and microbatch, until its backward: what has entered, and what has left."""
    _first_stages_backwards: int = 0

    def forward(self, stage: int, number: int, arrived: Tensors) -> Tensors:
        """Gives what goes on to the next stage. Unless gradients are off, it keeps the graph for `backward`."""
        self.monitor.reached(f"the forward of microbatch {number}", stage)
        if number == len(self.reports):
            self.reports.append({})
        (stages, lookup, rng), report = self.microbatches[number], self.reports[number]
        lowered, keeps = stages[stage], torch.is_grad_enabled()
        received = tuple(
            flat.detach().requires_grad_(keeps and each.is_differentiable)
            for each, flat in zip(lowered.incoming, arrived)
        )

        def run(*received: torch.Tensor) -> Tensors:
            sent, reported = lowered(self.parameters, lookup, rng, received)
            report.update(reported)
            return sent

        with named_range(f"stageplan: stage {stage}, microbatch {number}, forward"):
            sent = self.parameters.root(run, *received)
        if lowered.is_last and lowered.is_open:
            report.update(lowered.outputs_among(sent))  # a backward must begin outside FSDP's root
        if keeps:
            self._ends[stage, number] = received, sent
        return () if lowered.is_last else tuple(flat.detach() for flat in sent)

    def backward(self, stage: int, number: int, gradients: Tensors) -> Tensors:
        """Takes the gradients of what the stage has sent on, and gives those of what it has received."""
        lowered, (received, sent) = self.microbatches[number].stages[stage], self._ends.pop((stage, number))
        if lowered.is_last:
            starts = [self._objective(lowered, number, received, sent)]
            gradients = (torch.ones_like(starts[0]),)
        else:
            starts = [flat for each, flat in zip(lowered.outgoing, sent) if each.is_differentiable]
        del sent
        self._first_stages_backwards += stage == 0
        if pairs := [(start, gradient) for start, gradient in zip(starts, gradients) if start.requires_grad]:
            self.monitor.reached(f"the backward of microbatch {number}", stage)
            # No stage waits for the first one's last backward, so that may as well wait for the network now and then.
            if (
                stage == 0
                and self._first_stages_backwards == len(self.microbatches)
                and self.sums
                and not self.deferred
            ):
                self.sums.begin_early()
            with named_range(f"stageplan: stage {stage}, microbatch {number}, backward"):
                torch.autograd.backward([start for start, _ in pairs], [gradient for _, gradient in pairs])
        trained = (flat for flat in received if flat.requires_grad)
        return tuple(torch.zeros_like(flat) if flat.grad is None else flat.grad.contiguous() for flat in trained)

    def _objective(self, stage: LoweredStage, number: int, received: Tensors, sent: Tensors) -> torch.Tensor:
        """What a microbatch's backward starts from, given what has entered and left the last stage."""
        seeds, report = self.seeds(self.reports, number), self.reports[number]
        outputs = dict(report) if stage.is_open else stage.outputs_among(sent)
        starts = [(output, seeds[name]) for name, output in outputs.items() if output.requires_grad and name in seeds]
        if len(starts) < sum(output.requires_grad for output in outputs.values()):
            # What only an unused output needs would get no gradient, and the stage before waits for one.
            starts += [(flat, torch.zeros_like(flat)) for flat in received if flat.requires_grad]
        if stage.is_open:
            report.clear()
        return _Seeded.apply(self.parameters.device, [seed for _, seed in starts], *(start for start, _ in starts))

    def weights_half(self, stage: int, number: int) -> Callable[[], None]:
        """What the backward that has just ended has deferred, for the schedule to run when it has time."""
        if not self.deferred:
            return lambda: None
        products = self.deferred.take()

        def run() -> None:
            with named_range(f"stageplan: stage {stage}, microbatch {number}, weights' gradients"):
                products()
                self.parameters.collect_gradients()

        return run


class _Seeded(torch.autograd.Function):
    """A number whose backward gives each tensor its seed."""

    @staticmethod
    def forward(ctx: Any, device: torch.device, seeds: list[torch.Tensor], *tensors: torch.Tensor) -> torch.Tensor:
        ctx.seeds = seeds
        return torch.zeros(1, dtype=torch.float32, device=device)

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *vars(ctx).pop("seeds")
