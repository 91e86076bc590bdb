"""Says why the other candidates lost: the runners-up, and the best with each other schedule, mesh and ZeRO level."""

from collections.abc import Iterable
from dataclasses import dataclass

from stageplan.plan.plan import Alternative
from stageplan.report.summary import USES
from stageplan.report.units import format_bytes, format_seconds
from stageplan.search.context import SearchContext
from stageplan.search.outer.candidates import Candidate
from stageplan.search.outer.estimate import Estimate
from stageplan.search.outer.uncertainty import traffic_seconds

_RUNNERS_UP = 3


@dataclass(frozen=True)
class Loser:
    candidate: Candidate
    seconds: float
    """A lower bound, unless there is an estimate that fits."""
    memory_bytes: float = 0
    """A lower bound, unless there is an estimate."""
    estimate: Estimate | None = None


def explain(context: SearchContext, best: Estimate, losers: Iterable[Loser]) -> list[Alternative]:
    limit = context.cluster.usable_memory_bytes
    ranked = sorted(losers, key=lambda loser: (loser.memory_bytes > limit, loser.seconds, loser.estimate is None))
    seen, shown = {(best.candidate.configs, best.candidate.schedule)}, traits(best.candidate)
    found: list[Alternative] = []
    has_too_large = False
    for loser in ranked:
        candidate, is_too_large = loser.candidate, loser.memory_bytes > limit
        is_wanted = (loser.estimate and not is_too_large and len(found) < _RUNNERS_UP) or (
            is_too_large and not has_too_large
        )
        if (is_wanted or not traits(candidate) <= shown) and (candidate.configs, candidate.schedule) not in seen:
            seen.add((candidate.configs, candidate.schedule))
            shown |= traits(candidate)
            has_too_large |= is_too_large
            found.append(_alternative(context, best, loser))
    return sorted(found, key=lambda alternative: alternative.step_seconds is None)


def traits(candidate: Candidate, with_zero: bool = True) -> set[tuple[str, object]]:
    first, schedule = candidate.configs[0], candidate.schedule
    found: set[tuple[str, object]] = {("pp", schedule.submeshes), ("tp", first.tp), ("schedule", schedule.name)}
    found |= {("cp", first.cp), ("ep", first.ep)}
    return found | {("zero", first.zero)} if with_zero else found


def _alternative(context: SearchContext, best: Estimate, loser: Loser) -> Alternative:
    layout, slower = loser.candidate.layout(context), loser.seconds / best.step_seconds - 1
    if loser.memory_bytes > context.cluster.usable_memory_bytes:
        need = f"needs {'' if loser.estimate else 'over '}{format_bytes(loser.memory_bytes)}"
        return Alternative(layout=layout, reason=f"does not fit: {need}")
    assert loser.estimate, "only what cannot fit goes without an estimate"
    ours, theirs = best.seconds_by_use(), loser.estimate.seconds_by_use()
    use = max(ours, key=lambda use: theirs[use] - ours[use])
    reason = f"{slower:.1%} slower: +{format_seconds(theirs[use] - ours[use])} {USES[use]}"
    if slower <= -0.0005:
        costs = {
            "traffic": traffic_seconds(loser.estimate) > traffic_seconds(best),
            "idle time": theirs["idle"] > ours["idle"] + 1e-3 * best.step_seconds,
            "memory": loser.estimate.needed_bytes > best.needed_bytes,
        }
        reason = (
            f"only {-slower:.1%} faster, with more {' and '.join(name for name, has in costs.items() if has) or 'risk'}"
        )
    return Alternative(
        layout=layout,
        step_seconds=loser.seconds,
        peak_memory_bytes=loser.estimate.peak_memory_bytes,
        reason=reason if abs(slower) >= 0.0005 else "no faster",
    )
