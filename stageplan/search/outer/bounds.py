"""Lower bounds on a candidate's time and memory, quick enough to take for thousands of candidates and cuts."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from stageplan.cost.collectives import SEND, between_submeshes
from stageplan.cost.cost import Cost
from stageplan.cost.kernels import pass_seconds
from stageplan.plan.schedule import SINGLE, ZERO_BUBBLE, Schedule
from stageplan.plan.timeline import blocking_share, exposed_seconds
from stageplan.search.context import SearchContext, SubmeshConfig
from stageplan.search.inner.drafts import Draft, Drafts
from stageplan.search.outer.candidates import Candidate


class Bound(NamedTuple):
    """Each has a row for each way to cut, and a column for each submesh."""

    seconds: np.ndarray
    """Until the step ends, as far as that depends on this submesh."""
    memory_bytes: np.ndarray
    stage_seconds: np.ndarray
    """Of one microbatch, with a column for each stage."""


class Bounds:
    def __init__(self, context: SearchContext, drafts: Drafts) -> None:
        self._context, self._drafts = context, drafts
        self._link = functools.cache(functools.partial(between_submeshes, context.cluster))
        for method in ("least_seconds", "_sums", "_cut_bytes", "_links"):
            setattr(self, method, functools.cache(getattr(self, method)))

    def least_seconds(self, tp: int, rows: int) -> np.ndarray:
        """For each block, what a microbatch takes if every operator has its best strategy and nothing is converted."""
        context = self._context
        costs = [context.operator_cost_graph(block, tp, rows).least for block in context.blocks]
        return np.array([cost.forward + cost.backward + cost.recompute_seconds(context.levels[0]) for cost in costs])

    def rough_seconds(self, candidate: Candidate) -> float:
        """A bound that needs no ILP and no cuts."""
        return _step_seconds(candidate.schedule, [self.least_seconds(s.tp, s.rows) for s in candidate.distinct])

    def drafted_seconds(self, candidate: Candidate) -> float:
        """The same under the best of the drafts, so with the conversions on the model axis."""
        each = [self._drafts.seconds(s.tp, s.rows, draft) for s in candidate.distinct for draft in self._drafts.of(s)]
        return _step_seconds(candidate.schedule, each)

    def _sums(self, config: SubmeshConfig, draft: Draft) -> tuple[np.ndarray, np.ndarray]:
        """Running sums over the blocks, and some prices of memory in seconds per byte.

        The columns are the currencies, the least that can be kept, and at each price the least of a block's
        recomputation plus what it then keeps.
        """
        table, levels = self._drafts.table(config, draft), self._context.levels
        blocks = Cost(*table.T)
        seconds, kept = (
            np.array([each(level) for level in levels]) for each in (blocks.recompute_seconds, blocks.kept_bytes)
        )
        prices = np.array([0.0, *_steps(seconds.sum(1), kept.sum(1))])
        estimate = (seconds + prices[:, None, None] * kept).min(1)
        rows = np.column_stack([table, kept.min(0), *estimate])
        return np.vstack([np.zeros(rows.shape[1]), rows.cumsum(0)]), prices

    def at(self, candidate: Candidate, boundaries: np.ndarray, more_bytes: Any = 0) -> Bound:
        """`boundaries` has a row for each way to cut. With `more_bytes` for each submesh, the result is an estimate."""
        context, schedule = self._context, candidate.schedule
        overlap, count = context.cluster.device.overlap, len(Cost._fields)
        stages = np.array([schedule.stages_of(submesh) for submesh in range(schedule.submeshes)])
        around = pass_seconds(context.cluster.device)
        in_flight = context.timeline(schedule).in_flight[stages]
        sums: Any = None
        for config in candidate.distinct:
            draft = self._drafts.of(config)[candidate.draft]
            running, own_prices = self._sums(config, draft)
            by_stage = np.diff(running[boundaries], axis=1)
            for users, cost in self._drafts.shared(config, draft).items():
                by_stage[np.diff(np.searchsorted(users, boundaries)) > 0, :count] += cost
            own = by_stage[:, stages].transpose(3, 0, 1, 2)  # currency, way, submesh, chunk
            if sums is None:
                sums, prices = own, np.repeat(own_prices[:, None, None], schedule.submeshes, 2)
            else:
                here = np.array([each == config for each in candidate.configs])
                sums[:, :, here], prices[:, 0, here] = own[:, :, here], own_prices[:, None]
        each, submesh = Cost(*sums[:count]), Cost(*sums[:count].sum(-1))

        resident = submesh.resident - (each.accumulated * (1 - context.timeline(schedule).has_begun[stages])).sum(-1)
        sending, buffer_bytes = self._at_cuts(candidate, boundaries, stages)
        resident += buffer_bytes + more_bytes
        room_bytes = context.cluster.usable_memory_bytes - resident
        most = in_flight.max(1)
        # Memory that is over the limit costs at least this much recomputation, whichever price is put on it.
        recompute = (((sums[count + 1 :] * in_flight).sum(-1) - prices * room_bytes) / most).max(0)
        busy = submesh.forward + submesh.backward + recompute + 2 * around * schedule.chunks
        each_microbatch = busy + exposed_seconds(submesh.traffic, busy, overlap) + sending
        defers = np.array([candidate.defers(at, context.compiled) for at in range(schedule.submeshes)])
        put_off = each.weight * defers[:, None]
        # The first microbatch must reach a submesh, and the last must travel back. Only put-off work can follow that.
        there, back = (np.cumsum(way[..., 0], 1) - way[..., 0] for way in (each.forward, each.backward - put_off))
        opening = exposed_seconds(each.first_gather, each.forward + around, overlap).sum(-1)
        ending = submesh.early_sums + submesh.late_sums + submesh.update
        ending[:, 0] -= each.early_sums[:, 0, 0] * overlap * ~defers[0]
        seconds = np.maximum(opening, opening[:, :1] + there) + schedule.microbatches * each_microbatch
        seconds += np.maximum(ending, back + ending[:, :1] - schedule.microbatches * put_off.sum(-1))
        through_every_stage = (each.forward + each.backward - put_off).sum((1, 2))[:, None]
        seconds = np.maximum(seconds, opening[:, :1] + through_every_stage + ending[:, :1])
        stage_seconds = np.empty((len(boundaries), schedule.stages))
        stage_seconds[:, stages] = each.forward + each.backward
        return Bound(seconds, resident + (sums[count] * in_flight).sum(-1), stage_seconds)

    def _at_cuts(
        self, candidate: Candidate, boundaries: np.ndarray, stages: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each submesh, how long its own sends hold it up for one microbatch, and its receive buffers' bytes."""
        schedule = candidate.schedule
        latencies, seconds_per_byte, is_held = self._links(schedule)
        least = np.min([self._cut_bytes(s.rows) / s.tp for s in candidate.distinct], axis=0)
        values, gradients = least[:, boundaries]
        sends = latencies + seconds_per_byte * values
        # A stage has buffers for its inputs and its outputs' gradients, and may hold on to what it sends.
        before, after = values + is_held * gradients, gradients + is_held * values
        seconds, each_bytes = sends[:, :-1] + sends[:, 1:], before[:, :-1] + after[:, 1:]
        return seconds[:, stages].sum(-1), schedule.microbatches * each_bytes[:, stages].sum(-1)

    def _cut_bytes(self, rows: int) -> np.ndarray:
        """Before each block: of all that crosses, and of what has a gradient."""
        sizes, needs = self._context.capture.sizes.with_rows(rows), self._context.graph.differentiable
        crossing = self._context.crossing
        return np.array([[sum(map(sizes.bytes, kind)) for kind in (c, needs.intersection(c))] for c in crossing]).T

    def _links(self, schedule: Schedule) -> np.ndarray:
        """For each edge: the sender's wait in seconds and in seconds per byte, and whether it keeps what it sent."""
        cluster, links = self._context.cluster, np.zeros((3, schedule.stages + 1))
        blocking = blocking_share(schedule, cluster.device.overlap)
        for stage in range(1, schedule.stages):
            if (before := schedule.submesh_of(stage - 1)) != (home := schedule.submesh_of(stage)):
                latency, rate = self._link(schedule.submeshes, before, home).links[SEND]
                links[:, stage] = blocking * latency, blocking / rate, schedule.name not in SINGLE
        return links


def _step_seconds(schedule: Schedule, block_seconds: Sequence[np.ndarray]) -> float:
    """At least, if each block takes the least of its times."""
    busy = float(np.min(block_seconds, axis=0).sum())
    if schedule.chunks == 1 and schedule.name not in ZERO_BUBBLE:
        # The first microbatch must reach a stage, the stage must run them all, and the last must travel back.
        # Over all ways to cut, that is least when every stage gives the same figure.
        return busy / (1 - (1 - 1 / schedule.microbatches) ** schedule.stages)
    return busy * max(schedule.microbatches / schedule.submeshes, 1 / 2)


def _steps(seconds: np.ndarray, kept_bytes: np.ndarray) -> Iterator[float]:
    """The seconds per byte of going from each level of recomputation to the next."""
    for more_seconds, fewer_bytes in zip(np.diff(seconds), -np.diff(kept_bytes)):
        yield max(more_seconds, 0) / fewer_bytes if fewer_bytes > 0 else 0.0
