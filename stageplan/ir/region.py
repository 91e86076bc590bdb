"""What the target of a region's operator tells the search and the lowering. It states its work as plain numbers."""

import abc
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

from stageplan.ir.operator import Operator
from stageplan.ir.traits import Trait
from stageplan.ir.values import Sizes, Value

CONTEXT_AXIS = "<context axis>"
"""An argument that stands for the rank's place on the context axis, as a device stands for the rank's own."""
DATA_AXIS = "<data axis>"
"""The same for its rows of the batch."""
EXPERT_AXIS = "<expert axis>"
ROUTING_TALLY = "<routing tally>"
"""The tensor in which the rank adds up how evenly its routers choose."""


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


class Kernels(NamedTuple):
    """Kernels of one kind, with the arithmetic and the memory traffic of them all."""

    launches: float = 1
    flops: float = 0
    moved_bytes: float = 0
    result: tuple[int, ...] = ()
    """The shape that each gives, if they are matrix products."""
    is_attention: bool = False


AxisName = Literal["context", "expert", "data"]


class Exchange(NamedTuple):
    """A collective on another axis than the model axis."""

    kind: str
    whole_bytes: int
    axis: AxisName = "context"
    is_overlapped: bool = False
    """Whether it runs beside the region's products."""


class Wait(NamedTuple):
    """The host waits for a result of the device's."""


Step = Kernels | Exchange | Wait


class Work(NamedTuple):
    forward: Sequence[Step]
    backward: Sequence[Step] = ()
    deferred: Sequence[Kernels] = ()
    """More of the backward, which a zero-bubble schedule can put off."""
    deferred_bytes: float = 0
    """What is kept until then."""
    saved_bytes: float = 0
    """What backward needs, besides the operator's own inputs and outputs."""
    kept_bytes: float = 0
    """What selective recomputation keeps."""
    temporary_bytes: float = 0
    is_kept_whole: bool = False
    """Whether selective recomputation repeats nothing of it. Otherwise it repeats all but the products."""


class Region(abc.ABC):
    """Subclasses are frozen dataclasses, since blocks and graphs are told apart by a target's `repr`."""

    __name__: str
    traits: ClassVar[Collection[Trait]] = ()
    dim_order: ClassVar[tuple[int, ...] | None] = None
    """In which its result lies in memory, outermost first, if that is not contiguous."""
    makes_new_gradients: ClassVar[bool] = False
    """Whether each operand's gradient is sure to have memory of its own."""

    @abc.abstractmethod
    def __call__(self, **args: Any) -> Any:
        """Takes the operator's arguments by name, and a strategy's `variant` if it has one."""

    @abc.abstractmethod
    def relations(self, operator: Operator) -> Any:
        """Its sharding rule."""

    def strategies(self, operator: Operator, ranks: int, sizes: Sizes) -> Any:
        """Those that take the place of its rule's, if any do."""
        return None

    def variants(self, operator: Operator, sizes: Sizes, heads: int) -> Sequence[str]:
        """The kernels that can run it, where the model axis splits dimension 1 of its first input so many ways."""
        return ("",)

    def saved(self, operator: Operator) -> Collection[int]:
        """Which of its inputs and then outputs it keeps for backward, by position."""
        return ()

    def divided(self, operator: Operator) -> Sequence[Value]:
        """The parameters that expert parallelism divides, if it is routed."""
        return ()

    def flops(self, site: Site) -> tuple[float, float]:
        """The model's own arithmetic in each pass, with nothing done twice."""
        return 0, 0

    def work(self, site: Site) -> Work:
        return Work(())
