"""Says why the other candidates lost: the runners-up, and the best with each other schedule, mesh and ZeRO level."""

from collections.abc import Iterable
from dataclasses import dataclass

from stageplan.plan.plan import Alternative
from stageplan.report.summary import USES
from stageplan.report.units import format_bytes, format_seconds
from stageplan.search.context import SearchContext
from stageplan.search.outer.candidates import Candidate
from stageplan.search.outer.estimate import BEYOND_THE_HOST, Estimate
from stageplan.search.outer.uncertainty import traffic_seconds

_RUNNERS_UP = 3
_NOTICEABLE = 0.0005  # a smaller share would print as 0.0%

Aspect = tuple[str, object]
"""One choice of a layout, with its value."""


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
    seen = {(best.candidate.configs, best.candidate.schedule)}
    shown = aspects(best.candidate)
    found: list[Alternative] = []
    has_too_large = False
    for loser in ranked:
        candidate, is_too_large = loser.candidate, loser.memory_bytes > limit
        is_wanted = not has_too_large if is_too_large else loser.estimate and len(found) < _RUNNERS_UP
        if (is_wanted or not aspects(candidate) <= shown) and (candidate.configs, candidate.schedule) not in seen:
            seen.add((candidate.configs, candidate.schedule))
            shown |= aspects(candidate)
            has_too_large |= is_too_large
            found.append(_alternative(context, best, loser))
    return sorted(found, key=lambda alternative: alternative.step_seconds is None)


def aspects(candidate: Candidate, with_zero: bool = True) -> set[Aspect]:
    first, schedule = candidate.configs[0], candidate.schedule
    found: set[Aspect] = {("pp", schedule.submeshes), ("tp", first.tp), ("schedule", schedule.name)}
    found |= {("cp", first.cp), ("ep", first.ep)}
    return found | {("zero", first.zero), ("offload", first.offload)} if with_zero else found


def _alternative(context: SearchContext, best: Estimate, loser: Loser) -> Alternative:
    layout = loser.candidate.layout(context)
    if loser.memory_bytes >= BEYOND_THE_HOST:
        return Alternative(layout=layout, reason="does not fit in the host's memory")
    if loser.memory_bytes > context.cluster.usable_memory_bytes:
        need = f"needs {'' if loser.estimate else 'over '}{format_bytes(loser.memory_bytes)}"
        return Alternative(layout=layout, reason=f"does not fit: {need}")
    assert loser.estimate, "only what cannot fit goes without an estimate"
    reason, peak_bytes = _why_it_lost(best, loser.estimate), loser.estimate.peak_memory_bytes
    return Alternative(layout=layout, step_seconds=loser.seconds, peak_memory_bytes=peak_bytes, reason=reason)


def _why_it_lost(best: Estimate, other: Estimate) -> str:
    slower = other.step_seconds / best.step_seconds - 1
    more = {use: seconds - best.seconds_by_use[use] for use, seconds in other.seconds_by_use.items()}
    if abs(slower) < _NOTICEABLE:
        return "no faster"
    if slower > 0:
        use = max(more, key=more.__getitem__)
        return f"{slower:.1%} slower: +{format_seconds(more[use])} {USES[use]}"
    risks = {
        "traffic": traffic_seconds(other) > traffic_seconds(best),
        "idle time": more["idle"] > 1e-3 * best.step_seconds,
        "memory": other.needed_bytes > best.needed_bytes,
    }
    return f"only {-slower:.1%} faster, with more {' and '.join(name for name, has in risks.items() if has) or 'risk'}"
