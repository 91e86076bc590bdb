"""Finds out whether an eager region keeps rows apart. It may want true ids, so the other rows lend it theirs."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from stageplan.capture.batch import Batch
from stageplan.capture.eager.layers.lending import Laps, Loan
from stageplan.capture.eager.rehearsing.sparing import made_up
from stageplan.capture.eager.state import BufferWrite, NoValues, OwnState
from stageplan.capture.probe_runs import Runs, Tensors, agree
from stageplan.capture.state.reads import Address
from stageplan.capture.state.trees import leaves_of
from stageplan.capture.state.variables import At
from stageplan.capture.tracing.watcher import DROPOUTS
from stageplan.ir import ROWS, Graph, Operator, Sizes, Value
from stageplan.ir.traits import SDPA
from stageplan.ir.values import sum_dtype
from stageplan.ir.work import Site
from stageplan.modules import restoring_dicts
from stageplan.passes.batch.rows import Probed
from stageplan.torch_internals import own_tensors

_MOST_WEIGHTS, _MOST_FLOPS = 2**27, 2e10
"""A larger region is probed only on the first real batch."""
_SCALES = 1, 1e3, -1e3
"""Of the other rows. A branch on the whole batch's largest entry, say, is then taken both ways."""


def is_affordable(call: Operator, sizes: Sizes) -> bool:
    forward_flops, _ = call.target.flops(Site(call, sizes, {}, ()))
    return forward_flops <= _MOST_FLOPS and sum(math.prod(each.shape) for each in call.args["weights"]) <= _MOST_WEIGHTS


def may_keep_rows_apart(graph: Graph, call: Operator) -> bool:
    """A result without rows may be a table, the same for every piece. A number is taken for a sum over the rows."""
    without_rows = (value for value in call.outputs if not value.has_rows)
    return all(value.ndim > 1 and value not in graph.differentiable for value in without_rows)


def _is_a_record(state: OwnState, place: Address | BufferWrite) -> bool:
    """Tensors that are stored to be looked at. Anything else, such as a count of tokens, needs the whole batch."""
    if isinstance(place, BufferWrite) or type(state.reads.ref(place).get()) is torch.Tensor:
        return False
    leaves = leaves_of(state.first_run[place]).values()
    return all(leaf is None or leaf is NoValues or isinstance(leaf, torch.Tensor | At) for leaf in leaves)


def _moved_on(buffer: torch.Tensor | None) -> torch.Tensor | None:
    """Another value for one that is a single number, or floats that are all zero."""
    if buffer is None or buffer.is_meta or (buffer.numel() != 1 and (not buffer.is_floating_point() or buffer.any())):
        return None
    return ~buffer if buffer.dtype == torch.bool else buffer + (0.5 if buffer.is_floating_point() else 2**20)


class _WithoutDropout(TorchFunctionMode):
    """Where shapes depend on values, other rows would shift which numbers a row draws."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func in DROPOUTS:
            return args[0] if args else kwargs["input"]
        if getattr(func, "__name__", "") == SDPA and "dropout_p" in (kwargs or {}):
            kwargs = {**kwargs, "dropout_p": 0.0}
        return func(*args, **(kwargs or {}))


class RegionRuns(Runs):
    def on_sample(self, sample: Batch) -> Probed | None:
        graph, rows = self.graph, self.sizes(ROWS)
        named = {name: value for name, value in graph.inputs.items() if name in sample.tensors}
        given = sample.resized({name: self.sizes.shape(value) for name, value in named.items()}, range(sample.rows))
        known = graph.constants_on_host() | {value: given[name] for name, value in named.items()}
        known |= {value: made_up(tensor.shape, tensor.dtype) for value, tensor in known.items() if tensor.is_meta}
        drawn = {
            value for name, value in named.items() if value.dtype.is_floating_point and name not in sample.pictures
        }

        def follows_from_batch(operator: Operator) -> bool:
            return operator.output not in graph.staged

        def operand(value: Value) -> torch.Tensor:
            if value in graph.parameter_names:
                return made_up(value.shape, self._dtype(value), is_weight=True).to(self.device)
            found = None if value in drawn else graph.evaluate(value, self.sizes, known, follows_from_batch)
            return self._made_up(value, rows, False) if found is None else found.to(self.device, self._dtype(value))

        return self._verdict(list(map(operand, self.operator.inputs)))

    def hold_for_real(self, inputs: Sequence[Any]) -> bool:
        """Its weights get no gradients, for which the plan has left no memory. If some are lent, nothing does."""
        call, loans = self.operator, {at: each for at, each in enumerate(inputs) if isinstance(each, Loan)}
        self._trained = frozenset() if loans else self._trained - self.graph.parameter_names.keys()
        if not loans:
            return self._verdict(inputs) is not None
        # Ranks may make other numbers of runs, so all of them share their laps.
        laps = Laps(call.target.lent_layers, loans, None, call.target.used.update)
        weights = [loans.get(at, value) for at, value in enumerate(call.args["weights"], len(call.args["tensors"]))]
        self.operator = dataclasses.replace(call, args={**call.args, "weights": weights, "laps": laps})
        verdict = self._verdict([each for at, each in enumerate(inputs) if at not in loans])
        laps.finish()
        return verdict is not None

    def _dtype(self, value: Value) -> torch.dtype:
        return sum_dtype(value.dtype) if self.is_widened else value.dtype

    def _verdict(self, inputs: Sequence[torch.Tensor]) -> Probed | None:
        call, rows, state = self.operator, self.sizes(ROWS), self.operator.target.invocation.state
        self.operator = dataclasses.replace(call, args={**call.args, "dtype": list(map(self._dtype, call.outputs))})
        given: Tensors = [*inputs, *(self._made_up(value, rows, False) for value in call.outputs)]
        if rows == 1:
            given, rows = self._joined(given, 1, given, 1), 2
        state.forget_runs()
        if narrowest := call.target.measured.autocast:
            self._coarsest_step = torch.finfo(narrowest).eps
        try:
            with _WithoutDropout():
                verdict = self._verdict_on(given, rows)
            places = {place for run in state.runs for place in run}
            differing = {
                place for place in places if any(run.get(place) != state.runs[0].get(place) for run in state.runs)
            }
            state.follows_rows |= {place for place in differing if _is_a_record(state, place)}
            if not verdict or not differing <= state.follows_rows:
                return None
            return verdict if self._holds_for_other_buffers(given, rows) else None
        finally:
            state.forget_runs()

    def _holds_for_other_buffers(self, given: Tensors, rows: int) -> bool:
        """A flag, a count of steps or a factor that warms up may let the rows interact later, with no new capture."""
        modules = self.operator.target.invocation.state.modules.values()
        tables = [own_tensors(module)[1] for module in modules]
        with restoring_dicts(tables), _WithoutDropout(), contextlib.suppress(Exception):  # it may refuse such values
            moved = [
                (table, key, new) for table in tables for key in table if (new := _moved_on(table[key])) is not None
            ]
            if not moved:
                return True
            for table, key, new in moved:
                table[key] = new
            others = [self._other_rows(value, tensor, rows, 1) for value, tensor in zip(self._values, given)]
            return self._ignores_other_rows(given, others, self._run(given, rows), rows)
        return True

    def _verdict_on(self, given: Tensors, rows: int) -> Probed | None:
        whole = self._run(given, rows)
        has_floats = any(value in self.places and value.dtype.is_floating_point for value in self.operator.inputs)
        for scale in _SCALES if has_floats else _SCALES[:1]:
            others = [self._other_rows(value, tensor, rows, scale) for value, tensor in zip(self._values, given)]
            with contextlib.suppress(Exception):  # the region may refuse such values
                if not self._ignores_other_rows(given, others, whole, rows):
                    return None
        if not agree(whole, self._run(given, rows, seed=1)):
            return Probed.RANDOM
        try:
            return Probed.PLAIN if self._adds_up(given, whole, rows) else None
        except Exception:
            return None

    def _other_rows(self, value: Value, tensor: torch.Tensor | None, rows: int, scale: float) -> torch.Tensor | None:
        if tensor is None or value not in self.places:
            return None
        if value.dtype.is_floating_point:
            return scale * self._made_up(value, rows, True)
        return self._folded(value, self._unfolded(value, tensor, rows).roll(1, 0))
