"""Writing new operators, and rewriting a graph one operator at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from stageplan.ir.graph import Graph
from stageplan.ir.operator import CallSite, Operator, aten, bind
from stageplan.ir.patterns import Producers
from stageplan.ir.traits import Trait
from stageplan.ir.values import Shape, Value, plain

ANY_DEVICE = torch.device("cpu")
"""Every device in a graph stands for the device of the rank that runs it."""


class Builder:
    """A growing list of operators. New ones take its `scope` and `site`."""

    def __init__(self) -> None:
        self.operators: list[Operator] = []
        self.producers = Producers()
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

    def define(self, value: Value, source: Value) -> None:
        """Make `value` itself, which later operators take, from a value with the same entries."""
        self.add(Operator(aten.reshape.default, {"self": source, "shape": list(value.shape)}, (value,), self.scope))

    def reshape(self, value: Value, shape: Shape) -> Value:
        shape = tuple(map(plain, shape))
        if value.shape != shape:
            value = self.producers.source(value, "reshape", "contiguous")
        if value.shape == shape:
            return value
        return self.emit(aten.reshape.default, shape, value.dtype, value, list(shape))

    def permute(self, value: Value, dims: Sequence[int]) -> Value:
        if list(dims) == sorted(dims):
            return value
        return self.emit(aten.permute.default, tuple(value.shape[dim] for dim in dims), value.dtype, value, list(dims))

    def transposed(self, value: Value) -> Value:
        """With its last two dimensions swapped. If that is how it was made, what it was made from."""
        *lead, first, second = range(value.ndim)
        permute = self.producers.maker(value, "permute", dims=[*lead, second, first])
        return permute.inputs[0] if permute else self.permute(value, [*lead, second, first])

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
        operator = original.with_inputs(current) if not replaced.keys().isdisjoint(original.inputs) else original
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


def is_reshape(operator: Operator) -> bool:
    keeps_dtype = operator.is_a(Trait.RESHAPE) and operator.output.dtype == operator.inputs[0].dtype
    return keeps_dtype and not operator.returns_sequence
