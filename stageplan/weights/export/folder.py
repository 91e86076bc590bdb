"""Writes a model as `from_pretrained` reads it. Rank 0 holds one file's tensors at a time."""

import json
import shutil
import tempfile
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from stageplan.errors import InputError
from stageplan.files import failing_to
from stageplan.integrations.adapters import Adapter, has_adapter
from stageplan.integrations.pretrained import FileNames, save_configs
from stageplan.runtime.state.state_dict import ModelState
from stageplan.weights.export.stream import bundles, one_by_one

_STAGING = ".export-"


def save_pretrained(state: ModelState, folder: Path, shard_bytes: int, dtype: torch.dtype | None) -> None:
    """Files are written beside the folder's contents first, so that a failure leaves an earlier export as it was."""
    job, is_adapter, names = state.mesh.job, has_adapter(state.model), FileNames(state.model)

    def on_first_rank(work: Callable[..., Any], *args: Any) -> Any:
        guarded = failing_to(f"write the model to {folder}", OSError, SafetensorError)(work)
        return job.from_first_rank(lambda: guarded(*args))

    staging, left_out = on_first_rank(_new_staging, folder), ""
    try:
        if is_adapter:
            adapter = Adapter(state)
            on_first_rank(adapter.save, state.on_first_rank(adapter.names), staging, dtype)
        else:
            sizes = []
            for number, tensors in enumerate(_by_file(state, shard_bytes, dtype)):
                on_first_rank(save_file, tensors, staging / str(number), {"format": "pt"})
                sizes.append({key: tensor.nbytes for key, tensor in tensors.items()})
            on_first_rank(_name_files, sizes, staging, names)
            left_out = on_first_rank(save_configs, state.model, staging, dtype)
        on_first_rank(_publish, staging, folder, () if is_adapter else names)
    finally:
        if job.rank == 0:
            shutil.rmtree(staging, ignore_errors=True)
    if left_out:
        raise InputError(f"The weights are in {folder}, but {left_out}")


def _new_staging(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for path in folder.glob(f"{_STAGING}*"):  # of an export that was cut short
        shutil.rmtree(path, ignore_errors=True)
    return Path(tempfile.mkdtemp(prefix=_STAGING, dir=folder))


def _by_file(state: ModelState, shard_bytes: int, dtype: torch.dtype | None) -> Iterator[dict[str, torch.Tensor]]:
    """The stream of weights, cut into files. Only rank 0 keeps the values, until the next file is asked for."""
    tensors: dict[str, torch.Tensor] = {}
    file_bytes = 0
    for key, tensor in one_by_one(make() for _, make in bundles(state, dtype, merged=False)):
        if tensors and file_bytes + tensor.nbytes > shard_bytes:
            yield tensors
            tensors.clear()
            file_bytes = 0
        tensors[key] = tensor.to("cpu" if state.mesh.job.rank == 0 else "meta")
        file_bytes += tensor.nbytes
        del tensor  # or the device would hold it while the next is made
    yield tensors


def _name_files(sizes: Sequence[Mapping[str, int]], staging: Path, names: FileNames) -> None:
    """Their names have their count, which is known only now. `sizes` has the bytes under each key of each."""
    if len(sizes) == 1:
        (staging / "0").rename(staging / names.single)
        return
    files: dict[str, str] = {}
    for number, keys in enumerate(sizes):
        name = names.shard(number, len(sizes))
        (staging / str(number)).rename(staging / name)
        files |= dict.fromkeys(keys, name)
    metadata = {"total_size": sum(sum(each.values()) for each in sizes)}
    (staging / names.index).write_text(json.dumps({"metadata": metadata, "weight_map": files}, indent=1), "utf-8")


def _publish(staging: Path, folder: Path, replaced: Container[str]) -> None:
    written = sorted(path.relative_to(staging) for path in staging.rglob("*") if path.is_file())
    usual = staging / ".mode"
    usual.touch()  # safetensors lets only the owner read its files, whatever the umask
    for name in written:
        shutil.copymode(usual, staging / name)
        (folder / name).parent.mkdir(exist_ok=True)
        (staging / name).replace(folder / name)
    for path in list(folder.iterdir()):
        if path.name in replaced and Path(path.name) not in written:
            path.unlink()  # of an earlier export, which a loader might take for this one's
