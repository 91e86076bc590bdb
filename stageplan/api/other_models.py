"""The memory that the job's other parallel models leave for a new one."""

import gc
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from stageplan.api.parallel_model import OPEN_MODELS
from stageplan.cluster.cluster import GIB, Cluster
from stageplan.errors import NoPlanFits
from stageplan.plan.plan import Plan
from stageplan.report.units import format_bytes

_NEGLIGIBLE_SHARE = 1e-3
_REMEDY = "Close those that you no longer need, and parallelize frozen models first: the one that trains adapts more."


def _taken_bytes(cluster: Cluster) -> int:
    """Each open model keeps the memory for its peak, since its next call needs that beside the new one's weights."""
    least_bytes = _NEGLIGIBLE_SHARE * cluster.usable_memory_bytes
    if sum(model.plan.peak_memory_bytes for model in OPEN_MODELS) > least_bytes:
        gc.collect()  # one may be garbage, since FSDP's modules refer to each other
    taken = sum(model.plan.peak_memory_bytes for model in OPEN_MODELS)
    return taken if taken > least_bytes else 0


def beside_other_models(cluster: Cluster, unplanned_bytes: int = 0) -> Cluster:
    """The cluster, with a usable share of memory that is less by what the other models take, planned or not."""
    if not (taken := _taken_bytes(cluster) + unplanned_bytes):
        return cluster
    share = max(cluster.usable_memory_bytes - taken, 1) / (cluster.device.memory_gib * GIB)
    if cluster.host:
        offloaded_share = sum(model.plan.host_bytes for model in OPEN_MODELS) / cluster.host.usable_bytes
        cluster = cluster.with_host_memory(cluster.host.memory_gib * max(1 - offloaded_share, _NEGLIGIBLE_SHARE))
    return cluster.with_device(usable_share=share)


@contextmanager
def naming_other_models(cluster: Cluster, left: Cluster) -> Iterator[None]:
    """Around a search in the memory that is `left`."""
    try:
        yield
    except NoPlanFits as error:
        if not (taken := cluster.usable_memory_bytes - left.usable_memory_bytes) or not error.least_memory_bytes:
            raise
        usable_bytes = error.least_memory_bytes * left.device.usable_share + taken
        least_bytes = int(usable_bytes / cluster.device.usable_share) + 2  # each of two shares rounds down
        raise NoPlanFits(
            f"Other models take {format_bytes(taken)} of each device, and no plan fits in the rest. "
            f"{format_bytes(least_bytes, round_up=True)} per device would do. {_REMEDY}",
            least_bytes,
        ) from None


def warn_if_crowded(plan: Plan) -> None:
    """For a plan that was given."""
    if (taken := _taken_bytes(plan.cluster)) and plan.peak_memory_bytes + taken > plan.cluster.device.memory_gib * GIB:
        warnings.warn(
            f"The plan needs {format_bytes(plan.peak_memory_bytes)} of each device, and other parallel models take "
            f"{format_bytes(taken)}, so it may not fit. {_REMEDY}",
            stacklevel=2,
        )
