"""Writes a model as `from_pretrained` reads it. Rank 0 holds one file's tensors at a time."""

import copy
import json
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save_file

from stageplan.errors import InputError
from stageplan.files import cause_of
from stageplan.runtime.state.state_dict import ModelState
from stageplan.torch_internals import storage_id
from stageplan.weights.conversions import as_published
from stageplan.weights.export.contents import (
    adapter_names,
    exported_keys,
    has_adapter,
    is_complete,
    published_shapes,
    resized_embeddings,
    trained_base,
)
from stageplan.weights.files import INDEX, SINGLE

_STAGING = ".export-"
_WEIGHT_FILES = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json")


def save_pretrained(state: ModelState, folder: Path, shard_bytes: int, dtype: torch.dtype | None) -> None:
    """Files are written beside the folder's contents first, so that a failure leaves an earlier export as it was."""
    job, is_adapter = state.mesh.job, has_adapter(state.model)

    def on_first_rank(work: Callable[..., Any], *args: Any) -> Any:
        def guarded() -> Any:
            try:
                return work(*args)
            except (OSError, SafetensorError) as error:
                cause = cause_of(error if isinstance(error, OSError) else OSError(str(error)))
                raise InputError(f"Cannot write the model to {folder}: {cause}") from error

        return job.from_first_rank(guarded)

    staging, left_out = on_first_rank(_new_staging, folder), ""
    try:
        if is_adapter:
            resized = on_first_rank(resized_embeddings, state)
            whole = dict(state.on_first_rank(dict.fromkeys([*adapter_names(state), *resized])))
            on_first_rank(_write_adapter, state, whole, staging, dtype, bool(resized))
        else:
            contents = {}
            for file, keys in on_first_rank(_divide, state, shard_bytes, dtype).items():
                whole = dict(state.on_first_rank(dict.fromkeys(keys.values()), dtype))
                contents[file] = on_first_rank(_write_shard, state, keys, whole, staging / file)
                del whole
            on_first_rank(_write_index, contents, staging)
            left_out = on_first_rank(_write_configs, state, staging, dtype)
        on_first_rank(_publish, staging, folder, is_adapter)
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


def _divide(state: ModelState, shard_bytes: int, dtype: torch.dtype | None) -> dict[str, dict[str, str]]:
    """For each file, its keys and the tensors' names."""
    model, keys = state.model, exported_keys(state.model, state.keys)

    def tensors(some: Mapping[str, str]) -> dict[str, torch.Tensor]:
        return {key: state.tensors[name] for key, name in some.items()}

    shards: list[dict[str, str]] = [{}]
    room, all_shapes = shard_bytes, published_shapes(model, tensors(keys))
    for key, name in keys.items():
        size = state.tensors[name].numel() * state.dtype_of(name, dtype).itemsize
        if shards[-1] and size > room and is_complete(model, tensors(shards[-1]), all_shapes):
            shards.append({})
            room = shard_bytes
        shards[-1][key] = name
        room -= size
    if len(shards) == 1:
        return {SINGLE: shards[0]}
    return {f"model-{at:05}-of-{len(shards):05}.safetensors": shard for at, shard in enumerate(shards, 1)}


def _write_shard(
    state: ModelState, keys: Mapping[str, str], whole: Mapping[str, torch.Tensor], path: Path
) -> dict[str, int]:
    """Returns the bytes under each key of the file."""
    tensors = as_published(state.model, {key: whole[name] for key, name in keys.items()})
    storages = Counter(map(storage_id, tensors.values()))
    for key, tensor in tensors.items():  # safetensors takes no tensors that share memory
        is_alone = storages[storage_id(tensor)] == 1 and tensor.is_contiguous()
        tensors[key] = tensor if is_alone else tensor.clone(memory_format=torch.contiguous_format)
    save_file(tensors, path, metadata={"format": "pt"})
    return {key: tensor.nbytes for key, tensor in tensors.items()}


def _write_index(contents: Mapping[str, Mapping[str, int]], staging: Path) -> None:
    if len(contents) > 1:
        size = sum(sum(sizes.values()) for sizes in contents.values())
        files = {key: file for file, sizes in contents.items() for key in sizes}
        (staging / INDEX).write_text(
            json.dumps({"metadata": {"total_size": size}, "weight_map": files}, indent=1), "utf-8"
        )


def _write_configs(state: ModelState, staging: Path, dtype: torch.dtype | None) -> str:
    """Returns what was left out, and why. A config that is refused is no reason to lose the weights."""
    model, faults = state.model, []
    for name in ("config", "generation_config"):
        config: Any = getattr(model, name, None)
        if not hasattr(config, "save_pretrained"):
            continue
        try:
            config = copy.deepcopy(config)
            if name == "config":
                config.architectures, config.dtype = [type(model).__name__], next(model.parameters()).dtype
                if dtype:
                    _set_dtype(config, dtype)
            config.save_pretrained(staging)
        except OSError:
            raise
        except Exception as error:
            (staging / f"{name}.json").unlink(missing_ok=True)
            faults.append(f"model.{name} could not be saved with them: {' '.join(str(error).split())[:400]}")
    return " ".join(faults)


def _set_dtype(config: Any, dtype: torch.dtype) -> None:
    """transformers builds each part of a model, such as its vision tower, in the dtype of that part's config."""
    config.dtype = dtype
    for name in getattr(config, "sub_configs", ()):
        if (part := getattr(config, name, None)) is not None:
            _set_dtype(part, dtype)


def _write_adapter(
    state: ModelState, whole: Mapping[str, torch.Tensor], staging: Path, dtype: torch.dtype | None, is_resized: bool
) -> None:
    model: Any = state.model
    tensors = {key: whole.get(name, state.tensors[name]) for key, name in state.keys.items()}
    with state.holding(state.tensors | dict(whole)):  # peft runs a prompt encoder, to save what it gives
        model.save_pretrained(str(staging), state_dict=tensors, save_embedding_layers=is_resized)
    base = {key: whole[name] for key, name in trained_base(state).items()}
    for path in staging.rglob("*.safetensors") if dtype or base else ():  # afterwards, to cover what peft computes
        saved = base | load(path.read_bytes())
        cast = {key: tensor.to(state.cast_dtype(key, tensor, dtype)) for key, tensor in saved.items()}
        save_file(cast, path, metadata={"format": "pt"})


def _publish(staging: Path, folder: Path, is_adapter: bool) -> None:
    written = sorted(path.relative_to(staging) for path in staging.rglob("*") if path.is_file())
    (usual := staging / ".mode").touch()  # safetensors lets only the owner read its files, whatever the umask
    for name in written:
        shutil.copymode(usual, staging / name)
        (folder / name).parent.mkdir(exist_ok=True)
        (staging / name).replace(folder / name)
    for path in () if is_adapter else list(folder.iterdir()):
        if _WEIGHT_FILES.fullmatch(path.name) and Path(path.name) not in written:
            path.unlink()  # of an earlier export, which a loader might take for this one's
