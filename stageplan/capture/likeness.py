"""Whether a graph that was traced with stand-ins for its variables computes what the plain one does."""

import math
from collections import Counter
from collections.abc import Iterator

import torch

from stageplan.capture.capture import Capture
from stageplan.capture.variables import is_number
from stageplan.ir.graph import Graph, Value, leaves
from stageplan.passes.rows import SHAPE_ARGUMENTS

_NOT_COMPARED = ("to", "full", "scalar_tensor", "detach")
_CPU = torch.device("cpu")


def compute_alike(with_numbers: Capture, with_stand_ins: Capture, variables: tuple[str, ...]) -> bool:
    """They need not: a model may ask for a variable's type, and a tensor's arithmetic is not always Python's."""
    plain, general = with_numbers.graph, with_stand_ins.graph
    if not _floats(general) <= _floats(plain) or _outline(plain) != _outline(general):
        return False
    found = list(_scalars(with_stand_ins, variables))
    fixed = Counter(number for number, is_derived in found if not is_derived)
    replaced = Counter(number for number, _ in _scalars(with_numbers, ())) - fixed
    derived = (number for number, is_derived in found if is_derived)
    return all(any(math.isclose(number, other, rel_tol=1e-6) for other in replaced) for number in derived)


def _scalars(capture: Capture, variables: tuple[str, ...]) -> Iterator[tuple[float, bool]]:
    """The numbers that enter arithmetic with tensors, before any cast, and whether each follows from a variable."""
    whole = capture.whole_batch
    constants = {value: tensor.cpu() for value, tensor in whole.graph.constants.items() if not value.ndim}
    for graph in filter(None, [whole.graph, whole.totals, whole.tail]):
        known, uncast = dict(constants), dict[Value, Value]()
        derived = {value for value in known if capture.sources.get(value) in variables}
        for operator in graph.operators:
            is_scalar = len(operator.outputs) == 1 and not operator.output.ndim and not operator.is_random
            if is_scalar and all(value in known for value in operator.inputs):
                (known[operator.output],) = operator.run(map(known.__getitem__, operator.inputs), capture.sizes, _CPU)
                derived.update(operator.outputs if derived.intersection(operator.inputs) else ())
                if operator.name == "to":
                    uncast[operator.output] = uncast.get(operator.inputs[0], operator.inputs[0])
                continue
            for leaf in leaves([arg for name, arg in operator.args.items() if name not in SHAPE_ARGUMENTS]):
                if isinstance(leaf, Value) and leaf in known and not leaf.dtype.is_complex:
                    yield float(known[uncast.get(leaf, leaf)]), leaf in derived
                elif is_number(number := capture.sizes(leaf)):
                    yield number, False


def _outline(graph: Graph) -> list[object]:
    """Without the arithmetic between the variables themselves, which Python did for the numbers."""
    return [
        (
            operator.name.replace("rsub", "sub"),
            [(value.shape, value.ndim and value.dtype) for value in operator.outputs],
        )
        for operator in graph.operators
        if operator.name not in _NOT_COMPARED and (operator.output.ndim or operator.output in graph.staged)
    ]


def _floats(graph: Graph) -> Counter[float]:
    staged = (operator for operator in graph.operators if operator.output.ndim or operator.output in graph.staged)
    return Counter(leaf for operator in staged for leaf in leaves([*operator.args.values()]) if isinstance(leaf, float))
