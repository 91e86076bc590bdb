"""Chooses a candidate's cuts: balanced by dynamic programming, and then moved while its bounds improve."""

from collections.abc import Sequence

import numpy as np

from stageplan.caching import cached_method
from stageplan.cost.cost import Amount
from stageplan.errors import LayoutError
from stageplan.search.context import SearchContext
from stageplan.search.outer.bounds import Bound, Bounds
from stageplan.search.outer.candidates import Boundaries, Candidate

_BUSIEST_TRIED = 2
_LIGHTEST_TRIED = 4  # submeshes that may take a block. Each costs a bound for every pair of stages.


class CutSearch:
    def __init__(self, context: SearchContext, bounds: Bounds) -> None:
        self._context, self._bounds = context, bounds
        count, cuts = len(context.blocks), context.layout.cuts
        self._can_change_shape = np.array([*map(context.structure.can_change_shape, range(count)), True])
        starts = context.capture.block_starts.starts
        by_start = {starts.get(block.name, 0): at for at, block in enumerate(context.blocks)}
        self._pinned = None if cuts is None else (0, *(by_start.get(starts[cut], 0) for cut in cuts), count)
        if self._pinned and list(self._pinned) != sorted(set(self._pinned)):
            raise LayoutError(
                f"cuts={cuts} must name modules in the order in which they run, each with work before it, "
                "and none between the reading and the writing of a buffer."
            )

    def balanced(self, candidate: Candidate) -> Boundaries | None:
        """Cuts that even out the stages' arithmetic, or None if there are none that the candidate allows."""
        if self._pinned:
            return self._pinned if self._allows(candidate, np.array([self._pinned]))[0] else None
        if len(candidate.distinct) == 1:
            return self._balanced(((candidate.configs[0].tp, 1),) * candidate.schedule.stages)
        configs = list(map(candidate.config_of, range(candidate.schedule.stages)))
        fewest = min(config.rows for config in configs)
        return self._balanced(tuple((config.tp, config.rows // fewest) for config in configs))

    @cached_method
    def _balanced(self, shapes: tuple[tuple[int, int], ...]) -> Boundaries | None:
        """`shapes` has each stage's `tp` and rows."""
        seconds = {}  # (i, j): of blocks i to j - 1, of which a stage needs one at least
        for tp, rows in set(shapes):
            sums = np.append(0, self._bounds.least_seconds(tp, rows).cumsum())
            places = np.arange(len(sums))
            seconds[tp, rows] = np.where(places > places[:, None], sums - sums[:, None], np.inf)
        reshaping = np.where(self._can_change_shape, 0, np.inf)[:, None]
        pairs = zip((shapes[0], *shapes), shapes)
        return _balance([seconds[shape] if shape == before else seconds[shape] + reshaping for before, shape in pairs])

    def even(self, candidate: Candidate) -> Boundaries | None:
        """The cuts that a person would make: as many of the most common block in each stage."""
        kinds, stages = [block.kind for block in self._context.blocks], candidate.schedule.stages
        common = max(dict.fromkeys(kinds), key=kinds.count)
        layers = [at for at, kind in enumerate(kinds) if kind == common]
        if self._pinned or len(layers) < stages:
            return None
        boundaries = (0, *(layers[-(-stage * len(layers) // stages)] for stage in range(1, stages)), len(kinds))
        return boundaries if self._allows(candidate, np.array([boundaries]))[0] else None

    def neighbours(self, candidate: Candidate) -> list[Boundaries]:
        """The ways in which one cut is moved by one block."""
        if self._pinned:
            return []
        moves = np.eye(len(candidate.boundaries), dtype=int)[1:-1]
        ways = np.array(candidate.boundaries) + np.vstack([moves, -moves])
        return list(map(tuple, ways[self._allows(candidate, ways)].tolist()))

    def handovers(self, candidate: Candidate, most_seconds: float) -> list[Boundaries]:
        """The ways in which a block passes from a stage of the busiest submeshes to another, or between two chunks.

        Those that may take at most so long, the most promising first.
        """
        schedule, boundaries = candidate.schedule, np.array(candidate.boundaries)
        if self._pinned:
            return []
        busiest = self._bounds.at(candidate, boundaries[None]).seconds[0].argsort()[-_BUSIEST_TRIED:]
        homes = np.array([schedule.submesh_of(stage) for stage in range(schedule.stages)])
        givers, takers = np.nonzero(np.isin(homes, busiest)[:, None] | (homes[:, None] == homes))
        ways = _handed_over(boundaries, givers[givers != takers, None], takers[givers != takers, None])
        if not len(ways := ways[self._allows(candidate, ways)]):
            return []
        seconds = self._bounds.at(candidate, ways).seconds.max(1)
        return [tuple(ways[at].tolist()) for at in seconds.argsort(kind="stable") if seconds[at] < most_seconds]

    def _allows(self, candidate: Candidate, boundaries: np.ndarray) -> np.ndarray:
        stages = range(candidate.schedule.stages) if len(candidate.distinct) > 1 else ()
        reshaping = boundaries[:, [stage for stage in stages if candidate.reshapes_before(stage)]]
        return (np.diff(boundaries) > 0).all(1) & self._can_change_shape[reshaping].all(1)

    def improved(self, candidate: Candidate, for_memory: bool = False, workspace_bytes: Amount = 0) -> Boundaries:
        """Hands one block at a time from the worst submesh to another, while that helps. Fitting comes before speed."""
        schedule, boundaries = candidate.schedule, np.array(candidate.boundaries)
        if self._pinned or schedule.submeshes == 1:
            return candidate.boundaries
        limit = 0 if for_memory else self._context.cluster.usable_memory_bytes
        ways = boundaries[None]
        for _ in range(len(self._context.blocks)):
            loads, scores = _scores(self._bounds.at(candidate, ways, workspace_bytes), limit)
            best = np.lexsort(scores[::-1])[0]
            if best == 0 and len(ways) > 1:
                break
            boundaries, order = ways[best], loads[best].argsort(kind="stable")
            givers = np.array(schedule.stages_of(order[-1]))[:, None, None]
            takers = np.concatenate([schedule.stages_of(at) for at in order[:-1][:_LIGHTEST_TRIED]])[:, None]
            ways = np.vstack([boundaries, _handed_over(boundaries, givers, takers)])
            ways = ways[self._allows(candidate, ways)]
            if len(ways) == 1:
                break
        return tuple(boundaries.tolist())


def _handed_over(boundaries: np.ndarray, givers: np.ndarray, takers: np.ndarray) -> np.ndarray:
    """A way for each pair of stages. Every boundary between the two moves one block towards the giver."""
    places = np.arange(len(boundaries))
    return (boundaries + (places > takers).astype(int) - (places > givers).astype(int)).reshape(-1, len(boundaries))


def _scores(bound: Bound, limit_bytes: float) -> tuple[np.ndarray, np.ndarray]:
    """What burdens each submesh, and for each way to cut its figures by importance. Less is better."""
    excess = np.maximum(bound.memory_bytes - limit_bytes, 0)
    loads = np.where(excess.any(1, keepdims=True), bound.memory_bytes, bound.seconds)
    figures = [excess.max(1), (excess**2).sum(1), bound.seconds.max(1), (bound.seconds**2).sum(1)]
    return loads, np.array([*figures, (bound.stage_seconds**2).sum(1)], np.float32)  # rounding noise must not count


def _balance(costs: Sequence[np.ndarray]) -> Boundaries | None:
    """The boundaries with the least greatest cost, and among those the most even. None if every way costs infinity.

    Each stage has a matrix of what blocks i to j - 1 cost there.
    """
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
    boundaries = [len(start) - 1]
    for previous in reversed(came_from):
        boundaries.append(int(previous[boundaries[-1]]))
    return tuple(reversed(boundaries))
