"""Measures the peak bytes of a rank's tensors."""

import weakref
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from stageplan.cluster.detect import uses_gpus
from stageplan.torch_internals import TorchDispatchMode, pytree, run_own_kernel


class PeakMemory(TorchDispatchMode):
    """On a GPU this asks the allocator. On a CPU it follows the memory behind every tensor that an operator touches."""

    def __init__(self) -> None:
        super().__init__()
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._is_gpu, self.peak = uses_gpus(), 0

    def __enter__(self) -> "PeakMemory":
        if self._is_gpu:
            torch.cuda.reset_peak_memory_stats()
        else:
            super().__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        if self._is_gpu:
            self.peak = torch.cuda.max_memory_allocated()
        else:
            super().__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back here with the local tensors
        if func.namespace == "stageplan":
            super().__enter__()
            try:
                return run_own_kernel(func, *args, **(kwargs or {}))
            finally:
                super().__exit__(None, None, None)
        result = func(*args, **(kwargs or {}))
        for tensor in pytree.tree_leaves((args, result)):
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta:
                self._storages.add(tensor.untyped_storage())
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._storages))
        return result
