"""Combines what the pieces of a batch gave, so that every rank has the whole batch's loss, metrics or output."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist

from stageplan.ir import Graph, Output, Role, Sizes
from stageplan.ir.outputs import Results
from stageplan.ir.values import BATCH_ROWS
from stageplan.lower.program import Program
from stageplan.passes.batch.whole_batch import WholeBatch
from stageplan.runtime.distributed.mesh import Mesh
from stageplan.runtime.feed import Feed
from stageplan.sharding.places import Place

Reports = Sequence[Results]
"""For each microbatch, the graph's outputs that this rank's stage gives."""


def combine(
    graph: Graph,
    sizes: Sizes,
    reports: Reports,
    names: Sequence[Output],
    is_primary: bool,
    groups: Sequence[dist.ProcessGroup],
    device: torch.device,
) -> Results:
    """Outputs without rows, added up over all pieces, or their extreme taken if their role says so.

    One rank of those that run a piece `is_primary`, and the sum is over each of `groups` in turn.
    """
    results, outputs = {}, graph.outputs
    extremes = [name for name in names if name.role in (Role.MAXIMUM, Role.MINIMUM)]
    for chosen, is_sum in (([name for name in names if name not in extremes], True), (extremes, False)):
        if not chosen:
            continue
        signs = [-1 if name.role is Role.MINIMUM else 1 for name in chosen]
        shapes, parts = [sizes.shape(outputs[name]) for name in chosen], []
        for name, sign, shape in zip(chosen, signs, shapes):
            if name in reports[0] and is_primary:
                stacked = torch.stack([report[name].reshape(-1) for report in reports]).double()
                parts.append(stacked.sum(0) if is_sum else (sign * stacked).amax(0))
            else:
                parts.append(
                    torch.full([math.prod(shape)], 0 if is_sum else -math.inf, dtype=torch.float64, device=device)
                )
        flat = torch.cat(parts)
        for group in groups:
            dist.all_reduce(flat, dist.ReduceOp.SUM if is_sum else dist.ReduceOp.MAX, group=group)
        for name, sign, shape, part in zip(chosen, signs, shapes, flat.split(list(map(math.prod, shapes)))):
            results[name] = (sign * part).view(shape).to(outputs[name].dtype)
    return results


def seed_of_piece(
    whole_batch: WholeBatch, sizes: Sizes, name: Output, gradient: torch.Tensor, rows: range, size: int, pieces: int
) -> torch.Tensor:
    """The gradient of a piece's output, from that of the whole batch's. Filler brings its `rows` up to `size`."""
    value = whole_batch.graph.outputs[name]
    if name in whole_batch.summed_outputs:
        return gradient
    if not (place := whole_batch.row_dims.get(value)):  # every piece has it
        return gradient / pieces
    own = place.entries_first(gradient, sizes, sizes(BATCH_ROWS))[rows.start : rows.start + len(rows)]
    if len(rows) == size:
        return place.folded(own)
    seed = gradient.new_zeros(sizes.with_rows(size).shape(value))
    place.entries_first(seed, sizes, size)[: len(rows)] = own
    return seed


def from_pieces(place: Place, sizes: Sizes, size: int, pieces: Sequence[tuple[range, torch.Tensor]]) -> torch.Tensor:
    """An output for the rows of some pieces, in their order and without the filler that brought each up to `size`."""
    if len(pieces) == 1 and len(pieces[0][0]) == size:
        return pieces[0][1]
    ordered = sorted(pieces, key=lambda each: each[0].start)
    by_row = torch.cat([place.entries_first(piece, sizes, size)[: len(rows)] for rows, piece in ordered])
    return place.folded(by_row).contiguous()


def assemble(program: Program, mesh: Mesh, sizes: Sizes, reports: Reports, feed: Feed, is_local: bool) -> Results:
    """Every output of the graph, for the whole batch. If it `is_local`, for the rank's own part."""
    whole_batch, outputs, device = program.capture.whole_batch, program.capture.whole_batch.results, mesh.job.device
    results = combine(
        program.graph, sizes, reports, whole_batch.summed_outputs, mesh.is_primary, [mesh.job.world], device
    )
    for name, value in outputs.items():
        if name in results:
            continue
        stage, place = program.plan.stages[program.reporters[name]], whole_batch.row_dims.get(value)
        piece_rows = feed.piece_rows(stage.dp)
        shape, found = sizes.with_rows(piece_rows).shape(value), list[tuple[range, torch.Tensor]]()
        is_own, per_part = bool(is_local and place and mesh.parts > 1), stage.dp // mesh.parts
        data_ranks = range(mesh.part * per_part, (mesh.part + 1) * per_part) if is_own else range(stage.dp)
        for data_rank in data_ranks if place else [0]:
            source, count = stage.ranks[data_rank * stage.cp * stage.tp], len(reports) if place else 1
            if source == mesh.job.rank:
                pieces = torch.stack([report[name] for report in reports[:count]]).contiguous()
            else:
                pieces = torch.empty(count, *shape, dtype=value.dtype, device=device)
            if group := mesh.part_group if is_own else mesh.job.world:
                dist.broadcast(pieces, source, group=group)
            found += zip(feed.pieces(stage.dp, data_rank), pieces)
        results[name] = from_pieces(place, sizes, piece_rows, found) if place else pieces[0]
    return results
