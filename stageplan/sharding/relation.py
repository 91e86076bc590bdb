"""The notation of sharding rules: how an operator's dimensions relate.

A rule names a *factor* for each dimension of each operand and output, as `einsum` does:

    relate(op, input="... k", weight="n k", bias="n", out="... n", added="bias")

A factor can be split, since the operator treats its positions independently. One that the output lacks is summed over.
`_` is a dimension that must stay whole, and `...` stands for leading dimensions that broadcast. An operand that is not
named stays whole.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stageplan.ir import Operator, Value

Factors = tuple[str | None, ...]
Pattern = str | Sequence[str | None]


@dataclass(frozen=True)
class Kernel:
    """What runs in place of an operator when a factor is split, where the operator itself would be wrong on a part.

    `local(part, **args)` gets the rank's range of the factor and the operator's own arguments. With `finish`, it
    returns `statistics` numbers for each element of the output, along a new first dimension. All ranks' are gathered
    along another, and `finish(statistics, **args)` gives the whole output on every rank.
    """

    local: Callable[..., Any]
    finish: Callable[..., Any] | None = None
    statistics: int = 0


@dataclass(frozen=True)
class Relation:
    inputs: tuple[Factors, ...]
    outputs: tuple[Factors, ...]
    added: str | int | None = None
    """The name or the position of an operand that is added to the result. Only one rank adds it to a partial sum."""
    linear: bool = False
    """Whether partial sums may pass through: f(a + b) = f(a) + f(b), in all operands at once."""
    matrices: tuple[str, ...] = ()
    """The operands that `Layout.split_weights` applies to, if they are weights."""
    shape_argument: str | None = None
    """An argument that states the output's shape, and so must state the local one."""
    kernels: Mapping[str, Kernel] = field(default_factory=dict)
    multiple: int = 1
    """What every rank's part of a factor must be a multiple of."""


RelationFunction = Callable[[Operator], Relation | Sequence[Relation] | None]
"""Gives an operator's relation, several if it can be split in ways that one does not cover, or None."""


def relate(
    operator: Operator,
    /,
    *,
    out: Pattern,
    added: str | None = None,
    linear: bool = False,
    matrices: tuple[str, ...] = (),
    shape_argument: str | None = None,
    kernels: Mapping[str, Kernel] | None = None,
    others: Pattern | None = None,
    **operands: Pattern,
) -> Relation:
    """A relation from patterns by argument name. `others` is for the operands not named, and `out` for all outputs."""
    inputs = tuple(factors(operands.get(name, others), value) for name, value in operator.operands)
    outputs = tuple(factors(out, value) for value in operator.outputs)
    return Relation(inputs, outputs, added, linear, matrices, shape_argument, kernels or {})


def factors(pattern: Pattern | None, value: Value) -> Factors:
    """The factor of each of a value's dimensions. One of size 1 has none, since it broadcasts."""
    if pattern is None:
        return (None,) * value.ndim
    names = list(pattern.split() if isinstance(pattern, str) else pattern)
    if "..." in names:
        at, count = names.index("..."), value.ndim - len(names) + 1
        names[at : at + 1] = [f"d{from_right}" for from_right in range(count, 0, -1)]
    names = names[len(names) - value.ndim :]
    return tuple(None if name == "_" or size == 1 else name for name, size in zip(names, value.shape, strict=True))


def all_but(ndim: int, *whole: int) -> list[str | None]:
    """A pattern with a factor for each dimension but those in `whole`."""
    kept = {dim % ndim for dim in whole} if ndim else set()
    return [None if dim in kept else f"d{ndim - dim}" for dim in range(ndim)]


def apart_but_for(operator: Operator, *whole: int) -> Relation:
    """For an operator whose tensors all have its output's dimensions. Each can be split, but for those in `whole`."""
    pattern = all_but(operator.output.ndim, *whole)
    return relate(operator, others=pattern, out=pattern)
