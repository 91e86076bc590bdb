"""What the target of a region's operator tells the search and the lowering. It states its work as plain numbers."""

import abc
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

from stageplan.ir.operator import Operator
from stageplan.ir.traits import Trait
from stageplan.ir.values import Sizes, Value
from stageplan.ir.work import Site, Work

CONTEXT_AXIS = "<context axis>"
"""An argument that stands for the rank's place on the context axis, as a device stands for the rank's own."""
DATA_AXIS = "<data axis>"
"""The same for its rows of the batch. A region whose argument `rows` is None mixes rows, until it is given this."""
EXPERT_AXIS, MODEL_AXIS = "<expert axis>", "<model axis>"
ROUTING_TALLY = "<routing tally>"
"""The tensor in which the rank adds up how evenly its routers choose."""


class Region(abc.ABC):
    """Subclasses are frozen dataclasses, since blocks and graphs are told apart by a target's `repr`."""

    __name__: str
    traits: ClassVar[Collection[Trait]] = ()
    dim_order: ClassVar[tuple[int, ...] | None] = None
    """In which its result lies in memory, outermost first, if that is not contiguous."""
    makes_new_gradients: ClassVar[bool] = False
    """Whether each operand's gradient is sure to have memory of its own."""
    takes_all_rows: ClassVar[bool] = False
    """Whether it can run on the whole batch, where rows interact. Otherwise its kernel is made for a rank's own."""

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

    def lent(self, operator: Operator) -> Sequence[Sequence[Value]]:
        """The parameters that it can gather itself under ZeRO-3, one layer's after another's."""
        return ()

    def flops(self, site: Site) -> tuple[float, float]:
        """The model's own arithmetic in each pass, with nothing done twice."""
        return 0, 0

    def work(self, site: Site) -> Work:
        return Work()
