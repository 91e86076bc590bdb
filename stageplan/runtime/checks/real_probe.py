"""Probes the operators that have no rule again, on the first real batch: made-up values may have hidden something."""

import torch

from stageplan.capture.probe import RowProbe
from stageplan.errors import LayoutError
from stageplan.ir import Operator
from stageplan.lower.codegen import LoweringContext
from stageplan.passes.batch.whole_batch import WholeBatch


class RealProbe:
    """Generated code calls it with each such operator and its inputs."""

    def __init__(self, whole_batch: WholeBatch, context: LoweringContext) -> None:
        self._probe, self._row_dims = RowProbe(context.graph, context.sizes, context.device), whole_batch.row_dims
        self._refuted: list[Operator] = []

    def __call__(self, operator: Operator, *inputs: torch.Tensor) -> None:
        places = {v: self._row_dims[v] for v in (*operator.inputs, *operator.outputs) if v in self._row_dims}
        if places and not self._probe.on_real_values(operator, places, inputs):
            self._refuted.append(operator)

    def check(self) -> None:
        if self._refuted:
            raise LayoutError(
                f"{self._refuted[0].describe()} has no sharding rule. It kept the rows apart on made-up values, "
                "but on this batch a row's result depends on the others. Nothing has been changed. Plan again with "
                "Layout(dp=1, microbatches=1), or give it a Rule in which the rows' dimension is `_`."
            )
