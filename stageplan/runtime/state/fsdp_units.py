"""The modules that FSDP wraps. They hold parameters and no code: each call is handed the block to run."""

from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from stageplan.lower.stage import BlockFunction, Tensors
from stageplan.torch_internals import not_a_view, storage_id


def fsdp(module: nn.Module) -> FSDPModule:
    """`fully_shard` has changed the module's class, which a type checker cannot know."""
    return cast(FSDPModule, module)


class FsdpUnit(nn.Module):
    """Parameters that FSDP gathers together. It knows nothing of graphs, so all of a model's graphs share it."""

    def __init__(self, parameters: Mapping[str, nn.Parameter]) -> None:
        super().__init__()
        self.attributes = {name: f"p{at}" for at, name in enumerate(parameters)}
        for name, attribute in self.attributes.items():
            self.register_parameter(attribute, parameters[name])

    def forward(self, body: BlockFunction, *inputs: torch.Tensor) -> Tensors:
        own = ((name, getattr(self, attribute)) for name, attribute in self.attributes.items())
        gathered = {name: p.to_local() if isinstance(p, DTensor) else p for name, p in own}
        outputs = body(gathered, *inputs)
        # FSDP frees the gathered parameters, and with them any output that is a view of one.
        freed = set(map(storage_id, gathered.values()))
        return tuple(output.clone() if storage_id(output) in freed else not_a_view(output) for output in outputs)


class FsdpRoot(nn.Module):
    """The root of a rank's FSDP units, inside which each forward pass runs."""

    def __init__(self, units: Sequence[FsdpUnit]) -> None:
        super().__init__()
        self.units = nn.ModuleList(units)

    def forward(self, body: BlockFunction, *received: torch.Tensor) -> Tensors:
        return tuple(map(not_a_view, body(*received)))  # FSDP warns of views, lest they be written in place
