"""The stage ILP. It minimises `Problem.seconds` of `Problem.price`, under the device's memory.

Variables:
- `pick[c][o]`, binary: choice c takes option o, and each choice takes one (`__init__`).
- a flow for each user of a value and each pair of types, whose sums by type are the picks at its two ends, and a
  conversion that is at least each user's flow, so that users share it (`_conversions`).
- for each tensor that backward needs, whether it is kept whole, and whether split (`_kept`).
- for each part, how many of its blocks are recomputed, in binary digits (`_Count`).

Objective (`seconds`): per microbatch the operators, conversions, recomputation and exposed FSDP traffic; per step the
gradient sums and the optimizer.

Constraint (`memory`): parameters, gradients, optimizer state and gathered weights; the saved activations of the
microbatches in flight; the receive buffers; and the largest block's and operator's temporary needs.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import highspy
import pulp

from stageplan.cost.cost import Cost, total
from stageplan.search.menu import End, Keep, Link
from stageplan.search.problem import Answer, Part, Problem
from stageplan.sharding.types import ShardType, split_dim

RELATIVE_GAP = 1e-6
_MOST_NODES = 2000  # a limit on work, not on time, so that the answer does not depend on the machine
_TYPICAL_SIZE = 1e3  # seconds and bytes are scaled to about this, far from the solver's tolerances

Expression = Any


def fastest(problem: Problem, memory_bytes: int | None = None) -> Answer | None:
    """The fastest answer within the memory given, or None if none fits."""
    model = _Model(problem)
    if memory_bytes is not None:
        # `Problem.price` rounds each kind of memory up, and the solver has tolerances.
        model.require(model.memory() <= (memory_bytes - 8) * model.per_byte * (1 - 1e-7))
    return model.solve(model.seconds())


def smallest(problem: Problem) -> Answer:
    """The answer that needs least memory."""
    model = _Model(problem)
    answer = model.solve(model.memory())
    assert answer is not None, "every operator can run whole"
    return answer


class _Highs(pulp.HiGHS):
    def findSolutionValues(self, lp: Any) -> tuple[int, int]:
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
        typical = total(part.menu.least.times(part.count) for part in problem.parts)
        self.per_second = _TYPICAL_SIZE / (typical.forward + typical.backward + typical.traffic or 1e-6)
        self.per_byte = _TYPICAL_SIZE / (typical.resident + typical.saved + problem.receive_buffer_bytes + 1)

        self.pick: list[dict[int, Expression]] = []
        for options in problem.allowed:
            self.pick.append(
                {option: self.variable(1, pulp.LpInteger) if len(options) > 1 else 1 for option in options}
            )
            if len(options) > 1:
                self.require(pulp.lpSum(self.pick[-1].values()) == 1)
        self.terms = [list(self._terms(part)) for part in problem.parts]
        self.recomputed = [_Count(self, part.recomputed) for part in problem.parts]

    def variable(self, most: float | None = None, category: str = pulp.LpContinuous) -> Expression:
        return self.lp.add_variable(f"x{next(self._numbers):06}", 0, most, category)

    def require(self, constraint: Any) -> None:
        self.lp.addConstraint(constraint)

    def at_least(self, expressions: Iterable[Expression]) -> Expression:
        """The greatest of `expressions`, wherever less is better."""
        bound = self.variable()
        for expression in expressions:
            self.require(bound >= expression)
        return bound

    def _terms(self, part: Part) -> Iterator[tuple[Expression, Cost]]:
        """Each cost of one block, with the variable that says whether it is paid."""
        for choice, options in zip(part.choices, part.menu.choices):
            yield from ((picked, options[option].cost) for option, picked in self.pick[choice].items())
        for link in part.menu.links:
            yield from self._conversions(part, link)
        for keep in part.menu.keeps:
            yield from self._kept(part, keep)

    def _by_type(self, part: Part, end: End) -> dict[ShardType, Expression]:
        by_type: dict[ShardType, list[Expression]] = {}
        for option, picked in self.pick[part.choices[end.choice]].items():
            by_type.setdefault(end.types[option], []).append(picked)
        return {shard_type: pulp.lpSum(picks) for shard_type, picks in by_type.items()}

    def _conversions(self, part: Part, link: Link) -> Iterator[tuple[Expression, Cost]]:
        made = self._by_type(part, link.source)
        flows_by_pair: dict[tuple[ShardType, ShardType], list[Expression]] = {}
        for target in dict.fromkeys(link.targets):
            used = self._by_type(part, target)
            pairs = [pair for pair in itertools.product(made, used) if pair in link.conversions]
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
            if any(cost := link.conversions[pair].cost):
                yield users[0] if len(users) == 1 else self.at_least(users), cost

    def _kept(self, part: Part, keep: Keep) -> Iterator[tuple[Expression, Cost]]:
        savers = [self._by_type(part, end) for end in keep.savers]
        for is_split, size in ((False, keep.whole_bytes), (True, keep.split_bytes)):
            saves = [
                pulp.lpSum(p for t, p in types.items() if (split_dim(t) is not None) == is_split) for types in savers
            ]
            yield saves[0] if len(saves) == 1 else self.at_least(saves), Cost(saved=size)

    def _sum(self, at: int, currency: str, unit: float) -> Expression:
        """One block's cost in a currency."""
        amounts = ((paid, getattr(cost, currency)) for paid, cost in self.terms[at])
        return pulp.lpSum(paid * (amount * unit) for paid, amount in amounts if amount)

    def _for_all_blocks(self, currency: str, unit: float) -> Expression:
        return pulp.lpSum(part.count * self._sum(at, currency, unit) for at, part in enumerate(self.problem.parts))

    def _bounded(self, at: int, currency: str, unit: float) -> tuple[Expression, float, float]:
        menu = self.problem.parts[at].menu
        return self._sum(at, currency, unit), getattr(menu.least, currency) * unit, getattr(menu.most, currency) * unit

    def seconds(self) -> Expression:
        unit = self.per_second
        busy = self._for_all_blocks("forward", unit) + self._for_all_blocks("backward", unit)
        busy += pulp.lpSum(count.times(*self._bounded(at, "forward", unit)) for at, count in enumerate(self.recomputed))
        traffic = self._for_all_blocks("traffic", unit)
        each_microbatch = self.at_least([busy + traffic * (1 - self.problem.overlap), traffic])
        return each_microbatch + self._for_all_blocks("update", unit / self.problem.microbatches)

    def memory(self) -> Expression:
        unit, parts = self.per_byte, self.problem.parts
        activations, replayed = [], []
        for at, (part, recomputed) in enumerate(zip(parts, self.recomputed)):
            kept = _Count(self, range(part.count - part.recomputed[-1], part.count - part.recomputed[0] + 1))
            if len(part.recomputed) > 1:
                self.require(kept.value + recomputed.value == part.count)
            saved = self._bounded(at, "saved", unit)
            activations += [kept.times(*saved), recomputed.times(*self._bounded(at, "checkpoint", unit))]
            replayed.append(recomputed.if_any(*saved))
        workspaces = [
            pulp.lpSum(
                picked * (options[option].workspace_bytes * unit) for option, picked in self.pick[choice].items()
            )
            for part in parts
            for choice, options in zip(part.choices, part.menu.choices)
            if any(option.workspace_bytes for option in options)
        ]
        return (
            self._for_all_blocks("resident", unit)
            + self.at_least(self._sum(at, "borrowed", unit) for at in range(len(parts)))
            + self.problem.in_flight * pulp.lpSum(activations)
            + self.at_least(replayed)
            + self.at_least(workspaces)
            + self.problem.receive_buffer_bytes * unit
        )

    def solve(self, objective: Expression) -> Answer | None:
        self.lp.setObjective(objective)
        options = {"mip_max_nodes": _MOST_NODES, "mip_feasibility_tolerance": 1e-8}
        self.lp.solve(_Highs(msg=False, threads=1, gapRel=RELATIVE_GAP, **options))
        if self.lp.status != pulp.LpStatusOptimal:
            return None
        picks = [max(picked, key=lambda option: pulp.value(picked[option])) for picked in self.pick]
        return Answer(picks, [count.result() for count in self.recomputed])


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
            return expression * bool(self._values[0])
        return self._gated(self._model.at_least(self._digits.values()), expression, least, most)

    def _gated(self, gate: Expression, expression: Expression, least: float, most: float) -> Expression:
        return self._model.at_least([expression - most * (1 - gate), least * gate])

    def result(self) -> int:
        return round(self.value.value())
