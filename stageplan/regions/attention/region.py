"""The attention region's operator: how it is split, and how it is called on a rank."""

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stageplan.ir import Operator, Region, Sizes, Trait
from stageplan.ir.work import Site, Work
from stageplan.regions.attention import work
from stageplan.regions.attention.kernel import attend
from stageplan.regions.attention.slabs import Recipe
from stageplan.regions.attention.work import GATHER, GATHER_IN_WAVES, ULYSSES
from stageplan.regions.positions import heads_for_positions, own_part, positions_for_heads
from stageplan.sharding.collectives import Axis
from stageplan.sharding.relation import Kernel, Relation, factors
from stageplan.sharding.rules.attention import with_shared_heads
from stageplan.torch_internals import default_generator


@dataclass(frozen=True)
class Attention(Region):
    """Takes a `query`, a `key` and a `value`, their `spans`, the `operands` of the recipe's routine, and any `sinks`.

    With an `axis`, the first three hold the rank's positions. The others are always for whole rows.
    """

    recipe: Recipe
    reach: tuple[int | None, int | None]
    """How many keys before and after its own a query sees in a full row of one document, if not all."""

    traits = (Trait.PRODUCT, Trait.ATTENTION, Trait.RANDOM)  # random unless its `dropout_p` is 0
    dim_order = (0, 2, 1, 3)
    __name__ = "masked_attention"

    def relations(self, operator: Operator) -> list[Relation]:
        def relation(keys: str, kernels: dict[str, Kernel]) -> Relation:
            patterns = {"key": keys, "value": keys, "spans": "b _ _"}
            inputs = (
                factors(patterns.get(name, "_ h" if value.ndim == 2 else "b h _ _"), value)
                for name, value in operator.operands
            )
            return Relation(tuple(inputs), (factors("b h _ _", operator.output),), kernels=kernels)

        found = [relation("b h _ _", {})]
        if operator.args["key"].shape[1] != operator.output.shape[1]:
            found.append(relation("b _ _ _", {"h": Kernel(functools.partial(with_shared_heads, attend=self))}))
        return found

    def variants(self, operator: Operator, sizes: Sizes, heads: int) -> Sequence[str]:
        if "axis" not in operator.args:
            return ("",)
        splits_heads = sizes(operator.output.shape[1]) % (heads * sizes.context_ranks) == 0
        has_waves = work.waves(-(-sizes(operator.args["key"].shape[1]) // heads), GATHER_IN_WAVES) > 1
        return GATHER, *[ULYSSES] * splits_heads, *[GATHER_IN_WAVES] * has_waves

    def saved(self, operator: Operator) -> Collection[int]:
        return range(len(operator.inputs) + 1)

    def flops(self, site: Site) -> tuple[float, float]:
        forward = work.flops(site, self.reach)
        return forward, 2 * forward if site.trained else 0

    def work(self, site: Site) -> Work:
        return work.of(site, self.recipe, self.reach)

    def __call__(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **args: Any) -> torch.Tensor:  # type: ignore[override]
        sinks, operands, axis, group = args["sinks"], args["operands"], args.get("axis"), ""
        is_ulysses = args.get("variant") == ULYSSES
        if axis and is_ulysses:
            if (copies := axis.ranks // math.gcd(key.shape[1], axis.ranks)) > 1:
                key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
            query = heads_for_positions(query, args["spans"].shape[1], axis)
            key, value = (heads_for_positions(each, args["key_count"], axis) for each in (key, value))
            sinks, operands = _own_heads(sinks, axis), [_own_heads(each, axis) for each in operands]
        elif axis:
            operands = [own_part(each, 2, axis) if each.ndim == 4 and each.shape[2] > 1 else each for each in operands]
            group = axis.name
        seed = _seed(query.device) if self.recipe.dropout else None
        waves = work.waves(key.shape[1], args.get("variant", ""))
        out, _ = attend(
            query,
            key,
            value,
            sinks,
            operands,
            args["spans"],
            seed,
            group,
            waves,
            args["key_count"],
            **self.recipe._asdict(),
        )
        return positions_for_heads(out, axis) if axis and is_ulysses else out


def _own_heads(tensor: Any, axis: Axis) -> Any:
    is_shared = tensor is None or not tensor.ndim or tensor.shape[1] == 1
    return tensor if is_shared else tensor.chunk(axis.ranks, 1)[axis.rank]


@torch.compiler.disable
def _seed(device: torch.device) -> torch.Tensor:
    """The generator has just been seeded for this operator."""
    return torch.tensor(default_generator(device).initial_seed() % 2**63, device="cpu")
