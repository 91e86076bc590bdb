"""The metrics that read a head's logits beside its loss, and that its region gives too: accuracy and entropy."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from stageplan.ir.graph import Graph
from stageplan.ir.operator import Operator
from stageplan.ir.values import Value
from stageplan.regions.head.region import READINGS
from stageplan.regions.head.views import is_over_classes, keeps_logits


class Readers(NamedTuple):
    first: int
    """How many of the chain's steps come before the first reader."""
    paths: dict[Value, list[Operator]]
    """For each reader's result: the operators that lead to it from there."""


def readers_of(graph: Graph, chain: Sequence[Operator], loss: Operator) -> Readers | None:
    """`chain` leads from the product to the loss. None if anything else uses the logits."""
    results, paths = graph.results, dict[Value, list[Operator]]()

    def follow(path: list[Operator]) -> bool:
        last = path[-1]
        if last.name in READINGS:
            paths[last.output] = path
            return is_over_classes(last) and last.output not in graph.differentiable and not last.autocast
        is_open = keeps_logits(last) and last.output not in results
        return is_open and all(follow([*path, user]) for user in graph.consumers.get(last.output, ()))

    first = len(chain)
    for at, (step, following) in enumerate(zip(chain, [*chain[1:], loss]), 1):
        others = [user for user in graph.consumers[step.output] if user.output is not following.output]
        first = min(first, at) if others else first
        if step.output in results or not all(follow([*chain[first:at], user]) for user in others):
            return None
    between = [step for step in chain[first:] if step.name != "permute"]
    is_after_permute = chain[-1].name == "permute" and len(graph.consumers[chain[-1].output]) > 1
    return Readers(first, paths) if all(map(keeps_logits, between)) and not is_after_permute else None


def with_readers_after(graph: Graph, readers: Readers, loss: Operator) -> Graph | None:
    """The region takes the loss's place, so what uses a reading must follow that. None if the loss itself does."""
    end, late = graph.operators.index(loss), set(readers.paths)
    before, after = list[Operator](), list[Operator]()
    for operator in graph.operators[:end]:
        if operator.output in late or not late.isdisjoint(operator.inputs):
            late.update(operator.outputs)
        (after if operator.output in late else before).append(operator)
    if not late.isdisjoint(loss.inputs):
        return None
    return dataclasses.replace(graph, operators=(*before, loss, *after, *graph.operators[end + 1 :]))
