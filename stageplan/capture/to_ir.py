"""Turns an export into a `Graph`, with its `no_grad` and `autocast` blocks inlined."""

import itertools
import operator as python_operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import fx
from torch.export.graph_signature import InputKind, OutputKind

from stageplan.capture.eager.callees import Callee, Untraceable
from stageplan.capture.guards import SYMBOLIC, Domain, Symbols
from stageplan.capture.state.writes import Rebuilder, SizeOf, Write
from stageplan.capture.tracing.export import Trace
from stageplan.capture.tracing.markers import MARKER
from stageplan.capture.tracing.repeated_layers import ESCAPE, REPEAT, TraceEveryLayer
from stageplan.capture.tracing.watcher import check_size
from stageplan.errors import CaptureError
from stageplan.ir import Graph, Operator, Region, Value, aten
from stageplan.ir.custom_functions import FunctionCall
from stageplan.ir.graph import carried_gradients
from stageplan.ir.operator import CallSite, bind
from stageplan.ir.outputs import Input
from stageplan.ir.traits import name_of
from stageplan.ir.values import leaves, map_leaves
from stageplan.limits import MOST_OPERATORS
from stageplan.passes.selections import mask_of
from stageplan.regions.scans.region import Scan
from stageplan.torch_internals import VMAP_STEPS, FakeTensor, OpOverload, is_within_vmap, schema_of, storage_id

FIX_THE_SHAPE = "Keep the shape fixed: use torch.where, multiply by the mask, or set labels to ignore_index."


@dataclass(frozen=True)
class Converted:
    graph: Graph
    """It still has in-place operators."""
    domain: Domain
    aliases: frozenset[Operator]
    """The operators whose outputs share memory with their first input."""
    classes: dict[str, str]
    """The class of each module that ran."""
    counts: frozenset[sympy.Symbol]
    """The sizes of what masks select."""
    writes: list[Write]


@dataclass(frozen=True)
class _Modes:
    autocast: torch.dtype | None = None
    grad_enabled: bool = True


def convert(trace: Trace) -> Converted:
    task, batch, is_open = trace.request.task, trace.request.batch, trace.request.mode == "call"
    exported, model = trace.exported, task.model
    placeholders = list(zip(exported.graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs))
    symbols = Symbols([node.meta["val"] for node, spec in placeholders if spec.kind == InputKind.USER_INPUT], batch)
    inputs: dict[Input, Value] = {
        name: Value(symbols.domain.shapes[name], tensor.dtype) for name, tensor in batch.tensors.items()
    }
    held: dict[torch.Tensor, Value] = {p: Value(tuple(p.shape), task.compute_dtype(p)) for p in model.parameters()}
    held |= {buffer: Value(tuple(buffer.shape), buffer.dtype) for buffer in model.buffers()}

    constants: dict[Value, torch.Tensor] = {}
    remaining_inputs, arguments = iter(inputs.values()), []
    for node, spec in placeholders:
        name = (spec.target or "").removeprefix("model.")
        if spec.kind == InputKind.USER_INPUT:
            arguments.append(next(remaining_inputs))
        elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
            arguments.append(held[python_operator.attrgetter(name)(model)])
        else:
            tensor: Any = exported.constants[spec.target or ""]
            if tensor not in held:
                _check_constant(name, tensor, node)
                held[tensor] = Value(tuple(tensor.shape), tensor.dtype)
                constants[held[tensor]] = tensor
            arguments.append(held[tensor])

    converter = _Converter(trace, symbols, constants, {held[p] for p in model.parameters()})
    results = converter.inline(exported.graph_module, arguments, _Modes())
    if refusal := _refusal_among(results):
        raise refusal
    results = [
        r for r, spec in zip(results, exported.graph_signature.output_specs) if spec.kind == OutputKind.USER_OUTPUT
    ]
    graph = Graph(
        tuple(converter.operators),
        inputs,
        outputs=dict(zip(trace.outputs, results, strict=True)),
        parameters={name: held[parameter] for name, parameter in model.named_parameters()},
        trainable=frozenset(name for name, parameter in model.named_parameters() if parameter.requires_grad),
        buffers={name: held[buffer] for name, buffer in model.named_buffers()},
        constants=constants,
        is_open=is_open,
        gradient_inputs=frozenset(n for n, t in batch.tensors.items() if is_open and t.requires_grad),
    )
    _check_no_other_gradients(graph)
    classes = {name: type(module).__qualname__ for name, module in model.named_modules(remove_duplicate=False)}
    with_sizes = Rebuilder(lambda leaf: SizeOf(symbols.size(leaf)) if isinstance(leaf, SYMBOLIC) else leaf)
    writes = [Write(address, with_sizes(item)) for address, item in trace.effects.writes]
    return Converted(graph, symbols.domain, frozenset(converter.aliases), classes, converter.counts, writes)


def _refusal_among(arguments: Any) -> Untraceable | None:
    """What follows from `vmap` has a refusal in place of a value. It is raised only if the results need that."""
    return next((leaf for leaf in leaves(arguments) if isinstance(leaf, Untraceable)), None)


def _check_constant(name: str, tensor: Any, node: fx.Node) -> None:
    if isinstance(tensor, torch.Generator):
        raise CaptureError(
            "The forward pass draws from a torch.Generator, which cannot be traced. Leave out generator=, or draw "
            "outside the model and pass the numbers in the batch."
        )
    if not isinstance(tensor, torch.Tensor) or isinstance(tensor, FakeTensor) or tensor.is_meta:
        users = ", ".join(f"`{name_of(user.target)}`" for user in node.users)
        raise CaptureError(
            f"The model uses a tensor ({name}) that has no values, and is neither a parameter nor a buffer. It goes to "
            f"{users or 'no operator'}. Register it as a buffer, or create it on a real device."
        )


def _check_no_other_gradients(graph: Graph) -> None:
    """A teacher that runs under `no_grad` need not be frozen."""
    for value, tensor in graph.constants.items():
        if tensor.requires_grad and any(carried_gradients(user, {value}) for user in graph.consumers.get(value, ())):
            raise CaptureError(
                f"A tensor of shape {value.shape} requires a gradient, but is not one of the model's parameters. If it "
                "belongs to the loss, make the loss a submodule of the model. If it is a teacher's, freeze it."
            )


class _Converter:
    def __init__(
        self, trace: Trace, symbols: Symbols, constants: dict[Value, torch.Tensor], parameters: set[Value]
    ) -> None:
        self._constants, self._parameters = constants, parameters
        self._unchanged: dict[Value, Value] = {}
        """The input of each operator that returned that very tensor. Export then knows it by the newer value."""
        self._layers: dict[str, list[Operator]] = {}
        self._copiers: dict[int, Callable[[Value], Value]] = {}
        """For each repeat, from the traced layer's values to its own."""
        self.operators: list[Operator] = []
        self.aliases: set[Operator] = set()
        self.counts: frozenset[sympy.Symbol] = frozenset()
        self._trace, self._symbols, self._device_type = trace, symbols, trace.request.device.type
        self._functions: dict[str, dict[type, int]] = {}
        self._calls: dict[str, list[str]] = {}

    def inline(self, module: fx.GraphModule, arguments: Sequence[Any], modes: _Modes) -> Sequence[Any]:
        known: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), arguments))
        for node in module.graph.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
            if node.op == "get_attr":
                known[node] = getattr(module, node.target)
            elif node.op == "call_function":
                known[node] = self._call(node, args, kwargs, modes)
        results: Any = args[0]  # of the last node, which is the output
        return results if isinstance(results, list | tuple) else [results]

    def _call(self, node: fx.Node, args: Any, kwargs: Any, modes: _Modes) -> Any:
        traced = node.meta.get("val")
        name = getattr(node.target, "__name__", "")
        if node.target is python_operator.getitem:
            return args[0] if isinstance(args[0], Untraceable) else args[0][args[1]]
        if name == "wrap_with_set_grad_enabled":
            return self.inline(args[1], args[2:], replace(modes, grad_enabled=args[0]))
        if name == "wrap_with_autocast" and args[0] != self._device_type:
            return self.inline(args[4], args[5:], modes)
        if name == "wrap_with_autocast":
            dtype = (args[1] or torch.get_autocast_dtype(args[0])) if args[2] else None
            return self.inline(args[4], args[5:], replace(modes, autocast=dtype))
        if node.target is REPEAT:
            return _refusal_among(args[2]) or self._repeat(self._scope(node), self._site(node), *args)
        if node.target is ESCAPE:
            theirs, _, call = args
            return _refusal_among([theirs]) or self._copiers[call](theirs)
        if node.target is aten.set_.source_Tensor and args[0] is args[1]:
            return args[0]  # `register_parametrization` does this to the parameter, which keeps its gradient
        if isinstance(traced, (*SYMBOLIC, bool, int, float)):
            return self._symbols.size(traced)
        if getattr(node.target, "__module__", None) == VMAP_STEPS or is_within_vmap(traced):
            return self._refusal(node, "It uses a transform of torch.func, such as vmap.")
        if refusal := _refusal_among([*args, *kwargs.values()]):
            if isinstance(args[0], Value) and isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable:
                raise refusal
            return refusal
        if not isinstance(node.target, OpOverload):
            raise self._refusal(
                node, f"`{name}` holds a graph of its own, which cannot be sharded. Use plain operators."
            )
        if self._trace.repeated_calls and self._escapes_the_logs(node.target, args):
            raise TraceEveryLayer
        if traced is None and not schema_of(node.target).is_mutable:
            return None  # an assertion

        fakes = leaves(traced) if traced is not None else []
        outputs = tuple(Value(tuple(map(self._symbols.size, fake.shape)), fake.dtype) for fake in fakes)
        target: Any = node.target
        bound = bind(target, args, kwargs)
        if target is MARKER:
            target, bound = self._function_call(bound)
        numbers = [*leaves(list(bound.values())), *(size for value in outputs for size in value.shape)]
        is_sequence = isinstance(traced, list | tuple)
        operator = Operator(
            target,
            bound,
            outputs,
            self._scope(node),
            is_sequence and not isinstance(target, Scan),
            modes.autocast,
            modes.grad_enabled,
            site=self._site(node),
        )
        if unknown := {symbol for number in numbers for symbol in self._symbols.read_from_contents(number)}:
            if mask_of(operator):
                self.counts |= unknown
            if not unknown <= self.counts:
                cause = "A size or number depends on a tensor's contents, as after `.item()` or `nonzero`."
                raise self._refusal(node, f"{cause} {FIX_THE_SHAPE}", reads_contents=True)
        self.operators.append(operator)
        first = node.args[0].meta.get("val") if node.args and isinstance(node.args[0], fx.Node) else None
        if fakes and isinstance(first, torch.Tensor) and storage_id(first) == storage_id(fakes[0]):
            self.aliases.add(operator)
            if not operator.is_view and not schema_of(node.target).is_mutable:
                self._unchanged[operator.output] = operator.inputs[0]
        return outputs if is_sequence or not outputs else outputs[0]

    def _escapes_the_logs(self, target: OpOverload, args: Sequence[Any]) -> bool:
        """A log does not see `set_`, nor that a parameter is written to or given another form."""
        if target.overloadpacket is aten.set_:
            return True
        return schema_of(target).is_mutable and not self._parameters.isdisjoint(leaves(args[:1]))

    def _repeat(
        self,
        scope: tuple[str, ...],
        site: CallSite,
        theirs: list[Value],
        ours: list[Value],
        results: list[Value],
        call: int,
    ) -> list[Value]:
        """Copy a traced layer's operators, with the values `ours` in place of `theirs`."""
        traced, name = self._trace.repeated_calls[call]
        if traced not in self._layers:
            self._layers[traced] = [operator for operator in self.operators if traced in operator.scope]
        copies: dict[Value, Value] = {}

        def earlier(value: Value) -> Value:
            while value not in copies and value in self._unchanged:
                value = self._unchanged[value]
            return value

        copies.update([(earlier(their), our) for their, our in zip(theirs, ours)])

        def copy_of(value: Value) -> Value:
            value = earlier(value)
            if value not in copies and value in self._constants:  # the layer made it, from numbers
                copies[value] = replace(value)
                self._constants[copies[value]] = self._constants[value]
            if not isinstance(copies.get(value), Value):
                raise TraceEveryLayer
            return copies[value]

        # The innermost step that all share may be a loop, whose passes must stay passes in the copy.
        by_depth = zip(*(operator.site for operator in self._layers[traced]))
        outside = max(len(list(itertools.takewhile(lambda steps: len(set(steps)) == 1, by_depth))) - 1, 0)
        for operator in self._layers[traced]:
            inner = operator.scope[operator.scope.index(traced) + 1 :]
            calls_only_own_modules = all(call.startswith(f"{traced}.") for call in inner)
            if not calls_only_own_modules or not copies.keys().isdisjoint(operator.outputs):
                raise TraceEveryLayer
            copy = operator.with_inputs(copy_of).with_new_outputs()
            renamed = (name + call.removeprefix(traced) for call in inner)
            copy = replace(copy, scope=(*scope, *renamed), site=(*site, *operator.site[outside:]))
            copies.update(zip(operator.outputs, copy.outputs))
            self.operators.append(copy)
            if operator in self.aliases:
                self.aliases.add(copy)
        check_size(len(self.operators), "operators", MOST_OPERATORS)
        self._copiers[call] = copy_of
        return list(map(copy_of, results))

    def _function_call(self, marker: dict[str, Any]) -> tuple[FunctionCall | Region, dict[str, Any]]:
        call, inputs = self._trace.function_calls[marker["call"]], iter(marker["inputs"])
        arguments = map_leaves(
            call.arguments, lambda leaf: next(inputs) if isinstance(leaf, torch.Tensor) else self._symbols.size(leaf)
        )
        if isinstance(call.function, Region):
            return call.function, dict(zip(call.names, arguments))
        namesakes = self._functions.setdefault(repr(call.function), {})
        function = FunctionCall(call.function, namesakes.setdefault(call.function, len(namesakes)), call.numbers)
        return function, {"arguments": arguments}

    def _site(self, node: fx.Node) -> CallSite:
        """An operator that no call of torch's has made, such as a literal's, goes with the one before."""
        site = self._trace.watcher.sites.of(node)
        return site if site is not None else self.operators[-1].site if self.operators else ()

    def _scope(self, node: fx.Node) -> tuple[str, ...]:
        scope = []
        for key, (path, _) in node.meta.get("nn_module_stack", {}).items():
            if path.startswith("model."):
                calls = self._calls.setdefault(path, [])
                if key not in calls:
                    calls.append(key)
                number = calls.index(key)
                scope.append(path.removeprefix("model.") + (f"@{number}" if number else ""))
        return tuple(scope)

    def _refusal(self, node: fx.Node, cause: str, reads_contents: bool = False) -> Untraceable:
        stack = (path for path, _ in node.meta.get("nn_module_stack", {}).values() if path.startswith("model"))
        paths, watcher = [path.removeprefix("model").lstrip(".") for path in stack], self._trace.watcher
        module = f" in module {paths[-1]!r}" if paths and paths[-1] else ""
        place = f", {watcher.first_read_of_contents}" if reads_contents and watcher.first_read_of_contents else "."
        around = [Callee.of_module(path, watcher.task.model.get_submodule(path)) for path in paths]
        callees = watcher.first_reader if reads_contents else around
        return Untraceable(f"Cannot capture the model{module}{place}\n{cause}", callees, cause)
