"""Removes in-place operators and `no_grad` regions, so that every value is computed once and never changes.

A write to a view becomes a new version of the view's base, and the base's other views are taken again when next read.
A write to a buffer becomes an entry of `Graph.updates`.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

import torch

from stageplan.errors import CaptureError
from stageplan.ir import Builder, Graph, Operator, Value, aten
from stageplan.ir.builder import is_reshape, permutation
from stageplan.ir.graph import carried_gradients
from stageplan.ir.operator import unbind
from stageplan.torch_internals import OpOverload, schema_of


def overwrite(buffer: torch.Tensor, contents: torch.Tensor) -> torch.Tensor:
    """What a buffer holds after the graph has run. Naming the buffer keeps this beside the operators that read it."""
    return contents.detach()


def normalize_and_track(
    norm: Any,
    input: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    mean: torch.Tensor,
    variance: torch.Tensor,
    settings: list[Any],
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A batch or instance norm that returns its new running statistics, where torch's writes them in place."""
    mean, variance = mean.clone(), variance.clone()
    return norm(input, weight, bias, mean, variance, *settings), mean, variance


@dataclasses.dataclass(frozen=True)
class _OnACopy:
    """An in-place operator that has no out-of-place form, such as `uniform_`."""

    target: OpOverload

    @property
    def __name__(self) -> str:
        return self.target.overloadpacket.__name__

    @property
    def tags(self) -> Any:
        return self.target.tags

    def __call__(self, /, **args: Any) -> torch.Tensor:
        (first, *positional), keywords = unbind(self.target, args)
        return self.target(first.clone(memory_format=torch.contiguous_format), *positional, **keywords)


def functionalize(graph: Graph, aliases: Collection[Operator]) -> Graph:
    versions = _Versions(graph)
    for operator in graph.operators:
        versions.visit(operator, operator in aliases)
    outputs = {name: versions.read(value) for name, value in graph.outputs.items()}

    operators, updates = versions.builder.operators, {}
    for name, buffer in graph.buffers.items():
        if (contents := versions.read(buffer)) is not buffer:
            last = max(at for at, op in enumerate(operators) if buffer in op.inputs or contents in op.outputs)
            updates[name] = dataclasses.replace(buffer)
            args = {"buffer": buffer, "contents": contents}
            write = Operator(overwrite, args, (updates[name],), operators[last].scope, site=operators[last].site)
            operators.insert(last + 1, write)
    return graph.pruned(operators=tuple(operators), outputs=outputs, updates=updates)


class _Versions:
    """The current version of each value of the original graph."""

    def __init__(self, graph: Graph) -> None:
        self.builder = Builder()
        self._graph = graph
        self._current: dict[Value, Value] = {}
        self._view_made_by: dict[Value, Operator] = {}
        self._views_of: dict[Value, list[Value]] = {}
        self._same_as: dict[Value, Value] = {}
        self._carriers = set(graph.gradient_leaves)

    def visit(self, operator: Operator, is_alias: bool) -> None:
        self.builder.scope, self.builder.site = operator.scope, operator.site
        operator = operator.with_inputs(lambda value: self._same_as.get(value, value))
        if operator.name.endswith("_") and torch.Tag.inplace_view in operator.target.tags:
            operator = dataclasses.replace(operator, target=_out_of_place(operator) or operator.target)
        if isinstance(operator.target, OpOverload) and schema_of(operator.target).is_mutable:
            self._visit_in_place(operator)
        elif operator.args.get("running_mean") and any(map(operator.args.get, ("training", "use_input_stats"))):
            self._visit_tracking_norm(operator)
        else:
            self._current.update(zip(operator.outputs, self._add(operator)))
            if is_alias:
                self._view_made_by.update(dict.fromkeys(operator.outputs, operator))
                self._views_of.setdefault(operator.inputs[0], []).extend(operator.outputs)

    def read(self, value: Value) -> Value:
        value = self._same_as.get(value, value)
        if value not in self._current and (view := self._view_made_by.get(value)):
            again = dataclasses.replace(view, scope=self.builder.scope, site=self.builder.site)
            self._current.update(zip(view.outputs, self._add(again)))
        return self._current.get(value, value)

    def _add(self, operator: Operator) -> tuple[Value, ...]:
        """Add the operator on the current versions of its inputs, detached if it ran without gradients."""

        def operand(value: Value) -> Value:
            value = self.read(value)
            detach = not operator.grad_enabled and not operator.is_a("detach") and value in self._carriers
            return self.builder.emit_like(aten.detach.default, value) if detach else value

        pure = dataclasses.replace(operator.with_inputs(operand), grad_enabled=True).with_new_outputs()
        self._carriers.update(carried_gradients(pure, self._carriers))
        return self.builder.add(pure)

    def _visit_in_place(self, operator: Operator) -> None:
        written = [a.name for a in schema_of(operator.target).arguments if a.alias_info and a.alias_info.is_write]
        pure = _out_of_place(operator)
        if (written != ["self"] and not (written == ["out"] and pure)) or len(operator.outputs) != 1:
            raise CaptureError(f"{operator.describe()} writes into its arguments. Use a form that returns its result.")
        destination, first = operator.args[written[0]], len(self.builder.operators)
        match operator.name:
            case _ if written == ["out"]:
                args = {name: arg for name, arg in operator.args.items() if name != "out"}
                contents = self._add(dataclasses.replace(operator, target=pure, args=args))[0]
            case "copy_" | "fill_" if len(operator.inputs) == 2:
                source = self.builder.cast(self.read(operator.inputs[1]), destination.dtype)
                if not operator.grad_enabled:
                    source = self.builder.emit_like(aten.detach.default, source)
                source = self.builder.reshape(source, source.shape[max(source.ndim - destination.ndim, 0) :])
                contents = self.builder.expand(source, destination.shape)
            case "fill_" | "zero_":
                contents = self.builder.full(destination, operator.args.get("value", 0))
            case _:
                floats = {value.dtype for value in operator.inputs if value.dtype.is_floating_point}
                target = pure if pure and floats <= {destination.dtype} else _OnACopy(operator.target)
                contents = self._add(dataclasses.replace(operator, target=target))[0]
        self._write(destination, contents, operator, operator.grad_enabled)
        for added in self.builder.operators[first:]:
            self._carriers.update(carried_gradients(added, self._carriers))
        self._same_as[operator.output] = destination

    def _visit_tracking_norm(self, operator: Operator) -> None:
        input, weight, bias, mean, variance, *settings = operator.args.values()
        args = {"norm": operator.target, "input": input, "weight": weight, "bias": bias}
        args |= {"mean": mean, "variance": variance, "settings": settings}
        outputs = (operator.output, mean, variance)
        tracking = dataclasses.replace(
            operator, target=normalize_and_track, args=args, outputs=outputs, returns_sequence=True
        )
        self._current[operator.output], *statistics = self._add(tracking)
        for buffer, contents in zip((mean, variance), statistics):
            self._write(buffer, contents, operator, True)

    def _write(self, value: Value, contents: Value, cause: Operator, seen_by_autograd: bool) -> None:
        if view := self._view_made_by.get(value):
            whole = self._put_back(view, value, contents, cause)
            self._write(view.inputs[0], whole, cause, seen_by_autograd and not view.is_a("detach"))
            return
        if value in self._graph.parameter_names or (value in self._graph.constants and not self._is_literal(value)):
            what = self._graph.parameter_names.get(value, "a tensor that is not a buffer")
            raise CaptureError(f"{cause.describe()} changes {what} in place. Do that outside the forward pass.")
        if not seen_by_autograd and self.read(value) in self._carriers:
            raise CaptureError(
                f"{cause.describe()} changes a tensor in place behind autograd's back. For a straight-through "
                "estimator, write x + (f(x) - x).detach()."
            )
        self._forget_views(value)
        self._current[value] = contents

    def _is_literal(self, constant: Value) -> bool:
        return all(operator.name.startswith("lift_fresh") for operator in self._graph.consumers[constant])

    def _forget_views(self, base: Value) -> None:
        for view in self._views_of.get(base, ()):
            self._current.pop(view, None)
            self._forget_views(view)

    def _put_back(self, view: Operator, part: Value, contents: Value, cause: Operator) -> Value:
        """The view's base, with `contents` where `part` was."""
        base, args = view.inputs[0], view.args
        if (dims := permutation(view)) is not None:
            return self.builder.permute(contents, [dims.index(dim) for dim in range(len(dims))])
        same_elements = view.is_a("detach", "alias", "to", "type_as", "contiguous", "dropout", "slice", "expand")
        if is_reshape(view) or (same_elements and part.shape == base.shape):
            return self.builder.reshape(contents, base.shape)
        if view.is_a("slice", "select", "diagonal"):
            scatter = getattr(aten, f"{view.name}_scatter").default
            return self.builder.emit_like(scatter, self.read(base), contents, *list(args.values())[1:])
        if view.is_a("narrow", "split", "split_with_sizes", "chunk"):
            dim = args["dim"]
            start = args.get("start", 0) + sum(before.shape[dim] for before in view.outputs[: view.outputs.index(part)])
            end = (start + part.shape[dim]) or None
            return self.builder.emit_like(aten.slice_scatter.default, self.read(base), contents, dim, start, end)
        raise CaptureError(f"{cause.describe()} writes into the result of `{view.name}`. Write to a clone of it.")


def _out_of_place(operator: Operator) -> OpOverload | None:
    """The overload with the same arguments that returns a new tensor: `add.Tensor` for `add_.Tensor`."""
    packet = getattr(aten, operator.name.removesuffix("_").replace("__i", "__", 1), None)
    wanted = [
        (argument.name, str(argument.type)) for argument in schema_of(operator.target).arguments if not argument.is_out
    ]
    for overload in packet.overloads() if packet else ():
        pure = getattr(packet, overload)
        schema = schema_of(pure)
        if not schema.is_mutable and [(argument.name, str(argument.type)) for argument in schema.arguments] == wanted:
            return pure
    return None
