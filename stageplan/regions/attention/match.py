"""Turns attention under a mask, or written out, into the region.

Export traces a causal model with a dense mask and with repeated key and value heads. Where the mask follows from the
sizes alone, and is causal or hides nothing, torch's own call is restored. That holds only for the length tried, since a
sliding window is causal up to its width, so each new length is tried again.
"""

import contextlib
import dataclasses
import math
from collections.abc import Sequence

import torch

from stageplan.ir import Builder, Graph, Operator, Output, Role, Sizes, Trait, Value, aten
from stageplan.ir.builder import Replacement, rewrite
from stageplan.ir.operator import bind
from stageplan.ir.traits import SDPA
from stageplan.ir.values import has_rows
from stageplan.regions.attention import written_out
from stageplan.regions.attention.mask import Reading, Term, read_mask
from stageplan.regions.attention.region import Attention
from stageplan.regions.attention.scores import Square, is_square
from stageplan.regions.attention.slabs import Recipe
from stageplan.regions.attention.spans import CAUSAL, UNMASKED, Spans, pattern_of
from stageplan.regions.routine import Unreadable

Heads = tuple[Value, Value, Value]
"""The query, the key and the value."""


def match_attention(graph: Graph, sizes: Sizes) -> tuple[Graph, dict[Graph, str]]:
    """The rewritten graph. And for each mask that it has dropped, a graph of its spans and their pattern."""
    matcher = Matcher(graph, sizes)
    return rewrite(graph, matcher.replace), {spans: pattern for spans, pattern in matcher.patterns.values() if pattern}


class Matcher:
    def __init__(self, graph: Graph, sizes: Sizes) -> None:
        self._graph, self._sizes = graph, sizes
        self._leaves: dict[object, Value] = {}
        self._masks: dict[object, tuple[Square, Value | None, Reading]] = {}
        self._spans: dict[object, Value] = {}
        self.patterns: dict[Value, tuple[Graph, str | None]] = {}

    def replace(self, builder: Builder, operator: Operator) -> Replacement:
        with contextlib.suppress(Unreadable):
            if operator.is_a(SDPA):
                return self._from_call(builder, operator)
            if operator.is_a("matmul", "bmm", "einsum") and len(operator.inputs) == 2:
                return self._from_products(builder, operator)
        return None

    def _from_call(self, builder: Builder, call: Operator) -> Value:
        mask = call.args["attn_mask"]
        if mask and suits_region(call) and (is_square(mask) or _has_groups(call)) and not call.args["is_causal"]:
            square, _, reading = self._read(builder, call)
            saves_a_square = is_square(mask) and not any(map(is_square, _with_four_dimensions(square.leaves)))
            if saves_a_square or _avoids_efficient(call, reading):
                if not (pattern := self._pattern(builder, square, reading)):
                    return self.as_region(builder, call)
                call = dataclasses.replace(call, args={**call.args, "attn_mask": None, "is_causal": pattern == CAUSAL})
        return builder.add(_with_grouped_heads(builder, call))[0]

    def _read(self, builder: Builder, call: Operator) -> tuple[Square, Value | None, Reading]:
        """Layers share their masks."""
        args, shape = call.args, (*call.output.shape[:3], call.args["key"].shape[2])
        if (key := (args["attn_mask"], args["is_causal"], shape)) not in self._masks:
            square, mask = Square(builder, shape, False, self._leaves), None
            if args["is_causal"]:
                mask = square.emit(aten.le.Tensor, torch.bool, square.positions(3), square.positions(2))
            elif args["attn_mask"]:
                mask = square.take(args["attn_mask"])
            self._masks[key] = square, mask, self._reading(builder, square, mask) if mask else Reading()
        return self._masks[key]

    def _reading(self, builder: Builder, square: Square, result: Value) -> Reading:
        return read_mask(square, result, {leaf for leaf in square.leaves if self._is_staged(builder, leaf)})

    def _is_staged(self, builder: Builder, value: Value) -> bool:
        if value in self._graph.producers or value not in builder.producers:
            return value in self._graph.staged
        return any(self._is_staged(builder, each) for each in builder.producers[value].inputs)

    def as_region(self, builder: Builder, call: Operator) -> Value:
        """In place of a call of torch's own, which `suits_region`."""
        args, (square, mask, reading) = _with_grouped_heads(builder, call).args, self._read(builder, call)
        query, key, value = (builder.cast(args[name], call.output.dtype) for name in ("query", "key", "value"))
        scale = query.shape[-1] ** -0.5 if args["scale"] is None else args["scale"]
        recipe = Recipe(float(scale), args["dropout_p"], square.routine(mask) if mask else "", False, reading.is_plain)
        recipe = recipe._replace(avoids_efficient=_avoids_efficient(call, reading))
        return self._region(builder, call, (query, key, value), None, square, reading, recipe)

    def _from_products(self, builder: Builder, last: Operator) -> Value | None:
        if not (softmax := written_out.softmax_before(builder.producers, last)):
            return None
        rows, heads = softmax.shape[:2]
        square = Square(builder, softmax.shape, True, self._leaves)
        if (rows == heads != 1) or square.in_four_dimensions(last.output.shape) is None:
            return None
        scores = square.take(softmax.scores)
        if not square.product or square.paths_to_scores(scores) != 1:
            return None
        if not written_out.is_private(self._graph, [*square.from_scores, *softmax.after], last):
            return None
        if any(is_square(leaf) and self._is_staged(builder, leaf) for leaf in _with_four_dimensions(square.leaves)):
            return None
        query, key = written_out.factors_of(builder, square.product, rows, heads)
        weights, value = written_out.factors_of(builder, last, rows, heads)
        dtype = last.output.dtype
        is_of_softmax = builder.producers.source(weights, "reshape", "contiguous") in softmax.after
        if not is_of_softmax or square.scores.dtype != dtype:
            return None
        query, key, value = (builder.cast(each, dtype) for each in (query, builder.transposed(key), value))
        if key.shape[1] != value.shape[1] or not isinstance(query.shape[-1], int):
            return None
        inputs, reading = (query, *_before_repeating(builder, key, value)), self._reading(builder, square, scores)
        if not softmax.sinks and (pattern := self._pattern(builder, square, reading)):
            options = {"scale": reading.scale, "enable_gqa": inputs[1].shape[1] != heads}
            target = aten.scaled_dot_product_attention.default
            args = bind(target, (*inputs, None, softmax.dropout, pattern == CAUSAL), options)
            out = Value((*query.shape[:3], value.shape[3]), dtype)
            builder.add(Operator(target, args, (out,), builder.scope))
        else:
            recipe = Recipe(
                reading.scale, softmax.dropout, square.routine(scores), True, reading.is_plain, softmax.is_safe
            )
            out = self._region(builder, last, inputs, softmax.sinks, square, reading, recipe)
        return builder.reshape(out, last.output.shape)

    def _region(
        self,
        builder: Builder,
        old: Operator,
        heads: Heads,
        sinks: Value | None,
        square: Square,
        reading: Reading,
        recipe: Recipe,
    ) -> Value:
        query, key, value = heads
        args = {
            "query": query,
            "key": key,
            "value": value,
            "sinks": sinks,
            "operands": list(square.leaves),
            "spans": self._spans_of(builder, square, reading),
            "key_count": key.shape[2],
            "dropout_p": recipe.dropout,
        }
        out = old.output if old.is_a(SDPA) else Value((*query.shape[:3], value.shape[3]), query.dtype)
        target = Attention(recipe, _reach(builder, reading))
        return builder.add(Operator(target, args, (out,), builder.scope))[0]

    def _spans_of(self, builder: Builder, square: Square, reading: Reading) -> Value:
        terms, (_, _, queries, keys) = reading.terms, square.shape
        target = Spans(tuple((term.kind, term.shift) for term in terms), reading.fill > -math.inf)
        if (known := (target, terms, queries, keys)) not in self._spans:
            leaves = [leaf for term in terms for leaf in (term.key, term.query) if leaf]
            shape = (next((leaf.shape[0] for leaf in leaves if leaf.shape[0] != 1), 1), queries, 3)
            args = {"keys": [term.key for term in terms], "queries": [term.query for term in terms]}
            self._spans[known] = builder.emit(target, shape, torch.int32, **args, size=list(shape), key_count=keys)
        return self._spans[known]

    def _pattern(self, builder: Builder, square: Square, reading: Reading) -> str | None:
        if not reading.is_plain or not reading.terms:
            return UNMASKED if reading.is_plain else None
        if (spans := self._spans_of(builder, square, reading)) not in self.patterns:
            outputs = {Output(Role.PREDICTION): spans}
            alone = self._graph.pruned(operators=tuple(builder.operators), outputs=outputs, updates={})
            self.patterns[spans] = alone, pattern_of(alone, self._sizes)
        return self.patterns[spans][1]


def suits_region(call: Operator) -> bool:
    """Whether a call of torch's own has rows, heads and positions in their usual places."""
    query, key, value = (call.args[name] for name in ("query", "key", "value"))
    if {query.ndim, key.ndim, value.ndim} != {4} or key.shape[:2] != value.shape[:2] or query.shape[0] != key.shape[0]:
        return False
    has_numbers = isinstance(query.shape[3], int) and isinstance(call.args["scale"], float | None)
    return has_numbers and query.shape[:2] == call.output.shape[:2] and not has_rows(query.shape[2] * key.shape[2])


def _has_groups(call: Operator) -> bool:
    return call.args["enable_gqa"] and call.args["query"].shape[1] != call.args["key"].shape[1]


def _avoids_efficient(call: Operator, reading: Reading) -> bool:
    """Whether the model leaves grouped heads to torch, under a mask that may hide keys by a finite number."""
    is_added = bool(mask := call.args["attn_mask"]) and mask.dtype != torch.bool
    return _has_groups(call) and is_added and (reading.fill > -math.inf or reading.may_hide_more)


def _with_four_dimensions(leaves: Sequence[Value]) -> list[Value]:
    return [leaf for leaf in leaves if leaf.ndim == 4]


def _reach(builder: Builder, reading: Reading) -> tuple[int | None, int | None]:
    """Takes the numbers that terms compare for positions, but for what the model has added to them."""

    def added(value: Value | None) -> int:
        shift = value and builder.producers.maker(value, "add", "sub", through=[Trait.COPY, "expand"])
        if not shift or not isinstance(shift.args["other"], int):
            return 0
        return added(shift.args["self"]) + shift.args["other"] * (1 if shift.is_a("add") else -1)

    def limits(kind: str) -> list[int]:
        terms: Sequence[Term] = [term for term in reading.terms if term.kind == kind]
        return [term.shift + added(term.query) - added(term.key) for term in terms]

    return min((-limit for limit in limits("ge")), default=None), min(limits("le"), default=None)


def _with_grouped_heads(builder: Builder, call: Operator) -> Operator:
    key, value = _before_repeating(builder, call.args["key"], call.args["value"])
    if key is call.args["key"]:
        return call
    return dataclasses.replace(call, args={**call.args, "key": key, "value": value, "enable_gqa": True})


def _before_repeating(builder: Builder, *both: Value) -> tuple[Value, Value]:
    """The key and value heads that these repeat, each several times in a row, or else themselves."""

    def before(heads: Value) -> Value | None:
        expanded = builder.producers.source(heads, "reshape")
        grouped = builder.producers.source(expanded, "expand")
        if heads.ndim != 4 or grouped is expanded or grouped.ndim not in (4, 5):
            return None
        shape = (heads.shape[0], grouped.shape[1], *heads.shape[2:])
        if grouped.shape not in ((*shape[:2], 1, *shape[2:]), (shape[0], 1, *shape[2:])):
            return None
        if (expanded.shape[: expanded.ndim - 3], expanded.shape[-2:]) != (shape[: expanded.ndim - 3], shape[-2:]):
            return None
        return builder.reshape(grouped, shape)

    key, value = map(before, both)
    return (key, value) if key and value and key.shape[1] == value.shape[1] else (both[0], both[1])
