"""A plan as one HTML page with inline SVG. The templates escape every name."""

import math
from collections import defaultdict

import jinja2

from stageplan.plan.plan import Memory, Plan
from stageplan.report import figures, summary
from stageplan.report.units import format_bytes, format_count, format_seconds


def environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader("stageplan.report")
    found = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    found.filters |= {"bytes": format_bytes, "seconds": format_seconds, "count": format_count}
    return found


def render(plan: Plan, template: str = "page.html") -> str:
    """`plan.html` is the page's contents alone, for a notebook."""
    schedule = plan.layout.timetable()
    memories = {at: plan.stages[at].memory for at in figures.shown_submeshes(schedule.submeshes)}
    fullest = max(range(schedule.submeshes), key=lambda at: plan.stages[at].peak_memory_bytes)
    memories = dict(sorted({**memories, fullest: plan.stages[fullest].memory}.items()))
    limit_bytes = plan.cluster.usable_memory_bytes
    is_near_limit = plan.peak_memory_bytes > limit_bytes / 10  # or else the bars would be too short to read
    scale_bytes = max(limit_bytes * 1.01 if is_near_limit else 0, plan.peak_memory_bytes, 1)
    uses = _seconds_by_use(plan)
    return (
        environment()
        .get_template(template)
        .render(
            plan=plan,
            schedule=schedule,
            summary=summary,
            parameters=sum(map(math.prod, plan.subject.parameter_shapes.values())),
            map=figures.cluster_map(plan),
            model_rows=figures.model_rows(plan),
            timeline=figures.timeline_rows(plan, figures.predicted_spans(plan), plan.step_seconds),
            memories={at: _memory_bars(memory, scale_bytes) for at, memory in memories.items()},
            limit=100 * limit_bytes / scale_bytes if is_near_limit else 0,
            fullest=[(f"c{at}", kind.replace("_", " "), size) for at, (kind, size) in enumerate(memories[fullest])],
            uses=uses,
            time_bars=figures.stacked([(kind, seconds, use) for kind, use, seconds in uses], plan.step_seconds),
            blocks=summary.distinct_blocks(plan),
        )
    )


def _memory_bars(memory: Memory, scale_bytes: float) -> list[figures.Bar]:
    amounts = [
        (f"c{at}", size, f"{kind.replace('_', ' ')}: {format_bytes(size)}") for at, (kind, size) in enumerate(memory)
    ]
    return figures.stacked(amounts, scale_bytes)


def _seconds_by_use(plan: Plan) -> list[tuple[str, str, float]]:
    """On the average device, each with its colour and its name."""
    submeshes = plan.layout.timetable().submeshes
    seconds: dict[str, float] = defaultdict(float)
    for stage in plan.stages:
        passes = plan.microbatches * (stage.forward_seconds + stage.backward_seconds)
        for use, amount in stage.time or [("passes", passes), ("update", stage.update_seconds)]:
            seconds[use] += amount / submeshes
    uses = [(f"c{at}", summary.USES[use], amount) for at, (use, amount) in enumerate(seconds.items())]
    return [*uses, ("idle", summary.USES["idle"], plan.idle_share * plan.step_seconds)]
