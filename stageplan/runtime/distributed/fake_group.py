"""The other stages of a pipeline, for a rank that runs alone on a fake process group."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from stageplan.torch_internals import PythonProcessGroup

_BACKEND = "stageplan_fake_pipeline"


class _Done(dist.Work):
    def wait(self, timeout: object = None) -> bool:
        return True


class _FakePipelineGroup(PythonProcessGroup):
    """Answers with ones: a yes where torch's pipelining asks a stage's neighbours, and a valid index too."""

    def send(self, tensors: Sequence[torch.Tensor], peer: int, tag: int) -> dist.Work:
        return _Done()

    def recv(self, tensors: Sequence[torch.Tensor], peer: int, tag: int) -> dist.Work:
        for tensor in tensors:
            tensor.detach().fill_(1)
        return _Done()

    def allreduce(self, tensors: object, options: object = None) -> dist.Work:  # type: ignore[override]
        return _Done()

    def broadcast(self, tensors: object, options: object = None) -> dist.Work:  # type: ignore[override]
        return _Done()

    def getBackendName(self) -> str:
        return _BACKEND

    @property
    def group_name(self) -> Any:
        """torch 2.16 sorts its transfers by this, and keeps the name only in a backend written in C++."""
        return _BACKEND


def fake_pipeline_group(ranks: Sequence[int]) -> dist.ProcessGroup:
    def create(store: dist.Store, rank: int, size: int, timeout: object) -> _FakePipelineGroup:
        return _FakePipelineGroup(rank, size)  # type: ignore[call-arg]

    dist.Backend.register_backend(_BACKEND, create, devices=["cpu", "cuda"])
    return dist.new_group(list(ranks), backend=_BACKEND)
