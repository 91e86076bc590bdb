"""Writes a model as `from_pretrained` reads it. Rank 0 holds one file's tensors at a time."""

import copy
import json
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from stageplan.capture.task import replace_tensors, restoring_tensors
from stageplan.errors import InputError
from stageplan.runtime.state.state_dict import ModelState
from stageplan.weights.files import INDEX, SINGLE

_SAVES_AN_ADAPTER = ("get_base_model", "_hf_peft_config_loaded")  # peft's wrapper; transformers' add_adapter
_WEIGHT_FILES = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json")


def save_pretrained(state: ModelState, folder: Path, shard_bytes: int) -> None:
    """Files are written beside the folder's contents first, so that a failure leaves an earlier export as it was."""
    job, is_adapter = state.mesh.job, any(getattr(state.model, sign, False) for sign in _SAVES_AN_ADAPTER)
    state.check_keys()

    def on_first_rank(work: Callable[..., Any], *args: Any) -> Any:
        def guarded() -> Any:
            try:
                return work(*args)
            except (OSError, SafetensorError) as error:
                raise InputError(f"Cannot write the model to {folder}: {error}") from error

        return job.from_first_rank(guarded)

    staging = on_first_rank(_new_staging, folder)
    try:
        if is_adapter:
            whole = dict(state.on_first_rank(_adapter_names(state)))
            on_first_rank(_write_adapter, state, whole, staging)
        else:
            files = _divide(state, shard_bytes)
            for file, keys in files.items():
                whole = dict(state.on_first_rank(dict.fromkeys(keys.values())))
                on_first_rank(_write_shard, keys, whole, staging / file)
                del whole
            on_first_rank(_write_descriptions, state, files, staging)
        on_first_rank(_publish, staging, folder, is_adapter)
    finally:
        if job.rank == 0:
            shutil.rmtree(staging, ignore_errors=True)


def _new_staging(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=".export-", dir=folder))


def _divide(state: ModelState, shard_bytes: int) -> dict[str, dict[str, str]]:
    """For each file, its keys and the tensors' names. A tied tensor stands once if the model's loader ties it again."""
    tied_again = getattr(state.model, "all_tied_weights_keys", ())
    shards: list[dict[str, str]] = [{}]
    room = shard_bytes
    for key, name in state.keys.items():
        if key in tied_again and key != name and name in state.keys:
            continue
        if shards[-1] and state.tensors[name].nbytes > room:
            shards.append({})
            room = shard_bytes
        shards[-1][key] = name
        room -= state.tensors[name].nbytes
    if len(shards) == 1:
        return {SINGLE: shards[0]}
    return {f"model-{at:05}-of-{len(shards):05}.safetensors": shard for at, shard in enumerate(shards, 1)}


def _write_shard(keys: Mapping[str, str], whole: Mapping[str, torch.Tensor], path: Path) -> None:
    tensors = {key: whole[name] if key == name else whole[name].clone() for key, name in keys.items()}
    save_file(tensors, path, metadata={"format": "pt"})


def _write_descriptions(state: ModelState, files: Mapping[str, Mapping[str, str]], staging: Path) -> None:
    model: Any = state.model
    if len(files) > 1:
        size = sum(state.tensors[name].nbytes for keys in files.values() for name in keys.values())
        index = {"metadata": {"total_size": size}, "weight_map": {key: file for file in files for key in files[file]}}
        (staging / INDEX).write_text(json.dumps(index, indent=1), "utf-8")
    if hasattr(getattr(model, "config", None), "save_pretrained"):
        config = copy.deepcopy(model.config)
        config.architectures, config.dtype = [type(model).__name__], next(model.parameters()).dtype
        config.save_pretrained(staging)
    if hasattr(getattr(model, "generation_config", None), "save_pretrained"):
        model.generation_config.save_pretrained(staging)


def _adapter_names(state: ModelState) -> list[str]:
    """The tensors that belong to an adapter, by peft's naming, and any other that is trained. peft picks from them."""
    model: Any = state.model
    names = dict.fromkeys(state.keys.values())
    own = [name for name in names if not model.peft_config.keys().isdisjoint(name.split("."))]
    others = [name for name in names if state.tensors[name].requires_grad and name not in own]
    if lost := [name for name in others if not name.endswith(".bias")]:  # peft has a setting for biases
        warnings.warn(
            f"{lost[0]} is trained, but peft writes only the adapter. Name its module in modules_to_save, "
            "or keep it with save_checkpoint.",
            stacklevel=4,
        )
    return own + others


def _write_adapter(state: ModelState, whole: Mapping[str, torch.Tensor], staging: Path) -> None:
    model: Any = state.model
    tensors = {key: whole.get(name, state.tensors[name]) for key, name in state.keys.items()}
    with restoring_tensors(model):  # peft runs a prompt encoder, to save what it gives
        replace_tensors(model, {state.tensors[name]: tensor for name, tensor in whole.items()})
        model.save_pretrained(str(staging), state_dict=tensors, save_embedding_layers=False)


def _publish(staging: Path, folder: Path, is_adapter: bool) -> None:
    written = sorted(path.relative_to(staging) for path in staging.rglob("*") if path.is_file())
    for name in written:
        (folder / name).parent.mkdir(exist_ok=True)
        (staging / name).replace(folder / name)
    for path in () if is_adapter else list(folder.iterdir()):
        if _WEIGHT_FILES.fullmatch(path.name) and Path(path.name) not in written:
            path.unlink()  # of an earlier export, which a loader might take for this one's
