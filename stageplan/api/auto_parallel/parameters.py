"""Gathers a block's parameters when it runs, and again for its backward, so that none stays gathered between.

This uses DTensor's `redistribute` and not FSDP, since the parameters must load and empty like any module's.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from stageplan.api.auto_parallel.axes import Axes
from stageplan.capture.eager.layers.lending import Loan
from stageplan.capture.task import Task
from stageplan.errors import InputError
from stageplan.lower.stage import BlockFunction, Tensors
from stageplan.sharding.collectives import Conversion
from stageplan.sharding.types import INVARIANT, ShardType
from stageplan.torch_internals import storage_id, version_of


class DTensorParameters:
    def __init__(self, task: Task, axes: Axes, parameters: Mapping[str, Any], types: Mapping[str, ShardType]) -> None:
        self._task, self._axes, self._parameters, self._types = task, axes, parameters, types
        self._gathered: dict[int, str] = {}

    def _gather(self, name: str) -> torch.Tensor:
        parameter = self._parameters[name]
        dtypes = {
            "forward_dtype": self._task.compute_dtype(parameter),
            "backward_dtype": self._task.gradient_dtype(parameter),
        }
        gathered = self._axes.for_block(parameter, False, self._types[name], **dtypes).contiguous()
        if self._types[name] == INVARIANT and self._axes.model.ranks > 1 and gathered.requires_grad:
            return Conversion(lambda weight: weight.view_as(weight), self._of_first_rank)(gathered)
        return gathered

    def _of_first_rank(self, gradient: torch.Tensor) -> torch.Tensor:
        """CUDA's kernels do not repeat bit for bit, so the model axis's copies would drift apart (pytorch#160169)."""
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        dist.broadcast(gradient, group=self._axes.model.group, group_src=0)
        return gradient

    def loans(self, names: Sequence[str]) -> Mapping[str, Loan]:
        return {}

    def with_gathered(self, names: Sequence[str], body: BlockFunction, *inputs: torch.Tensor) -> Tensors:
        tensors = {name: self._gather(name) for name in names}
        # Every rank must gather again alike, so this goes by the placement and not by its own shard's size.
        larger = {
            storage_id(tensor): name
            for name, tensor in tensors.items()
            if any(self._parameters[name].placements[dim].is_shard() for dim in self._axes.data_dims)
            and self._axes.data.ranks > 1
        }
        self._gathered |= larger
        with torch.autograd.graph.saved_tensors_hooks(self._pack, lambda unpack: unpack()):
            outputs = body(tensors, *inputs)
        for storage in larger:
            del self._gathered[storage]
        return outputs

    def _pack(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        name, view = self._gathered.get(storage_id(tensor)), (tensor.shape, tensor.stride(), tensor.storage_offset())
        kept = tensor.detach() if name is None else self._parameters[name]
        version = version_of(kept)

        @torch.no_grad()
        def unpack() -> torch.Tensor:
            if version_of(kept) != version:  # autograd does not look at this for a tensor that a hook has packed
                raise InputError("A tensor that backward needs was changed in place after the forward pass. Clone it.")
            return kept if name is None else self._gather(name).as_strided(*view)

        return unpack
