"""`Rule`: a user's own sharding rule."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from stageplan.errors import InputError
from stageplan.ir import Graph, Operator, Sizes, Value
from stageplan.ir.operator import bind
from stageplan.ir.values import leaves, map_leaves
from stageplan.sharding.check import check_rule
from stageplan.sharding.relation import Factors, Relation, factors
from stageplan.sharding.strategies import strategies
from stageplan.sharding.types import split
from stageplan.torch_internals import overload_of, schema_of

_RANKS = (2, 3, 4)


class Rule:
    """How the dimensions of a `torch.library` operator relate, written as for `einsum`.

        Rule(torch.ops.mine.project, "... k, n k, n -> ... n", added="bias")

    There is a pattern for each tensor argument, and for each result. A named dimension can be split, since the operator
    treats its positions independently; one that the results lack is summed over. `_` must stay whole, and `...` stands
    for leading dimensions. `added` names an argument that is added to such a sum, so that only one rank adds it.
    """

    def __init__(self, operator: Any, pattern: str, *, added: str | None = None) -> None:
        self._target, self._pattern, self._added = overload_of(operator), pattern, added
        if self._target is None:
            raise InputError(f"A Rule is for one torch.library operator, such as torch.ops.mine.f, not {operator!r}.")
        schema = schema_of(self._target)
        names = [argument.name for argument in schema.arguments if "Tensor" in str(argument.type)]
        inputs, arrow, outputs = pattern.partition("->")
        if not arrow or len(inputs.split(",")) != len(names) or len(outputs.split(",")) != len(schema.returns):
            raise InputError(
                f"{self} needs a pattern for each of {', '.join(names)}, then ->, then one for each of its "
                f"{len(schema.returns)} results, with commas between."
            )
        if added not in (None, *names):
            raise InputError(f"In {self}, added must be one of {', '.join(names)}.")
        self._inputs, self._outputs = dict(zip(names, inputs.split(","))), outputs.split(",")

    def __repr__(self) -> str:
        return f"Rule({self._target}, {self._pattern!r}{f', added={self._added!r}' if self._added else ''})"

    def __call__(self, operator: Operator) -> Relation:
        patterns = self._outputs * (len(operator.outputs) // len(self._outputs))  # a list of tensors shares one
        return Relation(
            tuple(self._factors(self._inputs[name], value, name) for name, value in operator.operands),
            tuple(self._factors(pattern, value, "result") for pattern, value in zip(patterns, operator.outputs)),
            self._added,
            matrices=tuple(name for name, pattern in self._inputs.items() if "..." not in pattern),
        )

    def _factors(self, pattern: str, value: Value, name: str) -> Factors:
        named = [word for word in pattern.split() if word != "..."]
        if value.ndim < len(named) or (value.ndim > len(named) and "..." not in pattern.split()):
            raise InputError(
                f"In {self}, {pattern.strip()!r} does not fit the {value.ndim} dimensions of its {name}. "
                "Put spaces between the dimensions."
            )
        return factors(pattern, value)

    def check(self, *args: Any, **kwargs: Any) -> list[str]:
        """Run every split that the rule allows on these CPU arguments, and compare with the whole operator.

        Values and gradients are compared, on 2, 3 and 4 ranks. Returns the splits, or raises an `InputError`.
        """
        tensors: dict[Value, torch.Tensor] = {}

        def as_value(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            tensors[value := Value(tuple(leaf.shape), leaf.dtype)] = leaf
            return value

        bound = {name: map_leaves(arg, as_value) for name, arg in bind(self._target, args, kwargs).items()}
        inputs, result = list(tensors.values()), self._target(*args, **kwargs)
        outputs = tuple(map(as_value, leaves(result)))
        operator = Operator(self._target, bound, outputs, returns_sequence=isinstance(result, list | tuple), rule=self)
        self._check_coverage(operator, inputs)
        try:
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                found = [strategy for ranks in _RANKS for strategy in check_rule(operator, inputs, ranks, Sizes({}))]
        except (AssertionError, RuntimeError, IndexError) as error:
            raise InputError(f"{self} does not hold. {error}") from error
        return list(dict.fromkeys(strategy.name for strategy in found if strategy.extent is not None))

    def _check_coverage(self, operator: Operator, inputs: Sequence[torch.Tensor]) -> None:
        """A check that leaves a dimension or the backward untried would prove nothing."""
        if operator.is_random:
            raise InputError(f"{self} cannot be checked, since its operator draws random numbers.")
        if not any(tensor.requires_grad for tensor in inputs) and any(t.is_floating_point() for t in inputs):
            raise InputError(f"To check the backward of {self} too, pass tensors that require gradients.")
        splits = [strategy for ranks in _RANKS for strategy in strategies(operator, ranks, Sizes({}))]
        for at, (name, value) in enumerate(operator.operands):
            unbroadcast = Value((2,) * value.ndim, value.dtype)
            for dim, factor in enumerate(self._factors(self._inputs[name], unbroadcast, name)):
                if factor and not any(strategy.inputs[at] == split(dim) for strategy in splits):
                    raise InputError(
                        f"Dimension {dim} of {name} has the size {value.shape[dim]}, at which {self} cannot be "
                        "checked. Use even sizes."
                    )


def with_rules(graph: Graph, rules: Sequence[Rule]) -> Graph:
    by_target = {rule._target: rule for rule in rules}
    operators = (
        dataclasses.replace(op, rule=by_target[op.target]) if op.target in by_target else op for op in graph.operators
    )
    return dataclasses.replace(graph, operators=tuple(operators))
