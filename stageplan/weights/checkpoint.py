"""Sharded checkpoints on `torch.distributed.checkpoint`, which load under any plan and device count.

    folder/checkpoint.json    the format version, the name of the folder below, and the random state
    folder/save-<id>/         torch's files: the weights, the optimizers' state by parameter name, and `extra.pt`

A save writes a new `save-<id>`, and only then replaces `checkpoint.json`. Until then the earlier one is what loads.
Tensors are stored whole-shaped and in the model's own order, and a tied one once.
"""

import json
import os
import re
import shutil
import uuid
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from stageplan.errors import InputError
from stageplan.runtime.distributed.job import Job
from stageplan.runtime.state.random_state import RandomState
from stageplan.runtime.state.sharded import ShardedParameter, local
from stageplan.runtime.state.state_dict import ModelState
from stageplan.weights.extra import check_plain, extras_by_groups, own_extra, serialised
from stageplan.weights.optimizers import SavedOptimizer, describe_optimizer, group_settings, merge_descriptions

T = TypeVar("T")

FORMAT_VERSION = 1
_MANIFEST, _EXTRA = "checkpoint.json", "extra.pt"
_SAVE = re.compile(r"save-[0-9a-f]{32}")


def save(state: ModelState, random: RandomState, folder: Path, optimizers: Sequence[Optimizer], extra: object) -> None:
    job, held = state.mesh.job, state.parameters.held
    job.together(lambda: check_plain(extra))
    own = job.together(lambda: [describe_optimizer(each, held) for each in optimizers])
    by_rank = job.gather(own)
    described = [merge_descriptions(of_each_rank) for of_each_rank in zip(*by_rank, strict=True)]
    extras = extras_by_groups(job, by_rank, extra)
    tensors: dict[str, torch.Tensor] = {}
    for name in state.lasting_names():
        if name in state.buffers.tensors:
            tensors[f"model/{name}"] = state.buffers.tensors[name]
        elif _is_first_holder(state, name):
            tensors[f"model/{name}"] = _in_original_order(held[name], held[name].parameter)
            for number, optimizer in enumerate(optimizers):
                for key, entry in optimizer.state.get(held[name].parameter, {}).items():
                    if isinstance(entry, DTensor):
                        tensors[f"optimizer/{number}/{name}/{key}"] = _in_original_order(held[name], entry)

    def commit() -> None:
        _write(staging / _EXTRA, serialised({"extra": extra, "extras": extras, "optimizers": described}))
        manifest = {"format_version": FORMAT_VERSION, "save": staging.name, "seed": random.seed, "steps": random.steps}
        _write(staging / _MANIFEST, json.dumps(manifest, indent=1).encode())
        (staging / _MANIFEST).replace(folder / _MANIFEST)

    staging = folder / job.from_first_rank(lambda: f"save-{uuid.uuid4().hex}")
    try:
        _together(job, f"write the checkpoint {folder}", lambda: staging.mkdir(parents=True, exist_ok=True))
        _together(job, f"write the checkpoint {folder}", lambda: _transfer(dcp.save, tensors, staging, job))
        _together(job, f"write the checkpoint {folder}", lambda: _check_shared(staging))
        _together(job, f"write the checkpoint {folder}", commit if job.rank == 0 else lambda: None)
    except InputError:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    job.from_first_rank(lambda: _remove_other_saves(staging))


def load(state: ModelState, random: RandomState, folder: Path, optimizers: Sequence[Optimizer]) -> Any:
    """Nothing changes until every rank has read all that it needs."""
    job, held = state.mesh.job, state.parameters.held
    reading = f"read the checkpoint {folder}"
    manifest, contents, stored = _together(job, reading, lambda: _open(state, folder, len(optimizers)))
    saved: list[SavedOptimizer] = contents["optimizers"][: len(optimizers)]
    settings = job.together(lambda: [group_settings(*pair, held) for pair in zip(optimizers, saved)])

    def empty(name: str, key: str) -> torch.Tensor:
        dtype = stored[key].properties.dtype
        if name not in held:
            return torch.empty(stored[key].size, dtype=dtype, device="cpu")
        return held[name].like(torch.empty_like(local(held[name].parameter), dtype=dtype))

    names = [name for name in state.lasting_names() if name in held or name in state.buffers.tensors]
    tensors = {f"model/{name}": empty(name, f"model/{name}") for name in names}
    for number, description in enumerate(saved):
        for name in (name for name in names if name in held):
            keys = [f"optimizer/{number}/{name}/{key}" for key in description["sharded"].get(name, ())]
            tensors |= {key: empty(name, key) for key in keys}
    _together(job, reading, lambda: _transfer(dcp.load, tensors, folder / manifest["save"], job))

    for name in names:
        if name in held:
            local(held[name].parameter).copy_(_in_held_order(held[name], tensors.pop(f"model/{name}")))
        else:
            state.buffers.tensors[name].copy_(tensors.pop(f"model/{name}"))
    for number, optimizer in enumerate(optimizers):
        ours = {item.parameter: name for name, item in held.items()}
        order = [ours[parameter] for group in optimizer.param_groups for parameter in group["params"]]
        entries = {}
        for position, name in enumerate(order):
            entry = dict(saved[number]["plain"].get(name, {}))
            for key in saved[number]["sharded"].get(name, ()):
                entry[key] = held[name].like(
                    _in_held_order(held[name], tensors.pop(f"optimizer/{number}/{name}/{key}"))
                )
            if entry:
                entries[position] = entry
        groups = [group | theirs for group, theirs in zip(optimizer.state_dict()["param_groups"], settings[number])]
        optimizer.load_state_dict({"state": entries, "param_groups": groups})
    random.seed, random.steps, random.calls_since = manifest["seed"], manifest["steps"], 0
    return own_extra(state, contents, optimizers)


def _is_first_holder(state: ModelState, name: str) -> bool:
    return state.mesh.holders[name][0] == state.mesh.submesh


def _in_original_order(held: ShardedParameter, tensor: DTensor) -> torch.Tensor:
    if held.order is None:
        return tensor.detach()
    return held.like(held.whole(tensor)[held.window].clone())


def _in_held_order(held: ShardedParameter, loaded: torch.Tensor) -> torch.Tensor:
    return local(loaded) if held.order is None else held.shard_of(held.gathered(loaded)).clone()


def _open(state: ModelState, folder: Path, optimizers: int) -> tuple[dict[str, Any], dict[str, Any], Mapping[str, Any]]:
    if not (folder / _MANIFEST).is_file():
        raise InputError(
            f"{folder} holds no complete checkpoint: it has no {_MANIFEST}. A save may have been cut short."
        )
    manifest = json.loads((folder / _MANIFEST).read_bytes())
    if manifest["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"The checkpoint {folder} has format_version {manifest['format_version']}, which is newer than this "
            f"release of stageplan reads ({FORMAT_VERSION}). Upgrade stageplan."
        )
    if not _SAVE.fullmatch(manifest["save"]) or {type(manifest["seed"]), type(manifest["steps"])} != {int}:
        raise InputError(f"The fields save, seed and steps of {folder / _MANIFEST} are damaged.")
    contents = torch.load(folder / manifest["save"] / _EXTRA, "cpu", weights_only=True)
    stored: Any = dcp.FileSystemReader(folder / manifest["save"]).read_metadata().state_dict_metadata
    if optimizers and optimizers != len(contents["optimizers"]):
        raise InputError(f"The checkpoint {folder} has {len(contents['optimizers'])} optimizers, not {optimizers}.")
    theirs = {
        key.removeprefix("model/"): tuple(entry.size) for key, entry in stored.items() if key.startswith("model/")
    }
    ours = {name: tuple(state.tensors[name].shape) for name in state.lasting_names()}
    for name in {**ours, **theirs}:
        if ours.get(name) != theirs.get(name):
            raise InputError(
                f"The checkpoint {folder} is of another model: {name} is {theirs.get(name, 'missing')} there, "
                f"and {ours.get(name, 'missing')} here."
            )
    return manifest, contents, stored


def _transfer(function: Callable[..., object], tensors: dict[str, torch.Tensor], path: Path, job: Job) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(existing checkpoint|TypedStorage)")
        try:
            function(tensors, checkpoint_id=path, process_group=job.slow_group)
        except CheckpointException as error:  # it is no `Exception`
            rank, (cause, _) = min(error.failures.items())
            raise OSError(f"on rank {rank}, {type(cause).__name__}: {cause}") from error


def _together(job: Job, what: str, work: Callable[[], T]) -> T:
    def guarded() -> T:
        try:
            return work()
        except InputError:
            raise
        except Exception as error:  # a damaged file can make an unpickler raise nearly anything
            raise InputError(f"Cannot {what}: {type(error).__name__}: {error}") from error

    return job.together(guarded)


def _check_shared(staging: Path) -> None:
    if not any(path.name == ".metadata" for path in staging.iterdir()):
        raise OSError("this rank does not see what rank 0 wrote; the folder must be on a file system that all share")


def _write(path: Path, contents: bytes) -> None:
    with path.open("wb") as file:
        file.write(contents)
        file.flush()
        os.fsync(file.fileno())


def _remove_other_saves(kept: Path) -> None:
    for path in kept.parent.iterdir():
        if path != kept and _SAVE.fullmatch(path.name):
            shutil.rmtree(path, ignore_errors=True)
