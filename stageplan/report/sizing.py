"""One job on several numbers of nodes: how fast it runs on each, for how long, and at what cost."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stageplan.cluster.cluster import Cluster
from stageplan.plan.plan import Plan
from stageplan.report import summary
from stageplan.report.text import printable, table
from stageplan.report.units import format_amount, format_bytes, format_count, format_seconds

_BILLION = 10**9


class Size(NamedTuple):
    cluster: Cluster
    plan: Plan | None
    why_not: str = ""


class Column(NamedTuple):
    name: str
    of: Callable[[Plan], float]
    as_text: Callable[[float], str]


@dataclass(frozen=True)
class Sizing:
    sizes: Sequence[Size]
    tokens: float | None = None
    """Of the whole run. For a model without tokens, its rows."""
    price: float | None = None
    """Of one device for an hour."""

    @property
    def plans(self) -> list[Plan]:
        return [size.plan for size in self.sizes if size.plan]

    @property
    def unit(self) -> str:
        return "tokens" if all(plan.work.length for plan in self.plans) else "rows"

    @property
    def columns(self) -> list[Column]:
        """The rate first, and any cost last."""
        rate = Column(f"{self.unit} a second", summary.per_second, summary.format_rate)
        hours = Column("hours", lambda plan: (self.tokens or _BILLION) / rate.of(plan) / 3600, format_amount)
        cost = Column(
            ("cost" if self.price else "device hours") + ("" if self.tokens else f" for 1B {self.unit}"),
            lambda plan: hours.of(plan) * plan.cluster.devices * (self.price or 1),
            format_amount,
        )
        return [rate, hours, cost] if self.tokens else [rate, cost]

    @property
    def header(self) -> list[str]:
        return ["nodes", "devices", "step", "MFU", "peak", *(column.name for column in self.columns), "layout"]

    def rows(self) -> Iterator[list[str]]:
        """Where there is no plan, the last cell says why."""
        for cluster, plan, why_not in self.sizes:
            cells = [*[""] * (3 + len(self.columns)), why_not]
            if plan:
                mfu = "" if plan.mfu is None else f"{plan.mfu:.1%}"
                amounts = (column.as_text(column.of(plan)) for column in self.columns)
                layout = summary.layout_line(plan.layout) + ("" if plan.proven_best else " (not proven best)")
                cells = [format_seconds(plan.step_seconds), mfu, format_bytes(plan.peak_memory_bytes), *amounts, layout]
            yield [str(cluster.nodes), str(cluster.devices), *cells]

    @property
    def title(self) -> str:
        first = self.plans[0]
        run = f", for {format_count(round(self.tokens))} {self.unit}" if self.tokens else ""
        price = f", at {self.price:g} for a device and hour" if self.price else ""
        return (
            f"{first.subject.model} ({summary.parameter_count(first)} parameters, {summary.batch(first)}) "
            f"on {first.cluster.name}{run}{price}"
        )

    def __str__(self) -> str:
        lines = table(self.header, list(self.rows()), most=len(self.sizes))
        return printable(f"Predicted for {self.title}\n  {summary.figures(self.plans[-1].cluster)}\n\n{lines}")
