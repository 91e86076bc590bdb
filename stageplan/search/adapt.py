"""Fits a plan to another graph of its model, or to other sizes. Its cuts, meshes and placements stay as they are."""

import itertools
from collections.abc import Mapping, Sequence

from stageplan.capture.capture import Capture
from stageplan.cost.parameters import ElementBytes
from stageplan.errors import PlanMismatch
from stageplan.ir import Block
from stageplan.plan.layout import Layout
from stageplan.plan.plan import Plan
from stageplan.search.context import SearchContext
from stageplan.search.inner.drafts import Drafts
from stageplan.search.outer.candidates import Boundaries
from stageplan.search.outer.estimate import Estimator
from stageplan.search.outer.to_plan import to_stages
from stageplan.search.shared import SearchRequest


def adapt(plan: Plan, capture: Capture, element_bytes: Mapping[str, ElementBytes], first: Capture) -> Plan:
    """The plan with shardings for `capture` at its sizes. If none fits in memory, they are those that need least.

    The model's `first` graph keeps the plan's kernels. It is not the plan's own if a fused projection stays in order.
    """
    blocks = capture.block_starts.blocks(block.name for stage in plan.stages for block in stage.blocks)
    boundaries = _boundaries(plan, capture, blocks)
    recompute = plan.layout.recompute if capture.graph.differentiable else "none"
    pins = Layout(recompute=recompute, offload=plan.layout.offload, split_weights=plan.layout.split_weights)

    def placements(tp: int) -> dict[str, int | None]:
        return {name: dim for stage in plan.stages if stage.tp == tp for name, dim in stage.parameters.items()}

    variants = plan.variants if capture.unsplit.whole_batch is first.whole_batch else None
    request = SearchRequest(plan.cluster, pins, placements, element_bytes, plan.subject.compile, variants=variants)
    context = SearchContext.of(request, capture, blocks)
    for number, (before, stage) in enumerate(itertools.pairwise(plan.stages), 1):
        if before.tp != stage.tp and not context.structure.can_change_shape(boundaries[number]):
            raise PlanMismatch(
                f"With these inputs a value without a leading batch dimension enters stage {number}, whose submesh has "
                "another shape than the one before. Pin one tp for all stages."
            )
    estimator = Estimator(context, Drafts(context).of)
    best = estimator.best_for(plan.layout, boundaries, plan.table)
    solved = zip(to_stages(estimator, best), plan.stages)
    stages = [new.model_copy(update={"parameters": old.parameters}) for new, old in solved]
    subject = plan.subject.model_copy(update={"graph_fingerprint": capture.fingerprint})
    return plan.model_copy(update={"stages": stages, "subject": subject, "step_seconds": best.step_seconds})


def _boundaries(plan: Plan, capture: Capture, blocks: Sequence[Block]) -> Boundaries:
    """Where the plan's cuts fall among another graph's blocks."""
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
    return 0, *itertools.accumulate(homes.count(stage) for stage in range(len(plan.stages)))
