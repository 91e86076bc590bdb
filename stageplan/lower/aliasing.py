"""Keeps a parameter's gradient from sharing memory with another tensor.

A sum passes its gradient on as it is, and autograd takes a view of that as a parameter's `.grad` without a copy. The
memory may be a receive buffer, a deferred product's factor or another parameter's gradient, and the next microbatch
would be added into it.
"""

import torch

from stageplan.ir.blocks import Block
from stageplan.ir.graph import Graph, Operator, Value
from stageplan.ir.operators import EXPERTS, is_product
from stageplan.sharding.collectives import Conversion

OWN_GRADIENT = Conversion(lambda tensor: tensor, torch.clone)
_NORMS = ("layer_norm", "rms_norm", "group_norm")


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
    if operator.name == EXPERTS:
        return True
    if operator.name in _NORMS:
        return names <= {"weight", "bias"}
    if operator.name in ("linear", "addmm") and names <= {"bias", "self"}:
        return value.ndim < operator.output.ndim  # a sum over the rows
    is_factor = not names.isdisjoint({"weight", "mat2", "other"})
    return operator.name == "mul" or (is_factor and (is_product(operator) or operator.name == "embedding"))
