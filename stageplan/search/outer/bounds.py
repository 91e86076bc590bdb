"""Lower bounds on a candidate's time and memory, quick enough to take for thousands of candidates and cuts.

Many ways to cut are bounded at once. Arrays have the axes (way, submesh, chunk), or the first of these.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stageplan.caching import cached_method
from stageplan.cost.cost import Amount, Cost, stacked
from stageplan.cost.offload import host_of
from stageplan.cost.pricing import pass_seconds
from stageplan.cost.sends import CutBytes
from stageplan.plan.offload import effective_zero, offloads_state
from stageplan.plan.schedule import Schedule
from stageplan.plan.timeline import blocking_share, exposed_beyond, exposed_seconds
from stageplan.search.context import SearchContext, SubmeshConfig
from stageplan.search.inner.drafts import Draft, Drafts
from stageplan.search.outer.candidates import Candidate

_MOST_TABLES_KEPT = 1024  # each has tens of kilobytes


class Bound(NamedTuple):
    seconds: np.ndarray
    """(way, submesh): until the step ends, as far as that depends on this submesh."""
    memory_bytes: np.ndarray
    """(way, submesh)"""
    stage_seconds: np.ndarray
    """(way, stage): of one microbatch."""


class _StageSums(NamedTuple):
    """Over each stage's blocks."""

    terms: np.ndarray
    """Those of a `Cost`, along the first axis. The way is the second axis of every array here."""
    least_kept_bytes: np.ndarray
    """Of one microbatch, with the most recomputation."""
    relaxed_seconds: np.ndarray
    """For each price: the least that recomputation and the kept bytes cost together. The price is the first axis."""
    prices: np.ndarray
    """(price, 1, submesh): in seconds per byte."""


class Bounds:
    def __init__(self, context: SearchContext, drafts: Drafts) -> None:
        self._context, self._drafts = context, drafts
        self._terms = len(Cost().terms)
        self._running_sums = functools.lru_cache(_MOST_TABLES_KEPT)(self._summed_tables)
        # A mesh's ZeRO variants and drafts are bounded one after the other, with the same cuts.
        self._at_cuts = functools.lru_cache(1)(self._sends_and_buffers)

    @cached_method
    def _least(self, tp: int, rows: int) -> Cost:
        """For each block, if every operator has its best strategy and nothing is converted."""
        cost_graphs = (self._context.operator_cost_graph(block, tp, rows) for block in self._context.blocks)
        return stacked(cost_graph.least.with_host() for cost_graph in cost_graphs)

    def least_seconds(self, tp: int, rows: int) -> np.ndarray:
        return self._least(tp, rows).microbatch_seconds(self._context.levels[0])

    def rough_seconds(self, candidate: Candidate) -> float:
        """A bound that needs no ILP and no cuts."""
        least = [self.least_seconds(config.tp, config.rows) for config in candidate.distinct]
        return _step_seconds(candidate.schedule, least) + self._first_pass_seconds(candidate)

    def drafted_seconds(self, candidate: Candidate) -> float:
        """The same under the best of the drafts, so with the conversions on the model axis."""
        drafts = self._drafts
        drafted = [drafts.seconds(c.tp, c.rows, draft) for c in candidate.distinct for draft in set(drafts.of(c))]
        return _step_seconds(candidate.schedule, drafted) + self._first_pass_seconds(candidate)

    def _first_pass_seconds(self, candidate: Candidate) -> float:
        if not (count := self._context.structure.first_passes(candidate.schedule)):
            return 0.0
        forward = np.min([self._least(config.tp, config.rows).forward for config in candidate.distinct], axis=0)
        return count * float(forward.sum()) / candidate.schedule.submeshes

    def state_bytes(self, candidate: Candidate) -> float:
        """A bound on the memory that needs no drafts: the parameters' state, if all of it were split evenly."""
        return min(map(self._state_bytes, candidate.distinct)) / len(candidate.configs)

    def _state_bytes(self, config: SubmeshConfig) -> float:
        def held_bytes(is_divided: bool, ranks: int, shards: int) -> float:
            at_rest, gathered = self._whole_state(is_divided)
            at_rest *= not (offloads_state(config.offload) and host_of(self._context.cluster))
            is_gathered = effective_zero(config.zero, shards, config.offload) in (1, 2)
            return (at_rest / shards + is_gathered * gathered) / ranks

        return held_bytes(False, config.tp, config.shards) + held_bytes(True, config.ep, config.expert_shards)

    @cached_method
    def _whole_state(self, is_divided: bool) -> tuple[float, int]:
        """Of the parameters that are divided by expert, or of the others: with their state, and as gathered."""
        context, at_rest, gathered = self._context, 0.0, 0
        for value in context.structure.users:
            if (value in context.space.divided) == is_divided:
                size = context.request.element_bytes[context.graph.parameter_names[value]]
                at_rest += math.prod(value.shape) * size.at_rest(value in context.graph.differentiable)
                gathered += math.prod(value.shape) * size.compute
        return at_rest, gathered

    def at(self, candidate: Candidate, ways: np.ndarray, workspace_bytes: Amount = 0) -> Bound:
        """`ways` has a row of boundaries for each way to cut. With each submesh's workspace, it is only a guess."""
        return self._at([candidate], ways, self._stage_sums(candidate, ways), workspace_bytes)

    def of_variants(self, variants: Sequence[Candidate]) -> Bound:
        """For candidates that differ only in their ZeRO variant and draft. They take the place of the ways."""
        ways = np.array([variants[0].boundaries])
        each = [self._stage_sums(variant, ways) for variant in variants]
        return self._at(variants, ways, _StageSums(*(np.concatenate(parts, axis=1) for parts in zip(*each))), 0)

    def working_bytes(self, candidate: Candidate) -> float:
        """What `memory_bytes` leaves out on the average submesh: at least the backward of a stage's last block."""
        lasts, by_submesh = np.array(candidate.boundaries)[self._stages(candidate.schedule) + 1] - 1, 0.0
        for config, submeshes in candidate.runs:
            working = self._working_bytes(config, self._drafts.of(config)[candidate.draft])
            by_submesh += working[lasts[submeshes]].min(1).sum()
        return by_submesh / len(lasts)

    @cached_method
    def _working_bytes(self, config: SubmeshConfig, draft: Draft) -> np.ndarray:
        """For each block, what its backward needs besides the least that it keeps."""
        blocks, (peak_bytes, gradient_bytes) = self._drafts.costs(config, draft), self._drafts.peak_bytes(config, draft)
        kept_bytes = np.min([blocks.kept_bytes(level) for level in self._context.levels], axis=0)
        return np.maximum(peak_bytes + blocks.zero3_weights, gradient_bytes + blocks.flat_gradients) - kept_bytes

    def _at(self, variants: Sequence[Candidate], ways: np.ndarray, sums: _StageSums, workspace_bytes: Amount) -> Bound:
        context, candidate, schedule = self._context, variants[0], variants[0].schedule
        stages, timeline = self._stages(schedule), context.request.timeline(schedule)
        cost, in_flight = Cost(sums.terms), timeline.in_flight
        shapes = tuple((config.tp, config.rows) for config in candidate.distinct)
        send_seconds, buffer_bytes = self._at_cuts(schedule, shapes, ways.tobytes())

        unallocated = np.where(timeline.has_begun, 0, cost.accumulated)
        resident_bytes = (cost.resident - unallocated + buffer_bytes).sum(-1) + workspace_bytes
        free_bytes = context.cluster.usable_memory_bytes - resident_bytes
        # A Lagrangian relaxation: whatever the price of memory, fitting takes at least this recomputation.
        relaxed = (sums.relaxed_seconds * in_flight).sum(-1) - sums.prices * free_bytes
        recompute_seconds = relaxed.max(0) / in_flight.max(1)

        stage_seconds = np.empty((len(cost.forward), schedule.stages))
        stage_seconds[:, stages] = cost.forward + cost.backward
        return Bound(
            self._seconds(variants, cost, recompute_seconds, send_seconds.sum(-1)),
            resident_bytes + (sums.least_kept_bytes[0] * in_flight).sum(-1),
            stage_seconds,
        )

    def _seconds(
        self, variants: Sequence[Candidate], cost: Cost, recompute: np.ndarray, sending: np.ndarray
    ) -> np.ndarray:
        """For each way and submesh. `recompute` and `sending` are of one microbatch."""
        device, microbatches = self._context.cluster.device, variants[0].schedule.microbatches
        overhead, passes = pass_seconds(device), cost.forward + cost.backward
        defers = np.zeros((len(variants), len(variants[0].configs)), bool)
        for row, variant in zip(defers, variants):
            for _, submeshes in variant.runs:
                row[submeshes] = variant.defers(submeshes.start, self._context.request.compiled)
        deferred = np.where(defers[..., None], cost.weight, 0)

        busy = (passes + 2 * overhead).sum(-1) + recompute
        working = microbatches * (busy + exposed_seconds(cost.traffic.sum(-1), busy, device.overlap) + sending)
        gathering = exposed_seconds(cost.first_gather, cost.forward + overhead, device.overlap).sum(-1)
        ending = (cost.early_sums + cost.late_sums + cost.update).sum(-1)
        # Unless it defers them, the first stage sums its gradients during its last backward.
        edge = np.array([self._first_blocks_sums(variant.configs[0], variant.draft) for variant in variants])
        first = Cost(cost.terms[..., 0, 0])
        exposed = exposed_beyond(
            edge, first.early_sums, first.backward + first.recompute.max(0) + overhead, device.overlap
        )
        ending[:, 0] += np.where(defers[:, 0], 0, exposed - first.early_sums)

        # The first microbatch must reach a submesh, and the last must travel back. Only deferred work can follow that.
        way_there = gathering[:, :1] + _before(cost.forward[..., 0])
        way_back = _before((cost.backward - deferred)[..., 0]) + ending[:, :1] - microbatches * deferred.sum(-1)
        by_submesh = np.maximum(gathering, way_there) + working + np.maximum(ending, way_back)
        one_microbatch = gathering[:, :1] + (passes - deferred).sum((1, 2))[:, None] + ending[:, :1]
        first_pass = self._context.structure.first_passes(variants[0].schedule) * cost.forward.sum(-1)
        return np.maximum(by_submesh, one_microbatch) + first_pass

    @cached_method
    def _first_blocks_sums(self, config: SubmeshConfig, draft: int) -> float:
        return Cost(self._running_sums(config, self._drafts.of(config)[draft])[0][1, : self._terms]).early_sums

    @cached_method
    def _stages(self, schedule: Schedule) -> np.ndarray:
        """(submesh, chunk): the stage's number."""
        return np.array([schedule.stages_of(submesh) for submesh in range(schedule.submeshes)])

    def _stage_sums(self, candidate: Candidate, ways: np.ndarray) -> _StageSums:
        stages, levels = self._stages(candidate.schedule), len(self._context.levels)
        sums = np.empty((len(ways), *stages.shape, self._terms + 1 + levels))  # (way, submesh, chunk, column)
        prices = np.empty((levels, 1, len(stages)))
        for config, submeshes in candidate.runs:
            draft = self._drafts.of(config)[candidate.draft]
            running, own_prices = self._running_sums(config, draft)
            starts, stops, own = ways[:, stages[submeshes]], ways[:, stages[submeshes] + 1], sums[:, submeshes]
            np.subtract(running.take(stops, 0), running.take(starts, 0), out=own)
            for users, cost in self._drafts.shared(config, draft).items():
                own[np.searchsorted(users, stops) > np.searchsorted(users, starts), : self._terms] += cost.terms
            prices[:, 0, submeshes] = own_prices[:, None]
        sums = sums.transpose(3, 0, 1, 2)
        return _StageSums(sums[: self._terms], sums[self._terms : self._terms + 1], sums[self._terms + 1 :], prices)

    def _summed_tables(self, config: SubmeshConfig, draft: Draft) -> tuple[np.ndarray, np.ndarray]:
        """Over the blocks, with a column for each figure of `_StageSums`. And the prices."""
        blocks, levels = self._drafts.costs(config, draft), self._context.levels
        seconds = np.array([blocks.recompute_seconds(level) for level in levels])  # (level, block)
        kept_bytes = np.array([blocks.kept_bytes(level) for level in levels])
        prices = np.array([0.0, *_break_even_prices(seconds.sum(1), kept_bytes.sum(1))])
        relaxed = (seconds + prices[:, None, None] * kept_bytes).min(1)
        columns = np.vstack([blocks.terms, kept_bytes.min(0), relaxed]).T  # (block, column)
        running = np.zeros((len(columns) + 1, columns.shape[1]))
        columns.cumsum(0, out=running[1:])
        return running, prices

    def _sends_and_buffers(
        self, schedule: Schedule, shapes: tuple[tuple[int, int], ...], packed_ways: bytes
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each stage, how long its own sends hold it up for one microbatch, and its buffers' bytes."""
        ways = np.frombuffer(packed_ways, int).reshape(-1, schedule.stages + 1)
        sends, stages = self._context.request.sends(schedule), self._stages(schedule)
        least = np.min([self._cut_bytes(rows) / tp for tp, rows in shapes], axis=0)
        received, sent = (CutBytes(*least[:, ways[:, cuts]]) for cuts in (stages, stages + 1))
        seconds = sends.seconds(stages, received.values) + sends.seconds(stages + 1, sent.values)
        blocking = blocking_share(schedule, self._context.cluster.device.overlap)
        return blocking * seconds, sends.buffer_bytes(
            stages, received, sent, self._context.request.timeline(schedule).in_flight, 1
        )

    @cached_method
    def _cut_bytes(self, rows: int) -> np.ndarray:
        """Before each block: of all that crosses, and of what has a gradient."""
        sizes, needs = self._context.capture.sizes.with_rows(rows), self._context.graph.differentiable
        crossing = self._context.structure.crossing
        return np.array([[sum(map(sizes.bytes, kind)) for kind in (c, needs.intersection(c))] for c in crossing]).T


def _before(seconds: np.ndarray) -> np.ndarray:
    """For each submesh, the sum over the earlier ones."""
    return np.cumsum(seconds, 1) - seconds


def _step_seconds(schedule: Schedule, block_seconds: Sequence[np.ndarray]) -> float:
    """At least, if each block takes the least of its times."""
    busy = float(np.min(block_seconds, axis=0).sum())
    if schedule.chunks == 1 and not schedule.splits_backward:
        # The first microbatch must reach a stage, the stage must run them all, and the last must travel back.
        # Over all ways to cut, that is least when every stage gives the same figure.
        return busy / (1 - (1 - 1 / schedule.microbatches) ** schedule.stages)
    return busy * max(schedule.microbatches / schedule.submeshes, 1 / 2)


def _break_even_prices(seconds: np.ndarray, kept_bytes: np.ndarray) -> Iterator[float]:
    """The seconds per byte of going from each level of recomputation to the next."""
    for more_seconds, fewer_bytes in zip(np.diff(seconds), -np.diff(kept_bytes)):
        yield max(more_seconds, 0) / fewer_bytes if fewer_bytes > 0 else 0.0
