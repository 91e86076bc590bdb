"""Keeps a parameter's gradient from sharing memory with another tensor.

A sum passes its gradient on as it is, and autograd takes a view of that as a parameter's `.grad` without a copy. The
memory may be a receive buffer, a put-off product's factor or another parameter's gradient, and the next microbatch
would be added into it.
"""

import torch

from stageplan.graph.blocks import Block
from stageplan.graph.ir import Graph, Operator, Value
from stageplan.graph.products import is_product
from stageplan.lower.conversions import Conversion

OWN_GRADIENT = Conversion(lambda tensor: tensor, torch.clone)


def may_share_gradient(graph: Graph, block: Block) -> set[Value]:
    """The block's trained parameters, but for the weights whose gradients a product or a lookup makes anew."""
    shared = set(block.outputs)
    for operator in reversed(block.operators):
        if not operator.is_view:
            shared.update(value for value in operator.inputs if not _is_weight_of(operator, value))
        elif not shared.isdisjoint(operator.outputs):
            shared.update(operator.inputs)
    return {value for value in shared if value in graph.parameter_names and value in graph.differentiable}


def _is_weight_of(operator: Operator, value: Value) -> bool:
    is_factor = any(operator.args.get(name) is value for name in ("weight", "mat2", "other"))
    return is_factor and (is_product(operator) or operator.name == "embedding")
