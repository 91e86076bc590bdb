"""Finds attention that a model has written out: a product, elementwise steps, a softmax, and another product."""

from typing import NamedTuple

from stageplan.ir.builder import Builder
from stageplan.ir.graph import Graph
from stageplan.ir.operator import Operator
from stageplan.ir.values import Shape, Value, has_rows, plain
from stageplan.regions.attention.scores import Unreadable

_PASSING = ("reshape", "to", "contiguous")


class Softmax(NamedTuple):
    scores: Value
    shape: Shape
    """Of the scores, as rows × heads × queries × keys."""
    sinks: Value | None
    dropout: float
    after: list[Value]
    """The values from the scores to the second product's operand."""


def softmax_before(builder: Builder, product: Operator) -> Softmax | None:
    """The softmax whose result is the product's first factor, if there is one."""
    after, dropout, shapes = list[Value](), 0.0, [product.inputs[0].shape]

    def back(value: Value, *names: str) -> Operator | None:
        """The operator that makes the value, if it is one of these. Reshapes, casts and dropout are passed over."""
        nonlocal dropout
        while step := builder.producers.get(value):
            if step.name in names and step.grad_enabled:
                after.append(value)
                return step
            if not step.grad_enabled or step.name not in (*_PASSING, *["dropout"] * (not dropout)):
                return None
            if step.inputs[0].shape[-2:] != value.shape[-2:]:
                return None
            after.append(value)
            dropout, value = step.args.get("p", dropout), step.inputs[0]
            shapes.append(value.shape)
        return None

    step = back(product.inputs[0], "softmax", "_safe_softmax", "slice")
    if has_sinks := bool(step and step.name == "slice"):
        assert step
        drops_last = step.args["dim"] % step.output.ndim == step.output.ndim - 1 and not step.args["start"]
        step = back(step.inputs[0], "softmax") if drops_last and step.args["end"] == -1 else None
    if not step or step.output.ndim < 3 or step.args["dim"] % step.output.ndim != step.output.ndim - 1:
        return None
    scores, sinks = _without_maximum(builder, step.inputs[0], after), None
    if has_sinks:
        joined = builder.producers.get(scores)
        if not joined or joined.name != "cat" or len(joined.inputs) != 2 or joined.inputs[1].shape[-1] != 1:
            return None
        after.append(scores)
        scores, sinks = joined.inputs[0], builder.producers.source(joined.inputs[1], "expand")
    shapes += [scores.shape, builder.producers.source(product.inputs[1], "reshape").shape[:-2] + scores.shape[-2:]]
    whole = next((each for each in shapes if len(each) == 4 and _count(each) == _count(scores.shape)), None)
    shape = (whole and (*whole[:2], *scores.shape[-2:])) or (
        scores.ndim == 3 and (scores.shape[0], 1, *scores.shape[1:])
    )
    if not shape or any(map(has_rows, shape[2:])) or not isinstance(dropout, float):
        return None
    if sinks and sinks.shape != (1, shape[1], 1, 1):
        return None
    return Softmax(scores, tuple(shape), sinks, dropout, after)


def _count(shape: Shape) -> object:
    return plain(shape[0] * shape[1]) if len(shape) == 4 else shape[0] if len(shape) == 3 else None


def _without_maximum(builder: Builder, scores: Value, after: list[Value]) -> Value:
    """Taking each query's greatest score off all of them changes no softmax."""
    difference = builder.producers.get(scores)
    if not difference or difference.name != "sub" or len(difference.inputs) != 2 or difference.args["alpha"] != 1:
        return scores
    before, taken = difference.inputs
    maximum = builder.producers.get(builder.producers.source(taken, "detach"))
    if not maximum or maximum.name not in ("max", "amax") or maximum.inputs != (before,):
        return scores
    if taken.shape != (*before.shape[:-1], 1):
        return scores
    after += [scores, taken, maximum.output]
    return before


def factors_of(builder: Builder, product: Operator, rows: object, heads: object) -> tuple[Value, Value]:
    """As the two sides of a batched product with four dimensions, which gives the operator's result in its order."""
    left, right = product.inputs[-2:]
    if product.name == "einsum":
        left, right = _einsum_factors(builder, product)
    lead = product.output.shape[:-2]
    if left.ndim != right.ndim or left.ndim != product.output.ndim:
        raise Unreadable
    left = builder.expand(left, (*lead, *left.shape[-2:]))
    is_shared = right.ndim == 4 and right.shape[:2] == (rows, 1)  # by all heads
    right = right if is_shared else builder.expand(right, (*lead, *right.shape[-2:]))
    right_lead = (rows, 1 if is_shared else heads)
    if (source := builder.producers.get(right)) and source.name == "permute" and _swaps_last(source):
        before = builder.reshape(source.inputs[0], (*right_lead, *source.inputs[0].shape[-2:]))
        return builder.reshape(left, (rows, heads, *left.shape[-2:])), builder.permute(before, (0, 1, 3, 2))
    return builder.reshape(left, (rows, heads, *left.shape[-2:])), builder.reshape(
        right, (*right_lead, *right.shape[-2:])
    )


def _swaps_last(permute: Operator) -> bool:
    *lead, first, second = range(permute.output.ndim)
    return list(permute.args["dims"]) == [*lead, second, first]


def transposed(builder: Builder, keys: Value) -> Value:
    source = builder.producers.get(keys)
    is_undone = source and source.name == "permute" and _swaps_last(source)
    return source.inputs[0] if source and is_undone else builder.permute(keys, (0, 1, 3, 2))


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
    inside, results = {*values, last.output}, graph.results
    users = (user for value in values for user in graph.consumers.get(value, ()))
    return results.isdisjoint(values) and all(user.output in inside for user in users)
