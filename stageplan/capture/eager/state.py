"""What a region's Python changes besides its results: attributes, lists, globals and buffers.

One process would run it once in a call. We run it for each piece of the batch, and perhaps again for backward. So each
run's writes are undone, and every run finds the state in which the call began. `runtime/eager.py` then makes them once.
"""

import contextlib
import random
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from stageplan.capture.eager.callees import Callee, Unfit
from stageplan.capture.eager.layers.checkpoints import Checkpoints
from stageplan.capture.eager.layers.lending import Ungathered
from stageplan.capture.eager.rehearsing.sparing import made_up
from stageplan.capture.eager.weights import left_alone
from stageplan.capture.state.reads import Address, Reads, checksum, restoring
from stageplan.capture.state.refs import ABSENT
from stageplan.capture.state.trees import Leaves, leaves_of
from stageplan.capture.state.valueless import Valueless
from stageplan.capture.state.variables import At
from stageplan.capture.state.writes import Rebuilder, Removed
from stageplan.capture.task import Task
from stageplan.integrations.tracing import is_lazy_setup
from stageplan.modules import copy_attributes, restoring_dicts
from stageplan.torch_internals import (
    FLAT_WEIGHTS,
    default_generator,
    own_tensors,
    seeded_generator,
    storage_id,
    version_of,
)

_MOST_COPIED_BYTES = 2**24
"""A larger buffer, such as a quantised weight, is not copied for each run, unless the region is known to write it."""


class BufferWrite(NamedTuple):
    name: str
    is_in_place: bool


Changes = dict[Address | BufferWrite, Any]
"""What one run has put where."""


class OwnState:
    """All that one region's Python can reach."""

    def __init__(self, callee: Callee, modules: Mapping[str, nn.Module]) -> None:
        """`modules` are those whose buffers it may use, by path."""
        self._task = Task(nn.Module(), callee.target) if callee.module is None else Task(callee.module)
        self.modules = modules
        self._reads: Reads | None = None
        self._weights: list[torch.Tensor] = []
        self.is_rehearsing = True
        self.written_buffers: set[str] = set()
        self.rehearsed: set[Address] = set()
        """The places that it writes whatever the batch's values are."""
        self.hidden: set[str] = set()
        """The paths of what the traced code is known not to read after the region's call."""
        self.may_write_unseen = False
        """Whether its code has a `.data`, through which a write leaves no trace in a tensor's version."""
        self.uses_flex_attention = False
        self.checkpoints = Checkpoints()
        self.stored_weights: set[int] = set()
        """The storages of those that a rehearsal has left in an attribute, whole or as a view."""
        self.is_written_to = False
        """Whether the traced code writes in place to one of its arguments or results, later on."""
        self.follows_rows: set[Address | BufferWrite] = set()
        """The places in which a probe has found other tensors for other rows."""
        self.first_run: Changes = {}
        """Since `forget_runs`: the first that any run has written to each place, in a form that can be pickled."""
        self.runs: list[dict[Address | BufferWrite, Leaves]] = []
        """The distinct ones, with checksums in the place of tensors."""

    @property
    def reads(self) -> Reads:
        if self._reads is None or not self._reads.are_unchanged():
            self._reads = Reads(self._task)
        return self._reads

    def forget_runs(self) -> None:
        self.first_run, self.runs = {}, []

    def using(self, weights: Sequence[torch.Tensor]) -> contextlib.AbstractContextManager[None]:
        """Within `undoing`, around the part of a run that has these."""
        self._weights.extend(weights)
        return left_alone(weights, compares_values=self.may_write_unseen and not self.is_rehearsing)

    @contextlib.contextmanager
    def undoing(self, device: torch.device) -> Iterator[Changes]:
        """Around a run. What it yields is filled in afterwards."""
        reads, changes = self.reads, Changes()
        generators = reads.generator_states()
        plain = {path: (tensor, version_of(tensor)) for path, tensor in reads.plain_tensors().items()}
        with restoring(reads) as snapshot, contextlib.ExitStack() as stack:
            stack.callback(self._weights.clear)
            with self._with_copies_of_buffers(device, changes), _seeding_the_host(device):
                yield changes
            changes |= {address: new for address, (_, new) in snapshot.changes().items()}
            weights = list(self._weights)
        storages = set(map(storage_id, weights))
        for place, item in list(changes.items()):
            leaves, key = leaves_of(item).values(), getattr(place, "key", ())
            own = [leaf for leaf in leaves if _refers_to(storages, leaf)]
            if self.is_rehearsing and FLAT_WEIGHTS not in key:
                self.stored_weights.update(storage_id(leaf) for leaf in own if isinstance(leaf, torch.Tensor))
            if own or is_lazy_setup(key, item):
                del changes[place]  # the next run makes it again
            elif any(callable(leaf) and reads.path_to(leaf) is None for leaf in leaves):
                raise Unfit(f"it leaves a new hook, function or module in {_name_of(place, reads)}.")

        if drawn := [name for name, state in reads.generator_states().items() if state != generators[name]]:
            raise Unfit(f"it draws from {drawn[0]}, which cannot be repeated. Use a default generator, or a number.")
        if written := [path for path, (tensor, version) in plain.items() if version_of(tensor) != version]:
            raise Unfit(f"it changes {written[0]} in place. Register that tensor as a buffer of the model.")
        if not self.is_rehearsing:
            self._note(changes, reads)

    @contextlib.contextmanager
    def _with_copies_of_buffers(self, device: torch.device, changes: Changes) -> Iterator[None]:
        tables = {path: table for path, module in self.modules.items() if (table := own_tensors(module)[1])}
        slots = {(path, key): f"{path}.{key}".lstrip(".") for path, table in tables.items() for key in table}
        before, copies = {}, dict[torch.Tensor, tuple[torch.Tensor, torch.Tensor, int]]()
        with restoring_dicts(tables.values()):
            for (path, key), name in slots.items():
                if (buffer := tables[path][key]) is not None:
                    if buffer not in copies:
                        old = (made_up(buffer.shape, buffer.dtype) if buffer.is_meta else buffer).to(device)
                        is_copied = (
                            buffer.nbytes <= _MOST_COPIED_BYTES or name in self.written_buffers or self.is_rehearsing
                        )
                        own = old.clone() if is_copied else old
                        copy_attributes(buffer, own)
                        copies[buffer] = old, own, version_of(own)
                    before[path, key], tables[path][key] = copies[buffer], copies[buffer][1]
            yield

            for path, key in ((path, key) for path, table in tables.items() for key in table):
                name, new = f"{path}.{key}".lstrip("."), tables[path][key]
                old, own, version = before.get((path, key), (None, None, 0))
                if new is own and (new is None or (new is old and version_of(new) == version)):
                    continue
                if new is None or old is None or new.shape != old.shape or new is old:
                    raise Unfit(
                        f"it adds, removes or reshapes the buffer {name}, or writes it in place though it is large."
                    )
                if not torch.equal(new, old):  # a batch norm's writes leave no trace in the version
                    self.written_buffers.add(name)
                    changes[BufferWrite(name, new is own)] = new.detach()

    def _note(self, changes: Changes, reads: Reads) -> None:
        run = {}
        for place, item in changes.items():
            portable = _portable(Removed if item is ABSENT else item, reads, place in self.follows_rows)
            self.first_run.setdefault(place, portable)
            run[place] = {path: _digest(leaf) for path, leaf in leaves_of(portable).items()}
        if run not in self.runs:
            self.runs.append(run)


class NoValues:
    """Where a `Valueless` is to be put."""


def _refers_to(weights: Collection[int], leaf: object) -> bool:
    """As a recurrent layer's list of its weights does. It makes that again when it finds other ones."""
    leaf = leaf() if isinstance(leaf, weakref.ref) else leaf
    if isinstance(leaf, Ungathered):
        return True
    return isinstance(leaf, torch.Tensor) and not isinstance(leaf, Valueless) and storage_id(leaf) in weights


def _name_of(place: Address | BufferWrite, reads: Reads) -> str:
    return place.name if isinstance(place, BufferWrite) else reads.name_of(place)


def _portable(item: Any, reads: Reads, follows_rows: bool) -> Any:
    def untied(leaf: Any) -> Any:
        if (path := reads.path_to(leaf)) is not None:
            return At(path)
        if isinstance(leaf, torch.Tensor) and (follows_rows or isinstance(leaf, Valueless) or leaf.requires_grad):
            return NoValues
        return leaf

    return Rebuilder(untied, lambda each: reads.path_to(each) is not None)(item)


def _digest(leaf: object) -> object:
    if isinstance(leaf, torch.Tensor):
        return tuple(leaf.shape), checksum(leaf)
    return leaf.tobytes() if isinstance(leaf, np.ndarray) else repr(leaf)


@contextlib.contextmanager
def _seeding_the_host(device: torch.device) -> Iterator[None]:
    """As the device's generator has been seeded. So recomputation, and the ranks that share a piece, draw alike."""
    seed, states = default_generator(device).initial_seed(), (random.getstate(), np.random.get_state())
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, states[0])
        stack.callback(np.random.set_state, states[1])
        random.seed(seed)
        np.random.seed(seed % 2**32)
        if device.type != "cpu":
            stack.enter_context(seeded_generator(torch.device("cpu"))).manual_seed(seed)
        yield
    if default_generator(device).initial_seed() != seed:
        raise Unfit("it seeds torch's random numbers, which the rest of the model would not notice.")
