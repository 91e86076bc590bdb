"""Within a trace, puts a marker in the place of the product of each of torchao's float8 layers."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from stageplan.capture.tracing.diverting import diverting
from stageplan.capture.tracing.markers import MarkedCall, mark_region
from stageplan.ir.region import CONTEXT_AXIS, MODEL_AXIS
from stageplan.regions.float8 import Float8Linear, has_exact_shards


@contextlib.contextmanager
def marking_float8(marked: list[MarkedCall]) -> Iterator[None]:
    """Around the export. A layer whose recipe cannot be split becomes an eager region."""

    def stub_for(forward: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def stub(layer: Any, input: torch.Tensor) -> torch.Tensor:
            if not torch.compiler.is_exporting() or not has_exact_shards(layer.config):
                return forward(layer, input)
            data = input.to(torch.get_autocast_dtype("cuda")) if torch.is_autocast_enabled("cuda") else input
            args: dict[str, Any] = {"data": data, "weight": layer.weight}
            if not layer.config.round_scales_to_power_of_2:
                args |= {"model": MODEL_AXIS, "context": CONTEXT_AXIS, "rows": None}
            kind = data.device.type
            dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else data.dtype
            like = torch.empty((*data.shape[:-1], layer.out_features), dtype=dtype, device=data.device)
            result = mark_region(marked, Float8Linear(layer.linear_mm_config, layer.config), args, like)
            return result if layer.bias is None else result + layer.bias.to(result.dtype)

        return stub

    module = sys.modules.get("torchao.float8.float8_linear")
    with diverting(module.Float8Linear.forward, stub_for) if module else contextlib.nullcontext():
        yield
