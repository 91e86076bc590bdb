"""Cuts off the part of a loss in which rows interact, so that it can run once, on the whole batch.

The *tail* is all that follows from such operators. What enters it is small: sums over the rows, as in a balancing or a
Dice loss, or a few numbers for each row, as in a contrastive one. The rest of the graph gives those, piece by piece,
and its backward starts from their gradients. This is GradCache (arXiv 2101.06983), for any loss.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from stageplan.ir.builder import Builder
from stageplan.ir.graph import TO_TAIL, Graph, Operator, Sizes, Value, aten, has_rows
from stageplan.ir.operators import ATTENTION
from stageplan.ir.region import Region
from stageplan.limits import MOST_TAIL_BYTES
from stageplan.passes.rows import Rows

_MOST_SHARE_OF_WEIGHTS = 1 / 4
_MOST_TRIES = 16


class Cut(NamedTuple):
    rest: Graph
    tail: Graph
    """Its inputs are outputs of the rest, by name."""


def cut_off_tail(
    graph: Graph, rows: Rows, interacting: Sequence[Operator], adds_up: Callable[[Value], bool], sizes: Sizes
) -> tuple[Cut | None, str]:
    """With as many of the `interacting` operators as it can take, and the reason why it has no more.

    `adds_up` says whether the pieces of a batch can give a value that depends on all their rows.
    """
    reasons, wanted = _reasons(graph), set(interacting)
    roots = [operator for operator in graph.operators if operator in wanted and operator not in reasons]
    reason = next((reasons[operator] for operator in interacting if operator in reasons), "")
    # The earlier an operator, the more follows from it.
    for first in range(0, len(roots), max(len(roots) // _MOST_TRIES, 1)):
        operators = _tail_from(graph, roots[first:], rows, adds_up)
        if not (objection := _objection(graph, operators, wanted, reasons, rows, sizes)):
            return _cut(graph, operators), reason
        reason = reason or objection
    return None, reason


def tail_bytes(operators: Iterable[Operator], sizes: Sizes) -> int:
    """For the whole batch, if all its values and their gradients were live at once."""
    values = {value for op in operators for value in (*op.inputs, *op.outputs)}
    return 2 * sum(map(sizes.bytes, values))


def _is_batch_norm(operator: Operator) -> bool:
    return "batch_norm" in operator.name or operator.name == "normalize_and_track"


def _may_move_rows(operator: Operator, rows: Rows) -> bool:
    gives_rows = any(has_rows(size) for value in operator.outputs for size in value.shape)
    return gives_rows and operator in rows.mixing and not _is_batch_norm(operator)


def _reasons(graph: Graph) -> dict[Operator, str]:
    """For each operator from which something follows that no tail can have."""
    reasons: dict[Operator, str] = {}
    for operator in reversed(graph.operators):
        users = (user for value in operator.outputs for user in graph.consumers.get(value, ()))
        if _is_batch_norm(operator):
            reasons[operator] = "batch norm is never made exact"
        elif not set(graph.updates.values()).isdisjoint(operator.outputs):
            reasons[operator] = "a buffer is written from the result"
        elif isinstance(operator.target, Region) or operator.name == ATTENTION:
            reasons[operator] = f"{operator.describe()} follows, which is too large to run on the whole batch"
        elif reason := next((reasons[user] for user in users if user in reasons), None):
            reasons[operator] = reason
    return reasons


def _tail_from(
    graph: Graph, roots: Collection[Operator], rows: Rows, adds_up: Callable[[Value], bool]
) -> list[Operator]:
    """All that follows from the roots. It also takes what cannot enter it, such as the numbers of the rows."""
    own, reached, from_batch = set(roots), set[Value](), {*graph.inputs.values(), *graph.staged}
    while True:
        for operator in graph.operators:
            if not from_batch.isdisjoint(operator.inputs):
                from_batch.update(operator.outputs)
            if operator in own or not reached.isdisjoint(operator.inputs):
                own.add(operator)
                reached.update(operator.outputs)
        entering = {value for operator in own for value in operator.inputs} - reached
        if not (more := {graph.producers[v] for v in entering if v in rows.reduced and not adds_up(v)}):
            break
        own |= more
    own.update(graph.ancestors(entering - from_batch))
    return [operator for operator in graph.operators if operator in own]


def _entering(graph: Graph, operators: Sequence[Operator]) -> list[Value]:
    made = {value for operator in operators for value in operator.outputs}
    held = {*graph.constants, *graph.buffers.values()} - graph.staged
    return list(dict.fromkeys(v for op in operators for v in op.inputs if v not in made and v not in held))


def _objection(
    graph: Graph,
    operators: Sequence[Operator],
    interacting: set[Operator],
    reasons: dict[Operator, str],
    rows: Rows,
    sizes: Sizes,
) -> str:
    entering = _entering(graph, operators)
    if reason := next((reasons[op] for op in operators if op in reasons and op.output in graph.staged), None):
        return reason
    # After a sort, say, a piece's rows have moved, and its indices mean nothing to the whole batch.
    may_have_moved = any(op in interacting and _may_move_rows(op, rows) for op in graph.ancestors(entering))
    if may_have_moved or any(value not in rows.dims and any(map(has_rows, value.shape)) for value in entering):
        return "they interact earlier too"
    weights = [math.prod(value.shape) for value in entering if value in graph.parameter_names and value.ndim > 1]
    is_most = sum(weights) > _MOST_SHARE_OF_WEIGHTS * sum(math.prod(value.shape) for value in graph.parameters.values())
    if is_most or not any(value in graph.staged and value in graph.producers for value in entering):
        return "much of the model follows, and would have to run on the whole batch"
    if (size := tail_bytes(operators, sizes)) > MOST_TAIL_BYTES:
        return f"what follows would take {size / 2**30:.1f} GiB, over the limit of {MOST_TAIL_BYTES >> 30}"
    return ""


def _cut(graph: Graph, operators: Sequence[Operator]) -> Cut:
    made = {value for operator in operators for value in operator.outputs}
    inputs = {f"{TO_TAIL}{at}": value for at, value in enumerate(_entering(graph, operators))}
    tail = Graph(
        tuple(operators),
        inputs,
        outputs={name: value for name, value in graph.outputs.items() if value in made},
        buffers=graph.buffers,
        constants=graph.constants,
        gradient_inputs=frozenset(name for name, value in inputs.items() if value in graph.differentiable),
    )
    builder, outputs = Builder(), {name: value for name, value in graph.outputs.items() if name not in tail.outputs}
    for name, value in inputs.items():
        is_real_or_complex = value.dtype.is_floating_point or value.dtype.is_complex
        if value in graph.staged and is_real_or_complex and value not in tail.differentiable:
            value = builder.emit_like(aten.detach.default, value)
        elif value in graph.parameter_names:  # only a block can read it
            value = builder.emit_like(aten.clone.default, value)
        outputs[name] = value
    return Cut(graph.pruned(operators=(*graph.operators, *builder.operators), outputs=outputs), tail)
