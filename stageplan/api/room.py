"""The memory that the job's other parallel models leave for a new one."""

import gc
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from stageplan.api.parallel_model import ParallelModel
from stageplan.cluster.cluster import GIB, Cluster
from stageplan.errors import NoPlanFits
from stageplan.plan.plan import Plan
from stageplan.report.units import format_bytes

_REMEDY = "Close those that you no longer need, and parallelize frozen models first: the one that trains adapts more."


def taken_bytes() -> int:
    """Each open model keeps the room for its peak, since its next call needs that beside the new one's weights."""

    def of_open_models() -> int:
        models = (each for each in gc.get_objects() if type(each) is ParallelModel)
        return sum(model.plan.peak_memory_bytes for model in models if model._open)

    if of_open_models():
        gc.collect()  # one may be garbage
        return of_open_models()
    return 0


@contextmanager
def room_left(cluster: Cluster, taken: int) -> Iterator[Cluster]:
    """Around a search. Yields the cluster, with a usable share of memory that is less by `taken` bytes."""
    if not taken:
        yield cluster
        return
    device, others = cluster.device, f"Other parallel models take {format_bytes(taken)} of each device"
    share = max(cluster.usable_memory_bytes - taken, 1) / (device.memory_gib * GIB)
    try:
        yield cluster.model_copy(update={"device": device.model_copy(update={"usable_share": share})})
    except NoPlanFits as error:
        least_bytes = int((error.least_memory_bytes * share + taken) / device.usable_share) + 1
        raise NoPlanFits(
            f"{others}, and no plan fits in the rest. {format_bytes(least_bytes, round_up=True)} per device would do. "
            f"{_REMEDY}",
            least_bytes,
        ) from None


def warn_if_crowded(plan: Plan, taken: int) -> None:
    """For a plan that was given."""
    if taken and plan.peak_memory_bytes + taken > plan.cluster.device.memory_gib * GIB:
        warnings.warn(
            f"The plan needs {format_bytes(plan.peak_memory_bytes)} of each device, and other parallel models take "
            f"{format_bytes(taken)}, so it may not fit. {_REMEDY}",
            stacklevel=2,
        )
