"""A plan as text: what runs where, what it costs, and what came second."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from stageplan.plan.layout import Layout
from stageplan.plan.plan import Collective, Plan, Stage
from stageplan.report.units import format_bytes, format_count, format_seconds

_MOST_ROWS = 12


def describe(plan: Plan) -> str:
    sections = [_summary(plan), _stages(plan), _memory(plan), _model_axis(plan), _alternatives(plan)]
    return "\n\n".join(section for section in sections if section)


def _summary(plan: Plan) -> str:
    subject, cluster = plan.subject, plan.cluster
    parameters = sum(map(math.prod, subject.parameter_shapes.values()))
    shape = " × ".join(map(str, max(subject.input_shapes.values(), key=math.prod)))
    precision = f", {subject.precision.param_dtype}" if subject.precision and subject.precision.param_dtype else ""
    lines = [
        f"Plan for {subject.model} ({format_count(parameters)} parameters, batch {shape}{precision}) "
        f"on {cluster.devices} × {cluster.name}",
        f"  {_layout(plan.layout)}, microbatch size {plan.microbatch_rows(subject.batch_rows)}",
        f"  predicted: {format_seconds(plan.step_seconds)} a step, {plan.idle_share:.0%} of it idle in the pipeline; "
        f"peak memory {format_bytes(plan.peak_memory_bytes)} of {format_bytes(cluster.usable_memory_bytes)} usable",
    ]
    if not plan.proven_best:
        lines.append("  not proven best: the time limit ended the search")
    return "\n".join(lines)


def _layout(layout: Layout) -> str:
    mesh = f"pp {layout.pp} × dp {_widths(layout.dp)} × tp {_widths(layout.tp)}"
    count = f"{layout.microbatches} microbatch{'es' * (layout.microbatches != 1)}"
    group = f" in groups of {layout.shard_group}" if layout.zero and layout.shard_group not in (None, layout.dp) else ""
    chunks = f" with {layout.chunks} chunks" if (layout.chunks or 1) > 1 else ""
    schedule = f" under {layout.schedule}{chunks}" if layout.pp != 1 or chunks else ""
    return f"{mesh}, ZeRO-{layout.zero}{group}, {count}{schedule}"


def _widths(widths: int | Sequence[int] | None) -> str:
    if not isinstance(widths, Sequence):
        return str(widths)
    return "/".join(map(str, widths if len(widths) <= 4 else [*widths[:2], "…", widths[-1]]))


def _stages(plan: Plan) -> str:
    rows = [
        [
            str(at),
            _span(stage.ranks),
            f"{stage.dp} × {stage.tp}",
            _span([block.name for block in stage.blocks], " … "),
            recomputed(stage),
            *map(format_seconds, (stage.forward_seconds, stage.backward_seconds, stage.update_seconds)),
        ]
        for at, stage in enumerate(plan.stages)
    ]
    return _table(["stage", "ranks", "dp × tp", "blocks", "recomputed", "forward", "backward", "per step"], rows)


def recomputed(stage: Stage) -> str:
    counts = Counter(block.level for block in stage.blocks if block.recompute)
    return f"{', '.join(f'{count} {level}' for level, count in counts.items()) or 0} of {len(stage.blocks)}"


def _memory(plan: Plan) -> str:
    kinds = [kind.replace("_", " ") for kind in plan.stages[0].memory.model_dump()]
    rows = [
        [_span(stage.ranks), *map(format_bytes, (*stage.memory.model_dump().values(), stage.peak_memory_bytes))]
        for stage in plan.stages[: plan.layout.pp]
    ]
    return _table(["ranks", *kinds, "peak"], rows)


def _model_axis(plan: Plan) -> str:
    """The collectives of each distinct block, and which parameters are split."""
    wide = [stage for stage in plan.stages if stage.tp > 1]
    if not wide:
        return ""
    blocks: dict[tuple[str, str], list[str]] = {}
    for stage in wide:
        for block in stage.blocks:
            collectives = stage.shardings[block.sharding].collectives
            passes = (_collectives(collectives, "forward"), _collectives(collectives, "backward"))
            blocks.setdefault(passes, []).append(block.name)
    rows = [[_span(names, " … "), *passes] for passes, names in blocks.items()]
    return "\n\n".join([_table(["model axis: each block of", "forward", "backward"], rows), _split_parameters(wide)])


def _collectives(collectives: Iterable[Collective], phase: str) -> str:
    counts = Counter(collective.kind for collective in collectives if collective.phase == phase)
    return ", ".join(f"{count} {kind}" for kind, count in sorted(counts.items())) or "none"


def _split_parameters(stages: Sequence[Stage]) -> str:
    split = ((name, dim) for stage in stages for name, dim in stage.parameters.items() if dim is not None)
    counts = Counter((re.sub(r"\.\d+\.", ".*.", name), dim) for name, dim in split)
    rows = [[pattern, str(dim), str(count)] for (pattern, dim), count in counts.items()]
    return (
        _table(["split parameters", "dimension", "count"], rows, 3 * _MOST_ROWS) if rows else "No parameter is split."
    )


def _alternatives(plan: Plan) -> str:
    rows = [
        [
            *columns(other.layout),
            format_seconds(other.step_seconds) if other.step_seconds else "",
            format_bytes(other.peak_memory_bytes) if other.peak_memory_bytes else "",
            other.reason,
        ]
        for other in plan.alternatives
    ]
    header = ["pp × dp × tp", "ZeRO", "micro", "schedule", "step", "peak", "why not"]
    return f"alternatives:\n{_table(header, rows, 2 * _MOST_ROWS)}" if rows else ""


def columns(layout: Layout) -> list[str]:
    """The mesh, the ZeRO level with any shard group, the microbatches, and the schedule with any chunks."""
    group = f"/{layout.shard_group}" if layout.zero and layout.shard_group not in (None, layout.dp) else ""
    chunks = f" ×{layout.chunks}" if (layout.chunks or 1) > 1 else ""
    return [
        f"{layout.pp} × {_widths(layout.dp)} × {_widths(layout.tp)}",
        f"{layout.zero}{group}",
        str(layout.microbatches),
        f"{layout.schedule}{chunks}" if layout.pp != 1 or chunks else "",
    ]


def _span(items: Sequence[object], between: str = "–") -> str:
    return between.join(map(str, dict.fromkeys([*items[:1], *items[-1:]])))


def _table(header: list[str], rows: list[list[str]], most: int = _MOST_ROWS) -> str:
    if len(rows) > most:
        rows = [*rows[: most // 2], ["…"] + [""] * (len(header) - 1), *rows[-most // 2 + 1 :]]
    widths = [max(map(len, column)) for column in zip(header, *rows)]
    lines = [header, ["─" * width for width in widths], *rows]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
