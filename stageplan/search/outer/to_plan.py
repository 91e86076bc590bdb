"""Writes an estimate down as a `Plan`, which names modules and parameters, and holds no graph."""

import dataclasses
from collections.abc import Sequence

from stageplan.cost.workload import workload_of
from stageplan.plan.plan import Alternative, Plan, Stage, Subject
from stageplan.search.outer.estimate import Estimate, Estimator


def to_plan(
    estimator: Estimator,
    estimate: Estimate,
    subject: Subject,
    proven_best: bool = True,
    alternatives: Sequence[Alternative] = (),
) -> Plan:
    context = estimator.context
    pinned, layout = context.layout, estimate.candidate.layout(context)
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
        cluster=context.cluster,
        is_for_preset=context.cluster == context.cluster.as_preset(),
        subject=subject.model_copy(update={"graph_fingerprint": context.capture.fingerprint}),
        stages=to_stages(estimator, estimate),
        alternatives=list(alternatives),
        work=workload_of(context.capture, context.blocks, context.cluster.device, context.structure.profiles),
    )


def to_stages(estimator: Estimator, estimate: Estimate) -> list[Stage]:
    candidate, stages = estimate.candidate, []
    for number, stage in enumerate(estimate.stages):
        problem, config = estimator.problem(candidate.spec(number)), candidate.config_of(number)
        width = config.dp * config.tp
        first = candidate.schedule.submesh_of(number) * width
        stages.append(
            Stage(
                ranks=list(range(first, first + width)),
                dp=config.dp // config.cp,
                cp=config.cp,
                ep=config.ep,
                tp=config.tp,
                time=stage.time,
                memory=stage.memory,
                **stage.seconds.model_dump(),
                **problem.plan_fields(stage.draft.picks, stage.levels),
            )
        )
    return stages
