"""Looks back from a value at what makes it. Matchers are written in these terms.

maximum = producers.maker(taken, Trait.MAXIMUM, through=["detach"])
"""

from collections.abc import Callable, Collection

from stageplan.ir.operator import Operator
from stageplan.ir.traits import Kind
from stageplan.ir.values import Value


class Producers(dict[Value, Operator]):
    """From each value to the operator that makes it."""

    def trail(self, value: Value, passes: Callable[[Operator], object]) -> list[Operator]:
        """The operators that lead to the value by their first operands, the last one first, as far as each passes."""
        found = []
        while (operator := self.get(value)) and operator.inputs and passes(operator):
            found.append(operator)
            value = operator.inputs[0]
        return found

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
