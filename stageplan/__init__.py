"""Finds the fastest pipeline × FSDP × tensor-parallel plan for an unmodified PyTorch model, and trains with it."""

import importlib
from typing import TYPE_CHECKING, Any

from stageplan.cluster.cluster import Cluster
from stageplan.errors import (
    CaptureError,
    InputError,
    LayoutError,
    NoPlanFits,
    PlanMismatch,
    RankFailure,
    StageplanError,
)
from stageplan.plan.layout import Layout
from stageplan.plan.plan import Plan

if TYPE_CHECKING:
    from stageplan.api.auto_parallel.interface import AutoParallel, auto_parallel
    from stageplan.api.batches import Batches
    from stageplan.api.moving_average import MovingAverage
    from stageplan.api.parallel_model import ParallelModel
    from stageplan.api.parallelize import parallelize
    from stageplan.api.planner import Planner
    from stageplan.api.trainer.subclass import trainer
    from stageplan.sharding.custom import Rule

__all__ = [
    "AutoParallel",
    "Batches",
    "CaptureError",
    "Cluster",
    "InputError",
    "Layout",
    "LayoutError",
    "MovingAverage",
    "NoPlanFits",
    "ParallelModel",
    "Plan",
    "PlanMismatch",
    "Planner",
    "RankFailure",
    "Rule",
    "StageplanError",
    "auto_parallel",
    "parallelize",
    "trainer",
]

# These import torch, which takes seconds, so they wait until they are used.
_MODULES = {
    "AutoParallel": "api.auto_parallel.interface",
    "Batches": "api.batches",
    "MovingAverage": "api.moving_average",
    "ParallelModel": "api.parallel_model",
    "Planner": "api.planner",
    "Rule": "sharding.custom",
    "auto_parallel": "api.auto_parallel.interface",
    "parallelize": "api.parallelize",
    "trainer": "api.trainer.subclass",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'stageplan' has no attribute {name!r}")
    return getattr(importlib.import_module(f"stageplan.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
