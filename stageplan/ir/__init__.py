"""The graph of operators that every later step reads, and its blocks."""

from stageplan.ir.blocks import Block
from stageplan.ir.builder import Builder
from stageplan.ir.graph import Graph
from stageplan.ir.operator import Operator, aten
from stageplan.ir.outputs import Output, Role
from stageplan.ir.region import Region
from stageplan.ir.traits import Trait
from stageplan.ir.values import ROWS, Size, Sizes, Value

__all__ = [
    "ROWS",
    "Block",
    "Builder",
    "Graph",
    "Operator",
    "Output",
    "Region",
    "Role",
    "Size",
    "Sizes",
    "Trait",
    "Value",
    "aten",
]
