"""Times the collectives that plans use, within a node, within a domain, and between nodes."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from stageplan.cluster.cluster import Cluster, InterNode, IntraNode, Link
from stageplan.cost.collectives import NETWORK_EFFICIENCY, SEND, bus_share
from stageplan.runtime.measuring.timer import Timer, Work, rounded
from stageplan.torch_internals import all_gather_single, reduce_scatter_single

_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all")
_LEAST_BYTES, _MOST_GROWTH = 256, 16
_LONG_TRANSFER_SECONDS = 0.15
"""A transfer that takes so long shows the link's rate, also behind a limiter that lets a burst pass."""
_WIDEST_ALL_TO_ALL = 16
"""Between nodes. It connects every pair of its ranks, which is slow."""


class Links:
    """Every rank makes each call. The groups are made when they are first needed."""

    def __init__(self, timer: Timer, base: Cluster) -> None:
        self._timer, self._job, self._base = timer, timer.job, base
        self._most_bytes = 2**28 if timer.is_gpu else 2**22
        self._groups: dict[tuple[int, int], dist.ProcessGroup] = {}
        self.neighbour_rates: dict[tuple[int, int], float] = {}
        """After `inter_node`: the gigabytes a second between pairs of ranks, in neighbouring nodes or domains."""

    def close(self) -> None:
        """NCCL's buffers would otherwise take memory from the training that follows."""
        for group in self._groups.values():
            dist.destroy_process_group(group)

    def _group(self, ranks: int, stride: int) -> dist.ProcessGroup:
        if (ranks, stride) not in self._groups:
            grid = torch.arange(self._job.ranks, device="cpu").view(-1, ranks, stride)
            with self._timer.off_the_clock():  # NCCL can take many seconds to connect, which it does at the first use
                group = self._groups[ranks, stride] = self._job.own_group(grid.mT.flatten(0, 1).tolist())
                self._timer.own_seconds(self._transfer("all-reduce", group, _LEAST_BYTES)[0])
        return self._groups[ranks, stride]

    def among(self, widths: Sequence[int]) -> IntraNode:
        """Among so many neighbouring ranks, the narrowest first."""
        measured: dict[Any, list[Link]] = {}
        timing = self._timer.seconds if self._timer.is_gpu else self._between_computations
        for ranks in widths:
            group = self._group(ranks, 1)
            large = self._long_transfer_bytes(group)
            small = min(2**24 if self._timer.is_gpu else 2**12, large // 8)  # NCCL has another protocol for less
            for kind in (*_COLLECTIVES, *[SEND] * (ranks == 2)):
                measured.setdefault(kind, []).append(self._link(kind, group, small, large, timing))
        narrowest, widest = measured["all-gather"][0], measured["all-gather"][-1]
        return IntraNode(
            gbytes_per_second=widest.gbytes_per_second,
            latency_microseconds=narrowest.latency_microseconds,
            measured=measured,
        )

    def inter_node(self) -> InterNode:
        """Each rank works with its peers in the other nodes or domains, so that all of a node's network is in use."""
        stride, width = self._base.joined_devices, self._base.devices_per_node
        ranks, links = self._job.ranks // stride, dict[Any, Link]()
        group = self._group(ranks, stride)
        on_the_link = self._long_transfer_bytes(group) * bus_share("all-reduce", ranks)
        for kind in _COLLECTIVES if ranks <= _WIDEST_ALL_TO_ALL else _COLLECTIVES[:-1]:
            large = min(round(on_the_link / bus_share(kind, ranks)), self._most_bytes)
            if not (links and self._timer.is_late):
                links[kind] = self._link(kind, group, min(2**12, large // 16), large, self._timer.seconds)
        latency = rounded(links["all-reduce"].latency_microseconds / math.log2(ranks))
        if not self._timer.is_late:
            self.neighbour_rates = self._neighbour_rates(group, stride, round(on_the_link))
            slowest = rounded(min(self.neighbour_rates.values()))
            links[SEND] = Link(ranks=2, gbytes_per_second=slowest, latency_microseconds=latency)
        of_a_node = {
            kind: link.model_copy(update={"gbytes_per_second": rounded(width * link.gbytes_per_second)})
            for kind, link in links.items()
        }
        best = max(of_a_node[kind].gbytes_per_second for kind in _COLLECTIVES[:2] if kind in links)
        figures = {"gbit_per_node": rounded(8 * best / NETWORK_EFFICIENCY), "latency_microseconds": latency}
        return self._base.inter_node.model_copy(update=figures | {"measured": of_a_node})

    def _neighbour_rates(self, group: dist.ProcessGroup, stride: int, size: int) -> dict[tuple[int, int], float]:
        """Around the ring, in turns in which no rank has two partners."""
        count, own, found = dist.get_world_size(group), dist.get_rank(group), {}
        sent, received = torch.zeros(2, max(size // 4, 1), dtype=torch.float32, device=self._job.device)
        pairs = [(at, (at + 1) % count) for at in range(count if count > 2 else 1)]
        even = count - count % 2

        def exchange(other: int | None) -> None:
            both: Any = (dist.irecv, received), (dist.isend, sent)  # in the other order, gloo sends one way at a time
            calls = [
                dist.P2POp(call, tensor, group=group, group_peer=other) for call, tensor in both if other is not None
            ]
            for work in dist.batch_isend_irecv(calls) if calls else ():
                work.wait()

        for turn in filter(None, (pairs[:even:2], pairs[1:even:2], pairs[even:])):
            other = next((sum(pair) - own for pair in turn if own in pair), None)
            self._timer.once(work := functools.partial(exchange, other))
            seconds = min(self._timer.own_seconds(work) for _ in range(2))
            if other is not None:
                found[self._job.rank, self._job.rank + (other - own) * stride] = sent.nbytes / seconds / 1e9
        rates = {pair: rate for each in self._job.gather(found) for pair, rate in each.items()}
        return {(low, high): min(rate, rates[high, low]) for (low, high), rate in rates.items() if low < high}

    def _long_transfer_bytes(self, group: dist.ProcessGroup) -> int:
        """It grows from a few bytes, so that a very slow link takes no longer to time than a fast one."""
        size, work = _LEAST_BYTES, self._transfer("all-reduce", group, _LEAST_BYTES)[0]
        empty = seconds = min(self._timer.once(work) for _ in range(2))
        while size < self._most_bytes and seconds - empty < _LONG_TRANSFER_SECONDS / 2:
            growth = min(_LONG_TRANSFER_SECONDS / max(seconds - empty, 1e-9), _MOST_GROWTH)
            size = min(round(size * growth), self._most_bytes)
            work = self._transfer("all-reduce", group, size)[0]
            if (seconds := self._timer.once(work)) - empty >= _LONG_TRANSFER_SECONDS / 2:
                seconds = min(seconds, self._timer.once(work))  # it may have been held up by something else
        return size

    def _link(
        self, kind: str, group: dist.ProcessGroup, small: int, large: int, timing: Callable[[Work], float]
    ) -> Link:
        """The straight line through the times of a small transfer and a large one."""
        ranks, transfers = dist.get_world_size(group), (self._transfer(kind, group, size) for size in (small, large))
        (short, few), (long, many) = ((timing(work), size) for work, size in transfers)
        byte_seconds = max(long - short, long / 4) / max(many - few, many / 2)
        rate, latency = bus_share(kind, ranks) / byte_seconds, max(short - few * byte_seconds, 0)
        return Link(ranks=ranks, gbytes_per_second=rounded(rate / 1e9), latency_microseconds=rounded(latency * 1e6))

    def _between_computations(self, transfer: Work) -> float:
        """There, a transfer on CPUs must also wake its threads and wait for the slowest rank."""
        matrix, spent = torch.ones(384, 384, device=self._job.device), []

        def both() -> None:
            torch.mm(matrix, matrix)
            start = time.perf_counter()
            transfer()
            spent.append(time.perf_counter() - start)

        self._timer.seconds(both)
        return statistics.mean(self._job.gather(statistics.mean(spent[1:])))

    def _transfer(self, kind: str, group: dist.ProcessGroup, size: int) -> tuple[Work, int]:
        """Of a whole tensor of about so many bytes, and how many it has."""
        ranks, rank = dist.get_world_size(group), dist.get_rank(group)
        unit = ranks**2 if kind == "all-to-all" else ranks
        whole = torch.zeros(max(size // 4 // unit, 1) * unit, dtype=torch.float32, device=self._job.device)
        part, other = (whole[: len(whole) // ranks].clone() for _ in range(2))
        works: dict[str, Work] = {
            "all-gather": lambda: all_gather_single(whole, part, group=group),
            "reduce-scatter": lambda: reduce_scatter_single(part, whole, group=group),
            "all-reduce": lambda: dist.all_reduce(whole, group=group),
            "all-to-all": lambda: dist.all_to_all_single(other, part, group=group),
            SEND: lambda: (
                dist.recv(whole, group=group, group_src=0) if rank else dist.send(whole, group=group, group_dst=1)
            ),
        }
        return works[kind], whole.nbytes
