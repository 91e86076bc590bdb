"""Derives, for a value that depends on all rows, what a piece of the batch adds to it.

The value is followed backwards through its linear operators to the sums and means over rows that it is made of, and
each gets its true denominator:

- the number of rows is known (`BATCH_ROWS`);
- a total that follows from the batch alone, such as the number of labels that count, is computed before the step;
- a term that is the same in every piece, such as a weight penalty, is multiplied by the piece's share of the rows.

Rows that only fill up a short batch are left out of every sum.
"""

import dataclasses

import torch

from stageplan.caching import cached_method
from stageplan.ir import ROWS, Builder, Graph, Operator, Output, Role, Trait, Value, aten
from stageplan.ir.outputs import Input
from stageplan.ir.values import BATCH_ROWS, for_all_rows
from stageplan.passes.batch.rows import SHAPE_ARGUMENTS, Rows, counts_rows
from stageplan.passes.masked_sums import from_total, masked_sum, term_count

REAL_ROWS = "<real rows>"
"""The input that tells a piece's rows from filler."""
HAS_FIRST_ROW = "<has the first row>"
"""The input that says whether the rows of some totals begin the batch."""


def _counting_all_rows(operator: Operator) -> Operator:
    """The operator with the batch's number of rows where it computes with the piece's."""
    if not counts_rows(operator):
        return operator
    changed = operator.with_args(for_all_rows)
    shapes = {name: arg for name, arg in operator.args.items() if name in SHAPE_ARGUMENTS}
    return dataclasses.replace(changed, args={**changed.args, **shapes})


class PieceRewriter:
    def __init__(self, graph: Graph, rows: Rows) -> None:
        self.graph, self.rows = graph, rows
        self.real_rows = Value((ROWS,), torch.bool)
        self.has_first_row = Value((), torch.bool)
        self.total_inputs: dict[Input, Value] = {}
        self.total_parts: dict[Output, Value] = {}
        self.statistics: dict[Output, Value] = {}
        self.detached: set[Value] = set()
        self.summary = Builder()
        self.summary_inputs: dict[Input, Value] = {}
        self.averaged: list[Operator] = []
        self._after = {operator: Builder() for operator in graph.operators}
        self.changed: dict[Operator, Operator] = {}
        """The operators that were given the whole batch's figures."""
        self._pieces: dict[Value, Value] = {}
        self._wholes: dict[Value, Value] = {}
        self._summarised: dict[Value, Value] = {}
        self._countable = self._find_countable()

    def operators(self) -> tuple[Operator, ...]:
        """The graph's operators, each followed by those that were derived from it."""
        return tuple(
            new for old, added in self._after.items() for new in (self.changed.get(old, old), *added.operators)
        )

    def _builder(self, operator: Operator) -> Builder:
        self._after[operator].scope = operator.scope
        return self._after[operator]

    def _find_countable(self) -> set[Value]:
        """The reduced values whose whole-batch value can be had before the step, in one pass over the rows."""
        countable: set[Value] = set()
        needs_a_total = {v for op in self.rows.mixing if not self.rows.takes_first_row(op) for v in op.outputs}
        for operator in self.graph.operators:
            if operator.output in self.graph.staged or not needs_a_total.isdisjoint(operator.inputs):
                needs_a_total.update(operator.outputs)
            elif operator.output not in self.rows.reduced:
                if not self.rows.reduced.isdisjoint(operator.inputs):
                    needs_a_total.update(operator.outputs)
            elif self._is_total(operator) or all(
                value in countable or self.rows.is_shared(value) for value in operator.inputs
            ):
                countable.update(value for value in operator.outputs if value not in needs_a_total)
        return countable

    def _is_total(self, operator: Operator) -> bool:
        return self.rows.reduces_rows(operator, Trait.SUM) or self.rows.takes_first_row(operator)

    def _part_of_total(self, operator: Operator) -> Value:
        if not self.rows.takes_first_row(operator):
            return self._sum_over_real_rows(operator)
        self.total_inputs[HAS_FIRST_ROW], first = self.has_first_row, operator.output
        return self._builder(operator).emit(
            aten.where.ScalarOther, first.shape, first.dtype, self.has_first_row, first, 0
        )

    def is_known(self, operand: object) -> bool:
        """Whether every piece can have the operand's whole-batch value."""
        return not isinstance(operand, Value) or operand in self._countable or self.rows.is_shared(operand)

    def use_totals_within_rows(self) -> None:
        """Give row-wise operators the whole batch's totals, as `weights / weights.sum()` needs."""
        for operator in self.graph.operators:
            if operator.output in self.rows.reduced:
                continue
            if any(value in self.rows.reduced and not self.is_known(value) for value in operator.inputs):
                self.averaged.append(operator)
            elif counts_rows(operator) or not self.rows.reduced.isdisjoint(operator.inputs):
                self.changed[operator] = _counting_all_rows(operator).with_inputs(self.whole)

    def whole(self, value: Value) -> Value:
        if value not in self._countable:
            return value
        if value not in self._wholes:
            operator = self.graph.producers[value]
            if self._is_total(operator):
                name = Output(Role.TOTAL, len(self.total_parts))
                self.total_parts[name] = self._part_of_total(operator)
                self.total_inputs[name] = self._wholes[value] = dataclasses.replace(value)
            else:
                derived = _counting_all_rows(operator).with_inputs(self.whole).with_new_outputs()
                self._wholes.update(zip(operator.outputs, self._builder(operator).add(derived)))
        return self._wholes[value]

    def piece(self, value: Value, user: Operator) -> Value:
        """A value that adds up, over the pieces, to what `value` is for the whole batch."""
        if self.is_known(value):
            return self._times_share(self.whole(value), user)
        if value not in self._pieces:
            operator = self.graph.producers[value]
            if self.rows.reduces_rows(operator, Trait.SUM):
                self._pieces[value] = self._sum_over_real_rows(operator)
            elif linear := self._on_pieces(operator):
                self._pieces[value] = self._builder(operator).add(linear.with_new_outputs())[0]
            else:
                self.averaged.append(operator)
                self._pieces[value] = self._times_share(value, operator)
        return self._pieces[value]

    @cached_method
    def adds_up(self, value: Value) -> bool:
        """Whether its `piece` is exact."""
        count = len(self.averaged)
        self._pieces.clear()
        self.piece(value, self.graph.operators[-1])
        return len(self.averaged) == count

    def _on_pieces(self, operator: Operator) -> Operator | None:
        """The operator applied to pieces in place of whole values, if it is linear in them."""
        args = dict(_counting_all_rows(operator).args)
        first, second = args.get("self"), args.get("other")
        if any(value in self.rows.dims for value in operator.inputs) or not operator.output.dtype.is_floating_point:
            return None
        if operator.is_a(Trait.LINEAR):
            return operator.with_inputs(lambda value: self.piece(value, operator))
        if operator.is_a("add", "sub", "rsub") or (operator.is_a("where") and self.is_known(args["condition"])):
            for name in ("self", "other"):
                term = args[name]
                if not isinstance(term, Value):
                    term = self._builder(operator).full(Value((), operator.output.dtype), term)
                args[name] = self.piece(term, operator)
            if operator.is_a("where"):
                args["condition"] = self.whole(args["condition"])
            target = aten.where.self if operator.is_a("where") else getattr(aten, operator.name).Tensor
            return dataclasses.replace(operator, target=target, args=args)
        if operator.is_a("mul", "div") and args.get("rounding_mode") is None and self.is_known(second):
            args["self"] = self.piece(args["self"], operator)
            args["other"] = self.whole(second) if isinstance(second, Value) else args["other"]
        elif operator.is_a("mul") and isinstance(first, Value) and self.is_known(first):
            args["self"], args["other"] = self.whole(args["self"]), self.piece(args["other"], operator)
        else:
            return None
        return dataclasses.replace(operator, args=args)

    def _times_share(self, value: Value, after: Operator) -> Value:
        builder, wide = self._builder(after), torch.promote_types(value.dtype, torch.float32)
        count = builder.emit(aten.sum.default, (), wide, self.real_rows, dtype=wide)
        share = builder.emit_like(aten.div.Tensor, count, BATCH_ROWS)
        scaled = builder.emit_like(aten.mul.Tensor, builder.cast(value, wide), share)
        return builder.cast(scaled, value.dtype) if value.dtype.is_floating_point else scaled

    def _sum_over_real_rows(self, reduction: Operator) -> Value:
        """The piece's part of a sum or mean over rows."""
        builder, source = self._builder(reduction), reduction.inputs[0]
        total = masked_sum(builder, reduction, source, self.rows.dims[source], self.real_rows)
        return from_total(builder, reduction, total, for_all_rows(term_count(reduction)))

    def summarised(self, value: Value) -> Value:
        """The value of the summary that equals `value` for the whole batch."""
        if value in self._summarised:
            return self._summarised[value]
        operator = self.graph.producers.get(value)
        if operator and value in self._countable and self.rows.takes_first_row(operator):
            combined, statistic = Role.MAXIMUM, self.whole(value)
        elif operator is None or self.rows.is_shared(value) or self.rows.is_reduction(operator, value, Trait.MAXIMUM):
            combined, statistic = Role.MAXIMUM, value  # filler repeats a real row, so it changes no extreme
        elif self.rows.is_reduction(operator, value, Trait.MINIMUM):
            combined, statistic = Role.MINIMUM, value
        elif self.rows.reduces_rows(operator, Trait.SUM):
            combined, statistic = Role.SUM, self._sum_over_real_rows(operator)
        elif any(source in self.rows.dims for source in operator.inputs):
            combined, statistic = Role.SUM, self._times_share(value, operator)
        else:
            derived = _counting_all_rows(operator).with_inputs(self.summarised).with_new_outputs()
            self._summarised.update(zip(operator.outputs, self.summary.add(derived)))
            return self._summarised[value]
        if self.graph.is_open and operator:  # the user's backward does not start from it
            statistic = self._builder(operator).emit_like(aten.detach.default, statistic)
            self.detached.add(statistic)
        name = Output(combined, len(self.statistics))
        self.statistics[name] = statistic
        self.summary_inputs[name] = self._summarised[value] = dataclasses.replace(statistic)
        return self._summarised[value]
