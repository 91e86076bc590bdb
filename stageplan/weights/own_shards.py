"""The user's own shards in a checkpoint's `extra`, such as a moving average: dicts from parameters' names to DTensors.

They are stored like an optimizer's state, so each rank gets its own back under any plan. In `extra.pt` such a dict is
empty, and a table tells its path and its names.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch.distributed.tensor import DTensor

from stageplan.errors import InputError
from stageplan.runtime.state.guard.lineage import is_partial, is_split, lineage_of
from stageplan.runtime.state.sharded import ShardedParameter
from stageplan.runtime.state.state_dict import ModelState
from stageplan.torch_internals import pytree

Shards = dict[str, dict[str, DTensor]]
"""By their dict's path in `extra`, and then by name."""

BY_NAME = "`{name: p.detach().clone() for name, p in parallel.named_parameters()}`"


def take_shards(state: ModelState, extra: object) -> tuple[Any, Shards, dict[str, list[str]]]:
    """Every rank calls this. Returns the rest of `extra`, this rank's shards, and all ranks' names for each path."""
    job, held = state.mesh.job, state.parameters.held
    own = job.together(lambda: _find(state, extra))
    names: dict[str, list[str]] = {}
    for of_rank in job.gather({path: list(shards) for path, shards in own.items() if shards}):
        names |= {path: sorted({*names.get(path, ()), *more}) for path, more in of_rank.items()}

    def check_complete() -> None:
        for path, wanted in names.items():
            if path not in own or own[path].keys() != held.keys() & wanted:
                raise InputError(f"extra{path} has shards on some ranks, and lacks them here. Pass them on every rank.")

    if not names:
        return extra, {}, {}
    job.together(check_complete)
    return put_shards(extra, {path: {} for path in names}), {path: own[path] for path in names}, names


def put_shards(extra: object, shards: Shards) -> Any:
    """A copy of `extra`, with these dicts at their paths."""
    return _map_dicts(lambda path, leaf: shards.get(path, leaf), extra) if shards else extra


def _find(state: ModelState, extra: object) -> Shards:
    held, found = state.parameters.held, Shards()

    def visit(path: str, leaf: Any) -> None:
        if isinstance(leaf, dict) and all(_is_laid_out_as(leaf[name], held.get(name)) for name in leaf):
            found[path] = leaf
        elif not all(_is_whole(state, each) for each in pytree.tree_leaves(leaf) if isinstance(each, DTensor)):
            raise InputError(
                f"extra{path} is only this rank's part. Keep shards in a dict of their own, under the names of the "
                f"parameters that they are made from, as in {BY_NAME}. Pass an optimizer as optimizer."
            )

    _map_dicts(visit, extra)
    return found


def _map_dicts(function: Callable[[str, Any], Any], extra: object) -> Any:
    """A dict that holds only DTensors, or nothing, counts as a leaf."""

    def is_leaf(node: object) -> bool:
        return isinstance(node, Mapping) and all(isinstance(each, DTensor) for each in node.values())

    return pytree.tree_map_with_path(lambda path, leaf: function(pytree.keystr(path), leaf), extra, is_leaf=is_leaf)


def _is_laid_out_as(tensor: DTensor, held: ShardedParameter | None) -> bool:
    return held is not None and held.has_layout_of(tensor) and lineage_of(tensor).order == held.order


def _is_whole(state: ModelState, tensor: DTensor) -> bool:
    is_of_a_stage = state.mesh.schedule.submeshes > 1
    return not (is_of_a_stage or is_split(tensor) or is_partial(tensor) or lineage_of(tensor).order)
