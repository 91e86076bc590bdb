"""Follows one factor of a dimension through operators: a batch's rows, a row's positions, a projection's features.

A reshape may fold the factor into a longer dimension, which Shardy calls a compound factor. Through any other operator
it goes as the sharding rule says.
"""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import sympy
import torch

from stageplan.ir import ROWS, Operator, Size, Sizes, Value
from stageplan.ir.values import Shape, plain
from stageplan.sharding.rules import relations_of


class Place(NamedTuple):
    """Where a value has a factor with `size` entries: dimension `dim` runs over `outer × size × the rest`."""

    dim: int
    outer: Size = 1
    size: Size = ROWS

    def unfolded(self, shape: Shape) -> Shape:
        """With those three in the place of the dimension."""
        inner = whole_ratio(shape[self.dim], self.outer * self.size)
        return (*shape[: self.dim], self.outer, self.size, inner, *shape[self.dim + 1 :])

    def resized(self, shape: Shape, size: Size) -> Shape:
        """If the factor had this size."""
        return (*shape[: self.dim], whole_ratio(shape[self.dim], self.size) * size, *shape[self.dim + 1 :])

    def entries_first(self, tensor: torch.Tensor, sizes: Sizes, entries: int) -> torch.Tensor:
        """A view of a tensor that has so many of the factor's entries, with those as its first dimension."""
        return tensor.unflatten(self.dim, (sizes(self.outer), entries, -1)).movedim(self.dim + 1, 0)

    def folded(self, entries_first: torch.Tensor) -> torch.Tensor:
        """The inverse of `entries_first`."""
        return entries_first.movedim(0, self.dim + 1).flatten(self.dim, self.dim + 2)


Places = dict[Value, Place]


def carry(operator: Operator, known: Mapping[Value, Place]) -> Places | None:
    """The factor's place in each of the operator's tensors that has it, from its place in some of them.

    None unless the operator treats the factor's entries apart. An output that lacks the factor is a sum over it.
    """
    tensors = (*operator.inputs, *operator.outputs)
    found = _by_reshape(tensors, known) if operator.is_a("reshape") else _by_rule(operator, tensors, known)
    if found is None:
        return None
    places = {value: place for value, place in zip(tensors, found) if place}
    # A value may stand twice among the operands, and several may be known.
    agree = all(place == places.get(value) == known.get(value, place) for value, place in zip(tensors, found))
    return places if agree else None


def carry_to_outputs(operator: Operator, known: Mapping[Value, Place]) -> Places | None:
    """The same, but None also for a sum: each entry of the factor must have results of its own."""
    places = carry(operator, known)
    return places if places and all(value in places for value in operator.outputs) else None


def _by_rule(operator: Operator, tensors: tuple[Value, ...], known: Mapping[Value, Place]) -> list[Place | None] | None:
    if not (relations := relations_of(operator)):
        return None
    named = list(zip(tensors, (*relations[0].inputs, *relations[0].outputs)))
    given = [
        (value.shape[place.dim], factors[place.dim], place) for value, factors in named if (place := known.get(value))
    ]
    if not given:
        return None
    dim_size, factor, place = given[0]
    if factor is None or factor in relations[0].kernels or any(factors.count(factor) > 1 for _, factors in named):
        return None
    # Dimensions of one factor may differ in size, as grouped heads do. Then each must hold all of its entries.
    others = {value.shape[factors.index(factor)] for value, factors in named if factor in factors} - {dim_size}
    if any(whole_ratio(size, place.outer * place.size) is None for size in others):
        return None
    return [
        Place(factors.index(factor), place.outer, place.size) if factor in factors else None for _, factors in named
    ]


def _by_reshape(tensors: tuple[Value, ...], known: Mapping[Value, Place]) -> list[Place | None] | None:
    if not (source := next((value for value in tensors if value in known), None)):
        return None
    found = [_after_reshape(source.shape, value.shape, known[source]) for value in tensors]
    return None if None in found else found


@functools.lru_cache(maxsize=4096)
def _after_reshape(before: Shape, after: Shape, place: Place) -> Place | None:
    """As many elements come before the factor in both shapes."""
    if before == after:
        return place
    ahead = math.prod(before[: place.dim]) * place.outer
    for dim, size in enumerate(after):
        outer = whole_ratio(ahead, math.prod(after[:dim]))
        if outer and whole_ratio(size, outer * place.size) is not None:
            return Place(dim, outer, place.size)
    return None


@functools.lru_cache(maxsize=4096)
def whole_ratio(size: Size, other: Size) -> Size | None:
    """If it is a whole number, whatever the symbols' numbers."""
    ratio = sympy.cancel(sympy.sympify(size) / other)
    return plain(ratio) if ratio.is_integer else None
