"""A program lowered for one rank and one batch shape. Both `parallelize` and `auto_parallel` run their stages so."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping

import torch

from stageplan.ir.graph import Value
from stageplan.ir.indices import check_indices, index_limits
from stageplan.lower.codegen import Lookup, LoweringContext, lower_whole
from stageplan.lower.program import Program
from stageplan.lower.rng import Rng, seeded_generator
from stageplan.lower.stage import BlockFunctions, LoweredStage
from stageplan.passes.whole_batch import REAL_ROWS
from stageplan.runtime.state.buffers import Buffers

NamedTensors = Mapping[str, torch.Tensor]

_CPU = torch.device("cpu")


class LoweredProgram:
    def __init__(
        self,
        program: Program,
        context: LoweringContext,
        stages: Iterable[int],
        given_rows: int,
        partial: Collection[str] = (),
    ) -> None:
        """`context` is for the rows that run at once, and `given_rows` are all that this rank is given.

        `partial` are the parameters whose gradients the caller will sum over the model axis.
        """
        graph, totals, device = program.graph, program.capture.whole_batch.totals, context.device
        self._device, self._given_rows = device, given_rows
        functions: BlockFunctions = {}
        self.stages = {at: LoweredStage(program, at, context, partial, functions) for at in stages}

        given, limits = context.sizes.with_rows(given_rows), index_limits(graph)
        self._totals = {on: lower_whole(LoweringContext(totals, given, on), totals.outputs) for on in {_CPU, device}}
        self._indices, self.has_indices = lower_whole(LoweringContext(graph, given, _CPU), limits), bool(limits)
        self._input_names = {value: name for name, value in graph.inputs.items()}
        self._buffer_names = {value: name for name, value in graph.buffers.items()}
        self._constants: dict[torch.device, dict[Value, torch.Tensor]] = {device: {}, _CPU: dict(graph.constants)}

    def lookup(self, inputs: NamedTensors, buffers: Buffers, device: torch.device) -> Lookup:
        """Finds an input, a buffer or a constant, on `device`."""

        def given(value: Value) -> torch.Tensor:
            if value in self._input_names:
                return inputs[self._input_names[value]].to(device)
            if value in self._buffer_names:
                return buffers.on(device, self._buffer_names[value])
            if value not in self._constants[device]:
                self._constants[device][value] = self._constants[_CPU][value].to(device)
            return self._constants[device][value]

        return given

    @torch.no_grad()
    def totals(self, inputs: NamedTensors, buffers: Buffers, are_real: bool = True) -> dict[str, torch.Tensor]:
        """What the loss needs to know of all the given rows, such as their count of labels. Filler rows count as none.

        They are computed where the inputs are, and end on the rank's device.
        """
        device = _CPU if _on_host(inputs) else self._device
        real_rows = torch.full([self._given_rows], are_real, device=device)
        totals = self._totals[device](self.lookup({**inputs, REAL_ROWS: real_rows}, buffers, device))
        return {name: total.to(self._device, non_blocking=device != self._device) for name, total in totals.items()}

    @torch.no_grad()
    def check_indices(self, inputs: NamedTensors, totals: NamedTensors, buffers: Buffers) -> None:
        """Only for inputs on the CPU: looking at those on the device would stall it."""
        if _on_host(inputs):
            check_indices(self._indices(self.lookup({**inputs, **totals}, buffers, _CPU)))

    @contextlib.contextmanager
    def running(self, call: tuple[int, ...], place: tuple[int, ...]) -> Iterator[Rng]:
        """Around the stages' passes. `call` and the rank's `place` set its random numbers apart."""
        # The graph has its own casts: an autocast around the call would change dtypes that the plan relies on.
        no_autocast = torch.autocast(self._device.type, enabled=False, cache_enabled=False)
        with no_autocast, seeded_generator(self._device) as generator:
            rng = Rng(generator, call, place)
            rng.seed(0, True, 0)  # for draws that no block announces
            yield rng


def _on_host(inputs: NamedTensors) -> bool:
    return all(tensor.is_cpu for tensor in inputs.values())
