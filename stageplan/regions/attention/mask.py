"""Reads a square's body as a conjunction of simple terms: causal, a window, key padding, equal documents."""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from stageplan.ir import Operator, Sizes, Trait, Value
from stageplan.regions.attention.scores import Square, is_square

_HIDING = -9e3
"""A score that is lowered by so much gets no weight. Models use anything from -10,000 to minus infinity."""
_OPPOSITES = {"le": ("ge", 1), "ge": ("le", -1), "is": ("not", 0), "not": ("is", 0)}
_COMPARISONS = {"le": ("le", 0), "lt": ("le", -1), "ge": ("ge", 0), "gt": ("ge", 1), "eq": ("eq", 0), "ne": ("eq", 0)}


class Term(NamedTuple):
    """`key <= query + shift` and the like, between a number for each key and one for each query.

    Or that a flag of each key, or of each query, `is` or is `not` set.
    """

    kind: str
    key: Value | None
    query: Value | None
    shift: int = 0

    def opposite(self) -> "Term | None":
        kind, change = _OPPOSITES.get(self.kind, (None, 0))
        return self._replace(kind=kind, shift=self.shift + change) if kind else None


class Reading(NamedTuple):
    terms: tuple[Term, ...] = ()
    """A key is hidden from a query unless all of them hold."""
    scale: float = 1.0
    is_plain: bool = True
    """Whether the body does nothing else than to scale the scores and hide those keys."""
    fill: float = -math.inf
    """What a hidden key's score is. If that is finite, a query that sees no key attends to all."""
    may_hide_more: bool = False

    def joined(self, other: "Reading") -> "Reading":
        terms, scale = tuple(dict.fromkeys(self.terms + other.terms)), self.scale * other.scale
        may_hide_more = self.may_hide_more or other.may_hide_more
        return Reading(terms, scale, self.is_plain and other.is_plain, max(self.fill, other.fill), may_hide_more)


class _Switch(NamedTuple):
    """A tensor that is `on` where all terms hold, and `off` elsewhere."""

    terms: tuple[Term, ...]
    on: float
    off: float


class _Distance(NamedTuple):
    """`sign × (key - query) + offset`. One of the two may be missing."""

    key: Value | None = None
    query: Value | None = None
    sign: int = 0
    offset: int = 0


def read_mask(square: Square, result: Value, staged: Collection[Value]) -> Reading:
    """`result` is a boolean mask, a mask to add, or the scores under their mask."""
    reader = _Reader(square, staged)
    reading = reader.visible(result, True) if result.dtype == torch.bool else reader.added(result)
    if reading.may_hide_more and reading.fill > -math.inf:  # it cannot be told which queries see no key
        return reading._replace(terms=())
    return reading


def _hides(number: float) -> bool:
    return number <= _HIDING


class _Reader:
    def __init__(self, square: Square, staged: Collection[Value]) -> None:
        self._square, self._producers, self._staged = square, square.body.producers, staged

    def _unknown(self, value: Value) -> Reading:
        """What differs between heads is taken for a bias, unless the user has passed it whole, or it may be huge."""
        is_bias = value.ndim == 4 and value.shape[1] != 1 and (value in self._producers or not is_square(value))
        return Reading(is_plain=False, may_hide_more=not is_bias or self._may_be_huge(value, set()))

    def _may_be_huge(self, value: Value, seen: set[Value]) -> bool:
        """Whether a number that could hide a key goes into it. Products and lookups are taken to give none."""
        operator = self._producers.get(value) or self._square.graph.producers.get(value)
        if value in seen or (operator and operator.is_a(Trait.PRODUCT, "embedding", "look_up")):
            return False
        seen.add(value)
        if not operator:  # the batch's own numbers may be anything
            is_of_batch = (value.has_rows or is_square(value)) and value is not self._square.scores
            return is_of_batch and value.dtype.is_floating_point
        numbers = (arg for arg in operator.args.values() if isinstance(arg, int | float) and not operator.is_a("slice"))
        is_own = value.dtype.is_floating_point and any(_hides(-abs(number)) for number in numbers)
        return is_own or any(self._may_be_huge(each, seen) for each in operator.inputs)

    def visible(self, flags: Value, when: bool) -> Reading:
        """Where a key is seen only if `flags` equals `when`."""
        if (switch := self._switch(flags)) and (terms := _where(switch, bool(switch.on) == when)) is not None:
            return Reading(terms)
        joining = ("__and__", "logical_and", "bitwise_and") if when else ("__or__", "logical_or", "bitwise_or")
        operator = self._producers.maker(flags, *joining)
        if operator and [each.dtype for each in operator.inputs] == [torch.bool] * 2:
            return self.visible(operator.inputs[0], when).joined(self.visible(operator.inputs[1], when))
        return Reading(is_plain=False, may_hide_more=True)

    def added(self, value: Value) -> Reading:
        if value is self._square.scores:
            return Reading()
        if switch := self._switch(value):
            low, high = sorted((switch.on, switch.off))
            if high == 0 and (low == 0 or _hides(low)) and (terms := _where(switch, switch.on == 0)) is not None:
                return Reading(terms, fill=low if terms else -math.inf)
        operator = self._producers.get(value)
        return (operator and self._added_by(operator)) or self._unknown(value)

    def _added_by(self, operator: Operator) -> Reading | None:
        name, args = operator.name, operator.args
        first, second = args.get("self"), args.get("other", args.get("value", args.get("min")))
        if name == "where" and self._hiding_number(first) is not None:
            return self._filled(second, args["condition"], False, first)
        if not isinstance(first, Value) or not first.dtype.is_floating_point:
            return None
        if name == "to":
            return self.added(first)
        if name == "add" and args["alpha"] == 1 and isinstance(second, Value):
            return self.added(first).joined(self.added(second))
        if name in ("where", "masked_fill"):
            return self._filled(first, args.get("condition") or args["mask"], name == "where", second)
        if name in ("max", "maximum", "clamp_min") and (floor := self._hiding_number(second)) is not None:
            return self.added(first).joined(Reading(fill=floor))
        if name in ("mul", "div") and not args.get("rounding_mode") and (number := self._number(second) or 0) > 0:
            inner, factor = self.added(first), number if name == "mul" else 1 / number
            scale = inner.scale * factor if self._square.paths_to_scores(first) else 1.0
            return inner._replace(scale=scale, fill=inner.fill * factor) if _hides(inner.fill * factor) else None
        return None

    def _filled(self, kept: object, flags: Value, when: bool, filler: object) -> Reading | None:
        if (fill := self._hiding_number(filler)) is None or not isinstance(kept, Value):
            return None
        return self.added(kept).joined(self.visible(flags, when)._replace(fill=fill))

    def _hiding_number(self, operand: object) -> float | None:
        number = self._number(operand)
        return number if number is not None and _hides(number) else None

    def _number(self, operand: object) -> float | None:
        """What an argument is throughout, if the graph says so."""
        if not isinstance(operand, Value):
            return operand if isinstance(operand, int | float) else None
        producers = self._square.graph.producers
        fill = producers.maker(operand, "full", "scalar_tensor", through=[Trait.COPY, "expand", "detach"])
        if not fill or not isinstance(number := fill.args.get("fill_value", fill.args.get("s")), int | float):
            return None
        return torch.tensor(number, dtype=fill.output.dtype, device="cpu").to(operand.dtype).item()

    def _side(self, value: Value) -> tuple[Value | None, Value | None] | None:
        """A leaf that follows from the batch and is alike for all heads, as one of the keys' or one of the queries'."""
        is_leaf_of_batch = value not in self._producers and value not in self._staged
        if not is_leaf_of_batch or value.ndim != 4 or value.shape[1] != 1 or is_square(value):
            return None
        return (value, None) if value.shape[2] == 1 else (None, value)

    def _switch(self, value: Value) -> _Switch | None:
        if (number := self._number(value)) is not None:
            return _Switch((), number, number)
        if not (operator := self._producers.get(value)):
            sides = self._side(value) if value.dtype == torch.bool else None
            return sides and _Switch((Term("is", *sides),), True, False)
        if operator.name in _COMPARISONS and (found := self._comparison(operator)):
            return found
        switches = [switch for switch in map(self._switch, operator.inputs) if switch]
        return _combined(operator, switches) if len(switches) == len(operator.inputs) else None

    def _comparison(self, operator: Operator) -> _Switch | None:
        (kind, shift), first, second = _COMPARISONS[operator.name], operator.args["self"], operator.args["other"]
        inner = self._producers.maker(first, "abs")
        if inner and isinstance(second, int) and kind != "eq":
            distance, reach = self._distance(inner.inputs[0]), second + shift - (kind == "ge")
            terms = [_term(distance, "le", reach), _term(distance, "ge", -reach)]
            return _Switch((terms[0], terms[1]), kind == "le", kind != "le") if terms[0] and terms[1] else None
        term = _term(_sum(self._distance(first), self._distance(second), -1), kind, shift)
        return term and _Switch((term,), not operator.is_a("ne"), operator.is_a("ne"))

    def _distance(self, operand: object) -> _Distance | None:
        if not isinstance(operand, Value):
            return _Distance(offset=operand) if type(operand) is int else None
        if operand.dtype not in (torch.int32, torch.int64):
            return None
        if sides := self._side(operand):
            return _Distance(*sides, sign=1 if sides[0] else -1)
        if not (operator := self._producers.maker(operand, "add", "sub", alpha=1)):
            return None
        first, second = (self._distance(operator.args[name]) for name in ("self", "other"))
        return _sum(first, second, 1 if operator.is_a("add") else -1)


def _sum(first: _Distance | None, second: _Distance | None, sign: int) -> _Distance | None:
    if not first or not second or (first.key and second.key) or (first.query and second.query):
        return None
    if first.sign * second.sign * sign < 0:
        return None
    offset = first.offset + sign * second.offset
    return _Distance(first.key or second.key, first.query or second.query, first.sign or sign * second.sign, offset)


def _term(distance: _Distance | None, kind: str, limit: int) -> Term | None:
    """That the distance is at most the limit, at least it, or equal to it."""
    if not distance or not distance.key or not distance.query:
        return None
    kind = kind if distance.sign > 0 or kind == "eq" else _OPPOSITES[kind][0]
    return Term(kind, distance.key, distance.query, distance.sign * (limit - distance.offset))


def _where(switch: _Switch, is_on: bool) -> tuple[Term, ...] | None:
    """The terms that hold just where the switch is on, or off. None if that is no conjunction."""
    if is_on:
        return switch.terms
    opposite = switch.terms[0].opposite() if len(switch.terms) == 1 else None
    return opposite and (opposite,)


def _combined(operator: Operator, inputs: Sequence[_Switch]) -> _Switch | None:
    """Runs the operator on every combination of its inputs. It is a switch if one differs, and the rest are alike."""
    conditions = list(dict.fromkeys(switch.terms for switch in inputs if switch.terms))
    results = {}
    for holding in itertools.product((True, False), repeat=len(conditions)):
        numbers = (each.on if dict(zip(conditions, holding)).get(each.terms, True) else each.off for each in inputs)
        tensors = (torch.full([1] * v.ndim, n, dtype=v.dtype, device="cpu") for v, n in zip(operator.inputs, numbers))
        results[holding] = operator.run(tensors, Sizes({}), torch.device("cpu"))[0].item()
    kinds = {holding: _HIDING if _hides(number) else number for holding, number in results.items()}
    if len(set(kinds.values())) == 1:
        return _Switch((), *[max(results.values())] * 2)
    for holding, on in results.items():
        others = [number for each, number in results.items() if kinds[each] != kinds[holding]]
        if len(others) == len(results) - 1 and len(set(kinds.values())) == 2:
            parts = [_where(_Switch(terms, 0, 0), holds) for terms, holds in zip(conditions, holding)]
            if None not in parts:
                return _Switch(tuple(term for part in parts for term in part or ()), on, max(others))
    return None
