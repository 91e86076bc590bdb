"""Estimates a candidate's step: chooses each block's recomputation to fit, and simulates the schedule."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from stageplan.caching import cached_method
from stageplan.cost.cost import Cost
from stageplan.cost.memory import Recomputation, StageCosts, fit
from stageplan.cost.offload import PINNED_AT_MOST, host_of
from stageplan.cost.pricing import pass_seconds
from stageplan.ir.values import BATCH_ROWS
from stageplan.plan.layout import Layout
from stageplan.plan.schedule import Schedule
from stageplan.plan.stage import Memory, StageSeconds, Time
from stageplan.plan.table import Table
from stageplan.plan.timeline import Moments, exposed_beyond, exposed_seconds
from stageplan.search.context import SearchContext, SubmeshConfig
from stageplan.search.inner.drafts import Draft
from stageplan.search.inner.stage import StageProblem, StageSpec
from stageplan.search.outer.candidates import Boundaries, Candidate
from stageplan.search.outer.communicators import nccl_bytes, needed_bytes, tensor_limit_bytes
from stageplan.search.outer.custom.list_scheduling import Load

BEYOND_THE_HOST = 2**60
"""The `needed_bytes` of what no device is large enough for, since it offloads more than the host has room for."""
_WHOLE_COPIES = 5  # the weight, its gradient, and what an update makes of that
_OUTPUT_COPIES = 3
"""The user's loss is not known. A cross-entropy of a call's outputs has those, their logarithms and a gradient."""


@dataclass(frozen=True)
class StageEstimate:
    """`seconds`, `time` and `memory` are as in a plan's `Stage`."""

    draft: Draft
    levels: Sequence[str]
    """Each block's recomputation."""
    seconds: StageSeconds
    time: Time
    unseen_traffic: float
    """The seconds of a step's transfers that are not in `time`: the sends, and what computation is taken to hide."""
    memory: Memory
    host_bytes: int
    nccl_bytes: int
    needed_bytes: int
    """The usable memory that its submesh needs: `memory`, or more where NCCL takes some of it."""
    load: Load
    room_bytes: float
    """What its submesh has for microbatches in flight."""


@dataclass(frozen=True)
class Estimate:
    candidate: Candidate
    stages: Sequence[StageEstimate]
    simulate: Callable[[], float]

    @functools.cached_property
    def step_seconds(self) -> float:
        """It is slow to work out, and of no use for one that does not fit."""
        return self.simulate()

    @functools.cached_property
    def peak_memory_bytes(self) -> int:
        return max(stage.memory.total for stage in self.stages[: len(self.candidate.configs)])

    @functools.cached_property
    def needed_bytes(self) -> int:
        return max(stage.needed_bytes for stage in self.stages[: len(self.candidate.configs)])

    @functools.cached_property
    def unseen_traffic_seconds(self) -> float:
        """On the average device."""
        return sum(stage.unseen_traffic for stage in self.stages) / len(self.candidate.configs)

    @functools.cached_property
    def seconds_by_use(self) -> dict[str, float]:
        """Of a step on the average device."""
        submeshes = len(self.candidate.configs)
        busy = {use: sum(getattr(stage.time, use) for stage in self.stages) / submeshes for use in Time.model_fields}
        return busy | {"idle": self.step_seconds - sum(busy.values())}


class Estimator:
    def __init__(self, context: SearchContext, drafts_of: Callable[[SubmeshConfig], Sequence[Draft]]) -> None:
        self.context, self._drafts_of = context, drafts_of
        self._costs: dict[object, StageCosts | None] = {}

    @cached_method
    def problem(self, spec: StageSpec) -> StageProblem:
        return StageProblem(self.context, spec)

    def on_slower_network(self, estimate: Estimate) -> Estimate:
        return self._repriced(estimate, self._with_slower_network)

    def compiled(self, estimate: Estimate) -> Estimate:
        return self._repriced(estimate, Estimator(self.context.repriced(self.context.cluster, True), self._drafts_of))

    @functools.cached_property
    def _with_slower_network(self) -> "Estimator":
        context = self.context
        return Estimator(
            context.repriced(context.cluster.with_slower_network(), context.request.compiled), self._drafts_of
        )

    @staticmethod
    def _repriced(estimate: Estimate, other: "Estimator") -> Estimate:
        found = other.estimate(estimate.candidate, [stage.draft for stage in estimate.stages])
        assert found, "the same conversions exist"
        return found

    def best_for(self, layout: Layout, boundaries: Boundaries, table: Table | None = None) -> Estimate:
        """Where a plan's `layout` leaves only the draft to choose. If none fits, it is the one that needs least."""
        candidate = Candidate.of_layout(layout, self.context.capture.sizes(BATCH_ROWS), boundaries, table)
        return min(filter(None, map(self.estimate, self.with_each_draft(candidate))), key=self.rank)

    def with_each_draft(self, candidate: Candidate) -> Iterator[Candidate]:
        """Drafts that equal an earlier one on all of the candidate's submeshes are left out."""
        drafts = list(zip(*map(self._drafts_of, candidate.distinct)))
        return (candidate.with_draft(drafts.index(each)) for each in dict.fromkeys(drafts))

    def rank(self, estimate: Estimate) -> tuple[float, float]:
        """Less is better: fitting comes before speed."""
        return max(estimate.needed_bytes, self.context.cluster.usable_memory_bytes), estimate.step_seconds

    def estimate(self, candidate: Candidate, drafts: Sequence[Draft] = (), fits: bool = True) -> Estimate | None:
        """Under the candidate's draft, or one for each stage. None if a value cannot be converted to cross a cut.

        Unless it `fits`, nothing is recomputed for the sake of memory.
        """
        schedule = candidate.schedule
        if not drafts:
            by_submesh = [self._drafts_of(config)[candidate.draft] for config in candidate.configs]
            drafts = [by_submesh[schedule.submesh_of(stage)] for stage in range(schedule.stages)]
        stages: dict[int, StageEstimate] = {}
        for submesh in range(schedule.submeshes):
            own = self.submesh(candidate, submesh, [drafts[stage] for stage in schedule.stages_of(submesh)], fits)
            if own is None:
                return None
            stages.update(zip(schedule.stages_of(submesh), own))
        ordered = [stages[stage] for stage in range(schedule.stages)]
        simulate = functools.partial(self._step_seconds, schedule, [each.seconds for each in ordered])
        return Estimate(candidate, ordered, simulate)

    def _step_seconds(self, schedule: Schedule, ordered: Sequence[StageSeconds]) -> float:
        seconds = self.context.request.timeline(schedule).simulate(ordered, self.context.cluster.device.overlap)
        if count := self.context.structure.first_passes(schedule):  # in rounds, which the slowest submesh paces
            each = [stage.forward_seconds + stage.send_seconds for stage in ordered]
            slowest = max(sum(each[at] for at in schedule.stages_of(submesh)) for submesh in range(schedule.submeshes))
            seconds += (count - 1) * slowest + sum(each)
        if own_bytes := self.context.structure.own_output_bytes:  # from the last submesh to the others, and back
            sends = self.context.request.sends(schedule)
            seconds += 2 * sum(float(sends.seconds(cut, own_bytes)) for cut in range(1, schedule.submeshes))
        return seconds

    def submesh(
        self, candidate: Candidate, submesh: int, drafts: Sequence[Draft], fits: bool = True
    ) -> list[StageEstimate] | None:
        """One for each of its stages, or None as for `estimate`."""
        context, schedule = self.context, candidate.schedule
        numbers, sends = schedule.stages_of(submesh), context.request.sends(schedule)
        costs = tuple(filter(None, map(self._stage_costs, map(candidate.spec, numbers), drafts)))
        if len(costs) < len(numbers):
            return None
        buffer_bytes = context.structure.batch_bytes(candidate.configs[submesh].rows * schedule.microbatches)
        timeline = context.request.timeline(schedule)
        for number, own in zip(numbers, costs):
            buffer_bytes += int(sends.buffer_bytes(number, own.received, own.sent, *timeline.buffers[number]))
        buffer_bytes += context.structure.tail_bytes if schedule.stages - 1 in numbers else 0
        buffer_bytes += context.structure.own_output_bytes * (_OUTPUT_COPIES if context.graph.differentiable else 1)
        nccl = nccl_bytes(context, candidate, submesh, any(each.has_all_to_all for each in costs))
        moments = timeline.moments[submesh]
        defers = candidate.defers(submesh, context.request.compiled)
        limit_bytes = tensor_limit_bytes(context.cluster, nccl)
        chosen, memory = self._fit(costs, moments, buffer_bytes, defers, limit_bytes if fits else math.inf)
        input_bytes = [float(sends.buffer_bytes(at, own.received, own.sent, 1, 0)) for at, own in zip(numbers, costs)]
        room_bytes = limit_bytes - sum(own.total.resident for own in costs) - max(own.backward_bytes for own in chosen)
        room_bytes += moments.most_in_flight @ input_bytes - buffer_bytes
        host_bytes, has_room = self._on_host(costs, moments)
        needed = needed_bytes(context.cluster, memory.total, nccl) if has_room else BEYOND_THE_HOST + host_bytes
        stages, zero = [], candidate.configs[submesh].zero
        for number, draft, own, recomputation, size in zip(numbers, drafts, costs, chosen, input_bytes):
            send = sends.seconds(number, own.received.values)
            seconds, time, unseen = self._times(schedule, zero, own, recomputation, send, number == 0, defers)
            load = Load(recomputation.kept_bytes + size, recomputation.deferred_bytes)
            stages.append(
                StageEstimate(
                    draft,
                    recomputation.levels,
                    seconds,
                    time,
                    unseen,
                    memory,
                    host_bytes,
                    nccl,
                    needed,
                    load,
                    room_bytes,
                )
            )
        return stages

    def _on_host(self, costs: Sequence[StageCosts], moments: Moments) -> tuple[int, bool]:
        """What one device offloads, and whether that is within its share of the host."""
        cluster = self.context.cluster
        if self.context.layout.offload in (None, "none") or not (host := host_of(cluster)):
            return 0, True
        activation_bytes = (moments.in_flight @ [own.total.offloaded for own in costs]).max()
        host_bytes = math.ceil(sum(own.total.on_host for own in costs) + PINNED_AT_MOST * activation_bytes)
        return host_bytes, host_bytes * cluster.devices_per_node <= host.usable_bytes

    def key(self, spec: StageSpec) -> object:
        """Equal for stages with the same problem."""
        blocks = self.context.space.block_keys(spec.config.tp)[spec.blocks.start : spec.blocks.stop]
        return blocks, spec.config, spec.reshapes

    def _stage_costs(self, spec: StageSpec, draft: Draft) -> StageCosts | None:
        key = (self.key(spec), draft)
        if key not in self._costs:
            self._costs[key] = self.problem(spec).costs(draft.picks)
        return self._costs[key]

    @cached_method
    def _fit(
        self, costs: tuple[StageCosts, ...], moments: Moments, buffer_bytes: int, defers: bool, limit_bytes: float
    ) -> tuple[list[Recomputation], Memory]:
        update_bytes = max(self._update_bytes(costs), self.context.request.generation_bytes)
        return fit(costs, moments, self.context.levels, buffer_bytes, update_bytes, defers, limit_bytes)

    def _update_bytes(self, costs: Sequence[StageCosts]) -> float:
        """On a GPU Adam takes the roots of all its second moments at once. All else goes one parameter at a time."""
        kind, whole_bytes = self.context.structure.optimizer
        if kind.updates_whole:
            return _WHOLE_COPIES * whole_bytes
        if self.context.cluster.device.host_microseconds or kind.moment_bytes:
            return 2 * max(stage.largest_parameter_bytes for stage in costs)
        return sum(stage.total.gradients for stage in costs)

    @cached_method
    def _times(
        self,
        schedule: Schedule,
        zero: int,
        costs: StageCosts,
        recomputation: Recomputation,
        send: float,
        is_first: bool,
        defers: bool,
    ) -> tuple[StageSeconds, Time, float]:
        """A stage's `seconds`, `time` and `unseen_traffic`. `send` is the seconds of the cut before it."""
        context, cost, device = self.context, costs.total, self.context.cluster.device
        forward = cost.forward + pass_seconds(device)
        backward = cost.backward + recomputation.seconds + pass_seconds(device)
        accumulating = cost.accumulating * (1 - 1 / schedule.microbatches / context.request.steps_per_update)
        backward += accumulating + (recomputation.uncovered_seconds if defers else 0)

        exposed = exposed_seconds(cost.traffic, forward + backward, device.overlap)
        in_forward = 1 / 3 if zero == 3 else 0  # one of ZeRO-3's three collectives
        in_forward = in_forward if context.graph.differentiable else 1
        # Nothing runs before the first block's weights have come, or after its gradients are complete.
        edge = costs.edge if is_first else Cost()
        hidden_edge = edge.traffic * (1 - exposed / cost.traffic) if cost.traffic else 0
        first_gather = exposed_beyond(edge.first_gather, cost.first_gather, forward, device.overlap)
        first_gather += hidden_edge * in_forward
        early_sums = cost.early_sums + hidden_edge * max(1 - 2 * in_forward, 0)
        if is_first and not defers:
            early_sums += exposed_beyond(edge.early_sums, cost.early_sums, backward, device.overlap) - cost.early_sums
        once = first_gather + early_sums + cost.late_sums

        send += device.jitter * (forward + backward) / 2 if send else 0
        seconds = StageSeconds(
            forward_seconds=forward + exposed * in_forward,
            backward_seconds=backward + exposed * (1 - in_forward),
            weight_seconds=recomputation.deferrable_seconds if defers else 0.0,
            send_seconds=send,
            update_seconds=once + cost.update,
            opening_seconds=first_gather,
        )
        count = schedule.microbatches
        on_axes = (
            cost.model_axis + cost.context_axis + cost.expert_axis + cost.data_axis + cost.offloading + accumulating
        )
        time = Time(
            computation=count * (forward + backward - recomputation.seconds - on_axes),
            recomputation=count * recomputation.seconds,
            model_axis=count * cost.model_axis,
            data_axis=count * (exposed + cost.data_axis) + once,
            context_axis=count * cost.context_axis,
            expert_axis=count * cost.expert_axis,
            offloading=count * (cost.offloading + accumulating),
            optimizer=cost.update,
            first_pass=context.structure.first_passes(schedule) * seconds.forward_seconds,
        )
        hidden = count * (cost.traffic - exposed) + cost.first_gather + cost.early_sums - first_gather - early_sums
        return seconds, time, float(hidden + 2 * count * send)
