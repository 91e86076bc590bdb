"""Checks a batch whose parts differ in length, as when each rank pads or flattens its own rows."""

from collections.abc import Sequence

from stageplan.errors import InputError
from stageplan.ir.values import Sizes, leaves
from stageplan.passes.rows import SHAPE_ARGUMENTS, is_arithmetic
from stageplan.passes.whole_batch import WholeBatch
from stageplan.sharding.rules.reductions import reduced_dims

PAD_ALIKE = "Pad the rows of all ranks to one length."


def check_lengths_may_differ(whole_batch: WholeBatch, by_rank: Sequence[Sizes]) -> None:
    """What the ranks add up must have one shape, and no result may depend on how much padding a rank has."""
    varying = {
        symbol for symbol, number in by_rank[0].numbers.items() if any(s.numbers[symbol] != number for s in by_rank)
    }

    def symbols(sizes: object) -> list[set[object]]:
        return [getattr(size, "free_symbols", set()) for size in leaves(sizes)]

    if whole_batch.joined:
        raise InputError(
            f"The ranks' rows differ in length, and meet at {whole_batch.joined[0].describe()}. {PAD_ALIKE}"
        )
    graph = whole_batch.graph
    own = {value for value in whole_batch.results.values() if value in whole_batch.row_dims}  # a prediction's
    shared = (value for name, value in graph.outputs.items() if value not in own or name not in whole_batch.results)
    for value in (*shared, *graph.updates.values(), *whole_batch.totals.outputs.values()):
        if any(each & varying for each in symbols(value.shape)):
            raise InputError(
                f"The ranks' rows differ in length, and a total has an entry for each position. {PAD_ALIKE}"
            )
    others = filter(None, [whole_batch.totals, whole_batch.summary, whole_batch.tail])
    for operator in (operator for each in (graph, *others) for operator in each.operators):
        numbers = [
            arg for name, arg in operator.args.items() if name not in SHAPE_ARGUMENTS and is_arithmetic(operator)
        ]
        if operator.name == "mean":
            numbers = [operator.inputs[0].shape[dim] for dim in reduced_dims(operator)]
        if operator.output.dtype.is_floating_point and any(each & varying for each in symbols(numbers)):
            raise InputError(
                f"The ranks' rows differ in length, and {operator.describe()} takes a mean over all positions, or "
                f"computes with their number. Divide a sum by a count of the labels or of the mask. Or: {PAD_ALIKE}"
            )
