"""Turns the user's own calls of torch's `checkpoint` into plain calls, as a trace does. The plan chooses recomputation.

Such a call would run its function again during backward, when the model holds no weights.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch.overrides import TorchFunctionMode

from stageplan.torch_internals import is_of_a_checkpoint, replace_saving_hooks, saving_hooks


class Checkpoints(TorchFunctionMode):
    """Before each of torch's functions, it takes away the hooks with which a checkpoint would drop what is saved."""

    def __init__(self) -> None:
        super().__init__()
        self.were_met = False
        self._own: list[Any] = []

    @contextlib.contextmanager
    def ignoring(self) -> Iterator[None]:
        """All but those that have begun already."""
        self._own.append(saving_hooks())
        try:
            with self:
                yield
        finally:
            self._own.pop()

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if (hooks := saving_hooks()) != self._own[-1] and is_of_a_checkpoint(hooks):
            self.were_met = True
            replace_saving_hooks(self._own[-1])
        return func(*args, **(kwargs or {}))
