"""The forward and backward passes of one call, as a schedule asks for them."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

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
from stageplan.runtime.tail import Seeds


@dataclass
class MicrobatchPasses:
    stages: Mapping[int, LoweredStage]
    parameters: Parameters
    monitor: FailureMonitor
    microbatches: Sequence[tuple[Lookup, Rng]]
    """For each, how to look up what the graph starts from, and its random numbers."""
    deferred: DeferredGradients | None
    sums: GradientSums | None = None
    seeds: Callable[[Reports, int], Seeds] = lambda *_: {}
    """Gives a microbatch's, once the passes have reported what they depend on."""
    reports: list[Results] = field(default_factory=list)
    _forwards: Counter[int] = field(default_factory=Counter)
    _backwards: Counter[int] = field(default_factory=Counter)

    def forward(self, stage: int, received: Tensors) -> Tensors:
        number = self._forwards[stage]  # every schedule runs a stage's forwards in order
        self._forwards[stage] += 1
        self.monitor.reached(f"the forward of microbatch {number}", stage)
        if number == len(self.reports):
            self.reports.append({})

        def run(*received: torch.Tensor) -> Tensors:
            lookup, rng = self.microbatches[number]
            sent, report = self.stages[stage](self.parameters, lookup, rng, received)
            self.reports[number].update(report)
            return sent

        with named_range(f"stageplan: stage {stage}, microbatch {number}, forward"):
            sent = self.parameters.root(run, *received)
        for tensor in sent:
            if tensor.grad_fn:
                tensor.register_hook(lambda _: self.before_backward(stage, number))
        return sent

    def objective(self, sent: Tensors) -> torch.Tensor:
        """What the backward of the latest microbatch starts from, given what the last stage has handed on."""
        last = max(self.stages)
        seeds = self.seeds(self.reports, self._forwards[last] - 1)
        ends = [(end.value, flat) for end, flat in zip(self.stages[last].outgoing, sent) if end.is_differentiable]
        terms = [(flat * seeds[value].flatten() if value in seeds else flat).sum() for value, flat in ends]
        return sum(terms[1:], terms[0])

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
