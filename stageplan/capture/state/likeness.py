"""Whether a graph that was traced with stand-ins for its variables has the form of the plain one."""

from collections import Counter

from stageplan.ir import Graph, Operator
from stageplan.ir.values import leaves

_NOT_COMPARED = ("to", "full", "scalar_tensor", "detach", "expand", "clone")


def compute_alike(plain: Graph, general: Graph) -> bool:
    """They need not, since no stand-in can pass for a number under `type()`."""
    return _floats(general) <= _floats(plain) and _outline(plain) == _outline(general)


def _compared(graph: Graph) -> list[Operator]:
    """Without the arithmetic between scalars, which may be folded where they are numbers."""
    return [operator for operator in graph.operators if operator.output.ndim or operator.output in graph.staged]


def _outline(graph: Graph) -> list[object]:
    return [
        (operator.name.replace("rsub", "sub"), [(value.shape, value.dtype) for value in operator.outputs])
        for operator in _compared(graph)
        if operator.name not in _NOT_COMPARED
    ]


def _floats(graph: Graph) -> Counter[float]:
    arguments = (leaf for operator in _compared(graph) for leaf in leaves([*operator.args.values()]))
    return Counter(leaf for leaf in arguments if isinstance(leaf, float))
