"""A mixed-integer linear program for HiGHS. A modelling library takes longer to state one than HiGHS to solve it."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import highspy
import numpy as np

_RELATIVE_GAP = 1e-6
# Limits on work, not on time, so that the answer does not depend on the machine. A large program's nodes are slow, and
# after its first few dozen it gains tenths of a percent.
_MOST_NODES, _MOST_NODES_TIMES_COLUMNS_SQUARED = 2000, 2 * 10**9
_ONE = 0
"""The variable that is fixed at 1, which carries an expression's constant."""


class Expression(dict[int, float]):
    """From each variable's number to its factor."""

    def __add__(self, other: "Expression") -> "Expression":
        return weighted([(self, 1), (other, 1)])

    def __sub__(self, other: "Expression") -> "Expression":
        return weighted([(self, 1), (other, -1)])

    def __mul__(self, factor: float) -> "Expression":
        return weighted([(self, factor)])

    def value(self, solution: Sequence[float]) -> float:
        return sum(factor * solution[variable] for variable, factor in self.items())


def constant(number: float) -> Expression:
    return Expression({_ONE: number})


def weighted(terms: Iterable[tuple[Expression, float]]) -> Expression:
    found = Expression()
    for expression, weight in terms:
        if weight:
            for variable, factor in expression.items():
                found[variable] = found.get(variable, 0.0) + weight * factor
    return found


def added(expressions: Iterable[Expression]) -> Expression:
    first, *others = [*expressions] or [Expression()]
    return weighted(zip((first, *others), itertools.repeat(1))) if others else first


class LinearProgram:
    """No variable is negative."""

    def __init__(self) -> None:
        self._most, self._is_whole = [1.0], [False]
        self._rows: list[tuple[Expression, float, float]] = [(constant(1), 1, 1)]

    def variable(self, most: float = math.inf, is_whole: bool = False) -> Expression:
        self._most.append(most)
        self._is_whole.append(is_whole)
        return Expression({len(self._most) - 1: 1.0})

    def require(self, expression: Expression, least: float = -math.inf, most: float = math.inf) -> None:
        self._rows.append((expression, least, most))

    def at_least(self, expressions: Iterable[Expression]) -> Expression:
        """The greatest of `expressions`, wherever less is better."""
        bound = self.variable()
        for expression in expressions:
            self.require(bound - expression, least=0)
        return bound

    def minimise(self, objectives: Iterable[Expression]) -> Iterator[Sequence[float] | None]:
        """For each, the best solution that is found within the limit on nodes."""
        relaxation, columns = self._solver(), len(self._most)
        every = np.arange(columns, dtype=np.int32)
        for objective in objectives:
            costs = np.zeros(columns)
            costs[list(objective)] = list(objective.values())
            # The relaxation's solution is usually whole already. It takes a fraction of the time, and less again
            # where it can start from the last one.
            relaxation.changeColsCost(columns, every, costs)
            relaxation.run()
            if relaxation.getModelStatus() == highspy.HighsModelStatus.kOptimal:
                relaxed = np.array(relaxation.getSolution().col_value)
                if np.abs(relaxed - relaxed.round())[self._is_whole].max(initial=0) < 1e-7:
                    yield relaxed.tolist()
                    continue
            solver = self._solver()
            solver.changeColsCost(columns, every, costs)
            solver.changeColsIntegrality(columns, every, np.array(self._is_whole, np.uint8))
            solver.run()
            is_feasible = solver.getInfo().primal_solution_status == highspy.kSolutionStatusFeasible
            yield list(solver.getSolution().col_value) if is_feasible else None

    def _solver(self) -> highspy.Highs:
        solver, columns = highspy.Highs(), len(self._most)
        nodes = min(_MOST_NODES, math.ceil(_MOST_NODES_TIMES_COLUMNS_SQUARED / columns**2))
        options = {"mip_max_nodes": nodes, "mip_rel_gap": _RELATIVE_GAP, "mip_feasibility_tolerance": 1e-8}
        for name, option in {"output_flag": False, "threads": 1, **options}.items():
            solver.setOptionValue(name, option)
        rows, least, most = zip(*self._rows)
        starts = np.cumsum([0, *map(len, rows)], dtype=np.int32)
        variables = np.fromiter(itertools.chain.from_iterable(rows), np.int32)
        factors = np.fromiter(itertools.chain.from_iterable(row.values() for row in rows), float)
        solver.addVars(columns, np.zeros(columns), np.array(self._most))
        solver.addRows(
            len(rows), np.array(least, float), np.array(most, float), len(factors), starts, variables, factors
        )
        return solver
