"""How much a step gets done, for its rates: tokens a second, and the model's share of the devices' peak (MFU)."""

from collections.abc import Iterable

from stageplan.capture.capture import Capture
from stageplan.cluster.cluster import Device
from stageplan.cost.kernels.profiles import Profiles
from stageplan.ir import ROWS, Block, Graph, Sizes, Trait
from stageplan.plan.plan import Workload


def workload_of(
    capture: Capture, blocks: Iterable[Block], device: Device, profiles: Profiles | None = None
) -> Workload:
    """`profiles` are the capture's, if they are known already."""
    graph, sizes = capture.unsplit.graph, capture.sizes
    if capture.made_from:
        blocks, profiles = capture.unsplit.blocks(), None
    profiles = profiles or Profiles(graph, sizes, device)
    widths = [(op.autocast or op.inputs[0].dtype).itemsize for op in graph.operators if op.is_a(Trait.PRODUCT)]
    return Workload(
        flops=profiles.model_flops(blocks),
        is_16_bit=2 * sum(width <= 2 for width in widths) > len(widths),
        length=length_of(graph, sizes),
    )


def length_of(graph: Graph, sizes: Sizes) -> int | None:
    """The tokens in a row: the other dimension of the largest input that is a matrix of ids or labels."""
    inputs = (value for name, value in graph.inputs.items() if str(name).partition(".")[0] != "target")
    matrices = (value for value in inputs if value.ndim == 2 and not value.dtype.is_floating_point)
    lengths = (sizes(size) for value in matrices if ROWS in value.shape for size in value.shape if size != ROWS)
    return max(lengths, default=None)
