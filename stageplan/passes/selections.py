"""Gives `x[mask]` a fixed shape, where it ends in a sum or a mean.

All entries go on, and those outside the mask are left out of the sum. They are first replaced by a harmless number,
since a NaN among them would reach the gradients even with a weight of zero.
"""

import dataclasses
import math
from typing import Any

import sympy
import torch

from stageplan.errors import CaptureError
from stageplan.ir.builder import Builder, Replacement, rewrite
from stageplan.ir.graph import Graph
from stageplan.ir.operator import Operator, aten
from stageplan.ir.values import Size, Value, leaves, sum_dtype
from stageplan.passes.rows import SHAPE_ARGUMENTS
from stageplan.sharding.rules import relations_of
from stageplan.sharding.rules.reductions import reduced_dims

_OTHER_MASK = "joins entries that another mask has selected"
_HARMLESS = 0.5
"""Also to a logarithm, a division and a probability. An integer becomes 0."""
_MAY_RAISE = {
    **dict.fromkeys(["floor_divide", "div", "remainder", "fmod"], 1),
    **dict.fromkeys(["cross_entropy_loss", "nll_loss", "nll_loss_nd", "binary_cross_entropy"], _HARMLESS),
    **dict.fromkeys(["embedding", "gather", "index", "index_select", "one_hot"], _HARMLESS),
}
"""With a number that they take. The first one may have become another on its way to them."""


def mask_of(operator: Operator) -> tuple[int, Value] | None:
    """If it selects by a mask: the first dimension that the mask covers, and the mask."""
    if operator.name == "masked_select":
        return 0, operator.args["mask"]
    indices = operator.args["indices"] if operator.name == "index" else []
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    return given[0] if len(given) == 1 and given[0][1].dtype == torch.bool else None


def fix_selections(graph: Graph, counts: frozenset[sympy.Symbol], remedy: str) -> Graph:
    """`counts` are the symbols of the selections' sizes. `remedy` ends the message if one cannot be fixed."""
    if not counts:
        return graph
    fixer = _Fixer(graph, counts, remedy)
    for value in (*graph.outputs.values(), *graph.updates.values()):
        if fixer.counts_in(value.shape):
            raise fixer.refusal(graph.producers[value], "is a result")
    return rewrite(graph, fixer.replace)


class _Fixer:
    def __init__(self, graph: Graph, counts: frozenset[sympy.Symbol], remedy: str) -> None:
        self._graph, self._counts, self._remedy = graph, counts, remedy
        self._masks: dict[sympy.Symbol, Value] = {}

    def counts_in(self, sizes: Any) -> set[sympy.Symbol]:
        return {symbol for size in leaves(sizes) for symbol in getattr(size, "free_symbols", ())} & self._counts

    def refusal(self, operator: Operator, fault: str) -> CaptureError:
        return CaptureError(
            f"A size depends on a tensor's contents, and {operator.describe()} {fault}. What a mask selects must go "
            f"entry by entry into a sum or a mean. {self._remedy}"
        )

    def replace(self, builder: Builder, operator: Operator) -> Replacement:
        original = self._graph.producers[operator.output]
        shapes = [value.shape for value in (*original.inputs, *original.outputs)]
        if not (counts := self.counts_in([shapes, list(original.args.values())])):
            return None
        if mask_of(original) and not self.counts_in([value.shape for value in original.inputs]):
            return self._select(builder, operator, counts.pop())
        if not counts <= self._masks.keys():
            raise self.refusal(original, "selects again" if mask_of(original) else "takes it as a number")
        count = counts.pop()
        if not all(builder.producers.are_equal(self._masks[count], self._masks[other]) for other in counts):
            raise self.refusal(original, _OTHER_MASK)
        if not self.counts_in(shapes):
            return self._with_count(builder, operator, count)
        if original.name in ("sum", "mean") and self._dim(original, original.inputs[0]) in reduced_dims(original):
            return self._reduce(builder, original, operator.inputs[0])
        if original.name == "expand" and operator.inputs[0].shape == tuple(map(self._fixed, original.output.shape)):
            return operator.inputs[0]
        if not self._keeps_entries_apart(original):
            raise self.refusal(original, "does not treat its entries apart")
        return self._on_all_entries(builder, original, operator, count)

    def _select(self, builder: Builder, operator: Operator, count: sympy.Symbol) -> Value:
        (dim, mask), source = mask_of(operator) or (0, None), operator.inputs[0]
        assert mask
        if operator.name == "masked_select":
            if mask.ndim > source.ndim or any(a not in (1, b) for a, b in zip(mask.shape[::-1], source.shape[::-1])):
                raise self.refusal(operator, "has a mask that is larger than its tensor")
            mask = builder.expand(mask, source.shape)
        flat = builder.reshape(mask, (math.prod(mask.shape),))
        if not builder.producers.are_equal(self._masks.setdefault(count, flat), flat):
            raise self.refusal(operator, _OTHER_MASK)
        selected = builder.reshape(source, (*source.shape[:dim], *flat.shape, *source.shape[dim + mask.ndim :]))
        product = builder.producers.get(builder.producers.source(source, "reshape", "slice", "contiguous", "to"))
        if product and product.name == "linear" and self._goes_to_a_loss(operator):
            return selected
        return self._masked(builder, operator, operator.output, selected, _HARMLESS)

    def _goes_to_a_loss(self, operator: Operator) -> bool:
        """The cross-entropy of a product has a finite gradient. With nothing between them, the two can be joined."""
        users = [user.name for value in operator.outputs for user in self._graph.consumers.get(value, ())]
        return users == ["cross_entropy_loss"]

    def _fixed(self, size: Size) -> Size:
        return (
            size.xreplace({c: self._masks[c].shape[0] for c in self.counts_in(size)}) if self.counts_in(size) else size
        )

    def _dim(self, user: Operator, value: Value) -> int | None:
        dims = [dim for dim, size in enumerate(value.shape) if self.counts_in(size)]
        if len(dims) > 1 or any(self.counts_in(value.shape[d] / self.counts_in(value.shape).pop()) for d in dims):
            raise self.refusal(user, "does not treat its entries apart")
        return dims[0] if dims else None

    def _masked(self, builder: Builder, user: Operator, original: Value, value: Value, fill: float) -> Value:
        """`value` stands for `original`. Its dimension may hold several numbers for each selected entry."""
        if (dim := self._dim(user, original)) is None:
            return value
        count = self.counts_in(original.shape).pop()
        mask, each = self._masks[count], sympy.simplify(original.shape[dim] / count)
        mask = builder.expand(
            builder.reshape(mask, (*mask.shape, 1)), (*mask.shape, int(each) if each.is_Integer else each)
        )
        mask = builder.reshape(mask, (value.shape[dim], *[1] * (value.ndim - dim - 1)))
        filler = builder.full(Value((), value.dtype), fill if value.dtype.is_floating_point else int(fill))
        return builder.emit(aten.where.self, value.shape, value.dtype, mask, value, filler)

    def _number(self, builder: Builder, size: Size, count: sympy.Symbol, dtype: torch.dtype) -> Value:
        """A multiple of the count, as a tensor."""
        total = builder.emit(aten.sum.default, (), dtype, self._masks[count], dtype=dtype)
        return total if size == count else builder.emit_like(aten.mul.Tensor, total, sympy.simplify(size / count))

    def _with_count(self, builder: Builder, operator: Operator, count: sympy.Symbol) -> Value:
        """As in `selected.sum() / selected.numel()`."""
        size, first, output = operator.args.get("other"), operator.inputs[:1], operator.output
        is_factor = operator.name in ("mul", "div") and len(operator.args) <= 2 and self.counts_in(size)
        if not is_factor or self.counts_in(sympy.simplify(size / count)):
            raise self.refusal(operator, "takes it as a number")
        wide = sum_dtype(output.dtype)
        terms = builder.cast(first[0], wide), self._number(builder, size, count, wide)
        return builder.cast(builder.emit_like(getattr(aten, operator.name).Tensor, *terms), output.dtype)

    def _reduce(self, builder: Builder, original: Operator, source: Value) -> Value:
        before, output, dims = original.inputs[0], original.output, reduced_dims(original)
        wide = sum_dtype(output.dtype)
        masked = self._masked(builder, original, before, source, 0)
        if output.ndim:
            total = builder.reshape(builder.sum(masked, dims, wide), output.shape)
        else:
            total = builder.emit(aten.sum.default, (), wide, masked, dtype=wide)
        if original.name == "mean":
            size, count = math.prod(before.shape[dim] for dim in dims), self.counts_in(before.shape).pop()
            total = builder.emit_like(aten.div.Tensor, total, self._number(builder, size, count, wide))
        return builder.cast(total, output.dtype)

    def _keeps_entries_apart(self, operator: Operator) -> bool:
        given = [(value, self._dim(operator, value)) for value in operator.inputs]
        made = [(value, self._dim(operator, value)) for value in operator.outputs]
        numbers = [arg for name, arg in operator.args.items() if name not in SHAPE_ARGUMENTS]
        if self.counts_in(numbers) or any(dim is None for _, dim in made):
            return False
        if all(dim is None for _, dim in given):
            return operator.name in ("full", "expand", "rand", "randn")
        if operator.name == "reshape":
            return len({math.prod(value.shape[:dim]) for value, dim in (*given, *made)}) == 1
        if not (relations := relations_of(operator)):
            return False
        named = zip((*relations[0].inputs, *relations[0].outputs), (*given, *made))
        factors = {factors[dim] for factors, (_, dim) in named if dim is not None}
        return len(factors) == 1 and None not in factors

    def _on_all_entries(self, builder: Builder, original: Operator, operator: Operator, count: Size) -> list[Value]:
        """A trained operand that the entries share would collect any NaN, so they are made harmless again."""
        shared = (value for value in original.inputs if not self.counts_in(value.shape))
        is_guarded = not self._graph.differentiable.isdisjoint(shared)
        if is_guarded or original.name in _MAY_RAISE:
            pairs, fill = zip(original.inputs, operator.inputs), _MAY_RAISE.get(original.name, _HARMLESS)
            is_spared = original.name == "cross_entropy_loss" and not is_guarded  # its logits may join a head
            safe = {
                new: new if is_spared and new is operator.inputs[0] else self._masked(builder, original, old, new, fill)
                for old, new in pairs
            }
            operator = operator.with_inputs(safe.__getitem__)
        outputs = tuple(Value(tuple(map(self._fixed, value.shape)), value.dtype) for value in original.outputs)
        builder.add(dataclasses.replace(operator.with_args(self._fixed), outputs=outputs))
        if not is_guarded or (original.name == "linear" and self._goes_to_a_loss(original)):
            return list(outputs)
        return [self._masked(builder, original, old, new, _HARMLESS) for old, new in zip(original.outputs, outputs)]
