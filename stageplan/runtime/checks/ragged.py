"""Checks a batch whose parts differ in length, as when each rank pads or flattens its own rows."""

from collections.abc import Sequence

from stageplan.errors import InputError
from stageplan.ir import Role, Sizes
from stageplan.ir.values import symbols_in
from stageplan.passes.batch.rows import is_arithmetic, numbers_taken
from stageplan.passes.batch.whole_batch import WholeBatch
from stageplan.passes.masked_sums import term_count

PAD_ALIKE = "Pad the rows of all ranks to one length."


def check_lengths_may_differ(whole_batch: WholeBatch, by_rank: Sequence[Sizes]) -> None:
    """What the ranks add up must have one shape, and no result may depend on how much padding a rank has."""
    varying = {
        symbol for symbol, number in by_rank[0].numbers.items() if any(s.numbers[symbol] != number for s in by_rank)
    }

    if whole_batch.joined:
        raise InputError(
            f"The ranks' rows differ in length, and meet at {whole_batch.joined[0].describe()}. {PAD_ALIKE}"
        )
    graph = whole_batch.graph
    predictions = graph.outputs_for(Role.PREDICTION).items()
    own = {output for output, value in predictions if value in whole_batch.row_dims}
    shared = (value for output, value in graph.outputs.items() if output not in own)
    for value in (*shared, *graph.updates.values(), *whole_batch.totals.outputs.values()):
        if symbols_in(value.shape) & varying:
            raise InputError(
                f"The ranks' rows differ in length, and a total has an entry for each position. {PAD_ALIKE}"
            )
    others = filter(None, [whole_batch.totals, whole_batch.summary, whole_batch.tail])
    for operator in (operator for each in (graph, *others) for operator in each.operators):
        numbers = numbers_taken(operator) if is_arithmetic(operator) else []
        numbers = [term_count(operator)] if operator.is_a("mean") else numbers
        if operator.output.dtype.is_floating_point and symbols_in(numbers) & varying:
            raise InputError(
                f"The ranks' rows differ in length, and {operator.describe()} takes a mean over all positions, or "
                f"computes with their number. Divide a sum by a count of the labels or of the mask. Or: {PAD_ALIKE}"
            )
