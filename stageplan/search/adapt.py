"""Fits a plan to another graph of its model, or to other sizes. Its cuts, meshes and placements stay as they are."""

import dataclasses
import itertools
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from stageplan.capture.capture import Capture
from stageplan.cost.parameters import ElementBytes
from stageplan.errors import PlanMismatch
from stageplan.ir.graph import BATCH_ROWS
from stageplan.plan.layout import Layout
from stageplan.plan.plan import Plan
from stageplan.search.context import SearchContext
from stageplan.search.inner.drafts import Drafts
from stageplan.search.outer.candidates import Candidate
from stageplan.search.outer.estimate import Estimator


def adapt(plan: Plan, capture: Capture, element_bytes: Mapping[str, ElementBytes]) -> Plan:
    """The plan with shardings for `capture` at its sizes. If none fits in memory, they are those that need least."""
    blocks = capture.outline.blocks(block.name for stage in plan.stages for block in stage.blocks)
    stage_of = {block.name: at for at, stage in enumerate(plan.stages) for block in stage.blocks}
    homes = [stage_of.get(block.name, 0) for block in blocks]
    if homes != sorted(homes):
        raise PlanMismatch("The model now runs its modules in another order than the plan's stages. Search again.")
    names = capture.graph.parameter_names
    for block, home in zip(blocks, homes):
        for name in (names[value] for value in block.inputs if value in names):
            if name not in plan.stages[home].parameters:
                raise PlanMismatch(
                    f"With these inputs the model uses {name} in stage {home}, which does not hold it. "
                    "Plan with a batch that takes the same path, or pin other cuts."
                )

    recompute = plan.layout.recompute if capture.graph.differentiable else "none"
    layout = Layout(recompute=recompute, split_weights=plan.layout.split_weights)
    context = SearchContext(
        capture, blocks, element_bytes, plan.cluster, layout, lambda tp: _placements(plan, tp), plan.subject.compile
    )
    schedule = plan.layout.timetable()
    dps, tps = zip(*((stage.dp, stage.tp) for stage in plan.stages[: schedule.submeshes]))
    outline = Candidate.of(dps, tps, capture.sizes(BATCH_ROWS), schedule)
    boundaries = (0, *itertools.accumulate(homes.count(stage) for stage in range(len(plan.stages))))
    candidate = dataclasses.replace(
        outline.with_zero(plan.layout.zero or 0, plan.layout.shard_group), boundaries=boundaries
    )
    for stage, edge in enumerate(boundaries):
        if candidate.reshapes_before(stage) and not context.can_change_shape(edge):
            raise PlanMismatch(
                f"With these inputs a value without a leading batch dimension enters stage {stage}, whose submesh has "
                "another shape than the one before. Pin one tp for all stages."
            )
    estimator, limit = Estimator(context), plan.cluster.usable_memory_bytes
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        drafts = Drafts(context, pool)
        ways = dict.fromkeys(zip(*(drafts.of(candidate.config_of(stage)) for stage in range(schedule.stages))))
        solved = min(
            filter(None, (estimator.price(candidate, way) for way in ways)),
            key=lambda priced: (max(priced.peak_memory_bytes, limit), priced.step_seconds),
        )
    stages = [
        new.model_copy(update={"parameters": old.parameters})
        for new, old in zip(estimator.plan_stages(solved), plan.stages)
    ]
    subject = plan.subject.model_copy(update={"graph_fingerprint": capture.fingerprint})
    return plan.model_copy(update={"stages": stages, "subject": subject, "step_seconds": solved.step_seconds})


def _placements(plan: Plan, tp: int) -> dict[str, int | None]:
    return {name: dim for stage in plan.stages if stage.tp == tp for name, dim in stage.parameters.items()}
