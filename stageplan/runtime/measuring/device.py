"""Times a device's matrix products, attention, memory, launches and optimizer."""

import math
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn import functional

from stageplan.cluster.cluster import Device
from stageplan.cost.pricing import tiled_flops
from stageplan.regions.attention import fused
from stageplan.regions.attention.bands import OPEN, Band
from stageplan.runtime.measuring.timer import Timer, rounded


class DeviceRates:
    """Every rank makes each call."""

    def __init__(self, timer: Timer, base: Device, with_overlap: bool) -> None:
        """Timing the overlap takes large sums over the whole job, which are long on a slow network."""
        self._timer, self._job, self._base, self._with_overlap = timer, timer.job, base, with_overlap
        # Before the A100, bfloat16 has no fused attention.
        is_old = timer.is_gpu and not torch.cuda.is_bf16_supported(including_emulation=False)
        self._half = torch.float16 if is_old else torch.bfloat16
        self._large_bytes = 2**28 if timer.is_gpu else 2**22

    def _tensor(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        generator = torch.Generator(self._job.device)  # the user's own stream is left alone
        return torch.randn(shape, generator=generator, dtype=dtype, device=self._job.device)

    def product_seconds_by_rank(self) -> list[float]:
        """On GPUs."""
        matrix = self._tensor(4096, 4096, dtype=self._half)
        return self._job.gather(min(self._timer.own_seconds(lambda: matrix @ matrix, 20) for _ in range(3)))

    def measured(self) -> Device:
        device = self._base
        if self._timer.is_gpu:
            count = torch.cuda.get_device_properties(self._job.device).multi_processor_count
            device = device.model_copy(update={"multiprocessors": count})
        rates = {dtype: self._matrix_rate(device, dtype) for dtype in (self._half, torch.float32)}
        usual = self._half if self._timer.is_gpu else torch.float32
        large = self._tensor(self._large_bytes // 4)
        host_seconds = 0 if self._timer.is_gpu else self._update_seconds(8)
        elements = 2**24 if self._timer.is_gpu else 2**18  # a usual weight matrix
        update_seconds = self._update_seconds(elements)
        figures = {
            "tflops_16_bit": rates[self._half] / 1e12,
            "tflops_32_bit": rates[torch.float32] / 1e12,
            "attention_share": min(self._attention_rate(_plain_attention, usual) / rates[usual], 1),
            "masked_attention_share": min(self._attention_rate(_masked_attention, usual) / rates[usual], 1),
            "memory_gbytes_per_second": 8 * 2 * large.nbytes / self._timer.seconds(lambda: _chain(large, 8)) / 1e9,
            # A GPU's smallest kernels are quicker than their launches.
            "dispatch_microseconds" if self._timer.is_gpu else "launch_microseconds": self._launch_seconds() * 1e6,
            "host_microseconds": host_seconds * 1e6,
            "update_gbytes_per_second": 4 * elements / max(update_seconds - host_seconds, update_seconds / 4) / 1e9,
            "overlap": self._overlap() if self._with_overlap else device.overlap,
        }
        return Device.model_validate(device.model_dump() | {name: rounded(x) for name, x in figures.items()})

    def _matrix_rate(self, device: Device, dtype: torch.dtype) -> float:
        """As in a model, the factors are not in the cache, and the results stay alive."""
        side, count = (8192, 2) if self._timer.is_gpu else (384, 32)
        factors = self._tensor(count, 2, side, side, dtype=dtype)
        seconds = self._timer.seconds(lambda: [left @ right.T for left, right in factors]) / count
        return tiled_flops(device, 2 * side**3, (side, side)) / seconds

    def _attention_rate(self, both_passes: Callable[[torch.Tensor], None], dtype: torch.dtype) -> float:
        # A GPU without a fused kernel needs 3 GiB for the smaller size, and 25 for the larger.
        on_gpu = (32, 8192, 128) if self._base.memory_gib > 60 else (16, 4096, 128)
        heads, length, width = on_gpu if self._timer.is_gpu else (16, 256, 64)
        query = self._tensor(1, length, heads, width, dtype=dtype)
        return 3.5 * 2 * heads * length**2 * width / self._timer.seconds(lambda: both_passes(query))

    def _launch_seconds(self) -> float:
        tiny, count = self._tensor(8).requires_grad_(), 100
        return self._timer.seconds(lambda: torch.autograd.grad(_chain(tiny, count)[-1].sum(), tiny)) / count / 2

    def _update_seconds(self, elements: int) -> float:
        """For Adam to update one parameter."""
        mesh = DeviceMesh.from_group(self._job.world, self._job.device.type)
        count = 4 if self._timer.is_gpu else 16
        parameters = [DTensor.from_local(self._tensor(elements), mesh).requires_grad_() for _ in range(count)]
        for parameter in parameters:
            parameter.grad = parameter.detach().clone()
        return self._timer.seconds(torch.optim.AdamW(parameters).step) / len(parameters)

    def _overlap(self) -> float:
        matrix, whole = self._tensor(8192, 8192, dtype=self._half), self._tensor(self._large_bytes // 4)

        def work(products: int, sums: int) -> None:
            running = [dist.all_reduce(whole, group=self._job.world, async_op=True) for _ in range(sums)]
            for _ in range(products):
                torch.mm(matrix, matrix)
            for each in running:
                each.wait()

        whole.zero_()
        one_product, one_sum = self._timer.seconds(lambda: work(1, 0)), self._timer.seconds(lambda: work(0, 1))
        products = math.ceil(2 * one_sum / one_product)
        return min(max(1 - (self._timer.seconds(lambda: work(products, 1)) - products * one_product) / one_sum, 0), 1)


def _plain_attention(query: torch.Tensor) -> None:
    query = query.transpose(1, 2).requires_grad_()
    result = functional.scaled_dot_product_attention(query, query, query, is_causal=True)
    torch.autograd.grad(result, query, result)


def _masked_attention(query: torch.Tensor) -> None:
    """As the attention region runs one causal document. A GPU without the kernel for that has only the plain ones."""
    if not fused.runs_on(query, query):
        return _plain_attention(query)
    everything = slice(0, query.shape[1])
    bands, inputs, out = [Band(0, everything, everything, OPEN, 0)], [query] * 3, torch.zeros_like(query)
    normalisers = query.new_zeros(query.shape[:-1], dtype=torch.float32)
    fused.forward(bands, query.shape[-1] ** -0.5, inputs, out, normalisers)
    fused.backward(bands, query.shape[-1] ** -0.5, [out, *inputs, out], normalisers, [torch.zeros_like(query)] * 3)


def _chain(tensor: torch.Tensor, length: int) -> list[torch.Tensor]:
    """Elementwise operators, whose results stay alive as activations do."""
    results = [tensor]
    for _ in range(length):
        results.append(results[-1] * 0.5)
    return results
