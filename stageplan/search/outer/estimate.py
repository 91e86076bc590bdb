"""Prices a candidate whose stages are sharded: chooses recomputation to fit, and simulates the schedule."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stageplan.cost.collectives import between_submeshes
from stageplan.cost.kernels import pass_seconds
from stageplan.cost.memory import StageCosts, fit
from stageplan.plan.plan import Alternative, Memory, Plan, Stage, Subject, Time
from stageplan.plan.timeline import exposed_seconds
from stageplan.search.context import SearchContext
from stageplan.search.inner.drafts import Draft
from stageplan.search.inner.stage import StageProblem, StageSpec
from stageplan.search.outer.candidates import Candidate


@dataclass(frozen=True)
class StageEstimate:
    """The fields that are not described here are as in a plan's `Stage`."""

    draft: Draft
    levels: Sequence[str]
    """Each block's recomputation."""
    forward_seconds: float
    backward_seconds: float
    weight_seconds: float
    send_seconds: float
    update_seconds: float
    opening_seconds: float
    time: tuple[float, ...]
    """The fields of a `Time`."""
    memory: Memory


@dataclass(frozen=True)
class Estimate:
    candidate: Candidate
    stages: Sequence[StageEstimate]
    step_seconds: float

    @functools.cached_property
    def peak_memory_bytes(self) -> int:
        return max(stage.memory.total for stage in self.stages[: len(self.candidate.configs)])

    def seconds_by_use(self) -> dict[str, float]:
        """Of a step on the average device."""
        busy = np.sum([stage.time for stage in self.stages], axis=0) / len(self.candidate.configs)
        return {**dict(zip(Time.model_fields, busy)), "idle": self.step_seconds - busy.sum()}


class Estimator:
    def __init__(self, context: SearchContext) -> None:
        self._context = context
        self._costs: dict[object, StageCosts | None] = {}
        self.problem = functools.cache(functools.partial(StageProblem, context))
        self._link = functools.cache(functools.partial(between_submeshes, context.cluster))
        self._fit = functools.cache(self._fit)  # type: ignore[method-assign]

    def costs(self, spec: StageSpec, draft: Draft) -> StageCosts | None:
        key = (self.key(spec), draft)
        if key not in self._costs:
            self._costs[key] = self.problem(spec).costs(draft.picks)
        return self._costs[key]

    def key(self, spec: StageSpec) -> object:
        """Equal for stages with the same problem."""
        marks = self._context.block_keys(spec.config.tp)[spec.blocks.start : spec.blocks.stop]
        return marks, spec.config, spec.reshapes

    def price(self, candidate: Candidate, drafts: Sequence[Draft]) -> Estimate | None:
        """With a draft for each stage. It may not fit. None if a value cannot be converted to cross a cut."""
        schedule = candidate.schedule
        stages: dict[int, StageEstimate] = {}
        for submesh in range(schedule.submeshes):
            own = self.submesh(candidate, submesh, [drafts[stage] for stage in schedule.stages_of(submesh)])
            if own is None:
                return None
            stages.update(zip(schedule.stages_of(submesh), own))
        ordered = [stages[stage] for stage in range(schedule.stages)]
        seconds = self._context.timeline(schedule).simulate(ordered, self._context.cluster.device.overlap)
        return Estimate(candidate, ordered, seconds)

    def submesh(self, candidate: Candidate, submesh: int, drafts: Sequence[Draft]) -> list[StageEstimate] | None:
        context, schedule, numbers = self._context, candidate.schedule, candidate.schedule.stages_of(submesh)
        costs = [each for at, draft in zip(numbers, drafts) if (each := self.costs(candidate.spec(at), draft))]
        if len(costs) < len(numbers):
            return None
        # The engine allocates the receive buffers of all microbatches at once. All but 1F1B also hold on to what they
        # have sent, until the step ends; a microbatch's output is counted with its activations.
        each_bytes = sum(stage.received_bytes + stage.sent_gradient_bytes for stage in costs)
        if schedule.name != "1f1b":
            for at, stage in zip(numbers, costs):
                each_bytes += stage.received_gradient_bytes * (at - 1 not in numbers and schedule.name != "gpipe")
                each_bytes += stage.sent_bytes * (at + 1 not in numbers and schedule.name != "gpipe")
        batch_bytes = context.batch_bytes(candidate.configs[submesh].rows, schedule.microbatches)
        defers = candidate.defers(submesh, context.compiled)
        moments = context.timeline(schedule).moments[submesh]
        places, memory = self._fit(
            tuple(costs), moments.tobytes(), schedule.microbatches * each_bytes + batch_bytes, defers
        )
        return [self._stage(candidate, *each, defers, memory) for each in zip(numbers, drafts, costs, places)]

    def _fit(
        self, costs: tuple[StageCosts, ...], moments: bytes, buffer_bytes: int, defers: bool
    ) -> tuple[list[np.ndarray], Memory]:
        context = self._context
        # On a GPU Adam takes the roots of all its second moments at once. On a CPU it goes one parameter at a time.
        if context.cluster.device.host_microseconds:
            update_bytes = 2 * max(stage.largest_parameter_bytes for stage in costs)
        else:
            update_bytes = sum(stage.total.gradients for stage in costs)
        table = np.frombuffer(moments, int).reshape(-1, 3 * len(costs) + 1)
        return fit(
            costs, table, context.levels, buffer_bytes, update_bytes, defers, context.cluster.usable_memory_bytes
        )

    def _stage(
        self,
        candidate: Candidate,
        number: int,
        draft: Draft,
        costs: StageCosts,
        places: np.ndarray,
        defers: bool,
        memory: Memory,
    ) -> StageEstimate:
        context, schedule, cost = self._context, candidate.schedule, costs.total
        device, levels = context.cluster.device, [context.levels[place] for place in places.tolist()]
        seconds = costs.recompute_seconds
        recompute = sum(seconds[level][at] for at, level in enumerate(levels))
        weight = defers * sum(each for each, level in zip(costs.blocks.weight.tolist(), levels) if level == "none")
        around = pass_seconds(device)
        forward, backward = cost.forward + around, cost.backward + recompute + around
        exposed = exposed_seconds(cost.traffic, forward + backward, device.overlap)
        in_forward = 1 / 3 if candidate.config_of(number).zero == 3 else 0  # one of ZeRO-3's three collectives
        opening = exposed_seconds(cost.first_gather, forward, device.overlap)
        closing = (
            exposed_seconds(cost.early_sums, backward, device.overlap)
            if number == 0 and not defers
            else cost.early_sums
        )
        homes = schedule.submesh_of(max(number - 1, 0)), schedule.submesh_of(number)
        send = self._link(schedule.submeshes, *homes).send_seconds(costs.received_bytes) * (homes[0] != homes[1])
        count, once = schedule.microbatches, opening + closing + cost.late_sums
        computation = count * (forward + backward - recompute - cost.model_axis)
        return StageEstimate(
            draft,
            levels,
            forward_seconds=float(forward + exposed * in_forward),
            backward_seconds=float(backward + exposed * (1 - in_forward)),
            weight_seconds=float(weight),
            send_seconds=send,
            update_seconds=float(once + cost.update),
            opening_seconds=float(opening),
            time=(computation, count * recompute, count * cost.model_axis, count * exposed + once, cost.update),
            memory=memory,
        )

    def plan(self, estimate: Estimate, subject: Subject, proven_best: bool, alternatives: list[Alternative]) -> Plan:
        pinned, layout = self._context.layout, estimate.candidate.layout(self._context)
        levels = {level for stage in estimate.stages for level in stage.levels}
        return Plan(
            layout=dataclasses.replace(
                layout,
                recompute=levels.pop() if len(levels) == 1 else None,
                cuts=layout.cuts if pinned.cuts is None else pinned.cuts,
                shard=pinned.shard,
                split_weights=pinned.split_weights,
            ),
            step_seconds=estimate.step_seconds,
            proven_best=proven_best,
            cluster=self._context.cluster,
            subject=subject,
            stages=self.plan_stages(estimate),
            alternatives=alternatives,
        )

    def plan_stages(self, estimate: Estimate) -> list[Stage]:
        candidate, stages = estimate.candidate, []
        for number, stage in enumerate(estimate.stages):
            problem, config = self.problem(candidate.spec(number)), candidate.config_of(number)
            answer, width = problem.answer(stage.draft.picks), config.dp * config.tp
            first = candidate.schedule.submesh_of(number) * width
            stages.append(
                Stage(
                    ranks=list(range(first, first + width)),
                    dp=config.dp,
                    tp=config.tp,
                    parameters=dict(problem.placements(answer)),
                    blocks=problem.blocks(stage.levels),
                    shardings=problem.shardings(answer),
                    received=problem.received(),
                    time=Time(**dict(zip(Time.model_fields, stage.time))),
                    memory=stage.memory,
                    **{name: value for name, value in vars(stage).items() if name.endswith("_seconds")},
                )
            )
        return stages
