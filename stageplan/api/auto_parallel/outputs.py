"""Matches the user's output placements with a graph's outputs, and brings each output into its placement."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from stageplan.api.auto_parallel.axes import Axes, Placements, checked
from stageplan.capture.capture import Capture
from stageplan.errors import LayoutError
from stageplan.ir import ROWS, Output, Sizes, Value
from stageplan.ir.values import BATCH_ROWS
from stageplan.sharding.types import can_split
from stageplan.torch_internals import pytree


@dataclasses.dataclass(frozen=True)
class InOrder:
    """Placements for each tensor among the outputs, whatever their structure."""

    placements: object


def wanted_placements(capture: Capture, axes: Axes, given: object) -> dict[Output, Placements]:
    """`None` means that rows stay split, and that all else is replicated."""
    assert capture.output_form
    outputs = capture.whole_batch.results
    if isinstance(given, InOrder):
        if not isinstance(given.placements, list | tuple) or len(given.placements) != len(outputs):
            raise LayoutError(f"The model gives {len(outputs)} tensors. Pass a list with placements for each.")
        found = dict(zip(outputs, given.placements))
    else:
        found = dict(_matched(capture.output_form.fill({output: output for output in outputs}), given))
    wanted = {}
    for name, value in outputs.items():
        place, what = capture.whole_batch.row_dims.get(value), f"Output {name.name}"
        if place is None and value.has_rows:
            raise LayoutError(f"{what} relates rows to each other, so they cannot be split. Replicate the inputs.")
        usual = axes.placements(Shard(place.dim) if place else Replicate(), Replicate())
        wanted[name] = checked(found.get(name) or usual, axes.mesh, value.ndim, what)
        partial = {dim for dim, placement in enumerate(wanted[name]) if placement.is_partial()}
        if partial - set(axes.data_dims if name in capture.whole_batch.summed_outputs else ()):
            raise LayoutError(f"{what} can be Partial only on the data axis, and only if it sums over the rows.")
    return wanted


def _matched(output: object, given: Any) -> Iterator[tuple[Output, Any]]:
    is_listed = isinstance(given, list | tuple)
    if given is None or isinstance(given, Placement) or (is_listed and any(isinstance(p, Placement) for p in given)):
        yield from ((leaf, given) for leaf in pytree.tree_leaves(output) if isinstance(leaf, Output))
    elif isinstance(given, Mapping) and isinstance(output, Mapping) and set(given) <= set(output):
        for key in given:
            yield from _matched(output[key], given[key])
    else:
        parts = (
            output.values() if isinstance(output, Mapping) else output if isinstance(output, list | tuple) else [output]
        )
        if not is_listed or len(given) != len(parts):
            expected = list(output) if isinstance(output, Mapping) else len(parts)
            raise LayoutError(f"out_shardings has {given!r} where the model gives {expected} outputs.")
        for pair in zip(parts, given):
            yield from _matched(*pair)


def split_on_model_axis(capture: Capture, axes: Axes, wanted: Mapping[Output, Placements]) -> dict[Value, int]:
    """The outputs that their block can leave as they are wanted."""
    dims = {}
    for name, value in capture.whole_batch.results.items():
        placements = {wanted[name][dim] for dim in axes.model_dims}
        if len(placements) == 1 and isinstance(placement := placements.pop(), Shard) and value in capture.graph.staged:
            size = value.shape[placement.dim]
            if isinstance(size, int) and axes.lines_up(size) and can_split(size, axes.model.ranks, capture.sizes):
                dims[value] = placement.dim
    return dims


def placed(
    local: torch.Tensor, name: Output, capture: Capture, sizes: Sizes, axes: Axes, wanted: Placements
) -> torch.Tensor:
    """This rank's part of an output. `sizes` are those of the whole batch."""
    value, whole_batch = capture.graph.outputs[name], capture.whole_batch
    place, dim, shape = whole_batch.row_dims.get(value), capture.graph.split_outputs.get(value), sizes.shape(value)
    model: Placement = Replicate() if dim is None else Shard(dim)
    data: Placement = Shard(place.dim) if place else Partial() if name in whole_batch.summed_outputs else Replicate()
    rows = sizes(BATCH_ROWS)
    if place and value.shape[place.dim] != ROWS and (place.outer != 1 or rows % axes.data.ranks):
        # The rows are folded into a longer dimension, of which this rank's are no plain shard.
        around = (sizes(place.outer), rows, shape[place.dim] // rows // sizes(place.outer))
        shifted = Shard(dim + 2) if dim is not None and dim > place.dim else model
        unfolded = axes.spread(
            local.unflatten(place.dim, (around[0], -1, around[2])),
            axes.placements(Shard(place.dim + 1), shifted),
            (*shape[: place.dim], *around, *shape[place.dim + 1 :]),
        )
        data = Replicate()
        local = unfolded.redistribute(placements=axes.placements(data, shifted)).to_local()
        local = local.flatten(place.dim, place.dim + 2)
    made = axes.placements(data, model)
    return local if made == wanted else axes.spread(local, made, shape).redistribute(placements=wanted).to_local()
