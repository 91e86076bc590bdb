"""What reads a head's logits beside its loss, and that its region gives too, such as an accuracy or an entropy."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from stageplan.ir import Graph, Operator, Value
from stageplan.ir.patterns import is_along_last_dim
from stageplan.regions.head.region import READINGS, WITH_GRADIENTS
from stageplan.regions.head.views import keeps_logits


class Readers(NamedTuple):
    first: int
    """How many of the chain's operators come before the first reader."""
    paths: dict[Value, list[Operator]]
    """For each reader's result: the operators that lead to it from there."""


def readers_of(graph: Graph, chain: Sequence[Operator], loss: Operator) -> Readers | None:
    """`chain` leads from the product to the loss. None if anything else uses the logits."""
    paths: dict[Value, list[Operator]] = {}

    def follow(path: list[Operator]) -> bool:
        last = path[-1]
        if last.name in READINGS:
            paths[last.output] = path
            may_train = last.name in WITH_GRADIENTS and loss.output in graph.differentiable
            return (
                is_along_last_dim(last) and (may_train or last.output not in graph.differentiable) and not last.autocast
            )
        is_open = keeps_logits(last) and last.output not in graph.results
        return is_open and all(follow([*path, user]) for user in graph.users(last.output))

    first = len(chain)
    for at, (operator, following) in enumerate(zip(chain, [*chain[1:], loss]), 1):
        others = [user for user in graph.consumers[operator.output] if user.output is not following.output]
        first = min(first, at) if others else first
        if operator.output in graph.results or not all(follow([*chain[first:at], user]) for user in others):
            return None
    between = [operator for operator in chain[first:] if not operator.is_a("permute")]
    is_after_permute = chain[-1].name == "permute" and len(graph.consumers[chain[-1].output]) > 1
    return Readers(first, paths) if all(map(keeps_logits, between)) and not is_after_permute else None


def with_readers_after(graph: Graph, readers: Readers, loss: Operator) -> Graph | None:
    """The region takes the loss's place, so what uses a reading must follow that. None if the loss itself does."""
    late = {*map(graph.producers.__getitem__, readers.paths), *graph.descendants(readers.paths)}
    if loss in late:
        return None
    earlier, later = graph.operators[: graph.positions[loss]], graph.operators[graph.positions[loss] + 1 :]
    staying, moving = [op for op in earlier if op not in late], [op for op in earlier if op in late]
    return dataclasses.replace(graph, operators=(*staying, loss, *moving, *later))
