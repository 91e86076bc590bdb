"""The outer search's candidates: stage counts, submesh shapes, microbatch counts, schedules and ZeRO levels."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import sympy

from stageplan.cost.schedule import in_flight
from stageplan.errors import LayoutError
from stageplan.plan.layout import SCHEDULES, ZERO_LEVELS, Layout, one_or_each
from stageplan.plan.plan import microbatch_rows
from stageplan.search.catalog import Catalog, Setting
from stageplan.search.stage import StageSpec


@dataclass(frozen=True)
class Candidate:
    settings: tuple[Setting, ...]
    """One for each stage."""
    microbatches: int
    schedule: str
    edges: tuple[int, ...] = ()
    """The first block of each stage and then the number of blocks, once the cuts are chosen."""

    @classmethod
    def of(
        cls, dps: Sequence[int], tps: Sequence[int], batch_rows: int, microbatches: int, schedule: str, zero: int
    ) -> "Candidate":
        rows = microbatch_rows(batch_rows, microbatches, list(dps))
        return cls(tuple(Setting(dp, tp, rows // dp, zero) for dp, tp in zip(dps, tps)), microbatches, schedule)

    def in_flight(self, stage: int) -> int:
        return in_flight(self.schedule, stage, len(self.settings), self.microbatches)

    def reshapes_before(self, stage: int) -> bool:
        return 0 < stage < len(self.settings) and self.settings[stage - 1].tp != self.settings[stage].tp

    def spec(self, stage: int, dims: tuple[tuple[str, int | None], ...] = ()) -> StageSpec:
        reshapes = (self.reshapes_before(stage), self.reshapes_before(stage + 1))
        blocks = range(self.edges[stage], self.edges[stage + 1])
        return StageSpec(blocks, self.settings[stage], self.microbatches, self.in_flight(stage), reshapes, dims)

    def layout(self, catalog: Catalog) -> Layout:
        return Layout(
            pp=len(self.settings),
            dp=one_or_each([setting.dp for setting in self.settings]),
            tp=one_or_each([setting.tp for setting in self.settings]),
            microbatches=self.microbatches,
            schedule=self.schedule,
            zero=self.settings[0].zero,
            cuts=[catalog.blocks[at].name for at in self.edges[1:-1]] if self.edges else None,
        )


def pinned_stages(layout: Layout) -> int | None:
    """The number of stages, if any pin fixes it."""
    implied = {"pp": layout.pp, "cuts": None if layout.cuts is None else len(layout.cuts) + 1}
    implied |= {
        axis: len(widths) for axis, widths in (("dp", layout.dp), ("tp", layout.tp)) if isinstance(widths, list)
    }
    counts = {name: count for name, count in implied.items() if count is not None}
    if len(set(counts.values())) > 1:
        claims = ", but ".join(f"{name} means {count}" for name, count in counts.items())
        raise LayoutError(f"The pins disagree on the number of stages: {claims}.")
    return next(iter(counts.values()), None)


def candidates(catalog: Catalog, batch_rows: int, across_nodes: bool) -> list[Candidate]:
    """In the order of preference among equals. Unless `across_nodes`, a searched model axis stays within a node."""
    layout, found = catalog.layout, []
    refusals: list[str] = []
    for tps in _model_axes(catalog, across_nodes, refusals):
        dps = [catalog.cluster.devices // len(tps) // tp for tp in tps]
        most_microbatches = math.ceil(batch_rows / math.lcm(*dps))
        counts = [layout.microbatches] if layout.microbatches else sympy.divisors(most_microbatches)
        schedules = [layout.schedule] if layout.schedule else SCHEDULES if len(tps) > 1 else SCHEDULES[:1]
        if layout.schedule == "1f1b" and not layout.microbatches and counts[-1] < len(tps):
            counts = [len(tps)]
        zeros = [layout.zero] if layout.zero is not None else ZERO_LEVELS if max(dps) > 1 else ZERO_LEVELS[:1]
        for count, schedule, zero in itertools.product(counts, schedules, zeros):
            if count > batch_rows > 1:  # one row is taken for a sample, not for the largest batch
                refusals.append(f"{count} microbatches are more than the batch's {batch_rows} rows")
            elif schedule == "1f1b" and count < len(tps):
                refusals.append(f"1f1b needs a microbatch for each of the {len(tps)} stages; gpipe does not")
            else:
                found.append(Candidate.of(dps, tps, batch_rows, count, schedule, zero))
    if not found and across_nodes:
        raise LayoutError(f"{layout} cannot be met: {refusals[-1]}.")
    return found


def _model_axes(catalog: Catalog, across_nodes: bool, refusals: list[str]) -> Iterator[list[int]]:
    """The model axis's width in each stage. Unless pinned, only the first or the last stage differs from the rest."""
    layout, cluster = catalog.layout, catalog.cluster
    pinned = pinned_stages(layout)
    refusals.append(f"pp × dp × tp must be the cluster's {cluster.devices} devices, in every stage")
    for stages in sympy.divisors(cluster.devices):
        devices = cluster.devices // stages
        if pinned not in (None, stages):
            continue
        if layout.dp is None and layout.tp is None:
            widths = [tp for tp in sympy.divisors(devices) if across_nodes or cluster.devices_per_node % tp == 0]
            shapes = [[tp] * stages for tp in widths]
            for odd, rest in itertools.permutations(widths if stages > 1 else (), 2):
                shapes += [[odd, *[rest] * (stages - 1)], [*[rest] * (stages - 1), odd]][: stages - 1]
        else:
            dps, tps = (w if isinstance(w, list) else [w] * stages for w in (layout.dp, layout.tp))
            shapes = [[tp or devices // dp for dp, tp in zip(dps, tps)]]
            if any(not tp or devices % tp or dp not in (None, devices // tp) for dp, tp in zip(dps, shapes[0])):
                continue
        if stages > len(catalog.blocks):
            refusals.append(f"the model divides into at most {len(catalog.blocks)} stages, not {stages}")
            continue
        for shape in shapes:
            try:
                for tp in set(shape):
                    catalog.pins(tp)
            except LayoutError as error:
                refusals.append(str(error).rstrip("."))
            else:
                yield shape
