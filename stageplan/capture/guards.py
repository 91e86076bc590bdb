"""The symbols of a traced graph, and the sizes for which the trace holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from stageplan.capture.batch import Batch
from stageplan.errors import CaptureError, InputError
from stageplan.ir import ROWS, Size, Sizes
from stageplan.ir.values import BATCH_ROWS, Shape, has_rows, plain

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class UndeclaredRows(InputError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"The model matches a dimension of input {name!r} with the batch's rows. Name that dimension in batch_dims."
        )
        self.name = name


@dataclass(frozen=True)
class Domain:
    """The batches that a graph is right for."""

    shapes: Mapping[str, Shape]
    guards: tuple[Any, ...]
    """What the model's Python code assumed about the symbols."""

    def sizes(self, shapes: Mapping[str, tuple[int, ...]], rows: int) -> Sizes | None:
        """The symbols' numbers for a whole batch of `rows` rows, or None if the graph does not hold for it."""
        pairs = [pair for name, shape in self.shapes.items() for pair in zip(shape, shapes[name]) if pair[0] != ROWS]
        numbers = {size: number for size, number in pairs if isinstance(size, sympy.Symbol)}
        sizes = Sizes({**numbers, ROWS: rows, BATCH_ROWS: rows})
        if any(sizes(size) != number for size, number in pairs):
            return None
        as_traced = sizes.with_rows(max(rows, 2))
        return sizes if all(as_traced(guard) for guard in self.guards) else None


class Symbols:
    """Renames export's symbols: every batch dimension becomes `ROWS`, and sizes equal in the example become one."""

    def __init__(self, fakes: Sequence[torch.Tensor], batch: Batch) -> None:
        self._shape_env = fakes[0].fake_mode.shape_env  # type: ignore[attr-defined]
        self._names: dict[sympy.Symbol, Size] = {}
        self._known: dict[Any, Size] = {}
        others = []
        for fake, (name, shape) in zip(fakes, batch.shapes.items()):
            for dim, (size, number) in enumerate(zip(map(_expression, fake.shape), shape)):
                if dim != batch.dims[name]:
                    others.append((name, size, number))
                elif isinstance(size, sympy.Symbol):
                    self._names[size] = ROWS
                else:  # export has put a product such as `2 * other` in its place
                    raise CaptureError(
                        f"The model cuts the rows of input {name!r} into groups, so they cannot be split freely. "
                        "Give the group a dimension of its own in the batch."
                    )
        by_number: dict[int, Size] = {number: number for _, size, number in others if isinstance(size, int)}
        for name, size, number in others:
            if isinstance(size, sympy.Symbol):
                fresh = sympy.Symbol(f"length{len(by_number)}", integer=True, positive=True)
                if self._names.setdefault(size, by_number.setdefault(number, fresh)) == ROWS:
                    raise UndeclaredRows(name)
        shapes = {name: tuple(map(self.size, fake.shape)) for name, fake in zip(batch.tensors, fakes)}
        self.domain = Domain(shapes, self._guards())

    def size(self, traced: Any) -> Size:
        """A traced number in the graph's symbols. One read from a tensor's contents keeps a foreign symbol."""
        expression = _expression(traced)
        if not isinstance(expression, sympy.Basic):
            return expression
        if expression not in self._known:
            self._known[expression] = plain(_without_idle_bounds(sympy.sympify(expression.xreplace(self._names))))
        return self._known[expression]

    def read_from_contents(self, size: Size) -> set[sympy.Symbol]:
        return size.free_symbols - set(self._names.values()) if isinstance(size, sympy.Basic) else set()

    def _guards(self) -> tuple[Any, ...]:
        guards = [self.size(self._shape_env.replace(guard.expr)) for guard in self._shape_env.guards]
        guards += [sympy.Ge(size, 2) for size in self._names.values() if not has_rows(size)]
        return tuple(dict.fromkeys(g for g in guards if isinstance(g, sympy.Basic) and not self.read_from_contents(g)))


def _without_idle_bounds(size: Any) -> Any:
    """torch keeps such as `max(0, 1 - length)`, so that a size of 1 would not look like one."""
    bounds = {"Max": sympy.Max, "Min": sympy.Min}
    return size.replace(
        lambda part: type(part).__name__ in bounds, lambda part: bounds[type(part).__name__](*part.args)
    )


def _expression(traced: Any) -> Any:
    return plain(traced.node.expr) if isinstance(traced, SYMBOLIC) else traced
