"""Norms and softmax: independent everywhere but along what they normalise."""

from stageplan.ir import Operator, Value
from stageplan.sharding.relation import Relation, RelationFunction, all_but, apart_but_for, factors, relate


def over_last_dims(op: Operator) -> Relation:
    pattern = "..." + " _" * len(op.args["normalized_shape"])
    return relate(op, input=pattern, out=pattern)


def along_dim(op: Operator) -> Relation:
    return apart_but_for(op, op.args["dim"])


def per_row(op: Operator) -> Relation:
    pattern = all_but(op.output.ndim, *range(1, op.output.ndim))
    return relate(op, input=pattern, out=pattern)


def per_channel(op: Operator) -> Relation:
    """Batch and instance norm. Whatever statistics are taken over must stay whole, which for batch norm is the rows."""
    is_instance_norm = op.is_a("instance_norm")
    takes_statistics = not op.is_a("batch_norm") or op.args["training"]
    ndim = op.output.ndim
    rest = [None] * (ndim - 2) if takes_statistics else all_but(ndim)[2:]
    activation = ["b" if is_instance_norm or not takes_statistics else None, "c", *rest]

    def pattern(value: Value) -> tuple[str | None, ...]:
        return factors(activation if value.ndim > 1 else "c", value)

    return Relation(tuple(map(pattern, op.inputs)), tuple(map(pattern, op.outputs)))


RULES: dict[str, RelationFunction] = {
    **dict.fromkeys(["layer_norm", "rms_norm"], over_last_dims),
    **dict.fromkeys(["softmax", "log_softmax", "_softmax", "_log_softmax", "glu"], along_dim),
    **dict.fromkeys(["cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "sort", "argsort", "topk"], along_dim),
    **dict.fromkeys(["batch_norm", "instance_norm", "normalize_and_track"], per_channel),
    "group_norm": per_row,
}
