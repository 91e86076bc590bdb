"""What the ranks agree on after a call: the writes of its eager regions, and the parameters that no row has used."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from stageplan.capture.capture import Capture
from stageplan.capture.eager.state import BufferWrite, NoValues, OwnState
from stageplan.capture.state.reads import Address
from stageplan.capture.state.trees import Leaves, Path, mapped
from stageplan.capture.state.valueless import Valueless
from stageplan.capture.state.variables import is_number
from stageplan.capture.state.writes import Write, replay
from stageplan.errors import CaptureError
from stageplan.ir import Graph, Operator, Sizes, Value
from stageplan.runtime.distributed.hosts import Hosts
from stageplan.runtime.read_tracker import ReadTracker
from stageplan.torch_internals import own_tensors

Place = Address | BufferWrite
Runs = Sequence[Mapping[Place, Leaves]]

_PIN = "plan with Layout(dp=1, microbatches=1)"
_DIFFERS = f"each piece of the batch may give it another. To have the whole batch's, {_PIN}."
_HAS_ROWS = "it was computed for a piece of the batch. Return it from the model, or from loss_fn as a metric."
_INTERACT = f"So its rows interact, and this call's gradients may be wrong. Please {_PIN}."


class _Told(NamedTuple):
    """By one rank, of one region."""

    used: set[int]
    runs: Runs


@dataclasses.dataclass
class EagerEffects:
    """Of one call, from before its passes to `finish`."""

    captured: Capture
    parameters: Mapping[str, torch.Tensor]
    hosts: Hosts
    tracker: ReadTracker
    is_split: bool
    """Whether the batch has several pieces."""

    def __post_init__(self) -> None:
        self._calls = self.captured.eager_calls
        self._states: list[OwnState] = [call.target.invocation.state for call in self._calls]
        self._had_gradients = {name for name, parameter in self.parameters.items() if parameter.grad is not None}
        for call, state in zip(self._calls, self._states):
            call.target.used.clear()
            state.forget_runs()

    def finish(self, ends: Collection[Value] | None, keeps_writes: bool) -> None:
        """Every rank calls this. If there was a backward, it has started from `ends`."""
        own = [_Told(call.target.used, state.runs) for call, state in zip(self._calls, self._states)]
        by_call = list(zip(*self.hosts.gather(own, self.hosts.host))) if own else []
        if ends is not None:
            used = {call: set().union(*(each.used for each in told)) for call, told in zip(self._calls, by_call)}
            for name in _unreached(self.captured.graph, ends, used).intersection(self.parameters) - self._had_gradients:
                self.parameters[name].grad = None

        runs = [[run for each in told for run in each.runs] for told in by_call]
        if keeps_writes and any(map(any, runs)):
            self._make_writes(runs, self._first_items(by_call))
        for state in self._states:
            state.forget_runs()

    def _first_items(self, by_call: Sequence[Sequence[_Told]]) -> list[dict[Place, Any]]:
        """For each region, what the first rank to write to each place has put there."""
        own = []
        for state, told in zip(self._states, by_call):
            earlier = {place for each in told[: self.hosts.rank] for run in each.runs for place in run}
            own.append({p: mapped(item, _Sent.of) for p, item in state.first_run.items() if p not in earlier})
        return [{p: item for each in by_rank for p, item in each.items()} for by_rank in zip(*self.hosts.gather(own))]

    def _make_writes(self, runs: Sequence[Runs], items: Sequence[Mapping[Place, Any]]) -> None:
        addresses = [[place for place in each if isinstance(place, Address)] for each in items]
        counts = self._counts_of_rare_rows(addresses)
        unforeseen = []
        for state, own in zip(self._states, addresses):
            names = list(map(state.reads.name_of, own))
            unforeseen += [name for name in names if not _is_within(name, state.hidden)]
            state.hidden.update(names)
        for arguments in zip(self._states, runs, items, counts):
            self._write(*arguments)

        hosts, tracker = self.hosts, self.tracker
        if unforeseen and not all(hosts.gather(hosts.together(lambda: tracker.still_holds(self.captured)))):
            raise CaptureError(
                f"An eager region has written its {unforeseen[0].removeprefix('model.')}, which it did not when the "
                "model was captured. The traced code reads that, and may have used the old value. Return it instead."
            )

    def _counts_of_rare_rows(self, addresses: Sequence[Collection[Address]]) -> list[set[Address]]:
        """Numbers that change for this batch's values, and not for made-up ones. Pieces may agree on them by chance."""
        counts = [
            {address for address in own if address not in state.rehearsed and is_number(state.reads.ref(address).get())}
            for state, own in zip(self._states, addresses)
        ]
        if not self.is_split or not any(counts):
            return [set() for _ in counts]
        again = self.hosts.together(lambda: self.tracker.in_present_state(self.captured))
        if len(again.eager_calls) == len(self._calls) and not again.whole_batch.joined:
            for state, call in zip(self._states, again.eager_calls):
                state.rehearsed |= call.target.invocation.state.rehearsed
        return [own - state.rehearsed for state, own in zip(self._states, counts)]

    def _write(self, state: OwnState, runs: Runs, items: Mapping[Place, Any], counts: Collection[Place]) -> None:
        """What the pieces of the batch agree on is what one process would write. Anything else gets no values."""
        reads, writes = state.reads, []
        for place, item in items.items():
            differing = {()} if place in counts else _differing([run.get(place) for run in runs])
            if isinstance(place, BufferWrite):
                self._write_buffer(state, place, item.on(self.hosts.device), bool(differing))
                continue
            name = reads.name_of(place).removeprefix("model.")
            if () in differing and place.path.endswith("[:]"):
                raise CaptureError(f"An eager region adds other things to {name} for each piece. {_INTERACT}")
            old, new = reads.ref(place).get(), self._arrived(None if () in differing else item, name, differing)
            if not (isinstance(old, Valueless) and isinstance(new, Valueless)):  # or all state would be listed again
                writes.append(Write(place, new))
        replay(writes, reads, Sizes({}))

    def _arrived(self, item: Any, name: str, differing: Collection[Path]) -> Any:
        def arrived(path: Path, leaf: Any) -> Any:
            if leaf is NoValues or path in differing:
                return Valueless.like(None, f"{name} of an eager region", _HAS_ROWS if leaf is NoValues else _DIFFERS)
            return leaf.on(self.hosts.device) if isinstance(leaf, _Sent) else leaf

        return mapped(item, arrived)

    @torch.no_grad()
    def _write_buffer(self, state: OwnState, place: BufferWrite, contents: torch.Tensor, differs: bool) -> None:
        if differs and self.is_split and not self.captured.whole_batch.may_average:
            raise CaptureError(f"An eager region writes other values to {place.name} for each piece. {_INTERACT}")
        if place.name in self.captured.buffers_read:
            raise CaptureError(
                f"An eager region has written {place.name}, and the traced code has read its old values."
            )
        path, _, key = place.name.rpartition(".")
        table = own_tensors(state.modules[path])[1]
        table[key] = table[key].copy_(contents) if place.is_in_place else contents


class _Sent:
    """A tensor on its way between the hosts. It is in a list, so that `mapped` takes this for a leaf."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._is_cpu, self._contents = tensor.is_cpu, [tensor.to("cpu", copy=True)]

    @classmethod
    def of(cls, _: Path, leaf: Any) -> Any:
        return cls(leaf) if isinstance(leaf, torch.Tensor) else leaf

    def on(self, device: torch.device) -> torch.Tensor:
        return self._contents[0] if self._is_cpu else self._contents[0].to(device)


def _is_within(name: str, paths: Collection[str]) -> bool:
    return any(name == path or name.startswith((f"{path}.", f"{path}[")) for path in paths)


def _differing(by_run: Sequence[Leaves | None]) -> set[Path]:
    """The paths of the leaves that are not the same in all. That is the empty one, if even their paths differ."""
    first = by_run[0]
    if first is None or any(each is None or each.keys() != first.keys() for each in by_run):
        return {()}
    return {path for path in first if any(each[path] != first[path] for each in by_run if each is not None)}


def _unreached(graph: Graph, ends: Collection[Value], used: Mapping[Operator, Collection[int]]) -> set[str]:
    """The trained parameters that would get no gradient in one process."""
    reached: set[Value] = set(ends)
    for operator in reversed(graph.operators):
        if not reached.isdisjoint(operator.outputs) and not graph.differentiable.isdisjoint(operator.outputs):
            positions = used.get(operator, range(len(operator.inputs)))
            reached.update(map(operator.inputs.__getitem__, positions))
    return {name for name in graph.trained if graph.parameters[name] not in reached}
