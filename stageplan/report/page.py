"""A plan as one HTML page with inline SVG. The templates escape every name."""

from collections.abc import Iterable

import jinja2

from stageplan.plan.plan import Plan
from stageplan.plan.stage import Time
from stageplan.report import figures, summary
from stageplan.report.sizing import Column, Sizing
from stageplan.report.units import format_bytes, format_seconds


def environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader("stageplan.report")
    found = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    found.filters |= {"bytes": format_bytes, "seconds": format_seconds}
    return found


def render(plan: Plan, template: str = "page.html") -> str:
    """`plan.html` is the page's contents alone, for a notebook."""
    schedule = plan.schedule
    fullest = max(range(schedule.submeshes), key=lambda at: plan.stages[at].peak_memory_bytes)
    shown = sorted({*figures.shown_submeshes(schedule.submeshes), fullest})
    memories = {at: _parts((kind.replace("_", " "), size) for kind, size in plan.stages[at].memory) for at in shown}
    limit_bytes = plan.cluster.usable_memory_bytes
    is_near_limit = plan.peak_memory_bytes > limit_bytes / 10  # or else the bars would be too short to read
    scale_bytes = max(limit_bytes * 1.01 if is_near_limit else 0, plan.peak_memory_bytes, 1)
    uses = _parts(
        (summary.USES[use], sum(getattr(stage.time, use) for stage in plan.stages) / schedule.submeshes)
        for use in Time.model_fields
    )
    uses.append(figures.Part("idle", summary.USES["idle"], plan.idle_share * plan.step_seconds))
    page = environment().get_template(template)
    return page.render(
        plan=plan,
        schedule=schedule,
        summary=summary,
        map=figures.cluster_map(plan),
        model_rows=figures.model_rows(plan),
        timeline=figures.timeline_rows(plan, figures.predicted_spans(plan), plan.step_seconds),
        memories={at: figures.side_by_side(parts, scale_bytes, format_bytes) for at, parts in memories.items()},
        limit=100 * limit_bytes / scale_bytes if is_near_limit else 0,
        fullest=memories[fullest],
        uses=uses,
        time_bars=figures.side_by_side(uses, plan.step_seconds, format_seconds),
        blocks=summary.distinct_blocks(plan),
    )


def _parts(amounts: Iterable[tuple[str, float]]) -> list[figures.Part]:
    return [figures.Part(f"c{at}", name, amount) for at, (name, amount) in enumerate(amounts)]


def render_sizing(sizing: Sizing) -> str:
    def chart(column: Column, colour: str) -> list[tuple[int, list[figures.Bar], str]]:
        """For each size its nodes, its bar and its figure."""
        amounts = [column.of(size.plan) if size.plan else 0 for size in sizing.sizes]
        return [
            (
                size.cluster.nodes,
                figures.side_by_side([figures.Part(colour, column.name, amount)], max(amounts), column.as_text),
                column.as_text(amount) if amount else "no plan",
            )
            for size, amount in zip(sizing.sizes, amounts)
        ]

    return environment().get_template("sizing.html").render(sizing=sizing, chart=chart, summary=summary)
