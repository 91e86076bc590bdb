"""The graph: values with symbolic shapes, and the operators between them, in running order."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from stageplan.ir.operator import Operator
from stageplan.ir.outputs import Input, Output, Role
from stageplan.ir.patterns import Producers
from stageplan.ir.traits import Trait
from stageplan.ir.values import Sizes, Value

_CPU = torch.device("cpu")


class Lent(NamedTuple):
    """Of a parameter that a region gathers itself."""

    layer: int
    share: float
    """That of the region's largest layer, in all that it gathers so."""


@dataclass(frozen=True, eq=False)
class Graph:
    operators: tuple[Operator, ...]
    inputs: Mapping[Input, Value]
    outputs: Mapping[Output, Value]
    """A training graph has the loss, unless its tail does."""
    parameters: Mapping[str, Value] = field(default_factory=dict)
    """Every parameter of the model, used or not. A tied one stands once, under its first name."""
    trainable: frozenset[str] = frozenset()
    buffers: Mapping[str, Value] = field(default_factory=dict)
    constants: dict[Value, torch.Tensor] = field(default_factory=dict)
    updates: Mapping[str, Value] = field(default_factory=dict)
    """What each buffer that the model writes holds afterwards."""
    is_open: bool = False
    """Whether the user's own `backward()` starts from the outputs, where otherwise ours starts from the loss."""
    gradient_inputs: frozenset[Input] = frozenset()
    """The inputs of an open graph or a tail that require a gradient."""
    split_outputs: Mapping[Value, int] = field(default_factory=dict)
    """The outputs of an open graph that are wanted split on the model axis, and along which dimension."""

    @cached_property
    def gradient_leaves(self) -> set[Value]:
        return {*map(self.parameters.__getitem__, self.trainable), *map(self.inputs.__getitem__, self.gradient_inputs)}

    @cached_property
    def producers(self) -> Producers:
        return Producers({value: operator for operator in self.operators for value in operator.outputs})

    @cached_property
    def positions(self) -> dict[Operator, int]:
        return {operator: at for at, operator in enumerate(self.operators)}

    @cached_property
    def results(self) -> frozenset[Value]:
        """The outputs, and the new contents of buffers."""
        return frozenset([*self.outputs.values(), *self.updates.values()])

    def users(self, *values: Value) -> list[Operator]:
        return [user for value in values for user in self.consumers.get(value, ())]

    def only_user(self, value: Value) -> Operator | None:
        """If one operator uses the value, and nothing else needs it."""
        users = self.users(value)
        return users[0] if len(users) == 1 and value not in self.results else None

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
        regions = (operator for operator in self.operators if operator.is_a(Trait.ROUTED))
        return frozenset(value for operator in regions for value in operator.target.divided(operator))

    @cached_property
    def lent(self) -> dict[Value, Lent]:
        """The parameters that, under ZeRO-3, are gathered only while one layer of an eager region runs."""
        lent: dict[Value, Lent] = {}
        for region in (operator for operator in self.operators if operator.is_a(Trait.EAGER)):
            layers = [
                [value for value in layer if value in self.parameter_names and self.only_user(value)]
                for layer in region.target.lent(region)
            ]
            if any(sizes := [sum(math.prod(value.shape) for value in layer) for layer in layers]):
                lent |= {v: Lent(at, max(sizes) / sum(sizes)) for at, layer in enumerate(layers) for v in layer}
        return lent

    @cached_property
    def staged(self) -> frozenset[Value]:
        """Values that depend on a parameter, a random draw, a written buffer or other ranks: one stage computes each.

        Every other value follows from the batch alone, so each stage that needs it computes it.
        """
        staged = {*self.parameters.values(), *self.gradient_leaves, *(self.buffers[name] for name in self.updates)}
        for operator in self.operators:
            if not staged.isdisjoint(operator.inputs) or operator.is_random or operator.is_a(Trait.COLLECTIVE):
                staged.update(operator.outputs)
        return frozenset(staged)

    def outputs_for(self, *roles: Role) -> dict[Output, Value]:
        return {output: value for output, value in self.outputs.items() if output.role in roles}

    @property
    def ends(self) -> list[Value]:
        """The loss, and what the tail takes. An open graph's tail is the user's own Python."""
        roles = [Role.PREDICTION] if self.is_open else [Role.LOSS, Role.TO_TAIL]
        return [*self.outputs_for(*roles).values()]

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

    @cached_property
    def trained(self) -> frozenset[str]:
        """The parameters that get a gradient."""
        return frozenset(name for name, value in self.parameters.items() if value in self.differentiable)

    def ancestors(self, values: Iterable[Value], known: Collection[Value] = ()) -> tuple[Operator, ...]:
        """The operators needed to compute `values`, in running order, if some are `known` already."""
        needed, kept = set(values), []
        for operator in reversed(self.operators):
            if not needed.isdisjoint(operator.outputs) and operator.output not in known:
                needed.update(operator.inputs)
                kept.append(operator)
        return tuple(reversed(kept))

    def descendants(self, values: Iterable[Value]) -> Iterator[Operator]:
        """The operators that depend on `values`, in running order."""
        reached = set(values)
        first = min(map(self.positions.__getitem__, self.users(*reached)), default=len(self.operators))
        for operator in self.operators[first:]:
            if not reached.isdisjoint(operator.inputs):
                reached.update(operator.outputs)
                yield operator

    def reached_from(self, values: Collection[Value]) -> set[Value]:
        """These, and all that depend on them."""
        return {*values, *(value for operator in self.descendants(values) for value in operator.outputs)}

    def constants_on_host(self) -> dict[Value, torch.Tensor]:
        return {value: tensor.cpu() for value, tensor in self.constants.items()}

    def evaluate(
        self,
        value: Value,
        sizes: Sizes,
        known: dict[Value, torch.Tensor],
        may_run: Callable[[Operator], bool] = lambda _: True,
    ) -> torch.Tensor | None:
        """On the host, if it follows from the sizes and from what is `known`. That gains all that is computed."""
        needed, pending = set[Operator](), [value]
        while pending:
            if (each := pending.pop()) in known or (operator := self.producers.get(each)) in needed:
                continue
            if not operator or not may_run(operator):
                return None
            needed.add(operator)
            pending += operator.inputs
        for operator in sorted(needed, key=self.positions.__getitem__):
            inputs = [known[each] for each in operator.inputs]
            inputs = [inputs[0].float()] if operator.is_a("histc") else inputs  # only a GPU counts integers
            known.update(zip(operator.outputs, operator.run(inputs, sizes, _CPU)))
        return known[value]

    def pruned(self, **changes: Any) -> "Graph":
        """A copy with `changes` to its fields, without the operators that nothing needs."""
        graph = dataclasses.replace(self, **changes)
        return dataclasses.replace(graph, operators=graph.ancestors(graph.results))


def carried_gradients(operator: Operator, carriers: set[Value]) -> list[Value]:
    """The operator's outputs that require a gradient, if the values in `carriers` do."""
    if operator.name == "detach" or not operator.grad_enabled or carriers.isdisjoint(operator.inputs):
        return []
    return [value for value in operator.outputs if value.dtype.is_floating_point or value.dtype.is_complex]
