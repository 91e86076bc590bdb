"""Keeps a parameter's gradient from sharing memory with another tensor.

A sum passes its gradient on as it is, and autograd takes a view of that as a parameter's `.grad` without a copy. The
memory may be a receive buffer, a deferred product's factor or another parameter's gradient, and the next microbatch
would be added into it.
"""

import torch

from stageplan.ir import Block, Graph, Operator, Region, Trait, Value
from stageplan.sharding.collectives import Conversion

OWN_GRADIENT = Conversion(lambda tensor: tensor, torch.clone)


def may_share_gradient(graph: Graph, block: Block) -> set[Value]:
    """The block's trained parameters, but for those whose gradients a product, a norm or a lookup makes anew."""
    shared = set(block.outputs)
    for operator in reversed(block.operators):
        if not operator.is_view:
            shared.update(value for value in operator.inputs if not _gets_new_gradient(operator, value))
        elif not shared.isdisjoint(operator.outputs):
            shared.update(operator.inputs)
    return {value for value in shared if value in graph.parameter_names and value in graph.differentiable}


def _gets_new_gradient(operator: Operator, value: Value) -> bool:
    names = {name for name, operand in operator.operands if operand is value}
    if isinstance(operator.target, Region) and operator.target.makes_new_gradients:
        return True
    if operator.is_a(Trait.NORM):
        return names <= {"weight", "bias"}
    if operator.is_a("linear", "addmm") and names <= {"bias", "self"}:
        return value.ndim < operator.output.ndim  # a sum over the rows
    is_factor = not names.isdisjoint({"weight", "mat2", "other"})
    return operator.is_a("mul") or (is_factor and operator.is_a(Trait.PRODUCT, "embedding"))
