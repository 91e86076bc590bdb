"""The user's own part of a checkpoint, such as the step count and a scheduler's state."""

import io
import pickle
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from stageplan.errors import InputError
from stageplan.runtime.distributed.job import Job
from stageplan.runtime.state.state_dict import ModelState
from stageplan.weights.optimizers import SavedOptimizer, group_members
from stageplan.weights.own_shards import BY_NAME, Shards, put_shards
from stageplan.weights.storage import tensor_checksums


def serialised(contents: object) -> bytes:
    stream = io.BytesIO()
    torch.save(contents, stream)
    return stream.getvalue()


def check_plain(extra: object, what: str = "extra", advice: str = "For a scheduler, pass its state_dict().") -> None:
    """What cannot be read back must be refused now, not when the run is resumed."""
    try:
        deserialised(serialised(extra))
    except Exception as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        raise InputError(
            f"{what} must hold only tensors and plain values, not {named[1] if named else error}. {advice}"
        ) from error


def plain_extra_states(state: ModelState) -> tuple[dict[str, Any], str]:
    """Of the modules that have a `get_extra_state`, and why any is left out. That is no reason to lose the weights."""
    kept, left_out = {}, ""
    for path, extra in state.extra_states().items():
        try:
            check_plain(extra, f"the extra state of {path or 'the model'}", "Have get_extra_state() return those.")
            kept[path] = extra
        except InputError as error:
            left_out = str(error)
    return kept, left_out


def read_plain(path: Path) -> Any:
    try:
        return deserialised(path.read_bytes())
    except pickle.UnpicklingError as error:  # torch's message would advise running its code
        raise InputError(f"{path} holds more than tensors and plain values, and was not loaded.") from error


def extras_by_groups(job: Job, by_rank: Sequence[Sequence[SavedOptimizer]], extra: object) -> dict[str, Any]:
    """A scheduler's state has an entry for each group. Where stages have groups of their own, each one's is kept."""
    groups = [[optimizer["groups"] for optimizer in optimizers] for optimizers in by_rank]
    if len({repr([[settings for _, settings in each] for each in own]) for own in groups}) == 1:
        _check_same_tensors(job, extra, [0] * job.ranks)
        return {}
    keys = [_key([names for names, _ in each] for each in own) for own in groups]
    _check_same_tensors(job, extra, [keys.index(key) for key in keys])
    is_first = keys.index(keys[job.rank]) == job.rank
    extras = {key: sent for key, sent in zip(keys, job.gather(serialised(extra) if is_first else None)) if sent}
    if len(set(extras.values())) == 1:
        return {}
    return {key: deserialised(sent) for key, sent in extras.items()}


def _check_same_tensors(job: Job, extra: object, savers: Sequence[int]) -> None:
    """`savers` has for each rank the one whose `extra` it will get back."""
    by_rank = job.gather(job.together(lambda: tensor_checksums(extra)))
    for rank, (own, saver) in enumerate(zip(by_rank, savers)):
        if lost := [path for path in own if own[path] != by_rank[saver].get(path)]:
            raise InputError(
                f"extra{lost[0]} on rank {rank} is not what rank {saver} has, and only that is saved. Keep shards as "
                f"DTensors, as in {BY_NAME}. Of anything else, gather a list of all ranks' values."
            )


def own_extra(state: ModelState, contents: Mapping[str, Any], optimizers: Sequence[Optimizer], shards: Shards) -> Any:
    if not (extras := contents.get("extras")):
        return put_shards(contents["extra"], shards)
    key = _key(group_members(optimizer, state.parameters.held) for optimizer in optimizers)
    if all(state.mesh.job.gather(key in extras)):
        return put_shards(extras[key], shards)
    return put_shards(_common(list(extras.values()), "extra"), shards)


def _common(by_stage: Sequence[Any], path: str) -> Any:
    """What the stages agree on, such as the step count, with a refusal in place of each other entry."""
    first = by_stage[0]
    if len({(repr(each), *tensor_checksums(each).values()) for each in by_stage}) == 1:
        return first
    if path == "extra" and all(isinstance(each, dict) and each.keys() == first.keys() for each in by_stage):
        return {key: _common([each[key] for each in by_stage], f"{path}[{key!r}]") for key in first}
    return _OfOtherStages(path)


class _OfOtherStages:
    def __init__(self, path: str) -> None:
        self._path = path

    def __repr__(self) -> str:
        return f"<{self._path} of other stages>"

    def _refuse(self, *_: object) -> NoReturn:
        raise InputError(
            f"{self._path} was saved for each stage's own optimizer groups, and does not fit the groups here. Load "
            "with the same cuts and optimizer. Or, for a scheduler, make it after the load, with last_epoch."
        )

    __getattr__ = __getitem__ = __iter__ = __len__ = __bool__ = __float__ = __index__ = _refuse


def _key(members: Iterable[list[list[str]]]) -> str:
    """From the parameters in each group of each optimizer. Checkpoints store it."""
    return repr(list(members))


def deserialised(contents: bytes) -> Any:
    return torch.load(io.BytesIO(contents), "cpu", weights_only=True)
