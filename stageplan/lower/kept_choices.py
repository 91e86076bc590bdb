"""Lets recomputation repeat a router's choices. On a GPU, a tie could fall the other way the second time."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

from stageplan.lower.selective_recompute import Contexts


class KeptChoices:
    def __init__(self) -> None:
        self._choose: Callable[..., torch.Tensor] = _choose

    @torch.compiler.disable
    def topk(self, scores: torch.Tensor, k: int, dim: int, *order: bool) -> tuple[torch.Tensor, torch.Tensor]:
        indices = self._choose(scores.detach(), k, dim, *order)
        return scores.gather(dim, indices), indices

    def around(self, inner: Callable[[], Contexts] | None) -> Contexts:
        """For one checkpoint, whose own contexts are `inner`."""
        kept = deque[torch.Tensor]()

        def record(*arguments: Any) -> torch.Tensor:
            kept.append(_choose(*arguments))
            return kept[-1]

        first, again = inner() if inner else (contextlib.nullcontext(), contextlib.nullcontext())
        return self._using(record, first), self._using(lambda *_: kept.popleft(), again)

    @contextlib.contextmanager
    def _using(self, choose: Callable[..., torch.Tensor], inner: Any) -> Iterator[None]:
        self._choose = choose
        try:
            with inner:
                yield
        finally:
            self._choose = _choose


def _choose(*arguments: Any) -> torch.Tensor:
    return torch.topk(*arguments).indices
