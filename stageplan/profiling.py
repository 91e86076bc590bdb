"""Named ranges in a `torch.profiler` trace. While no profiler runs, they cost one look at a flag."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch.profiler import record_function

from stageplan.torch_internals import is_profiling, when_backward_ends


def named_range(name: str) -> contextlib.AbstractContextManager[Any]:
    """Compiled code has ranges of its own."""
    return record_function(name) if not torch.compiler.is_compiling() and is_profiling() else contextlib.nullcontext()


class BackwardRanges:
    """For blocks whose backwards run one after the other. Each range lasts until the next begins."""

    def __init__(self) -> None:
        self._open = contextlib.ExitStack()
        self._name: str | None = None

    def begin_at(self, outputs: Iterable[torch.Tensor], name: str) -> None:
        for output in outputs:
            if output.grad_fn:
                output.grad_fn.register_prehook(lambda _: self._begin(name))

    def _begin(self, name: str) -> None:
        if self._name is None:
            when_backward_ends(self._open.close)
        if name != self._name:
            self._open.close()
            self._open.enter_context(record_function(name))
            self._name = name
