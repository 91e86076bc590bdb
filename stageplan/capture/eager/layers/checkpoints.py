"""Turns the user's own calls of torch's `checkpoint` into plain calls, as a trace does. The plan chooses recomputation.

Such a call would run its function again during backward, when the model holds no weights.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from stageplan.capture.eager.callees import Unfit
from stageplan.torch_internals import is_of_a_checkpoint, replace_saving_hooks, saving_hooks, version_of


class _Scope(NamedTuple):
    hooks: Any
    """Those that were in force at its start."""
    saved: list[tuple[torch.Tensor, int]]
    """With their versions, which autograd does not check under hooks."""


class Checkpoints(TorchFunctionMode):
    """Before each of torch's functions, it takes away the hooks with which a checkpoint would drop what is saved."""

    def __init__(self) -> None:
        super().__init__()
        self.are_expected = False
        self._scopes: list[_Scope] = []

    @contextlib.contextmanager
    def ignoring(self) -> Iterator[None]:
        """All but those that have begun already."""
        self._scopes.append(scope := _Scope(saving_hooks(), []))
        try:
            with self:
                yield
            if any(version_of(tensor) != version for tensor, version in scope.saved):
                raise Unfit("it writes in place to a tensor that is needed for the backward of a checkpoint.")
        finally:
            self._scopes.pop().saved.clear()

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        scope = self._scopes[-1]
        if (hooks := saving_hooks()) != scope.hooks and is_of_a_checkpoint(hooks):
            self.are_expected = True
            pack, unpack = scope.hooks or (torch.Tensor.detach, lambda tensor: tensor)

            def noting(tensor: torch.Tensor) -> Any:
                scope.saved.append((tensor, version_of(tensor)))
                return pack(tensor)

            replace_saving_hooks(noting, unpack)
        return func(*args, **(kwargs or {}))
