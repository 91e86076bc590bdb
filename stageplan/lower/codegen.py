"""Writes a block as straight-line Python: local operators on plain tensors, and explicit conversions."""

import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from stageplan.capture.eager.layers.lending import converted
from stageplan.ir import ROWS, Block, Graph, Operator, Region, Size, Sizes, Value
from stageplan.ir.blocks import digest, make_block
from stageplan.ir.custom_functions import has_own_backward
from stageplan.ir.deferral import defers, linear_operands
from stageplan.ir.operator import unbind
from stageplan.ir.region import CONTEXT_AXIS, DATA_AXIS, EXPERT_AXIS, MODEL_AXIS, ROUTING_TALLY
from stageplan.ir.traits import SDPA
from stageplan.ir.values import CONTEXT_RANKS, symbols_in
from stageplan.lower.attention import attention_on
from stageplan.lower.lengths import Code, Lengths
from stageplan.lower.overlap import OverlappedCall, OverlappedProducts, overlapped_calls
from stageplan.lower.rng import Rng
from stageplan.lower.saving import regather
from stageplan.lower.saving.keeper import Keeper
from stageplan.lower.zero_bubble import DeferredGradients
from stageplan.passes.batch.rows import Probed
from stageplan.plan.stage import Sharding
from stageplan.regions.experts.dispatch.kinds import ExpertAxis
from stageplan.regions.experts.shared import shared_experts
from stageplan.regions.rows import OwnRows
from stageplan.sharding.collectives import Axis, Conversion
from stageplan.sharding.strategies import Strategy, offered_strategies, whole
from stageplan.sharding.types import INVARIANT, REGATHERED, Move, ShardRange, ShardType, SplitDim, extent, split_dim
from stageplan.sharding.values import effective, moves

Lookup = Callable[[Value], torch.Tensor]
"""Finds the tensor for a value that a graph starts from: an input, a buffer or a constant."""
Key = TypeVar("Key")


@dataclass(frozen=True)
class LoweringContext:
    """Where code is to run: a graph, at one microbatch size, on one rank."""

    graph: Graph
    sizes: Sizes
    device: torch.device
    axis: Axis = field(default_factory=Axis)
    deferred: DeferredGradients | None = None
    """Where products defer their weights' gradients, if they do."""
    keeper: Keeper | None = None
    """Of a recomputed block, unless the compiler does the keeping."""
    regathers: Literal["eager", "compiled"] | None = "eager"
    """In which kind of code an activation is gathered again in backward. None where recomputation gathers it anyway."""
    keeps_compiled_products: bool = False
    pauses_experts: bool = False
    """Whether shared experts can run in the middle of the routed ones. Compiled or kept, those are one operator."""
    context_axis: Axis = field(default_factory=Axis)
    expert_axis: ExpertAxis = field(default_factory=ExpertAxis)
    own_rows: OwnRows = field(default_factory=OwnRows)
    probe: Callable[..., object] | None = None
    """It is called with each operator that has passed the probe of its rows, and with that operator's inputs."""
    routing_tally: torch.Tensor | None = None

    @property
    def piece(self) -> tuple[int, ...]:
        """What generated code depends on, of the batch's size."""
        return self.sizes(ROWS), self.own_rows.start, self.own_rows.real, self.own_rows.batch

    @property
    def stand_ins(self) -> dict[str, object]:
        """What a region's arguments of these names stand for on this rank."""
        axes = {CONTEXT_AXIS: self.context_axis, EXPERT_AXIS: self.expert_axis, DATA_AXIS: self.own_rows}
        return {**axes, MODEL_AXIS: self.axis, ROUTING_TALLY: self.routing_tally}

    def conversion(self, value: Value, source: ShardType, target: ShardType) -> Conversion | None:
        """None where there is nothing to do."""
        pair = moves(self.graph, value, source, target)
        assert pair is not None, f"no conversion from {source} to {target}"
        if pair == (Move.NOTHING, Move.NOTHING):
            return None
        before, after = (SplitDim.of(value, shard_type, self.sizes) for shard_type in (source, target))
        return Conversion.of(pair, self.axis, before, after)


class LoweredBlock(nn.Module):
    """`forward(lengths, rng, *inputs)` returns the block's outputs. It holds no tensors, so equal blocks share one."""

    def __init__(self, code: str, names: dict[str, Any], lengths: Sequence[Size], file: str) -> None:
        """torch.compile takes functions of one `file` for one, and so sizes in which they differ for changing."""
        super().__init__()
        self.code, self._lengths, self.file = code, lengths, file
        exec(compile(code, file, "exec"), names)
        self.forward = names["forward"]

    def at(self, sizes: Sizes) -> Callable[..., Any]:
        """A function of the random numbers and the inputs."""
        return functools.partial(self.forward, tuple(map(sizes, self._lengths)))


def lower_block(context: LoweringContext, block: Block, sharding: Sharding | None = None) -> LoweredBlock:
    """Without a sharding, everything runs whole."""
    writer = _Writer(context)
    ports = (sharding.inputs, sharding.outputs) if sharding else (itertools.repeat(INVARIANT),) * 2
    arguments = [writer.define(value, shard_type) for value, shard_type in zip(block.inputs, ports[0])]
    strategies = {operator: whole(operator) for operator in block.operators}
    for operator, name in zip(block.operators, sharding.strategies if sharding else ()):
        offered = offered_strategies(operator, context.axis.ranks, context.sizes)
        strategies[operator] = next(each for each in offered if each.name == name)
    together = overlapped_calls(context.graph, block, sharding, strategies) if sharding else {}
    numbers, written = {operator: at for at, operator in enumerate(block.operators)}, set[Operator]()

    def write(operators: Sequence[Operator]) -> None:
        for operator in operators:
            if not (call := together.get(operator)):
                writer.call(numbers[operator], operator, strategies[operator])
            elif operator not in written:
                writer.call_overlapped(call)
                written.update(call.products)

    shared = shared_experts(block) if context.pauses_experts and context.expert_axis.ranks > 1 else None
    if shared and not strategies[shared.routed].kernel:
        write(shared.before)
        writer.call(numbers[shared.routed], shared.routed, strategies[shared.routed], lambda: write(shared.beside))
        write(shared.after)
    else:
        write(block.operators)
    results = [writer.read(value, shard_type) for value, shard_type in zip(block.outputs, ports[1])]
    axes = context.axis, context.context_axis, context.expert_axis
    file = f"<stageplan block {digest(block.kind, sharding, [axis.ranks for axis in axes], context.piece)}>"
    return LoweredBlock(writer.source(arguments, results), writer.names, writer.lengths.wanted, file)


def lower_whole(
    context: LoweringContext, outputs: Mapping[Key, Value], known: Collection[Value] = ()
) -> Callable[[Lookup], dict[Key, torch.Tensor]]:
    """A function that computes `outputs` with nothing split, given a way to look up what they start from.

    Values that are `known` are looked up too.
    """
    if not outputs:
        return lambda _: {}
    block = make_block(context.graph, "", context.graph.ancestors(outputs.values(), known), list(outputs.values()))
    run = lower_block(context, block).at(context.sizes)
    return lambda lookup: dict(zip(outputs, run(None, *map(lookup, block.inputs))))


class _Writer:
    """Nothing of the user's is written into the code: every constant is referred to by a name."""

    def __init__(self, context: LoweringContext) -> None:
        self._context = context
        self.names: dict[str, Any] = {}
        self.lengths = Lengths(context.sizes)
        self._made: dict[Value, ShardType] = {}
        self._variables: dict[tuple[Value, ShardType], Code] = {}
        self._lines: list[tuple[str, list[str]]] = []
        self._regathers: dict[str, str] = {}
        """From a gathered tensor's variable to that of its `Regather`."""

    def define(self, value: Value, shard_type: ShardType) -> Code:
        shard_type = effective(self._context.graph, value, shard_type)
        self._made.setdefault(value, shard_type)
        return self._variables.setdefault((value, shard_type), Code(f"v{len(self._variables)}"))

    def read(self, value: Value, shard_type: ShardType) -> Code:
        """The variable with the value in a type. Users of one type share its conversion."""
        shard_type, made = effective(self._context.graph, value, shard_type), self._made[value]
        if (value, shard_type) not in self._variables:
            source, function = self._variables[value, made], self._conversion(value, made, shard_type)
            target = self.define(value, shard_type)
            if shard_type == REGATHERED and self._context.regathers:
                self._gather_for_now(target, function, source)
            elif value in self._context.graph.lent:
                self._lines.append((f"{target} = {self._name(converted, 'converted')}({function}, {source})", [source]))
            else:
                self._lines.append((f"{target} = {function}({source})", [source]))
        return self._variables[value, shard_type]

    def _conversion(self, value: Value, source: ShardType, target: ShardType) -> str:
        """It is made as the block runs, if it splits a length."""
        context, hint = self._context, f"{source}_to_{target}"
        cuts = [self._cut(value, shard_type) for shard_type in (source, target)]
        if not any(cut and isinstance(cut.extent, Code) for cut in cuts):
            return self._name(context.conversion(value, source, target), hint)
        given = self._arguments([moves(context.graph, value, source, target), context.axis], {})
        return f"{self._name(Conversion.of, hint)}({given}, {', '.join(map(self._cut_code, cuts))})"

    def _cut_code(self, cut: SplitDim | None) -> Code:
        return Code(f"{self._name(SplitDim, 'SplitDim')}({cut.dim}, {cut.outer}, {cut.extent})" if cut else "None")

    def _cut(self, value: Value, shard_type: ShardType) -> SplitDim | None:
        cut = SplitDim.of(value, shard_type, self._context.sizes)
        return cut and replace(cut, extent=self.lengths(extent(value.shape[cut.dim])))

    def _local_shape(self, value: Value, shard_type: ShardType) -> list[Size]:
        shape, axis = list(map(self.lengths, value.shape)), self._context.axis
        if (cut := self._cut(value, shard_type)) and isinstance(cut.extent, Code):
            part = f"{self._name(ShardRange.of, 'part')}({cut.extent}, {axis.ranks}, {axis.rank})"
            shape[cut.dim] = Code(f"{cut.outer} * {part}.size")
        elif cut:
            shape[cut.dim] = cut.outer * ShardRange.of(cut.extent, axis.ranks, axis.rank).size
        return shape

    def _gather_for_now(self, target: str, conversion: str, source: str) -> None:
        is_eager = self._context.regathers == "eager"
        gather = self._name(regather.gather if is_eager else regather.gather_compiled, "gather")
        self._lines.append((f"{target} = {gather}({conversion}, {source})", [source]))
        if is_eager:
            self._regathers[target], kind = f"{target}_again", self._name(regather.Regather, "Regather")
            self._lines.append((f"{target}_again = {kind}({conversion}, {source}, {target})", [source, target]))

    def call(
        self, number: int, operator: Operator, strategy: Strategy, meanwhile: Callable[[], None] | None = None
    ) -> None:
        """`meanwhile` writes what is to run in the operator's pause."""
        context, axis, kernel = self._context, self._context.axis, strategy.kernel
        inputs = [self.read(value, shard_type) for value, shard_type in zip(operator.inputs, strategy.inputs)]
        args = operator.concrete_args(inputs, self.lengths, context.device)
        args = strategy.local_args(operator, args, context.sizes, axis.ranks, axis.rank)
        if strategy.shape_argument:
            args[strategy.shape_argument] = self._local_shape(operator.output, strategy.outputs[0])
        args |= {name: context.stand_ins.get(arg, arg) for name, arg in args.items() if isinstance(arg, str)}
        if context.probe and isinstance(operator.rule, Probed):
            probe = self._name(context.probe, "probe")
            self._lines.append((f"{probe}({self._arguments([operator, *inputs], {})})", []))
        function = self._name(self._function(operator, strategy, bool(meanwhile)), operator.name)
        if kernel is None:
            expression = f"{function}({self._arguments(*unbind(operator.target, args))})"
        else:
            arguments = self._arguments([], args)
            expression = f"{function}({arguments})"
            if kernel.finish:
                gather = Conversion.of((Move.ALL_GATHER, Move.SLICE), axis, SplitDim(0, 1, axis.ranks), None)
                gathered = f"{self._name(gather, 'gather')}({expression}.unsqueeze(0))"
                expression = f"{self._name(kernel.finish, 'finish')}({gathered}, {arguments})"
        outputs = [self.define(value, shard_type) for value, shard_type in zip(operator.outputs, strategy.outputs)]
        if meanwhile:
            self._lines.append((self._in_its_modes(f"rest = {expression}", operator, inputs), [*inputs]))
            meanwhile()
            expression, inputs = "rest()", [Code("rest")]
        line = f"{', '.join(outputs)}{',' if operator.returns_sequence else ''} = {expression}"
        line = self._in_its_modes(line, operator, inputs)
        may_draw = operator.is_random or has_own_backward(operator)
        is_split = any(split_dim(shard_type) is not None for shard_type in strategy.outputs)
        if may_draw:
            self._seed(number, operator, axis.rank if is_split else 0)
        self._lines.append((line, [*inputs, *outputs]))
        if may_draw and is_split and any(map(has_own_backward, context.graph.operators)):
            self._seed(number, operator, axis.ranks)  # a backward that draws must find the model axis in step

    def _in_its_modes(self, line: str, operator: Operator, inputs: Sequence[Code]) -> str:
        if operator.autocast:
            # A cached cast would outlive its microbatch, and with it the weight that FSDP gathered.
            device = self._context.device.type
            autocast = functools.partial(torch.autocast, device, operator.autocast, cache_enabled=False)
            line = f"with {self._name(autocast, 'autocast')}(): {line}"
        again = next(filter(None, map(self._regathers.get, inputs)), None)
        return f"with {again}.saving(): {line}" if again else line

    def call_overlapped(self, call: OverlappedCall) -> None:
        context, layers = self._context, list(filter(None, map(linear_operands, call.products)))
        types = {value: kind for op, own in call.products.items() for value, kind in zip(op.inputs, own.inputs)}
        data = (
            self.read(call.value, call.shard_type) if call.gathers else self.read(layers[0].data, types[layers[0].data])
        )
        weights = [self.read(each.weight, types[each.weight]) for each in layers]
        biases = [self.read(each.bias, types[each.bias]) if each.bias else None for each in layers]
        made = ((op.output, own.outputs[0] if call.gathers else call.shard_type) for op, own in call.products.items())
        outputs = list(itertools.starmap(self.define, made))
        function: Any = OverlappedProducts(
            context.axis,
            call.chunks,
            call.gathers,
            # A compiled block that keeps this operator's results would keep the whole input with them.
            regathers=bool(call.regathers and context.regathers) or context.keeps_compiled_products,
            are_transposed=[bool(each.features) for each in layers],
            deferred=context.deferred if all(defers(context.graph, op) for op in call.products) else None,
        )
        function = context.keeper.function_for(next(iter(call.products)), function) if context.keeper else function
        arguments = self._arguments([self._cut_code(self._cut(call.value, call.shard_type)), data, weights, biases], {})
        line = f"{', '.join(outputs)}, = {self._name(function, 'overlapped')}({arguments})"
        self._lines.append((line, [data, *weights, *filter(None, biases), *outputs]))

    def _function(self, operator: Operator, strategy: Strategy, pauses: bool) -> Callable[..., Any]:
        context = self._context
        function = strategy.kernel.local if strategy.kernel else operator.target.begin if pauses else operator.target
        if context.deferred and defers(context.graph, operator):
            if isinstance(operator.target, Region):
                function = functools.partial(function, deferred=context.deferred)
            else:
                function = getattr(context.deferred, operator.name)
        if operator.is_a(SDPA):
            function = attention_on(context.device, operator, context.sizes, function)
        return context.keeper.function_for(operator, function) if context.keeper else function

    def _seed(self, number: int, operator: Operator, part: int) -> None:
        rows = any(value.has_rows for value in operator.outputs)
        if CONTEXT_RANKS in symbols_in(operator.output.shape):
            part += self._context.context_axis.rank * (self._context.axis.ranks + 1)
        self._lines.append((f"rng is None or {self._name(Rng.seed, 'seed')}(rng, {number}, {rows}, {part})", []))

    def source(self, arguments: list[Code], results: list[Code]) -> str:
        """The function's text. Each variable is deleted after its last use, as eager code would free it."""
        alive, body = set[str](results), [f"return ({''.join(f'{result}, ' for result in results)})"]
        for line, variables in reversed(self._lines):
            if dead := sorted(set(variables) - alive):
                body.append(f"del {', '.join(dead)}")
            alive.update(variables)
            body.append(line)
        return "\n    ".join([f"def forward({', '.join(['lengths', 'rng', *arguments])}):", *reversed(body)])

    def _name(self, constant: object, hint: str = "c") -> str:
        name = f"{hint if hint.isidentifier() else 'function'}_{len(self.names)}"
        self.names[name] = constant
        return name

    def _arguments(self, positional: Sequence[object], keywords: Mapping[str, object]) -> str:
        return ", ".join([*map(self._text, positional), *(f"{key}={self._text(arg)}" for key, arg in keywords.items())])

    def _text(self, argument: object) -> str:
        if isinstance(argument, Code):
            return argument
        if isinstance(argument, list):
            return f"[{', '.join(map(self._text, argument))}]"
        return repr(argument) if argument is None or type(argument) in (int, bool) else self._name(argument)
