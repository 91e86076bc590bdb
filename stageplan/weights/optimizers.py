"""An optimizer's settings and small state by parameter name, so that they mean the same under any plan."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from stageplan.errors import InputError
from stageplan.runtime.state.parameters import Placeholder
from stageplan.runtime.state.sharded import ShardedParameter
from stageplan.runtime.state.updates import portable_state
from stageplan.weights.storage import tensor_checksums

_MEMBERS = ("params", "param_names")


class SavedOptimizer(TypedDict):
    kind: str
    groups: list[tuple[list[str], dict[str, Any]]]
    """Each group's parameters and settings. Ranks that left out an empty group add their own entries."""
    sharded: dict[str, list[str]]
    """For each parameter, the keys of its state that are laid out like it."""
    plain: dict[str, dict[str, Any]]
    """And the rest of its state, such as the step count."""
    general: dict[str, Any]
    """The state that belongs to no parameter. Checkpoints of release 0.1 lack this."""


def group_members(optimizer: Optimizer, held: Mapping[str, ShardedParameter]) -> list[list[str]]:
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"optimizer must be an Optimizer or a list of them, not {type(optimizer).__name__}.")
    names = {item.parameter: name for name, item in held.items()}
    groups = [[p for p in group["params"] if not isinstance(p, Placeholder)] for group in optimizer.param_groups]
    if any(parameter not in names for group in groups for parameter in group):
        raise InputError("The optimizer has a parameter that is not from this ParallelModel's parameters().")
    return [[names[parameter] for parameter in group] for group in groups]


States = dict[str, dict[str, Any]]
"""An optimizer's, by the names of its parameters."""


def states_of(optimizer: Optimizer, held: Mapping[str, ShardedParameter]) -> States:
    members = group_members(optimizer, held)
    return {name: portable_state(optimizer, held[name].parameter) for group in members for name in group}


def describe_optimizer(optimizer: Optimizer, states: States, held: Mapping[str, ShardedParameter]) -> SavedOptimizer:
    members = group_members(optimizer, held)
    settings = [
        {key: _on_cpu(v) for key, v in group.items() if key not in _MEMBERS} for group in optimizer.param_groups
    ]
    general = {str(key): _on_cpu(entry) for key, entry in optimizer.state.items() if isinstance(key, str)}
    saved = SavedOptimizer(
        kind=type(optimizer).__name__, groups=list(zip(members, settings)), sharded={}, plain={}, general=general
    )
    for name, state in states.items():
        saved["sharded"][name] = [key for key, entry in state.items() if isinstance(entry, DTensor)]
        saved["plain"][name] = {key: _on_cpu(entry) for key, entry in state.items() if not isinstance(entry, DTensor)}
        for key in saved["sharded"][name]:
            if not held[name].has_layout_of(state[key]):
                raise InputError(
                    f"{saved['kind']} keeps a state {key!r} that is not laid out like its parameter {name}, so it "
                    "cannot be moved to another plan. Save without this optimizer, or use an elementwise one."
                )
    return saved


def _on_cpu(entry: Any) -> Any:
    return entry.detach().cpu() if isinstance(entry, torch.Tensor) else entry


def merge_descriptions(by_rank: Sequence[SavedOptimizer]) -> SavedOptimizer:
    merged = SavedOptimizer(kind=by_rank[0]["kind"], groups=[], sharded={}, plain={}, general={})
    if len({len(saved["groups"]) for saved in by_rank}) == 1:
        for same in zip(*(saved["groups"] for saved in by_rank)):
            if any(repr(settings) != repr(same[0][1]) for _, settings in same):
                break
            merged["groups"].append((sorted({name for names, _ in same for name in names}), same[0][1]))
    if len(merged["groups"]) != max(len(saved["groups"]) for saved in by_rank):
        merged["groups"] = list({repr(group): group for saved in by_rank for group in saved["groups"]}.values())
    for saved in reversed(by_rank):
        merged["sharded"] |= saved["sharded"]
        merged["plain"] |= saved["plain"]
        merged["general"] |= saved["general"]
    kept = tensor_checksums([merged["plain"], merged["general"]])
    for saved in by_rank:
        if not tensor_checksums([saved["plain"], saved["general"]]).items() <= kept.items():
            raise InputError(
                f"{saved['kind']} keeps a state in plain tensors that differ between the ranks, so it cannot be saved. "
                "Save without this optimizer, or use one that keeps DTensors like the parameters, as torch's do."
            )
    return merged


def group_settings(
    optimizer: Optimizer, saved: SavedOptimizer, held: Mapping[str, ShardedParameter]
) -> list[dict[str, Any]]:
    """The saved settings for each of the optimizer's groups: by its parameters, or by its place if it has none here."""
    groups = group_members(optimizer, held)
    if saved["kind"] != type(optimizer).__name__:
        raise InputError(f"The checkpoint's optimizer is {saved['kind']}, not {type(optimizer).__name__}.")
    by_name = {name: settings for names, settings in saved["groups"] for name in names}
    found = []
    for at, names in enumerate(groups):
        for name in names:
            if name not in by_name and held[name].parameter.requires_grad:
                raise InputError(f"The checkpoint's optimizer does not have the parameter {name}.")
        known = [name for name in names if name in by_name]
        for name in known:
            if repr(by_name[name]) != repr(by_name[known[0]]):
                raise InputError(f"{known[0]} and {name} are in one group of the optimizer, but were saved in two.")
        by_place = saved["groups"][at][1] if len(saved["groups"]) == len(groups) else {}
        found.append(by_name[known[0]] if known else by_place)
    return found
