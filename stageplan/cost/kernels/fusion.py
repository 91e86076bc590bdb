"""What `torch.compile` is assumed to make of a block: each chain of light operators becomes one kernel.

Such a kernel moves only the tensors at its ends, and its backward computes the rest again rather than keep it.
"""

from collections.abc import Iterator

from stageplan.ir import Block, Graph, Operator, Trait, Value
from stageplan.ir.custom_functions import FunctionCall


class Fusion:
    def __init__(self, graph: Graph, block: Block) -> None:
        self._graph, self._block = graph, block
        self._own = set(block.operators)
        self.fused = {
            op
            for op in block.operators
            if not op.is_a(Trait.PRODUCT, Trait.EAGER, Trait.SCAN) and not isinstance(op.target, FunctionCall)
        }

    def _maker(self, value: Value) -> Operator | None:
        """The fused operator that computes the value, or the value that it is a view of."""
        producer = self._graph.producers.get(value)
        if producer is None or producer not in self.fused:
            return None
        return self._maker(producer.inputs[0]) if producer.is_view else producer

    def _is_needed_whole(self, value: Value) -> bool:
        users = [user for user in self._graph.consumers.get(value, ()) if user in self._own]
        return value in self._block.outputs or any(
            user not in self.fused or (user.is_view and any(map(self._is_needed_whole, user.outputs))) for user in users
        )

    def moves(self, operator: Operator, value: Value) -> bool:
        """Whether the operator reads or writes one of its tensors in memory."""
        if operator not in self.fused:
            return True
        return self._is_needed_whole(value) if value in operator.outputs else self._maker(value) is None

    def saved_instead(self, operator: Operator, position: int) -> Iterator[tuple[Operator, int]]:
        """What is kept in place of a tensor that an operator saves. Each is a position among an operator's tensors."""
        if operator not in self.fused:
            yield operator, position
            return
        count = len(operator.inputs)
        pending = [(operator, at) for at in ([position] if position < count else range(count))]
        seen = set(pending)
        while pending:
            user, at = pending.pop()
            if (maker := self._maker(user.inputs[at])) is None:
                yield user, at
            else:
                new = [(maker, n) for n in range(len(maker.inputs)) if (maker, n) not in seen]
                pending += new
                seen.update(new)
