"""Finds what a traced forward pass changes outside its tensors, and sorts it into writes, caches and refusals."""

import contextlib
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from stageplan.capture.guards import SYMBOLIC
from stageplan.capture.state.reads import Place, Reads
from stageplan.capture.state.slots import ABSENT, Items
from stageplan.capture.state.variables import At, Number, is_number
from stageplan.capture.state.writes import Removed, Valueless, Write, map_item, restoring
from stageplan.capture.task import MethodLoss, Task
from stageplan.capture.tracing.call_log import Answer, logged
from stageplan.capture.tracing.constness import Constness
from stageplan.capture.tracing.watcher import Watcher
from stageplan.errors import CaptureError
from stageplan.torch_internals import FakeTensor, own_tensors, pytree, untraced

_TRACED = (FakeTensor, Answer, *SYMBOLIC)


@dataclass
class Effects:
    writes: list[Write] = field(default_factory=list)
    caches: list[Write] = field(default_factory=list)
    """The writes of an object that stores tensors which follow from sizes alone, with made-up values in those.

    They are never replayed: the graph computes such a tensor in each call, and so holds for every length.
    """


@contextlib.contextmanager
def keeping_state(task: Task, reads: Reads, watcher: Watcher) -> Iterator[Effects]:
    """Around a traced forward pass. Afterwards all is as before, and what it yields has been filled in."""
    effects, generators = Effects(), reads.generator_states() | generator_states()
    buffers = [(own_tensors(module)[1], dict(own_tensors(module)[1])) for module in task.model.modules()]
    with restoring(reads) as snapshot:
        yield effects
        now = reads.generator_states() | generator_states()
        if drawn := [name for name, state in now.items() if state != generators[name]]:
            raise CaptureError(
                f"The forward pass draws from {drawn[0]}, which a graph would freeze. Draw with torch, or outside the "
                "model."
            )
        for table, old in buffers:
            for name, buffer in old.items():
                if buffer is not None and table.get(name) is not buffer:
                    _write_in_place(name, buffer, table.get(name))
                    table[name] = buffer
        if changes := snapshot.changes():
            _Sorter(task, reads, watcher).sort(changes, effects)


def _write_in_place(name: str, buffer: torch.Tensor, new: Any) -> None:
    if not isinstance(new, torch.Tensor) or new.shape != buffer.shape:
        raise CaptureError(f"The forward pass gives the buffer {name!r} another shape. Keep its shape fixed.")
    buffer.copy_(new.detach())


class _Sorter:
    def __init__(self, task: Task, reads: Reads, watcher: Watcher) -> None:
        self._task, self._reads, self._operands = task, reads, watcher.operands
        self._constness = Constness(task.model)

    def sort(self, changes: Mapping[Place, tuple[Any, Any]], effects: Effects) -> None:
        traced = {place: self._traced_in(new) for place, (_, new) in changes.items()}
        varying = {place for place, found in traced.items() if not all(map(self._constness.holds_for, logged(found)))}
        constant = (
            place for place, found in traced.items() if place not in varying and any(map(torch.is_tensor, found))
        )
        caching = set(map(self._reads.owner_of, constant))
        for place, (old, new) in changes.items():
            is_cache = place not in varying and self._reads.owner_of(place) in caching
            name = self._reads.name_of(place)
            if isinstance(old, torch.Tensor) and old in self._operands:
                raise CaptureError(
                    f"The forward pass uses and replaces {name}, which a graph would freeze. Keep it in a buffer of "
                    "the model."
                )
            if traced[place] and not is_cache and (is_number(old) or self._is_for_the_user(place)):
                raise CaptureError(
                    f"The forward pass changes {name} by what it computes, and a step hands no such values back to "
                    "Python. Keep it in a buffer of the model, which you register with a first value."
                )
            (effects.caches if is_cache else effects.writes).append(Write(place, self._kept(new, name, is_cache)))

    def _is_for_the_user(self, place: Place) -> bool:
        """A buffer is there to be saved, and a trainer's record to be logged."""
        loss = self._task.loss_fn
        is_trainers = isinstance(loss, MethodLoss) and place.path.startswith(f"{type(loss.owner).__name__}.")
        return is_trainers or self._reads.is_a_weight(place)

    def _is_known(self, item: Any) -> bool:
        return self._reads.path_to(item) is not None

    def _traced_in(self, item: Any) -> list[Any]:
        """Also among the attributes of a new object."""
        leaves = pytree.tree_leaves(list(item) if type(item) is Items else item, self._is_known)
        inner = [_attributes(leaf) for leaf in leaves if not self._is_known(leaf)]
        return [leaf for leaf in (*leaves, *pytree.tree_leaves(inner, self._is_known)) if _is_traced(leaf)]

    def _kept(self, item: Any, name: str, is_cache: bool) -> Any:
        """Without anything of the trace's."""

        def untied(leaf: Any) -> Any:
            if not _is_traced(leaf):
                return leaf
            with untraced():
                tensor = logged(leaf) if torch.is_tensor(leaf) else None
                return _made_up(logged(leaf)) if is_cache else Valueless.like(tensor, name)

        def kept(leaf: Any) -> Any:
            if type(leaf) is Number:
                return leaf.source
            if (path := self._reads.path_to(leaf)) is not None:
                return At(path)
            if self._traced_in(attributes := _attributes(leaf)):
                attributes.update(pytree.tree_map(untied, attributes, is_leaf=self._is_known))
            return untied(leaf)

        return Removed if item is ABSENT else map_item(item, kept, self._is_known)


def _is_traced(item: Any) -> bool:
    return issubclass(type(item), _TRACED)


def _attributes(item: Any) -> dict[str, Any]:
    is_plain_object = type(item).__dictoffset__ and not _is_traced(item) and not isinstance(item, type)
    return vars(item) if is_plain_object else {}


def _made_up(traced: Any) -> Any:
    """With the example's sizes."""
    if isinstance(traced, torch.Tensor):
        return torch.zeros((), dtype=traced.dtype).expand([_made_up(size) for size in traced.shape])
    return traced.node.hint if isinstance(traced, SYMBOLIC) else traced


def generator_states() -> dict[str, Any]:
    numpy_state: Any = np.random.get_state()
    return {"Python's or NumPy's random numbers": (random.getstate(), numpy_state[1].tobytes(), numpy_state[2:])}
