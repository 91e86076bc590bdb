"""A data loader's place in its data, which a checkpoint keeps for each `data_rank`."""

from collections.abc import Mapping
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


def own_loader_state(mesh: Mesh, contents: Mapping[str, Any], folder: Path) -> Any:
    if not (states := contents.get("loaders")):
        raise InputError(f"The checkpoint {folder} was saved without a loader. Load it without one.")
    if len(states) != mesh.parts:
        raise InputError(
            f"The checkpoint {folder} has the loaders of a data_size of {len(states)}, and this plan's is "
            f"{mesh.parts}. Pin a layout with that data_size, or load without the loader, and skip the rows yourself."
        )
    return states[mesh.part]


def restore_loader(loader: Loader, state: object) -> None:
    try:
        loader.load_state_dict(state)
    except Exception as error:
        aftermath = "The model and the optimizer are as they were."
        raise InputError(f"loader.load_state_dict() raised {described(error)}. {aftermath}") from error
