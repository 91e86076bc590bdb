"""Sizes in generated code. Lengths are its arguments, so that a compiled block serves batches of any length."""

import sympy

from stageplan.ir import ROWS, Size, Sizes
from stageplan.ir.values import CONTEXT_RANKS, plain


class Code(str):
    """A name or an expression, among an operator's arguments."""


class Lengths:
    """The code takes a tuple named `lengths`, with the value of each of `wanted`."""

    def __init__(self, sizes: Sizes) -> None:
        self._fixed = {symbol: sizes.numbers[symbol] for symbol in (ROWS, CONTEXT_RANKS) if symbol in sizes.numbers}
        self.wanted: list[Size] = []

    def __call__(self, size: Size) -> Size:
        """A number, or the code for it."""
        size = plain(sympy.sympify(size.xreplace(self._fixed))) if isinstance(size, sympy.Basic) else size
        return Code(self._text(size)) if isinstance(size, sympy.Basic) else size

    def _text(self, size: sympy.Basic) -> str:
        """Sums and products are spelt out, so that the compiler knows how the sizes are related."""
        if size.is_Integer:
            return str(size)
        if (size.is_Add or size.is_Mul) and all(term.is_integer for term in size.args):
            return f"({(' + ' if size.is_Add else ' * ').join(map(self._text, size.args))})"
        if size not in self.wanted:
            self.wanted.append(size)
        return f"lengths[{self.wanted.index(size)}]"
