"""How long collectives and sends take: a latency, and the bytes on the slowest link over its rate."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stageplan.cluster.cluster import Cluster, IntraNode
from stageplan.sharding.types import Move

NETWORK_EFFICIENCY = 0.9
"""Of a node's nominal rate, for large messages. Congestion beyond a node's own adapters is not modelled."""
SEND = "send"
_KINDS = (*(move.value for move in Move if move.communicates), SEND)


def bus_share(kind: str, ranks: int) -> float:
    """How many times its whole tensor a collective puts on each rank's link."""
    if kind == SEND:
        return 1.0
    return (ranks - 1) / ranks * {"all-reduce": 2, "all-to-all": 1 / ranks}.get(kind, 1)


def _round_trips(kind: str, ranks: int) -> float:
    """A small all-reduce goes up a tree and down again. A ring passes every rank, one after the other."""
    is_ring = kind in (Move.ALL_GATHER.value, Move.REDUCE_SCATTER.value)
    return max(math.log2(ranks), (ranks - 1) / 2 if is_ring else 0)


def _within(level: IntraNode, kind: str, ranks: int) -> tuple[float, float]:
    link = level.link(kind, ranks)
    return link.latency_microseconds * 1e-6 if ranks > 1 else 0.0, link.gbytes_per_second * 1e9


def _over_the_network(cluster: Cluster, kind: Any, ranks: int, stride: int) -> tuple[float, float]:
    network, joined = cluster.inter_node, cluster.joined_devices
    members = max(1, min(ranks, joined // stride))  # in one node, or one domain
    level = cluster.domain if cluster.domain and joined > cluster.devices_per_node else cluster.intra_node
    inner = level.link(kind, members)
    node_rate, latency = network.gbit_per_node / 8 * NETWORK_EFFICIENCY, network.latency_microseconds
    if link := network.measured.get(kind):
        node_rate, latency = link.gbytes_per_second, link.latency_microseconds / _round_trips(kind, link.ranks)
    latency = max(inner.latency_microseconds, latency * _round_trips(kind, ranks))
    # A ring leaves each node once, so its members there pool their shares of the network.
    # Of an all-to-all, what goes to the members of one's own node stays off the network.
    pooled = {SEND: 1, "all-to-all": (ranks - 1) / max(ranks - members, 1)}.get(kind, members)
    share = node_rate / cluster.devices_per_node
    rate = share if members == 1 else min(inner.gbytes_per_second, share * pooled)
    return latency * 1e-6 if ranks > 1 else 0.0, rate * 1e9


@dataclass(frozen=True)
class Group:
    """Ranks that take part in a collective, while every other such group of the job does the same."""

    ranks: int
    links: Mapping[str, tuple[float, float]]
    """For each kind of transfer, its seconds when empty and its bus bytes per second."""

    @classmethod
    def of(cls, cluster: Cluster, ranks: int, stride: int) -> "Group":
        """`ranks` ranks that lie `stride` apart."""
        for width, level in ((cluster.devices_per_node, cluster.intra_node), (cluster.joined_devices, cluster.domain)):
            if level and (width == cluster.devices or width % (ranks * stride) == 0):
                return cls(ranks, {kind: _within(level, kind, ranks) for kind in _KINDS})
        return cls(ranks, {kind: _over_the_network(cluster, kind, ranks, stride) for kind in _KINDS})

    def transfer_seconds(self, move: Move, whole_bytes: float) -> float:
        """The part of a collective's time that grows with its size."""
        return whole_bytes * bus_share(move.value, self.ranks) / self.links[move.value][1]

    def startup_seconds(self, move: Move) -> float:
        return self.links[move.value][0]

    def seconds(self, move: Move, whole_bytes: float) -> float:
        return self.startup_seconds(move) + self.transfer_seconds(move, whole_bytes)


def stride_between(cluster: Cluster, submeshes: int, first: int, second: int) -> int:
    """For the `Group` of a rank of one submesh and its peer in another."""
    width = cluster.devices // submeshes
    low, high = min(first, second) * width, (max(first, second) + 1) * width - 1
    left = (size for size in (cluster.joined_devices, cluster.devices_per_node) if low // size != high // size)
    return next(left, 1)
