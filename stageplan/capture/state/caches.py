"""Tells a forward pass's caches, such as a mask or a table of rotations, from its other writes.

A cache is left empty, so that the graph computes it in each call and holds for every length. A second trace, with the
cache filled, shows whether that is right: it must use the tensor, compute the same, and leave its owner as it is.
"""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from stageplan.capture.batch import Batch
from stageplan.capture.state.reads import Reads
from stageplan.capture.state.variables import is_number
from stageplan.capture.state.writes import Write, replay, restoring
from stageplan.capture.task import Task
from stageplan.capture.to_ir import Converted, convert
from stageplan.capture.tracing.constness import Recipe, values_read
from stageplan.capture.tracing.export import Request, trace
from stageplan.capture.tracing.python_state import Effects
from stageplan.errors import CaptureError
from stageplan.ir.values import Sizes, leaves
from stageplan.passes.functionalize import functionalize


class Cache(NamedTuple):
    name: str
    key: tuple[float, ...]
    """The numbers that its owner stores beside it. With other ones, it would have been filled anew."""
    recipe: Recipe


def without_caches(request: Request, effects: Effects, converted: Converted) -> tuple[list[Write], list[Cache]]:
    """The writes that each call repeats, and the caches."""
    if not effects.constants:
        return converted.writes, []
    task, reads, rows = request.task, request.reads, max(request.rows, 2)
    fixed = request.batch.of_shapes(request.batch.shapes_with_rows(rows))
    unsplit = dataclasses.replace(fixed, dims=dict.fromkeys(fixed.dims))
    with restoring(reads):
        replay(effects.made_up, reads, Sizes({}))
        filled = Reads(task)
        again = trace(dataclasses.replace(request, batch=unsplit, reads=filled), every_layer=True)
        used = {place: each for place, each in effects.constants.items() if each.is_among(again.effects.operands)}
        if not (owners := set(map(reads.owner_of, used))):
            return converted.writes, []
        changed = _first_change(task, filled, [w for w in again.effects.made_up if filled.owner_of(w.place) in owners])
        second = convert(again, task, unsplit)
        written = functionalize(second.graph, second.aliases).updates  # it refuses a write to any other tensor
    changed = changed or next((f"model.{name}" for name in written if name not in converted.graph.buffers), None)
    is_alike = _outline(second, unsplit, rows) == _outline(converted, fixed, rows)
    if changed or not is_alike:
        later = f"changes {changed} in each of them" if changed else "computes something else in those"
        raise CaptureError(
            f"The forward pass keeps a tensor in {min(map(reads.name_of, used))} for later calls, and {later}. Keep "
            "that state in buffers of the model."
        )
    beside = [w for w in effects.made_up if reads.owner_of(w.place) in owners and w.place not in effects.constants]
    dropped = {*used, *(write.place for write in beside)}
    key = tuple(write.item for write in converted.writes if write.place in dropped and is_number(write.item))
    caches = [Cache(reads.name_of(place), key, each.recipe) for place, each in used.items()]
    return [write for write in converted.writes if write.place not in dropped], caches


def _first_change(task: Task, reads: Reads, writes: Sequence[Write]) -> str | None:
    with restoring(reads):
        replay(writes, reads, Sizes({}))
        before, after = reads.entries, Reads(task).entries
    return next((path for path in after if path not in before or before[path].form != after[path].form), None)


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
