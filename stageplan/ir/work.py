"""What an operator does on one rank, as plain numbers. `cost/pricing.py` turns them into seconds."""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

import torch

from stageplan.ir.operator import Operator
from stageplan.ir.values import Sizes

AxisName = Literal["model", "context", "expert", "expert, across nodes", "expert, within a node", "data"]


class Site(NamedTuple):
    """One rank's share of a region, under one strategy."""

    operator: Operator
    sizes: Sizes
    shapes: Mapping[str, tuple[int, ...]]
    """Of the operands, by name."""
    trained: Collection[str]
    """The operands that get a gradient."""
    variant: str = ""
    on_cpu: bool = False
    is_compiled: bool = False
    has_grouped_kernel: bool = False
    expert_nodes: int = 1


class Kernels(NamedTuple):
    """Kernels of one kind, with the arithmetic and the memory traffic of them all."""

    launches: float = 1
    flops: float = 0
    moved_bytes: float = 0
    result: tuple[int, ...] = ()
    """The shape that each gives, if they are matrix products: any batch, and then rows × columns."""
    attention: Literal["plain", "masked"] | None = None
    """Which of a device's rates for attention they reach, if not that of matrix products."""
    speedup: float = 1
    """Over the device's rate for their operands' dtype, as in float8."""


class Exchange(NamedTuple):
    """A collective."""

    kind: str
    whole_bytes: int
    axis: AxisName = "context"
    is_overlapped: bool | None = None
    """Of one that is issued as a `Pending`: whether it runs beside the operator's products."""
    is_in_the_pause: bool = False
    """Whether it runs beside `Work.beside`."""


class Wait(NamedTuple):
    """The host waits for a result of the device's."""


WorkItem = Kernels | Exchange | Wait


class Work(NamedTuple):
    forward: Sequence[WorkItem] = ()
    backward: Sequence[WorkItem] = ()
    deferred: Sequence[Kernels] = ()
    """More of the backward, which a zero-bubble schedule can put off."""
    deferred_bytes: float = 0
    """What is kept until then."""
    saved_bytes: float = 0
    """What backward needs, besides the operator's own inputs and outputs."""
    kept_bytes: float = 0
    """What a recomputed block holds on to, at a level that keeps this operator."""
    temporary_bytes: float = 0
    is_kept_whole: bool = False
    """Whether such a level repeats nothing of it. Otherwise it repeats all but the kernels that have arithmetic."""
    dispatches: tuple[int, int] | None = None
    """The operators that the host issues in forward and in backward, unless that is one for each launch."""
    dtype: torch.dtype | None = None
    """Of its arithmetic, unless that is its first operand's."""
    beside: Sequence[Kernels] = ()
    """Other operators', which run in a pause of each of its passes, unless a recomputation keeps it."""
