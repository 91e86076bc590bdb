"""Sharded checkpoints on `torch.distributed.checkpoint`, which load under any plan and device count.

    folder/checkpoint.json    the format version, the name of the folder below, its checksums, the random state
    folder/save-<id>/         torch's files: the weights, the optimizers' state by parameter name, and `extra.pt`

A save takes a snapshot, which it writes at once or from a thread.
It writes a new `save-<id>`, and only then replaces `checkpoint.json`. Until then the earlier one is what loads.
Tensors are stored whole-shaped and in the model's own order, and a tied one once.
"""

import dataclasses
import functools
import shutil
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from stageplan.errors import InputError
from stageplan.files import failing_to, write_durably
from stageplan.runtime.distributed.hosts import Hosts, first_other
from stageplan.runtime.distributed.job import Job
from stageplan.runtime.state.sharded import ShardedParameter
from stageplan.runtime.state.state_dict import ModelState, RandomState
from stageplan.runtime.state.updates import is_packed
from stageplan.torch_internals import laid_out_as, local
from stageplan.weights import storage
from stageplan.weights.extra import check_plain, extras_by_groups, own_extra, plain_extra_states, read_plain, serialised
from stageplan.weights.loaders import Loader, loader_states, restoring
from stageplan.weights.manifest import MANIFEST, SAVE, Manifest
from stageplan.weights.optimizers import (
    SavedOptimizer,
    States,
    describe_optimizer,
    group_settings,
    merge_descriptions,
    states_of,
)
from stageplan.weights.own_shards import Shards, take_shards

T = TypeVar("T")

_EXTRA = "extra.pt"


@dataclasses.dataclass
class Snapshot:
    """All that one rank writes. Writing it needs neither the model nor the groups that train it."""

    tensors: dict[str, torch.Tensor]
    contents: bytes
    """Of `extra.pt`, on rank 0."""
    random: RandomState
    has_frozen: bool
    left_out: str
    """Why a module's extra state is not in it."""

    def move_to_host(self) -> None:
        """Into memory of its own, so that training may go on."""
        for key, tensor in self.tensors.items():
            if isinstance(tensor, DTensor):
                self.tensors[key] = laid_out_as(tensor, local(tensor).to("cpu", copy=True))
            else:
                self.tensors[key] = tensor.to("cpu", copy=True)


def snapshot(
    state: ModelState, optimizers: Sequence[Optimizer], extra: object, loader: Loader | None, has_frozen: bool
) -> Snapshot:
    job, held = state.mesh.job, state.parameters.held
    extra, shards, shard_names = take_shards(state, extra)
    job.together(lambda: check_plain(extra))
    states = job.together(lambda: [states_of(each, held) for each in optimizers])
    own = job.together(lambda: [describe_optimizer(*each, held) for each in zip(optimizers, states)])
    by_rank = job.gather(own)
    described = [merge_descriptions(of_each_rank) for of_each_rank in zip(*by_rank, strict=True)]
    extras = extras_by_groups(job, by_rank, extra)
    modules, left_out = job.together(lambda: plain_extra_states(state))
    contents = {"extra": extra, "extras": extras, "shards": shard_names, "optimizers": described, "modules": modules}
    if has_frozen and state.packings:
        contents["codes"] = {name: packing.code for name, packing in state.packings.items()}
    if loader is not None:
        contents["loaders"] = loader_states(state.mesh, loader)
    stored = job.together(lambda: serialised(contents) if job.rank == 0 else b"")
    tensors = dict(_own_tensors(state, states, shards, set(_stored_names(state, has_frozen))))
    return Snapshot(tensors, stored, dataclasses.replace(state.random), has_frozen, max(job.gather(left_out)))


def _stored_names(state: ModelState, has_frozen: bool) -> list[str]:
    left_out = set() if has_frozen else set(state.mesh.plan.subject.frozen)
    return [name for name in state.lasting_names if name not in left_out]


def _own_tensors(
    state: ModelState, optimizers: Sequence[States], shards: Shards, weights: Collection[str]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Of the ranks that have the same shard, the one with the least to write so far takes it."""
    loads: dict[int, list[int]] = {}
    for name in state.lasting_names:
        if name in state.buffers:
            if state.mesh.job.rank == 0:
                yield f"model/{name}", state.buffers[name].detach()
        elif state.mesh.holders[name][0] == state.mesh.submesh:
            held, (copy, copies) = state.parameters.held[name], state.parameters.copy_of(name)
            entries = {f"model/{name}": held.parameter} if name in weights else {}
            entries |= {f"extra/{path}/{name}": own[name] for path, own in shards.items() if name in own}
            for number, optimizer in enumerate(optimizers):
                for key, entry in optimizer.get(name, {}).items():
                    if isinstance(entry, DTensor):
                        entries[f"optimizer/{number}/{name}/{key}"] = entry
            load = loads.setdefault(copies, [0] * copies)
            writer = load.index(min(load))
            load[writer] += state.tensors[name].nbytes * len(entries)
            for key, entry in entries.items():
                ordered = _in_original_order(held, entry)  # the other ranks take part
                if copy == writer:
                    yield key, ordered


def write(taken: Snapshot, folder: Path, job: Hosts) -> None:
    """It uses up the snapshot."""
    try:
        job.from_first_rank(lambda: _remove_remains(folder))
        staging = folder / job.from_first_rank(lambda: f"save-{uuid.uuid4().hex}")
        try:
            _write(job, staging, taken)
        except InputError:
            shutil.rmtree(staging, ignore_errors=True)
            raise
        job.from_first_rank(lambda: _remove_remains(folder))
    finally:
        taken.tensors.clear()  # an error's traceback would keep them
    if taken.left_out:
        raise InputError(f"The checkpoint {folder} has all else, but {taken.left_out}")


def _write(job: Hosts, staging: Path, taken: Snapshot) -> None:
    together = functools.partial(_together, job, f"write the checkpoint {staging.parent}")
    together(lambda: staging.mkdir(parents=True, exist_ok=True))
    together(lambda: storage.write_tensors(taken.tensors, staging, job.slow_group))
    together(lambda: write_durably(staging / _EXTRA, taken.contents) if job.rank == 0 else _check_shared(staging))
    names = job.from_first_rank(lambda: [path.name for path in staging.iterdir()])
    by_rank = job.gather(together(lambda: {name: storage.checksum(staging / name) for name in _own(job, names)}))
    files = dict(sorted(pair for checksums in by_rank for pair in checksums.items()))

    def commit() -> None:
        random = {"seed": taken.random.seed, "steps": taken.random.steps}
        manifest = Manifest(has_frozen=taken.has_frozen, save=staging.name, files=files, **random)
        write_durably(staging / MANIFEST, manifest.to_bytes())
        (staging / MANIFEST).replace(staging.parent / MANIFEST)

    together(commit if job.rank == 0 else lambda: None)


def _own(job: Hosts, files: Iterable[str]) -> list[str]:
    """The ranks share out the files to sum up."""
    return sorted(files)[job.rank :: job.ranks]


def load(state: ModelState, folder: Path, optimizers: Sequence[Optimizer], loader: Loader | None) -> Any:
    """Nothing changes until every rank has read all that it needs, so a rank briefly holds its state twice."""
    job, held = state.mesh.job, state.parameters.held
    reading = f"read the checkpoint {folder}"
    manifest = _together(job, reading, lambda: Manifest.load(folder))
    saves, folders = zip(*job.gather((manifest.save, folder)))
    if other := first_other(saves):
        raise InputError(
            f"Rank 0 would load {folders[0]}, but rank {other} finds another checkpoint in {folders[other]}. "
            "Every rank must load the same one."
        )
    _together(job, reading, lambda: _check_files(job, folder / manifest.save, manifest))
    contents, stored = _together(job, reading, lambda: _open(state, folder, manifest, len(optimizers)))
    saved: list[SavedOptimizer] = contents["optimizers"][: len(optimizers)]
    settings = job.together(lambda: [group_settings(own, theirs, held) for own, theirs in zip(optimizers, saved)])
    restore_loader = None if loader is None else job.together(lambda: restoring(loader, state.mesh, contents, folder))

    def empty(name: str, key: str, on_host: bool = False) -> torch.Tensor:
        dtype = stored[key].properties.dtype
        if name not in held:
            return torch.empty(stored[key].size, dtype=dtype, device="cpu")
        parameter = held[name].parameter
        return laid_out_as(
            parameter, torch.empty_like(local(parameter), dtype=dtype, device="cpu" if on_host else None)
        )

    names = [name for name in _stored_names(state, manifest.has_frozen) if name in held or name in state.buffers]
    tensors = {f"model/{name}": empty(name, f"model/{name}") for name in names}
    for number, description in enumerate(saved):
        for name in (name for name in names if name in held):
            keys = [f"optimizer/{number}/{name}/{key}" for key in description["sharded"].get(name, ())]
            tensors |= {key: empty(name, key, on_host=is_packed(optimizers[number])) for key in keys}
    shard_names = {path: [name for name in held if name in some] for path, some in contents.get("shards", {}).items()}
    for path, some in shard_names.items():
        tensors |= {f"extra/{path}/{name}": empty(name, f"extra/{path}/{name}") for name in some}
    _together(job, reading, lambda: storage.read_tensors(tensors, folder / manifest.save, job.slow_group))

    def take(name: str, key: str) -> DTensor:
        return laid_out_as(held[name].parameter, _in_held_order(held[name], tensors.pop(key)))

    if restore_loader:  # first, since it may refuse
        job.together(restore_loader)
    for name in names:
        if name in held:
            local(held[name].parameter).copy_(_in_held_order(held[name], tensors.pop(f"model/{name}")))
        else:
            state.buffers.fill({name: tensors.pop(f"model/{name}")})
    for number, optimizer in enumerate(optimizers):
        entries = {}
        for name in held.keys() & names:
            sharded = {
                key: take(name, f"optimizer/{number}/{name}/{key}") for key in saved[number]["sharded"].get(name, ())
            }
            entries[held[name].parameter] = saved[number]["plain"].get(name, {}) | sharded
        _load_optimizer(state, optimizer, entries, saved[number].get("general", {}), settings[number])
    shards = {path: {name: take(name, f"extra/{path}/{name}") for name in some} for path, some in shard_names.items()}
    for name, shard in (item for own in shards.values() for item in own.items()):
        state.parameters.guard.watch(shard, held[name].parameter)
    state.parameters.unloaded.difference_update(_stored_names(state, manifest.has_frozen))
    state.random = RandomState(manifest.seed, manifest.steps)
    job.together(lambda: state.set_extra_states(contents.get("modules", {})))
    return own_extra(state, contents, optimizers, shards)


def _load_optimizer(
    state: ModelState,
    optimizer: Optimizer,
    entries: Mapping[DTensor, dict[str, Any]],
    general: Mapping[str, Any],
    settings: Sequence[dict[str, Any]],
) -> None:
    places = {p: (at, i) for at, group in enumerate(optimizer.param_groups) for i, p in enumerate(group["params"])}
    by_number = {number: entries[p] for number, p in enumerate(places) if entries.get(p) and not is_packed(optimizer)}
    groups = [group | theirs for group, theirs in zip(optimizer.state_dict()["param_groups"], settings)]
    optimizer.load_state_dict({"state": {**general, **by_number}, "param_groups": groups})
    for parameter, place in places.items() if is_packed(optimizer) else ():
        if entries.get(parameter):
            state.updates.load_packed(optimizer, place, entries[parameter])
    state.parameters.guard.watch_state(optimizer)


def _in_original_order(held: ShardedParameter, tensor: DTensor) -> torch.Tensor:
    shard = local(tensor).detach()
    return laid_out_as(held.parameter, held.whole(tensor)[held.window].to(shard, copy=True) if held.order else shard)


def _in_held_order(held: ShardedParameter, loaded: torch.Tensor) -> torch.Tensor:
    return held.shard_of(held.gathered(loaded)).to(local(loaded), copy=True) if held.order else local(loaded)


def _check_files(job: Job, save: Path, manifest: Manifest) -> None:
    if manifest.files:
        storage.check_files(save, {name: manifest.files[name] for name in _own(job, manifest.files)})
        return
    spans = {_EXTRA: [(0, -1)]}
    for item in storage.read_metadata(save).storage_data.values():
        spans.setdefault(item.relative_path, []).append((item.offset, item.length))
    for name in _own(job, spans):
        storage.check_archives(save / name, spans[name])


def _open(
    state: ModelState, folder: Path, manifest: Manifest, optimizers: int
) -> tuple[dict[str, Any], Mapping[str, Any]]:
    contents = read_plain(folder / manifest.save / _EXTRA)
    stored: Any = storage.read_metadata(folder / manifest.save).state_dict_metadata
    if optimizers and optimizers != len(contents["optimizers"]):
        raise InputError(f"The checkpoint {folder} has {len(contents['optimizers'])} optimizers, not {optimizers}.")
    theirs = {
        key.removeprefix("model/"): tuple(entry.size) for key, entry in stored.items() if key.startswith("model/")
    }
    ours = {name: tuple(state.own(name).shape) for name in _stored_names(state, manifest.has_frozen)}
    for name in {**ours, **theirs}:
        if ours.get(name) != theirs.get(name):
            raise InputError(
                f"The checkpoint {folder} is of another model: {name} is {theirs.get(name, 'missing')} there, "
                f"and {ours.get(name, 'missing')} here."
            )
    for name, packing in state.packings.items():
        if (code := contents.get("codes", {}).get(name, packing.code)) != packing.code:
            raise InputError(f"The checkpoint {folder} has {name} in {code}, and this model in {packing.code}.")
    return contents, stored


def _together(job: Hosts, what: str, work: Callable[[], T]) -> T:
    return job.together(failing_to(what, Exception)(work))


def _check_shared(staging: Path) -> None:
    if not any(path.name == storage.METADATA for path in staging.iterdir()):
        raise OSError("this rank does not see what rank 0 wrote; the folder must be on a file system that all share")


def _remove_remains(folder: Path) -> None:
    """Every save but the complete one: an earlier one, or what is left of one that was cut short."""
    try:
        kept = Manifest.load(folder).save if (folder / MANIFEST).exists() else None
    except (InputError, OSError):  # any of them may be the one that it names
        return
    for path in folder.glob("save-*"):
        if path.name != kept and SAVE.fullmatch(path.name):
            shutil.rmtree(path, ignore_errors=True)
