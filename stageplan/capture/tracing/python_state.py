"""Finds what a traced forward pass changes outside its tensors, and makes writes of that."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from stageplan.capture.guards import SYMBOLIC
from stageplan.capture.state.reads import Address, Reads, restoring
from stageplan.capture.state.refs import ABSENT
from stageplan.capture.state.valueless import Valueless
from stageplan.capture.state.variables import At, Number, StandIns
from stageplan.capture.state.writes import Rebuilder, Removed, Write
from stageplan.capture.task import MethodLoss, Task
from stageplan.capture.tracing.call_log import Answer, logged
from stageplan.capture.tracing.constness import Constness, Recipe
from stageplan.errors import CaptureError
from stageplan.limits import MOST_COMPARED_BYTES
from stageplan.torch_internals import FakeTensor, own_tensors, untraced

_TRACED = (FakeTensor, Answer, *SYMBOLIC)


class Constant(NamedTuple):
    """Stored tensors that follow from sizes, and so may be a cache."""

    recipe: Recipe
    made_up: Collection[torch.Tensor]
    """What stands for them in a second trace. None does for a buffer or a parameter, which always counts as used."""

    def is_among(self, operands: Collection[torch.Tensor]) -> bool:
        return not self.made_up or any(tensor in operands for tensor in self.made_up)


@dataclass
class Effects:
    operands: set[torch.Tensor] = field(default_factory=set)
    """The tensors that the forward pass has computed with."""
    writes: list[Write] = field(default_factory=list)
    """They may still hold symbolic sizes."""
    constants: dict[Address, Constant] = field(default_factory=dict)
    made_up: list[Write] = field(default_factory=list)
    """The writes that follow from sizes alone, with the example's sizes and with zeros in their tensors."""


@contextlib.contextmanager
def keeping_state(task: Task, reads: Reads, stand_ins: StandIns) -> Iterator[Effects]:
    """Around a traced forward pass. Afterwards all is as before, and what it yields has been filled in."""
    effects, generators = Effects(), reads.generator_states()
    buffers = [(own_tensors(module)[1], dict(own_tensors(module)[1])) for module in task.model.modules()]
    with_gradients = torch.is_grad_enabled()
    with restoring(reads) as snapshot:
        yield effects
        if drawn := [name for name, state in reads.generator_states().items() if state != generators[name]]:
            raise CaptureError(
                f"The forward pass draws from {drawn[0]}, which a graph would freeze. Draw with torch, or outside the "
                "model."
            )
        for table, old in buffers:
            for name, buffer in old.items():
                if buffer is not None and table.get(name) is not buffer:
                    _write_in_place(name, buffer, table.get(name))
                    table[name] = buffer
        appended = {Address(path): (ABSENT, items) for path, items in stand_ins.appended.items()}
        if changes := {**snapshot.changes(), **appended}:
            _Sorter(task, reads, Constness(task.model, with_gradients), effects).sort(changes)


def _write_in_place(name: str, buffer: torch.Tensor, new: Any) -> None:
    if not isinstance(new, torch.Tensor) or new.shape != buffer.shape:
        raise CaptureError(f"The forward pass gives the buffer {name!r} another shape. Keep its shape fixed.")
    buffer.copy_(new.detach())


class _Sorter:
    def __init__(self, task: Task, reads: Reads, constness: Constness, effects: Effects) -> None:
        self._task, self._reads, self._constness, self._effects = task, reads, constness, effects
        self._name = ""
        """Of what is being written."""

    def sort(self, changes: Mapping[Address, tuple[Any, Any]]) -> None:
        kept, made_up = self._rebuilder(self._without_values), self._rebuilder(_made_up)
        for address, (old, new) in changes.items():
            if isinstance(new, FakeTensor) and self._constness.is_cast_of(new, old):
                continue  # as in `self.weights = self.weights.to(x)`, which the graph repeats in each call
            self._name = self._reads.name_of(address)
            new = Removed if new is ABSENT else new
            traced = self._leaves(new, _TRACED)
            tensors = [each for each in traced if torch.is_tensor(each)]
            reads_contents = any(not each.node.has_hint() for each in traced if isinstance(each, SYMBOLIC))
            recipe = None if reads_contents else self._constness.recipe_of(tensors)
            self._check(address, old, is_constant=recipe is not None)
            self._effects.writes.append(Write(address, kept(new)))
            if recipe is not None:
                write = Write(address, made_up(new))
                self._effects.made_up.append(write)
                if tensors:
                    is_weight = self._reads.is_a_weight(address) or all(map(self._constness.is_parameter, tensors))
                    stand_ins = () if is_weight else self._leaves(write.item, (torch.Tensor,))
                    self._effects.constants[address] = Constant(recipe, stand_ins)
        if owners := set(map(self._reads.owner_of, self._effects.constants)):
            self._effects.made_up = [w for w in self._effects.made_up if self._reads.owner_of(w.address) in owners]

    def _check(self, address: Address, old: Any, is_constant: bool) -> None:
        """A buffer is there to be saved, and a trainer's record to be logged, so neither may lack its values."""
        if isinstance(old, torch.Tensor) and old in self._effects.operands and not isinstance(old, Valueless):
            raise CaptureError(
                f"The forward pass uses and replaces {self._name}, which a graph would freeze. Keep it in a buffer of "
                "the model."
            )
        loss = self._task.loss_fn
        is_trainers = isinstance(loss, MethodLoss) and address.path.startswith(f"{type(loss.owner).__name__}.")
        if not is_constant and (is_trainers or self._reads.is_a_weight(address)):
            raise CaptureError(
                f"The forward pass changes {self._name} by what it computes, and a step hands no such values back to "
                "Python. Keep it in a buffer of the model, which you register with a first value."
            )

    def _is_known(self, item: Any) -> bool:
        return self._reads.path_to(item) is not None

    def _leaves(self, item: Any, kinds: tuple[type, ...]) -> list[Any]:
        """The new ones of these kinds."""
        found: list[Any] = []
        Rebuilder(lambda leaf: found.append(leaf) or leaf, self._is_known)(item)  # type: ignore[func-returns-value]
        return [logged(leaf) for leaf in found if issubclass(type(leaf), kinds) and not self._is_known(leaf)]

    def _rebuilder(self, for_traced: Callable[[Any], Any]) -> Rebuilder:
        """Its results refer to nothing that is the trace's, or that another call would find elsewhere."""

        def untied(leaf: Any) -> Any:
            if type(leaf) is Number:
                return leaf.source
            if (path := self._reads.path_to(leaf)) is not None:
                return At(path)
            with untraced():
                return for_traced(logged(leaf)) if issubclass(type(leaf), _TRACED) else leaf

        return Rebuilder(untied, self._is_known)

    def _without_values(self, traced: Any) -> Any:
        if isinstance(traced, torch.Tensor):
            return Valueless.like(traced, self._name)
        return traced if traced.node.has_hint() else Valueless.like(None, self._name)


def _made_up(traced: Any) -> Any:
    if isinstance(traced, torch.Tensor):
        shape = [_made_up(size) for size in traced.shape]
        is_small = math.prod(shape) * traced.dtype.itemsize <= MOST_COMPARED_BYTES
        return torch.zeros(shape if is_small else (), dtype=traced.dtype, device="cpu").expand(shape)
    return traced.node.hint if isinstance(traced, SYMBOLIC) else traced
