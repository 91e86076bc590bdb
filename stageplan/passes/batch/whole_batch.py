"""Rewrites a graph so that its loss, added up over the pieces of a batch, is the whole batch's loss.

A piece is what one rank sees of one microbatch. Where the loss is not linear in its sums over rows (`pieces.py`), rows
interact. That part becomes a tail (`tail.py`), or else the rows are joined where they interact (`joined_rows.py`).

Metrics need no gradient, so their sums are added up after the step, and the rest is computed from those. So is
the new value of a *tallied* buffer, which follows from sums or extremes over the rows, as a count of hits does.
"""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from stageplan.ir import Graph, Operator, Output, Role, Sizes, Value
from stageplan.ir.outputs import LOSS
from stageplan.passes.batch.joined_rows import join_rows
from stageplan.passes.batch.pieces import REAL_ROWS, PieceRewriter
from stageplan.passes.batch.rows import Probe, Probed, Rows, follow_rows
from stageplan.passes.batch.tail import cut_off_tail
from stageplan.sharding.places import Place

Exactness = Literal["everywhere", "in the tail", "nowhere", "on each rank"]
"""Where rows that interact get the whole batch's results. With the last, each rank's rows are a whole batch."""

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
    is_per_rank: bool = False
    """Whether each rank's rows are a batch of their own, as under DDP. With `mixing`, that is one piece."""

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
        return [
            op
            for op in self.graph.operators
            if isinstance(op.rule, Probed) and not self.row_dims.keys().isdisjoint((*op.inputs, *op.outputs))
        ]

    def objection(self, microbatches: int, dp: int) -> str | None:
        """To a plan that splits the batch so. `dp` is the widest of its stages'."""
        if microbatches == dp == 1 or self.is_per_rank:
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
        pins = "dp=1, microbatches=1" if self.mixing else "microbatches=1"
        return (
            f"the rows of a batch interact, or may, at {(self.mixing or self.joined)[0].describe()}, so exact results "
            f"need Layout({pins}). With exact_loss=False, such statistics are "
            "taken over the rows that a rank runs at once"
        )


def for_whole_batch(graph: Graph, sizes: Sizes, exactness: Exactness, probe: Probe) -> WholeBatch:
    rows, is_scored = follow_rows(graph, None if exactness == "nowhere" else probe), LOSS in graph.outputs
    early = {n: value for n, value in graph.outputs_for(Role.CHECK).items() if value not in graph.staged}
    checks = graph.pruned(outputs=early, updates={})
    if rows.probed:
        marked = (dataclasses.replace(op, rule=rows.probed.get(op, op.rule)) for op in graph.operators)
        graph = dataclasses.replace(graph, operators=tuple(marked))
        rows = follow_rows(graph)
    averaged = _for_pieces(graph, rows, is_scored, checks)
    if mixing_checks := [name for name, value in early.items() if _follows_from(graph, value, averaged.mixing)]:
        graph = graph.pruned(outputs={n: value for n, value in graph.outputs.items() if n not in mixing_checks})
        rows = follow_rows(graph)
        averaged = _for_pieces(graph, rows, is_scored, checks)  # those checks run before the step anyway
    if exactness == "on each rank":
        return dataclasses.replace(averaged, is_per_rank=True)
    averaged = dataclasses.replace(averaged, may_average=exactness != "everywhere")
    if exactness == "nowhere" or not averaged.mixing:
        return averaged
    if not graph.is_open and (
        cut := cut_off_tail(graph, rows, averaged.mixing, PieceRewriter(graph, rows).adds_up, sizes)
    ):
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
    rewriter = PieceRewriter(graph, rows)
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

    mixing = _still_mixing(main, rewriter)
    in_turn = not all(map(rows.is_shared, main.updates.values()))
    if in_turn:
        # Each piece sees what the one before wrote to a buffer, where one process would see the old value throughout.
        read = {value for operator in main.ancestors(outputs.values()) for value in operator.inputs}
        mixing += [main.producers[value] for name, value in main.updates.items() if main.buffers[name] in read]
        mixing = mixing or [main.producers[value] for value in main.updates.values()]
    return WholeBatch(
        main, totals, summary, rows.dims, summed, tuple(dict.fromkeys(mixing)), tuple(tallied), checks, in_turn
    )


def _still_mixing(main: Graph, rewriter: PieceRewriter) -> list[Operator]:
    """An operator mixes rows only if its own result is still used: a total or a metric may have taken its place."""
    extremes = {value for output, value in rewriter.statistics.items() if output.role is not Role.SUM}
    extremes |= {main.producers[value].inputs[0] for value in extremes if value in rewriter.detached}
    operands = {value for op in main.operators if op.output not in rewriter.detached for value in op.inputs}
    used = {*main.consumers, *main.outputs.values()} - (extremes - operands)
    return [op for op in (*rewriter.rows.mixing, *rewriter.averaged) if not used.isdisjoint(op.outputs)]
