"""Checks a batch whose parts differ in length, as when each rank pads or flattens its own rows."""

from collections.abc import Sequence

from stageplan.errors import InputError
from stageplan.ir.graph import BATCH_ROWS, Sizes, leaves
from stageplan.passes.whole_batch import WholeBatch

PAD_ALIKE = "Pad the rows of all ranks to one length."


def check_lengths_may_differ(whole_batch: WholeBatch, by_rank: Sequence[Sizes]) -> None:
    """What the ranks add up must have one shape, and no rank can tell the whole batch's count of positions."""
    varying = {
        symbol for symbol, number in by_rank[0].numbers.items() if any(s.numbers[symbol] != number for s in by_rank)
    }

    def symbols(sizes: object) -> list[set[object]]:
        return [getattr(size, "free_symbols", set()) for size in leaves(sizes)]

    graph = whole_batch.graph
    for value in (*graph.outputs.values(), *graph.updates.values(), *whole_batch.totals.outputs.values()):
        if any(each & varying for each in symbols(value.shape)):
            raise InputError(
                f"The ranks' rows differ in length, and a total has an entry for each position. {PAD_ALIKE}"
            )
    for own in (graph, whole_batch.totals, whole_batch.summary):
        for operator in own.operators:
            used = symbols(list(operator.args.values()))
            if any(each & varying and (BATCH_ROWS in each or own is whole_batch.summary) for each in used):
                raise InputError(
                    f"The ranks' rows differ in length, and {operator.describe()} takes a mean over all positions, "
                    f"padding included. Divide a sum by a count of the labels or of the mask. Or: {PAD_ALIKE}"
                )
