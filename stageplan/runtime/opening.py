"""The check with which a call begins: every rank has a usable batch, and all agree on it.

It is one small all-gather between hosts. Only when that shows a fault do the ranks exchange details.
"""

import dataclasses
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

from stageplan.errors import InputError
from stageplan.graph.batch import Batch
from stageplan.graph.ir import Graph, Value
from stageplan.runtime.feed import part_of
from stageplan.runtime.mesh import Mesh
from stageplan.torch_internals import all_gather_single

_REMEDY = (
    "Every rank must pass the same whole batch: seed the data loader alike on all of them. To load only each rank's "
    "rows, use parallel.data_rank and parallel.data_size, and pass local=True."
)


def agree_on_batch(
    mesh: Mesh, read: Callable[[], Batch], call: str, is_local: bool, with_device_contents: bool
) -> tuple[Batch, tuple[int, ...]]:
    """The batch that `read` gives, and the rows in each part of the whole. `call` must be equal everywhere."""
    job = mesh.job
    failure, form, contents, rows = None, "", {}, 0
    try:
        batch = read()
        rows, form = (
            batch.rows,
            f"{call} with {batch.structure} of shapes {batch.shapes_with_rows(0) if is_local else batch.shapes}",
        )
        readable = {n: t for n, t in batch.tensors.items() if job.ranks > 1 and (t.is_cpu or with_device_contents)}
        contents = {name: _checksum(tensor) for name, tensor in readable.items()}
    except Exception as error:
        failure = error
    unsplit = {name: checksum for name, checksum in contents.items() if batch.dims[name] is None}
    own = [failure is not None, *(zlib.crc32(repr(item).encode()) for item in (form, unsplit, contents)), rows]
    table = torch.empty(job.ranks, len(own), dtype=torch.int64)
    all_gather_single(table.view(-1), torch.tensor(own, dtype=torch.int64), group=job.host)

    if table[:, 0].any():
        job.together(lambda: _raise(failure))
    if (table[:, 1] != table[0, 1]).any():
        forms = job.gather(form)
        other = next(rank for rank, theirs in enumerate(forms) if theirs != forms[0])
        raise InputError(f"Rank 0 called {forms[0]}, but rank {other} called {forms[other]}. {_REMEDY}")
    width = job.ranks // len(mesh.plan.stages)
    ranks_per_part = width // mesh.parts
    leaders = torch.arange(job.ranks) % width // ranks_per_part * ranks_per_part * is_local
    differs = (table[:, 3:] != table[leaders, 3:]).any(1)
    if differs.any() or (table[:, 2] != table[0, 2]).any():
        rank = int((differs if differs.any() else table[:, 2] != table[0, 2]).nonzero()[0])
        leader = int(leaders[rank]) if differs.any() else 0
        checksums = job.gather(contents)
        names = [name for name in checksums[leader] if checksums[leader][name] != checksums[rank].get(name)]
        remedy = "Ranks with the same data_rank must pass the same rows, and all ranks the same unsplit inputs."
        remedy = remedy if is_local else _REMEDY
        raise InputError(f"Ranks {leader} and {rank} pass different values for {names or 'the batch'}. {remedy}")
    if not table[:, 4].any():
        raise InputError("The batch is empty.")
    if not is_local:
        return batch, tuple(len(part_of(rows, mesh.parts, part)) for part in range(mesh.parts))
    if not table[:, 4].all():  # a rank without rows needs one to fill its pieces with
        lender = int(table[:, 4].argmax())
        filler = job.gather(batch.first_row().tensors if job.rank == lender else {})[lender]
        batch = batch if rows else dataclasses.replace(batch, tensors=filler, rows=1)
    return batch, tuple(table[:width:ranks_per_part, 4].tolist())


def _raise(failure: Exception | None) -> None:
    if failure:
        raise failure


def _checksum(tensor: torch.Tensor) -> int:
    flat = tensor.detach().cpu().reshape(-1)
    dense: Any = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    return zlib.crc32(dense.view(torch.uint8).numpy())


def index_limits(graph: Graph) -> dict[tuple[str, int, int | None], Value]:
    """The ids and labels that follow from the batch, each under (its user, its limit, the value that is ignored)."""
    limits: dict[tuple[str, int, int | None], Value] = {}
    for operator in graph.operators:
        args = operator.args
        if operator.name == "embedding" and args["indices"] not in graph.staged:
            limits[operator.describe(), args["weight"].shape[0], None] = args["indices"]
        elif (
            "ignore_index" in args and args["target"] not in graph.staged and not args["target"].dtype.is_floating_point
        ):
            limits[operator.describe(), args["self"].shape[min(1, args["self"].ndim - 1)], args["ignore_index"]] = args[
                "target"
            ]
    return {key: value for key, value in limits.items() if isinstance(key[1], int)}


def check_indices(indices: Mapping[tuple[str, int, int | None], torch.Tensor]) -> None:
    """An index out of range would raise on one rank only, halfway through the step."""
    for (user, limit, ignored), tensor in indices.items():
        outside = (tensor < 0) | (tensor >= limit)
        if ignored is not None:
            outside &= tensor != ignored
        if outside.any():
            raise InputError(
                f"The batch gives the index {int(tensor[outside][0])} to {user}, which takes 0 to {limit - 1}. "
                "Check the tokenizer, the labels and the sequence length against the model's config."
            )
