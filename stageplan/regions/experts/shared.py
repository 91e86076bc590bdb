"""Shared experts, which every token visits. They run while the others' first tokens, or last gradients, travel."""

from collections.abc import Sequence
from typing import NamedTuple

from stageplan.ir import Block, Operator, Trait
from stageplan.ir.custom_functions import has_own_backward


class SharedExperts(NamedTuple):
    """A block's operators, in the order in which they then run."""

    before: Sequence[Operator]
    routed: Operator
    beside: Sequence[Operator]
    """All that the routed experts neither need nor lead to."""
    after: Sequence[Operator]


def shared_experts(block: Block) -> SharedExperts | None:
    routed = [operator for operator in block.operators if operator.is_a(Trait.ROUTED)]
    if len(routed) != 1:
        return None
    needed, reached = set(routed[0].inputs), set(routed[0].outputs)
    for operator in reversed(block.operators):
        if not needed.isdisjoint(operator.outputs):
            needed.update(operator.inputs)
    before, beside, after = list[Operator](), list[Operator](), list[Operator]()
    for operator in block.operators:
        if not reached.isdisjoint(operator.inputs):
            reached.update(operator.outputs)
            after.append(operator)
        elif operator is not routed[0]:
            (beside if needed.isdisjoint(operator.outputs) else before).append(operator)
    has_products = any(operator.is_a(Trait.MATRIX_PRODUCT) for operator in beside)
    keeps_its_place = any(op.is_random or has_own_backward(op) or op.is_a(Trait.EAGER) for op in beside)
    return SharedExperts(before, routed[0], beside, after) if has_products and not keeps_its_place else None
