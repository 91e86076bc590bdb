"""A linear layer of torchao's, whose three products run in float8. The casts and the kernels are torchao's.

A cast scales by the largest entry. Scales that are powers of two change the digits only of subnormal numbers, so each
shard can take its own. Any other scale must be one process's, so the ranks share their maxima.
"""

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from stageplan.ir import Operator, Region, Trait
from stageplan.ir.work import AxisName, Exchange, Kernels, Site, Work, WorkItem
from stageplan.sharding.relation import Relation, relate
from stageplan.torch_internals import maximum_over_group

_ALIGNMENT = 16  # of the sizes that a float8 kernel takes
_SPEEDUP = 1.85
"""Of a kernel over bfloat16's. The lowest of the best rates that Stas Bekman's ml-engineering lists for three GPUs."""
_EAGER_CAST = 12, 4, 25
"""Its launches, its passes over the tensor, and its further bytes for each element: it scales and clamps in float32."""
_COMPILED_CAST, _SHARED_CAST = (2, 2, 1), (1, 1, 1)
"""With one scale for a tensor, its two products share a maximum and a cast."""
_PRODUCTS = (
    ("input", "weight"),
    ("grad_output", "weight_for_grad_input"),
    ("grad_output_for_grad_weight", "input_for_grad_weight"),
)
"""The casts of each product's operands, as a `Float8LinearConfig` names them."""


def _casts(config: Any, names: Sequence[str]) -> list[Any]:
    """Those that are not switched off."""
    casts = (getattr(config, f"cast_config_{name}") for name in names)
    return [cast for cast in casts if cast.scaling_type.value != "disabled"]


def _is_tensorwise(cast: Any) -> bool:
    return cast.scaling_granularity.value == "tensorwise"


def has_exact_shards(config: Any) -> bool:
    """Whether they can have one process's results under this `Float8LinearConfig`."""
    casts = _casts(config, names := [name for pair in _PRODUCTS for name in pair])
    return config.round_scales_to_power_of_2 or (len(casts) == len(names) and all(map(_is_tensorwise, casts)))


def _shared(maxima: torch.Tensor, groups: str) -> torch.Tensor:
    return functools.reduce(maximum_over_group, groups.split(), maxima)


def _cast(tensor: torch.Tensor, maximum: torch.Tensor, name: str, products: Any, config: Any) -> torch.Tensor:
    from torchao.float8.float8_training_tensor import GemmInputRole, hp_tensor_and_scale_to_float8
    from torchao.float8.float8_utils import amax_to_scale

    dtype, role = getattr(config, f"cast_config_{name}").target_dtype, GemmInputRole(name.partition("_for_")[0])
    return hp_tensor_and_scale_to_float8(tensor, amax_to_scale(maximum, dtype), dtype, products, role)


@torch.compiler.allow_in_graph
class _WithSharedScales(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        data: torch.Tensor,
        weight: torch.Tensor,
        largest: torch.Tensor,
        products: Any,
        config: Any,
        groups: str,
    ) -> torch.Tensor:
        """`largest` is the rank's maximum of the data."""
        maxima = _shared(torch.stack([largest, weight.abs().max()]), groups)
        ctx.save_for_backward(data, weight, maxima)
        ctx.products, ctx.config, ctx.groups = products, config, groups
        cast = functools.partial(_cast, products=products, config=config)
        return torch.mm(cast(data, maxima[0], "input"), cast(weight, maxima[1], "weight"))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        data, weight, maxima = ctx.saved_tensors
        given, largest = gradients[0], _shared(gradients[0].abs().max(), ctx.groups)
        cast = functools.partial(_cast, products=ctx.products, config=ctx.config)
        of_data = of_weight = None
        if ctx.needs_input_grad[0]:
            of_data = cast(given, largest, "grad_output").mm(cast(weight, maxima[1], "weight_for_grad_input").t())
        if ctx.needs_input_grad[1]:
            given = cast(given, largest, "grad_output_for_grad_weight")
            of_weight = given.t().mm(cast(data, maxima[0], "input_for_grad_weight")).t()
        return of_data, of_weight, None, None, None, None


@dataclass(frozen=True)
class Float8Linear(Region):
    """Without the bias. If it shares maxima, it is also given the axes `model`, `context` and `rows`.

    Under `cp`, `is_real` then keeps the filler among the positions out of them.
    """

    products: Any
    config: Any
    """The layer's `LinearMMConfig` and `Float8LinearConfig`."""

    __name__ = "float8_linear"
    traits = (Trait.PRODUCT, Trait.ROUNDS_GRADIENT)
    makes_new_gradients = takes_all_rows = True

    def __call__(self, **args: Any) -> list[torch.Tensor]:
        from torchao.float8.float8_linear import matmul_with_hp_or_float8_args

        data, weight, products = args["data"].reshape(-1, args["data"].shape[-1]), args["weight"].t(), self.products
        if data.shape[0] % _ALIGNMENT:  # a piece's tokens, where the whole batch's may have been aligned
            products = products._replace(grad_weight=products.grad_weight._replace(pad_inner_dim=True))
        axes = [args.get("model"), args.get("context"), *(args["rows"].axes if args.get("rows") else ())]
        if groups := " ".join([axis.name for axis in axes if axis is not None and axis.ranks > 1]):
            sizes = args["data"].detach().abs()
            largest = (sizes.amax(-1, keepdim=True).where(args["is_real"], 0) if "is_real" in args else sizes).max()
            result = _WithSharedScales.apply(data, weight, largest, products, self.config, groups)
        else:
            result = matmul_with_hp_or_float8_args.apply(data, weight, products, self.config)
        return [result.view(*args["data"].shape[:-1], -1)]

    def relations(self, operator: Operator) -> list[Relation]:
        relation = relate(operator, data="... k", weight="n k", is_real="... _", out="... n", matrices=("weight",))
        tokens = relate(operator, data="... _", is_real="... _", out="... _", matrices=("weight",))
        return [replace(relation, multiple=1 if self.config.emulate else _ALIGNMENT), tokens]

    def saved(self, operator: Operator) -> Collection[int]:
        return 0, 1

    def flops(self, site: Site) -> tuple[float, float]:
        forward = 2 * math.prod(site.shapes["data"]) * site.shapes["weight"][0]
        return forward, forward * len(site.trained)

    def work(self, site: Site) -> Work:
        rows, (features, inputs) = math.prod(site.shapes["data"][:-1]), site.shapes["weight"]
        itemsize = site.operator.output.dtype.itemsize
        forward = self._product(site, _PRODUCTS[0], rows, inputs, features)
        backward = self._product(site, _PRODUCTS[1], rows, features, inputs) if "data" in site.trained else []
        if "weight" in site.trained:
            backward += self._product(site, _PRODUCTS[2], features, rows, inputs)
        axes: dict[str, AxisName] = {"model": "model", "context": "context", "rows": "data"}
        maxima = [Exchange("all-reduce", itemsize, axis) for name, axis in axes.items() if site.operator.args.get(name)]
        largest = max(rows * inputs, rows * features, features * inputs)
        return Work(
            [*maxima, *forward],
            [*maxima, *backward] if backward else (),
            kept_bytes=itemsize * rows * features,
            temporary_bytes=largest * (3 if site.is_compiled else 10),  # eagerly, two of its copies are in float32
        )

    def _product(self, site: Site, names: Sequence[str], rows: int, inner: int, columns: int) -> list[WorkItem]:
        casts, itemsize = _casts(self.config, names), site.operator.output.dtype.itemsize
        flops, elements = 2 * rows * inner * columns, inner * (rows + columns)
        product = Kernels(1, flops, itemsize * (elements + rows * columns), (rows, columns))
        if not casts:
            return [product]
        if not (self.config.emulate or site.on_cpu):
            product = product._replace(speedup=_SPEEDUP)
        compiled = _SHARED_CAST if all(map(_is_tensorwise, casts)) else _COMPILED_CAST
        launches, passes, more_bytes = compiled if site.is_compiled else _EAGER_CAST
        return [Kernels(len(casts) * launches, 0, elements * (passes * itemsize + more_bytes)), product]
