"""What a call has read of the model besides its weights. The user may change that before the backward."""

import contextlib
from collections.abc import Iterator

import torch

from stageplan.capture.state.reads import Snapshot
from stageplan.errors import InputError
from stageplan.ir import Value
from stageplan.modules import holding
from stageplan.runtime.lowered import LoweredProgram
from stageplan.torch_internals import version_of

_MOST_COPIED_BYTES = 2**24
"""A larger tensor must stay as it is, as if autograd had saved it."""


class Moment:
    def __init__(self, lowered: LoweredProgram) -> None:
        """Before the forward pass."""
        captured, self._model = lowered.program.capture, lowered.tracker.task.model
        graph, self._versions = captured.graph, list[tuple[torch.Tensor, int]]()
        written = {graph.buffers[name] for name in (*graph.updates, *captured.whole_batch.tallied)}
        read = [*map(graph.buffers.__getitem__, captured.buffers_read), *captured.sources]
        self.held: dict[Value, torch.Tensor] = {
            value: self._kept(lowered.held_on_device(value), value in written) for value in {*read, *written}
        }
        """For the graph."""
        # Eager regions read the model itself.
        self._snapshot = Snapshot(lowered.tracker.reads) if captured.eager_calls else None
        self._buffers = {name: self._kept(each) for name, each in self._model.named_buffers()} if self._snapshot else {}

    def _kept(self, tensor: torch.Tensor, is_written: bool = False) -> torch.Tensor:
        if is_written or tensor.nbytes <= _MOST_COPIED_BYTES:
            return tensor.clone()
        self._versions.append((tensor, version_of(tensor)))
        return tensor

    def check(self) -> None:
        if any(version_of(tensor) != version for tensor, version in self._versions):
            raise InputError("A large buffer was changed in place between a call and its backward. Assign a new one.")

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._snapshot:
                stack.enter_context(self._snapshot.rewound())
                copies = {buffer: self._buffers[name] for name, buffer in self._model.named_buffers()}
                stack.enter_context(holding(self._model, copies))
            yield
