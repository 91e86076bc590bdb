"""Finds the fastest pipeline × FSDP × tensor-parallel plan for an unmodified PyTorch model, and trains with it."""

from stageplan.cluster.cluster import Cluster
from stageplan.entry import parallelize
from stageplan.errors import (
    CaptureError,
    InputError,
    LayoutError,
    NoPlanFits,
    PlanMismatch,
    RankFailure,
    StageplanError,
)
from stageplan.model import ParallelModel
from stageplan.plan.layout import Layout
from stageplan.plan.plan import Plan
from stageplan.planner import Planner

__all__ = [
    "CaptureError",
    "Cluster",
    "InputError",
    "Layout",
    "LayoutError",
    "NoPlanFits",
    "ParallelModel",
    "Plan",
    "PlanMismatch",
    "Planner",
    "RankFailure",
    "StageplanError",
    "parallelize",
]
