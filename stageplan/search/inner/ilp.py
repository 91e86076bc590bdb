"""The stage ILP, after Alpa's (arXiv 2201.12023). It minimises the seconds of `Problem.score`.

Variables:
- `pick[c][o]`, binary: choice c takes option o, and each choice takes one (`__init__`).
- a flow for each user of a value and each pair of types, whose sums by type are the picks at its two ends, and a
  conversion that is at least each user's flow, so that users share it (`_conversions`).
- for each tensor that backward needs, whether it is kept whole, and whether split (`_kept`).
- for each group, how many of its blocks take each level of recomputation, in binary digits (`_Count`).

Objective (`seconds`): per microbatch the operators, conversions, recomputation and exposed FSDP traffic; per step the
gradient sums and the optimizer.

Constraint (`memory`): parameters, gradients, optimizer state and gathered weights; the saved activations of the
microbatches in flight; and the largest block's temporary needs.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter, methodcaller
from typing import TypeAlias

import highspy
import pulp

from stageplan.cost.cost import Cost, total
from stageplan.cost.cost_graph import Edge, Endpoint, SavedTensor
from stageplan.search.inner.problem import Answer, BlockGroup, Problem
from stageplan.sharding.types import ShardType, split_dim

RELATIVE_GAP = 1e-6
_MOST_NODES = 2000  # a limit on work, not on time, so that the answer does not depend on the machine
_TYPICAL_SIZE = 1e3  # seconds and bytes are scaled to about this, far from the solver's tolerances

Expression: TypeAlias = pulp.LpAffineExpression
Term = Callable[[Cost], float]
"""A sum of a cost's fields."""


def fastest(problem: Problem, memory_bytes: float | None = None) -> Answer | None:
    """The fastest answer within the memory given, or None if none fits."""
    model = _Model(problem)
    if memory_bytes is not None:
        model.require(model.memory() <= memory_bytes * model.per_byte * (1 - 1e-7))  # the solver has tolerances
    return model.solve(model.seconds())


def fastest_with_parameter_bytes(problem: Problem, least_bytes: float, most_bytes: float) -> Answer | None:
    """The fastest answer whose parameters take so many bytes on a device, or None if there is none."""
    model = _Model(problem)
    held = model.for_all_blocks(attrgetter("parameters"), model.per_byte)
    model.require(held >= (least_bytes - 0.5) * model.per_byte)
    model.require(held <= (most_bytes + 0.5) * model.per_byte)
    return model.solve(model.seconds())


def cheapest(problem: Problem, weight_seconds: float, saved_seconds: float) -> Answer | None:
    """The fastest answer, if each byte of parameters and each byte saved for backward costs so many seconds."""
    model = _Model(problem)
    memory = model.for_all_blocks(lambda c: weight_seconds * c.parameters + saved_seconds * c.saved, model.per_second)
    return model.solve(model.seconds() + memory)


class _Highs(pulp.HiGHS):
    def findSolutionValues(self, lp: pulp.LpProblem) -> tuple[int, int]:
        """Takes the best answer so far when the limit on nodes ends the search. PuLP's own raises a KeyError."""
        if lp.solverModel.getInfo().primal_solution_status != highspy.kSolutionStatusFeasible:
            return pulp.LpStatusInfeasible, pulp.LpSolutionInfeasible
        values = list(lp.solverModel.getSolution().col_value)
        for variable in lp.variables():
            variable.varValue = values[variable.index]
        return pulp.LpStatusOptimal, pulp.LpSolutionIntegerFeasible


class _Model:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.lp = pulp.LpProblem("stage")
        self._numbers = itertools.count()
        typical = total(group.cost_graph.least.times(group.count) for group in problem.groups)
        self.per_second = _TYPICAL_SIZE / (typical.forward + typical.backward + typical.traffic or 1e-6)
        self.per_byte = _TYPICAL_SIZE / (typical.resident + typical.saved + 1)

        self.pick: list[dict[int, Expression]] = []
        for options in problem.allowed:
            self.pick.append(
                {option: self.variable(1, pulp.LpInteger) if len(options) > 1 else 1 for option in options}
            )
            if len(options) > 1:
                self.require(pulp.lpSum(self.pick[-1].values()) == 1)
        self.terms = [list(self._terms(group)) for group in problem.groups]
        self.counts = [self._counts(group) for group in problem.groups]

    def _counts(self, group: BlockGroup) -> dict[str, "_Count"]:
        if len(group.levels) == 1:
            return {group.levels[0]: _Count(self, range(group.count, group.count + 1))}
        counts = {level: _Count(self, range(group.count + 1)) for level in group.levels}
        self.require(pulp.lpSum(count.value for count in counts.values()) == group.count)
        return counts

    def variable(self, most: float | None = None, category: str = pulp.LpContinuous) -> Expression:
        return self.lp.add_variable(f"x{next(self._numbers):06}", 0, most, category)

    def require(self, constraint: pulp.LpConstraint) -> None:
        self.lp.addConstraint(constraint)

    def at_least(self, expressions: Iterable[Expression]) -> Expression:
        """The greatest of `expressions`, wherever less is better."""
        bound = self.variable()
        for expression in expressions:
            self.require(bound >= expression)
        return bound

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
        return {shard_type: pulp.lpSum(picks) for shard_type, picks in by_type.items()}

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
                    for shard_type, picked in picks.items():
                        self.require(
                            pulp.lpSum(flow for pair, flow in flows.items() if pair[side] == shard_type) == picked
                        )
            for pair, flow in flows.items():
                flows_by_pair.setdefault(pair, []).append(flow)
        for pair, users in flows_by_pair.items():
            if any(cost := edge.conversions[pair].cost):
                yield users[0] if len(users) == 1 else self.at_least(users), cost

    def _kept(self, group: BlockGroup, saved: SavedTensor) -> Iterator[tuple[Expression, Cost]]:
        savers = [self._by_type(group, end) for end in saved.savers]
        for is_split in (False, True):
            saves = [
                pulp.lpSum(p for t, p in types.items() if (split_dim(t) is not None) == is_split) for types in savers
            ]
            yield saves[0] if len(saves) == 1 else self.at_least(saves), Cost(saved=saved.bytes_if(is_split))

    def _sum(self, at: int, amount: Term, unit: float) -> Expression:
        """For one block of a group."""
        summed = pulp.LpAffineExpression()
        for paid, cost in self.terms[at]:
            if size := amount(cost):
                summed += paid * (size * unit)
        return summed

    def for_all_blocks(self, amount: Term, unit: float) -> Expression:
        return pulp.lpSum(self._sum(at, amount, unit * group.count) for at, group in enumerate(self.problem.groups))

    def _bounded(self, at: int, amount: Term, unit: float) -> tuple[Expression, float, float]:
        cost_graph = self.problem.groups[at].cost_graph
        return self._sum(at, amount, unit), amount(cost_graph.least) * unit, amount(cost_graph.most) * unit

    def _by_level(self, method: str, unit: float) -> Expression:
        """The sum over all blocks of what a method of `Cost` gives for the block's level."""
        return pulp.lpSum(
            count.times(*self._bounded(at, methodcaller(method, level), unit))
            for at, counts in enumerate(self.counts)
            for level, count in counts.items()
            if (method, level) != ("recompute_seconds", "none")
        )

    def seconds(self) -> Expression:
        unit, problem = self.per_second, self.problem
        busy = self.for_all_blocks(lambda c: c.forward + c.backward, unit) + self._by_level("recompute_seconds", unit)
        if traffic := self.for_all_blocks(attrgetter("traffic"), unit):
            busy = self.at_least([busy + traffic * (1 - problem.overlap), traffic])
        return busy + self.for_all_blocks(attrgetter("once_a_step_seconds"), unit / problem.microbatches)

    def memory(self) -> Expression:
        unit = self.per_byte
        recomputed = [
            count.if_any(*self._bounded(at, attrgetter("saved"), unit))
            for at, counts in enumerate(self.counts)
            for level, count in counts.items()
            if level != "none"
        ]
        return (
            self.for_all_blocks(attrgetter("resident"), unit)
            + self.at_least(self._sum(at, attrgetter("fsdp_bytes"), unit) for at in range(len(self.counts)))
            + self.problem.in_flight * self._by_level("kept_bytes", unit)
            + self.at_least(recomputed)
        )

    def solve(self, objective: Expression) -> Answer | None:
        self.lp.setObjective(objective)
        options = {"mip_max_nodes": _MOST_NODES, "mip_feasibility_tolerance": 1e-8}
        self.lp.solve(_Highs(msg=False, threads=1, gapRel=RELATIVE_GAP, **options))
        if self.lp.status != pulp.LpStatusOptimal:
            return None
        picks = [max(picked, key=lambda option: pulp.value(picked[option])) for picked in self.pick]
        return Answer(picks, [{level: count.result() for level, count in counts.items()} for counts in self.counts])


class _Count:
    """A whole number in binary digits, so that its product with a bounded expression is linear."""

    def __init__(self, model: _Model, values: range) -> None:
        self._model, self._values = model, values
        self._digits = {2**place: model.variable(1, pulp.LpInteger) for place in range((len(values) - 1).bit_length())}
        self.value = values[0] + pulp.lpSum(weight * digit for weight, digit in self._digits.items())
        if self._digits:
            model.require(self.value <= values[-1])

    def times(self, expression: Expression, least: float, most: float) -> Expression:
        products = (weight * self._gated(digit, expression, least, most) for weight, digit in self._digits.items())
        return self._values[0] * expression + pulp.lpSum(products)

    def if_any(self, expression: Expression, least: float, most: float) -> Expression:
        if self._values[0] or not self._digits:
            return expression if self._values[0] else pulp.LpAffineExpression()
        return self._gated(self._model.at_least(self._digits.values()), expression, least, most)

    def _gated(self, gate: Expression, expression: Expression, least: float, most: float) -> Expression:
        return self._model.at_least([expression - most * (1 - gate), least * gate])

    def result(self) -> int:
        return round(pulp.value(self.value))
