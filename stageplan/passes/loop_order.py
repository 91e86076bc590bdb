"""Gives the passes of a loop one order in every process, if they do not depend on each other.

A loop over a set of strings runs in an order that each process draws for itself, and a trace cannot tell a set from a
list. So the independent passes of every loop are sorted by what they read, and a sum over them is added up in that
order. All else keeps the order of the source, which pinned cuts and stored plans rely on.
"""

import dataclasses
import functools
import itertools
import math
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from sympy.utilities.iterables import connected_components

from stageplan.ir import Graph, Operator, Output, Role, Trait, Value, aten
from stageplan.ir.operator import LOOP
from stageplan.ir.values import leaves
from stageplan.sharding.rules.reductions import reduced_dims


class _Call(NamedTuple):
    """What one instruction has made in one go. It moves as a unit, so a module's call stays in one piece."""

    offset: int
    operators: Sequence[Operator]


class _Sum(NamedTuple):
    last: _Call
    terms: list[Value]
    adds: list[Operator]


class _Label(NamedTuple):
    """Tells a value from others by how it is computed, whatever the order of the operators and of sums' terms."""

    depth: int
    digest: int


def order_loops(graph: Graph, constant_names: Mapping[Value, object], stages: Mapping[str, int]) -> Graph:
    """`stages` has the stage of each parameter, if the graph is for a given plan."""
    orderer = _Orderer(graph, constant_names, stages)
    operators = orderer.ordered(graph.operators)
    if orderer.moved:
        operators = _with_calls_renumbered([orderer.with_sorted_stack(operator) for operator in operators])
    used = [*(value for operator in operators for value in operator.inputs), *graph.outputs.values()]
    constants = {value: graph.constants[value] for value in used if value in graph.constants}
    outputs = _outputs(graph, operators)
    return dataclasses.replace(graph, operators=tuple(operators), constants=constants, outputs=outputs)


class _Orderer:
    def __init__(self, graph: Graph, constant_names: Mapping[Value, object], stages: Mapping[str, int]) -> None:
        self._graph, self._constant_names = graph, constant_names
        named = enumerate(graph.parameters.items())
        self._ranks = {value: (stages.get(name, 0), at) for at, (name, value) in named}
        self._uses = Counter(value for operator in graph.operators for value in operator.inputs)
        self._uses.update(graph.outputs.values())
        self.moved: set[Value] = set()
        """What independent passes have made."""

    def ordered(self, operators: Sequence[Operator], depth: int = 0, is_loop: bool = False) -> list[Operator]:
        """The operators have the first `depth` steps of their sites in common."""
        calls = []
        for steps, group in itertools.groupby(operators, lambda operator: operator.site[depth : depth + 1]):
            own = list(group)
            inner = self.ordered(own, depth + 1, steps[0].call == LOOP) if steps and len(own) > 1 else own
            calls.append(_Call(steps[0].offset if steps else -1, inner))
        if len(calls) > 1:
            # One instruction that calls again and again is a loop too, as `sum` over a generator is.
            repeats = itertools.groupby(calls, lambda call: call.offset)
            calls = [call for _, group in repeats for call in self._sorted(list(group))]
        return [operator for call in (self._sorted(calls) if is_loop else calls) for operator in call.operators]

    def _sorted(self, calls: list[_Call]) -> list[_Call]:
        if len(calls) == 1:
            return calls
        sums = self._sums(calls)
        adds = {add for each in sums for add in each.adds}
        passes = _connected([call for call in calls if call.operators[0] not in adds])
        if any(len({call.offset for call in each}) < len(each) for each in passes):
            return calls  # one pass hands something to the next
        passes.sort(key=self._key)
        makers = {value: at for at, each in enumerate(passes) for value in _made(each)}
        self.moved.update(makers)
        following: dict[int, list[_Call]] = {}
        for each in sorted(sums, key=lambda each: self._labels[each.last.operators[0].output]):
            terms = sorted(each.terms, key=lambda term: (makers.get(term, -1), self._labels[term]))
            for term, add in zip(terms[1:], _added_in_order(each.last, terms)):
                following.setdefault(makers.get(term, -1), []).append(add)
        return [call for at, each in enumerate([[], *passes], -1) for call in (*each, *following.get(at, ()))]

    def _sums(self, calls: Sequence[_Call]) -> list[_Sum]:
        """The running totals that nothing in the loop reads."""
        sums: dict[Value, _Sum] = {}
        for call in calls:
            if len(call.operators) == 1 and _is_plain_add(add := call.operators[0]):
                total = _Sum(call, [], [add])
                for value in add.inputs:
                    earlier = sums.pop(value) if value in sums and self._uses[value] <= 1 else _Sum(call, [value], [])
                    total.terms.extend(earlier.terms)
                    total.adds.extend(earlier.adds)
                sums[add.output] = total
        read = {value for call in calls for operator in call.operators for value in operator.inputs} if sums else ()
        return [each for value, each in sums.items() if value not in read and len(each.terms) > 1]

    def _key(self, calls: Sequence[_Call]) -> tuple[tuple[float, ...], list[_Label]]:
        """The order in which the model holds its parameters is most often that in which it uses them."""
        read = (value for call in calls for operator in call.operators for value in operator.inputs)
        first = min((self._ranks[value] for value in read if value in self._ranks), default=(math.inf,))
        return first, sorted(self._labels[value] for value in _made(calls) if value in self._labels)

    @functools.cached_property
    def _labels(self) -> dict[Value, _Label]:
        graph, number_of = self._graph, functools.lru_cache(None, typed=True)(_digest)
        held = {
            value: name for named in (graph.inputs, graph.buffers, graph.parameters) for name, value in named.items()
        }
        labels = {value: _Label(0, _digest(name)) for value, name in {**self._constant_names, **held}.items()}
        for operator in graph.operators:
            given = [labels[value] for value in operator.inputs]
            depth = max((label.depth for label in given), default=0)
            if _is_plain_add(operator) or operator.is_a("stack"):
                labels[operator.output] = _Label(depth, sum(label.digest for label in given))
                continue
            arguments = leaves([operator.name, *operator.args.values()])
            parts = [labels[each].digest if isinstance(each, Value) else number_of(each) for each in arguments]
            labels |= {value: _Label(depth + 1, hash((at, *parts))) for at, value in enumerate(operator.outputs)}
        return labels

    def with_sorted_stack(self, operator: Operator) -> Operator:
        """If it stacks the results of passes, only to add them up."""
        if not operator.is_a("stack") or self._uses[operator.output] > 1 or not self.moved.issuperset(operator.inputs):
            return operator
        dim, users = operator.args["dim"] % operator.output.ndim, self._graph.users(operator.output)
        if not any(user.is_a(Trait.SUM) and dim in reduced_dims(user) for user in users):
            return operator
        tensors = sorted(operator.inputs, key=self._labels.__getitem__)
        return dataclasses.replace(operator, args={**operator.args, "tensors": tensors})


def _digest(item: object) -> int:
    """The same in every process, unlike the hash of a string. Devices differ among the ranks."""
    return zlib.crc32(repr(getattr(item, "type", item)).encode())


def _made(calls: Sequence[_Call]) -> Iterator[Value]:
    return (value for call in calls for operator in call.operators for value in operator.outputs)


def _connected(calls: Sequence[_Call]) -> list[list[_Call]]:
    """In groups between which no value passes. Each keeps its order."""
    makers = {value: at for at, call in enumerate(calls) for value in _made([call])}
    uses = ((at, value) for at, call in enumerate(calls) for operator in call.operators for value in operator.inputs)
    edges = {(makers[value], at) for at, value in uses if value in makers}
    groups = connected_components((range(len(calls)), edges))
    return [[calls[at] for at in group] for group in sorted(map(sorted, groups))]


def _is_plain_add(operator: Operator) -> bool:
    """Python's `sum` begins with 0."""
    if operator.target is not aten.add.Tensor or operator.args["alpha"] != 1:
        return False
    form = operator.output.shape, operator.output.dtype
    is_alike = all((value.shape, value.dtype) == form for value in operator.inputs)
    return is_alike and (len(operator.inputs) == 2 or operator.args["other"] == 0)


def _added_in_order(last: _Call, terms: Sequence[Value]) -> Iterator[_Call]:
    (add,), total = last.operators, terms[0]
    for count, term in enumerate(terms[1:], 2):
        output = add.output if count == len(terms) else dataclasses.replace(add.output)
        args = {**add.args, "self": total, "other": term}
        yield _Call(last.offset, [dataclasses.replace(add, args=args, outputs=(output,))])
        total = output


def _with_calls_renumbered(operators: Sequence[Operator]) -> list[Operator]:
    """A module's calls are numbered in the order in which they run."""
    by_module: dict[str, list[str]] = {}
    for call in dict.fromkeys(call for operator in operators for call in operator.scope):
        by_module.setdefault(call.partition("@")[0], []).append(call)
    in_order = (zip(calls, sorted(calls, key=lambda call: (len(call), call))) for calls in by_module.values())
    names = {old: new for pairs in in_order for old, new in pairs}
    scopes = (tuple(names[call] for call in operator.scope) for operator in operators)
    return [op if op.scope == scope else dataclasses.replace(op, scope=scope) for op, scope in zip(operators, scopes)]


def _outputs(graph: Graph, operators: Sequence[Operator]) -> dict[Output, Value]:
    """Metrics are sorted by name. The checks come last, numbered in the order in which they run."""
    checks = {value: check.location for check, value in graph.outputs_for(Role.CHECK).items()}
    in_order = [value for operator in operators for value in operator.outputs if value in checks] if checks else []
    metrics = sorted(graph.outputs_for(Role.METRIC).items(), key=lambda metric: metric[0].name)
    return (
        graph.outputs_for(Role.LOSS, Role.PREDICTION)
        | dict(metrics)
        | {Output(Role.CHECK, at, checks[value]): value for at, value in enumerate(dict.fromkeys([*in_order, *checks]))}
    )
