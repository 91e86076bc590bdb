"""Chooses among estimates, knowing that they err, and most of all in the time that traffic takes."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from stageplan.search.outer.candidates import Candidate
from stageplan.search.outer.estimate import Estimate, Estimator

AS_FAST = 1.02
"""Predictions within this factor of each other do not tell which plan is faster."""
_SHARE_FOR_MEMORY = 0.4  # of that margin. The rest is for traffic and idle time.
_CHANCE_OF_SHORTFALL = 1 / 3  # that an assumed network is `NETWORK_SHORTFALL` times slower
_SCENARIOS = 512
# How far each use of time may be off on a cluster that was never measured, as the deviation of its logarithm.
_SPREAD_BY_USE = {"model_axis": 0.6, "data_axis": 0.6, "idle": 0.3, "recomputation": 0.2, "optimizer": 0.5}
_NETWORK_BIAS, _NETWORK_SPREAD = 0.3, 1.0  # for both axes at once. A network is more often slower than its figures.
# What the model leaves out altogether is much the same for plans that are alike in one of these.
_SPREAD_BY_ASPECT: Sequence[tuple[Callable[[Candidate], Hashable], float]] = (
    (lambda candidate: (*candidate.outline[:2], candidate.configs[0].cp, candidate.configs[0].ep), 0.06),
    (lambda candidate: candidate.outline[2], 0.05),
    (lambda candidate: (candidate.configs[0].zero, candidate.configs[0].shards), 0.02),
    (lambda candidate: (candidate.schedule.name, candidate.schedule.chunks), 0.02),
)


def traffic_seconds(estimate: Estimate) -> float:
    uses = estimate.seconds_by_use
    return sum(seconds for use, seconds in uses.items() if use.endswith("_axis")) + estimate.unseen_traffic_seconds


def cautious_seconds(estimate: Estimate, usable_bytes: int) -> float:
    """Its time, and up to `AS_FAST` times that the more it relies on traffic and waits, and the fuller it is."""
    reliance = min(2 * (traffic_seconds(estimate) + estimate.seconds_by_use["idle"]) / estimate.step_seconds, 1)
    fullness = min(estimate.needed_bytes / usable_bytes, 1) ** 2
    risk = (1 - _SHARE_FOR_MEMORY) * reliance + _SHARE_FOR_MEMORY * fullness
    return estimate.step_seconds * (1 + (AS_FAST - 1) * risk)


def expected_seconds(estimator: Estimator, estimate: Estimate) -> float:
    """Where the network is only assumed."""
    loss = estimator.on_slower_network(estimate).step_seconds - estimate.step_seconds
    return estimate.step_seconds + _CHANCE_OF_SHORTFALL * loss


def likeliest_rivals(first: Estimate, others: Sequence[Estimate], count: int) -> list[Estimate]:
    """One by one, those that most lower the expected time of the fastest so far, over random errors of the model."""
    seconds = _seconds_in_scenarios([first, *others])
    fastest, chosen = seconds[0], list[int]()
    for _ in range(min(count, len(others))):
        # Where none would ever win, the nearest comes first.
        expected = np.log(np.minimum(seconds[1:], fastest)).mean(1) + 1e-4 * np.log(seconds[1:]).mean(1)
        expected[chosen] = np.inf
        chosen.append(int(expected.argmin()))
        fastest = np.minimum(fastest, seconds[1 + chosen[-1]])
    return [others[at] for at in chosen]


def _seconds_in_scenarios(estimates: Sequence[Estimate]) -> np.ndarray:
    """(estimate, scenario)"""
    generator = np.random.default_rng(0)

    def factors(spread: float) -> np.ndarray:
        return generator.lognormal(0, spread, _SCENARIOS)

    by_use = {use: factors(spread) for use, spread in _SPREAD_BY_USE.items()}
    unhidden = generator.random(_SCENARIOS)
    network = generator.lognormal(_NETWORK_BIAS, _NETWORK_SPREAD, _SCENARIOS)
    by_use |= {axis: by_use[axis] * network for axis in ("model_axis", "data_axis")}
    # These hold up the computation, as the model axis does.
    by_use |= dict.fromkeys(["context_axis", "expert_axis", "offloading"], by_use["model_axis"])
    by_aspect = [
        {each: factors(spread) for each in dict.fromkeys(aspect(e.candidate) for e in estimates)}
        for aspect, spread in _SPREAD_BY_ASPECT
    ]
    rows = []
    for estimate in estimates:
        seconds = sum(amount * by_use.get(use, 1) for use, amount in estimate.seconds_by_use.items())
        seconds = seconds + max(estimate.unseen_traffic_seconds, 0) * by_use["data_axis"] * unhidden**2
        for (aspect, _), known in zip(_SPREAD_BY_ASPECT, by_aspect):
            seconds = seconds * known[aspect(estimate.candidate)]
        rows.append(seconds)
    return np.array(rows)
