"""Writes an estimate down as a `Plan`, which names modules and parameters, and holds no graph."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence

from stageplan.cost.pricing import price
from stageplan.cost.workload import workload_of
from stageplan.ir import Operator, Trait
from stageplan.ir.values import BATCH_ROWS, symbols_in
from stageplan.ir.work import Site
from stageplan.plan.plan import Alternative, EagerRegion, Plan, Subject
from stageplan.plan.stage import Stage
from stageplan.search.context import SearchContext
from stageplan.search.outer.estimate import Estimate, Estimator

_HAS_KERNEL = "It has a kernel of its own, and is split by heads or channels"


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
    slowed = estimator.on_slower_network(estimate) if context.cluster.assumes_network else None
    return Plan(
        layout=dataclasses.replace(
            layout,
            recompute=levels.pop() if len(levels) == 1 else None,
            cuts=layout.cuts if pinned.cuts is None else pinned.cuts,
            shard=pinned.shard,
            split_weights=pinned.split_weights,
        ),
        step_seconds=estimate.step_seconds,
        slow_network_step_seconds=slowed.step_seconds if slowed else None,
        compiled_step_seconds=_compiled_seconds(estimator, estimate),
        table=estimate.candidate.schedule.table,
        proven_best=proven_best,
        cluster=context.cluster,
        is_for_preset=context.cluster == context.cluster.as_preset(),
        subject=subject.model_copy(update={"graph_fingerprint": context.capture.fingerprint}),
        stages=to_stages(estimator, estimate),
        alternatives=list(alternatives),
        work=workload_of(context.capture, context.blocks, context.cluster.device, context.structure.profiles),
        eager=[
            *(_eager_region(context, call, estimate) for call in context.capture.eager_calls),
            *_scans(context, estimate),
        ],
    )


def _compiled_seconds(estimator: Estimator, estimate: Estimate) -> float | None:
    """What fusion gains on a CPU depends on its caches, which the cost model does not know."""
    cluster = estimator.context.cluster
    if estimator.context.request.compiled or cluster.device.kind == "cpu":
        return None
    compiled = estimator.compiled(estimate)
    return compiled.step_seconds if compiled.needed_bytes <= cluster.usable_memory_bytes else None


def _eager_region(context: SearchContext, call: Operator, estimate: Estimate) -> EagerRegion:
    """The ranks that share a piece all run it, and so do all of a submesh if it needs the whole batch."""
    costs, config = context.operator_costs(1, context.capture.sizes(BATCH_ROWS)), estimate.candidate.configs[0]
    cost = price(call.target.work(Site(call, costs.sizes, {}, call.args)), costs.device, costs.axes, False, call)
    is_joined = BATCH_ROWS in symbols_in([value.shape for value in call.inputs])
    on_whole_batch = is_joined or call not in context.graph.positions
    copies = config.tp * (config.dp if on_whole_batch else config.cp)
    copies = config.cp if call.target.has_rule and not on_whole_batch else copies
    invocation = call.target.invocation
    return EagerRegion(
        name=invocation.callee.title,
        reason=call.target.reason,
        share=min(copies * (cost.forward + cost.backward) / context.cluster.devices / estimate.step_seconds, 1),
        traced_child=call.target.trunk_path,
        on_whole_batch=on_whole_batch,
    )


def _scans(context: SearchContext, estimate: Estimate) -> Iterator[EagerRegion]:
    """One for each kernel. Their shares take the heads to be split."""
    costs, seconds = context.operator_costs(1, context.capture.sizes(BATCH_ROWS)), defaultdict[str, float](float)
    for call in (operator for operator in context.graph.operators if operator.is_a(Trait.SCAN)):
        shapes = {name: costs.sizes.shape(value) for name, value in call.operands}
        work = call.target.work(Site(call, costs.sizes, shapes, call.args, on_cpu=costs.device.kind == "cpu"))
        cost = price(work, costs.device, costs.axes, False, call)
        seconds[call.name] += cost.forward + cost.backward
    for name, own in seconds.items():
        share = min(own * costs.sizes.context_ranks / context.cluster.devices / estimate.step_seconds, 1)
        yield EagerRegion(name=name, reason=_HAS_KERNEL, share=share, traced_child=None, on_whole_batch=False)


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
                host_bytes=stage.host_bytes,
                **stage.seconds.model_dump(),
                **problem.plan_fields(stage.draft.picks, stage.levels),
            )
        )
    return stages
