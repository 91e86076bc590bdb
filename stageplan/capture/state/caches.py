"""Tells a forward pass's caches, such as a mask or a table of rotations, from its other writes.

A cache is left empty, so that the graph computes it in each call and holds for every length. A second trace, with the
cache filled, shows whether that is right: it must use the tensor, compute the same, and leave its owner as it is.
"""

import dataclasses
from collections import Counter
from typing import NamedTuple

from stageplan.capture.batch import Batch
from stageplan.capture.state.reads import Reads, changed_paths, restoring
from stageplan.capture.state.variables import is_number
from stageplan.capture.state.writes import Write, replay
from stageplan.capture.to_ir import Converted, convert
from stageplan.capture.tracing.constness import Recipe, values_read
from stageplan.capture.tracing.export import Trace, trace
from stageplan.errors import CaptureError
from stageplan.ir import Sizes
from stageplan.ir.values import leaves
from stageplan.passes.functionalize import functionalize


class Cache(NamedTuple):
    name: str
    key: tuple[float, ...]
    """The numbers that its owner stores beside it. With other ones, it would have been filled anew."""
    recipe: Recipe


def without_caches(first: Trace, converted: Converted) -> tuple[list[Write], list[Cache]]:
    """The writes that each call repeats, and the caches."""
    request, effects = first.request, first.effects
    if not effects.constants:
        return converted.writes, []
    task, reads, rows = request.task, request.reads, max(request.rows, 2)
    fixed = request.batch.of_shapes(request.batch.shapes_with_rows(rows))
    unsplit = dataclasses.replace(fixed, dims=dict.fromkeys(fixed.dims))
    with restoring(reads):
        replay(effects.made_up, reads, Sizes({}))
        filled = Reads(task)
        again = trace(dataclasses.replace(request, batch=unsplit, reads=filled), every_layer=True)
        used = {at: constant for at, constant in effects.constants.items() if constant.is_among(again.effects.operands)}
        owners = set(map(reads.owner_of, used))
        if not owners:
            return converted.writes, []
        with restoring(filled):
            replay([w for w in again.effects.made_up if filled.owner_of(w.address) in owners], filled, Sizes({}))
            changed = changed_paths(filled.forms, Reads(task).forms)
        second = convert(again)
        written = functionalize(second.graph, second.aliases).updates  # it refuses a write to any other tensor
    changed += [f"model.{name}" for name in written if name not in converted.graph.buffers]
    if changed or _outline(second, unsplit, rows) != _outline(converted, fixed, rows):
        later = f"changes {changed[-1]} in each of them" if changed else "computes something else in those"
        raise CaptureError(
            f"The forward pass keeps a tensor in {min(map(reads.name_of, used))} for later calls, and {later}. Keep "
            "that state in buffers of the model."
        )
    beside = {w.address for w in effects.made_up if reads.owner_of(w.address) in owners} - effects.constants.keys()
    dropped = beside.union(used)
    key = tuple(write.item for write in converted.writes if write.address in dropped and is_number(write.item))
    caches = [Cache(reads.name_of(address), key, constant.recipe) for address, constant in used.items()]
    return [write for write in converted.writes if write.address not in dropped], caches


def _outline(converted: Converted, batch: Batch, rows: int) -> Counter[object]:
    """Of the operators that follow from the batch or from a draw. Views differ where sizes are fixed."""
    graph, sizes = converted.graph, converted.domain.sizes(batch.shapes, rows) or Sizes({})
    varying, outline = set(graph.inputs.values()), Counter[object]()
    for operator in graph.operators:
        if operator.is_random or not varying.isdisjoint(values_read(operator.name, operator.inputs)):
            varying.update(operator.outputs)
            if not getattr(operator.target, "is_view", False):
                numbers = filter(is_number, map(sizes, leaves(list(operator.args.values()))))
                outline[operator.name, tuple(f"{number:.6g}" for number in numbers)] += 1
    return outline
