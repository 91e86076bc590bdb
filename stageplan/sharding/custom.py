"""`Rule`: a user's own sharding rule."""

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from stageplan.errors import InputError
from stageplan.ir import Graph, Operator, Sizes, Trait, Value
from stageplan.ir.operator import bind
from stageplan.ir.values import leaves, map_leaves
from stageplan.sharding.check import check_rule
from stageplan.sharding.python_calls import DirectCall, PythonCall
from stageplan.sharding.relation import Factors, Relation, factors
from stageplan.sharding.strategies import strategies
from stageplan.sharding.types import split
from stageplan.torch_internals import OpOverload, overload_of, schema_of

_RANKS = (2, 3, 4)


class Rule:
    """How the dimensions of a `torch.library` operator, a function or a class of modules relate, as for `einsum`.

        Rule(torch.ops.mine.project, "... k, n k, n -> ... n", added="bias")

    There is a pattern for each tensor argument, and for each result. A named dimension can be split, since the operator
    treats its positions independently; one that the results lack is summed over. `_` must stay whole, and `...` stands
    for leading dimensions. `added` names an argument that is added to such a sum, so that only one rank adds it.

    Calls of a function or a module then run as they are, on parts of their tensors. The patterns of a module's
    parameters may follow those of its arguments. Without them, the parameters stay whole.
    """

    def __init__(self, operator: Any, pattern: str, *, added: str | None = None) -> None:
        self._pattern, self._added = pattern, added
        self.subject = overload_of(operator) or (inspect.unwrap(operator) if inspect.isfunction(operator) else operator)
        is_module = isinstance(operator, type) and issubclass(operator, nn.Module)
        self.is_for_python = is_module or inspect.isfunction(self.subject)
        if not self.is_for_python and not isinstance(self.subject, OpOverload):
            raise InputError(
                "A Rule is for one torch.library operator, such as torch.ops.mine.f, a Python function or a module's "
                f"class, not {operator!r}."
            )
        inputs, arrow, outputs = pattern.partition("->")
        self._inputs, self._outputs = inputs.split(","), outputs.split(",")
        if self.is_for_python:
            names = list(inspect.signature(operator.forward if is_module else operator).parameters)
            if not arrow:
                raise InputError(f"{self} needs a pattern for each tensor, then ->, then one for each result.")
        else:
            schema = schema_of(self.subject)
            names = [argument.name for argument in schema.arguments if "Tensor" in str(argument.type)]
            if not arrow or len(self._inputs) != len(names) or len(self._outputs) != len(schema.returns):
                raise InputError(
                    f"{self} needs a pattern for each of {', '.join(names)}, then ->, then one for each of its "
                    f"{len(schema.returns)} results, with commas between."
                )
        if added not in (None, *names) and not is_module:
            raise InputError(f"In {self}, added must be one of {', '.join(names)}.")
        self._names = names[is_module:]

    def __repr__(self) -> str:
        name = self.subject.__name__ if self.is_for_python else self.subject
        return f"Rule({name}, {self._pattern!r}{f', added={self._added!r}' if self._added else ''})"

    def is_for(self, callee: object) -> bool:
        return callee is self.subject or type(callee) is self.subject

    def __call__(self, operator: Operator) -> Relation:
        named = self._input_patterns(operator)
        return Relation(
            tuple(self._factors(pattern, value, name) for (name, pattern), value in zip(named, operator.inputs)),
            tuple(self._factors(*each, "result") for each in zip(self._output_patterns(operator), operator.outputs)),
            next((at for at, (name, _) in enumerate(named) if name == self._added), None),
            matrices=tuple(key for (key, _), (_, own) in zip(operator.operands, named) if own and "..." not in own),
        )

    def _input_patterns(self, operator: Operator) -> list[tuple[str, str | None]]:
        """Each operand's name, and its pattern unless it stays whole."""
        if not self.is_for_python:
            return [(name, self._inputs[self._names.index(name)]) for name, _ in operator.operands]
        call: PythonCall = operator.target.python_call
        given = [self._names[min(key, len(self._names) - 1)] if not kind else key for kind, key, *_ in call.arguments]
        arguments = sorted(dict.fromkeys(given), key=[*self._names, *given].index)
        weights = [name for name, _ in call.callee.named_parameters()] if isinstance(call.callee, nn.Module) else []
        if len(given) + len(weights) != len(operator.inputs):
            raise InputError(f"{self} cannot hold, since the call uses weights that are not its own or its arguments.")
        if len(self._inputs) not in (len(arguments), len(arguments) + len(weights)):
            also = f", which those of {', '.join(weights)} may follow" if weights else ""
            raise InputError(f"{self} needs a pattern for each of {', '.join(arguments)}{also}.")
        if self._added not in (None, *arguments, *weights):
            raise InputError(f"In {self}, added must be one of {', '.join([*arguments, *weights])}.")
        patterns = dict(zip([*arguments, *weights], self._inputs))
        return [(name, patterns.get(name)) for name in (*given, *weights)]

    def _output_patterns(self, operator: Operator) -> Sequence[str]:
        """A list of tensors shares one."""
        if len(self._outputs) == 1 or not self.is_for_python:
            return self._outputs * (len(operator.outputs) // len(self._outputs))
        places = [path[0] if path else None for path in operator.target.python_call.results]
        if not all(place in range(len(self._outputs)) for place in places):
            raise InputError(f"{self} needs one pattern for each item of the tuple that the call returns.")
        return [self._outputs[place] for place in places]  # type: ignore[index]

    def _factors(self, pattern: str | None, value: Value, name: str) -> Factors:
        if pattern is None:
            return factors(None, value)
        named = [word for word in pattern.split() if word != "..."]
        if value.ndim < len(named) or (value.ndim > len(named) and "..." not in pattern.split()):
            raise InputError(
                f"In {self}, {pattern.strip()!r} does not fit the {value.ndim} dimensions of its {name}. "
                "Put spaces between the dimensions."
            )
        return factors(pattern, value)

    def check(self, *args: Any, **kwargs: Any) -> list[str]:
        """Run every split that the rule allows on these CPU arguments, and compare with the whole operator.

        For a module's class, the first is a module. Values and gradients are compared, on 2, 3 and 4 ranks. Returns the
        splits, or raises an `InputError`.
        """
        tensors: dict[Value, torch.Tensor] = {}

        def as_value(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            tensors[value := Value(tuple(leaf.shape), leaf.dtype)] = leaf
            return value

        target: Any = self.subject
        if self.is_for_python:
            target = (
                DirectCall(target, args, kwargs)
                if inspect.isfunction(target)
                else DirectCall(args[0], args[1:], kwargs)
            )
            args, kwargs = (), target.operands
        bound = {name: map_leaves(arg, as_value) for name, arg in bind(target, args, kwargs).items()}
        inputs, result = list(tensors.values()), target(*args, **kwargs)
        outputs = tuple(map(as_value, leaves(result)))
        operator = Operator(target, bound, outputs, returns_sequence=isinstance(result, list | tuple), rule=self)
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
        for at, ((name, pattern), value) in enumerate(zip(self._input_patterns(operator), operator.inputs)):
            unbroadcast = Value((2,) * value.ndim, value.dtype)
            for dim, factor in enumerate(self._factors(pattern, unbroadcast, name)):
                if factor and not any(strategy.inputs[at] == split(dim) for strategy in splits):
                    raise InputError(
                        f"Dimension {dim} of {name} has the size {value.shape[dim]}, at which {self} cannot be "
                        "checked. Use even sizes."
                    )


def with_rules(graph: Graph, rules: Sequence[Rule]) -> Graph:
    def ruled(operator: Operator) -> Operator:
        callee = operator.target.python_call.callee if operator.is_a(Trait.EAGER) else operator.target
        rule = next((each for each in reversed(rules) if each.is_for(callee)), None)
        return dataclasses.replace(operator, rule=rule) if rule else operator

    return dataclasses.replace(graph, operators=tuple(map(ruled, graph.operators))) if rules else graph
