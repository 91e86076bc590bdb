"""Gives a traced tensor values for a rehearsal: true ones where it follows from the example's rows, or made-up ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from stageplan.capture.batch import Batch
from stageplan.capture.eager.rehearsing.sparing import Sparing
from stageplan.capture.guards import SYMBOLIC
from stageplan.capture.tracing.constness import values_read
from stageplan.ir.traits import name_of
from stageplan.ir.values import plain
from stageplan.torch_internals import OpOverload, traced_constant, traced_graph, traced_node

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Form:
    """Of a tensor."""

    shape: tuple[Any, ...]
    dtype: torch.dtype
    requires_grad: bool
    trues: int | None = None
    """In a rehearsal, of a mask with an entry for each token."""

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Form":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.requires_grad)


class Variant(NamedTuple):
    """The sizes and the rows of one rehearsal."""

    rows: Sequence[int]
    """Of the sample."""
    longer: int | None = None
    """A length of the example's, which is made longer."""


class Samples:
    """For the graph that is being traced. `look` runs within the trace, and all else may run outside it."""

    def __init__(self, batch: Batch, inputs: Mapping[str, torch.Tensor], buffers: Mapping[Any, torch.Tensor]) -> None:
        """`inputs` are the traced ones, and `buffers` maps the traced ones to the model's own."""
        assert batch.sample
        self.sample, self._dims = batch.sample, batch.dims
        self._inputs = {traced_node(tensor): name for name, tensor in inputs.items()}
        self._shapes = {name: tuple(tensor.shape) for name, tensor in inputs.items()}
        self._known = {traced_node(traced): own for traced, own in buffers.items() if not own.is_meta}
        self._order: dict[fx.Node, int] = {}
        self._from_weights: set[fx.Node] = set()

    def look(self) -> None:
        """At what has been traced since."""
        for node in traced_graph().nodes:
            if node not in self._order:
                self._order[node] = len(self._order)
                if node.op == "get_attr":
                    self._known[node] = traced_constant(node)  # type: ignore[assignment]
                is_weight = node.op == "placeholder" and node not in self._inputs and node not in self._known
                operands = values_read(name_of(node.target), node.all_input_nodes)
                if is_weight or _is_a_marker(node) or not self._from_weights.isdisjoint(operands):
                    self._from_weights.add(node)

    def sizes(self, has_rows: bool) -> list[Any]:
        """The inputs' that are still free: their numbers of rows, or else their lengths."""
        shapes = self._shapes.items()
        found = (
            size for name, shape in shapes for dim, size in enumerate(shape) if (dim == self._dims[name]) == has_rows
        )
        return [size for size in found if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol]

    def numbers(self, variant: Variant) -> dict[sympy.Symbol, int]:
        lengths = {size.node.expr: size.node.hint for size in self.sizes(has_rows=False)}
        lengths |= {symbol: length * 3 // 2 + 2 for symbol, length in lengths.items() if length == variant.longer}
        return lengths | {size.node.expr: len(variant.rows) for size in self.sizes(has_rows=True)}

    def values(self, traced: Sequence[tuple[fx.Node | None, Any]], variant: Variant, sparing: Sparing) -> list[Any]:
        """For the `Form`s of traced tensors, each with its node, and for plain tensors. Runs under `sparing`."""
        numbers = self.numbers(variant)
        shapes = {name: number_for(shape, numbers) for name, shape in self._shapes.items()}
        inputs, known = self.sample.resized(shapes, variant.rows), dict[fx.Node | None, Any]()

        def made_up(form: Any) -> Any:
            if isinstance(form, list | tuple):
                return list(map(made_up, form))
            if not isinstance(form, torch.Tensor | Form):
                return number_for(form, numbers)
            return sparing.made_up(number_for(form.shape, numbers), form.dtype)

        for node in self._needed([node for node, _ in traced if node]):
            if node in self._inputs:
                own = inputs[self._inputs[node]]
                known[node] = sparing.made_up(own.shape, own.dtype) if own.is_meta else own.clone()
            elif node in self._known:
                known[node] = self._known[node].detach().to(_CPU, copy=True)
            elif self._is_made_up(node):
                known[node] = made_up(node.meta.get("val"))
            else:
                arguments = fx.map_arg((node.args, node.kwargs), known.__getitem__)
                args, kwargs = fx.node.map_aggregate(arguments, lambda x: _CPU if isinstance(x, torch.device) else x)
                known[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        plain = {id(form): form.to(_CPU, copy=True) for _, form in traced if isinstance(form, torch.Tensor)}
        return [
            plain[id(form)] if id(form) in plain else known[node] if node else made_up(form) for node, form in traced
        ]

    def _is_made_up(self, node: fx.Node) -> bool:
        """Integers are computed from made-up floats, so that a router's choices, say, agree with their counts."""
        form = node.meta.get("val")
        is_float = isinstance(form, torch.Tensor) and form.is_floating_point()
        is_given = node.op != "call_function" or _is_a_marker(node) or isinstance(form, SYMBOLIC)
        return is_given or (is_float and node in self._from_weights)

    def _needed(self, ends: Sequence[fx.Node]) -> list[fx.Node]:
        pending, needed = list(ends), set[fx.Node]()
        while pending:
            if (node := pending.pop()) not in needed:
                needed.add(node)
                pending += [] if self._is_made_up(node) else node.all_input_nodes
        return sorted(needed, key=self._order.__getitem__)


def _is_a_marker(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.namespace != "aten"


def number_for(size: Any, numbers: Mapping[sympy.Symbol, int]) -> Any:
    """Also for each size of a shape."""
    if isinstance(size, tuple):
        return tuple(number_for(each, numbers) for each in size)
    if not isinstance(size, SYMBOLIC):
        return size
    return plain(sympy.sympify(size.node.expr.xreplace(numbers)))
