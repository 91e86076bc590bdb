"""What the guard knows of a DTensor: which parameters it comes from, and how it lies on the ranks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from stageplan.passes.fused_projections import FusedOrder

_LINEAGE = "stageplan_lineage"


class Lineage(NamedTuple):
    parameters: frozenset[str] = frozenset()
    """The names of those whose values, gradients or optimizer's state went into it."""
    order: FusedOrder | None = None
    """How its features are held, if not in the model's own order."""
    is_gathered_copy: bool = False
    """In one process it would be a view, but here its source had to be gathered first."""


def lineage_of(tensor: torch.Tensor) -> Lineage:
    return vars(tensor).get(_LINEAGE) or Lineage()


def set_lineage(tensor: torch.Tensor, lineage: Lineage) -> None:
    vars(tensor)[_LINEAGE] = lineage


def is_split(tensor: DTensor, dim: int | None = None) -> bool:
    """Along any dimension, or along that one."""
    return _has_placement(tensor, lambda each: hasattr(each, "dim") and dim in (None, each.dim))


def is_split_twice(tensor: DTensor) -> bool:
    """Along one dimension, as by tensor parallelism and then by FSDP. torch 2.11 cannot slice that dimension."""
    dims = [each.dim for each in tensor.placements if hasattr(each, "dim")]
    return len(set(dims)) < len(dims)


def is_partial(tensor: DTensor) -> bool:
    return _has_placement(tensor, lambda each: each.is_partial())


def _has_placement(tensor: DTensor, is_wanted: Callable[[Any], bool]) -> bool:
    return any(is_wanted(each) and ranks > 1 for each, ranks in zip(tensor.placements, tensor.device_mesh.shape))
