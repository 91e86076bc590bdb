"""Cuts off the part of a loss in which rows interact, so that it can run once, on the whole batch.

The *tail* is all that follows from such operators. What enters it is small: sums over the rows, as in a balancing or a
Dice loss, or a few numbers for each row, as in a contrastive one. The rest of the graph gives those, piece by piece,
and its backward starts from their gradients. This is GradCache (arXiv 2101.06983), for any loss.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from stageplan.ir import Builder, Graph, Operator, Output, Region, Role, Sizes, Trait, Value, aten
from stageplan.ir.operator import free_inputs
from stageplan.limits import MOST_TAIL_BYTES
from stageplan.passes.batch.rows import Rows

_MOST_SHARE_OF_WEIGHTS = 1 / 4
_MOST_TRIES = 16


class Cut(NamedTuple):
    rest: Graph
    tail: Graph
    """Its inputs are outputs of the rest, by name."""


def cut_off_tail(
    graph: Graph, rows: Rows, interacting: Sequence[Operator], adds_up: Callable[[Value], bool], sizes: Sizes
) -> Cut | None:
    """With as many of the `interacting` operators as it can take.

    `adds_up` says whether the pieces of a batch can give a value that depends on all their rows.
    """
    barred, wanted = _barred(graph), set(interacting)
    roots = [operator for operator in graph.operators if operator in wanted and operator not in barred]
    # The earlier an operator, the more follows from it.
    for first in range(0, len(roots), max(len(roots) // _MOST_TRIES, 1)):
        operators = _tail_from(graph, roots[first:], rows, adds_up)
        if _can_be_the_tail(graph, operators, wanted, barred, rows, sizes):
            return _cut(graph, operators)
    return None


def tail_bytes(operators: Iterable[Operator], sizes: Sizes) -> int:
    """For the whole batch, if all its values and their gradients were live at once."""
    values = {value for op in operators for value in (*op.inputs, *op.outputs)}
    return 2 * sum(map(sizes.bytes, values))


def _may_move_rows(operator: Operator, rows: Rows) -> bool:
    gives_rows = any(value.has_rows for value in operator.outputs)
    return gives_rows and operator in rows.mixing and not operator.is_a(Trait.BATCH_NORM)


def _barred(graph: Graph) -> set[Operator]:
    """The operators from which something follows that no tail can have: a buffer's write, or a large kernel."""
    barred, written = set[Operator](), set(graph.updates.values())
    for operator in reversed(graph.operators):
        users = graph.users(*operator.outputs)
        is_large = isinstance(operator.target, Region) or operator.is_a(Trait.ATTENTION, Trait.BATCH_NORM)
        if operator.is_a(Trait.EAGER):
            is_large = bool(operator.args["weights"])
        if is_large or not written.isdisjoint(operator.outputs) or not barred.isdisjoint(users):
            barred.add(operator)
    return barred


def _tail_from(
    graph: Graph, roots: Collection[Operator], rows: Rows, adds_up: Callable[[Value], bool]
) -> list[Operator]:
    """All that follows from the roots. It also takes what cannot enter it, such as the numbers of the rows."""
    own = set(roots)
    while True:
        own.update(graph.descendants(value for operator in own for value in operator.outputs))
        entering = free_inputs(own)
        if not (more := {graph.producers[v] for v in entering if v in rows.reduced and not adds_up(v)}):
            break
        own |= more
    own.update(graph.ancestors(set(entering) - graph.reached_from([*graph.inputs.values(), *graph.staged])))
    return [operator for operator in graph.operators if operator in own]


def _entering(graph: Graph, operators: Sequence[Operator]) -> list[Value]:
    held = {*graph.constants, *graph.buffers.values()} - graph.staged
    return [value for value in free_inputs(operators) if value not in held]


def _can_be_the_tail(
    graph: Graph,
    operators: Sequence[Operator],
    interacting: set[Operator],
    barred: set[Operator],
    rows: Rows,
    sizes: Sizes,
) -> bool:
    entering = _entering(graph, operators)
    if any(operator in barred and operator.output in graph.staged for operator in operators):
        return False
    # After a sort, say, a piece's rows have moved, and its indices mean nothing to the whole batch.
    may_have_moved = any(op in interacting and _may_move_rows(op, rows) for op in graph.ancestors(entering))
    if may_have_moved or any(value not in rows.dims and value.has_rows for value in entering):
        return False
    weights = [math.prod(value.shape) for value in entering if value in graph.parameter_names and value.ndim > 1]
    is_most = sum(weights) > _MOST_SHARE_OF_WEIGHTS * sum(math.prod(value.shape) for value in graph.parameters.values())
    leaves_some = not is_most and any(value in graph.staged and value in graph.producers for value in entering)
    return leaves_some and tail_bytes(operators, sizes) <= MOST_TAIL_BYTES


def _cut(graph: Graph, operators: Sequence[Operator]) -> Cut:
    made = {value for operator in operators for value in operator.outputs}
    inputs = {Output(Role.TO_TAIL, at): value for at, value in enumerate(_entering(graph, operators))}
    tail = Graph(
        tuple(operators),
        dict(inputs.items()),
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
