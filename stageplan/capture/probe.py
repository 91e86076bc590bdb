"""Finds out whether an operator without a rule keeps rows apart, by running it. A probe can only refute that.

With the shapes and the seed kept, a row's results and gradients must not change when the other rows do. On made-up
values, two parts of a batch must also give what the whole does, which rules out a use of the rows' count or numbers.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch

from stageplan.capture.batch import Batch
from stageplan.capture.eager.probe import RegionRuns, is_affordable, may_keep_rows_apart
from stageplan.capture.probe_runs import Runs
from stageplan.ir import Graph, Operator, Sizes, Trait, Value
from stageplan.ir.blocks import describe_call
from stageplan.passes.batch.rows import Probed
from stageplan.sharding.places import Place

_CPU = torch.device("cpu")
_MADE_UP_ROWS = 4
_MOST_BYTES, _SHORT_LENGTH = 64 << 20, 64
"""An operator that would take more is probed on shorter rows."""


class RowProbe:
    """For the operators of one graph. Equal ones are probed once."""

    def __init__(self, graph: Graph, sizes: Sizes, device: torch.device, sample: Batch | None = None) -> None:
        """An eager region's made-up values are in part the `sample`'s."""
        self._graph, self._sizes, self._device, self._sample = graph, sizes, device, sample
        self._verdicts: dict[str, Probed | None] = {}

    def on_made_up_values(self, operator: Operator, places: Mapping[Value, Place]) -> Probed | None:
        """None also if it cannot be run. `places` says where its operands and results have their rows."""
        is_eager = operator.is_a(Trait.EAGER)
        if (key := self._key(operator, by_family=is_eager)) not in self._verdicts:
            verdicts = self._verdicts_of_region if is_eager else self._verdicts_of_runs
            self._verdicts[key] = next(verdicts(operator, places), None)
        return self._verdicts[key]

    def on_real_values(self, operator: Operator, places: Mapping[Value, Place], inputs: Sequence[torch.Tensor]) -> bool:
        """Of a piece with the probe's own sizes."""
        if (key := self._key(operator)) not in self._verdicts:
            kind = RegionRuns if operator.is_a(Trait.EAGER) else Runs
            run = kind(self._graph, operator, places, self._sizes, self._device, False)
            self._verdicts[key] = operator.rule if run.hold_for_real(inputs) else None
        return self._verdicts[key] is not None

    def _key(self, operator: Operator, by_family: bool = False) -> str:
        forms = {v: (v.shape, v.dtype, v in self._graph.differentiable) for v in operator.inputs}
        call = describe_call(operator, forms)
        return repr((operator.target.invocation.callee.family, call[2:]) if by_family else call)

    def _verdicts_of_region(self, call: Operator, places: Mapping[Value, Place]) -> Iterator[Probed | None]:
        """One that is too large to run here is taken to keep the rows apart, until the first real batch."""
        if not self._sample or not may_keep_rows_apart(self._graph, call):
            return
        sample, sizes = self._sample, self._sizes.with_rows(_MADE_UP_ROWS)
        for each in [sizes] if sample.pictures else [_shortened(sizes), sizes]:
            if not is_affordable(call, each):
                yield None if call.target.measured.may_mix_rows else Probed.PLAIN
            for device in dict.fromkeys([_CPU, self._device]):
                for is_widened in (True, False):
                    with contextlib.suppress(Exception):  # the region may want other values
                        verdict = RegionRuns(self._graph, call, places, each, device, is_widened).on_sample(sample)
                        call.target.invocation.state.follows_rows.clear()  # which counts only if the batch is split
                        yield verdict

    def _verdicts_of_runs(self, operator: Operator, places: Mapping[Value, Place]) -> Iterator[Probed | None]:
        """Float32 shows a weak interaction best, and a bad index does no harm on a CPU. A kernel may take neither."""
        sizes = self._sizes.with_rows(_MADE_UP_ROWS)
        if sum(map(sizes.bytes, places)) > _MOST_BYTES:
            sizes = _shortened(sizes)
        for device in dict.fromkeys([_CPU, self._device]):
            for is_widened in (True, False):
                run, verdicts = Runs(self._graph, operator, places, sizes, device, is_widened), []
                for is_positive in (False, True):
                    with contextlib.suppress(Exception):  # the user's kernel may want other values
                        verdicts.append(run.on_made_up(is_positive))
                if verdicts:
                    yield None if None in verdicts else Probed.RANDOM if Probed.RANDOM in verdicts else Probed.PLAIN


def _shortened(sizes: Sizes) -> Sizes:
    return Sizes({symbol: min(int(number), _SHORT_LENGTH) for symbol, number in sizes.numbers.items()})
