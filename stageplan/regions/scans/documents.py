"""Where packed documents begin, in the forms that kernels take. All is worked out on the host."""

from dataclasses import dataclass
from typing import Any

import torch

from stageplan.ir import Operator, Region, Trait
from stageplan.sharding.relation import Relation, relate


@dataclass(frozen=True)
class DocumentStarts(Region):
    """Flags each document's first position. Within a document, `numbers` rise by `step` from one to the next."""

    traits = (Trait.ON_HOST,)
    __name__ = "document_starts"

    def relations(self, operator: Operator) -> Relation:
        return relate(operator, numbers="b _", out="b _")

    def __call__(self, **args: Any) -> torch.Tensor:
        numbers = args["numbers"]
        return torch.nn.functional.pad(numbers.diff() != args["step"], (1, 0), value=True)


def lengths_in(row_starts: torch.Tensor) -> list[int]:
    return cumulative_lengths(row_starts).diff().tolist()


def cumulative_lengths(starts: torch.Tensor) -> torch.Tensor:
    """With all rows laid end to end, from 0 on."""
    return torch.nn.functional.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=starts.numel())


def document_numbers(starts: torch.Tensor) -> torch.Tensor:
    return starts.cumsum(1, dtype=torch.int32) - 1
