"""Checks by machine what a rule claims of an operator's rows."""

import torch

from stageplan.ir.graph import Graph
from stageplan.ir.values import ROWS
from stageplan.passes.batch.rows import follow_rows
from tests.support.graphs import CPU


def check_rows(operator, inputs, sizes):
    """Assert that the operator gives each row alone what it gives it among the others, if its rule says so."""
    graph = Graph((operator,), {str(at): value for at, value in enumerate(operator.inputs)}, {})
    rows = follow_rows(graph)
    dims = rows.dims
    if operator.is_random or rows.mixing or not all(value in dims for value in operator.outputs):
        return

    def last_row(value, tensor):
        if value not in dims:
            return tensor
        place = dims[value]
        by_row = tensor.unflatten(place.dim, (sizes(place.outer), sizes(ROWS), -1))
        return by_row.select(place.dim + 1, -1).flatten(place.dim, place.dim + 1)

    alone = operator.run(list(map(last_row, operator.inputs, inputs)), sizes.with_rows(1), CPU)
    for value, found, whole in zip(operator.outputs, alone, operator.run(inputs, sizes, CPU)):
        torch.testing.assert_close(found, last_row(value, whole), msg=f"{operator.name} mixes rows.")
