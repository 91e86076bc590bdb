"""The operators that bring a row's positions together again, over the context axis."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from stageplan.ir import Operator, Region
from stageplan.ir.work import Exchange, Kernels, Site, Work
from stageplan.regions.positions import gather_positions, sum_over_context
from stageplan.sharding.relation import Relation, apart_but_for, relate


def _work(site: Site, forward: str, backward: str, ranks: int) -> Work:
    whole_bytes = ranks * math.prod(site.shapes["part"]) * site.operator.output.dtype.itemsize
    copy = Kernels(1, 0, 2 * whole_bytes)
    back: list[Exchange | Kernels] = [Exchange(backward, whole_bytes), copy] if site.trained else []
    return Work([Exchange(forward, whole_bytes), copy], back, temporary_bytes=whole_bytes)


@dataclass(frozen=True)
class SumOverContext(Region):
    __name__ = "sum_over_context"

    def __call__(self, **args: Any) -> torch.Tensor:
        return sum_over_context(args["part"], args["axis"])

    def relations(self, operator: Operator) -> Relation:
        return relate(operator, part="...", out="...", linear=True)

    def work(self, site: Site) -> Work:
        return _work(site, "all-reduce", "all-reduce", 1)


@dataclass(frozen=True)
class GatherPositions(Region):
    __name__ = "gather_positions"

    def __call__(self, **args: Any) -> torch.Tensor:
        return gather_positions(args["part"], args["dim"], args["length"], args["axis"])

    def relations(self, operator: Operator) -> Relation:
        return apart_but_for(operator, operator.args["dim"])

    def work(self, site: Site) -> Work:
        return _work(site, "all-gather", "reduce-scatter", site.sizes.context_ranks)
