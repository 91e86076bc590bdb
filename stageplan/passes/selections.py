"""Gives `x[mask]` a fixed shape, where it ends in a sum or a mean, or is written back under the same mask.

All entries go on, and those outside the mask are left out of the sum. They are first replaced by a harmless number,
since a NaN among them would reach the gradients even with a weight of zero.
"""

import dataclasses
import math
from typing import Any

import sympy
import torch

from stageplan.errors import CaptureError
from stageplan.ir import Builder, Graph, Operator, Size, Trait, Value, aten
from stageplan.ir.builder import Replacement, rewrite
from stageplan.ir.traits import names_with
from stageplan.ir.values import sum_dtype, symbols_in
from stageplan.passes.batch.rows import numbers_taken, wants_data_axis
from stageplan.passes.masked_sums import flags_for, from_total, masked_sum, term_count
from stageplan.sharding.places import Place, carry
from stageplan.sharding.rules.reductions import reduced_dims

_OTHER_MASK = "joins entries that another mask has selected"
_NOT_APART = "does not treat its entries apart"
_HARMLESS = 0.5
"""Also to a logarithm, a division and a probability. An integer becomes 0."""
_MAY_RAISE = {
    **dict.fromkeys(["floor_divide", "div", "remainder", "fmod"], 1),
    **dict.fromkeys([*names_with(Trait.CLASS_LOSS), "binary_cross_entropy"], _HARMLESS),
    **dict.fromkeys([*names_with(Trait.LOOKUP), "one_hot"], _HARMLESS),
}
"""With a number that they take. The first one may have become another on its way to them."""


def mask_of(operator: Operator) -> tuple[int, Value] | None:
    """If it selects by a mask: the first dimension that the mask covers, and the mask."""
    if operator.is_a("masked_select"):
        return 0, operator.args["mask"]
    indices = operator.args["indices"] if operator.is_a("index") else []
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
        return symbols_in(sizes) & self._counts

    def refusal(self, operator: Operator, fault: str) -> CaptureError:
        return CaptureError(
            f"A size depends on a tensor's contents, and {operator.describe()} {fault}. What a mask selects must go "
            f"entry by entry into a sum or a mean, or back to its place. {self._remedy}"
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
        if original.is_a("index_put") and not self.counts_in(original.output.shape):
            return self._put_back(builder, original, operator, count)
        place = self._place(original, original.inputs[0]) if original.is_a(Trait.SUM) else None
        if place and place.dim in reduced_dims(original):
            return self._reduce(builder, original, operator.inputs[0], place)
        if original.is_a("expand") and operator.inputs[0].shape == tuple(map(self._fixed, original.output.shape)):
            return operator.inputs[0]
        outputs = tuple(Value(tuple(map(self._fixed, value.shape)), value.dtype) for value in original.outputs)
        fixed = dataclasses.replace(operator.with_args(self._fixed), outputs=outputs)
        if not self._keeps_entries_apart(original, fixed):
            raise self.refusal(original, _NOT_APART)
        return self._on_all_entries(builder, original, fixed)

    def _select(self, builder: Builder, operator: Operator, count: sympy.Symbol) -> Value:
        (dim, mask), source = mask_of(operator) or (0, None), operator.inputs[0]
        assert mask
        if operator.is_a("masked_select"):
            if mask.ndim > source.ndim or any(a not in (1, b) for a, b in zip(mask.shape[::-1], source.shape[::-1])):
                raise self.refusal(operator, "has a mask that is larger than its tensor")
            mask = builder.expand(mask, source.shape)
        flat = builder.reshape(mask, (math.prod(mask.shape),))
        if not builder.producers.are_equal(self._masks.setdefault(count, flat), flat):
            raise self.refusal(operator, _OTHER_MASK)
        selected = builder.reshape(source, (*source.shape[:dim], *flat.shape, *source.shape[dim + mask.ndim :]))
        if builder.producers.maker(source, "linear", through=[Trait.COPY, "slice"]) and self._goes_to_a_loss(operator):
            return selected
        return self._masked(builder, operator, operator.output, selected, _HARMLESS)

    def _put_back(self, builder: Builder, original: Operator, put: Operator, count: sympy.Symbol) -> Value:
        """As in `x[mask] = f(x[mask])`."""
        target, (mask, *others), entries = put.args["self"], put.args["indices"], put.args["values"]
        is_plain = mask and mask.dtype == torch.bool and not any(others) and not put.args["accumulate"]
        if not is_plain or original.args["values"].shape != (count, *target.shape[mask.ndim :]):
            raise self.refusal(original, _NOT_APART)
        if not builder.producers.are_equal(self._masks[count], builder.reshape(mask, (math.prod(mask.shape),))):
            raise self.refusal(original, _OTHER_MASK)
        mask = builder.reshape(mask, (*mask.shape, *[1] * (target.ndim - mask.ndim)))
        entries = builder.cast(builder.reshape(entries, target.shape), target.dtype)
        return builder.emit(aten.where.self, target.shape, target.dtype, mask, entries, target)

    def _goes_to_a_loss(self, operator: Operator) -> bool:
        """The cross-entropy of a product has a finite gradient. With nothing between them, the two can be joined."""
        return [user.name for user in self._graph.users(*operator.outputs)] == ["cross_entropy_loss"]

    def _fixed(self, size: Size) -> Size:
        """With the number of all entries in the place of those selected."""
        counts = self.counts_in(size)
        return size.xreplace({count: self._masks[count].shape[0] for count in counts}) if counts else size

    def _mask_for(self, selected: Value) -> Value:
        return self._masks[self.counts_in(selected.shape).pop()]

    def _place(self, user: Operator, selected: Value) -> Place | None:
        """Of the entries, once the shape is fixed."""
        dims = [dim for dim, size in enumerate(selected.shape) if self.counts_in(size)]
        if not dims:
            return None
        if len(dims) > 1 or self.counts_in(selected.shape[dims[0]] / self.counts_in(selected.shape).pop()):
            raise self.refusal(user, _NOT_APART)
        return Place(dims[0], 1, self._mask_for(selected).shape[0])

    def _masked(self, builder: Builder, user: Operator, original: Value, value: Value, fill: float) -> Value:
        """`value` stands for `original`. Its dimension may hold several numbers for each selected entry."""
        if not (place := self._place(user, original)):
            return value
        mask = flags_for(builder, self._mask_for(original), value, place)
        filler = builder.full(Value((), value.dtype), fill if value.dtype.is_floating_point else int(fill))
        return builder.emit(aten.where.self, value.shape, value.dtype, mask, value, filler)

    def _number(self, builder: Builder, size: Size, count: sympy.Symbol, dtype: torch.dtype) -> Value:
        """A multiple of the count, as a tensor."""
        total = builder.emit(aten.sum.default, (), dtype, self._masks[count], dtype=dtype)
        return total if size == count else builder.emit_like(aten.mul.Tensor, total, sympy.simplify(size / count))

    def _with_count(self, builder: Builder, operator: Operator, count: sympy.Symbol) -> Value:
        """As in `selected.sum() / selected.numel()`."""
        size, first, output = operator.args.get("other"), operator.inputs[:1], operator.output
        is_factor = operator.is_a("mul", "div") and len(operator.args) <= 2 and self.counts_in(size)
        if not is_factor or self.counts_in(sympy.simplify(size / count)):
            raise self.refusal(operator, "takes it as a number")
        wide = sum_dtype(output.dtype)
        terms = builder.cast(first[0], wide), self._number(builder, size, count, wide)
        return builder.cast(builder.emit_like(getattr(aten, operator.name).Tensor, *terms), output.dtype)

    def _reduce(self, builder: Builder, original: Operator, source: Value, place: Place) -> Value:
        selected = original.inputs[0]
        total = masked_sum(builder, original, source, place, self._mask_for(selected))
        count = self._number(builder, term_count(original), self.counts_in(selected.shape).pop(), total.dtype)
        return from_total(builder, original, total, count)

    def _keeps_entries_apart(self, original: Operator, fixed: Operator) -> bool:
        pairs = zip((*original.inputs, *original.outputs), (*fixed.inputs, *fixed.outputs))
        places = {new: place for old, new in pairs if (place := self._place(original, old))}
        if self.counts_in(numbers_taken(original)) or any(value not in places for value in fixed.outputs):
            return False
        return carry(fixed, places) is not None

    def _on_all_entries(self, builder: Builder, original: Operator, fixed: Operator) -> list[Value]:
        """A trained operand that the entries share would collect any NaN, so they are made harmless again."""
        shared = (value for value in original.inputs if not self.counts_in(value.shape))
        is_guarded = not self._graph.differentiable.isdisjoint(shared)
        takes_maximum = wants_data_axis(original)
        if is_guarded or takes_maximum or original.name in _MAY_RAISE:
            fill = 0 if takes_maximum else _MAY_RAISE.get(original.name, _HARMLESS)
            safe = {
                new: self._masked(builder, original, old, new, fill) for old, new in zip(original.inputs, fixed.inputs)
            }
            if original.is_a("cross_entropy_loss") and not is_guarded:  # its logits may join a head
                safe[fixed.inputs[0]] = fixed.inputs[0]
            fixed = fixed.with_inputs(safe.__getitem__)
        outputs = builder.add(fixed)
        if not is_guarded or (original.is_a("linear") and self._goes_to_a_loss(original)):
            return list(outputs)
        return [self._masked(builder, original, old, new, _HARMLESS) for old, new in zip(original.outputs, outputs)]
