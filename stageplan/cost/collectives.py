"""How long collectives and sends take: a latency, and the bytes on the slowest link over its rate."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stageplan.cluster.cluster import Cluster, InterNode, IntraNode
from stageplan.sharding.types import Move

NETWORK_EFFICIENCY = 0.9
"""Of a node's nominal rate, for large messages."""
_NODES_ON_A_SWITCH = 8
SEND = "send"
_KINDS = (*(move.value for move in Move if move.communicates), SEND)


def bus_share(kind: str, ranks: int) -> float:
    """How many times its whole tensor a collective puts on each rank's link."""
    if kind == SEND:
        return 1.0
    return (ranks - 1) / ranks * {"all-reduce": 2, "all-to-all": 1 / ranks}.get(kind, 1)


def _is_ring(kind: str) -> bool:
    return kind in (Move.ALL_GATHER.value, Move.REDUCE_SCATTER.value)


def _round_trips(kind: str, ranks: float) -> float:
    """A small all-reduce goes up a tree and down again. A ring passes every rank, one after the other."""
    return max(math.log2(ranks), (ranks - 1) / 2 if _is_ring(kind) else 0)


def _slowdown(network: InterNode, nodes: float) -> float:
    """A collective goes at the pace of its slowest link, and the more switches it spans, the likelier one is shared."""
    return 1 + network.congestion * math.log2(max(nodes / _NODES_ON_A_SWITCH, 1))


def _within(level: IntraNode, kind: str, ranks: int) -> tuple[float, float]:
    link = level.link(kind, ranks)
    return link.latency_microseconds * 1e-6 if ranks > 1 else 0.0, link.gbytes_per_second * 1e9


def _over_the_network(cluster: Cluster, kind: Any, ranks: int, stride: int) -> tuple[float, float]:
    network, joined = cluster.inter_node, cluster.joined_devices
    members = max(1, min(ranks, joined // stride))  # in one node, or one domain
    level = cluster.domain if cluster.domain and joined > cluster.devices_per_node else cluster.intra_node
    inner, nodes = level.link(kind, members), max(ranks / members, 2)
    node_rate, latency = network.gbit_per_node / 8 * NETWORK_EFFICIENCY, network.latency_microseconds
    if link := network.measured.get(kind):
        node_rate = link.gbytes_per_second * _slowdown(network, link.ranks)
        latency = link.latency_microseconds / _round_trips(kind, link.ranks)
    if _is_ring(kind):  # only one hop in each node is over the network
        latency = latency * _round_trips(kind, nodes) + level.latency_microseconds * max(ranks - nodes, 0) / 2
    else:
        latency *= _round_trips(kind, ranks)
    latency = max(inner.latency_microseconds, latency)
    # A ring leaves each node once, so its members there pool their shares of the network.
    # Of an all-to-all, what goes to the members of one's own node stays off the network.
    pooled = {SEND: 1, "all-to-all": (ranks - 1) / max(ranks - members, 1)}.get(kind, members)
    share = node_rate / _slowdown(network, nodes) / cluster.devices_per_node
    rate = share if members == 1 else min(inner.gbytes_per_second, share * pooled)
    return latency * 1e-6 if ranks > 1 else 0.0, rate * 1e9


@dataclass(frozen=True)
class Group:
    """Ranks that take part in a collective, while every other such group of the job does the same."""

    ranks: int
    links: Mapping[str, tuple[float, float]]
    """For each kind of transfer, its seconds when empty and its bus bytes per second."""
    idle_share: float = 0
    """Of a transfer's time, in which a CPU only waits for the network and can compute. Within a host it copies."""

    @classmethod
    def of(cls, cluster: Cluster, ranks: int, stride: int) -> "Group":
        """`ranks` ranks that lie `stride` apart."""
        for width, level in ((cluster.devices_per_node, cluster.intra_node), (cluster.joined_devices, cluster.domain)):
            if level and (width == cluster.devices or width % (ranks * stride) == 0):
                return cls(ranks, {kind: _within(level, kind, ranks) for kind in _KINDS})
        links, kind = {kind: _over_the_network(cluster, kind, ranks, stride) for kind in _KINDS}, Move.ALL_GATHER.value
        busy_share = links[kind][1] / _within(cluster.intra_node, kind, 2)[1] if cluster.device.kind == "cpu" else 1
        return cls(ranks, links, max(1 - busy_share, 0))

    def __hash__(self) -> int:
        return hash((self.ranks, *self.links.values()))

    def transfer_seconds(self, move: Move, whole_bytes: float) -> float:
        """The part of a collective's time that grows with its size."""
        return whole_bytes * bus_share(move.value, self.ranks) / self.links[move.value][1]

    def startup_seconds(self, move: Move) -> float:
        return self.links[move.value][0]

    def seconds(self, move: Move, whole_bytes: float) -> float:
        return self.startup_seconds(move) + self.transfer_seconds(move, whole_bytes)

    def seconds_in_pairs(self, move: Move, whole_bytes: float) -> float:
        """If each rank sends each other its part, and not by the backend's own collective."""
        latency_seconds, rate = self.links[SEND]
        return (self.ranks - 1) * latency_seconds + whole_bytes * bus_share(move.value, self.ranks) / rate


def stride_between(cluster: Cluster, submeshes: int, first: int, second: int) -> int:
    """For the `Group` of a rank of one submesh and its peer in another."""
    width = cluster.devices // submeshes
    low, high = min(first, second) * width, (max(first, second) + 1) * width - 1
    left = (size for size in (cluster.joined_devices, cluster.devices_per_node) if low // size != high // size)
    return next(left, 1)
