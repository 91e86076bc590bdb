"""Names a node, a link or a GPU that is far slower than the rest. A step goes at the pace of the slowest."""

import statistics
from collections.abc import Iterator, Mapping, Sequence

_SLOW_LINK, _SLOW_DEVICE = 3, 1.5
"""The factors by which they must fall short."""
_MOST_NAMED = 4


def slow_links(rates: Mapping[tuple[int, int], float], nodes: Sequence[str]) -> Iterator[str]:
    """`rates` are between pairs of ranks, in gigabytes a second. `nodes` has the name of each rank's node."""
    usual = sorted(rates.values())[len(rates) * 3 // 4] if rates else 0
    slow = {pair: rate for pair, rate in rates.items() if rate * _SLOW_LINK < usual}

    def said(what: str, rate: float) -> str:
        return f"{what} carries {8 * rate:.3g} Gbit/s for a rank, where the others carry {8 * usual:.3g}."

    by_node: dict[str, set[tuple[int, int]]] = {}
    for pair in rates:
        for rank in pair:
            by_node.setdefault(nodes[rank], set()).add(pair)
    found = []
    for node, pairs in by_node.items():
        others = {nodes[rank] for pair in pairs for rank in pair} - {node}
        if len(others) > 1 and pairs <= slow.keys():
            found.append(said(f"The network of {node}", max(map(slow.pop, pairs))))
    for (low, high), rate in slow.items():
        found.append(said(f"The link between rank {low} on {nodes[low]} and rank {high} on {nodes[high]}", rate))
    yield from found[:_MOST_NAMED]


def slow_devices(seconds: Sequence[float], nodes: Sequence[str]) -> Iterator[str]:
    """`seconds` has each rank's, for the same product."""
    usual = statistics.median_low(seconds)
    for rank in [rank for rank, own in enumerate(seconds) if own > _SLOW_DEVICE * usual][:_MOST_NAMED]:
        yield f"The GPU of rank {rank} on {nodes[rank]} takes {seconds[rank] / usual:.1f} times as long as the others."
