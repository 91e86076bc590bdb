"""The operators that pick or arrange tokens on the way from a head, and leave each token's logits as they are."""

from collections.abc import Iterable

from stageplan.ir.builder import Builder
from stageplan.ir.operator import Operator
from stageplan.ir.values import Value
from stageplan.sharding.places import Place, carry_to_outputs


def arranges_tokens(operator: Operator) -> bool:
    if not operator.is_a("reshape", "contiguous", "slice") or operator.inputs[0].ndim < 2:
        return False
    source, output = operator.inputs[0], operator.output
    classes = Place(source.ndim - 1, 1, source.shape[-1])
    places = carry_to_outputs(operator, {source: classes})
    return bool(places and places[output] == classes._replace(dim=output.ndim - 1))


def keeps_logits(step: Operator) -> bool:
    if step.is_a("to"):
        return step.output.dtype.is_floating_point and step.output.dtype.itemsize > step.inputs[0].dtype.itemsize
    return step.is_a("detach") or arranges_tokens(step)


def for_each_token(builder: Builder, numbers: Value, steps: Iterable[Operator]) -> Value:
    """Does to one number for each token what `steps` do to the tokens' logits."""
    for step in (step for step in steps if step.is_a("slice")):
        source, args = step.inputs[0], step.args
        args = {**args, "self": builder.reshape(numbers, source.shape[:-1]), "dim": args["dim"] % source.ndim}
        numbers = builder.emit(step.target, step.output.shape[:-1], numbers.dtype, **args)
    return numbers
