"""Takes apart and refills a call's arguments and results, which may be any containers or objects of the user's."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from stageplan.capture.state.writes import Rebuilder

Path = tuple[Any, ...]
"""The keys, positions and attributes' names on the way to a leaf."""
Leaves = dict[Path, Any]


def mapped(tree: Any, function: Callable[[Path, Any], Any]) -> Any:
    """A copy, with `function` of each leaf's path and the leaf."""
    rebuilder: Rebuilder = Rebuilder(
        lambda leaf: function(tuple(rebuilder.path), leaf), lambda item: isinstance(item, nn.Module)
    )
    return rebuilder(tree)


def leaves_of(tree: Any) -> Leaves:
    leaves: Leaves = {}
    mapped(tree, leaves.setdefault)
    return leaves


def filled(tree: Any, leaves: Mapping[Path, Any]) -> Any:
    """A copy, with these in the place of its own."""
    return mapped(tree, leaves.get)


def spelt(path: Path) -> str:
    return ".".join(map(str, path))
