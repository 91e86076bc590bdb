"""A graph's tensors, whose shapes are expressions in a few symbols, and the numbers for those."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch

Size = Any
"""An int, or a sympy expression in the inputs' sizes."""
Shape = tuple[Size, ...]

ROWS = sympy.Symbol("rows", integer=True, positive=True)
"""The rows that one run of the graph sees: one rank's piece of one microbatch."""
BATCH_ROWS = sympy.Symbol("batch_rows", integer=True, positive=True)
"""The rows of the whole batch."""
CONTEXT_RANKS = sympy.Symbol("context_ranks", integer=True, positive=True)
"""How many ranks share the positions of a row, in a graph that splits them."""
EXPERT_RANKS = sympy.Symbol("expert_ranks", integer=True, positive=True)
"""Among how many ranks a layer's experts are divided. No shape has it."""


def map_leaves(argument: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` inside an operator's argument, which may be a list."""
    if isinstance(argument, (list, tuple)):
        return [map_leaves(item, function) for item in argument]
    return function(argument)


def leaves(argument: Any) -> list[Any]:
    if isinstance(argument, (list, tuple)):
        return [leaf for item in argument for leaf in leaves(item)]
    return [argument]


def has_rows(size: Size) -> bool:
    return isinstance(size, sympy.Basic) and ROWS in size.free_symbols


def symbols_in(sizes: Any) -> set[sympy.Symbol]:
    """Of a size, or of any nesting of lists that has sizes in it."""
    return {symbol for size in leaves(sizes) if isinstance(size, sympy.Basic) for symbol in size.free_symbols}


def for_all_rows(size: Size) -> Size:
    """With the whole batch's number of rows in the place of a piece's."""
    return size.xreplace({ROWS: BATCH_ROWS}) if has_rows(size) else size


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """In which such numbers are added up: floats in float32 at least."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def plain(size: Size) -> Size:
    """A Python number in place of an expression without symbols."""
    if not isinstance(size, sympy.Basic) or size.free_symbols:
        return size
    if size in (sympy.true, sympy.false):
        return bool(size)
    return int(size) if size.is_Integer else float(size)


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in the graph. Two values are equal only if they are the same object."""

    shape: Shape
    dtype: torch.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def has_rows(self) -> bool:
        return any(map(has_rows, self.shape))


def broadcast_shape(values: Iterable[Value]) -> Shape:
    from_the_right = itertools.zip_longest(*(reversed(value.shape) for value in values), fillvalue=1)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in from_the_right)[::-1]


class Sizes:
    """A number for each symbol."""

    def __init__(self, numbers: Mapping[sympy.Symbol, int]) -> None:
        self.numbers = {symbol: sympy.Integer(number) for symbol, number in numbers.items()}
        self._known: dict[Size, Any] = {}
        self._shapes: dict[Shape, tuple[int, ...]] = {}

    def __call__(self, size: Size) -> Any:
        if not isinstance(size, sympy.Basic):
            return size
        if size not in self._known:
            self._known[size] = plain(sympy.sympify(size.xreplace(self.numbers)))
        return self._known[size]

    def shape(self, value: Value) -> tuple[int, ...]:
        if value.shape not in self._shapes:
            self._shapes[value.shape] = tuple(map(self, value.shape))
        return self._shapes[value.shape]

    def bytes(self, value: Value) -> int:
        return math.prod(self.shape(value)) * value.dtype.itemsize

    @property
    def context_ranks(self) -> int:
        return int(self.numbers.get(CONTEXT_RANKS, 1))

    @property
    def expert_ranks(self) -> int:
        return int(self.numbers.get(EXPERT_RANKS, 1))

    def with_ranks(self, context: int, expert: int) -> "Sizes":
        return Sizes({**self.numbers, CONTEXT_RANKS: context, EXPERT_RANKS: expert})

    def with_rows(self, rows: int) -> "Sizes":
        return Sizes({**self.numbers, ROWS: rows})
