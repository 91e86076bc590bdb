"""Which weights' gradients a zero-bubble schedule can put off."""

from stageplan.ir.graph import Graph
from stageplan.ir.operator import Operator
from stageplan.ir.traits import Trait
from stageplan.ir.values import Value


def deferrable_weight(graph: Graph, operator: Operator) -> Value | None:
    """The parameter of a product whose gradient can be computed later than its input's, if it has one."""
    args = operator.args
    if operator.is_a(Trait.LINEAR_LAYER):
        data, weight, bias, features = args["input"], args["weight"], args["bias"], 0
    elif operator.is_a("addmm", alpha=1, beta=1):
        data, weight, bias, features = args["mat1"], args["mat2"], args["self"], 1
    else:
        return None
    is_plain = weight.ndim == 2 and data.ndim > 1 and (bias is None or bias.shape == (weight.shape[features],))
    is_trained = graph.differentiable.issuperset([data, weight, operator.output])
    is_real = weight.dtype.is_floating_point and not operator.autocast
    return weight if is_plain and is_trained and is_real and weight in graph.parameter_names else None
