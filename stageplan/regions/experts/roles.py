"""Tells what the integers around a sort of expert ids mean, by computing them for a few routings.

So there is no list of spellings: `histc` and a sum of one-hot rows give the same ends, and a second sort inverts
the first as well as a scatter does.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch

from stageplan.ir import ROWS, Graph, Operator, Sizes, Trait, Value
from stageplan.ir.values import symbols_in

_CPU = torch.device("cpu")
_MOVES = """
    sort argsort histc cumsum floor_divide div to reshape permute expand contiguous detach repeat repeat_interleave
    index index_select gather index_put index_copy index_add scatter scatter_add one_hot sum eq arange full
"""
_ON_IDS_ALONE = frozenset({"ge", "gt", "le", "lt", "clamp", "clamp_max"})
"""With a count or a position these could drop tokens, but only in batches larger than the samples."""


class Sample(NamedTuple):
    ids: torch.Tensor
    """One for each slot."""
    order: torch.Tensor
    """The slots, sorted by expert."""
    experts: int


Role = Callable[[Sample], torch.Tensor]


def order(sample: Sample) -> torch.Tensor:
    return sample.order


def inverse_order(sample: Sample) -> torch.Tensor:
    return sample.order.argsort()


def sorted_ids(sample: Sample) -> torch.Tensor:
    return sample.ids[sample.order]


def ends(sample: Sample) -> torch.Tensor:
    return sample.ids.bincount(minlength=sample.experts).cumsum(0)


def nowhere(sample: Sample) -> torch.Tensor:
    return torch.zeros_like(sample.ids)


def sorted_tokens(choices: int) -> Role:
    return lambda sample: sample.order // choices


def tokens(choices: int) -> Role:
    return lambda sample: torch.arange(len(sample.ids)) // choices


class Roles:
    def __init__(self, graph: Graph, sort: Operator, ids: Value, experts: int) -> None:
        """`ids` is the router's choice, from which the input of `sort` is reshaped."""
        self._graph, self._sort, self._ids, self._experts = graph, sort, ids, experts
        self._known: list[dict[Value, torch.Tensor]] = [{ids: each} for each in self._routings]

    @cached_property
    def _sizes(self) -> Sizes:
        """Small, but with two slots or more for each expert."""
        sizes = Sizes(dict.fromkeys(symbols_in(self._ids.shape), 5) | {ROWS: 3})
        return sizes.with_rows(3 * -(-2 * self._experts // math.prod(sizes.shape(self._ids))))

    @property
    def _routings(self) -> list[torch.Tensor]:
        """One that uses every expert, and one that leaves all but one idle."""
        shape = self._sizes.shape(self._ids)
        spread = torch.randperm(math.prod(shape), generator=torch.Generator().manual_seed(0), device=_CPU)
        routings = spread % self._experts, torch.full_like(spread, self._experts // 2)
        return [each.view(shape).to(self._ids.dtype) for each in routings]

    def has(self, value: Value, role: Role) -> bool:
        """Whether the value has the role's number for each slot, perhaps repeated along its other dimensions."""
        for known in self._known:
            ids, by_expert, found = (self._compute(v, known) for v in (self._ids, self._sort.outputs[-1], value))
            if ids is None or by_expert is None or found is None or not found.ndim:
                return False
            if (ids.flatten()[by_expert].diff() < 0).any():  # it is sorted downwards
                return False
            expected = role(Sample(ids.flatten().long(), by_expert, self._experts))
            if len(found) != len(expected) or not (found.reshape(len(found), -1) == expected[:, None]).all():
                return False
        return True

    def marks_ids_beyond(self, mask: Value) -> bool:
        """Whether the mask is set for a slot whose id is that of no expert."""
        found = self._compute(mask, {self._ids: torch.full_like(self._routings[0], self._experts)})
        return found is not None and bool(found.all())

    def _compute(self, value: Value, known: dict[Value, torch.Tensor]) -> torch.Tensor | None:
        return self._graph.evaluate(value, self._sizes, known, self._may_run)

    def _may_run(self, operator: Operator) -> bool:
        symbols = symbols_in([*operator.args.values(), *(value.shape for value in operator.outputs)])
        if not symbols <= self._sizes.numbers.keys():
            return False
        if operator.is_a(*_ON_IDS_ALONE):
            return len(operator.inputs) == 1 and self._are_ids(operator.inputs[0])
        return operator.is_a(*_MOVES.split())

    def _are_ids(self, value: Value) -> bool:
        if value is self._ids:
            return True
        operator = self._graph.producers.maker(value, "reshape", "sort", Trait.LOOKUP, *_ON_IDS_ALONE)
        return operator is not None and value is operator.output and self._are_ids(operator.inputs[0])
