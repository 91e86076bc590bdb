"""A data loader's place in its data, which a checkpoint keeps for each `data_rank`."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from stageplan.errors import InputError, described
from stageplan.runtime.distributed.mesh import Mesh
from stageplan.weights.extra import check_plain, deserialised, serialised


class Loader(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


def check_loader(loader: object) -> None:
    for method in ("state_dict", "load_state_dict"):
        if loader is not None and not callable(getattr(loader, method, None)):
            raise InputError(
                f"loader must have state_dict and load_state_dict, as torchdata's StatefulDataLoader has, and "
                f"{type(loader).__name__} has no {method}."
            )


def loader_states(mesh: Mesh, loader: Loader) -> list[Any]:
    """On rank 0, by `data_rank`: the state on the first rank that has it."""

    def own() -> bytes:
        try:
            state = loader.state_dict()
        except Exception as error:
            raise InputError(f"loader.state_dict() raised {described(error)}") from error
        check_plain(state, "loader.state_dict()", "Turn that into a tensor or a list, or save without this loader.")
        return serialised(state)

    state, is_first = mesh.job.together(own), mesh.job.rank == mesh.part * mesh.width // mesh.parts
    by_rank = mesh.job.gather(state if is_first else None)
    return [deserialised(sent) for sent in by_rank if sent and mesh.job.rank == 0]


def restoring(loader: Any, mesh: Mesh, contents: Mapping[str, Any], folder: Path) -> Callable[[], None]:
    """What gives the loader its place. One with `reshard` gets all the states, if `data_size` has changed."""
    if not (states := contents.get("loaders")):
        raise InputError(f"The checkpoint {folder} was saved without a loader. Load it without one.")
    if len(states) == mesh.parts:
        return functools.partial(_call, loader, "load_state_dict", states[mesh.part])
    if not callable(getattr(loader, "reshard", None)):
        raise InputError(
            f"The checkpoint {folder} has the loaders of a data_size of {len(states)}, and this plan's is "
            f"{mesh.parts}. Pin a layout with that data_size, or give the loader a method reshard(states, data_rank, "
            "data_size), as sp.Batches has. Or load without the loader, and skip the rows yourself."
        )
    return functools.partial(_call, loader, "reshard", states, mesh.part, mesh.parts)


def _call(loader: Loader, method: str, *arguments: object) -> None:
    try:
        getattr(loader, method)(*arguments)
    except Exception as error:
        aftermath = "The model and the optimizer are as they were."
        raise InputError(f"loader.{method}() raised {described(error)}. {aftermath}") from error
