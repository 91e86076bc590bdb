"""Says how much memory would do where no plan fits, and what else would help."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator

from stageplan.cluster.cluster import GIB
from stageplan.cost.offload import host_of
from stageplan.errors import NoPlanFits
from stageplan.limits import MOST_DEVICES
from stageplan.plan.layout import Layout
from stageplan.plan.optimizers import OPTIMIZERS
from stageplan.report.units import format_bytes
from stageplan.search.context import SearchContext
from stageplan.search.outer.contexts.offloads import state_bytes
from stageplan.search.outer.estimate import BEYOND_THE_HOST, Estimate, StageEstimate

_MOST_GROWTH = 64
"""Of the nodes that are tried, over those that there are."""
_LEAST_GAIN = 0.95
"""Where twice the nodes need more than this share of the memory, still more will not help."""

Needs = Callable[[SearchContext], float]
"""The usable bytes that a device needs: those of any plan that fits, or else the least."""


def no_plan_fits(context: SearchContext, leanest: Estimate, needs: Needs | None) -> NoPlanFits:
    """With `needs`, it looks for the fewest nodes that would do."""
    cluster = context.cluster
    fullest = max(leanest.stages, key=lambda stage: stage.needed_bytes)
    nodes = _fewest_nodes(context, fullest.needed_bytes, needs) if needs else None
    remedies = [f"{nodes} nodes, the fewest that would do"] * bool(nodes)
    if fullest.needed_bytes >= BEYOND_THE_HOST and cluster.host:
        remedies += [*_less_state(context), "no pin of offload"]
        return NoPlanFits(
            f"No plan with offload={context.layout.offload!r} fits in the {format_bytes(cluster.host.usable_bytes)} "
            "that a host has to spare. "
            f"The least that would do is {format_bytes(fullest.host_bytes * cluster.devices_per_node, round_up=True)}, "
            f"with {leanest.candidate.layout(context)}. Use {'; or '.join(remedies)}."
        )
    kinds = sorted(fullest.memory.model_dump().items(), key=lambda item: -item[1])
    if fullest.needed_bytes > fullest.memory.total:
        kinds.append(("NCCL's communicators", fullest.nccl_bytes))
    contents = ", ".join(f"{kind} {format_bytes(size)}" for kind, size in kinds if size).replace("_", " ")
    least_bytes = math.ceil((fullest.needed_bytes + 16) * (1 + 1e-6) / cluster.device.usable_share)
    objection = context.capture.whole_batch.objection(microbatches=2, dp=1)
    remedies += _remedies(context, leanest, fullest)
    return NoPlanFits(
        f"No plan fits in {format_bytes(cluster.device.memory_gib * GIB)} per device. The least that would do is "
        f"{format_bytes(least_bytes, round_up=True)}, with {leanest.candidate.layout(context)}. "
        f"Its fullest device holds: {contents}. Use {'; or '.join(remedies or ['devices with more memory'])}."
        + (f" Note that {objection}." if objection else ""),
        least_bytes,
    )


def _remedies(context: SearchContext, leanest: Estimate, fullest: StageEstimate) -> Iterator[str]:
    """Those that are not in use, and that would free a part worth having."""
    memory, sizes = fullest.memory, context.request.element_bytes
    if context.layout != Layout():
        yield "fewer pins"
    host = None if context.layout.offload else host_of(context.cluster)
    if host and (needed := state_bytes(context) / context.cluster.nodes) > host.usable_bytes:
        yield f"hosts with room for over {format_bytes(needed)}, to offload to"
    if _are_most(context, [name for name in context.graph.parameters if sizes[name].compute > 2]):
        yield "a 16-bit mp_policy"
    yield from _less_state(context)
    if 10 * (memory.activations + memory.workspace + memory.receive_buffers) > memory.total:
        yield "shorter rows" if leanest.candidate.configs[0].rows == 1 else "a smaller batch, or shorter rows"


def _less_state(context: SearchContext) -> Iterator[str]:
    graph, sizes = context.graph, context.request.element_bytes
    frozen = [name for name in graph.parameters if name not in graph.trainable]
    if _are_most(context, graph.trainable):
        yield "LoRA, or fewer trainable weights"
        if context.structure.optimizer[0] == OPTIMIZERS["adamw"]:
            yield "an optimizer with less state, such as adamw-8bit or adafactor"
    if _are_most(context, [name for name in frozen if sizes[name].stored > 2]):
        yield "frozen weights of 16 bits"
    if _are_most(context, [name for name in frozen if sizes[name].stored > 1 and graph.parameters[name].ndim == 2]):
        yield "quantize='nf4'"


def _are_most(context: SearchContext, names: Iterable[str]) -> bool:
    """Of the parameters' elements."""
    elements = {name: math.prod(value.shape) for name, value in context.graph.parameters.items()}
    return 2 * sum(map(elements.__getitem__, names)) > sum(elements.values())


def _fewest_nodes(context: SearchContext, needed_bytes: float, needs: Needs) -> int | None:
    """By doubling and then halving. One less does not do, though a count that divides the batch better may."""
    cluster, limit = context.cluster, context.cluster.usable_memory_bytes
    most = min(_MOST_GROWTH * cluster.nodes, MOST_DEVICES // cluster.devices_per_node)
    host = None if context.layout.offload in ("none", "activations") else host_of(cluster)
    node_bytes = max(limit * cluster.devices_per_node, host.usable_bytes if host else 1)

    def needed_on(nodes: int) -> float:
        request = dataclasses.replace(context.request, cluster=cluster.resized(nodes))
        return needs(SearchContext.of(request, context.capture, context.blocks))

    too_few = max(cluster.nodes, math.ceil(state_bytes(context) / node_bytes) - 1)
    # A power of two divides the batch best, and a multiple of the present count suits the pins.
    counts = sorted({first << shift for first in (1, cluster.nodes) for shift in range(most.bit_length())})
    needed = {cluster.nodes: needed_bytes}
    for enough in [count for count in counts if too_few < count <= most]:
        needed[enough] = needed_on(enough)
        if needed[enough] <= limit:
            break
        if BEYOND_THE_HOST > needed[enough] > _LEAST_GAIN * needed.get(enough // 2, math.inf):
            return None
        too_few = enough
    else:
        return None
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if needed_on(middle) <= limit else (middle, enough)
    return enough
