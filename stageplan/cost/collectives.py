"""How long collectives and sends take: a latency, and the bytes on the slowest link over its rate."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from stageplan.cluster.cluster import Cluster
from stageplan.sharding.types import Move

NETWORK_EFFICIENCY = 0.9
"""Of a node's nominal rate, for large messages. Congestion beyond a node's own adapters is not modelled."""
SEND = "send"
_COLLECTIVES = tuple(move.value for move in Move if move.communicates)


def bus_share(kind: str, ranks: int) -> float:
    """How many times its whole tensor a collective puts on each rank's link."""
    if kind == SEND:
        return 1.0
    return (ranks - 1) / ranks * {"all-reduce": 2, "all-to-all": 1 / ranks}.get(kind, 1)


def _round_trips(kind: str, ranks: int) -> float:
    """A small all-reduce goes up a tree and down again. A ring passes every rank, one after the other."""
    is_ring = kind in (Move.ALL_GATHER.value, Move.REDUCE_SCATTER.value)
    return max(math.log2(ranks), (ranks - 1) / 2 if is_ring else 0)


@dataclass(frozen=True)
class Group:
    """Ranks that take part in a collective, while every other such group of the job does the same."""

    ranks: int
    links: Mapping[str, tuple[float, float]]
    """For each kind of transfer, its seconds when empty and its bus bytes per second."""

    @classmethod
    def of(cls, cluster: Cluster, ranks: int, stride: int) -> "Group":
        """`ranks` ranks that lie `stride` apart."""
        is_inside = cluster.nodes == 1 or cluster.devices_per_node % (ranks * stride) == 0
        members = ranks if is_inside else max(1, min(ranks, cluster.devices_per_node // stride))
        share = cluster.inter_node.gbit_per_node * 1e9 / 8 * NETWORK_EFFICIENCY / cluster.devices_per_node
        links = {}
        for kind in (*_COLLECTIVES, SEND):
            link = cluster.intra_node.link(kind, members)
            latency, rate = link.latency_microseconds * 1e-6, link.gbytes_per_second * 1e9
            if not is_inside:
                latency = max(latency, cluster.inter_node.latency_microseconds * 1e-6 * _round_trips(kind, ranks))
                # A ring leaves each node once, so its members there pool their shares of the network.
                # Of an all-to-all, what goes to the members of one's own node stays off the network.
                pooled = {SEND: 1, "all-to-all": (ranks - 1) / max(ranks - members, 1)}.get(kind, members)
                rate = share if members == 1 else min(rate, share * pooled)
            links[kind] = latency if ranks > 1 else 0.0, rate
        return cls(ranks, links)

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
    shares_node = low // cluster.devices_per_node == high // cluster.devices_per_node
    return 1 if shares_node else cluster.devices_per_node
