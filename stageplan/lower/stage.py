"""One stage of a program, lowered for one rank and one microbatch size."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from stageplan.capture.eager.layers.lending import Loan, converted
from stageplan.ir import Block, Trait, Value
from stageplan.ir.outputs import Results
from stageplan.lower.aliasing import OWN_GRADIENT, may_share_gradient
from stageplan.lower.codegen import Lookup, LoweredBlock, LoweringContext, lower_whole
from stageplan.lower.program import PlacedBlock, Program
from stageplan.lower.recompute import lower_with_recompute
from stageplan.lower.rng import Rng
from stageplan.lower.saving.offload import Offloader
from stageplan.lower.send_recv import Transfer
from stageplan.profiling import BackwardRanges, named_range
from stageplan.sharding.collectives import Conversion
from stageplan.sharding.types import INVARIANT, REPLICATED
from stageplan.torch_internals import is_profiling

Tensors = tuple[torch.Tensor, ...]
BlockFunction = Callable[..., Tensors]
BlockFunctions = dict[object, LoweredBlock]


class ParameterSource(Protocol):
    """What holds the stage's parameters."""

    def with_gathered(self, names: Sequence[str], body: BlockFunction, *inputs: torch.Tensor) -> Tensors:
        """Call `body(tensors by name, *inputs)` while the named parameters are gathered."""

    def loans(self, names: Sequence[str]) -> Mapping[str, Loan]:
        """For those of them that are best left to an eager region to gather."""


@dataclass(frozen=True)
class _BlockCall:
    block: Block
    activations: Sequence[Value]
    """What earlier blocks make. FSDP learns from their gradients that this block's backward is over."""
    parameters: Sequence[str]
    lent: Sequence[str]
    run: BlockFunction
    copied_gradients: Collection[Value]
    last_uses: Sequence[Value]


class LoweredStage:
    def __init__(
        self,
        program: Program,
        number: int,
        context: LoweringContext,
        partial: Collection[str],
        functions: BlockFunctions,
        offloader: Offloader | None,
    ) -> None:
        """`partial` are the parameters whose gradients the rank will sum over the model axis.

        A rank's stages share `functions`, so that equal blocks are lowered and compiled once.
        """
        graph, placed, stages = program.graph, program.stages[number], program.plan.stages
        self._graph, self._number, self.is_last = graph, number, number == len(stages) - 1
        self.is_open, self._offloader = graph.is_open, offloader
        tps = [stages[min(max(at, 0), len(stages) - 1)].tp for at in (number - 1, number + 1)]
        self.incoming = [Transfer(context, *typed, tps[0]) for typed in program.received[number].items()]
        self.outgoing = [Transfer(context, *typed, tps[1]) for typed in program.received[number + 1].items()]
        self.returning = [transfer for transfer in self.outgoing if transfer.is_differentiable]
        """Those whose gradients come back."""
        self._reported = {name: graph.outputs[name] for name, at in program.reporters.items() if at == number}

        ports = dict(port for block in placed for port in block.port_types())
        types = {**program.received[number], **ports}
        self._arriving = [context.conversion(t.value, t.shard_type, types[t.value]) for t in self.incoming]
        self._leaving = [context.conversion(t.value, types[t.value], t.shard_type) for t in self.outgoing]
        self._counted_once = {
            value: context.conversion(value, REPLICATED, INVARIANT)
            for value in map(graph.parameters.__getitem__, partial)
            if ports.get(value) == INVARIANT
        }
        """Tied parameters that get a whole gradient here, and a partial one in another of the rank's stages."""
        self._written = {graph.buffers[name]: value for name, value in graph.updates.items() if value in ports}

        derived = [v for v in (*ports, *self._reported.values()) if v in graph.producers and v not in graph.staged]
        self.on_host = [value for value in derived if graph.producers[value].is_a(Trait.ON_HOST)]
        """What the stage looks up, since it is computed before the passes begin."""
        self._derive = lower_whole(context, {value: value for value in derived}, self.on_host)
        users = [value for block in placed for value in block.block.inputs if value in graph.parameter_names]
        self._shared = list(dict.fromkeys(graph.parameter_names[v] for v in users if users.count(v) > 1))
        self._calls = self._lower_blocks(context, placed, program.plan.subject.compile and not context.probe, functions)

    def _lower_blocks(
        self, context: LoweringContext, placed: Sequence[PlacedBlock], compiled: bool, functions: BlockFunctions
    ) -> list[_BlockCall]:
        graph, calls = self._graph, []
        needed = {*(transfer.value for transfer in self.outgoing), *self._reported.values(), *self._written.values()}
        for item in reversed(placed):
            block = item.block
            key = (block.kind, repr(item.sharding), item.recompute)
            if key not in functions:
                functions[key] = lower_with_recompute(context, item, compiled)
            run = functions[key].at(context.sizes)
            names = [graph.parameter_names[value] for value in block.inputs if value in graph.parameter_names]
            activations = [value for value in block.inputs if value in graph.staged and value in graph.producers]
            own = [name for name in names if name not in self._shared]
            copied, last_uses = may_share_gradient(graph, block), [v for v in activations if v not in needed]
            lent = [graph.parameter_names[value] for value in block.inputs if value in graph.lent]
            calls.append(_BlockCall(block, activations, own, lent, run, copied, last_uses))
            needed.update(activations)
        return calls[::-1]

    def __call__(self, source: ParameterSource, given: Lookup, rng: Rng, received: Tensors) -> tuple[Tensors, Results]:
        """Run one microbatch. Returns what goes on to the next stage, and the graph's outputs that this one gives.

        `given` looks up the microbatch's inputs, the buffers and the constants.
        """
        reports: Results = {}

        def run_blocks(shared: Mapping[str, torch.Tensor], *received: torch.Tensor) -> Tensors:
            known = self._derive(given) | {self._graph.parameters[name]: shared[name] for name in self._shared}
            known |= {buffer: given(buffer).clone() for buffer in self._written}  # recomputation must see the old one
            for transfer, conversion, flat in zip(self.incoming, self._arriving, received):
                known[transfer.value] = _converted(conversion, transfer.unpack(flat))
            backward = BackwardRanges() if is_profiling() else None
            for at, call in enumerate(self._calls):
                loans = source.loans(call.lent)
                body = functools.partial(self._run_block, call, known, given, rng.within(self._number, at), loans)
                gathered = [name for name in call.parameters if name not in loans]
                activations = map(known.__getitem__, call.activations)
                name, outputs = f"stageplan: block {call.block.name}", call.block.outputs
                with named_range(name):
                    known.update(zip(outputs, source.with_gathered(gathered, body, *activations)))
                if backward:
                    backward.begin_at(map(known.__getitem__, outputs), f"{name}, backward")
                for value in call.last_uses:
                    del known[value]
            for buffer, contents in self._written.items():
                given(buffer).copy_(known[contents])
            leaving = {t.value: _converted(each, known[t.value]) for t, each in zip(self.outgoing, self._leaving)}
            known |= leaving if self.is_last else {}  # whole, also what has only passed through
            for output, value in self._reported.items():
                reports[output] = known[value] if value in known else given(value)
                if not self.is_open:  # a copy, since FSDP would free a view of a shared parameter
                    reports[output] = reports[output].detach().clone()
            return tuple(transfer.pack(leaving[transfer.value]) for transfer in self.outgoing)

        return source.with_gathered(self._shared, run_blocks, *received), reports

    def outputs_among(self, sent: Tensors) -> Results:
        """Those of the graph that the last stage has handed on."""
        ends = {transfer.value: transfer.unpack(flat) for transfer, flat in zip(self.outgoing, sent)}
        return {name: ends[value] for name, value in self._graph.outputs.items() if value in ends}

    def _run_block(
        self,
        call: _BlockCall,
        known: Mapping[Value, torch.Tensor],
        given: Lookup,
        rng: Rng,
        loans: Mapping[str, Loan],
        parameters: Mapping[str, torch.Tensor],
        *activations: torch.Tensor,
    ) -> Tensors:
        own: dict[Value, Any] = {self._graph.parameters[n]: loans.get(n) or parameters[n] for n in call.parameters}
        own.update(zip(call.activations, activations))

        def read(value: Value) -> torch.Tensor:
            tensor = own[value] if value in own else known[value] if value in known else given(value)
            tensor = _converted(OWN_GRADIENT if value in call.copied_gradients else None, tensor)
            return _converted(self._counted_once.get(value), tensor)

        inputs = list(map(read, call.block.inputs))
        if not self._offloader or not torch.is_grad_enabled():
            return call.run(rng, *inputs)
        lasting = (each for value, each in zip(call.block.inputs, inputs) if value not in call.activations)
        with self._offloader.saving(filter(torch.is_tensor, lasting), follows=call is not self._calls[0]):
            return call.run(rng, *inputs)


def _converted(conversion: Conversion | None, tensor: torch.Tensor) -> torch.Tensor:
    return tensor if conversion is None else converted(conversion, tensor)
