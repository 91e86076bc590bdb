"""Derives from an operator's rule the ways in which it can run on the model axis."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from stageplan.ir import Operator, Region, Size, Sizes, Trait
from stageplan.ir.custom_functions import is_true_derivative
from stageplan.sharding.relation import Kernel, Relation
from stageplan.sharding.rules import relations_of
from stageplan.sharding.types import (
    INVARIANT,
    PARTIAL,
    REGATHERED,
    REPLICATED,
    ShardRange,
    ShardType,
    can_split,
    extent,
    local_shape,
    split,
)


@dataclass(frozen=True)
class Strategy:
    """The types in which an operator takes its inputs and gives its outputs, with no communication between."""

    inputs: tuple[ShardType, ...]
    outputs: tuple[ShardType, ...]
    extent: Size | None = None
    """The size of the factor that is split, if one is."""
    kernel: Kernel | None = None
    shape_argument: str | None = None
    variant: str = ""
    """Which of a region's kernels runs."""

    @property
    def name(self) -> str:
        """As a plan stores it: `R S0 -> S2`, or `R S0 I -> I, chunked`."""
        return f"{' '.join(self.inputs)} -> {' '.join(self.outputs)}{self.variant and ', '}{self.variant}"

    def local_args(
        self, operator: Operator, args: dict[str, Any], sizes: Sizes, ranks: int, rank: int
    ) -> dict[str, Any]:
        """The operator's concrete arguments as one rank passes them, to the operator or to the kernel."""
        if self.variant:
            args = {**args, "variant": self.variant}
        if self.shape_argument:
            shape = local_shape(operator.output, self.outputs[0], sizes, ranks, rank)
            args = {**args, self.shape_argument: list(shape)}
        return {**args, "part": ShardRange.of(sizes(self.extent), ranks, rank)} if self.kernel else args


def whole(operator: Operator, shard_type: ShardType = INVARIANT) -> Strategy:
    return Strategy((shard_type,) * len(operator.inputs), (shard_type,) * len(operator.outputs))


def strategies(operator: Operator, ranks: int, sizes: Sizes) -> list[Strategy]:
    """Every operator can run whole, so a missing rule costs speed and never correctness."""
    if not isinstance(region := operator.target, Region):
        return _by_types(operator, ranks, sizes)
    return [
        replace(each, variant=variant)
        for each in region.strategies(operator, ranks, sizes) or _by_types(operator, ranks, sizes)
        for variant in region.variants(operator, sizes, ranks if each.inputs[:1] == (split(1),) else 1)
    ]


def _by_types(operator: Operator, ranks: int, sizes: Sizes) -> list[Strategy]:
    found = [whole(operator)]
    if ranks == 1:
        return found
    if operator.inputs and is_true_derivative(operator):
        # This hands the backward a partial gradient, so it must be linear. A custom one need not be.
        found.append(whole(operator, REPLICATED))
    relations = relations_of(operator)
    if relations and relations[0].linear:
        found.append(whole(operator, PARTIAL))
    for relation in relations:
        found += _splits(operator, relation, ranks, sizes)
    return list({strategy.name: strategy for strategy in reversed(found)}.values())[::-1]


def offered_strategies(operator: Operator, ranks: int, sizes: Sizes) -> list[Strategy]:
    """For a plan. A product of an activation with a split weight may also gather that activation again in backward."""
    found = strategies(operator, ranks, sizes)
    if not operator.is_a(Trait.SAVES_INPUT) or operator.autocast:
        return found
    floats = ((at, value) for at, value in enumerate(operator.inputs) if value.dtype.is_floating_point)
    activations = [at for at, value in floats if value.has_rows]
    if len(activations) != 1:
        return found
    at = activations[0]
    gathering = [each for each in found if each.inputs[at] == REPLICATED and each.extent is not None]
    return found + [replace(s, inputs=(*s.inputs[:at], REGATHERED, *s.inputs[at + 1 :])) for s in gathering]


def _splits(operator: Operator, relation: Relation, ranks: int, sizes: Sizes) -> Iterator[Strategy]:
    tensors = [*zip(operator.inputs, relation.inputs), *zip(operator.outputs, relation.outputs)]
    for factor in dict.fromkeys(factor for _, factors in tensors for factor in factors if factor):
        dims = [value.shape[factors.index(factor)] for value, factors in tensors if factor in factors]
        is_diagonal = any(factors.count(factor) > 1 for _, factors in tensors)
        if is_diagonal or not _divides(dims, ranks, relation.multiple, sizes):
            continue
        kernel = relation.kernels.get(factor)
        summed = INVARIANT if kernel and kernel.finish else PARTIAL
        outputs = tuple(split(factors.index(factor)) if factor in factors else summed for factors in relation.outputs)
        added = relation.added if PARTIAL in outputs else None
        unsplit = (PARTIAL if added in (at, name) else REPLICATED for at, (name, _) in enumerate(operator.operands))
        inputs = tuple(split(f.index(factor)) if factor in f else kind for f, kind in zip(relation.inputs, unsplit))
        yield Strategy(inputs, outputs, extent(dims[0]), kernel, relation.shape_argument)


def _divides(dims: list[Size], ranks: int, multiple: int, sizes: Sizes) -> bool:
    """Equal dimensions may be split unevenly. Unequal ones, such as features and heads, line up only if all divide."""
    extents = set(map(extent, dims))
    if len(extents) == 1 and multiple == 1:
        return can_split(dims[0], ranks, sizes)
    return all(isinstance(size, int) and size % (ranks * multiple) == 0 for size in extents)
