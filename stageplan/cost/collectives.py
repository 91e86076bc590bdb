"""How long collectives and sends take."""

import math
from dataclasses import dataclass

from stageplan.cluster.cluster import Cluster
from stageplan.sharding.types import Move

_NETWORK_EFFICIENCY = 0.9  # of the nominal rate, for large messages
_PASSES = {Move.ALL_GATHER: 1, Move.REDUCE_SCATTER: 1, Move.ALL_REDUCE: 2, Move.ALL_TO_ALL: 1}


@dataclass(frozen=True)
class Group:
    """Ranks that take part in a collective, while every other such group of the job does the same."""

    ranks: int
    bytes_per_second: float
    """Of a ring through the group."""
    direct_bytes_per_second: float
    """Of a rank that sends straight to the others."""
    latency_seconds: float

    @classmethod
    def of(cls, cluster: Cluster, ranks: int, stride: int) -> "Group":
        """`ranks` ranks that lie `stride` apart."""
        inside = cluster.intra_node.gbytes_per_second * 1e9
        if cluster.nodes == 1 or cluster.devices_per_node % (ranks * stride) == 0:
            return cls(ranks, inside, inside, cluster.intra_node.latency_microseconds * 1e-6)
        # A ring leaves each node once, so its members there pool their shares of the network.
        share = cluster.inter_node.gbit_per_node * 1e9 / 8 * _NETWORK_EFFICIENCY / cluster.devices_per_node
        members = max(1, min(ranks, cluster.devices_per_node // stride))
        return cls(
            ranks, min(inside, share * members), min(inside, share), cluster.inter_node.latency_microseconds * 1e-6
        )

    def transfer_seconds(self, move: Move, whole_bytes: float) -> float:
        """The part of a collective's time that grows with its size."""
        foreign_bytes = whole_bytes * (self.ranks - 1) / self.ranks
        if move == Move.ALL_TO_ALL:
            return foreign_bytes / self.ranks / self.direct_bytes_per_second
        return _PASSES[move] * foreign_bytes / self.bytes_per_second

    def startup_seconds(self) -> float:
        return self.latency_seconds * math.log2(self.ranks)

    def seconds(self, move: Move, whole_bytes: float) -> float:
        return self.startup_seconds() + self.transfer_seconds(move, whole_bytes)

    def send_seconds(self, sent_bytes: float) -> float:
        return self.latency_seconds + sent_bytes / self.direct_bytes_per_second
