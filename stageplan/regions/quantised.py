"""A linear layer whose frozen weight stays in 4 bits. Each pass dequantises it anew, with bitsandbytes' kernel.

The weight is *packed* into one tensor of bytes, (features, blocks, record). A record has a block's codes and then its
float32 scale, so any split of the first two dimensions keeps those together. Where blocks run on from one feature to
the next, it is only (blocks, record), and the model axis cannot split it.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from stageplan.ir import Builder, Graph, Operator, Region, Trait
from stageplan.ir.builder import Replacement, rewrite
from stageplan.ir.work import Kernels, Site, Work
from stageplan.regions.library import Gradients, KernelCall, Tensors, as_operator
from stageplan.sharding.relation import Relation, relate

SCALE_BYTES = 4


def dequantised(packed: torch.Tensor, shape: Sequence[int], code: str, dtype: torch.dtype) -> torch.Tensor:
    from bitsandbytes.functional import QuantState, dequantize_4bit

    parts = packed.tensor_split([-SCALE_BYTES], -1)
    codes, scales = (part.clone(memory_format=torch.contiguous_format).flatten() for part in parts)
    block = 2 * (packed.shape[-1] - SCALE_BYTES)
    state = QuantState(scales.view(torch.float32), torch.Size(shape), blocksize=block, quant_type=code, dtype=dtype)
    return dequantize_4bit(codes[: (math.prod(shape) + 1) // 2, None], state)


@dataclass
class QuantisedProduct(KernelCall):
    data: torch.Tensor
    """Its features lie along its last two dimensions, as (block, place in it) if the weight's do."""
    packed: torch.Tensor
    features: int
    """Of the whole result."""
    code: str
    dtype: torch.dtype
    """Of the weight before it was quantised."""

    saves_outputs = False
    saves_first_input = False

    @property
    def _shape(self) -> tuple[int, int]:
        return self.packed.shape[0] if self.packed.ndim == 3 else self.features, math.prod(self.data.shape[-2:])

    def _weight(self) -> torch.Tensor:
        return dequantised(self.packed, self._shape, self.code, self.dtype).to(self.data.dtype)

    def forward(self) -> Tensors:
        return [functional.linear(self.data.flatten(-2), self._weight()).contiguous()]

    def backward(self, given: Tensors, results: Tensors, wanted: Sequence[bool]) -> Gradients:
        return [(given[0] @ self._weight()).contiguous().view(self.data.shape)]

    def new_results(self) -> Tensors:
        return [self.data.new_empty(*self.data.shape[:-2], self._shape[0])]

    def new_gradients(self, wanted: Sequence[bool]) -> Gradients:
        return [self.data.new_empty(self.data.shape)]


quantised_product = as_operator("quantised_product", QuantisedProduct)


@dataclass(frozen=True)
class QuantisedLinear(Region):
    __name__ = "quantised_linear"
    traits = (Trait.PRODUCT,)
    makes_new_gradients = True

    def __call__(self, **args: Any) -> Tensors:
        return quantised_product(**args)

    def relations(self, operator: Operator) -> list[Relation]:
        if operator.args["packed"].ndim == 2:
            return [relate(operator, data="... _ _", out="... _")]
        return [relate(operator, data="... k _", packed="n k _", out="... n", matrices=("packed",))]

    def _sizes(self, site: Site) -> tuple[int, int, int]:
        """The rows, and the features that go in and come out."""
        data, packed = site.shapes["data"], site.shapes["packed"]
        features = packed[0] if len(packed) == 3 else site.operator.args["features"]
        return math.prod(data[:-2]), math.prod(data[-2:]), features

    def flops(self, site: Site) -> tuple[float, float]:
        forward = 2 * math.prod(self._sizes(site))
        return forward, forward if site.trained else 0

    def work(self, site: Site) -> Work:
        (rows, inputs, features), packed_bytes = self._sizes(site), math.prod(site.shapes["packed"])
        dtypes = site.operator.args["dtype"], site.operator.output.dtype
        weight_bytes = inputs * features * sum(dtype.itemsize for dtype in set(dtypes))
        itemsize, flops = dtypes[1].itemsize, self.flops(site)[0]
        dequantising = Kernels(2 + len(set(dtypes)), 0, 3 * packed_bytes + weight_bytes)
        moved_bytes = itemsize * (rows * (inputs + features) + inputs * features)
        return Work(
            [dequantising, Kernels(1, flops, moved_bytes, (rows, features))],
            [dequantising, Kernels(1, flops, moved_bytes, (rows, inputs))] if site.trained else [],
            kept_bytes=itemsize * rows * features,
            temporary_bytes=packed_bytes + weight_bytes,
            is_kept_whole=True,
        )


def match_quantised(graph: Graph) -> Graph:
    """`integrations/quantised.py` has put the operator into the model."""

    def replace(builder: Builder, operator: Operator) -> Replacement:
        if operator.target is not quantised_product:
            return None
        return builder.add(dataclasses.replace(operator, target=QuantisedLinear()))

    return rewrite(graph, replace) if any(each.target is quantised_product for each in graph.operators) else graph
