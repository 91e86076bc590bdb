"""Finds where tokens are sorted by expert, multiplied in groups, and put back, and makes that one operator."""

import itertools
import math
from typing import NamedTuple

import torch

from stageplan.ir import Builder, Graph, Operator, Trait, Value, aten
from stageplan.ir.builder import Replacement, rewrite
from stageplan.ir.region import EXPERT_AXIS, ROUTING_TALLY
from stageplan.ir.values import plain
from stageplan.regions.experts import roles
from stageplan.regions.experts.body import Body
from stageplan.regions.experts.region import Experts
from stageplan.regions.routine import Unreadable

_INDEXED = {"index": "indices", "index_select": "index", "gather": "index"}
_FILLED = {"index_copy": "source", "index_add": "source", "scatter": "src", "scatter_add": "src", "index_put": "values"}


class _Found(NamedTuple):
    tokens: Value
    ids: Value
    choices: int
    weights: Value | None
    body: Body
    result: Value
    drops: bool
    """Whether a slot may have an id beyond the experts', and then adds nothing."""


def match_experts(graph: Graph) -> Graph:
    if not any(operator.is_a(Trait.GROUPED_PRODUCT) for operator in graph.operators):
        return graph
    sorts = (op for op in graph.operators if op.is_a("sort", "argsort") and op.output.ndim == 1)
    found = {each.result: each for sort in sorts if (each := _match(graph, sort))}
    current: dict[Value, Value] = {}

    def replace(builder: Builder, operator: Operator) -> Replacement:
        if not (match := found.get(operator.output)):
            return None
        current[match.result] = _emit(graph, builder, match, current)
        return current[match.result]

    return rewrite(graph, replace) if found else graph


def _emit(graph: Graph, builder: Builder, found: _Found, current: dict[Value, Value]) -> Value:
    tokens, body = current.get(found.tokens, found.tokens), found.body
    ids = builder.reshape(found.ids, (tokens.shape[0], found.choices))
    if found.weights is None:
        weights = builder.full(Value(ids.shape, body.result.dtype), 1)
    else:
        weights = builder.reshape(found.weights, ids.shape)
    if found.drops:
        is_beyond = builder.emit(aten.ge.Scalar, ids.shape, torch.bool, ids, body.experts)
        ids, weights = (builder.emit_like(aten.masked_fill.Scalar, each, is_beyond, 0) for each in (ids, weights))
    region = Experts.of(graph, body)
    shape = (tokens.shape[0], body.result.shape[1])
    operands = {each.name: value for each, value in zip(region.operands, body.operands)}
    args = {"tokens": tokens, "ids": ids, "weights": weights, **operands, "axis": EXPERT_AXIS, "tally": ROUTING_TALLY}
    mixed = builder.emit(region, shape, body.result.dtype, **args)
    return builder.cast(builder.reshape(mixed, found.result.shape), found.result.dtype)


def _match(graph: Graph, sort: Operator) -> _Found | None:
    try:
        return _Matcher(graph, sort).match()
    except Unreadable:
        return None


def _taken(operator: Operator | None) -> tuple[Value, Value] | None:
    """The source and the index, if the operator picks along the first dimension."""
    if operator is None or operator.name not in _INDEXED or operator.args.get("dim", 0) or len(operator.inputs) != 2:
        return None
    index = operator.args[_INDEXED[operator.name]]
    is_first = not isinstance(index, list) or (index[0] is not None and index[0].ndim == 1)
    is_whole = operator.output.shape[1:] == operator.inputs[0].shape[1:]
    return (operator.inputs[0], operator.inputs[1]) if is_first and is_whole else None


class _Matcher:
    def __init__(self, graph: Graph, sort: Operator) -> None:
        self._graph, self._producers, self._sort = graph, graph.producers, sort
        self._slots, self._ids = sort.output.shape[0], graph.producers.source(sort.inputs[0], "reshape")
        product = next((op for op in graph.descendants(sort.outputs) if op.is_a(Trait.GROUPED_PRODUCT)), None)
        if self._ids.dtype.is_floating_point or not product or [value.ndim for value in product.inputs] != [2, 3, 1]:
            raise Unreadable
        self._roles = roles.Roles(graph, sort, self._ids, product.inputs[1].shape[0])
        self._sorted: set[Value] = set(sort.outputs)
        """What depends on the sort."""

    def match(self) -> _Found:
        entries: dict[Value, tuple[Value, int]] = {}
        has_product = False
        for operator in self._graph.descendants(self._sort.outputs):
            if has_product and (leaving := self._leaving(operator)):
                break
            if (entry := self._entering(operator)) is not None:
                entries[operator.output] = entry
            self._sorted.update(operator.outputs)
            has_product |= operator.is_a(Trait.GROUPED_PRODUCT)
        else:
            raise Unreadable
        rows, is_summed = leaving
        weighted, (rows, weights) = rows, self._without_weights(rows)
        operators = sorted(self._body_of(rows, entries), key=self._graph.positions.__getitem__)
        used = {value for op in operators for value in op.inputs if value in entries}
        if len(used) != 1:
            raise Unreadable
        tokens, choices = entries[next(iter(used))]
        result = operator.output
        if not is_summed:
            result, weights = self._sum_of_choices(result, tokens, choices, weights)
        elif result.shape[0] != tokens.shape[0]:
            raise Unreadable
        ids = {v for op in operators for v in op.inputs if self._are_ids(v)}
        body = Body(self._graph, used.pop(), ids, operators, rows)
        drops = not self._are_ids_below(body.experts) and any(map(self._is_zero_beyond, (weighted, rows)))
        return _Found(tokens, self._ids, choices, weights, body, result, drops)

    def _are_ids_below(self, experts: int) -> bool:
        ids = self._producers.source(self._ids, Trait.COPY)
        choice = self._producers.maker(ids, "topk")
        return bool(choice and ids is not choice.output and choice.inputs[0].shape[choice.args["dim"]] == experts)

    def _before_idle(self, rows: Value) -> tuple[Value, list[Operator]]:
        """Looks through casts, and through the masking of ids that are out of range."""

        def is_idle(operator: Operator) -> bool:
            return operator.is_a("masked_fill") and self._roles.has(operator.args["mask"], roles.nowhere)

        return self._producers.trail(rows, lambda operator: operator.is_a("to") or is_idle(operator))

    def _is_zero_beyond(self, rows: Value) -> bool:
        """Whether the rows are zeroed where the id is that of no expert."""
        _, idle = self._before_idle(rows)
        fills = [op for op in idle if "mask" in op.args and self._roles.marks_ids_beyond(op.args["mask"])]
        return bool(fills) and fills[-1].args["value"] == 0

    def _entering(self, operator: Operator) -> tuple[Value, int] | None:
        """The tokens and how many choices each has, if the operator lays them out in the sorted slots."""
        if not (taken := _taken(operator)) or taken[0] in self._sorted or taken[0].ndim != 2:
            return None
        source, index = taken
        if self._roles.has(index, roles.order) and (repeated := self._repeated(source)):
            return repeated
        choices = self._choices(source)
        return (source, choices) if choices and self._roles.has(index, roles.sorted_tokens(choices)) else None

    def _choices(self, tokens: Value) -> int:
        ratio = plain(self._slots / tokens.shape[0])
        return int(ratio) if isinstance(ratio, int | float) and ratio == int(ratio) else 0

    def _repeated(self, by_slot: Value) -> tuple[Value, int] | None:
        """The same, if the value has each token once for each of its choices."""
        operator = self._producers.get(by_slot)
        if not operator or not operator.inputs or not (choices := self._choices(tokens := operator.inputs[0])):
            return None
        if operator.is_a("repeat_interleave"):
            is_repeated = (operator.args["repeats"], operator.args["dim"]) == (choices, 0)
        else:
            is_repeated = (taken := _taken(operator)) is not None and self._roles.has(taken[1], roles.tokens(choices))
        return (tokens, choices) if is_repeated else None

    def _leaving(self, operator: Operator) -> tuple[Value, bool] | None:
        """The sorted rows, if the operator puts them back. And whether it also adds up each token's."""
        if not operator.output.dtype.is_floating_point or operator.output.ndim != 2:
            return None
        if taken := _taken(operator):
            is_unsorted = taken[0] in self._sorted and self._roles.has(taken[1], roles.inverse_order)
            return (taken[0], False) if is_unsorted else None
        args = operator.args
        if operator.name not in _FILLED or len(operator.inputs) != 3 or args.get("dim", 0) or args.get("alpha", 1) != 1:
            return None
        index, rows = operator.inputs[1], args[_FILLED[operator.name]]
        is_blank = self._producers.maker(operator.inputs[0], "full", fill_value=0)
        if not is_blank or "reduce" in args or args.get("indices", [index])[0] is not index:
            return None
        if rows.shape != (self._slots, operator.output.shape[1]):
            return None
        if operator.output.shape[0] == self._slots and self._roles.has(index, roles.order):
            return rows, False
        choices = self._choices(operator.output)
        adds = operator.name.endswith("_add") or args.get("accumulate")
        return (rows, True) if adds and choices and self._roles.has(index, roles.sorted_tokens(choices)) else None

    def _without_weights(self, rows: Value) -> tuple[Value, Value | None]:
        """The experts' own results, and the router's weights, if the sorted rows have been multiplied by those."""
        weighing = self._producers.maker(self._before_idle(rows)[0], "mul")
        for own, other in itertools.permutations(weighing.inputs if weighing else (), 2):
            taken = _taken(self._producers.maker(other, Trait.LOOKUP, through=[Trait.COPY]))
            is_column = other.shape == (self._slots, 1) and own.shape == rows.shape
            if is_column and taken and taken[0] not in self._sorted and self._roles.has(taken[1], roles.order):
                return own, taken[0]
        return rows, None

    def _sum_of_choices(
        self, by_slot: Value, tokens: Value, choices: int, weights: Value | None
    ) -> tuple[Value, Value | None]:
        """The value that has each token's sum, and the router's weights."""
        value, apart = by_slot, (choices, by_slot.shape[-1])
        if choices == 1:
            return by_slot, weights
        while user := self._graph.only_user(value):
            others = [each for each in user.inputs if each is not value]
            if value.shape[-2:] == apart and any(user.is_a("sum", dim=[dim]) for dim in (-2, value.ndim - 2)):
                return user.output, weights
            if user.is_a("mul") and weights is None and [o.shape for o in others] == [(*value.shape[:-1], 1)]:
                if others[0] in self._sorted or math.prod(value.shape[:-1]) != self._slots:
                    break
                weights = others[0]
            elif not user.is_a(Trait.COPY) or not user.output.dtype.is_floating_point:
                break
            value = user.output
        raise Unreadable

    def _are_ids(self, value: Value) -> bool:
        is_plain = value in self._sorted and value.ndim == 1 and value.dtype in (torch.int32, torch.int64)
        return is_plain and self._roles.has(value, roles.sorted_ids)

    def _body_of(self, rows: Value, entries: dict[Value, tuple[Value, int]]) -> set[Operator]:
        """The operators from the sorted tokens to `rows`."""
        operators: set[Operator] = set()
        pending = [rows]
        while pending:
            value = pending.pop()
            if value in entries or value not in self._sorted or self._are_ids(value):
                continue
            if (operator := self._producers[value]) not in operators:
                operators.add(operator)
                is_product = operator.is_a(Trait.GROUPED_PRODUCT)
                if is_product and not (operator.inputs[2:] and self._roles.has(operator.inputs[2], roles.ends)):
                    raise Unreadable
                pending += operator.inputs[:2] if is_product else operator.inputs
        return operators
