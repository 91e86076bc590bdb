"""Moves work on a single parameter, such as a weight penalty, to where the model uses that parameter.

Left in the loss, a penalty on every weight would make the last stage hold the whole model.
"""

import dataclasses

from stageplan.ir import Builder, Graph, Operator, Value, aten


def move_penalties(graph: Graph) -> Graph:
    graph = _copy_held_outputs(graph)
    source = {value: value for value in graph.parameters.values()}
    first_use: dict[Value, Operator] = {}
    alone: list[Operator] = []
    for operator in graph.operators:
        sources = {source.get(value) for value in operator.inputs}
        if len(sources) == 1 and None not in sources:
            source.update(dict.fromkeys(operator.outputs, source[operator.inputs[0]]))
            alone.append(operator)
        else:
            for value in (value for value in operator.inputs if value in source):
                first_use.setdefault(source[value], operator)

    # Only what ends in a number, or in an output, is moved: anything larger would have to cross the cuts.
    ends = [op.output for op in alone if op.output.shape == () or op.output in graph.outputs.values()]
    position = {operator: (at, 0) for at, operator in enumerate(graph.operators)}
    scopes = {}
    for operator in graph.ancestors(ends):
        home = first_use.get(source[operator.output])
        if home and position[home] < position[operator]:
            position[operator], scopes[operator] = (position[home][0], position[operator][0]), home.scope
    ordered = sorted(graph.operators, key=position.__getitem__)
    operators = tuple(dataclasses.replace(op, scope=scopes[op]) if op in scopes else op for op in ordered)
    return dataclasses.replace(graph, operators=operators)


def _copy_held_outputs(graph: Graph) -> Graph:
    """An output that is a parameter, or a written buffer, gets an operator: only blocks can read those."""
    builder = Builder()
    outputs = {
        name: builder.emit_like(aten.clone.default, value)
        if value in graph.staged and value not in graph.producers
        else value
        for name, value in graph.outputs.items()
    }
    return dataclasses.replace(graph, operators=(*graph.operators, *builder.operators), outputs=outputs)
