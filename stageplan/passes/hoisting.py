"""Moves a loss's sums over an early layer's values to that layer, so that only the sums cross the cuts.

A balancing loss takes every layer's router logits. Left in the loss, they would all be sent through the pipeline.
"""

import dataclasses

from stageplan.ir.graph import Graph
from stageplan.ir.operator import Operator
from stageplan.ir.values import Value


def hoist_row_sums(graph: Graph) -> Graph:
    position = {operator: at for at, operator in enumerate(graph.operators)}
    weighted = [at for op, at in position.items() if not graph.parameter_names.keys().isdisjoint(op.inputs)]
    homes = _homes(graph, position, max(weighted, default=len(position)))
    if not homes:
        return graph
    guests: dict[Operator, list[Operator]] = {}
    for operator, home in homes.items():
        guests.setdefault(home, []).append(operator)
    placed: dict[Operator, Operator] = {}

    def place(operator: Operator) -> None:
        """With what it needs of the batch."""
        if operator not in placed:
            for source in filter(None, map(graph.producers.get, operator.inputs)):
                place(source)
            home = homes.get(operator)
            placed[operator] = dataclasses.replace(operator, scope=home.scope) if home else operator

    for operator in graph.operators:
        for each in (operator, *guests.get(operator, ())):
            place(each)
    return dataclasses.replace(graph, operators=tuple(placed.values()))


def _homes(graph: Graph, position: dict[Operator, int], last_layer: int) -> dict[Operator, Operator]:
    """For each operator that moves, the one after which it goes: the last of the model's that it needs."""
    late, results = graph.operators[last_layer + 1 :], set(graph.outputs.values())
    moving = {op for op in late if op.output in graph.staged and not op.is_random and _may_move(op)}
    while True:
        homes: dict[Operator, Operator] = {}
        for operator in (each for each in late if each in moving):
            sources = [graph.producers.get(value) for value in operator.inputs if value in graph.staged]
            known = [homes.get(source, source) for source in sources if source]
            is_of_sums = _has_rows(operator.inputs[0]) or any(source in homes for source in sources)
            if (
                len(known) == len(sources)
                and is_of_sums
                and position[home := max(known, key=position.__getitem__)] < last_layer
            ):
                homes[operator] = home
        for operator in reversed(list(homes)):
            large = [value for value in operator.outputs if _has_rows(value)]
            users = (user for value in large for user in graph.consumers.get(value, ()))
            if not results.isdisjoint(large) or any(user not in homes for user in users):
                del homes[operator]
        if len(homes) == len(moving):
            return homes
        moving = set(homes)


def _may_move(operator: Operator) -> bool:
    return _has_rows(operator.output) or operator.name in ("sum", "mean", "add", "to", "reshape")


def _has_rows(value: Value) -> bool:
    return value.has_rows
