"""What a recomputed block keeps besides its inputs: the results of the kernels behind the products of its level.

It also keeps a router's choices, since on a GPU a tie could fall the other way the second time.
"""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from stageplan.ir import Operator, Trait, aten
from stageplan.plan.recomputation import KEPT_TRAITS
from stageplan.regions.attention.kernel import attend
from stageplan.regions.experts.kernel import run_experts
from stageplan.regions.head.kernel import statistics_in_tiles
from stageplan.regions.overlap.kernel import gathered_products, scattered_product
from stageplan.regions.quantised import quantised_product
from stageplan.torch_internals import (
    FUSED_ATTENTION_KERNELS,
    GROUPED_MM,
    SCALED_MM,
    outside_selective_checkpoint,
)

_KERNELS: dict[Trait, list[Any]] = {
    Trait.MATRIX_PRODUCT: [aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default, GROUPED_MM],
    Trait.CONVOLUTION: [aten.convolution.default],
    Trait.ATTENTION: [*FUSED_ATTENTION_KERNELS, attend],
    Trait.ROUTED: [run_experts],
}
"""The traits that a level can keep, each with the kernels that its operators come down to."""
_KERNELS[Trait.PRODUCT] = [
    *itertools.chain(*_KERNELS.values()),
    SCALED_MM,
    *(statistics_in_tiles, gathered_products, scattered_product, quantised_product),
]

Contexts = tuple[AbstractContextManager[object], AbstractContextManager[object]]
"""For the forward pass, and for its recomputation."""
_NO_CONTEXTS = contextlib.nullcontext(), contextlib.nullcontext()


class Keeper:
    """For one lowered block."""

    def __init__(self, level: str, is_routed: bool) -> None:
        self._traits, self._is_routed = [Trait[name] for name in sorted(KEPT_TRAITS[level])], is_routed
        self._is_keeping = False
        self._choose: Callable[..., torch.Tensor] = _choose

    def for_one_graph(self) -> Callable[[], Contexts]:
        """In a compiled block nothing is overwritten. Its backward would choose experts again, with other rounding."""
        kernels = [kernel for trait in self._traits for kernel in _KERNELS[trait]]
        return lambda: create_selective_checkpoint_contexts([*kernels, aten.topk.default])

    def function_for(self, operator: Operator, function: Callable[..., Any]) -> Callable[..., Any]:
        """What to call in its place, under `contexts`."""
        if self._is_routed and operator.is_a("topk"):
            return self._topk
        if self._traits and operator.is_a(Trait.EAGER):
            return functools.partial(_unlogged, function)
        return functools.partial(self._keeping, function) if operator.is_a(*self._traits) else function

    def contexts(self) -> Contexts:
        """For one checkpoint."""
        choices = deque[torch.Tensor]()

        def record(*arguments: Any) -> torch.Tensor:
            choices.append(_choose(*arguments))
            return choices[-1]

        first, again = create_selective_checkpoint_contexts(self._policy) if self._traits else _NO_CONTEXTS
        if not self._is_routed:
            return first, again
        return self._choosing(record, first), self._choosing(lambda *_: choices.popleft(), again)

    def _keeping(self, product: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._is_keeping = True
        try:
            return product(*args, **kwargs)
        finally:
            self._is_keeping = False

    def _policy(self, _: object, kernel: object, *args: object, **kwargs: object) -> CheckpointPolicy:
        """Leaves out the products inside other operators. A GRU or a Function may go on to overwrite their results."""
        is_kept = self._is_keeping and kernel in _KERNELS[Trait.PRODUCT]
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    @torch.compiler.disable
    def _topk(self, scores: torch.Tensor, k: int, dim: int, *order: bool) -> tuple[torch.Tensor, torch.Tensor]:
        indices = self._choose(scores.detach(), k, dim, *order)
        return scores.gather(dim, indices), indices

    @contextlib.contextmanager
    def _choosing(self, choose: Callable[..., torch.Tensor], inner: Any) -> Iterator[None]:
        self._choose = choose
        try:
            with inner:
                yield
        finally:
            self._choose = _choose


@torch.compiler.disable
def _unlogged(function: Callable[..., Any], /, **args: Any) -> Any:
    """torch expects the same calls when it recomputes, and an eager region may find some weights already gathered."""
    with outside_selective_checkpoint():
        return function(**args)


def _choose(*arguments: Any) -> torch.Tensor:
    return torch.topk(*arguments).indices
