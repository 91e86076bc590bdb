"""Looks back from a value at what makes it. Matchers are written in these terms."""

from collections.abc import Callable, Collection

from stageplan.ir.operator import Operator
from stageplan.ir.traits import Kind
from stageplan.ir.values import Value


class Producers(dict[Value, Operator]):
    """From each value to the operator that makes it."""

    def trail(self, value: Value, passes: Callable[[Operator], object]) -> tuple[Value, list[Operator]]:
        """Goes back along first operands while the operators pass. Gives where that ends, and the way from there."""
        passed: list[Operator] = []
        while (operator := self.get(value)) and operator.inputs and passes(operator):
            passed.insert(0, operator)
            value = operator.inputs[0]
        return value, passed

    def source(self, value: Value, *kinds: Kind) -> Value:
        """What the value is made from, looking through operators of these kinds."""
        while (operator := self.get(value)) and operator.is_a(*kinds):
            value = operator.inputs[0]
        return value

    def maker(self, value: Value, *kinds: Kind, through: Collection[Kind] = (), **args: object) -> Operator | None:
        """The operator that makes the value, if it is of one of these kinds and has these arguments."""
        operator = self.get(self.source(value, *through))
        return operator if operator and operator.is_a(*kinds, **args) else None

    def are_equal(self, first: Value, second: Value) -> bool:
        """Whether they are computed alike, from the same values."""
        pending, seen = [(first, second)], set()
        while pending:
            one, other = pair = pending.pop()
            if one is other or pair in seen:
                continue
            ours, theirs = self.get(one), self.get(other)
            if not ours or not theirs or ours.is_random or ours.outputs.index(one) != theirs.outputs.index(other):
                return False
            calls = [(op.target, op.autocast, op.with_inputs(lambda _: first).args) for op in (ours, theirs)]
            if calls[0] != calls[1]:
                return False
            seen.add(pair)
            pending += zip(ours.inputs, theirs.inputs)
        return True


def is_along_last_dim(operator: Operator) -> bool:
    """Whether it works along the last dimension of its first operand, and no other. That operand is no vector."""
    last = operator.inputs[0].ndim - 1
    return last > 0 and operator.args.get("dim") in (-1, last, [-1], [last])
