"""Moves a loss's sums over an early layer's values to that layer, so that only the sums cross the cuts.

A balancing loss takes every layer's router logits. Left in the loss, they would all be sent through the pipeline.
"""

import dataclasses

from stageplan.ir import Graph, Operator, Trait


def hoist_row_sums(graph: Graph) -> Graph:
    with_weights = graph.users(*graph.parameter_names)
    homes = _homes(graph, max(map(graph.positions.__getitem__, with_weights), default=len(graph.operators)))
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


def _homes(graph: Graph, last_layer: int) -> dict[Operator, Operator]:
    """For each operator that moves, the one after which it goes: the last of the model's that it needs."""
    late, position = graph.operators[last_layer + 1 :], graph.positions
    moving = {op for op in late if op.output in graph.staged and not op.is_random and _may_move(op)}
    while True:
        homes: dict[Operator, Operator] = {}
        for operator in (each for each in late if each in moving):
            sources = [graph.producers.get(value) for value in operator.inputs if value in graph.staged]
            known = [homes.get(source, source) for source in sources if source]
            is_of_sums = operator.inputs[0].has_rows or any(source in homes for source in sources)
            home = max(known, key=position.__getitem__) if len(known) == len(sources) else None
            if home and is_of_sums and position[home] < last_layer:
                homes[operator] = home
        for operator in reversed(list(homes)):
            large = [value for value in operator.outputs if value.has_rows]
            if not graph.results.isdisjoint(large) or any(user not in homes for user in graph.users(*large)):
                del homes[operator]
        if len(homes) == len(moving):
            return homes
        moving = set(homes)


def _may_move(operator: Operator) -> bool:
    return operator.output.has_rows or operator.is_a(Trait.SUM, Trait.COPY, "add")
