"""The operators that pick or arrange tokens on the way from a head, and leave each token's logits as they are."""

from collections.abc import Iterable

from stageplan.ir.builder import Builder
from stageplan.ir.operator import Operator
from stageplan.ir.values import Value


def arranges_tokens(step: Operator) -> bool:
    if step.name not in ("reshape", "contiguous", "slice"):
        return False
    return step.inputs[0].ndim > 1 and step.inputs[0].shape[-1:] == step.output.shape[-1:]


def keeps_logits(step: Operator) -> bool:
    if step.name == "to":
        return step.output.dtype.is_floating_point and step.output.dtype.itemsize > step.inputs[0].dtype.itemsize
    return step.name == "detach" or arranges_tokens(step)


def is_over_classes(operator: Operator) -> bool:
    """Whether it works along the last dimension of its first operand, and no other."""
    dim, last = operator.args.get("dim"), operator.inputs[0].ndim - 1
    return last > 0 and dim in (-1, last, [-1], [last])


def for_each_token(builder: Builder, numbers: Value, steps: Iterable[Operator]) -> Value:
    """Does to one number for each token what `steps` do to the tokens' logits."""
    for step in (step for step in steps if step.name == "slice"):
        source, args = step.inputs[0], step.args
        args = {**args, "self": builder.reshape(numbers, source.shape[:-1]), "dim": args["dim"] % source.ndim}
        numbers = builder.emit(step.target, step.output.shape[:-1], numbers.dtype, **args)
    return numbers
