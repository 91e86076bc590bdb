"""The stage ILP, after Alpa's (arXiv 2201.12023). It minimises the seconds of `Problem.score`.

Variables:
- `pick[c][o]`, binary: choice c takes option o, and each choice takes one (`__init__`).
- a flow for each user of a value and each pair of types, whose sums by type are the picks at its two ends, and a
  conversion that is at least each user's flow, so that users share it (`_conversions`).
- for each tensor that backward needs, whether it is kept whole, and whether split (`_kept`).
- for each group, how many of its blocks take each level of recomputation, in binary digits (`_Count`).

Objective (`seconds`): per microbatch the operators, conversions, recomputation, the host's work and exposed FSDP
traffic; per step the gradient sums and the optimizer.

Constraint (`memory`): parameters, gradients, optimizer state and gathered weights; the saved activations of the
microbatches in flight; the largest block's temporary needs; and the largest operator's (`workspace`).
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter, methodcaller

import numpy as np

from stageplan.cost.cost import Amount, Cost, stacked
from stageplan.cost.cost_graph import Edge, Endpoint, SavedTensor
from stageplan.search.inner.linear import Expression, LinearProgram, added, constant, weighted
from stageplan.search.inner.problem import Answer, BlockGroup, Problem
from stageplan.sharding.types import ShardType, is_kept_split

_TYPICAL_SIZE = 1e3  # seconds and bytes are scaled to about this, far from the solver's tolerances

Term = Callable[[Cost], Amount]
"""A sum of a cost's terms."""


def fastest(problem: Problem, memory_bytes: float | None = None) -> Answer | None:
    """The fastest answer within the memory given, or None if none fits."""
    model = _Model(problem)
    if memory_bytes is not None:
        model.require(model.memory(), most=memory_bytes * model.per_byte * (1 - 1e-7))  # the solver has tolerances
    return model.solve(model.seconds())[0]


def fastest_with_parameter_bytes(problem: Problem, least_bytes: float, most_bytes: float) -> Answer | None:
    """The fastest answer whose parameters take so many bytes on a device, or None if there is none."""
    model = _Model(problem)
    held = model.for_all_blocks(attrgetter("parameters"), model.per_byte)
    model.require(held, (least_bytes - 0.5) * model.per_byte, (most_bytes + 0.5) * model.per_byte)
    return model.solve(model.seconds())[0]


def cheapest(problem: Problem, prices: Sequence[tuple[float, float]]) -> list[Answer | None]:
    """The fastest answer at each pair of prices: the seconds that a byte of the parameters' state costs, and a byte of
    activations."""
    model = _Model(problem)
    seconds, unit, rate = model.seconds(), model.per_byte, model.per_second / model.per_byte
    state = model.for_all_blocks(attrgetter("resident"), unit)
    activations = model.for_all_blocks(attrgetter("saved"), unit) + model.workspace()
    return model.solve(*(seconds + (state * one + activations * other) * rate for one, other in prices))


class _Model(LinearProgram):
    def __init__(self, problem: Problem) -> None:
        super().__init__()
        self.problem = problem
        typical = problem.least
        self.per_second = _TYPICAL_SIZE / (typical.forward + typical.backward + typical.traffic or 1e-6)
        self.per_byte = _TYPICAL_SIZE / (typical.resident + typical.saved + 1)

        self.pick: list[dict[int, Expression]] = []
        for options in problem.allowed:
            self.pick.append(
                {at: self.variable(1, is_whole=True) if len(options) > 1 else constant(1) for at in options}
            )
            if len(options) > 1:
                self.require(added(self.pick[-1].values()), 1, 1)
        each_group = [list(self._terms(group)) for group in problem.groups]
        self._is_paid = [[variable for variable, _ in terms] for terms in each_group]
        self._costs = [stacked(cost for _, cost in terms) for terms in each_group]
        self.counts = [self._counts(group) for group in problem.groups]
        self._levels = [(at, level, n) for at, counts in enumerate(self.counts) for level, n in counts.items()]

    def _counts(self, group: BlockGroup) -> dict[str, "_Count"]:
        if len(group.levels) == 1:
            return {group.levels[0]: _Count(self, range(group.count, group.count + 1))}
        counts = {level: _Count(self, range(group.count + 1)) for level in group.levels}
        self.require(added(count.value for count in counts.values()), group.count, group.count)
        return counts

    def _terms(self, group: BlockGroup) -> Iterator[tuple[Expression, Cost]]:
        """Each cost of one block, with the variable that says whether it is paid."""
        for choice, options in zip(group.choices, group.cost_graph.choices):
            yield from ((picked, options[option].cost) for option, picked in self.pick[choice].items())
        for edge in group.cost_graph.edges:
            yield from self._conversions(group, edge)
        for saved in group.cost_graph.saved_tensors:
            yield from self._kept(group, saved)

    def _by_type(self, group: BlockGroup, end: Endpoint) -> dict[ShardType, Expression]:
        by_type: dict[ShardType, list[Expression]] = {}
        for option, picked in self.pick[group.choices[end.choice]].items():
            by_type.setdefault(end.types[option], []).append(picked)
        return {shard_type: added(picks) for shard_type, picks in by_type.items()}

    def _conversions(self, group: BlockGroup, edge: Edge) -> Iterator[tuple[Expression, Cost]]:
        made = self._by_type(group, edge.source)
        flows_by_pair: dict[tuple[ShardType, ShardType], list[Expression]] = {}
        for target in dict.fromkeys(edge.targets):
            used = self._by_type(group, target)
            pairs = [pair for pair in itertools.product(made, used) if pair in edge.conversions]
            if len(made) == 1 and len(pairs) == len(used):
                flows = {pair: used[pair[1]] for pair in pairs}
            else:
                flows = {pair: self.variable(1) for pair in pairs}
                for side, picks in enumerate((made, used)):
                    sums = {shard_type: [(picked, -1.0)] for shard_type, picked in picks.items()}
                    for pair, flow in flows.items():
                        sums[pair[side]].insert(-1, (flow, 1.0))
                    for terms in sums.values():
                        self.require(weighted(terms), 0, 0)
            for pair, flow in flows.items():
                flows_by_pair.setdefault(pair, []).append(flow)
        for pair, users in flows_by_pair.items():
            cost = edge.conversions[pair].cost
            if np.count_nonzero(cost.terms):
                yield users[0] if len(users) == 1 else self.at_least(users), cost

    def _kept(self, group: BlockGroup, saved: SavedTensor) -> Iterator[tuple[Expression, Cost]]:
        savers = [self._by_type(group, end) for end in saved.savers]
        for is_split in (False, True):
            saves = [added(p for t, p in types.items() if is_kept_split(t) == is_split) for types in savers]
            yield saves[0] if len(saves) == 1 else self.at_least(saves), Cost(saved=saved.bytes_if(is_split))

    def _sum(self, at: int, amount: Term, unit: float) -> Expression:
        """For one block of a group."""
        return weighted(zip(self._is_paid[at], (amount(self._costs[at]) * unit).tolist()))

    def for_all_blocks(self, amount: Term, unit: float) -> Expression:
        return added(self._sum(at, amount, unit * group.count) for at, group in enumerate(self.problem.groups))

    def _bounded(self, at: int, amount: Term, unit: float) -> tuple[Expression, float, float]:
        cost_graph = self.problem.groups[at].cost_graph
        return self._sum(at, amount, unit), amount(cost_graph.least) * unit, amount(cost_graph.most) * unit

    def seconds(self) -> Expression:
        unit, problem = self.per_second, self.problem
        busy = self.for_all_blocks(lambda cost: cost.forward + cost.backward, unit)
        for at, level, count in self._levels:
            if level != "none":
                busy += count.times(*self._bounded(at, methodcaller("recompute_seconds", level), unit))
        busy += added(self._sum(at, group.host_seconds, unit * group.count) for at, group in enumerate(problem.groups))
        if traffic := self.for_all_blocks(attrgetter("traffic"), unit):
            busy = self.at_least([busy + traffic * (1 - problem.overlap), traffic + busy * (1 - problem.overlap)])
        return busy + self.for_all_blocks(attrgetter("once_a_step_seconds"), unit / problem.microbatches)

    def memory(self) -> Expression:
        unit = self.per_byte
        recomputed = [
            count.if_any(*self._bounded(at, attrgetter("saved"), unit))
            for at, level, count in self._levels
            if level != "none"
        ]
        kept = (n.times(*self._bounded(at, methodcaller("kept_bytes", level), unit)) for at, level, n in self._levels)
        return (
            self.for_all_blocks(attrgetter("resident"), unit)
            + self.at_least(self._sum(at, attrgetter("fsdp_bytes"), unit) for at in range(len(self.counts)))
            + added(kept) * self.problem.in_flight
            + self.at_least(recomputed)
            + self.workspace()
        )

    def workspace(self) -> Expression:
        """What the operator that needs most needs while it runs."""
        needs = [
            [(picked, options[option].working_bytes * self.per_byte) for option, picked in self.pick[choice].items()]
            for group in self.problem.groups
            for choice, options in zip(group.choices, group.cost_graph.choices)
        ]
        floor = max(min((size for _, size in each), default=0) for each in needs)
        return self.at_least(weighted(each) for each in needs if any(size and size >= floor for _, size in each))

    def solve(self, *objectives: Expression) -> list[Answer | None]:
        return [None if solution is None else self._answer(solution) for solution in self.minimise(objectives)]

    def _answer(self, solution: Sequence[float]) -> Answer:
        picks = [max(picked, key=lambda option: picked[option].value(solution)) for picked in self.pick]
        levels = [{level: round(n.value.value(solution)) for level, n in counts.items()} for counts in self.counts]
        return Answer(picks, levels)


class _Count:
    """A whole number in binary digits, so that its product with a bounded expression is linear."""

    def __init__(self, model: _Model, values: range) -> None:
        self._model, self._values = model, values
        self._digits = [(model.variable(1, is_whole=True), 2**place) for place in range((len(values) - 1).bit_length())]
        self.value = constant(values[0]) + weighted(self._digits)
        if self._digits:
            model.require(self.value, most=values[-1])

    def times(self, expression: Expression, least: float, most: float) -> Expression:
        products = ((self._gated(digit, expression, least, most), weight) for digit, weight in self._digits)
        return expression * self._values[0] + weighted(products)

    def if_any(self, expression: Expression, least: float, most: float) -> Expression:
        if self._values[0] or not self._digits:
            return expression if self._values[0] else Expression()
        return self._gated(self._model.at_least(digit for digit, _ in self._digits), expression, least, most)

    def _gated(self, gate: Expression, expression: Expression, least: float, most: float) -> Expression:
        return self._model.at_least([expression - (constant(1) - gate) * most, gate * least])
