"""Rewrites a graph so that its loss, added up over the pieces of a batch, is the whole batch's loss.

A piece is what one rank sees of one microbatch. The loss is followed backwards through its linear operators to the sums
and means over rows that it is made of, and each gets its true denominator:

- the number of rows is known (`BATCH_ROWS`);
- a total that follows from the batch alone, such as the number of labels that count, is computed before the step;
- a term that is the same in every piece, such as a weight penalty, is multiplied by the piece's share of the rows.

Rows that only fill up a short batch are left out of every sum. Where the loss is not linear in its sums, rows interact:
that part becomes a tail (`passes/tail.py`), or else the rows are joined where they interact
(`passes/joined_rows.py`).

Metrics need no gradient, so their sums are added up after the step, and the rest is computed from those. So is
the new value of a *tallied* buffer, which follows from sums or extremes over the rows, as a count of hits does.
"""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import torch

from stageplan.ir.builder import Builder
from stageplan.ir.graph import Graph
from stageplan.ir.operator import Operator, aten
from stageplan.ir.outputs import LOSS, Input, Output, Role
from stageplan.ir.traits import Trait
from stageplan.ir.values import BATCH_ROWS, ROWS, Sizes, Value, for_all_rows
from stageplan.passes.joined_rows import join_rows
from stageplan.passes.masked_sums import from_total, masked_sum, term_count
from stageplan.passes.rows import SHAPE_ARGUMENTS, Probe, Probed, Rows, counts_rows, follow_rows
from stageplan.passes.tail import cut_off_tail
from stageplan.sharding.places import Place

REAL_ROWS = "<real rows>"
"""The input that tells a piece's rows from filler."""
HAS_FIRST_ROW = "<has the first row>"
"""The input that says whether the rows of some totals begin the batch."""

Exactness = Literal["everywhere", "in the tail", "nowhere"]
"""Where rows that interact get the whole batch's results."""

_MOST_ROUNDS = 4


@dataclass(frozen=True)
class WholeBatch:
    graph: Graph
    totals: Graph
    """Run on the batch before the step. Its outputs, added up over all rows, are inputs of `graph` by name."""
    summary: Graph
    """Run after the step, on the combined outputs of `graph`. Gives the metrics and the tallied buffers."""
    row_dims: dict[Value, Place]
    summed_outputs: tuple[Output, ...]
    """Of the original outputs, those that are added up over the pieces."""
    mixing: tuple[Operator, ...]
    """The operators that would see only the rows of a piece. Results are exact only if that is the whole batch."""
    tallied: tuple[str, ...]
    checks: Graph
    """The model's own checks that follow from the batch alone, to run on all of it before the step."""
    writes_in_turn: bool
    """Whether each microbatch writes the graph's `updates`. If not, all would write the same, and the last one does."""
    tail: Graph | None = None
    """Run on the whole batch, on outputs of `graph`."""
    joined: tuple[Operator, ...] = ()
    """The operators for which the ranks bring the rows together. That is exact if there is one microbatch."""
    may_average: bool = False
    """Whether the user has chosen to let pieces stand for the batch at the operators that are `mixing`."""

    @property
    def results(self) -> dict[Output, Value]:
        """The graph's outputs, without those that only the summary or the tail needs."""
        return self.graph.outputs_for(Role.LOSS, Role.PREDICTION)

    @property
    def statistics(self) -> list[Output]:
        """The graph's outputs that the summary takes."""
        return [*self.graph.outputs_for(Role.SUM, Role.MAXIMUM, Role.MINIMUM)]

    @property
    def seeds_from_tail(self) -> bool:
        """Whether the backward needs the tail's gradients, and so the results of all pieces."""
        return bool(self.tail and self.tail.differentiable)

    @property
    def probed(self) -> list[Operator]:
        return [op for op in self.graph.operators if isinstance(op.rule, Probed) and op.output in self.row_dims]

    def objection(self, microbatches: int, dp: int) -> str | None:
        """To a plan that splits the batch so. `dp` is the widest of its stages'."""
        if microbatches == dp == 1:
            return None
        scatters = (operator for operator in self.mixing if operator.is_a("masked_scatter"))
        if dealing := [op for op in scatters if not op.args["source"].has_rows]:
            return (
                f"{dealing[0].describe()} deals out a tensor that is not split over the batch's rows, so each part of "
                "the batch would get its first entries. It needs Layout(dp=1, microbatches=1), or an input with one "
                "entry for each row"
            )
        if self.may_average or not (self.mixing or (self.joined and microbatches > 1)):
            return None
        return (
            f"the rows of a batch interact, or may, at {(self.mixing or self.joined)[0].describe()}, so exact results "
            f"need Layout({'dp=1, ' * bool(self.mixing)}microbatches=1). With exact_loss=False, such statistics are "
            "taken over the rows that a rank runs at once"
        )


def for_whole_batch(graph: Graph, sizes: Sizes, exactness: Exactness, probe: Probe) -> WholeBatch:
    rows, is_scored = follow_rows(graph, None if exactness == "nowhere" else probe), LOSS in graph.outputs
    early = {n: value for n, value in graph.outputs_for(Role.CHECK).items() if value not in graph.staged}
    checks = graph.pruned(outputs=early, updates={})
    if rows.probed:
        marked = (dataclasses.replace(op, rule=rows.probed.get(op, op.rule)) for op in graph.operators)
        rows = follow_rows(graph := dataclasses.replace(graph, operators=tuple(marked)))
    averaged = _for_pieces(graph, rows, is_scored, checks)
    if mixing_checks := [name for name, value in early.items() if _follows_from(graph, value, averaged.mixing)]:
        graph = graph.pruned(outputs={n: value for n, value in graph.outputs.items() if n not in mixing_checks})
        averaged = _for_pieces(graph, rows := follow_rows(graph), is_scored, checks)  # they run before the step anyway
    averaged = dataclasses.replace(averaged, may_average=exactness != "everywhere")
    if exactness == "nowhere" or not averaged.mixing:
        return averaged
    if not graph.is_open and (cut := cut_off_tail(graph, rows, averaged.mixing, _Rewriter(graph, rows).adds_up, sizes)):
        rest = _for_pieces(cut.rest, follow_rows(cut.rest), is_scored, checks)
        if averaged.may_average or not rest.mixing:
            return dataclasses.replace(rest, tail=cut.tail, may_average=averaged.may_average)
    return averaged if averaged.may_average else _with_rows_joined(graph, rows, averaged) or averaged


def _follows_from(graph: Graph, value: Value, operators: Collection[Operator]) -> bool:
    return bool(operators) and not set(operators).isdisjoint(graph.ancestors([value]))


def _with_rows_joined(graph: Graph, rows: Rows, averaged: WholeBatch) -> WholeBatch | None:
    """It may take several rounds: a count of labels, say, is no longer known before the step once those are joined."""
    found = averaged
    for _ in range(_MOST_ROUNDS):
        if not (joined := join_rows(graph, rows, found.mixing)):
            return None
        graph, rows = joined, follow_rows(joined)
        if not (found := _for_pieces(graph, rows, LOSS in graph.outputs, averaged.checks)).mixing:
            return dataclasses.replace(found, joined=averaged.mixing)
    return None


def _for_pieces(graph: Graph, rows: Rows, is_scored: bool, checks: Graph) -> WholeBatch:
    contents = {name: graph.producers[value].args["contents"] for name, value in graph.updates.items()}
    tallied = {
        name: value for name, value in contents.items() if value in rows.reduced and rows.is_summary(graph, value)
    }
    graph = dataclasses.replace(graph, updates={n: value for n, value in graph.updates.items() if n not in tallied})
    rewriter = _Rewriter(graph, rows)
    rewriter.use_totals_within_rows()
    outputs, totalled, metrics = {}, {}, {}
    for name, value in graph.outputs.items():
        if name == LOSS:
            outputs[name] = rewriter.piece(value, graph.operators[-1])
        elif name.role is Role.TO_TAIL and rewriter.is_known(value):
            totalled[name] = rewriter.whole(value)
        elif name.role is Role.TO_TAIL:
            outputs[name] = rewriter.piece(value, graph.operators[-1]) if value in rows.reduced else value
        elif is_scored or name.role is Role.CHECK:
            metrics[name] = rewriter.summarised(value)
        elif value in rewriter.rows.reduced or (value in graph.differentiable and rewriter.rows.is_shared(value)):
            outputs[name] = rewriter.piece(value, graph.operators[-1])  # an output without rows adds up like a loss
        else:
            outputs[name] = value
    summed = tuple(name for name, value in outputs.items() if value is not graph.outputs[name])
    outputs |= totalled
    metrics |= {Output(Role.BUFFER, name): rewriter.summarised(value) for name, value in tallied.items()}

    inputs = {**graph.inputs, REAL_ROWS: rewriter.real_rows}
    rewritten = dataclasses.replace(graph, operators=rewriter.operators(), inputs=inputs)
    main = rewritten.pruned(inputs=inputs | rewriter.total_inputs, outputs=outputs | rewriter.statistics)
    totals = rewritten.pruned(outputs=rewriter.total_parts, updates={})
    summary = Graph(tuple(rewriter.summary.operators), rewriter.summary_inputs, metrics)

    # An operator mixes rows only if its own result is still used: a total or a metric may have taken its place.
    extremes = {value for name, value in rewriter.statistics.items() if name.role is not Role.SUM}
    extremes |= {main.producers[value].inputs[0] for value in extremes if value in rewriter.detached}
    operands = {value for op in main.operators if op.output not in rewriter.detached for value in op.inputs}
    used = {*main.consumers, *main.outputs.values()} - (extremes - operands)
    mixing = [op for op in (*rewriter.rows.mixing, *rewriter.averaged) if not used.isdisjoint(op.outputs)]
    in_turn = not all(map(rows.is_shared, main.updates.values()))
    if in_turn:
        # Each piece sees what the one before wrote to a buffer, where one process would see the old value throughout.
        read = {value for operator in main.ancestors(outputs.values()) for value in operator.inputs}
        mixing += [main.producers[value] for name, value in main.updates.items() if main.buffers[name] in read]
        mixing = mixing or [main.producers[value] for value in main.updates.values()]
    return WholeBatch(
        main, totals, summary, rows.dims, summed, tuple(dict.fromkeys(mixing)), tuple(tallied), checks, in_turn
    )


def _counting_all_rows(operator: Operator) -> Operator:
    """The operator with the batch's number of rows where it computes with the piece's."""
    if not counts_rows(operator):
        return operator
    changed = operator.with_args(for_all_rows)
    shapes = {name: arg for name, arg in operator.args.items() if name in SHAPE_ARGUMENTS}
    return dataclasses.replace(changed, args={**changed.args, **shapes})


class _Rewriter:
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
        self._adding_up: dict[Value, bool] = {}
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

    def adds_up(self, value: Value) -> bool:
        """Whether its `piece` is exact."""
        count = len(self.averaged)
        if value not in self._adding_up:
            self._pieces.clear()
            self.piece(value, self.graph.operators[-1])
            self._adding_up[value] = len(self.averaged) == count
        return self._adding_up[value]

    def _on_pieces(self, operator: Operator) -> Operator | None:
        """The operator applied to pieces in place of whole values, if it is linear in them."""
        args, first, second = (
            dict(_counting_all_rows(operator).args),
            operator.args.get("self"),
            operator.args.get("other"),
        )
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
