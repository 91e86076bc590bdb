"""Linear layers, and which of their weights' gradients a zero-bubble schedule can put off."""

from typing import NamedTuple

from stageplan.ir.graph import Graph
from stageplan.ir.operator import Operator
from stageplan.ir.traits import Trait
from stageplan.ir.values import Value


class LinearOperands(NamedTuple):
    data: Value
    weight: Value
    bias: Value | None
    features: int
    """The weight's dimension for the result's features."""


def linear_operands(operator: Operator) -> LinearOperands | None:
    """If it is a plain linear layer of real numbers, without autocast."""
    args = operator.args
    if operator.is_a(Trait.LINEAR_LAYER):
        found = LinearOperands(args["input"], args["weight"], args["bias"], 0)
    elif operator.is_a("addmm", alpha=1, beta=1):
        found = LinearOperands(args["mat1"], args["mat2"], args["self"], 1)
    else:
        return None
    data, weight, bias, features = found
    is_plain = weight.ndim == 2 and data.ndim > 1 and (bias is None or bias.shape == (weight.shape[features],))
    return found if is_plain and weight.dtype.is_floating_point and not operator.autocast else None


def deferrable_weight(graph: Graph, operator: Operator) -> Value | None:
    """The parameter of a product whose gradient can be computed later than its input's, if it has one."""
    if not (found := linear_operands(operator)) or found.weight not in graph.parameter_names:
        return None
    return found.weight if graph.differentiable.issuperset([found.data, found.weight, operator.output]) else None


def defers(graph: Graph, operator: Operator) -> bool:
    """Whether it has any such parameter. Experts have their stacks."""
    if operator.is_a(Trait.ROUTED):
        trained = graph.differentiable.intersection(operator.inputs[3:])
        return bool(trained) and trained <= graph.divided and operator.args["tokens"] in graph.differentiable
    return deferrable_weight(graph, operator) is not None
