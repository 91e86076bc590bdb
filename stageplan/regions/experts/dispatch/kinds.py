"""The variants of the experts' operator, each of which is a kind of dispatch."""

from dataclasses import dataclass, field
from typing import NamedTuple

from stageplan.sharding.collectives import Axis


class Variant(NamedTuple):
    waves: int
    is_by_node: bool


VARIANTS = {
    "": Variant(1, False),
    "overlapped dispatch": Variant(2, False),
    "dispatch in 4 waves": Variant(4, False),
    "dispatch by node": Variant(1, True),
    **{f"dispatch by node in {waves} waves": Variant(waves, True) for waves in (2, 4, 8)},
}


@dataclass(frozen=True)
class ExpertAxis(Axis):
    """It is `across` nodes times `within` one."""

    across: Axis = field(default_factory=Axis)
    within: Axis = field(default_factory=Axis)
