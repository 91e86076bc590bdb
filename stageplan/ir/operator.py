"""One call in a graph, with its arguments by name."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from stageplan.ir.traits import Kind, Trait, name_of, traits_of
from stageplan.ir.values import Size, Sizes, Value, leaves, map_leaves
from stageplan.torch_internals import OpOverload, schema_of

aten = torch.ops.aten


class CallStep(NamedTuple):
    """One frame or loop of the user's Python, on the way to an operator."""

    offset: int
    """Of the instruction in the frame's bytecode."""
    call: int
    """Tells the instruction's calls apart, or is `LOOP`."""


LOOP = 0
CallSite = tuple[CallStep, ...]
"""Outermost first."""


def bind(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, with the defaults filled in."""
    if not isinstance(target, OpOverload):
        return dict(kwargs)
    bound = {}
    for position, declared in enumerate(schema_of(target).arguments):
        bound[declared.name] = (
            args[position] if position < len(args) else kwargs.get(declared.name, declared.default_value)
        )
    return bound


def unbind(target: Any, args: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The inverse of `bind`: the positional and keyword arguments to call `target` with."""
    if not isinstance(target, OpOverload):
        return [], dict(args)
    declared = schema_of(target).arguments
    positional = [args[argument.name] for argument in declared if not argument.kwarg_only]
    keywords = {a.name: args[a.name] for a in declared if a.kwarg_only and args[a.name] != a.default_value}
    return positional, keywords


def _kinds_of(target: Any) -> frozenset[Kind]:
    return frozenset({name_of(target), *traits_of(target)})


_kinds_of_overload = functools.cache(_kinds_of)


@dataclass(frozen=True, eq=False)
class Operator:
    """One call of a torch operator, or of a Python function that takes its arguments by name."""

    target: Any
    args: Mapping[str, Any]
    outputs: tuple[Value, ...]
    scope: tuple[str, ...] = ()
    """The module calls around the operator, outermost first. A module's second call is `name@1`."""
    returns_sequence: bool = False
    autocast: torch.dtype | None = None
    grad_enabled: bool = True
    rule: Any = None
    """The user's sharding rule for it, or else what a probe has found, if anything."""
    site: CallSite = ()

    @cached_property
    def name(self) -> str:
        """The target without its overload, such as `linear`. Rules are found by it."""
        return name_of(self.target)

    @cached_property
    def _kinds(self) -> frozenset[Kind]:
        return (_kinds_of_overload if isinstance(self.target, OpOverload) else _kinds_of)(self.target)

    def is_a(self, /, *kinds: Kind, **args: object) -> bool:
        """Whether it has one of these names or traits, and all these arguments."""
        return not self._kinds.isdisjoint(kinds) and (not args or all(self.args.get(n) == args[n] for n in args))

    @cached_property
    def operands(self) -> tuple[tuple[str, Value], ...]:
        """Each tensor argument, with the name that it is passed under."""
        return tuple((name, leaf) for name, arg in self.args.items() for leaf in leaves(arg) if isinstance(leaf, Value))

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(value for _, value in self.operands)

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def module(self) -> str:
        return self.scope[-1].partition("@")[0] if self.scope else ""

    @property
    def is_random(self) -> bool:
        if self.args.get("dropout_p") == 0:
            return False
        return self.is_a(Trait.RANDOM) or getattr(self.rule, "is_random", False)

    @property
    def is_view(self) -> bool:
        """Whether the outputs can be the first input's memory, seen another way."""
        if not isinstance(self.target, OpOverload) or self.name in ("to", "contiguous"):
            return False
        return self.target.is_view

    def describe(self) -> str:
        return f"`{self.name}` in {self.module or 'the top-level forward or the loss'}"

    def with_args(self, function: Callable[[Any], Any]) -> "Operator":
        return self._with({name: map_leaves(arg, function) for name, arg in self.args.items()}, self.outputs)

    def with_inputs(self, function: Callable[[Value], Value]) -> "Operator":
        return self.with_args(lambda leaf: function(leaf) if isinstance(leaf, Value) else leaf)

    def with_new_outputs(self) -> "Operator":
        return self._with(self.args, tuple(Value(value.shape, value.dtype) for value in self.outputs))

    def _with(self, args: Mapping[str, Any], outputs: tuple[Value, ...]) -> "Operator":
        """Every pass does this to every operator, and `dataclasses.replace` takes three times as long."""
        return Operator(
            self.target,
            args,
            outputs,
            self.scope,
            self.returns_sequence,
            self.autocast,
            self.grad_enabled,
            self.rule,
            self.site,
        )

    def concrete_args(
        self, inputs: Iterable[Any], sizes: Callable[[Size], Any], device: torch.device
    ) -> dict[str, Any]:
        """The arguments with `inputs` in place of the values, and numbers in place of the symbols."""
        remaining = iter(inputs)

        def concrete(leaf: Any) -> Any:
            if isinstance(leaf, Value):
                return next(remaining)
            return device if isinstance(leaf, torch.device) else sizes(leaf)

        return {name: map_leaves(arg, concrete) for name, arg in self.args.items()}

    def run(self, inputs: Iterable[torch.Tensor], sizes: Sizes, device: torch.device) -> tuple[torch.Tensor, ...]:
        """Run the operator whole. This is for analysis; a step runs generated code."""
        positional, keywords = unbind(self.target, self.concrete_args(inputs, sizes, device))
        result = self.target(*positional, **keywords)
        return tuple(result) if self.returns_sequence else (result,)


def free_inputs(operators: Collection[Operator]) -> list[Value]:
    """What the operators take and do not make, in order of first use."""
    made = {value for operator in operators for value in operator.outputs}
    return list(dict.fromkeys(value for operator in operators for value in operator.inputs if value not in made))
