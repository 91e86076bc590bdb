"""Shardings of the whole model, which the ILP drafts for each model axis at a few prices of memory.

There are far too many candidates to solve each one's stages. So all are compared under these drafts, and only the
winner's stages are solved for themselves (`stageplan.search.outer.refine`).
"""

import dataclasses
import functools
from collections import defaultdict
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np

from stageplan.cost.cost import Cost, total
from stageplan.search.context import SearchContext, SubmeshConfig
from stageplan.search.inner.ilp import cheapest
from stageplan.search.inner.stage import Picks, StageProblem, StageSpec
from stageplan.sharding.types import ShardType

# What all the parameters, and all that a microbatch saves, are worth as a share of that microbatch's time.
MEMORY_PRICES = ((1e-4, 1e-4), (1.0, 0.1), (100.0, 100.0))
_ROWS_APART = 8  # microbatch sizes within this factor share their drafts


@dataclass(frozen=True, eq=False)
class Draft:
    picks: Picks


class Drafts:
    def __init__(self, context: SearchContext, pool: Executor) -> None:
        self._context, self._pool = context, pool
        for method in ("_solve", "seconds", "table", "shared", "_operator_costs"):
            setattr(self, method, functools.cache(getattr(self, method)))

    def of(self, config: SubmeshConfig) -> list[Draft]:
        """One for each price. Equal ones are the same object."""
        rows = 1
        while rows * _ROWS_APART <= config.rows and config.tp > 1:
            rows *= _ROWS_APART
        return self._solve(config.tp, rows)

    def _solve(self, tp: int, rows: int) -> list[Draft]:
        context = self._context
        whole = StageProblem(context, StageSpec(range(len(context.blocks)), SubmeshConfig(1, tp, rows)))
        if tp == 1:
            return [Draft(whole.picks(whole.answer(dict.fromkeys(whole.identities, ()))))] * len(MEMORY_PRICES)
        groups = [dataclasses.replace(group, levels=["none"]) for group in whole.problem.groups]
        problem = dataclasses.replace(whole.problem, groups=groups, microbatches=_ROWS_APART)
        typical = total(group.cost_graph.least.times(group.count) for group in groups)
        seconds = typical.forward + typical.backward
        rates = [
            (weights * seconds / (tp * typical.parameters + 1), saved * seconds / (tp * typical.saved + 1))
            for weights, saved in MEMORY_PRICES
        ]
        answers = self._pool.map(lambda rate: cheapest(problem, *rate), rates)
        distinct: dict[object, Draft] = {}
        return [distinct.setdefault(tuple(answer.picks), Draft(whole.picks(answer))) for answer in answers]

    def seconds(self, tp: int, rows: int, draft: Draft) -> np.ndarray:
        """For each block, what its operators and conversions take for one microbatch."""
        identities, operators = self._operator_costs(tp, rows, draft)
        costs, level = (cost for _, cost, _ in operators.values()), self._context.levels[0]
        return np.array([cost.forward + cost.backward + cost.recompute_seconds(level) for cost in costs])[identities]

    def table(self, config: SubmeshConfig, draft: Draft) -> np.ndarray:
        """A row for each block, with a column for each currency. It leaves out cuts and shared parameters."""
        context, each = self._context, {}
        identities, operators = self._operator_costs(config.tp, config.rows, draft)
        for identity, (at, cost, types) in operators.items():
            block = context.blocks[at]
            held = (context.port_cost(block, port, types[port], config) for port in context.own_ports(block))
            each[identity] = total([cost, *held])
        return np.array(list(each.values()))[identities]

    def shared(self, config: SubmeshConfig, draft: Draft) -> dict[tuple[int, ...], np.ndarray]:
        """The cost of the parameters that several blocks use, by those blocks. Each stage with one of them bears it."""
        context, costs = self._context, defaultdict[tuple[int, ...], list[Cost]](list)
        identities, operators = self._operator_costs(config.tp, config.rows, draft)
        for value, users in context.shared.items():
            types = list(operators.values())[identities[users[0]]][2]
            shard_type = types[context.blocks[users[0]].inputs.index(value)]
            costs[tuple(users)].append(context.parameter_cost(value, shard_type, config))
        return {users: np.array(total(each)) for users, each in costs.items()}

    def _operator_costs(
        self, tp: int, rows: int, draft: Draft
    ) -> tuple[list[int], dict[int, tuple[int, Cost, list[ShardType]]]]:
        """Each block's place among the distinct ones. For those: the first's position, cost and input types."""
        context = self._context
        identities = [context.identity(block, tp) for block in context.blocks]
        found = {}
        for identity in dict.fromkeys(identities):
            at = identities.index(identity)
            cost_graph = context.operator_cost_graph(context.blocks[at], tp, rows)
            options = cost_graph.picked(draft.picks[identity]) or []
            found[identity] = at, total(o.cost for o in options), [o.name for o in options[: cost_graph.inputs]]
        return list(map(list(found).index, identities)), found
