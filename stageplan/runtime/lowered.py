"""A program lowered for one rank and one batch shape. Both `parallelize` and `auto_parallel` run their stages so."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from stageplan.capture.probe import RowProbe
from stageplan.errors import LayoutError
from stageplan.ir import Operator, Output, Role, Trait, Value
from stageplan.ir.indices import check_indices, index_limits
from stageplan.ir.outputs import Results, passing_checks
from stageplan.ir.values import BATCH_ROWS
from stageplan.lower.codegen import Lookup, LoweringContext, lower_whole
from stageplan.lower.program import Program
from stageplan.lower.rng import Rng
from stageplan.lower.saving.offload import Offloader
from stageplan.lower.stage import BlockFunctions, LoweredStage
from stageplan.passes.batch.pieces import HAS_FIRST_ROW, REAL_ROWS
from stageplan.plan.offload import offloads_activations
from stageplan.runtime.distributed.hosts import Hosts
from stageplan.runtime.read_tracker import ReadTracker
from stageplan.runtime.state.buffers import Buffers
from stageplan.torch_internals import seeded_generator, storage_id, version_of

NamedTensors = Mapping[Any, torch.Tensor]
"""By `Input`."""

_CPU = torch.device("cpu")
_OR_A_RULE = ", or give it a Rule in which the rows' dimension is `_`"


@dataclasses.dataclass(eq=False)
class LoweredProgram:
    program: Program
    context: LoweringContext
    """For the rows that run at once."""
    own_stages: Sequence[int]
    given_rows: int
    """All that this rank is given."""
    buffers: Buffers
    tracker: ReadTracker
    partial: Collection[str] = ()
    """The parameters whose gradients the caller will sum over the model axis."""

    def __post_init__(self) -> None:
        program, context = self.program, self.context
        graph, whole_batch, device = program.graph, program.capture.whole_batch, context.device
        self._graph, self._whole_batch, self._sources = graph, whole_batch, program.capture.sources
        self._device = device
        kept = program.compiled if program.plan.subject.compile and not context.probe else {}
        functions: BlockFunctions = kept.setdefault(context.piece, {})
        offloader = Offloader(device) if offloads_activations(program.plan.layout.offload) else None
        self.stages = {
            at: LoweredStage(program, at, context, self.partial, functions, offloader) for at in self.own_stages
        }

        unsplit, totals = program.capture.unsplit.graph, whole_batch.totals
        given, limits = context.sizes.with_rows(self.given_rows), index_limits(unsplit)
        self._totals = {on: lower_whole(LoweringContext(totals, given, on), totals.outputs) for on in {_CPU, device}}
        self._indices, self.has_indices = lower_whole(LoweringContext(unsplit, given, _CPU), limits), bool(limits)
        self._checks = lower_whole(LoweringContext(whole_batch.checks, given, _CPU), whole_batch.checks.outputs)
        on_host = {value: value for stage in self.stages.values() for value in stage.on_host}
        self._derive_on_host = lower_whole(dataclasses.replace(context, device=_CPU), on_host)
        self.whole_sizes = whole = context.sizes.with_rows(context.sizes(BATCH_ROWS))
        self._summary = lower_whole(LoweringContext(whole_batch.summary, whole, device), whole_batch.summary.outputs)
        if whole_batch.tail:
            self.tail = lower_whole(LoweringContext(whole_batch.tail, whole, device), whole_batch.tail.outputs)
        self._input_names = {value: name for name, value in graph.inputs.items()}
        self._buffer_names = {value: name for name, value in graph.buffers.items()}
        self._held_for_totals = [v for v in totals.consumers if v in self._buffer_names or v in graph.constants]
        self._on_device: dict[Value, torch.Tensor] = {}
        self._on_host: dict[Value, tuple[torch.Tensor, int, torch.Tensor]] = {}

    @contextlib.contextmanager
    def probing(self, hosts: Hosts) -> Iterator["LoweredProgram"]:
        """Yields one that probes the operators without a rule again, since made-up values may have hidden something."""
        row_probe, row_dims = RowProbe(self._graph, self.context.sizes, self._device), self._whole_batch.row_dims
        refuted: list[Operator] = []

        def probe(operator: Operator, *inputs: torch.Tensor) -> None:
            places = {value: row_dims[value] for value in (*operator.inputs, *operator.outputs) if value in row_dims}
            if places and not row_probe.on_real_values(operator, places, inputs):
                refuted.append(operator)

        def check() -> None:
            if refuted:
                raise LayoutError(
                    f"{refuted[0].describe()} was taken to keep the rows apart, but on this batch a row's result "
                    "depends on the others. Nothing has been changed. Plan again with Layout(dp=1, microbatches=1)"
                    f"{'' if refuted[0].is_a(Trait.EAGER) else _OR_A_RULE}."
                )

        yield dataclasses.replace(self, context=dataclasses.replace(self.context, probe=probe, routing_tally=None))
        hosts.together(check)

    def _held(self, value: Value) -> torch.Tensor:
        """A buffer or a constant, as it is now and wherever it is."""
        if value in self._buffer_names:
            return self.buffers[self._buffer_names[value]]
        if value in self._sources:
            return self.tracker.tensor(self._sources[value], value.dtype)
        return self._graph.constants[value]

    def on_device(self, inputs: NamedTensors) -> NamedTensors:
        return {name: _to(self._device, tensor) for name, tensor in inputs.items()}

    def lookup(self, inputs: NamedTensors, writes: bool = True, moved: NamedTensors | None = None) -> Lookup:
        """Finds an input, a buffer or a constant, on the rank's device. Unless it `writes`, it copies buffers.

        It also has what follows from them on the host. If that needs an input which is on the device, it waits here.
        Some of the inputs may have been `moved` to the device already.
        """
        copied = () if writes else self._graph.updates
        own = {self._graph.buffers[name]: self.buffers[name].clone() for name in copied}
        own |= self._derive_on_host(self._lookup_on_host(inputs))
        given = self.on_device({**inputs, **(moved or {})})
        own |= {value: given[name] for value, name in self._input_names.items() if name in given}
        return lambda value: own[value] if value in own else self.held_on_device(value)

    def held_on_device(self, value: Value) -> torch.Tensor:
        if value not in self._on_device:
            self._on_device[value] = _to(self._device, self._held(value))
        return self._on_device[value]

    def _lookup_on_device(self, inputs: NamedTensors) -> Lookup:
        names = self._input_names
        return lambda value: _to(self._device, inputs[names[value]]) if value in names else self.held_on_device(value)

    def _lookup_on_host(self, inputs: NamedTensors) -> Lookup:
        def given(value: Value) -> torch.Tensor:
            if value in self._input_names:
                return inputs[self._input_names[value]].to(_CPU)
            if (tensor := self._held(value)).is_cpu:
                return tensor
            known, version, _ = self._on_host.get(value, (None, 0, None))
            if known is None or storage_id(known) != storage_id(tensor) or version != version_of(tensor):
                self._on_host[value] = tensor, version_of(tensor), tensor.to(_CPU)  # it stalls, so only after a write
            return self._on_host[value][2]

        return given

    @torch.no_grad()
    def totals(self, inputs: NamedTensors, are_real: bool = True, are_first: bool = True) -> Results:
        """What the loss needs to know of all the given rows, such as their count of labels. Filler rows count as none.

        A call begins with this. They are computed on the host if all that they need is there.
        """
        self._on_device = {
            v: t for v, t in self._on_device.items() if v not in self._sources and v not in self._buffer_names
        }
        on_host = _on_host(inputs) and all(self._held(value).is_cpu for value in self._held_for_totals)
        device, lookup = (_CPU, self._lookup_on_host) if on_host else (self._device, self._lookup_on_device)
        real_rows = torch.full([self.given_rows], are_real, device=device)
        has_first_row = torch.full([], are_real and are_first, device=device)
        totals = self._totals[device](lookup({**inputs, REAL_ROWS: real_rows, HAS_FIRST_ROW: has_first_row}))
        return {name: _to(self._device, total) for name, total in totals.items()}

    @torch.no_grad()
    def check_indices(self, inputs: NamedTensors, totals: NamedTensors) -> None:
        """Only for inputs on the CPU: looking at those on the device would stall it."""
        if _on_host(inputs):
            check_indices(self._indices(self._lookup_on_host({**inputs, **totals})))

    @torch.no_grad()
    def check_whole_batch(self, inputs: NamedTensors) -> None:
        """The model's own checks, as far as they can be made before anything changes."""
        if _on_host(inputs):
            passing_checks(self._checks(self._lookup_on_host(inputs)))

    @torch.no_grad()
    def summarise(
        self, statistics: NamedTensors, has_true_values: bool, of_tail: NamedTensors | None = None
    ) -> Results:
        """From the whole batch's statistics, write the buffers that follow from them, and return the other results."""
        names = {value: name for name, value in self._whole_batch.summary.inputs.items()}
        results = self._summary(lambda value: statistics[names[value]]) | dict(of_tail or {})
        if has_true_values:  # made-up ones may fail a check, which ends the process on a GPU
            has_gradients = bool(self._graph.differentiable) and not self._graph.is_open
            results = passing_checks(results, "The gradients now include this batch's." if has_gradients else "")
        for name in self._whole_batch.tallied:
            self.buffers[name].copy_(results.pop(Output(Role.BUFFER, name)))
        return results

    @contextlib.contextmanager
    def running(self, key: tuple[int, ...], place: tuple[int, ...]) -> Iterator[Rng]:
        """Around the stages' passes. The call's `key` and the rank's `place` set its random numbers apart."""
        # The graph has its own casts: an autocast around the call would change dtypes that the plan relies on.
        # Autocast's cache of weights would outlive FSDP's gathered copies.
        no_autocast = torch.autocast(self._device.type, enabled=False, cache_enabled=False)
        # Ranks with other branches in an eager region agree on the order of backward only if it has one queue.
        is_threaded = torch.autograd.is_multithreading_enabled() and not self._graph.lent
        threads = torch.autograd.set_multithreading_enabled(is_threaded)
        with threads, no_autocast, seeded_generator(self._device) as generator:
            rng = Rng(generator, key, place)
            rng.seed(0, True, 0)  # for draws that no block announces
            yield rng


def _to(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(device, non_blocking=device.type != "cpu")


def _on_host(inputs: NamedTensors) -> bool:
    return all(tensor.is_cpu for tensor in inputs.values())
