"""The graph: values with symbolic shapes, and the operators between them, in running order."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import sympy
import torch

from stageplan.torch_internals import OpOverload, schema_of

aten = torch.ops.aten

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
TO_TAIL = "to the tail:"
"""Starts the name of an output from which the loss is computed afterwards, on the whole batch."""
CHECK = "check:"
"""Starts the name of an output that says whether the model's Python would have raised."""


class CallStep(NamedTuple):
    """One frame or loop of the user's Python, on the way to an operator."""

    offset: int
    """Of the instruction in the frame's bytecode."""
    call: int
    """Tells the instruction's calls apart, or is `LOOP`."""


LOOP = 0
CallSite = tuple[CallStep, ...]
"""Outermost first."""


def has_rows(size: Size) -> bool:
    return isinstance(size, sympy.Basic) and ROWS in size.free_symbols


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


def map_leaves(argument: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` inside an operator's argument, which may be a list."""
    if isinstance(argument, (list, tuple)):
        return [map_leaves(item, function) for item in argument]
    return function(argument)


def leaves(argument: Any) -> list[Any]:
    if isinstance(argument, (list, tuple)):
        return [leaf for item in argument for leaf in leaves(item)]
    return [argument]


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
        if isinstance(self.target, OpOverload):
            return schema_of(self.target).name.removeprefix("aten::")
        return self.target.__name__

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
        is_tagged = torch.Tag.nondeterministic_seeded in getattr(self.target, "tags", ())
        return is_tagged or getattr(self.rule, "is_random", False)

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


@dataclass(frozen=True, eq=False)
class Graph:
    operators: tuple[Operator, ...]
    inputs: Mapping[str, Value]
    outputs: Mapping[str, Value]
    """A training graph has one named `loss`, unless its tail does."""
    parameters: Mapping[str, Value] = field(default_factory=dict)
    """Every parameter of the model, used or not. A tied one stands once, under its first name."""
    trainable: frozenset[str] = frozenset()
    buffers: Mapping[str, Value] = field(default_factory=dict)
    constants: dict[Value, torch.Tensor] = field(default_factory=dict)
    updates: Mapping[str, Value] = field(default_factory=dict)
    """What each buffer that the model writes holds afterwards."""
    is_open: bool = False
    """Whether the user's own `backward()` starts from the outputs, where otherwise ours starts from the loss."""
    gradient_inputs: frozenset[str] = frozenset()
    """The inputs of an open graph or a tail that require a gradient."""
    split_outputs: Mapping[Value, int] = field(default_factory=dict)
    """The outputs of an open graph that are wanted split on the model axis, and along which dimension."""

    @cached_property
    def gradient_leaves(self) -> set[Value]:
        return {*map(self.parameters.__getitem__, self.trainable), *map(self.inputs.__getitem__, self.gradient_inputs)}

    @cached_property
    def producers(self) -> dict[Value, Operator]:
        return {value: operator for operator in self.operators for value in operator.outputs}

    @cached_property
    def consumers(self) -> dict[Value, list[Operator]]:
        consumers: dict[Value, list[Operator]] = {}
        for operator in self.operators:
            for value in dict.fromkeys(operator.inputs):
                consumers.setdefault(value, []).append(operator)
        return consumers

    @cached_property
    def parameter_names(self) -> dict[Value, str]:
        return {value: name for name, value in self.parameters.items()}

    @cached_property
    def divided(self) -> frozenset[Value]:
        """The parameters that expert parallelism divides."""
        regions = (operator for operator in self.operators if hasattr(operator.target, "divided"))
        return frozenset(value for operator in regions for value in operator.target.divided(operator))

    @cached_property
    def staged(self) -> frozenset[Value]:
        """Values that depend on a parameter, a random draw, a written buffer or other ranks: one stage computes each.

        Every other value follows from the batch alone, so each stage that needs it computes it.
        """
        staged = {*self.parameters.values(), *self.gradient_leaves, *(self.buffers[name] for name in self.updates)}
        for operator in self.operators:
            is_collective = getattr(operator.target, "is_collective", False)
            if not staged.isdisjoint(operator.inputs) or operator.is_random or is_collective:
                staged.update(operator.outputs)
        return frozenset(staged)

    @property
    def ends(self) -> list[Value]:
        """The loss, and what the tail takes."""
        return [value for name, value in self.outputs.items() if name == "loss" or name.startswith(TO_TAIL)]

    @cached_property
    def differentiable(self) -> frozenset[Value]:
        """Values on a path along which a gradient reaches a leaf."""
        reached = set(self.gradient_leaves)
        for operator in self.operators:
            reached.update(carried_gradients(operator, reached))
        needed = reached.intersection(self.outputs.values() if self.is_open else self.ends)
        for operator in reversed(self.operators):
            if not needed.isdisjoint(operator.outputs):
                needed.update(reached.intersection(operator.inputs))
        return frozenset(needed)

    @property
    def is_constant(self) -> bool:
        """Whether the outputs follow from the sizes alone."""
        used = {*self.outputs.values(), *self.consumers}
        return all(value in self.producers or value in self.constants for value in used)

    def ancestors(self, values: Iterable[Value], known: Collection[Value] = ()) -> tuple[Operator, ...]:
        """The operators needed to compute `values`, in running order, if some are `known` already."""
        needed, kept = set(values), []
        for operator in reversed(self.operators):
            if not needed.isdisjoint(operator.outputs) and operator.output not in known:
                needed.update(operator.inputs)
                kept.append(operator)
        return tuple(reversed(kept))

    def pruned(self, **changes: Any) -> "Graph":
        """A copy with `changes` to its fields, without the operators that nothing needs."""
        graph = dataclasses.replace(self, **changes)
        return dataclasses.replace(graph, operators=graph.ancestors([*graph.outputs.values(), *graph.updates.values()]))


def carried_gradients(operator: Operator, carriers: set[Value]) -> list[Value]:
    """The operator's outputs that require a gradient, if the values in `carriers` do."""
    if operator.name == "detach" or not operator.grad_enabled or carriers.isdisjoint(operator.inputs):
        return []
    return [value for value in operator.outputs if value.dtype.is_floating_point or value.dtype.is_complex]
