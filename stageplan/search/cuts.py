"""Balances cuts by dynamic programming, on lower bounds of each stage's time and memory.

The same bounds order and prune the outer search, so nothing here may overestimate.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stageplan.cost.cost import Cost, least, total
from stageplan.cost.schedule import least_seconds, least_seconds_for_any_cuts
from stageplan.search.candidates import Candidate
from stageplan.search.catalog import Catalog, Setting
from stageplan.search.ilp import RELATIVE_GAP, fastest
from stageplan.search.problem import Part, Problem
from stageplan.sharding.types import split_dim


@dataclass(frozen=True)
class Bounded:
    """A candidate with cuts, and what it needs at least."""

    candidate: Candidate
    seconds: float
    """Infinite if it cannot fit."""
    memory_bytes: float


@dataclass(frozen=True)
class _Ranges:
    """Lower bounds for a stage made of blocks i to j - 1, at [i, j]."""

    seconds: np.ndarray
    update_seconds: np.ndarray
    memory_bytes: np.ndarray


class Cutter:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._solved: dict[object, float] = {}
        count = len(catalog.blocks)
        self._can_change_shape = np.array([*map(catalog.can_change_shape, range(count)), True])
        self._is_range = np.triu(np.ones((count + 1, count + 1), bool), 1)
        names = [block.name for block in catalog.blocks]
        starts = catalog.capture.outline.starts
        by_start = {starts.get(name, 0): at for at, name in enumerate(names)}
        self.pinned = (
            None if catalog.layout.cuts is None else [by_start.get(starts[cut], 0) for cut in catalog.layout.cuts]
        )
        for method in ("_sums", "_rough_seconds"):
            setattr(self, method, functools.cache(getattr(self, method)))

    def rough_seconds(self, candidate: Candidate) -> float:
        """A lower bound for any cuts, which needs no ILP."""
        busy = np.min([self._rough_seconds(s.tp, s.rows) for s in set(candidate.settings)], axis=0).sum()
        return least_seconds_for_any_cuts(candidate.microbatches, len(candidate.settings), float(busy))

    def _rough_seconds(self, tp: int, rows: int) -> np.ndarray:
        costs = [self._catalog.operator_menu(block, tp, rows).least for block in self._catalog.blocks]
        return np.array([cost.forward + cost.backward for cost in costs])

    def cut(self, candidate: Candidate) -> list[Bounded]:
        """The candidate with its fastest cuts, and with those that need least memory. Empty if it cannot be cut."""
        stages = range(len(candidate.settings))
        shared = functools.cache(lambda setting, in_flight: self._ranges(setting, in_flight, candidate.microbatches))
        ranges = [shared(candidate.settings[stage], candidate.in_flight(stage)) for stage in stages]
        may_start = [self._may_start(candidate, stage) for stage in stages]
        quickest = _balance([candidate.microbatches * r.seconds + r.update_seconds for r in ranges], may_start)
        leanest = _balance([r.memory_bytes for r in ranges], may_start)
        found = []
        for edges in dict.fromkeys(edges for edges in (quickest, leanest) if edges):
            spans = list(zip(ranges, itertools.pairwise(edges)))
            busy = [float(r.seconds[span]) for r, span in spans]
            updates = [float(r.update_seconds[span]) for r, span in spans]
            alone = max(candidate.microbatches * seconds + update for seconds, update in zip(busy, updates))
            seconds = max(least_seconds(candidate.microbatches, busy) + updates[0], alone)
            memory_bytes = max(float(r.memory_bytes[span]) for r, span in spans)
            found.append(Bounded(dataclasses.replace(candidate, edges=edges), seconds, memory_bytes))
        return found

    def _may_start(self, candidate: Candidate, stage: int) -> np.ndarray:
        places = np.arange(len(self._can_change_shape))
        allowed = self._can_change_shape if candidate.reshapes_before(stage) else np.ones_like(self._can_change_shape)
        return allowed & (places == self.pinned[stage - 1]) if self.pinned and stage else allowed

    def _ranges(self, setting: Setting, in_flight: int, microbatches: int) -> _Ranges:
        catalog = self._catalog
        sums, seconds_per_byte, crossing_bytes = self._sums(setting)
        fixed_bytes = (
            sums.resident + microbatches * crossing_bytes[:, None] + catalog.batch_bytes(setting.rows, microbatches)
        )
        busy = sums.forward + sums.backward
        match catalog.layout.recompute:
            case "none":
                memory_bytes = fixed_bytes + in_flight * sums.saved
            case "full":
                memory_bytes, busy = fixed_bytes + in_flight * sums.checkpoint, busy + sums.forward
            case _:
                # `borrowed` stands here for the less of `saved` and `checkpoint`, block by block.
                memory_bytes = fixed_bytes + in_flight * sums.borrowed
                excess_bytes = (fixed_bytes - catalog.cluster.usable_memory_bytes) / in_flight + sums.saved
                busy = busy + np.minimum(np.maximum(excess_bytes, 0) * seconds_per_byte, sums.forward)
        seconds = np.maximum(busy + sums.traffic * (1 - catalog.cluster.device.overlap), sums.traffic)
        seconds = np.where(self._is_range & (memory_bytes <= catalog.cluster.usable_memory_bytes), seconds, np.inf)
        return _Ranges(seconds, sums.update, np.where(self._is_range, memory_bytes, np.inf))

    def _sums(self, setting: Setting) -> tuple[Any, np.ndarray, np.ndarray]:
        """For every range of blocks, their costs and recomputation's best rate. And the bytes that cross each cut.

        The costs are a `Cost` of arrays.
        """
        catalog = self._catalog
        costs = [self._least_cost(at, setting) for at in range(len(catalog.blocks))]
        rates = np.array([np.inf, *(cost.forward / cost.saved if cost.saved else np.inf for cost in costs)])
        best_rate = np.minimum.accumulate(np.where(self._is_range, rates[None, :], np.inf), axis=1)
        table = np.array(
            [Cost(), *(cost._replace(borrowed=min(cost.saved, cost.checkpoint)) for cost in costs)]
        ).cumsum(0)
        sums: Any = Cost(*(column[None, :] - column[:, None] for column in table.T))
        edges = np.arange(len(table))
        for run in self._runs(setting.tp):
            extra = self._conversion_seconds(run.start, setting, True) - self._conversion_seconds(run.start, setting)
            members = np.minimum(edges, run.stop)[None, :] - np.maximum(edges, run.start)[:, None]
            sums.backward[members > 1] += extra * members[members > 1]
        sizes = catalog.capture.sizes.with_rows(setting.rows)
        crossing_bytes = np.array([sum(map(sizes.bytes, values)) // setting.tp for values in catalog.crossing])
        return sums, np.where(np.isinf(best_rate), 0, best_rate), crossing_bytes

    def _least_cost(self, at: int, setting: Setting) -> Cost:
        catalog, block = self._catalog, self._catalog.blocks[at]
        own = catalog.menu(block, setting).least
        conversions = Cost(backward=self._conversion_seconds(at, setting))
        # A shared parameter is counted with its first user, so that no range counts it twice.
        shared = [value for value in block.inputs if len(users := catalog.users.get(value, [])) > 1 and users[0] == at]
        types = catalog.pricer(setting.tp, setting.rows).port_types
        held = [least(catalog.parameter_cost(v, t, setting) for t in types(v)) for v in (*shared, *catalog.idle[at])]
        return total([own, conversions, *held])

    def _conversion_seconds(self, at: int, setting: Setting, in_a_run: bool = False) -> float:
        """How much the block's best sharding, with memory to spare, exceeds its cheapest options.

        Alone, it may take and leave its values in any types. In a run of equal blocks it leaves what it takes.
        """
        catalog, block = self._catalog, self._catalog.blocks[at]
        chain = self._chain(at) if in_a_run else ()
        key = (catalog.identity(block, setting.tp), setting.tp, setting.rows, chain)
        if setting.tp > 1 and key not in self._solved:
            menu, names = catalog.operator_menu(block, setting.tp, setting.rows), catalog.graph.parameter_names
            allowed = [list(range(len(options))) for options in menu.choices]
            for port, value in enumerate(block.inputs):
                if dims := catalog.pins(setting.tp).dims.get(names.get(value, "")):
                    allowed[port] = [o for o in allowed[port] if split_dim(menu.choices[port][o].name) in dims]
            choices = list(range(len(allowed)))
            for output, port in chain:
                choices[len(block.inputs) + output] = port
            problem = Problem(allowed, [Part(menu, choices)])
            answer = fastest(problem)
            price = answer and problem.price(answer)
            assert price
            best = problem.seconds(price) * (1 - 2 * RELATIVE_GAP)
            self._solved[key] = max(best - menu.least.forward - menu.least.backward, 0)
        return self._solved.get(key, 0.0)

    def _chain(self, at: int) -> tuple[tuple[int, int], ...]:
        """Which of a block's outputs the next block takes, as which of its inputs."""
        block, following = self._catalog.blocks[at : at + 2]
        return tuple((n, following.inputs.index(v)) for n, v in enumerate(block.outputs) if v in following.inputs)

    def _runs(self, tp: int) -> Iterator[range]:
        """The runs of equal blocks that hand on their values alike, and share no parameter."""
        catalog = self._catalog

        def bond(at: int) -> object:
            pair = catalog.blocks[at : at + 2]
            shares = any(len(catalog.users.get(value, ())) > 1 for block in pair for value in block.inputs)
            same = catalog.identity(pair[0], tp) == catalog.identity(pair[1], tp)
            return self._chain(at) if same and not shares else None

        for chain, group in itertools.groupby(range(len(catalog.blocks) - 1), bond):
            if chain:
                members = list(group)
                yield range(members[0], members[-1] + 2)


def _balance(costs: Sequence[np.ndarray], may_start: Sequence[np.ndarray]) -> tuple[int, ...] | None:
    """The edges with the least greatest cost, and among those the most even. None if every way costs infinity."""
    costs = [np.where(allowed[:, None], cost, np.inf) for cost, allowed in zip(costs, may_start)]
    start = np.where(np.arange(len(costs[0])) == 0, 0, np.inf)
    greatest = start
    for cost in costs:
        greatest = np.maximum(greatest[:, None], cost).min(0)
    if np.isinf(greatest[-1]):
        return None
    squares, came_from = start, []
    for cost in costs:
        options = squares[:, None] + np.where(cost <= greatest[-1] * (1 + 1e-9), cost, np.inf) ** 2
        came_from.append(options.argmin(0))
        squares = options.min(0)
    edges = [len(start) - 1]
    for previous in reversed(came_from):
        edges.append(int(previous[edges[-1]]))
    return tuple(reversed(edges))
