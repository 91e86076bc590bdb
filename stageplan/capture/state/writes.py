"""What a forward pass changes in Python's objects, such as a counter, a flag or a list of activations.

Its Python runs only when it is traced. So a trace's changes are undone, and each call of the graph makes them again.
The model is then in the state that one process would leave, and the next call runs the graph for that state.
"""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from stageplan.capture.state.reads import Place, Reads
from stageplan.capture.state.slots import ABSENT, Items
from stageplan.capture.state.variables import evaluate
from stageplan.errors import CaptureError
from stageplan.torch_internals import pytree, storageless_tensor, unobserved

_READS_OF_KIND = frozenset(
    {"dtype", "device", "is_cpu", "is_cuda", "is_meta", "layout", "ndim", "dim", "requires_grad"}
)
_READS_OF_SHAPE = frozenset({"shape", "size", "numel", "__len__"})


class Valueless(torch.Tensor):
    """In the place of a tensor that the forward pass has stored. A step does not hand back its values."""

    __slots__ = ("is_static", "path")
    path: str
    is_static: bool
    """Whether its shape is the same for every batch."""

    @classmethod
    def like(cls, tensor: torch.Tensor | None, path: str) -> "Valueless":
        shape = tensor.shape if tensor is not None else ()
        is_static = tensor is not None and all(type(size) is int for size in shape)
        kind = {} if tensor is None else {"dtype": tensor.dtype, "device": tensor.device}
        made: Any = storageless_tensor(cls, False, tuple(shape) if is_static else (0,) * len(shape), **kind)
        made.path, made.is_static = path, is_static
        return made

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        own = next(leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Valueless))
        name = getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", "")
        if name not in _READS_OF_KIND and not (own.is_static and name in _READS_OF_SHAPE):
            own.refuse()
        with unobserved():
            return func(*args, **(kwargs or {}))

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]

    def refuse(self) -> NoReturn:
        raise CaptureError(
            f"The forward pass has stored a tensor in {self.path}, and such a tensor keeps no values after its call. "
            "To log it, return it from loss_fn as a metric, or from the model for predict(). To use it in the next "
            "call, copy it to a buffer."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the tensor without values in {self.path}>"

    def __deepcopy__(self, copies: object) -> "Valueless":
        return self


class Write(NamedTuple):
    place: Place
    item: Any
    """What is put there. It may hold a `Source` for what follows from the state before the call."""


def replay(writes: Iterable[Write], reads: Reads) -> None:
    items = [(write.place, map_item(write.item, lambda leaf: evaluate(leaf, reads))) for write in writes]
    for place, item in items:
        reads.slot(place).put(ABSENT if item is Removed else item)


class Removed:
    """The item of a write that empties its slot."""


def map_item(item: Any, function: Callable[[Any], Any], is_leaf: Callable[[Any], bool] | None = None) -> Any:
    if type(item) is Items:
        return Items(map_item(each, function, is_leaf) for each in item)
    return pytree.tree_map(function, item, is_leaf=is_leaf)


class Snapshot:
    """What every watched slot holds now."""

    def __init__(self, reads: Reads) -> None:
        self._reads, self._items = reads, reads.items_by_place()

    def changes(self) -> Mapping[Place, tuple[Any, Any]]:
        """Since then: the old item and the new."""
        old, new = self._items, self._reads.items_by_place()
        pairs = {place: (old.get(place, ABSENT), new.get(place, ABSENT)) for place in {**old, **new}}
        return {place: pair for place, pair in pairs.items() if not _is_same(*pair)}

    def restore(self) -> None:
        for place, (old, _) in self.changes().items():
            self._reads.slot(place).put(old)


@contextlib.contextmanager
def restoring(reads: Reads) -> Iterator[Snapshot]:
    snapshot = Snapshot(reads)
    try:
        yield snapshot
    finally:
        snapshot.restore()


def _is_same(old: Any, new: Any) -> bool:
    if type(old) is Items:
        return len(old) == len(new) and all(map(operator.is_, old, new))
    return old is new or (type(old) is type(new) and type(old) in (int, float, str) and old == new)
