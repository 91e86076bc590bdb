"""Chooses where parameters rest, within a bound on the share of their bytes that one device holds.

The ILP shards the model axis. Sharding a parameter on the data axis then takes the same traffic whichever it is, so the
largest go first, until the bound holds.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch.distributed.tensor import Placement, Replicate, Shard

from stageplan.api.auto_parallel.axes import Axes, Placements
from stageplan.api.example import Example
from stageplan.cluster.cluster import Cluster
from stageplan.cluster.detect import detected
from stageplan.errors import LayoutError
from stageplan.plan.layout import Layout
from stageplan.plan.plan import Plan
from stageplan.search.single_stage import MOST_UNEVENNESS, plan_single_stage


@dataclass(frozen=True)
class ShardingPlacement:
    """What `optimize_placement` returns."""

    plan: Plan
    placements: Mapping[str, Placements]
    """Of each parameter at rest."""
    share: float
    """Of the parameters' bytes, on the fullest device."""

    def __str__(self) -> str:
        return f"{self.plan}\n\nA device holds {self.share:.1%} of the parameters' bytes."


def place(example: Example, axes: Axes, low: float, high: float) -> ShardingPlacement:
    context = example.context(_cluster(axes), Layout(recompute="none"))
    if not (plan := plan_single_stage(context, example.subject, axes.model.ranks, low, high)):
        raise LayoutError(_no_such_share(low, high))
    dims, shapes = plan.stages[0].parameters, example.subject.parameter_shapes
    on_model = {name: Replicate() if dim is None else Shard(dim) for name, dim in dims.items()}
    placements = {name: axes.placements(Replicate(), on_model[name]) for name in shapes}

    def held_bytes(name: str, placements: Placements) -> int:
        return math.prod(axes.local_shape(shapes[name], placements)) * example.element_bytes[name].stored

    total = sum(math.prod(shape) * example.element_bytes[name].stored for name, shape in shapes.items()) or 1
    held = sum(held_bytes(*each) for each in placements.items())
    for name in sorted(shapes, key=lambda name: -held_bytes(name, placements[name])):
        # The ILP does not see a parameter that is never used, so that may be split on the model axis too.
        is_unused = example.capture.graph.parameters[name] not in example.capture.graph.consumers
        splits: list[Placement] = [Shard(d) for d in sorted(range(len(shapes[name])), key=lambda d: d == dims[name])]
        options = [axes.placements(data, data if is_unused else on_model[name]) for data in splits]
        best = min([placements[name], *options], key=lambda option: held_bytes(name, option))
        fewer = held_bytes(name, placements[name]) - held_bytes(name, best)
        if held > high * total and held - fewer >= low * total:
            placements[name], held = best, held - fewer
    if low and not low * total <= held <= high * total * (1 + MOST_UNEVENNESS):  # without one, the least will do
        raise LayoutError(_no_such_share(low, high))
    return ShardingPlacement(plan, placements, held / total)


def _cluster(axes: Axes) -> Cluster:
    devices, running = axes.mesh.size(), detected()[0] if axes.mesh.device_type == "cuda" else Cluster.preset("cpu")
    per_node = math.gcd(devices, running.devices_per_node)
    return running.resized(devices // per_node, per_node)


def _no_such_share(low: float, high: float) -> str:
    return f"No sharding leaves between {low:g} and {high:g} of the parameters' bytes on a device. Widen the bounds."
