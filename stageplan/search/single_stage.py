"""Plans one stage on a given mesh, with bounds on the share of the parameters' bytes that a device holds."""

import math
from collections.abc import Iterable

from stageplan.ir import Value
from stageplan.ir.values import BATCH_ROWS
from stageplan.plan.layout import Layout
from stageplan.plan.plan import Plan, Subject
from stageplan.search.context import SearchContext, SubmeshConfig
from stageplan.search.inner.drafts import Draft
from stageplan.search.inner.ilp import fastest_with_parameter_bytes
from stageplan.search.inner.stage import StageProblem, StageSpec
from stageplan.search.outer.estimate import Estimator
from stageplan.search.outer.to_plan import to_plan
from stageplan.sharding.types import ShardRange

MOST_UNEVENNESS = 1e-3
"""An uneven split, as of most vocabularies, may give the fullest rank this much more than its share."""


def plan_single_stage(context: SearchContext, subject: Subject, tp: int, low: float, high: float) -> Plan | None:
    """The ILP shards the model axis, under what `high` leaves once the data axis has done its part."""
    dp, blocks = context.cluster.devices // tp, len(context.blocks)
    rows = math.ceil(context.capture.sizes(BATCH_ROWS) / dp)
    stage = StageProblem(context, StageSpec(range(blocks), SubmeshConfig(dp, tp, rows)))

    def whole_bytes(values: Iterable[Value]) -> int:
        names = context.graph.parameter_names
        return sum(math.prod(value.shape) * context.request.element_bytes[names[value]].stored for value in values)

    def split_bytes(value: Value) -> list[int]:
        """On the fullest rank, for each dimension that can be split."""
        whole, sizes = whole_bytes([value]), [n for n in value.shape if ShardRange.of(n, tp, tp - 1).size]
        return [whole // size * ShardRange.of(size, tp, 0).size for size in sizes] or [whole]

    used, unused = whole_bytes(context.structure.users), sum(map(whole_bytes, context.structure.unused))
    # Splitting every parameter is as far as it goes.
    splits = list(map(split_bytes, context.structure.users))
    least = min(sum(map(max, splits)), sum(map(min, splits)) * (1 + MOST_UNEVENNESS))
    answer = fastest_with_parameter_bytes(stage.problem, unused + low * used, unused + max(high * dp * used, least))
    if answer is None:
        return None
    draft = Draft(stage.picks(answer))
    costs = stage.costs(draft.picks)
    is_sharded = dp > 1 and costs and costs.total.parameters > high * used
    layout = Layout(pp=1, dp=dp, tp=tp, microbatches=1, schedule="1f1b", chunks=1, zero=3 if is_sharded else 0)
    estimator = Estimator(context, lambda _: [draft])
    return to_plan(estimator, estimator.best_for(layout, (0, blocks)), subject)
