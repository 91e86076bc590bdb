"""The geometry of the report's pictures. Lengths are percentages of a picture's width, so that it fits any screen."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from stageplan.plan.plan import Plan
from stageplan.plan.timeline import Span, Timeline
from stageplan.report import summary

MOST_ROWS = 16
_MOST_CELLS = 512
_MOST_PASSES = 2_000_000
_MOST_PASSES_IN_A_ROW = 400
_LEAST_GAP = 0.1
_LEAST_WIDTH_FOR_TEXT = 1.1  # for each character


class Bar(NamedTuple):
    left: float
    width: float
    kind: str
    title: str = ""
    text: str = ""


class Part(NamedTuple):
    colour: str
    name: str
    amount: float


class Cell(NamedTuple):
    x: float
    y: float
    submesh: int


class Map(NamedTuple):
    cells: list[Cell]
    width: float
    height: float
    devices_per_cell: int


def shown_submeshes(count: int) -> list[int]:
    """The first, the last, and as many between as fit."""
    return sorted({round(row * (count - 1) / (MOST_ROWS - 1)) for row in range(MOST_ROWS)})


def cluster_map(plan: Plan) -> Map:
    """A square for each device, in groups by node. In a large cluster, a square stands for one node or several."""
    cluster = plan.cluster
    if cluster.devices <= _MOST_CELLS:
        size, group = 1, cluster.devices_per_node
    else:
        size, group = cluster.devices_per_node * math.ceil(cluster.nodes / _MOST_CELLS), 1
    count = math.ceil(cluster.devices / size)
    columns = min(max((32 if count <= 32 else 64) // group, 1) * group, 64)
    gap = 0.6 if group > 1 else 0.0
    per_submesh = cluster.devices // plan.schedule.submeshes
    cells = []
    for at in range(count):
        row, column = divmod(at, columns)
        cells.append(
            Cell(round(column + column // group * gap, 1), round(row * (1 + gap), 1), at * size // per_submesh)
        )
    return Map(cells, columns + (columns - 1) // group * gap, cells[-1].y + 1, size)


def model_rows(plan: Plan) -> dict[int, list[Bar]]:
    """For each submesh, its stages along the model's blocks."""
    schedule = plan.schedule
    boundaries = [0, *itertools.accumulate(len(stage.blocks) for stage in plan.stages)]
    unit = 100 / max(boundaries[-1], 1)

    def bar(at: int) -> Bar:
        names = [block.name for block in plan.stages[at].blocks]
        title, width = f"stage {at}: {summary.span(names, ' … ')}", len(names) * unit
        return Bar(boundaries[at] * unit, width, f"s{schedule.submesh_of(at) % 8}", title, _fitting(str(at), width))

    return {submesh: list(map(bar, schedule.stages_of(submesh))) for submesh in shown_submeshes(schedule.submeshes)}


def predicted_spans(plan: Plan) -> list[Span]:
    """Empty for a schedule that is too long to simulate at once."""
    schedule = plan.schedule
    is_short = schedule.stages * schedule.microbatches <= _MOST_PASSES // 3
    return Timeline(schedule).spans(plan.stages, plan.cluster.device.overlap) if is_short else []


def timeline_rows(plan: Plan, spans: Sequence[Span], seconds: float, with_updates: bool = True) -> dict[int, list[Bar]]:
    """For each submesh, its passes over `seconds`. Where they are too many to tell apart, only the gaps show."""
    schedule, unit = plan.schedule, 100 / seconds
    rows: dict[int, list[Span]] = {submesh: [] for submesh in shown_submeshes(schedule.submeshes)}
    for span in spans:
        rows.get(schedule.submesh_of(span.stage), []).append(span)
    is_dense = max(map(len, rows.values())) > _MOST_PASSES_IN_A_ROW

    def bars(submesh: int, own: list[Span]) -> Iterator[Bar]:
        yield from _merged(own, unit) if is_dense else (_pass(span, unit) for span in own)
        stages = [plan.stages[at] for at in schedule.stages_of(submesh)]
        opening, total = sum(stage.opening_seconds for stage in stages), sum(stage.update_seconds for stage in stages)
        if with_updates:
            yield Bar(0, opening * unit, "U", "gathering weights")
            yield Bar(own[-1].end * unit, (total - opening) * unit, "U", "gradient sums and the optimizer")

    return {submesh: list(bars(submesh, own)) for submesh, own in rows.items() if own}


def _pass(span: Span, unit: float) -> Bar:
    width = (span.end - span.start) * unit
    title = f"stage {span.stage}, microbatch {span.microbatch}"
    return Bar(span.start * unit, width, span.kind.replace("I", "B"), title, _fitting(str(span.microbatch), width))


def _merged(spans: Sequence[Span], unit: float) -> Iterator[Bar]:
    first = spans[0]
    for last, following in itertools.zip_longest(spans, spans[1:]):
        if following is None or (following.start - last.end) * unit > _LEAST_GAP:
            yield Bar(first.start * unit, (last.end - first.start) * unit, "busy")
            first = following


def _fitting(text: str, width: float) -> str:
    return text if width >= _LEAST_WIDTH_FOR_TEXT * (len(text) + 0.3) else ""


def side_by_side(parts: Sequence[Part], whole: float, as_text: Callable[[float], str]) -> list[Bar]:
    """Bars side by side."""
    lefts = itertools.accumulate((part.amount for part in parts), initial=0.0)
    return [
        Bar(100 * left / whole, 100 * amount / whole, colour, f"{name}: {as_text(amount)}")
        for left, (colour, name, amount) in zip(lefts, parts)
    ]
