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
from stageplan.search.context import Catalog, Setting
from stageplan.search.inner.ilp import cheapest
from stageplan.search.inner.stage import Picks, StageProblem, StageSpec
from stageplan.sharding.types import ShardType

# What all the parameters, and all that a microbatch saves, are worth as a share of that microbatch's time.
PRICES = ((1e-4, 1e-4), (1.0, 0.1), (100.0, 100.0))
_ROWS_APART = 8  # microbatch sizes within this factor share their drafts


@dataclass(frozen=True, eq=False)
class Draft:
    picks: Picks


class Drafts:
    def __init__(self, catalog: Catalog, pool: Executor) -> None:
        self._catalog, self._pool = catalog, pool
        for method in ("_solve", "seconds", "table", "shared", "_operator_costs"):
            setattr(self, method, functools.cache(getattr(self, method)))

    def of(self, setting: Setting) -> list[Draft]:
        """One for each price. Equal ones are the same object."""
        rows = 1
        while rows * _ROWS_APART <= setting.rows and setting.tp > 1:
            rows *= _ROWS_APART
        return self._solve(setting.tp, rows)

    def _solve(self, tp: int, rows: int) -> list[Draft]:
        catalog = self._catalog
        whole = StageProblem(catalog, StageSpec(range(len(catalog.blocks)), Setting(1, tp, rows)))
        if tp == 1:
            return [Draft(whole.picks(whole.answer(dict.fromkeys(whole.identities, ()))))] * len(PRICES)
        parts = [dataclasses.replace(part, levels=["none"]) for part in whole.problem.parts]
        problem = dataclasses.replace(whole.problem, parts=parts, microbatches=_ROWS_APART)
        typical = total(part.menu.least.times(part.count) for part in parts)
        seconds = typical.forward + typical.backward
        rates = [
            (weights * seconds / (tp * typical.parameters + 1), saved * seconds / (tp * typical.saved + 1))
            for weights, saved in PRICES
        ]
        answers = self._pool.map(lambda rate: cheapest(problem, *rate), rates)
        distinct: dict[object, Draft] = {}
        return [distinct.setdefault(tuple(answer.picks), Draft(whole.picks(answer))) for answer in answers]

    def seconds(self, tp: int, rows: int, draft: Draft) -> np.ndarray:
        """For each block, what its operators and conversions take for one microbatch."""
        identities, operators = self._operator_costs(tp, rows, draft)
        costs, level = (cost for _, cost, _ in operators.values()), self._catalog.levels[0]
        return np.array([cost.forward + cost.backward + cost.replay_seconds(level) for cost in costs])[identities]

    def table(self, setting: Setting, draft: Draft) -> np.ndarray:
        """A row for each block, with a column for each currency. It leaves out cuts and shared parameters."""
        catalog, each = self._catalog, {}
        identities, operators = self._operator_costs(setting.tp, setting.rows, draft)
        for identity, (at, cost, types) in operators.items():
            block = catalog.blocks[at]
            held = (catalog.port_cost(block, port, types[port], setting) for port in catalog.own_ports(block))
            each[identity] = total([cost, *held])
        return np.array(list(each.values()))[identities]

    def shared(self, setting: Setting, draft: Draft) -> dict[tuple[int, ...], np.ndarray]:
        """The cost of the parameters that several blocks use, by those blocks. Each stage with one of them bears it."""
        catalog, costs = self._catalog, defaultdict[tuple[int, ...], list[Cost]](list)
        identities, operators = self._operator_costs(setting.tp, setting.rows, draft)
        for value, users in catalog.shared.items():
            types = list(operators.values())[identities[users[0]]][2]
            shard_type = types[catalog.blocks[users[0]].inputs.index(value)]
            costs[tuple(users)].append(catalog.parameter_cost(value, shard_type, setting))
        return {users: np.array(total(each)) for users, each in costs.items()}

    def _operator_costs(
        self, tp: int, rows: int, draft: Draft
    ) -> tuple[list[int], dict[int, tuple[int, Cost, list[ShardType]]]]:
        """Each block's place among the distinct ones. For those: the first's position, cost and input types."""
        catalog = self._catalog
        identities = [catalog.identity(block, tp) for block in catalog.blocks]
        found = {}
        for identity in dict.fromkeys(identities):
            at = identities.index(identity)
            menu = catalog.operator_menu(catalog.blocks[at], tp, rows)
            options = menu.picked(draft.picks[identity]) or []
            found[identity] = at, total(o.cost for o in options), [o.name for o in options[: menu.inputs]]
        return list(map(list(found).index, identities)), found
