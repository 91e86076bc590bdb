"""Which kinds of offloading the search tries. Each is a search of its own, which must beat the others."""

import math
from collections.abc import Iterator

from stageplan.cost.offload import host_of
from stageplan.errors import LayoutError
from stageplan.plan.offload import OFFLOADS, offloads_activations, offloads_state
from stageplan.search.context import SearchContext
from stageplan.search.outer.contexts.token_axes import Best

_WORTH_OFFLOADING = 0.05  # the share of a step that goes on recomputation


def offloads(context: SearchContext, best: Best) -> Iterator[SearchContext]:
    """Unless it is pinned, only where nothing else fits, or on one node where it may spare recomputation."""
    layout, cluster, has_backward = context.layout, context.cluster, bool(context.graph.differentiable)
    if layout.offload not in (None, "none") and cluster.device.kind == "gpu" and not cluster.host:
        raise LayoutError(
            f"offload={layout.offload!r} needs the host's memory and link, which the cluster {cluster.name} does not "
            "give. Add a table [host] to its file, with memory_gib and gbytes_per_second."
        )
    if offloads_activations(layout.offload) and not layout.recompute and has_backward:
        yield context.with_pins(recompute="none")
    yield context
    if layout.offload or not (host := host_of(cluster)):
        return
    found = best()
    if found and (cluster.nodes > 1 or found.seconds_by_use["recomputation"] < _WORTH_OFFLOADING * found.step_seconds):
        return
    has_room = state_bytes(context) <= host.usable_bytes * cluster.nodes
    for offload in OFFLOADS[1 : -1 if found else None]:
        if (has_room or not offloads_state(offload)) and (has_backward or not offloads_activations(offload)):
            axes = {"cp": found.candidate.configs[0].cp, "ep": found.candidate.configs[0].ep} if found else {}
            yield context.with_pins(offload=offload, **axes)


def state_bytes(context: SearchContext) -> float:
    """Of one copy of the weights, their gradients and the optimizer."""
    graph, sizes = context.graph, context.request.element_bytes
    return sum(
        math.prod(value.shape) * sizes[name].at_rest(value in graph.differentiable)
        for name, value in graph.parameters.items()
    )
