"""Writing new operators, and rewriting a graph one operator at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from stageplan.ir.graph import CallSite, Graph, Operator, Shape, Value, aten, bind, plain

ANY_DEVICE = torch.device("cpu")
"""Every device in a graph stands for the device of the rank that runs it."""


def source_of(producers: dict[Value, Operator], value: Value, *names: str) -> Value:
    """What `value` is made from, looking through operators with one of `names`."""
    while (operator := producers.get(value)) and operator.name in names:
        value = operator.inputs[0]
    return value


class Builder:
    """A growing list of operators. New ones take its `scope` and `site`."""

    def __init__(self) -> None:
        self.operators: list[Operator] = []
        self.producers: dict[Value, Operator] = {}
        self.scope: tuple[str, ...] = ()
        self.site: CallSite = ()

    def add(self, operator: Operator) -> tuple[Value, ...]:
        self.operators.append(operator)
        self.producers.update(dict.fromkeys(operator.outputs, operator))
        return operator.outputs

    def emit(self, target: Any, shape: Shape, dtype: torch.dtype, /, *args: object, **kwargs: object) -> Value:
        output = Value(tuple(map(plain, shape)), dtype)
        return self.add(Operator(target, bind(target, args, kwargs), (output,), self.scope, site=self.site))[0]

    def emit_like(self, target: Any, value: Value, /, *args: object, **kwargs: object) -> Value:
        """`target(value, ...)`, where the result has the shape and dtype of `value`."""
        return self.emit(target, value.shape, value.dtype, value, *args, **kwargs)

    def source(self, value: Value, *names: str) -> Value:
        return source_of(self.producers, value, *names)

    def are_equal(self, first: Value, second: Value) -> bool:
        """Whether they are computed alike, from the same values."""
        pending, seen = [(first, second)], set[tuple[Value, Value]]()
        while pending:
            one, other = pair = pending.pop()
            if one is other or pair in seen:
                continue
            ours, theirs = self.producers.get(one), self.producers.get(other)
            if not ours or not theirs or ours.is_random or ours.outputs.index(one) != theirs.outputs.index(other):
                return False
            calls = [(op.target, op.autocast, op.with_inputs(lambda _: first).args) for op in (ours, theirs)]
            if calls[0] != calls[1]:
                return False
            seen.add(pair)
            pending += zip(ours.inputs, theirs.inputs)
        return True

    def reshape(self, value: Value, shape: Shape) -> Value:
        shape = tuple(map(plain, shape))
        if value.shape != shape:
            value = self.source(value, "reshape", "contiguous")
        if value.shape == shape:
            return value
        return self.emit(aten.reshape.default, shape, value.dtype, value, list(shape))

    def permute(self, value: Value, dims: Sequence[int]) -> Value:
        if list(dims) == sorted(dims):
            return value
        return self.emit(aten.permute.default, tuple(value.shape[dim] for dim in dims), value.dtype, value, list(dims))

    def expand(self, value: Value, shape: Shape) -> Value:
        if value.shape == tuple(shape):
            return value
        return self.emit(aten.expand.default, shape, value.dtype, value, list(shape))

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        return value if value.dtype == dtype else self.emit(aten.to.dtype, value.shape, dtype, value, dtype)

    def full(self, like: Value, fill: object) -> Value:
        size = list(like.shape)
        return self.emit(aten.full.default, like.shape, like.dtype, size, fill, dtype=like.dtype, device=ANY_DEVICE)

    def sum(self, value: Value, dims: Sequence[int], dtype: torch.dtype) -> Value:
        """The sum over `dims`, which stay with size 1."""
        if not dims:
            return self.cast(value, dtype)
        shape = tuple(1 if dim in dims else size for dim, size in enumerate(value.shape))
        return self.emit(aten.sum.dim_IntList, shape, dtype, value, list(dims), True, dtype=dtype)


Replacement = Value | Sequence[Value] | None


def rewrite(graph: Graph, replace: Callable[[Builder, Operator], Replacement]) -> Graph:
    """Offer each operator to `replace`, which returns the values that stand for its outputs, or None to keep it."""
    builder = Builder()
    replaced: dict[Value, Value] = {}

    def current(value: Value) -> Value:
        return replaced.get(value, value)

    for original in graph.operators:
        operator = original.with_inputs(current) if any(value in replaced for value in original.inputs) else original
        builder.scope = operator.scope
        result = replace(builder, operator)
        if result is None:
            builder.add(operator)
        else:
            replaced.update(zip(operator.outputs, [result] if isinstance(result, Value) else result, strict=True))
    return graph.pruned(
        operators=tuple(builder.operators),
        outputs={name: current(value) for name, value in graph.outputs.items()},
        updates={name: current(value) for name, value in graph.updates.items()},
    )


def permutation(operator: Operator) -> list[int] | None:
    """The order of dimensions that a transposing operator gives, or None for any other operator."""
    args, ndim = operator.args, operator.output.ndim
    dims = list(range(ndim))
    match operator.name:
        case "permute":
            return [dim % ndim for dim in args["dims"]]
        case "t" | "numpy_T":
            return dims[::-1]
        case "transpose" | "swapaxes" | "swapdims" | "mT" if ndim:
            first, second = list(args.values())[1:] or (-2, -1)
            dims[first], dims[second] = dims[second], dims[first]
            return dims
        case "movedim" | "moveaxis" if isinstance(args["source"], int):
            dims.insert(args["destination"] % ndim, dims.pop(args["source"]))
            return dims
    return None


RESHAPES = frozenset({"reshape", "view", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze", "ravel"}) | {
    "view_as",
    "reshape_as",
    *(f"atleast_{ndim}d" for ndim in (1, 2, 3)),
}


def is_reshape(operator: Operator) -> bool:
    return (
        operator.name in RESHAPES
        and not operator.returns_sequence
        and operator.output.dtype == operator.inputs[0].dtype
    )
