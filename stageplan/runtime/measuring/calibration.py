"""Puts measured figures in the place of a cluster's assumed ones: all of them with care, or a few in a short form."""

import contextlib
import math
import platform
import statistics
import warnings
from collections.abc import Iterator, Sequence

import sympy
import torch

from stageplan.cluster.cluster import CALIBRATED, PARTS, Cluster, Domain, Part, Record
from stageplan.cluster.detect import detected
from stageplan.report.progress import status
from stageplan.runtime.distributed.job import Job
from stageplan.runtime.measuring.device import DeviceRates
from stageplan.runtime.measuring.links import Links
from stageplan.runtime.measuring.stragglers import slow_devices, slow_links
from stageplan.runtime.measuring.timer import Timer
from stageplan.torch_internals import pytree

_SECONDS_EACH, _PASSES = 0.15, 5
_SHORT_SECONDS_EACH = 0.03
_SHORT_SECONDS = 6.5
"""After so long, the short form begins nothing new. It then ends within ten."""


def calibrate(job: Job | None = None) -> Cluster:
    """Everything is measured in several passes, so that a slow spell of the machine spoils no one figure."""
    job = job or Job(timeout_seconds=600)
    base = job.from_first_rank(lambda: detected()[0])
    found = _measured(Timer(job, _SECONDS_EACH), base, base.parts, _PASSES)
    return found.model_copy(update={"name": base.name + CALIBRATED})


def measure_briefly(job: Job, base: Cluster, parts: Sequence[Part]) -> Cluster:
    """Every rank calls this, with the same arguments. Where the time does not suffice, the later parts are left out."""
    return _measured(Timer(job, _SHORT_SECONDS_EACH, _SHORT_SECONDS), base, parts, passes=1)


def _measured(timer: Timer, base: Cluster, parts: Sequence[Part], passes: int) -> Cluster:
    job, links = timer.job, Links(timer, base)
    device = DeviceRates(timer, base.device, with_overlap=timer.is_gpu and job.ranks > 1 and passes > 1)

    def of(part: Part) -> Record:
        if part == "intra_node":
            widths = sympy.divisors(base.devices_per_node)[1:]
            return links.among(widths if passes > 1 else sorted({widths[0], widths[-1]}))
        if part == "domain":
            return Domain(nodes=base.domain.nodes if base.domain else 1, **dict(links.among([base.joined_devices])))
        return device.measured() if part == "device" else links.inter_node()

    found: list[dict[Part, object]] = [{} for _ in range(passes)]
    with status("Measuring", quiet_seconds=0 if job.rank == 0 else math.inf) as report, _in_plain_modes(job):
        for number, figures in enumerate(found, 1):
            for part in (part for part in parts if not timer.is_late):
                report(f"Measuring {PARTS[part]}{f': pass {number} of {passes}' if passes > 1 else ''}")
                figures[part] = of(part).model_dump()
        products = device.product_seconds_by_rank() if timer.is_gpu else [0.0]
        links.close()

    hosts = job.gather(platform.node())
    nodes = [f"node {rank // base.devices_per_node} ({host})" for rank, host in enumerate(hosts)]
    for said in (*slow_links(links.neighbour_rates, nodes), *slow_devices(products, nodes)) if job.rank == 0 else ():
        warnings.warn(f"{said} The whole job will wait for it.", stacklevel=1)
    if job.rank == 0 and (left := " and ".join(PARTS[part] for part in parts if part not in found[0])):
        warnings.warn(f"There was no time to measure {left}. For true figures, use Cluster.calibrate().", stacklevel=1)
    medians = pytree.tree_map(lambda *each: None if None in each else statistics.median_low(each), *found)
    fields = base.model_dump() | medians | {"measured": list(medians)}
    return job.from_first_rank(lambda: Cluster.model_validate(fields))


@contextlib.contextmanager
def _in_plain_modes(job: Job) -> Iterator[None]:
    """Whatever the caller's are. A GPU gets its memory back."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(job.device.type, enabled=False):
        yield
    if job.device.type == "cuda":
        torch.cuda.empty_cache()
