"""Whether a graph's experts can be divided among ranks."""

import math
from collections.abc import Collection

from stageplan.ir import Graph, Trait, Value


def expert_count(graph: Graph) -> int:
    """What every layer's count is a multiple of."""
    return math.gcd(*(op.target.experts for op in graph.operators if op.is_a(Trait.ROUTED)))


def objection_to_dividing(graph: Graph) -> str | None:
    if not graph.divided:
        return "the model has no experts in a form that stageplan recognises"
    return _other_use(graph, [value for value in graph.parameters.values() if value in graph.divided])


def objection_to_plan(graph: Graph, divided: Collection[str]) -> str | None:
    """To running the graph under a plan that divides these parameters."""
    for name, value in graph.parameters.items():
        if value in graph.divided and name not in divided:
            return f"the model uses {name} as experts, which the plan does not divide"
    return _other_use(graph, [graph.parameters[name] for name in divided])


def _other_use(graph: Graph, parameters: Collection[Value]) -> str | None:
    for value in parameters:
        for user in graph.consumers.get(value, ()):
            if not user.is_a(Trait.ROUTED) or user.inputs.count(value) != user.target.divided(user).count(value):
                return f"{user.describe()} needs all the experts of {graph.parameter_names[value]}"
    return None
