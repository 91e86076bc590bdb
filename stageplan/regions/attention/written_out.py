"""Finds attention that a model has written out: a product, elementwise operators, a softmax, and another product."""

from collections.abc import Sequence
from typing import NamedTuple

from stageplan.ir import Builder, Graph, Operator, Trait, Value
from stageplan.ir.patterns import Producers, is_along_last_dim
from stageplan.ir.values import Shape, has_rows, plain
from stageplan.regions.routine import Unreadable


class Softmax(NamedTuple):
    scores: Value
    shape: Shape
    """Of the scores, as rows × heads × queries × keys."""
    sinks: Value | None
    dropout: float
    is_safe: bool
    after: list[Value]
    """The values from the scores to the second product's operand."""


def softmax_before(producers: Producers, product: Operator) -> Softmax | None:
    """The softmax whose result is the product's first factor, if there is one."""
    weights, between = producers.trail(product.inputs[0], lambda op: _keeps_square(op) or _drops_last_key(op))
    softmax = producers.maker(weights, "softmax", "_safe_softmax")
    if not softmax or weights.ndim < 3 or not is_along_last_dim(softmax):
        return None
    dropouts, cuts = ([operator for operator in between if operator.is_a(name)] for name in ("dropout", "slice"))
    dropout = dropouts[0].args["p"] if dropouts else 0.0
    if len(dropouts) > 1 or len(cuts) > 1 or not isinstance(dropout, float):
        return None
    scores, shifting = _without_maximum(producers, softmax.inputs[0])
    after, sinks = [*shifting, weights, *(operator.output for operator in between)], None
    if cuts:  # the sinks are one more key, which has no value
        joined = producers.maker(scores, "cat")
        if not joined or len(joined.inputs) != 2 or joined.inputs[1].shape[-1] != 1:
            return None
        after.append(scores)
        scores, sinks = joined.inputs[0], producers.source(joined.inputs[1], "expand")
    hints = [product.inputs[0], *(op.inputs[0] for op in reversed(between)), scores]
    shape = _with_heads(scores.shape, [*hints, producers.source(product.inputs[1], "reshape")])
    if not shape or any(map(has_rows, shape[2:])) or (sinks and sinks.shape != (1, shape[1], 1, 1)):
        return None
    return Softmax(scores, shape, sinks, dropout, softmax.is_a("_safe_softmax"), after)


def _keeps_square(operator: Operator) -> bool:
    return operator.is_a(Trait.COPY, "dropout") and operator.inputs[0].shape[-2:] == operator.output.shape[-2:]


def _drops_last_key(operator: Operator) -> bool:
    return operator.is_a("slice", end=-1, step=1) and not operator.args["start"] and is_along_last_dim(operator)


def _with_heads(scores: Shape, hints: Sequence[Value]) -> Shape | None:
    """Rows and heads may be folded into one dimension. Then a value nearby that has them apart tells how."""
    for hint in hints:
        if hint.ndim == 4 and _count(hint.shape) == _count(scores):
            return (*hint.shape[:2], *scores[-2:])
    return (scores[0], 1, *scores[1:]) if len(scores) == 3 else None


def _count(shape: Shape) -> object:
    return plain(shape[0] * shape[1]) if len(shape) == 4 else shape[0] if len(shape) == 3 else None


def _without_maximum(producers: Producers, scores: Value) -> tuple[Value, list[Value]]:
    """Taking each query's greatest score off all of them changes no softmax. Also gives the values that did so."""
    difference = producers.maker(scores, "sub", alpha=1)
    if difference and len(difference.inputs) == 2:
        before, taken = difference.inputs
        maximum = producers.maker(taken, "max", "amax", through=["detach"])
        if maximum and maximum.inputs == (before,) and taken.shape == (*before.shape[:-1], 1):
            return before, [scores, taken, maximum.output]
    return scores, []


def factors_of(builder: Builder, product: Operator, rows: object, heads: object) -> tuple[Value, Value]:
    """As the two sides of a batched product with four dimensions, which gives the operator's result in its order."""
    left, right = product.inputs[-2:]
    if product.is_a("einsum"):
        left, right = _einsum_factors(builder, product)
    lead = product.output.shape[:-2]
    if left.ndim != right.ndim or left.ndim != product.output.ndim:
        raise Unreadable
    left = builder.expand(left, (*lead, *left.shape[-2:]))
    is_shared = right.ndim == 4 and right.shape[:2] == (rows, 1)  # by all heads
    right = right if is_shared else builder.expand(right, (*lead, *right.shape[-2:]))
    right_lead, left = (rows, 1 if is_shared else heads), builder.reshape(left, (rows, heads, *left.shape[-2:]))
    if builder.producers.maker(right, "permute", dims=[*range(len(lead)), len(lead) + 1, len(lead)]):
        keys = builder.transposed(right)  # so that the transpose stays last, where it can be undone
        return left, builder.transposed(builder.reshape(keys, (*right_lead, *keys.shape[-2:])))
    return left, builder.reshape(right, (*right_lead, *right.shape[-2:]))


def _einsum_factors(builder: Builder, product: Operator) -> tuple[Value, Value]:
    given, _, out = product.args["equation"].replace(" ", "").partition("->")
    names = given.split(",")
    summed = "".join(set(given) - set(out) - {","})
    wanted = out[:-1] + summed, out[:-2] + summed + out[-1:]
    if len(summed) != 1 or "." in given or [sorted(each) for each in names] != [sorted(each) for each in wanted]:
        raise Unreadable
    left, right = (builder.permute(v, list(map(own.index, new))) for v, own, new in zip(product.inputs, names, wanted))
    return left, right


def is_private(graph: Graph, values: list[Value], last: Operator) -> bool:
    """Whether nothing but these and the `last` operator needs them, as the user would who asks for the weights."""
    inside = {*values, last.output}
    return graph.results.isdisjoint(values) and all(user.output in inside for user in graph.users(*values))
