"""A plan as text: what runs where, what it costs, and what came second."""

import re

from stageplan.plan.plan import Plan
from stageplan.report import summary
from stageplan.report.units import format_bytes, format_seconds

_MOST_ROWS = 12


def describe(plan: Plan) -> str:
    sections = [each(plan) for each in (_headline, _stages, _eager, _memory, _model_axis, _trials, _alternatives)]
    return printable("\n\n".join(section for section in sections if section))


def printable(text: str) -> str:
    """A name from a model or a file must not steer the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def _headline(plan: Plan) -> str:
    subject, cluster = plan.subject, plan.cluster
    rows, on_a_device = summary.microbatch_size(plan)
    lines = [
        f"Plan for {subject.model} ({summary.parameter_count(plan)} parameters, {summary.batch(plan)}) "
        f"on {cluster.devices} × {cluster.name}",
        f"  {summary.layout_line(plan.layout)}, microbatch size {rows} ({on_a_device} on a device)",
        f"  predicted: {format_seconds(plan.step_seconds)} a step, {plan.idle_share:.0%} of it idle in the pipeline; "
        f"peak memory {format_bytes(plan.peak_memory_bytes)} of {format_bytes(cluster.usable_memory_bytes)} usable",
        f"  that is {' '.join(summary.rate(plan))}{'' if plan.mfu is None else f', and an MFU of {plan.mfu:.1%}'}",
        f"  {summary.figures(cluster)}",
        *(f"  {words}" for words in (*summary.other_predictions(plan), *summary.kernels(plan))),
    ]
    if not plan.proven_best:
        lines.append("  not proven best: the time limit ended the search")
    return "\n".join(lines)


def _stages(plan: Plan) -> str:
    rows = [
        [
            str(at),
            summary.span(stage.ranks),
            summary.widths(stage),
            summary.span([block.name for block in stage.blocks], " … "),
            summary.recomputed(stage),
            *map(format_seconds, (stage.forward_seconds, stage.backward_seconds, stage.update_seconds)),
        ]
        for at, stage in enumerate(plan.stages)
    ]
    return table(["stage", "ranks", "dp × tp", "blocks", "recomputed", "forward", "backward", "per step"], rows)


def _eager(plan: Plan) -> str:
    rows = list(map(list, summary.eager_regions(plan)))
    return table(["eager region", "of the step", "why"], rows) if rows else ""


def _memory(plan: Plan) -> str:
    kinds = [kind.replace("_", " ") for kind in plan.stages[0].memory.model_dump()]
    rows = [
        [summary.span(stage.ranks), *map(format_bytes, (*stage.memory.model_dump().values(), stage.peak_memory_bytes))]
        for stage in plan.stages[: plan.layout.pp]
    ]
    return table(["ranks", *kinds, "peak"], rows)


def _model_axis(plan: Plan) -> str:
    """The collectives of each distinct block, and which parameters are split."""
    rows: dict[tuple[str, ...], list[str]] = {}
    for blocks in summary.distinct_blocks(plan):
        if blocks.tp > 1 or blocks.sharding.collectives:
            passes = map(blocks.collectives, ("forward", "backward"))
            said = (", ".join(f"{count} {kind}" for kind, (count, _) in each.items()) or "none" for each in passes)
            rows.setdefault(tuple(said), []).extend(blocks.names)
    if not rows:
        return ""
    header = ["model axis: each block of", "forward", "backward"]
    split = [[pattern, how, str(count)] for (pattern, how), count in summary.split_parameters(plan).items()]
    parameters = table(["split parameters", "dimension", "count"], split, 3 * _MOST_ROWS)
    collectives = table(header, [[summary.span(names, " … "), *said] for said, names in rows.items()])
    return f"{collectives}\n\n{parameters if split else 'No parameter is split.'}"


def _trials(plan: Plan) -> str:
    rows = [
        [
            *summary.columns(trial.layout),
            format_seconds(trial.step_seconds),
            format_seconds(trial.measured_seconds) if trial.measured_seconds else "out of memory",
            "chosen" if trial.layout == plan.layout else "",
        ]
        for trial in plan.trials
    ]
    header = ["pp × dp × tp", "ZeRO", "micro", "schedule", "predicted", "measured", ""]
    return f"trials:\n{table(header, rows, 2 * _MOST_ROWS)}" if rows else ""


def _alternatives(plan: Plan) -> str:
    rows = [
        [
            *summary.columns(other.layout),
            format_seconds(other.step_seconds) if other.step_seconds else "",
            format_bytes(other.peak_memory_bytes) if other.peak_memory_bytes else "",
            other.reason,
        ]
        for other in plan.alternatives
    ]
    header = ["pp × dp × tp", "ZeRO", "micro", "schedule", "step", "peak", "why not"]
    return f"alternatives:\n{table(header, rows, 2 * _MOST_ROWS)}" if rows else ""


def table(header: list[str], rows: list[list[str]], most: int = _MOST_ROWS) -> str:
    if len(rows) > most:
        rows = [*rows[: most // 2], ["…"] + [""] * (len(header) - 1), *rows[-most // 2 + 1 :]]
    sizes = [max(map(len, column)) for column in zip(header, *rows)]
    lines = [header, ["─" * size for size in sizes], *rows]
    return "\n".join("  ".join(map(str.ljust, line, sizes)).rstrip() for line in lines)
