"""Measures the running job's devices and links. All ranks work at once, as in a step, and the slowest counts."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import sympy
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn import functional

from stageplan.cluster.cluster import Cluster, Device, InterNode, IntraNode, Link
from stageplan.cluster.detect import detected
from stageplan.cost.collectives import NETWORK_EFFICIENCY, bus_share
from stageplan.cost.pricing import tiled_flops
from stageplan.report.progress import status
from stageplan.runtime.distributed.job import Job
from stageplan.torch_internals import all_gather_single, pytree, reduce_scatter_single

_SECONDS_EACH = 0.15
_PASSES = 5
_KINDS = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all", "send")


def calibrate(job: Job | None = None) -> Cluster:
    """Everything is measured in several passes, so that a slow spell of the machine spoils no one figure."""
    job = job or Job(timeout_seconds=600)
    base, _ = detected()
    bench, passes = _Bench(job, base), []
    with status("Measuring", quiet_seconds=0 if job.rank == 0 else math.inf) as report:
        for number in range(_PASSES):
            report(f"Measuring the devices and links: pass {number + 1} of {_PASSES}")
            parts = {"device": bench.device(), "intra_node": bench.intra_node(), "inter_node": bench.inter_node()}
            passes.append({name: part.model_dump() for name, part in parts.items()})
    medians = pytree.tree_map(lambda *each: None if None in each else statistics.median_low(each), *passes)
    fields = base.model_dump() | medians | {"name": f"{base.name}, calibrated"}
    cluster = job.from_first_rank(lambda: Cluster.model_validate(fields))
    bench.close()
    return cluster


class _Bench:
    def __init__(self, job: Job, base: Cluster) -> None:
        self._job, self._base = job, base
        self._is_gpu = job.device.type == "cuda"
        self._large_bytes = 2**28 if self._is_gpu else 2**22
        width, firsts = base.devices_per_node, range(job.ranks)
        self._within_node = {
            ranks: job.own_group([range(first, first + ranks) for first in firsts[::ranks]])
            for ranks in sympy.divisors(width)[1:]
        }
        self._between_nodes = job.own_group([firsts[first::width] for first in range(width)])

    def close(self) -> None:
        """NCCL's buffers would otherwise take memory from the training that follows."""
        for group in (*self._within_node.values(), self._between_nodes):
            dist.destroy_process_group(group)

    def _tensor(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        generator = torch.Generator(self._job.device)  # the user's own stream is left alone
        return torch.randn(shape, generator=generator, dtype=dtype, device=self._job.device)

    def _seconds(self, work: Callable[[], object]) -> float:
        """The mean of enough repeats to hide the waits at their ends."""

        def timed(repeats: int) -> float:
            dist.barrier(self._job.host)
            start = time.perf_counter()
            for _ in range(repeats):
                work()
            if self._is_gpu:
                torch.cuda.synchronize()
            slowest = torch.tensor([time.perf_counter() - start], dtype=torch.float64, device="cpu")
            dist.all_reduce(slowest, dist.ReduceOp.MAX, group=self._job.host)
            return float(slowest) / repeats

        timed(1)  # the first call loads kernels and opens connections
        return timed(max(1, min(int(_SECONDS_EACH / timed(1)), 500)))

    def device(self) -> Device:
        device = self._base.device
        if self._is_gpu:
            count = torch.cuda.get_device_properties(self._job.device).multi_processor_count
            device = device.model_copy(update={"multiprocessors": count})
        rates = {dtype: self._matrix_rate(device, dtype) for dtype in (torch.bfloat16, torch.float32)}
        usual = torch.bfloat16 if self._is_gpu else torch.float32
        large = self._tensor(self._large_bytes // 4)
        host_seconds = 0 if self._is_gpu else self._update_seconds(8)
        elements = 2**24 if self._is_gpu else 2**18  # a usual weight matrix
        update_seconds = self._update_seconds(elements)
        figures = {
            "tflops_16_bit": rates[torch.bfloat16] / 1e12,
            "tflops_32_bit": rates[torch.float32] / 1e12,
            "attention_share": min(self._attention_rate(usual) / rates[usual], 1),
            "memory_gbytes_per_second": 8 * 2 * large.nbytes / self._seconds(lambda: _chain(large, 8)) / 1e9,
            # A GPU's smallest kernels are quicker than their launches.
            "dispatch_microseconds" if self._is_gpu else "launch_microseconds": self._launch_seconds() * 1e6,
            "host_microseconds": host_seconds * 1e6,
            "update_gbytes_per_second": 4 * elements / max(update_seconds - host_seconds, update_seconds / 4) / 1e9,
            "overlap": self._overlap() if self._is_gpu and self._job.ranks > 1 else device.overlap,
        }
        return Device.model_validate(device.model_dump() | {name: _rounded(x) for name, x in figures.items()})

    def _matrix_rate(self, device: Device, dtype: torch.dtype) -> float:
        """As in a model, the factors are not in the cache, and the results stay alive."""
        side, count = (8192, 2) if self._is_gpu else (384, 32)
        factors = self._tensor(count, 2, side, side, dtype=dtype)
        seconds = self._seconds(lambda: [left @ right.T for left, right in factors]) / count
        return tiled_flops(device, 2 * side**3, (side, side)) / seconds

    def _attention_rate(self, dtype: torch.dtype) -> float:
        heads, length, width = (32, 8192, 128) if self._is_gpu else (16, 256, 64)
        query = self._tensor(1, heads, length, width, dtype=dtype).requires_grad_()

        def both_passes() -> None:
            result = functional.scaled_dot_product_attention(query, query, query, is_causal=True)
            torch.autograd.grad(result, query, result)

        return 3.5 * 2 * heads * length**2 * width / self._seconds(both_passes)

    def _launch_seconds(self) -> float:
        tiny, count = self._tensor(8).requires_grad_(), 100
        return self._seconds(lambda: torch.autograd.grad(_chain(tiny, count)[-1].sum(), tiny)) / count / 2

    def _update_seconds(self, elements: int) -> float:
        """For Adam to update one parameter."""
        mesh = DeviceMesh.from_group(self._job.world, self._job.device.type)
        parameters = [DTensor.from_local(self._tensor(elements), mesh).requires_grad_() for _ in range(16)]
        for parameter in parameters:
            parameter.grad = parameter.detach().clone()
        return self._seconds(torch.optim.AdamW(parameters).step) / len(parameters)

    def _overlap(self) -> float:
        matrix, whole = self._tensor(8192, 8192, dtype=torch.bfloat16), self._tensor(self._large_bytes // 4)

        def work(products: int, sums: int) -> None:
            running = [dist.all_reduce(whole, group=self._job.world, async_op=True) for _ in range(sums)]
            for _ in range(products):
                torch.mm(matrix, matrix)
            for each in running:
                each.wait()

        whole.zero_()
        one_product, one_sum = self._seconds(lambda: work(1, 0)), self._seconds(lambda: work(0, 1))
        products = math.ceil(2 * one_sum / one_product)
        return min(max(1 - (self._seconds(lambda: work(products, 1)) - products * one_product) / one_sum, 0), 1)

    def intra_node(self) -> IntraNode:
        width = self._base.devices_per_node
        measured: dict[Any, list[Link]] = {kind: [] for kind in _KINDS}
        small_bytes = 2**24 if self._is_gpu else 2**12  # NCCL runs smaller ones by another protocol, on another line
        for ranks, group in self._within_node.items():
            for kind in _KINDS if ranks == 2 else _KINDS[:-1]:
                measured[kind].append(self._link(kind, group, ranks, small_bytes))
        if width == 1:
            return self._base.intra_node
        narrowest, widest = measured["all-gather"][0], measured["all-gather"][-1]
        return IntraNode(
            gbytes_per_second=widest.gbytes_per_second,
            latency_microseconds=narrowest.latency_microseconds,
            measured={kind: links for kind, links in measured.items() if links},
        )

    def inter_node(self) -> InterNode:
        """Each rank sums with its peers in the other nodes, so that all of a node's network is in use."""
        nodes, width = self._base.nodes, self._base.devices_per_node
        if nodes == 1:
            return self._base.inter_node
        link = self._link("all-reduce", self._between_nodes, nodes, 2**12)
        return InterNode(
            gbit_per_node=_rounded(link.gbytes_per_second * 8 * width / NETWORK_EFFICIENCY),
            latency_microseconds=_rounded(link.latency_microseconds / math.log2(nodes)),
        )

    def _link(self, kind: str, group: dist.ProcessGroup, ranks: int, small_bytes: int) -> Link:
        """The straight line through the times of a transfer of `small_bytes` and a large one."""
        sizes = [max(size // 4 // ranks**2, 1) * ranks**2 for size in (small_bytes, self._large_bytes)]
        small, large = (self._within_a_step(self._transfer(kind, group, ranks, elements)) for elements in sizes)
        element_seconds = max(large - small, large / 4) / (sizes[1] - sizes[0])
        rate, latency = 4 * bus_share(kind, ranks) / element_seconds, max(small - sizes[0] * element_seconds, 0)
        return Link(ranks=ranks, gbytes_per_second=_rounded(rate / 1e9), latency_microseconds=_rounded(latency * 1e6))

    def _within_a_step(self, transfer: Callable[[], object]) -> float:
        """Between computations, a transfer on CPUs must also wake its threads and wait for the slowest rank."""
        if self._is_gpu:
            return self._seconds(transfer)
        matrix, spent = self._tensor(384, 384), []

        def both() -> None:
            torch.mm(matrix, matrix)
            start = time.perf_counter()
            transfer()
            spent.append(time.perf_counter() - start)

        self._seconds(both)
        return statistics.mean(self._job.gather(statistics.mean(spent[1:])))

    def _transfer(self, kind: str, group: dist.ProcessGroup, ranks: int, elements: int) -> Callable[[], object]:
        whole = torch.zeros(elements, device=self._job.device)
        part, other, rank = whole[: elements // ranks].clone(), whole[: elements // ranks].clone(), dist.get_rank(group)
        return {
            "all-gather": lambda: all_gather_single(whole, part, group=group),
            "reduce-scatter": lambda: reduce_scatter_single(part, whole, group=group),
            "all-reduce": lambda: dist.all_reduce(whole, group=group),
            "all-to-all": lambda: dist.all_to_all_single(other, part, group=group),
            "send": lambda: (
                dist.recv(whole, group=group, group_src=0) if rank else dist.send(whole, group=group, group_dst=1)
            ),
        }[kind]


def _chain(tensor: torch.Tensor, length: int) -> list[torch.Tensor]:
    """Elementwise operators, whose results stay alive as activations do."""
    results = [tensor]
    for _ in range(length):
        results.append(results[-1] * 0.5)
    return results


def _rounded(number: float) -> float:
    return float(f"{number:.3g}")
