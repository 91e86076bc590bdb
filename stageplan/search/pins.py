"""Which dimensions of each parameter the layout leaves open on the model axis."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from stageplan.cost.block import StrategiesOf
from stageplan.errors import LayoutError
from stageplan.ir import Graph, Operator, Sizes, Trait, Value
from stageplan.plan.layout import Layout
from stageplan.sharding.rules import relations_of
from stageplan.sharding.strategies import Strategy
from stageplan.sharding.types import ShardType, can_split, conversion, split, split_dim

Dims = tuple[int | None, ...]


@dataclass(frozen=True)
class Pins:
    dims: Mapping[str, Dims]
    """For each parameter that is not free: the dimensions that may be split, with None for staying whole."""
    unconverted: frozenset[Value]
    """Weights, and views of them, that must be used as they are held."""


def named_dims(graph: Graph, layout: Layout, aliases: Mapping[str, str]) -> dict[str, int | None]:
    """`Layout.shard` by parameter. `aliases` leads from each of the model's names to a tied parameter's first."""
    dims: dict[str, int | None] = {}
    for pattern, dim in (layout.shard or {}).items():
        names = [first for name, first in aliases.items() if name == pattern or fnmatchcase(name, pattern)]
        if not names:
            raise LayoutError(f"The shard pattern {pattern!r} matches no parameter. One of them is {min(aliases)!r}.")
        for name in (name for name in names if name not in dims):
            shape = graph.parameters[name].shape
            if dim is not None and not -len(shape) <= dim < len(shape):
                raise LayoutError(f"shard splits dimension {dim} of {name}, which has the shape {shape}.")
            dims[name] = None if dim is None else dim % len(shape)
    return dims


def pins_for(
    graph: Graph,
    named: Mapping[str, int | None],
    split_weights: bool,
    ranks: int,
    sizes: Sizes,
    strategies_of: StrategiesOf,
) -> Pins:
    if ranks == 1:
        return Pins({}, frozenset())
    dims: dict[str, Dims] = {name: (dim,) for name, dim in named.items()}
    for name, dim in named.items():
        shape = graph.parameters[name].shape
        if dim is not None and not can_split(shape[dim], ranks, sizes):
            raise LayoutError(
                f"shard splits dimension {dim} of {name}, but {shape[dim]} does not go round {ranks} ranks."
            )
    pinned = {graph.parameters[name]: split(dim) for name, dim in named.items() if dim is not None}

    def open_strategies(operator: Operator) -> list[Strategy]:
        """A bias that rests split, say, cannot be added to partial sums."""
        return [
            strategy
            for strategy in strategies_of(operator)
            if all(conversion(pinned[v], taken) for v, taken in zip(operator.inputs, strategy.inputs) if v in pinned)
        ]

    unconverted: set[Value] = set()
    bound: set[Operator] = set()
    for name, weight in graph.parameters.items() if split_weights else ():
        uses = list(_uses(graph, [], weight)) if weight.ndim > 1 else []
        open_dims = [dim for dim in dims.get(name, range(weight.ndim)) if dim is not None]
        usable = tuple(
            d for d in open_dims if all(_stays_split(use, weight, split(d), open_strategies) for use in uses)
        )
        if usable and any(_is_as_a_matrix(use, weight) for use in uses):
            dims[name] = usable
            # Two weights of one operator, as in `B @ A`, may be split in ways that it cannot take at once.
            users = [use[-1] for use in uses]
            if bound.isdisjoint(users) and len(set(users)) == len(users):
                bound.update(users)
                unconverted.update([weight], (view.output for use in uses for view in use[:-1]))
    return Pins(dims, frozenset(unconverted))


def _is_as_a_matrix(use: Sequence[Operator], weight: Value) -> bool:
    *views, user = use
    operand, relations = views[-1].output if views else weight, relations_of(user)
    return bool(relations) and any(name in relations[0].matrices for name, value in user.operands if value is operand)


def _uses(graph: Graph, views: list[Operator], value: Value) -> Iterator[list[Operator]]:
    """Each way in which a weight is used: its views and casts, and then the operator that computes with it."""
    for user in graph.consumers.get(value, ()):
        if (user.is_view or user.is_a(Trait.COPY)) and len(user.outputs) == 1:
            yield from _uses(graph, [*views, user], user.output)
        else:
            yield [*views, user]


def _stays_split(use: Sequence[Operator], value: Value, held: ShardType, strategies_of: StrategiesOf) -> bool:
    """Whether the operators can run one after the other on the split weight."""
    operator, *rest = use
    for strategy in strategies_of(operator):
        if all(taken == held for operand, taken in zip(operator.inputs, strategy.inputs) if operand is value):
            made = strategy.outputs[0]
            if not rest or (split_dim(made) is not None and _stays_split(rest, operator.output, made, strategies_of)):
                return True
    return False
