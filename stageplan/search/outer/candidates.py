"""The outer search's candidates: submesh counts and shapes, microbatch counts, schedules, and ZeRO levels."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import sympy

from stageplan.cluster.cluster import Cluster
from stageplan.errors import LayoutError
from stageplan.limits import MOST_MICROBATCHES
from stageplan.plan.layout import ZERO_LEVELS, Layout, for_each, one_or_each
from stageplan.plan.offload import offloads_state
from stageplan.plan.plan import microbatch_rows
from stageplan.plan.schedule import CUSTOM, FIXED_CHUNKS, NAMED, SINGLE, Schedule
from stageplan.plan.table import Table
from stageplan.search.context import SearchContext, SubmeshConfig
from stageplan.search.inner.stage import StageSpec

Boundaries = tuple[int, ...]
"""The first block of each stage, and then the number of blocks."""

_WIDEST_IN_A_DOMAIN = 16  # of the model axes that are tried
_CHUNKS = (2, 3, 4, 8)  # that the looped schedules are tried with
_GROUPS_APART = 8  # shard groups fill a node, or this many times the size before


@dataclass(frozen=True)
class Candidate:
    configs: tuple[SubmeshConfig, ...]
    """One for each submesh."""
    schedule: Schedule
    draft: int = 0
    boundaries: Boundaries = ()
    """Empty until the cuts are chosen."""

    @classmethod
    def of(
        cls, dps: Sequence[int], tps: Sequence[int], cp: int, ep: int, batch_rows: int, schedule: Schedule
    ) -> "Candidate":
        """`dps` are as in a layout."""
        rows = microbatch_rows(batch_rows, schedule.microbatches, list(set(dps)))
        distinct = {dp: SubmeshConfig(dp * cp, tp, rows // dp, cp=cp, ep=ep) for dp, tp in set(zip(dps, tps))}
        return cls(tuple(map(distinct.__getitem__, dps)), schedule)

    @classmethod
    def of_layout(
        cls, layout: Layout, batch_rows: int, boundaries: Boundaries, table: Table | None = None
    ) -> "Candidate":
        """The inverse of `layout`."""
        schedule = layout.timetable(table)
        dps, tps = (for_each(widths, schedule.submeshes) for widths in (layout.dp or 1, layout.tp or 1))
        uncut = cls.of(dps, tps, layout.cp or 1, layout.ep or 1, batch_rows, schedule)
        return uncut.with_zero(layout.zero or 0, layout.shard_group, layout.offload).cut_at(boundaries)

    def cut_at(self, boundaries: Boundaries) -> "Candidate":
        return Candidate(self.configs, self.schedule, self.draft, boundaries)

    def with_draft(self, draft: int) -> "Candidate":
        return Candidate(self.configs, self.schedule, draft, self.boundaries)

    def under(self, schedule: Schedule) -> "Candidate":
        return Candidate(self.configs, schedule, self.draft, self.boundaries)

    def with_zero(self, zero: int, shard_group: int | None, offload: str | None) -> "Candidate":
        """The same, at a ZeRO level. Without a group, the whole data axis shares one copy."""
        changed = {
            s: SubmeshConfig(
                s.dp, s.tp, s.rows, zero, (shard_group or s.dp) if zero else 1, s.cp, s.ep, offload or "none"
            )
            for s in self.distinct
        }
        return Candidate(tuple(changed[config] for config in self.configs), self.schedule, self.draft, self.boundaries)

    @cached_property
    def runs(self) -> list[tuple[SubmeshConfig, slice]]:
        """Each stretch of submeshes that are alike."""
        runs, stop = [], 0
        for config, alike in itertools.groupby(self.configs):
            start, stop = stop, stop + len(list(alike))
            runs.append((config, slice(start, stop)))
        return runs

    @property
    def distinct(self) -> list[SubmeshConfig]:
        return [config for config, _ in self.runs]

    @property
    def outline(self) -> tuple[int, int, int]:
        """Its submeshes, and the model axis and the rows of most of them. Only the first or the last may differ."""
        middle = self.configs[len(self.configs) // 2]
        return len(self.configs), middle.tp, middle.rows

    @property
    def family(self) -> object:
        """Equal for candidates with the same model axes and schedule, whose bounds are about as loose."""
        return tuple(config.tp for config in self.distinct), self.schedule

    def config_of(self, stage: int) -> SubmeshConfig:
        return self.configs[self.schedule.submesh_of(stage)]

    def defers(self, submesh: int, compiled: bool) -> bool:
        return self.schedule.defers_weights(self.configs[submesh].effective_zero, compiled)

    def reshapes_before(self, stage: int) -> bool:
        if len(self.runs) == 1:
            return False
        return 0 < stage < self.schedule.stages and self.config_of(stage - 1).tp != self.config_of(stage).tp

    def spec(self, stage: int) -> StageSpec:
        reshapes = (self.reshapes_before(stage), self.reshapes_before(stage + 1))
        return StageSpec(range(self.boundaries[stage], self.boundaries[stage + 1]), self.config_of(stage), reshapes)

    def layout(self, context: SearchContext) -> Layout:
        groups = {config.shards for config in self.configs}
        return Layout(
            pp=len(self.configs),
            dp=one_or_each([config.dp // config.cp for config in self.configs]),
            cp=self.configs[0].cp,
            ep=self.configs[0].ep,
            tp=one_or_each([config.tp for config in self.configs]),
            microbatches=self.schedule.microbatches,
            schedule=self.schedule.name,
            chunks=self.schedule.chunks,
            zero=self.configs[0].zero,
            shard_group=groups.pop() if len(groups) == 1 else None,
            offload=self.configs[0].offload,
            cuts=[context.blocks[at].name for at in self.boundaries[1:-1]] if self.boundaries else None,
        )


def _pinned_name(layout: Layout) -> str | None:
    """A custom schedule is made from the best of the named ones."""
    return None if layout.schedule == CUSTOM else layout.schedule


def _pinned_chunks(layout: Layout) -> int | None:
    return layout.chunks or FIXED_CHUNKS.get(layout.schedule or "")


def pinned_submeshes(layout: Layout) -> int | None:
    """The number of submeshes, if any pin fixes it. Cuts alone mean one stage on each."""
    axes = (("dp", layout.dp), ("tp", layout.tp))
    counts = {axis: len(widths) for axis, widths in axes if isinstance(widths, list)}
    counts = {"pp": layout.pp} | counts if layout.pp else counts
    if len(set(counts.values())) > 1:
        claims = ", but ".join(f"{name} means {count}" for name, count in counts.items())
        raise LayoutError(f"The pins disagree on the number of submeshes: {claims}.")
    submeshes, chunks = next(iter(counts.values()), None), _pinned_chunks(layout)
    if layout.cuts is None:
        return submeshes
    stages = len(layout.cuts) + 1
    if stages % ((submeshes or 1) * (chunks or 1)) or (submeshes and chunks and stages != submeshes * chunks):
        raise LayoutError(f"In {layout}, cuts means {stages} stages, which is not pp × chunks.")
    return submeshes or (None if _pinned_name(layout) and not chunks else stages // (chunks or 1))


def least_stages(layout: Layout) -> int:
    return (pinned_submeshes(layout) or 1) * (_pinned_chunks(layout) or (2 if _pinned_name(layout) else 1))


def candidates(context: SearchContext, batch_rows: int, across_nodes: bool) -> list[Candidate]:
    """In the order of preference among equals. Unless `across_nodes`, a searched model axis stays within a node."""
    layout, cp = context.layout, context.cp
    token_side = "dp × cp" if cp > 1 else "dp"
    whole_batch = context.capture.whole_batch
    # If no candidate is found, the last of these is given as the reason.
    refusals = [f"pp × {token_side} × tp must be the cluster's {context.cluster.devices} devices, in every stage"]
    found, undivided = [], set[int]()
    for tps in _model_axes(context, across_nodes, refusals):
        dps = [context.cluster.devices // len(tps) // tp // cp for tp in tps]
        if any(dp * cp % (layout.shard_group or 1) for dp in dps):
            undivided.update(dp * cp for dp in dps)
            counts = " or ".join(map(str, sorted(undivided)))
            refusals.append(f"shard_group must divide {token_side}, which would be {counts}")
            continue
        # In a call, each microbatch has the rows of one rank.
        callers = context.cluster.devices // math.gcd(*dps) if whole_batch.is_per_rank else 1
        rows = math.ceil(batch_rows / (callers * math.lcm(*set(dps))))
        counts_tried = [callers * count for count in sympy.divisors(rows) if callers * count <= MOST_MICROBATCHES]
        microbatches = [layout.microbatches] if layout.microbatches else counts_tried
        for name, chunks in _schedules(context, tps):
            schedules = [Schedule(name, count, len(tps), chunks) for count in microbatches]
            if _pinned_name(layout) and not layout.microbatches and all(each.objection() for each in schedules):
                schedules = [Schedule(name, len(tps) * chunks, len(tps), chunks)]
            for schedule in schedules:
                if schedule.stages > len(context.blocks):
                    most = f"the model divides into at most {len(context.blocks)} stages, not {schedule.stages}"
                    refusals.insert(1, most)  # it is the reason only if there is no other
                elif whole_batch.is_per_rank and whole_batch.mixing and schedule.microbatches > callers:
                    mixer = whole_batch.mixing[0].describe()
                    refusals.append(f"the rows interact at {mixer}, so a call has at most {callers} microbatches")
                elif schedule.microbatches > max(batch_rows, callers) and batch_rows > 1:  # one row is only a sample
                    refusals.append(f"{schedule.microbatches} microbatches are more than the batch's {batch_rows} rows")
                elif objection := whole_batch.objection(schedule.microbatches, max(dps)) or schedule.objection():
                    refusals.append(objection)
                else:
                    found.append(Candidate.of(dps, tps, cp, context.ep, batch_rows, schedule))
    if not found and across_nodes:
        raise LayoutError(f"{layout} cannot be met: {refusals[-1]}.")
    return found


def _schedules(context: SearchContext, tps: Sequence[int]) -> Iterator[tuple[str, int]]:
    """Schedules with their chunks. One submesh has no idle time to save, and unequal ones keep to one stage each."""
    layout, chunks = context.layout, _pinned_chunks(context.layout)
    if layout.cuts is not None:
        chunks, rest = divmod(len(layout.cuts) + 1, len(tps))
        if rest:
            return
    has_unequal_submeshes = len(set(tps)) > 1 and not (layout.dp or layout.tp)
    if pinned := _pinned_name(layout):
        yield from ((pinned, count) for count in ([chunks] if chunks else _CHUNKS))
    elif not context.graph.differentiable and chunks in (None, 1):
        yield "gpipe", 1
    elif chunks == 1 or (not chunks and (len(tps) == 1 or has_unequal_submeshes)):
        yield from ((name, 1) for name in (SINGLE if context.structure.needs_all_outputs else SINGLE[: len(tps)]))
    else:
        for name in NAMED:
            fixed = FIXED_CHUNKS.get(name, chunks)
            yield from ((name, count) for count in ([fixed] if fixed else _CHUNKS) if chunks in (None, count))


def zero_variants(context: SearchContext, candidate: Candidate) -> Iterator[Candidate]:
    """The candidate at each ZeRO level and size of shard group that is worth trying."""
    layout, schedule, configs = context.layout, candidate.schedule, candidate.distinct
    if layout.zero is not None:
        zeros = [layout.zero]
    elif layout.shard_group == 1 or all(config.dp == 1 for config in configs):
        zeros = [1, 2, 3] if offloads_state(layout.offload) else [0]
    else:
        zeros = [zero for zero in ZERO_LEVELS if zero or not (layout.shard_group or offloads_state(layout.offload))]
    groups = [layout.shard_group]
    if layout.zero is None and layout.shard_group is None and len(configs) == 1:
        size = max(context.cluster.joined_devices // configs[0].tp, 1)
        while size < configs[0].dp:
            if size > 1 and configs[0].dp % size == 0:
                groups.append(size)
            size *= _GROUPS_APART
    for zero in zeros:
        for group in groups if zero else [None]:
            variant = candidate.with_zero(zero, group, layout.offload)
            # Without its split backward, a zero-bubble schedule is only a worse interleaved one.
            if _pinned_name(layout) or not schedule.splits_backward or variant.defers(0, context.request.compiled):
                yield variant


def _is_on_fast_links(cluster: Cluster, tp: int) -> bool:
    return cluster.joined_devices % tp == 0 and tp <= max(cluster.devices_per_node, _WIDEST_IN_A_DOMAIN)


def _model_axes(context: SearchContext, across_nodes: bool, refusals: list[str]) -> Iterator[list[int]]:
    """The model axis's width in each submesh. Unless pinned, only the first or the last differs from the rest."""
    layout, cluster = context.layout, context.cluster
    pinned = pinned_submeshes(layout)
    for count in sympy.divisors(cluster.devices):
        devices, rest = divmod(cluster.devices // count, context.cp)
        if rest or pinned not in (None, count):
            continue
        if layout.dp is None and layout.tp is None:
            widths = [tp for tp in sympy.divisors(devices) if across_nodes or _is_on_fast_links(cluster, tp)]
            shapes = [[tp] * count for tp in widths]
            may_differ = 1 < count <= len(context.blocks) and context.cp == 1
            may_differ &= not context.capture.whole_batch.is_per_rank
            for odd, usual in itertools.permutations(widths, 2):
                if may_differ and max(odd, usual) <= cluster.devices_per_node:
                    others = [usual] * (count - 1)
                    shapes.append([odd, *others])
                    if count > 2:  # with two, this is another permutation's
                        shapes.append([*others, odd])
        else:
            dps, tps = for_each(layout.dp or 0, count), for_each(layout.tp or 0, count)
            shapes = [[tp or devices // dp for dp, tp in zip(dps, tps)]]
            if any(not tp or devices % tp or dp not in (0, devices // tp) for dp, tp in zip(dps, shapes[0])):
                continue
        if cluster.devices // count % context.ep:
            refusals.insert(1, f"ep must divide the {cluster.devices // count} devices of a submesh")
            continue
        if count > len(context.blocks):
            refusals.append(f"the model divides into at most {len(context.blocks)} stages, not {count}")
            continue
        if context.cp > 1 and len(set(shapes[0])) > 1:
            refusals.append("with cp, all submeshes must have the same dp and tp")
            continue
        for shape in shapes:
            try:
                for tp in set(shape):
                    context.space.pins(tp)
            except LayoutError as error:
                refusals.append(str(error).rstrip("."))
            else:
                yield shape
