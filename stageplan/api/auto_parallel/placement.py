"""Chooses where parameters rest, within a bound on the share of their bytes that one device holds.

The ILP shards the model axis, under what the bound leaves once the data axis has done its part. Sharding a parameter on
the data axis then takes the same traffic whichever it is, so the largest go first, until the bound holds.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch.distributed.tensor import Placement, Replicate, Shard

from stageplan.api.auto_parallel.axes import Axes, Placements
from stageplan.api.planner import Example
from stageplan.cluster.cluster import Cluster
from stageplan.cluster.detect import detected
from stageplan.errors import LayoutError
from stageplan.ir.graph import BATCH_ROWS
from stageplan.plan.layout import Layout
from stageplan.plan.plan import Plan
from stageplan.plan.schedule import Schedule
from stageplan.search.inner.drafts import Draft
from stageplan.search.inner.ilp import fastest_with_parameter_bytes
from stageplan.search.outer.candidates import Candidate
from stageplan.search.outer.estimate import Estimator
from stageplan.sharding.types import ShardRange

_MOST_UNEVENNESS = 1e-3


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
    plan, shapes = _plan(example, axes, low, high), example.subject.parameter_shapes
    dims = dict(plan.stages[0].parameters)
    on_model = {name: Replicate() if dim is None else Shard(dim) for name, dim in dims.items()}
    placements = {name: axes.placements(Replicate(), on_model[name]) for name in shapes}

    def held_bytes(name: str, placements: Placements) -> int:
        return axes.local_elements(shapes[name], placements) * example.element_bytes[name].stored

    total = sum(math.prod(shape) * example.element_bytes[name].stored for name, shape in shapes.items()) or 1
    held = sum(held_bytes(*each) for each in placements.items())
    for name in sorted(shapes, key=lambda name: -held_bytes(name, placements[name])):
        # The ILP does not see a parameter that is never used, so that may be split on the model axis too.
        is_idle = example.capture.graph.parameters[name] not in example.capture.graph.consumers
        splits: list[Placement] = [Shard(d) for d in sorted(range(len(shapes[name])), key=lambda d: d == dims[name])]
        options = [axes.placements(data, data if is_idle else on_model[name]) for data in splits]
        best = min([placements[name], *options], key=lambda option: held_bytes(name, option))
        fewer = held_bytes(name, placements[name]) - held_bytes(name, best)
        if held > high * total and held - fewer >= low * total:
            placements[name], held = best, held - fewer
    if low and not low * total <= held <= high * total * (1 + _MOST_UNEVENNESS):  # without one, the least will do
        raise LayoutError(_no_such_share(low, high))
    return ShardingPlacement(plan, placements, held / total)


def _plan(example: Example, axes: Axes, low: float, high: float) -> Plan:
    tp, graph = axes.model.ranks, example.capture.graph
    context = example.context(_cluster(axes), Layout(recompute="none"))
    outline = Candidate.of([axes.dp], [tp], example.capture.sizes(BATCH_ROWS), Schedule("1f1b", 1, 1))
    candidate, estimator = dataclasses.replace(outline, boundaries=(0, len(context.blocks))), Estimator(context)
    stage = estimator.problem(candidate.spec(0))

    def local_bytes(name: str, splits: Iterable[int]) -> list[int]:
        shape = graph.parameters[name].shape
        whole = math.prod(shape) * example.element_bytes[name].stored
        return [whole // n * ShardRange.of(n, tp, 0).size for n in splits if ShardRange.of(n, tp, tp - 1).size] or [
            whole
        ]

    used = [graph.parameter_names[value] for value in context.users]
    total = sum(local_bytes(name, ())[0] for name in used)
    sizes = [local_bytes(name, graph.parameters[name].shape) for name in used]
    # Splitting every parameter is as far as it goes. An uneven split, as of most vocabularies, still counts as one.
    least = min(sum(map(max, sizes)), sum(map(min, sizes)) * (1 + _MOST_UNEVENNESS))
    idle = sum(local_bytes(graph.parameter_names[value], ())[0] for values in context.idle for value in values)
    answer = fastest_with_parameter_bytes(stage.problem, idle + low * total, idle + max(high * axes.dp * total, least))
    if answer is None:
        raise LayoutError(_no_such_share(low, high))
    is_sharded = axes.dp > 1 and (priced := stage.costs(stage.picks(answer))) and priced.total.parameters > high * total
    priced_plan = estimator.price(candidate.with_zero(3 if is_sharded else 0, None), [Draft(stage.picks(answer))])
    assert priced_plan, "one stage has no cut to cross"
    return estimator.plan(priced_plan, example.subject, True, [])


def _cluster(axes: Axes) -> Cluster:
    devices, running = axes.mesh.size(), detected()[0] if axes.mesh.device_type == "cuda" else Cluster.preset("cpu")
    per_node = math.gcd(devices, running.devices_per_node)
    return running.resized(devices // per_node, per_node)


def _no_such_share(low: float, high: float) -> str:
    return f"No sharding leaves between {low:g} and {high:g} of the parameters' bytes on a device. Widen the bounds."
