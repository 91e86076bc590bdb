"""Sharding rules, by operator family. `stageplan.sharding.relation` explains the notation."""

from types import MappingProxyType

from stageplan.ir import Operator, Region
from stageplan.sharding.relation import Relation
from stageplan.sharding.rules import (
    attention,
    convolution,
    elementwise,
    indexing,
    norms,
    products,
    reductions,
    reshapes,
    vocabulary,
)

_FAMILIES = (attention, convolution, elementwise, indexing, norms, products, reductions, reshapes, vocabulary)
RULES = MappingProxyType({name: rule for family in _FAMILIES for name, rule in family.RULES.items()})


def relations_of(operator: Operator) -> tuple[Relation, ...]:
    """The operator's relations, or none if it has no rule. The first says whether rows stay independent."""
    own = operator.target.relations if isinstance(operator.target, Region) else None
    found = (own or operator.rule or RULES.get(operator.name, elementwise.if_elementwise))(operator)
    return (found,) if isinstance(found, Relation) else tuple(found or ())
