"""The operators that pick or arrange tokens on the way from a head, and leave each token's logits as they are."""

from collections.abc import Iterable

from stageplan.ir import Builder, Operator, Value
from stageplan.sharding.places import Place, carry_to_outputs


def arranges_tokens(operator: Operator) -> bool:
    if not operator.is_a("reshape", "contiguous", "slice") or operator.inputs[0].ndim < 2:
        return False
    source, output = operator.inputs[0], operator.output
    classes = Place(source.ndim - 1, 1, source.shape[-1])
    places = carry_to_outputs(operator, {source: classes})
    return bool(places and places[output] == classes._replace(dim=output.ndim - 1))


def keeps_logits(operator: Operator) -> bool:
    if operator.is_a("to"):
        before, after = operator.inputs[0].dtype, operator.output.dtype
        return after.is_floating_point and after.itemsize > before.itemsize
    return operator.is_a("detach") or arranges_tokens(operator)


def for_each_token(builder: Builder, numbers: Value, operators: Iterable[Operator]) -> Value:
    """Does to one number for each token what `operators` do to the tokens' logits."""
    for operator in (operator for operator in operators if operator.is_a("slice")):
        source, args = operator.inputs[0], operator.args
        args = {**args, "self": builder.reshape(numbers, source.shape[:-1]), "dim": args["dim"] % source.ndim}
        numbers = builder.emit(operator.target, operator.output.shape[:-1], numbers.dtype, **args)
    return numbers
