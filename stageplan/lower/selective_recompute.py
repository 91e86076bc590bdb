"""What a recomputed block keeps besides its inputs: the results of the kernels behind the products of its level."""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from stageplan.ir import Trait, aten
from stageplan.plan.recomputation import KEPT_TRAITS
from stageplan.regions.attention.kernel import attend
from stageplan.regions.experts.kernel import run_experts
from stageplan.regions.head.kernel import statistics_in_tiles
from stageplan.torch_internals import FUSED_ATTENTION_KERNELS, GROUPED_MM, overload_of

_KERNELS: dict[Trait, list[Any]] = {
    Trait.MATRIX_PRODUCT: [aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default, GROUPED_MM],
    Trait.CONVOLUTION: [aten.convolution.default],
    Trait.ATTENTION: [*FUSED_ATTENTION_KERNELS, overload_of(attend)],
    Trait.ROUTED: [overload_of(run_experts)],
}
"""The traits that a level can keep, each with the kernels that its operators come down to."""
_KERNELS[Trait.PRODUCT] = [*itertools.chain(*_KERNELS.values()), overload_of(statistics_in_tiles)]

Contexts = tuple[AbstractContextManager[object], AbstractContextManager[object]]
"""For the forward pass, and for its recomputation."""


class SelectiveCheckpoint:
    def __init__(self, level: str) -> None:
        self.traits = [Trait[name] for name in sorted(KEPT_TRAITS[level])]
        self._kernels = [kernel for trait in self.traits for kernel in _KERNELS[trait]]
        self._is_keeping = False

    def for_one_graph(self) -> Callable[[], Contexts]:
        """In a compiled block nothing is overwritten. Its backward would choose experts again, with other rounding."""
        return lambda: create_selective_checkpoint_contexts([*self._kernels, aten.topk.default])

    def keeping(self, product: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs an operator that has one of the traits."""
        self._is_keeping = True
        try:
            return product(*args, **kwargs)
        finally:
            self._is_keeping = False

    def contexts(self) -> Contexts:
        return create_selective_checkpoint_contexts(self._policy)

    def _policy(self, _: object, kernel: object, *args: object, **kwargs: object) -> CheckpointPolicy:
        """Leaves out the products inside other operators. A GRU or a Function may go on to overwrite their results."""
        is_kept = self._is_keeping and kernel in _KERNELS[Trait.PRODUCT]
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE
