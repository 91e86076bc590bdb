"""The check with which a call begins: every rank has a usable batch, and all agree on it.

It is one small all-gather between hosts. Only when that shows a fault do the ranks exchange details.
"""

import dataclasses
import zlib
from collections.abc import Callable, Mapping

import torch

from stageplan.capture.batch import Batch
from stageplan.errors import InputError
from stageplan.runtime.distributed.job import Job
from stageplan.runtime.distributed.mesh import Mesh
from stageplan.runtime.feed import part_of
from stageplan.torch_internals import all_gather_single

_REMEDY = (
    "Every rank must pass the same whole batch: seed the data loader alike on all of them. To load only each rank's "
    "rows, use parallel.data_rank and parallel.data_size, and pass local=True."
)
_LOCAL_REMEDY = "Ranks with the same data_rank must pass the same rows, and all ranks the same unsplit inputs."


def agree_on_batch(
    mesh: Mesh, read: Callable[[], Batch], call: str, is_local: bool, with_device_contents: bool
) -> tuple[Batch, tuple[int, ...]]:
    """The batch that `read` gives, and the rows in each part of the whole. `call` must be equal everywhere."""
    job = mesh.job
    try:
        batch = read()
        shapes = batch.shapes_with_rows(0) if is_local else batch.shapes
        form = f"{call} with {batch.structure} of shapes {shapes}"
        readable = {n: t for n, t in batch.tensors.items() if job.ranks > 1 and (t.is_cpu or with_device_contents)}
        checksums = {name: _checksum(tensor) for name, tensor in readable.items()}
    except Exception as error:
        _exchange(job, [-1, 0, 0, 0])
        job.share_failure(error)
        raise
    unsplit = {name: checksum for name, checksum in checksums.items() if batch.dims[name] is None}
    digests = [zlib.crc32(repr(item).encode()) for item in (form, unsplit, (checksums, batch.rows))]
    rows, forms, unsplit_contents, contents = _exchange(job, [batch.rows, *digests])
    if (rows < 0).any():
        job.share_failure(None)

    width = mesh.width
    ranks_per_part = width // mesh.parts
    first = torch.zeros(job.ranks, dtype=torch.int64, device="cpu")
    first_of_part = torch.arange(job.ranks, device="cpu") % width // ranks_per_part * ranks_per_part
    if pair := _first_difference(forms, first):
        said = job.gather(form)
        raise InputError(f"Rank 0 called {said[0]}, but rank {pair[1]} called {said[pair[1]]}. {_REMEDY}")
    pair = _first_difference(contents, first_of_part if is_local else first)
    if pair := pair or _first_difference(unsplit_contents, first):
        ours, theirs = map(job.gather(checksums).__getitem__, pair)
        names = [name for name in ours if ours[name] != theirs.get(name)] or "the batch"
        remedy = _LOCAL_REMEDY if is_local else _REMEDY
        raise InputError(f"Ranks {pair[0]} and {pair[1]} pass different values for {names}. {remedy}")
    if not rows.any():
        raise InputError("The batch is empty.")

    if not is_local:
        return batch, tuple(len(part_of(batch.rows, mesh.parts, part)) for part in range(mesh.parts))
    if not rows.all():  # a rank without rows needs one to fill its pieces with
        donor = int(rows.argmax())
        filler = job.gather(batch.first_row().tensors if job.rank == donor else {})[donor]
        batch = batch if batch.rows else dataclasses.replace(batch, tensors=filler, rows=1)
    return batch, tuple(rows[:width:ranks_per_part].tolist())


def check_has_values(inputs: Mapping[str, torch.Tensor]) -> None:
    for name, tensor in inputs.items():
        if tensor.is_meta:
            raise InputError(f"Input {name!r} is on the meta device, so it has no values to compute with.")


def _exchange(job: Job, numbers: list[int]) -> tuple[torch.Tensor, ...]:
    """For each of the numbers, every rank's."""
    own = torch.tensor(numbers, device="cpu")
    table = own.repeat(job.ranks, 1)  # a fake process group leaves it so
    all_gather_single(table.view(-1), own, group=job.host)
    return table.unbind(1)


def _first_difference(digests: torch.Tensor, leaders: torch.Tensor) -> tuple[int, int] | None:
    """The first rank whose digest is not its leader's, after that leader."""
    differing = (digests != digests[leaders]).nonzero().flatten().tolist()
    return (int(leaders[differing[0]]), differing[0]) if differing else None


def _checksum(tensor: torch.Tensor) -> int:
    flat = tensor.detach().cpu().reshape(-1)
    dense = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    return zlib.crc32(dense.view(torch.uint8).numpy().data)
