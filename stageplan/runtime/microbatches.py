"""The forward and backward passes of one call, as a schedule asks for them."""

import weakref
from collections import Counter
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
    _forwards: Counter[int] = field(default_factory=Counter)
    _backwards: Counter[int] = field(default_factory=Counter)

    def forward(self, stage: int, received: Tensors) -> Tensors:
        number = self._forwards[stage]  # every schedule runs a stage's forwards in order
        self._forwards[stage] += 1
        self.monitor.reached(f"the forward of microbatch {number}", stage)
        if number == len(self.reports):
            self.reports.append({})
        (stages, lookup, rng), report = self.microbatches[number], self.reports[number]

        def run(*received: torch.Tensor) -> Tensors:
            sent, reported = stages[stage](self.parameters, lookup, rng, received)
            report.update(reported)
            return sent

        with named_range(f"stageplan: stage {stage}, microbatch {number}, forward"):
            sent = self.parameters.root(run, *received)
        if stages[stage].is_last and stages[stage].is_open:
            report.update(stages[stage].outputs_among(sent))  # a backward must begin outside FSDP's root
        passes = weakref.proxy(self)  # a graph that gets no backward must not keep itself alive through the reports
        for tensor in sent:
            if tensor.grad_fn:
                tensor.register_hook(lambda _: passes.before_backward(stage, number))
        return sent

    def objective(self, received: Tensors, sent: Tensors, number: int | None = None) -> torch.Tensor:
        """What a microbatch's backward starts from, given what has entered and left the last stage.

        The default is the latest microbatch.
        """
        last = max(self.microbatches[0].stages)
        number = self._forwards[last] - 1 if number is None else number
        stage, seeds, report = (
            self.microbatches[number].stages[last],
            self.seeds(self.reports, number),
            self.reports[number],
        )
        outputs = dict(report) if stage.is_open else stage.outputs_among(sent)
        starts = [(output, seeds[name]) for name, output in outputs.items() if output.requires_grad and name in seeds]
        if len(starts) < sum(output.requires_grad for output in outputs.values()):
            # What only an unused output needs would get no gradient, and the stage before waits for one.
            starts += [(flat, torch.zeros_like(flat)) for flat in received if flat.requires_grad]
        if stage.is_open:
            report.clear()
        return _Seeded.apply(self.parameters.device, [seed for _, seed in starts], *(start for start, _ in starts))

    def before_backward(self, stage: int, microbatch: int) -> None:
        self.monitor.reached(f"the backward of microbatch {microbatch}", stage)
        # No stage waits for the first one's last backward, so that may as well wait for the network now and then.
        if stage == 0 and self._backwards[0] == len(self.microbatches) - 1 and self.sums and not self.deferred:
            self.sums.begin_early()

    def after_backward(self, stage: int) -> Callable[[], None]:
        """Returns what was deferred, for the schedule to run when it has time."""
        self._backwards[stage] += 1
        if not self.deferred:
            return lambda: None
        products = self.deferred.take()

        def weight_half() -> None:
            products()
            self.parameters.collect_gradients()

        return weight_half


class _Seeded(torch.autograd.Function):
    """A number whose backward gives each tensor its seed."""

    @staticmethod
    def forward(ctx: Any, device: torch.device, seeds: list[torch.Tensor], *tensors: torch.Tensor) -> torch.Tensor:
        ctx.seeds = seeds
        return torch.zeros(1, dtype=torch.float32, device=device)

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *vars(ctx).pop("seeds")
