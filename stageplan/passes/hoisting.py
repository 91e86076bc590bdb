"""Moves parts of a loss up to the layers whose values they take, so that only a few numbers cross the cuts."""

import dataclasses
from collections.abc import Mapping

from stageplan.ir import Builder, Graph, Operator, Trait, Value, aten


def hoist_row_sums(graph: Graph) -> Graph:
    """A balancing loss takes every layer's router logits. Left in the loss, they would all go through the pipeline."""
    with_weights = graph.users(*graph.parameter_names)
    last_layer = max(map(graph.positions.__getitem__, with_weights), default=len(graph.operators))
    return _moved(graph, _homes(graph, last_layer))


def move_penalties(graph: Graph) -> Graph:
    """Work on a single parameter. Left in the loss, a penalty on every weight would make one stage hold them all."""
    graph = _copy_held_outputs(graph)
    source = {value: value for value in graph.parameters.values()}
    first_use: dict[Value, Operator] = {}
    ends = []
    for operator in graph.operators:
        sources = {source.get(value) for value in operator.inputs}
        if len(sources) == 1 and None not in sources:
            source.update(dict.fromkeys(operator.outputs, source[operator.inputs[0]]))
            # Only what ends in a number, or in an output, is moved: anything larger would have to cross the cuts.
            if operator.output.shape == () or operator.output in graph.outputs.values():
                ends.append(operator.output)
        else:
            for value in (value for value in operator.inputs if value in source):
                first_use.setdefault(source[value], operator)
    homes = {operator: first_use.get(source[operator.output], operator) for operator in graph.ancestors(ends)}
    return _moved(graph, {op: home for op, home in homes.items() if graph.positions[home] < graph.positions[op]})


def _moved(graph: Graph, homes: Mapping[Operator, Operator]) -> Graph:
    """Each of these operators goes after its home, and into that one's module."""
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


def _copy_held_outputs(graph: Graph) -> Graph:
    """An output that is a parameter, or a written buffer, gets an operator: only blocks can read those."""
    builder, outputs = Builder(), dict(graph.outputs)
    for name, value in graph.outputs.items():
        if value in graph.staged and value not in graph.producers:
            outputs[name] = builder.emit_like(aten.clone.default, value)
    return dataclasses.replace(graph, operators=(*graph.operators, *builder.operators), outputs=outputs)
