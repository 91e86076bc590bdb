"""The memory that NCCL takes on a GPU, outside torch's allocator, and what that leaves for tensors.

Half of what `usable_share` holds back is meant for NCCL. Only what a rank needs beyond that is taken from the tensors.
The other half is for the driver and for fragmentation.

Not counted are the user's own process groups, and a third communicator on the data axis that HSDP needs for
`local=True` or for parameters that FSDP cannot hold.
"""

import bisect
import math

from stageplan.cluster.cluster import Cluster
from stageplan.search.context import SearchContext
from stageplan.search.outer.candidates import Candidate

# Users of NCCL have reported these figures. They vary with its version and settings.
COMMUNICATOR_BYTES = 600_000_000
ALL_TO_ALL_BYTES = 3_300_000_000  # its first use connects every pair of ranks


def communicators(context: SearchContext, candidate: Candidate, submesh: int) -> int:
    """How many of the groups in `runtime/distributed/mesh.py` a rank connects. NCCL does so at a group's first use."""
    config, schedule = candidate.configs[submesh], candidate.schedule
    widths = [config.shards, config.dp // config.shards, config.cp, config.tp, schedule.submeshes]
    if config.ep > 1:
        widths += [config.ep, config.expert_shards, config.dp * config.tp // config.ep // config.expert_shards]
    if 1 < (nodes := context.cluster.nodes_of(config.ep)) < config.ep:  # for a dispatch by node
        widths += [nodes, config.ep // nodes]
    axes = sum(ranks > 1 for ranks in widths)
    beside = (at + step for at in schedule.stages_of(submesh) for step in (-1, 1))
    neighbours = {schedule.submesh_of(at) for at in beside if 0 <= at < schedule.stages} - {submesh}
    tied = {tuple(users) for value, users in context.structure.shared.items() if value in context.graph.differentiable}
    holders = {frozenset(schedule.submesh_of(bisect.bisect(candidate.boundaries, at) - 1) for at in t) for t in tied}
    ties = sum(submesh in submeshes and len(submeshes) > 1 for submeshes in holders)
    return 1 + axes + len(neighbours) + ties  # the first is the whole job's, which sums the loss even on one rank


def nccl_bytes(context: SearchContext, candidate: Candidate, submesh: int, has_all_to_all: bool) -> int:
    if context.cluster.device.kind == "cpu":
        return 0
    count = communicators(context, candidate, submesh)
    return count * COMMUNICATOR_BYTES + (ALL_TO_ALL_BYTES if has_all_to_all else 0)


def reserved_bytes(cluster: Cluster) -> int:
    """NCCL's half of what is held back."""
    return math.floor(cluster.usable_memory_bytes * _with_nccl(cluster)) - cluster.usable_memory_bytes


def tensor_limit_bytes(cluster: Cluster, nccl: int) -> int:
    """The most that tensors may take beside `nccl` bytes."""
    return cluster.usable_memory_bytes - max(nccl - reserved_bytes(cluster), 0)


def needed_bytes(cluster: Cluster, tensors: int, nccl: int) -> int:
    """The least `usable_memory_bytes` that has room for both. It does not depend on the memory that there is."""
    return max(tensors, math.ceil((tensors + nccl) / _with_nccl(cluster)))


def _with_nccl(cluster: Cluster) -> float:
    """What tensors and NCCL may fill together, for each usable byte."""
    return (1 + 1 / cluster.device.usable_share) / 2
