"""The user's own part of a checkpoint, such as the step count and a scheduler's state."""

import io
import pickle
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from stageplan.errors import InputError
from stageplan.runtime.distributed.job import Job
from stageplan.runtime.state.state_dict import ModelState
from stageplan.weights.optimizers import SavedOptimizer, group_members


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


def plain_extra_states(state: ModelState) -> dict[str, Any]:
    """Of the modules that have a `get_extra_state`. One that cannot be kept is no reason to lose the weights."""
    kept = {}
    for path, extra in state.extra_states().items():
        try:
            check_plain(extra)
            kept[path] = extra
        except InputError:
            warnings.warn(
                f"The extra state of {path or 'the model'} is not plain data, and is not saved.", stacklevel=4
            )
    return kept


def read_plain(path: Path) -> Any:
    try:
        return deserialised(path.read_bytes())
    except pickle.UnpicklingError as error:  # torch's message would advise running its code
        raise InputError(f"{path} holds more than tensors and plain values, and was not loaded.") from error


def extras_by_groups(job: Job, by_rank: Sequence[Sequence[SavedOptimizer]], extra: object) -> dict[str, Any]:
    """A scheduler's state has an entry for each group. Where stages have groups of their own, each one's is kept."""
    groups = [[optimizer["groups"] for optimizer in optimizers] for optimizers in by_rank]
    if len({repr([[settings for _, settings in each] for each in own]) for own in groups}) == 1:
        return {}
    keys = [_key([names for names, _ in each] for each in own) for own in groups]
    is_first = keys.index(keys[job.rank]) == job.rank
    extras = {key: sent for key, sent in zip(keys, job.gather(serialised(extra) if is_first else None)) if sent}
    if len(set(extras.values())) == 1:
        return {}
    return {key: deserialised(sent) for key, sent in extras.items()}


def own_extra(state: ModelState, contents: Mapping[str, Any], optimizers: Sequence[Optimizer]) -> Any:
    if not (extras := contents.get("extras")) or not optimizers:
        return contents["extra"]
    key = _key(group_members(optimizer, state.parameters.held) for optimizer in optimizers)
    if all(state.mesh.job.gather(key in extras)):
        return extras[key]
    warnings.warn(
        "When this was saved, the stages differed in their optimizer's groups and in `extra`. They have other groups "
        "now, and get rank 0's `extra`. A scheduler's state in it does not fit them: do not load that, but make the "
        "scheduler now, with last_epoch.",
        stacklevel=4,
    )
    return contents["extra"]


def _key(members: Iterable[list[list[str]]]) -> str:
    """From the parameters in each group of each optimizer. Checkpoints store it."""
    return repr(list(members))


def deserialised(contents: bytes) -> Any:
    return torch.load(io.BytesIO(contents), "cpu", weights_only=True)
