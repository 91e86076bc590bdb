"""Divides a graph into blocks: the units of cutting, FSDP and recomputation.

A block is one call of a repeated module, or the stretch between two. It is named after the module or parameter at
which it begins, so the names carry over to the model's other graphs. Operators that follow from the batch alone are
in no block: each stage that needs them runs them first.
"""

import functools
import hashlib
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import sympy
import torch

from stageplan.ir.graph import Graph
from stageplan.ir.operator import Operator
from stageplan.ir.outputs import LOSS
from stageplan.ir.values import Sizes, Value, map_leaves

_MOST_BLOCKS_IN_A_STRETCH = 32


@dataclass(frozen=True, eq=False)
class Block:
    name: str
    operators: tuple[Operator, ...]
    inputs: tuple[Value, ...]
    """Everything that it reads from outside, parameters too, in order of first use."""
    outputs: tuple[Value, ...]
    kind: str
    """Equal for blocks with the same operators, wiring, shapes and constants."""


def make_block(graph: Graph, name: str, operators: Sequence[Operator], outputs: Collection[Value] = ()) -> Block:
    """A block whose outputs are `outputs`, or else the values that the rest of the graph needs."""
    own, made = set(operators), [value for operator in operators for value in operator.outputs]
    results = graph.results
    used = [value for operator in operators for value in operator.inputs]
    inputs = tuple(value for value in dict.fromkeys([*used, *outputs]) if graph.producers.get(value) not in own)
    outputs = outputs or [v for v in made if v in results or not own.issuperset(graph.consumers.get(v, ()))]

    numbers = {value: number for number, value in enumerate([*inputs, *made])}
    values = [
        (
            _spelt(v.shape),
            v.dtype,
            v in graph.staged,
            v in graph.differentiable,
            v in graph.parameter_names,
            v in results,
        )
        for v in numbers
    ]
    calls = [describe_call(operator, numbers) for operator in operators]
    kind = digest(values, calls, [(numbers[value], graph.split_outputs.get(value)) for value in outputs])
    return Block(name, tuple(operators), inputs, tuple(outputs), kind)


def describe_call(operator: Operator, numbers: Mapping[Value, object]) -> tuple[object, ...]:
    """The operator as plain data, the same in every process."""

    def describe(leaf: object) -> object:
        if isinstance(leaf, Value):
            return ("value", numbers[leaf])
        if isinstance(leaf, sympy.Basic):
            return _spelt(leaf)
        return "device" if isinstance(leaf, torch.device) else leaf

    target = getattr(operator.target, "__qualname__", None) or str(operator.target)
    call = target, operator.target.__name__, map_leaves(list(operator.args.values()), describe), operator.autocast
    return (*call, operator.rule) if operator.rule else call


class _Text(str):
    __repr__ = str.__str__


@functools.lru_cache(maxsize=4096, typed=True)
def _spelt(sizes: object) -> _Text:
    """With the same `repr`. sympy is slow to write one."""
    return _Text(repr(sizes))


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


class BlockStarts:
    """The places at which a block may begin."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.operators = [operator for operator in graph.operators if operator.output in graph.staged]
        self._positions = {operator: at for at, operator in enumerate(self.operators)}
        self.spans: dict[str, range] = {}
        """The operators of each module call, by position."""
        for at, operator in enumerate(self.operators):
            for call in operator.scope:
                self.spans[call] = range(self.spans[call].start if call in self.spans else at, at + 1)
        self.starts = {call: span.start for call, span in self.spans.items()}
        for at, operator in enumerate(self.operators):
            for value in self._parameters(operator):
                self.starts.setdefault(graph.parameter_names[value], at)

    def blocks(self, names: Iterable[str]) -> list[Block]:
        """The blocks that begin at `names`. A name at which this graph cannot begin one is passed over."""
        unbroken = self._inside_buffer_updates()
        named = {self.starts[name]: name for name in names if name in self.starts and self.starts[name] not in unbroken}
        boundaries = [0, *sorted(named.keys() - {0}), len(self.operators)]
        named.setdefault(0, self._name_at(0) or "start")
        return [make_block(self.graph, named[a], self.operators[a:b]) for a, b in itertools.pairwise(boundaries)]

    def natural_starts(self, classes: Mapping[str, str], sizes: Sizes, at_least: int = 1) -> list[str]:
        """Where the blocks begin if nobody asks otherwise. Each holds a parameter."""
        repeated = [self.spans[call] for call in self._repeated_calls(classes)]
        longest = max(map(len, repeated), default=0)
        boundaries = sorted(
            {0, len(self.operators), *(span.start for span in repeated), *(span.stop for span in repeated)}
        )
        starts = []
        for stretch in itertools.starmap(range, itertools.pairwise(boundaries)):
            starts += [at for at in stretch if self._name_at(at)][:1]
            if len(stretch) > longest or len(boundaries) <= at_least:
                starts += self._narrow_places(stretch, sizes)
        starts = sorted({0, *starts})
        holding = [
            a for a, b in itertools.pairwise([*starts, len(self.operators)]) if self._holds_parameter(range(a, b))
        ]
        return [name for at in holding[1:] if (name := self._name_at(at))]

    def _name_at(self, at: int) -> str | None:
        """The outermost module call that begins at an operator, or else a parameter that it is the first to use."""
        operator = self.operators[at]
        names = [*operator.scope, *(self.graph.parameter_names[value] for value in self._parameters(operator))]
        return next((name for name in names if self.starts[name] == at), None)

    def _parameters(self, operator: Operator) -> list[Value]:
        return [value for value in operator.inputs if value in self.graph.parameter_names]

    def _holds_parameter(self, span: range) -> bool:
        return any(self._parameters(self.operators[at]) for at in span)

    def _repeated_calls(self, classes: Mapping[str, str]) -> list[str]:
        """The outermost calls of numbered siblings of one class, unless they merely hold more of the kind."""

        def family(call: str) -> tuple[str, str | None]:
            module = call.partition("@")[0]
            return module.rstrip("0123456789"), classes.get(module)

        numbered = [call for call in self.spans if call.partition("@")[0][-1].isdigit() or "@" in call]
        numbered = [call for call in numbered if self._holds_parameter(self.spans[call])]
        counts = Counter(map(family, numbered))
        repeated = {call for call in numbered if counts[family(call)] > 1}

        def outermost(operators: Iterable[Operator], below: str | None) -> list[str]:
            scopes = (op.scope[op.scope.index(below) + 1 :] if below in op.scope else op.scope for op in operators)
            calls = list(dict.fromkeys(next((c for c in scope if c in repeated), "") for scope in scopes))
            if below and ("" in calls or len(set(map(family, calls))) > 1):
                return [below]
            spans = [(call, self.spans[call]) for call in calls if call]
            return [inner for call, span in spans for inner in outermost(self.operators[span.start : span.stop], call)]

        return outermost(self.operators, None)

    def _narrow_places(self, stretch: range, sizes: Sizes) -> list[int]:
        """Places before a matrix, spread over the stretch: in each run of them, the one where fewest bytes are live."""
        places = [
            at for at in stretch if any(v.ndim > 1 for v in self._parameters(self.operators[at])) and self._name_at(at)
        ]
        step = -(-len(places) // _MOST_BLOCKS_IN_A_STRETCH) or 1
        if step == 1:
            return places
        change = [0] * (len(self.operators) + 1)
        for value, users in self.graph.consumers.items():
            if (producer := self.graph.producers.get(value)) in self._positions:
                change[self._positions[producer] + 1] += sizes.bytes(value)
                change[self._positions[users[-1]] + 1] -= sizes.bytes(value)
        live_bytes = list(itertools.accumulate(change))
        return [min(places[first : first + step], key=live_bytes.__getitem__) for first in range(0, len(places), step)]

    def _inside_buffer_updates(self) -> set[int]:
        """A written buffer is read and written in one block."""
        uses = [self.graph.consumers[self.graph.buffers[name]] for name in self.graph.updates]
        return {at + 1 for users in uses for at in range(self._positions[users[0]], self._positions[users[-1]])}


def crossing_values(graph: Graph, blocks: Sequence[Block]) -> list[list[Value]]:
    """For each block, the values that earlier blocks make and that it or later ones need.

    One more entry, for the end of the graph, holds the loss if a backward pass starts from it, and what the tail takes.
    """
    last_use = {value: at for at, block in enumerate(blocks) for value in block.inputs}
    staying = {*graph.split_outputs, None if graph.differentiable else graph.outputs.get(LOSS)}
    last_use |= {value: len(blocks) for value in graph.ends if value not in staying}
    crossing: list[list[Value]] = [[]]
    for at, block in enumerate(blocks):
        crossing.append([value for value in (*crossing[-1], *block.outputs) if last_use.get(value, at) > at])
    return crossing
