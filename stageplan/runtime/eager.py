"""What the ranks agree on after a call that has eager regions: their Python's writes, and what no row has used."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from stageplan.capture.capture import Capture
from stageplan.capture.eager.state import BufferWrite, NoValues, OwnState
from stageplan.capture.eager.trees import Leaves, Path, mapped
from stageplan.capture.state.reads import Address
from stageplan.capture.state.valueless import Valueless
from stageplan.capture.state.writes import Write, replay
from stageplan.errors import CaptureError
from stageplan.ir import Graph, Operator, Sizes, Value
from stageplan.runtime.distributed.hosts import Hosts
from stageplan.runtime.state.parameters import Parameters
from stageplan.torch_internals import own_tensors

Place = Address | BufferWrite


class _Told(NamedTuple):
    """By one rank, of one region."""

    used: set[int]
    runs: list[dict[Place, Leaves]]


class EagerEffects:
    """Of one call, from before its passes to `finish`."""

    def __init__(self, captured: Capture, parameters: Parameters, hosts: Hosts) -> None:
        self._captured, self._parameters, self._hosts = captured, parameters, hosts
        self._calls = captured.eager_calls
        self._had_gradients = {name for name, held in parameters.held.items() if held.parameter.grad is not None}
        for call in self._calls:
            call.target.used.clear()
            call.target.invocation.state.forget_runs()

    def finish(self, is_step: bool, keeps_writes: bool) -> None:
        """Every rank calls this."""
        states: list[OwnState] = [call.target.invocation.state for call in self._calls]
        own = [_Told(call.target.used, state.runs) for call, state in zip(self._calls, states)]
        by_call = list(zip(*self._hosts.gather(own)))
        if is_step:
            used = {call: set().union(*(each.used for each in told)) for call, told in zip(self._calls, by_call)}
            for name in _unreached(self._captured.graph, used) - self._had_gradients:
                if name in self._parameters.held:
                    self._parameters.held[name].parameter.grad = None

        for state, told in zip(states, by_call):
            runs = [run for each in told for run in each.runs]
            if keeps_writes and any(runs):
                self._write(state, runs, self._first_items(state, told))
            state.forget_runs()

    def _first_items(self, state: OwnState, told: Sequence[_Told]) -> dict[Place, Any]:
        """What the first rank to write to each place has put there."""
        earlier = {place for each in told[: self._hosts.rank] for run in each.runs for place in run}
        own = {place: item for place, item in state.first_run.items() if place not in earlier or self._hosts.is_fake}
        packed = {place: mapped(item, lambda _, leaf: _Sent.of(leaf)) for place, item in own.items()}
        return {place: item for each in self._hosts.gather(packed) for place, item in each.items()}

    def _write(self, state: OwnState, runs: Sequence[dict[Place, Leaves]], items: dict[Place, Any]) -> None:
        """What the pieces of the batch agree on is what one process would write. Anything else gets no values."""
        reads, writes = state.reads, []
        for place, item in items.items():
            name = place.name if isinstance(place, BufferWrite) else reads.name_of(place)
            differing = _differing([run.get(place) for run in runs])
            if isinstance(place, BufferWrite):
                self._write_buffer(state, place, item.on(self._hosts.device), bool(differing))
            elif () in differing and place.path.endswith("[:]"):
                raise CaptureError(f"An eager region adds other things to {name} for each piece of the batch. {_WHOLE}")
            else:

                def arrived(path: Path, leaf: Any, name: str = name, differing: Collection[Path] = differing) -> Any:
                    if leaf is NoValues or path in differing:
                        return Valueless.like(None, name)
                    return leaf.on(self._hosts.device) if isinstance(leaf, _Sent) else leaf

                writes.append(Write(place, arrived((), None) if () in differing else mapped(item, arrived)))
        replay(writes, reads, Sizes({}))

    @torch.no_grad()
    def _write_buffer(self, state: OwnState, place: BufferWrite, contents: torch.Tensor, differs: bool) -> None:
        if differs and not self._captured.whole_batch.may_average:
            raise CaptureError(
                f"An eager region writes other values to {place.name} for each piece of the batch. {_WHOLE}"
            )
        if place.name in self._captured.buffers_read:
            raise CaptureError(
                f"An eager region has written {place.name}, and the traced code has read the old values."
            )
        path, _, key = place.name.rpartition(".")
        table = own_tensors(state.modules[path])[1]
        table[key] = table[key].copy_(contents) if place.is_in_place else contents


_WHOLE = "So its rows interact. This call's gradients may be wrong. Plan again with Layout(dp=1, microbatches=1)."


class _Sent:
    """A tensor on its way between the hosts."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.is_cpu, self.contents = tensor.is_cpu, [tensor.to("cpu", copy=True)]

    @classmethod
    def of(cls, leaf: Any) -> Any:
        return cls(leaf) if isinstance(leaf, torch.Tensor) else leaf

    def on(self, device: torch.device) -> torch.Tensor:
        return self.contents[0] if self.is_cpu else self.contents[0].to(device)


def _differing(by_run: Sequence[Leaves | None]) -> set[Path]:
    """The paths of the leaves that are not the same in all. That is the empty one, if even their paths differ."""
    first = by_run[0]
    if first is None or any(each is None or each.keys() != first.keys() for each in by_run):
        return {()}
    return {path for path in first if any(each[path] != first[path] for each in by_run if each is not None)}


def _unreached(graph: Graph, used: dict[Operator, set[int]]) -> set[str]:
    """The trained parameters that would get no gradient in one process."""
    reached: set[Value] = set(graph.ends)
    for operator in reversed(graph.operators):
        if not reached.isdisjoint(operator.outputs) and not graph.differentiable.isdisjoint(operator.outputs):
            positions = used.get(operator, range(len(operator.inputs)))
            reached.update(map(operator.inputs.__getitem__, positions))
    return {name for name, value in graph.parameters.items() if value in graph.differentiable and value not in reached}
