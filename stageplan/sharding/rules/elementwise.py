"""Operators that treat every position alike."""

from stageplan.ir import Operator, Trait
from stageplan.ir.custom_functions import FunctionCall, is_elementwise
from stageplan.sharding.relation import Relation, RelationFunction, all_but, apart_but_for, relate


def elementwise(op: Operator) -> Relation:
    return relate(op, others="...", out="...")


def additive(op: Operator) -> Relation:
    """Partial sums pass through a sum of tensors, but a number would be added on every rank."""
    return relate(op, others="...", out="...", linear=len(op.inputs) == 2)


def scaling(op: Operator) -> Relation:
    by_a_number = [name for name, _ in op.operands] == ["self"] and op.args.get("rounding_mode") is None
    linear = by_a_number and op.output.dtype.is_floating_point
    return relate(op, others="...", out="...", linear=linear)


def filling(op: Operator) -> Relation | None:
    """A new tensor, constant or random."""
    return relate(op, out="...", shape_argument="size") if "size" in op.args and not op.inputs else None


def per_channel(op: Operator) -> Relation:
    """Dropout of whole channels: one draw covers all the positions after them."""
    return apart_but_for(op, *range(2, op.output.ndim))


def prelu(op: Operator) -> Relation:
    pattern = ["b", "c", *all_but(op.output.ndim)[2:]]
    return relate(op, self=pattern, weight="c", out=pattern)


def if_elementwise(op: Operator) -> Relation | None:
    """The rule for every operator that has none by name."""
    if not isinstance(op.target, FunctionCall):
        return elementwise(op) if op.is_a(Trait.ELEMENTWISE, Trait.ELEMENTWISE_LOSS) else None
    shapes = {value.shape for value in (*op.inputs, *op.outputs)}
    if len(shapes - {()}) == 1 and is_elementwise(op):
        return elementwise(op)
    is_alike = len({shape[:-1] for shape in shapes}) == 1 and min(map(len, shapes)) > 1
    return relate(op, others="... _", out="... _") if is_alike and is_elementwise(op, but_for_last_dim=True) else None


RULES: dict[str, RelationFunction] = {
    **dict.fromkeys(["add", "sub"], additive),
    **dict.fromkeys(["mul", "div", "neg"], scaling),
    **dict.fromkeys(["full", "rand", "randn", "randint"], filling),
    "feature_dropout": per_channel,
    "prelu": prelu,
}
