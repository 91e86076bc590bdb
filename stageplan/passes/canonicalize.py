"""Gives each kind of operator one spelling, and drops the operators that do nothing."""

import dataclasses
import math
from typing import Any

import torch

from stageplan.ir import Builder, Graph, Operator, Trait, Value, aten
from stageplan.ir.builder import ANY_DEVICE, Replacement, is_reshape, permutation, rewrite
from stageplan.ir.operator import bind
from stageplan.ir.values import broadcast_shape, map_leaves, sum_dtype

_NO_REDUCTION, _MEAN = 0, 1
_SYNONYMS = {
    "divide": aten.div.Tensor,
    "true_divide": aten.div.Tensor,
    "multiply": aten.mul.Tensor,
    "subtract": aten.sub.Tensor,
    "concat": aten.cat.default,
    "concatenate": aten.cat.default,
}
_FILLS = {"zeros": 0, "ones": 1, "empty": 0, "full": None}


def canonicalize(graph: Graph) -> Graph:
    def respell(builder: Builder, operator: Operator) -> Replacement:
        if operator.is_a("randint_like") and operator.output in graph.differentiable:  # it has no derivative
            return builder.add(operator.with_inputs(lambda value: builder.emit_like(aten.detach.default, value)))
        if operator.target in (aten.view_as_complex.default, aten.view.dtype):  # later passes may change the strides
            return builder.add(operator.with_inputs(lambda value: builder.emit_like(aten.contiguous.default, value)))
        return _respell(builder, operator)

    return _merge_repeats(rewrite(graph, respell))


def without_detaches(graph: Graph) -> Graph:
    """For a graph that has no backward. What ran under `no_grad` then matches the same regions as in training."""
    return rewrite(graph, lambda _, operator: operator.inputs[0] if operator.is_a("detach") else None)


def _respell(builder: Builder, operator: Operator) -> Replacement:
    name, args, output = operator.name, operator.args, operator.output
    first: Any = operator.inputs[0] if operator.inputs else None
    stem = name.removeprefix("new_").removesuffix("_like")
    if is_reshape(operator):
        return builder.reshape(first, output.shape)
    if (dims := permutation(operator)) is not None:
        return builder.permute(first, dims)
    if stem in _FILLS:
        return builder.full(output, args.get("fill_value", _FILLS[stem]))
    if name in _SYNONYMS and "rounding_mode" not in args:
        return _retarget(builder, operator, _SYNONYMS[name], **args)
    if operator.is_a(Trait.CLASS_LOSS, Trait.ELEMENTWISE_LOSS, Trait.VECTOR_LOSS):
        return _reduce_separately(builder, operator)
    match name:
        case "alias" | "lift_fresh_copy" | "clone" if args.get("memory_format") is None:
            return first
        case "to" | "_to_copy" | "type_as":
            return builder.cast(first, output.dtype)
        case "expand" | "expand_as" | "broadcast_to":
            return builder.expand(first, output.shape)
        case "broadcast_tensors":
            return [builder.expand(value, output.shape) for value in operator.inputs]
        case "slice" | "narrow" if output.shape == first.shape and isinstance(args["start"] or 0, int):
            return first
        case "dropout" | "feature_dropout" | "alpha_dropout" if not args["train"] or args["p"] == 0:
            return first
        case "tensor_split" if first.shape in (part.shape for part in operator.outputs):  # the others are empty
            return [first if part.shape == first.shape else builder.full(part, 0) for part in operator.outputs]
        case "split" | "chunk" | "tensor_split" | "split_with_sizes":
            sections = [part.shape[args["dim"]] for part in operator.outputs]
            return _retarget(
                builder, operator, aten.split_with_sizes.default, first, sections, args["dim"] % first.ndim
            )
        case "rand_like" | "randn_like":
            draw = getattr(aten, stem).default
            return _retarget(builder, operator, draw, list(output.shape), dtype=output.dtype, device=ANY_DEVICE)
        case "cat" if len(parts := [value for value in operator.inputs if 0 not in value.shape]) == 1:
            return builder.cast(parts[0], output.dtype)
        case "slice_scatter" if parts := _parts_that_fill(builder, operator):
            return builder.emit(aten.cat.default, output.shape, output.dtype, parts, args["dim"] % output.ndim)
        case "embedding" if args["sparse"]:  # the same gradient, in the form that collectives take
            return builder.add(dataclasses.replace(operator, args={**args, "sparse": False}))
        case "count_nonzero" if args["dim"] is None:
            nonzero = builder.emit(aten.ne.Scalar, first.shape, torch.bool, first, 0)
            return builder.emit(aten.sum.default, (), output.dtype, nonzero)
        case "index_put" if _fills_by_mask(operator):
            mask = args["indices"][0]
            mask = builder.reshape(mask, (*mask.shape, *[1] * (first.ndim - mask.ndim)))
            return builder.emit(aten.where.self, first.shape, first.dtype, mask, args["values"], first)
        case "batch_norm" | "normalize_and_track":
            return _in_the_statistics_dtype(builder, operator)
    if "device" in args and args["device"] is None and not operator.inputs:
        return builder.add(dataclasses.replace(operator, args={**args, "device": ANY_DEVICE}))
    return None


def _fills_by_mask(put: Operator) -> bool:
    """Whether this is `tensor[mask] = number`."""
    (mask, *more), values = put.args["indices"], put.args["values"]
    is_mask = mask is not None and mask.dtype == torch.bool and not more
    return is_mask and (values.shape, values.dtype) == ((), put.output.dtype) and not put.args["accumulate"]


def _parts_that_fill(builder: Builder, last: Operator) -> list[Value]:
    """In order, if they are written side by side into a new tensor. Every microbatch would have to keep that blank."""
    blank, earlier = builder.producers.trail(last.inputs[0], lambda each: each.is_a("slice_scatter"))
    dim, parts = last.args["dim"] % last.output.ndim, []
    size = last.output.shape[dim]
    for each in (last, *earlier):
        bounds = [each.args[name] for name in ("start", "end", "step")]
        if each.args["dim"] % last.output.ndim != dim or not all(isinstance(at, int | None) for at in (*bounds, size)):
            return []
        parts.append((range(int(size))[slice(*bounds)], each.args["src"]))
    parts.sort(key=lambda part: part[0].start)
    ends = [0, *(places.stop for places, _ in parts)]
    fills = ends == [*(places.start for places, _ in parts), size] and all(places.step == 1 for places, _ in parts)
    return [value for _, value in parts] if fills and earlier and builder.producers.maker(blank, "full") else []


def _retarget(builder: Builder, operator: Operator, target: Any, /, *args: Any, **kwargs: Any) -> Replacement:
    return builder.add(dataclasses.replace(operator, target=target, args=bind(target, args, kwargs)))


def _in_the_statistics_dtype(builder: Builder, operator: Operator) -> Replacement:
    """Batch norm wants its weights in the dtype of its buffers, which a precision policy leaves alone."""
    statistics = operator.args.get("mean") or operator.args.get("running_mean")
    if statistics is None:
        return None
    weights = {name: builder.cast(v, statistics.dtype) for name, v in operator.operands if name in ("weight", "bias")}
    return builder.add(dataclasses.replace(operator, args={**operator.args, **weights}))


def _reduce_separately(builder: Builder, operator: Operator) -> Replacement:
    """A loss per element and then a sum, so that the graph shows what a mean divides by."""
    args, dtype = operator.args, operator.output.dtype
    if args["reduction"] == _NO_REDUCTION:
        return None
    prediction = operator.inputs[0]
    if operator.is_a(Trait.CLASS_LOSS):
        shape = prediction.shape[:1] + prediction.shape[2:] if prediction.ndim > 1 else ()
    elif operator.is_a(Trait.VECTOR_LOSS):
        shape = broadcast_shape(value for value in operator.inputs if value.ndim == prediction.ndim)[:-1]
    else:
        shape = broadcast_shape(operator.inputs)
    unreduced = dataclasses.replace(operator, args={**args, "reduction": _NO_REDUCTION}, outputs=(Value(shape, dtype),))
    if operator.is_a(Trait.ELEMENTWISE_LOSS):
        unreduced = unreduced.with_inputs(lambda value: value if value.dtype.is_complex else builder.cast(value, dtype))
    wide = sum_dtype(dtype)
    total = builder.emit(aten.sum.default, (), wide, builder.add(unreduced)[0], dtype=wide)
    if args["reduction"] == _MEAN:
        has_labels = operator.is_a(Trait.CLASS_LOSS) and not args["target"].dtype.is_floating_point
        count = _count_labels(builder, operator, wide) if has_labels else math.prod(shape)
        total = builder.emit_like(aten.div.Tensor, total, count)
    return builder.cast(total, dtype)


def _count_labels(builder: Builder, loss: Operator, dtype: torch.dtype) -> Value:
    labels, class_weights = loss.args["target"], loss.args["weight"]
    counted = builder.emit(aten.ne.Scalar, labels.shape, torch.bool, labels, loss.args["ignore_index"])
    if class_weights is not None:
        valid = builder.emit_like(aten.mul.Tensor, labels, counted)
        weights = builder.emit(aten.index.Tensor, labels.shape, class_weights.dtype, class_weights, [valid])
        counted = builder.emit_like(aten.mul.Tensor, weights, counted)
    return builder.emit(aten.sum.default, (), dtype, counted, dtype=dtype)


def _merge_repeats(graph: Graph) -> Graph:
    """Compute once what every layer derives from the batch alone, such as a reshaped rotary table."""
    seen: dict[str, tuple[Value, ...]] = {}

    def merge(_: Builder, operator: Operator) -> Replacement:
        if operator.output in graph.staged:
            return None
        args = map_leaves(
            list(operator.args.values()), lambda leaf: ("value", id(leaf)) if isinstance(leaf, Value) else leaf
        )
        first = seen.setdefault(repr((operator.target, args, operator.autocast)), operator.outputs)
        return None if first is operator.outputs else first

    return rewrite(graph, merge)
