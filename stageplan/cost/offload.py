"""What it changes in a cost that state or activations rest on the host (`plan/offload.py`)."""

import math

from stageplan.cluster.cluster import Cluster, Host
from stageplan.cost.cost import Cost
from stageplan.plan.timeline import exposed_seconds

PINNED_AT_MOST = 2
"""torch rounds each piece of pinned memory up to a power of two."""
_ADDING_SHARE = 0.3  # adding one gradient to another on the host, over Adam's update there


def host_of(cluster: Cluster) -> Host | None:
    """On CPU ranks the device is the host, so nothing moves and nothing is gained."""
    return None if cluster.device.kind == "cpu" else cluster.host


def with_state_on_host(
    cost: Cost, cluster: Cluster, zero: int, gathers: int, is_sharded: bool, summed_again: bool, steps: int
) -> Cost:
    """For a parameter that ZeRO-3 `gathers` so often for a microbatch, and that so many `steps` update once.

    FSDP hides a weight's transfer only where it `is_sharded`. The first gradient's runs beside the backward. For each
    later one the backward waits, and the host adds it. A sum that FSDP does not make goes through the device again.
    """
    if not (host := host_of(cluster)):
        return cost
    shard_bytes = cost.parameters
    transfer = shard_bytes / (host.gbytes_per_second * 1e9)
    pinned_bytes = 2 ** math.ceil(math.log2(max(shard_bytes, 1)))
    moved = cost.replace(parameters=0, gradients=0, optimizer=0, on_host=pinned_bytes)
    if zero < 3:
        moved += Cost(first_gather=transfer) if is_sharded else Cost(late_sums=transfer)
    elif is_sharded:
        moved += Cost(traffic=gathers * transfer, zero3_weights=shard_bytes / 2)
    else:
        moved += Cost(forward=transfer, backward=(gathers - 1) * transfer, offloading=gathers * transfer)
    if not cost.gradients:
        return moved

    update = shard_bytes / (host.update_gbytes_per_second * 1e9)
    moved = moved.replace(update=update / steps) + Cost(
        on_host=pinned_bytes + cost.optimizer, flat_gradients=shard_bytes
    )
    if summed_again:
        moved = moved.replace(early_sums=0) + Cost(late_sums=cost.early_sums + 2 * transfer)
    adding = _ADDING_SHARE * update
    if zero == 1:
        return moved + Cost(late_sums=transfer + adding * (1 - 1 / steps))
    exposed = transfer * (1 - cluster.device.overlap)
    return moved + Cost(backward=exposed, offloading=exposed, accumulating=transfer - exposed + adding)


def with_activations_on_host(block: Cost, cluster: Cluster, level: str, is_compiled: bool) -> Cost:
    """Its transfers run beside the neighbouring blocks, which are taken to be like it.

    What a `level` keeps besides a block's inputs stays on the device, unless the compiler does the keeping.
    """
    moves_all = level == "none" or is_compiled
    moved_bytes = block.kept_bytes(level) if moves_all else block.checkpoint
    if not (host := host_of(cluster)):
        return block.replace(offloaded=moved_bytes)
    transfer = moved_bytes / (host.gbytes_per_second * 1e9)
    passes = block.forward, block.backward + block.recompute_seconds(level)
    forward, backward = (exposed_seconds(transfer, seconds, cluster.device.overlap) for seconds in passes)
    block += Cost(forward=forward, backward=backward, offloading=forward + backward, regathered=block.checkpoint)
    return block.replace(saved=0, checkpoint=0, kept=0 if moves_all else block.kept, offloaded=moved_bytes)
