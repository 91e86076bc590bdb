"""Checks ids, labels and positions against the tables that they index."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from stageplan.errors import InputError
from stageplan.ir.graph import Graph
from stageplan.ir.operator import Operator
from stageplan.ir.values import Sizes, Value


class IndexLimit(NamedTuple):
    user: Operator
    entries: int
    ignored: int | None = None


def index_limits(graph: Graph) -> dict[IndexLimit, Value]:
    """The ids and labels that follow from the batch."""
    limits: dict[IndexLimit, Value] = {}
    for operator in graph.operators:
        args = operator.args
        if operator.is_a("embedding") and args["indices"] not in graph.staged:
            limits[IndexLimit(operator, args["weight"].shape[0])] = args["indices"]
        elif "ignore_index" in args and args["target"] not in graph.staged:
            classes = args["self"].shape[min(1, args["self"].ndim - 1)] if "self" in args else args["weight"].shape[0]
            if not args["target"].dtype.is_floating_point:
                limits[IndexLimit(operator, classes, args["ignore_index"])] = args["target"]
    return {limit: value for limit, value in limits.items() if isinstance(limit.entries, int)}


def check_indices(indices: Mapping[IndexLimit, torch.Tensor]) -> None:
    """An index out of range would raise on one rank only, halfway through the step."""
    for (user, limit, ignored), tensor in indices.items():
        outside = (tensor < 0) | (tensor >= limit)
        if ignored is not None:
            outside &= tensor != ignored
        if outside.any():
            raise InputError(
                f"The batch gives the index {int(tensor[outside][0])} to {user.describe()}, which takes 0 to "
                f"{limit - 1}. Check the tokenizer, the labels and the sequence length against the model's config."
            )


def check_positions(graph: Graph, sizes: Sizes) -> None:
    """Indices that follow from the sizes alone can be checked before there is a batch."""
    sizes, known = sizes.with_rows(1), graph.constants_on_host()
    for key, value in index_limits(graph).items():
        if (indices := graph.evaluate(value, sizes, known)) is not None:
            check_indices({key: indices})
