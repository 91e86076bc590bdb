"""The cluster that a running job is planned for: the given one, or else its own, measured where that is in doubt."""

import os
import warnings

from stageplan.api.parallel_model import OPEN_MODELS
from stageplan.cluster.cluster import Cluster, Part
from stageplan.cluster.detect import detected
from stageplan.errors import LayoutError
from stageplan.plan.cache import MeasuredEntry
from stageplan.plan.layout import Layout
from stageplan.plan.schedule import NAMED
from stageplan.runtime.distributed.job import Job
from stageplan.runtime.measuring.calibration import measure_briefly

_FIXED_LINK_GBYTES = 100
"""A preset with faster links than this has NVLink or the like, which is the same in every server. PCIe is not."""


def running_cluster(
    job: Job, given: Cluster | None, layout: Layout | None, cache: str | os.PathLike[str] | None
) -> Cluster:
    """Every rank calls this, and rank 0's arguments count."""
    cluster, parts = job.from_first_rank(lambda: (_checked(given, job), []) if given else _known(job, layout, cache))
    if not parts:
        return cluster
    measured = measure_briefly(job, cluster, parts)
    job.from_first_rank(lambda: MeasuredEntry(cache, cluster).write(measured))
    return measured


def _checked(cluster: Cluster, job: Job) -> Cluster:
    if cluster.devices != job.ranks:
        raise LayoutError(
            f"The cluster has {cluster.devices} devices, but the job has {job.ranks} ranks. Leave out cluster, "
            "or start as many ranks. To plan for a cluster that is not running, use Planner."
        )
    return cluster


def _known(job: Job, layout: Layout | None, cache: str | os.PathLike[str] | None) -> tuple[Cluster, list[Part]]:
    """What is known without measuring, and the parts that are left to measure."""
    base, assumptions = detected()
    parts = [] if job.is_fake or _leaves_no_choice(layout or Layout(), job.ranks) else _in_doubt(base)
    if said := [assumption for part, assumption in assumptions.items() if part not in parts]:
        warnings.warn(f"{' '.join(said)} To plan with true figures, use Cluster.calibrate().", stacklevel=1)
    earlier = parts and (MeasuredEntry(cache, base).read() or _of_an_open_model(base))
    return (earlier, []) if earlier else (base, parts)


def _in_doubt(base: Cluster) -> list[Part]:
    if base.devices == 1 or (base.device.kind == "cpu" and base.nodes == 1):
        return []
    has_preset = base.device.kind == "gpu" and base.as_preset() is not None
    has_fixed_links = has_preset and base.intra_node.gbytes_per_second > _FIXED_LINK_GBYTES
    holds = {"device": has_preset, "intra_node": has_fixed_links}
    return [part for part in base.parts if not holds.get(part)]


def _leaves_no_choice(layout: Layout, ranks: int) -> bool:
    """None that depends on a speed. A model axis always has some."""
    is_one_stage = layout.pp == 1 or (layout.dp == ranks and not layout.chunks)
    has_no_model_axis = layout.tp == 1 or (layout.dp == ranks // (layout.pp or 1) and not layout.cp)
    has_stages = is_one_stage or (layout.pp and layout.schedule in NAMED and layout.cuts is not None)
    is_pinned = layout.microbatches and (layout.zero is not None or layout.pp == ranks)
    return bool(has_stages and has_no_model_axis and is_pinned and (layout.cp or 1) == (layout.ep or 1) == 1)


def _of_an_open_model(base: Cluster) -> Cluster | None:
    """That plan may have left memory to others."""
    clusters = (model.plan.cluster for model in OPEN_MODELS)
    shape = base.name, base.nodes, base.devices_per_node
    same = (each for each in clusters if each.measured and (each.name, each.nodes, each.devices_per_node) == shape)
    return next((each.with_device(usable_share=base.device.usable_share) for each in same), None)
