"""Checks that what a forward pass seems to cache, such as a mask or a table of rotations, is a cache."""

import dataclasses

from stageplan.capture.state.reads import Reads
from stageplan.capture.state.writes import replay, restoring
from stageplan.capture.tracing.export import Request, trace
from stageplan.capture.tracing.python_state import Effects
from stageplan.errors import CaptureError


def check_caches(request: Request, effects: Effects) -> None:
    """Once it is filled, a call with the same sizes must leave its owner as it is. A counter would go on."""
    if not effects.caches:
        return
    task, reads, batch = request.task, request.reads, request.batch
    owners = {reads.owner_of(write.place) for write in effects.caches}
    fixed = batch.of_shapes(batch.shapes_with_rows(max(request.rows, 2)))
    fixed = dataclasses.replace(fixed, dims=dict.fromkeys(batch.dims))
    with restoring(reads):
        replay([*effects.caches, *effects.writes], reads)
        filled = Reads(task)
        again = trace(dataclasses.replace(request, batch=fixed, reads=filled), every_layer=False).effects
        with restoring(filled):
            replay((w for w in (*again.caches, *again.writes) if filled.owner_of(w.place) in owners), filled)
            before, after = ({path: e.form for path, e in each.entries.items()} for each in (filled, Reads(task)))
    if changed := [path for path in after if path not in before or before[path] != after[path]]:
        raise CaptureError(
            f"The forward pass stores a tensor for later calls, and changes {changed[0]} in each of them. Keep that in "
            "a buffer of the model."
        )
